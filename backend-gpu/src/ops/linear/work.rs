//! What the planner would launch for a product, worked out with no card.

use everyarch_backend_api::ops::Linear;
use everyarch_backend_api::{Program, Result, Settings};

use super::Matmuls;
use super::planner::LinearPlanner;
use super::product::Product;
use crate::Card;
use crate::device::Modules;
use crate::lowering::States;

/// The matrix work of one product. A multiplication and its addition are two operations.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LinearWork {
    /// The operations that the result needs.
    pub useful: f64,
    /// Those that the card could do while its busiest multiprocessor works. They include the padding of tiles and the
    /// idle part of the last wave, so this over the matrix rate is the time of the arithmetic.
    pub issued: f64,
    /// The rows that the tiles cover. Up to this many cost no more.
    pub padded_rows: usize,
    /// Of the output.
    pub tiles: usize,
    /// The work of the busiest multiprocessor, in whole tiles.
    pub waves: f64,
    /// Of kernels.
    pub launches: usize,
}

/// The work of `op` in a step of `rows`, with the kernels that serve before any tuning. No driver is called.
pub fn linear_work(
    card: &Card,
    program: &Program,
    op: Linear,
    rows: usize,
    settings: Settings,
) -> Result<LinearWork> {
    if rows == 0 {
        return Ok(LinearWork::default());
    }
    let (product, modules) = (Product::of(program, op, rows), Modules::new(None, card));
    let planner = LinearPlanner::untuned(card, &modules, program.dtype(), settings, [product.format])?;
    Ok(planner.work(product, planner.choose(product)).expect("the rule picks one of our kernels"))
}

/// The same for an op that has been lowered, from its program's own planner. `None` with no rows, or if a library serves.
pub(crate) fn lowered_work(states: &States, op: Linear, rows: usize) -> Option<LinearWork> {
    let Matmuls { planner, all, .. } = states.get();
    let product = all.iter().find(|matmul| matmul.op.out == op.out).filter(|_| rows > 0)?.product(rows);
    planner.work(product, planner.choose(product))
}
