//! `Experts`: routing, two matmuls over tiles of rows that share an expert, and a weighted sum.
//!
//! Decode takes two launches. The second matmul also sums, and the routing is done by the first, or past 8 rows by
//! the router's `Linear`. A prompt routes and sums in launches of their own.

mod layer;
mod planner;
mod tuning;
mod workspace;

use std::sync::Arc;

use everyarch_backend_api::ops::{self, Experts, Linear};
use everyarch_backend_api::{Encoding, Form, Op, OpKind, Result, Rows};

use self::layer::{Layer, Router};
pub(crate) use self::planner::Choice;
use self::planner::{ExpertsPlanner, ROW_CLASSES, Sizes};
use self::workspace::Workspace;
use crate::abi::{LinearArguments, MAX_CHOSEN, MAX_EXPERTS};
use crate::device::DevicePointer;
use crate::lowering::{Launcher, Lowered, Lowering, State, fusible_after};
use crate::tuning::Tuning;
use crate::upload::{Extent, Section, Upload};

const _: () = assert!(MAX_EXPERTS as usize == ops::Routing::MAX_EXPERTS);
const _: () = assert!(MAX_CHOSEN as usize == ops::Routing::MAX_CHOSEN);

/// Past this many rows, a tiled `Linear` saves more than its launch costs.
const MOST_ROUTER_ROWS: usize = 512;

pub(super) fn lower(op: Experts, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let layer = Layer::new(op, cx)?;
    cx.state::<Mixtures>()?.all.push(layer);
    let launch = move |launcher: &mut Launcher<'_>| {
        let (rows, planner) = (launcher.rows(layer.rows), &launcher.states.get::<Mixtures>().planner);
        layer.launch(launcher, rows, layer.choose(planner, rows), None)
    };
    Ok(Lowered::new(launch).in_form(cx.form(OpKind::Experts)))
}

/// Lets the `Linear` that is being lowered do the experts after it as well, if it is their router.
pub(super) fn after_router(
    alone: Lowered,
    (router, linear): (Linear, LinearArguments),
    cx: &mut Lowering<'_>,
) -> Result<Lowered> {
    let Some(Op::Experts(op)) = fusible_after(cx.program, cx.index) else { return Ok(alone) };
    let is_tuned = [OpKind::Linear, OpKind::Experts].map(|kind| cx.form(kind)) == [Form::Tuned; 2];
    let is_dense = cx.program.weight(router.weight).encoding() == Some(Encoding::Dense);
    if op.scores != router.out || router.epilogue.gated || !is_tuned || !is_dense {
        return Ok(alone);
    }
    let (layer, kernel) =
        (Layer::new(op, cx)?, cx.kernel("experts_router")?.serving(OpKind::Linear, Form::Tuned));
    Ok(alone.or_fused(2, move |launcher| {
        let (rows, planner) = (launcher.rows(layer.rows), &launcher.states.get::<Mixtures>().planner);
        let choice = layer.choose(planner, rows);
        // Its scores have other bits than those of `Linear`'s own kernels.
        if !planner.invariant && (choice.routes(rows) || rows > MOST_ROUTER_ROWS) {
            return Ok(false);
        }
        layer.launch(launcher, rows, choice, Some(Router { kernel, linear })).map(|()| true)
    }))
}

/// What a program's mixtures share.
struct Mixtures {
    planner: ExpertsPlanner,
    /// Those that have been lowered.
    all: Vec<Layer>,
    workspaces: Vec<((Sizes, Rows), Arc<Workspace>)>,
    /// The step's tokens and outputs, without padding.
    given: Section<u32>,
}

impl Mixtures {
    fn workspace(cx: &mut Lowering<'_>, sizes: Sizes, rows: Rows) -> Result<Arc<Workspace>> {
        if let Some((_, known)) = cx.state::<Self>()?.workspaces.iter().find(|(key, _)| *key == (sizes, rows))
        {
            return Ok(known.clone());
        }
        let workspace = Arc::new(Workspace::new(&mut cx.allocator, sizes, cx.target.limits.rows(rows))?);
        cx.state::<Self>()?.workspaces.push(((sizes, rows), workspace.clone()));
        Ok(workspace)
    }

    /// For `Routing::given_rows`. Only a graph pads, and not that of one row.
    fn given_rows(&self, upload: &Upload, rows: Rows) -> DevicePointer {
        let may_be_padded = upload.extent.is_graph && upload.extent.count(rows) > 1;
        let count = upload.at(self.given).plus(4 * usize::from(rows == Rows::Outputs));
        if may_be_padded { count } else { DevicePointer::default() }
    }
}

impl State for Mixtures {
    fn new(cx: &mut Lowering<'_>) -> Result<Self> {
        Ok(Self {
            planner: ExpertsPlanner::new(cx),
            all: vec![],
            workspaces: vec![],
            given: Section::default(),
        })
    }

    fn arrange(&mut self, _: Extent, cursor: &mut usize) {
        self.given = Section::next(cursor, 2);
    }

    fn pack(&mut self, upload: &Upload, bytes: &mut [u8]) {
        self.given.of(bytes).copy_from_slice(&[upload.given.rows as u32, upload.given.outputs as u32]);
    }

    fn tuning(&self) -> Option<Tuning> {
        self.planner.forced.is_none().then_some(Tuning { contests: ROW_CLASSES.len(), run: tuning::tune })
    }
}
