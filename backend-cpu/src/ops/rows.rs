//! The ops that treat each row by itself: `Embed`, `AddRmsNorm`, `GatherRows` and `GatherColumns`.

use everyarch_backend_api::{LAST_SAMPLED, Result, Step, TokenId};

use super::handover::Tiling;
use crate::format::Format;
use crate::memory::Disjoint;
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd};
use crate::weights::Matrix;

/// Elements in a task. Less work than this is not worth handing to another thread.
const TASK_ELEMENTS: usize = 8192;

/// Calls `body` in parallel with the number of each row of `out`, that row, and scratch memory.
pub(crate) fn for_each_row<S: Simd>(
    s: S,
    pool: &mut Pool,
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

/// `last` holds each slot's last token.
pub(crate) fn embed<S: Simd, F: Format>(
    s: S,
    pool: &mut Pool,
    step: &Step,
    last: &[TokenId],
    table: &Matrix<'_, F>,
    out: &mut [f32],
) -> Result<()> {
    for_each_row(s, pool, out, table.packing.columns, |row, out, _| {
        let token = match step.tokens[row] {
            LAST_SAMPLED => {
                let sequence = step.sequences.partition_point(|sequence| sequence.rows.start < row);
                last[step.sequences[sequence].slot.0 as usize]
            }
            token => token,
        };
        for (out, value) in out.iter_mut().zip(table.row(token as usize)) {
            *out = value;
        }
    })
}

pub(crate) fn add_rms_norm<S: Simd>(
    s: S,
    pool: &mut Pool,
    residual: &mut [f32],
    delta: Option<&[f32]>,
    (gain, epsilon): (&[f32], f32),
    (out, tiling): (&mut [f32], Option<Tiling>),
) -> Result<()> {
    let width = gain.len();
    if let Some(tiling) = tiling {
        let out = Disjoint::new(out);
        return for_each_row(
            s,
            pool,
            residual,
            width,
            #[inline(always)]
            |row, residual, _| {
                let tiled = tiling.row(row);
                tiled.prefetch(s, &out, width / LANES);
                add_row(s, row, residual, delta, gain);
                let scale = s.splat(inverse_rms(s, residual, epsilon));
                for (vector, (values, gain)) in
                    residual.as_chunks().0.iter().zip(gain.as_chunks().0).enumerate()
                {
                    // SAFETY: each row is visited once.
                    unsafe {
                        tiled.store(s, &out, vector, s.mul(s.mul(s.load(values), scale), s.load(gain)))
                    };
                }
            },
        );
    }
    let residual = Disjoint::new(residual);
    for_each_row(
        s,
        pool,
        out,
        width,
        #[inline(always)]
        |row, out, _| {
            // SAFETY: each row is visited once.
            let residual = unsafe { residual.part(row * width, width) };
            add_row(s, row, residual, delta, gain);
            rms_norm(s, residual, gain, epsilon, out);
        },
    )
}

/// Adds one row of any `delta`, and fetches the `gain` for the first.
#[inline(always)]
fn add_row<S: Simd>(s: S, row: usize, residual: &mut [f32], delta: Option<&[f32]>, gain: &[f32]) {
    let width = gain.len();
    if row == 0 {
        s.prefetch_all(gain.as_ptr(), width);
    }
    if let Some(delta) = delta {
        s.prefetch_all(delta[row * width..].as_ptr(), width);
        for (value, delta) in residual.iter_mut().zip(&delta[row * width..]) {
            *value += delta;
        }
    }
}

#[inline(always)]
fn inverse_rms<S: Simd>(s: S, values: &[f32], epsilon: f32) -> f32 {
    let mut squares = s.splat(0.0);
    for values in values.chunks(LANES) {
        let values = s.load_front(values, 0.0);
        squares = s.mul_add(values, values, squares);
    }
    (s.sum(squares) / values.len() as f32 + epsilon).sqrt().recip()
}

#[inline(always)]
pub(super) fn rms_norm<S: Simd>(s: S, values: &[f32], gain: &[f32], epsilon: f32, out: &mut [f32]) {
    let scale = inverse_rms(s, values, epsilon);
    for ((out, value), gain) in out.iter_mut().zip(values).zip(gain) {
        *out = value * scale * gain;
    }
}

/// `width` is that of `input`, so `NO_COLUMN` is past the end of its rows.
pub(crate) fn gather_columns<S: Simd>(
    s: S,
    pool: &mut Pool,
    input: &[f32],
    width: usize,
    order: &[u32],
    out: &mut [f32],
) -> Result<()> {
    for_each_row(s, pool, out, order.len(), |row, out, _| {
        let input = &input[row * width..][..width];
        for (out, &column) in out.iter_mut().zip(order) {
            *out = input.get(column as usize).copied().unwrap_or(0.0);
        }
    })
}

pub(crate) fn gather(step: &Step, input: &[f32], width: usize, out: &mut [f32]) {
    for (output, out) in step.outputs.iter().zip(out.chunks_exact_mut(width)) {
        out.copy_from_slice(&input[output.row * width..][..width]);
    }
}
