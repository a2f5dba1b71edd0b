//! The memory between the launches of a mixture, which all layers of one size share.

use everyarch_backend_api::Result;

use super::planner::Sizes;
use crate::abi::{ExpertTile, MAX_EXPERTS, PAIRS_PER_ROW, ROW_ALIGNMENT, stride_of};
use crate::device::Allocation;
use crate::lowering::Allocator;

/// For the rows of all pairs. A larger step goes in bands, each of which reads the weights again.
const MOST_BYTES: usize = 256 << 20;

/// `kernels/ops/experts_routing.h` and `experts_kernels.h` say what is in each part.
pub(super) struct Workspace {
    /// The most rows of a band.
    pub(super) rows: usize,
    pub(super) weights: Allocation,
    pub(super) pairs: Allocation,
    pub(super) tiles: Allocation,
    pub(super) counts: Allocation,
    /// The fused router's, one for each tile of rows.
    pub(super) arrivals: Allocation,
    pub(super) finished: Allocation,
    /// What the first matmul leaves for the second: of the routed experts, and of any shared one.
    pub(super) products: [Allocation; 2],
    pub(super) results: Allocation,
}

impl Workspace {
    /// For steps of up to `rows`.
    pub(super) fn new(allocator: &mut Allocator, sizes: Sizes, rows: usize) -> Result<Self> {
        let [products, shared_products, results] = [
            2 * sizes.slots() * stride_of(sizes.width),
            2 * stride_of(sizes.shared_width),
            4 * sizes.slots() * stride_of(sizes.hidden),
        ];
        let bands = (rows * (products + shared_products + results)).div_ceil(MOST_BYTES);
        let rows = rows.div_ceil(bands.max(1)).max(1);
        let mut by_row = |bytes: usize| allocator.zeroed(rows * bytes.max(4));
        Ok(Self {
            rows,
            weights: by_row(4 * PAIRS_PER_ROW as usize)?,
            pairs: by_row(4 * sizes.experts)?,
            tiles: by_row(sizes.chosen * size_of::<ExpertTile>())?,
            arrivals: by_row(4)?,
            finished: by_row(4 * sizes.hidden.div_ceil(ROW_ALIGNMENT as usize))?,
            products: [by_row(products)?, by_row(shared_products)?],
            results: by_row(results)?,
            counts: allocator.zeroed(4 * (MAX_EXPERTS as usize + 1))?,
        })
    }
}
