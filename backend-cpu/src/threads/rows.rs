//! Spreads the rows of a value over the threads.

use everyarch_backend_api::Result;

use super::ThreadPool;
use crate::memory::Disjoint;
use crate::simd::{LANES, Lanes, Simd};

/// Elements in a task. Less work than this is not worth handing to another thread.
const TASK_ELEMENTS: usize = 8192;

/// Calls `body` in parallel with the number of each row of `out`, that row, and scratch memory.
pub(crate) fn for_each_row<S: Simd>(
    s: S,
    pool: &mut ThreadPool,
    out: &mut [f32],
    width: usize,
    body: impl Fn(usize, &mut [f32], &mut [Lanes]) + Sync,
) -> Result<()> {
    let (rows, task_rows) = (out.len() / width, TASK_ELEMENTS.div_ceil(width));
    let out = Disjoint::new(out);
    pool.run(rows.div_ceil(task_rows), |task, scratch| {
        s.enter(
            #[inline(always)]
            || {
                for row in task * task_rows..rows.min((task + 1) * task_rows) {
                    // Other cores have read these lines since they were last written.
                    for element in (0..width.min(TASK_ELEMENTS)).step_by(LANES) {
                        s.prefetch_to_write(out.address(row * width + element));
                    }
                    // SAFETY: each row is in one task.
                    body(row, unsafe { out.part(row * width, width) }, scratch);
                }
            },
        );
    })
}
