//! Quantised weights for AMX, which are expanded to bf16 as on a GPU.

use std::sync::Arc;

use everyarch_backend_api::{GROUP_ALIGNMENT, Result};

use super::Multiplier;
use super::{IntegerMatrix, ZERO_MASK, code_place};
use crate::matmul::amx::{OnAmx, Run, Runs};
use crate::matmul::handover::FEWEST_ROWS;
use crate::matmul::{Matmul, Workplace};
use crate::simd::{Amx, LANES, Lanes, Simd};
use crate::weights::PanelGrid;
use crate::weights::w8a8::W8A8Matrix;

const _: () = assert!(GROUP_ALIGNMENT.is_multiple_of(Amx::TERMS), "a run has one scale for each row");

/// Weights are truncated, which costs no instruction, after this has raised them by half a last place on average.
/// One that bf16 holds is unchanged, and any other is off by at most 0.7 of a last place.
const RAISE: f32 = 1.0 + std::f32::consts::LN_2 / 256.0;
/// Leaves 15 bits of a scale, so that its product with 9 more is exact.
const SCALE_MASK: u32 = !0 << 9;

struct Expanding<S> {
    s: S,
    few_rows: Arc<dyn Multiplier>,
}

impl<S: Simd> Multiplier for Expanding<S> {
    fn multiply(&self, at: Workplace<'_>, op: Matmul<'_, IntegerMatrix<'_>>, out: &mut [f32]) -> Result<()> {
        if op.mean_rows(op.matrix.layout.grid.columns) < FEWEST_ROWS && !at.batch_invariant {
            return self.few_rows.multiply(at, op, out);
        }
        match op.matrix.layout.bits {
            4 => op.map(Codes::<4>::on_amx).run(self.s, at, out),
            _ => op.map(Codes::<8>::on_amx).run(self.s, at, out),
        }
    }

    fn burst(&self) -> usize {
        self.s.amx().burst()
    }

    fn multiply_w8a8(
        &self,
        at: Workplace<'_>,
        op: Matmul<'_, W8A8Matrix<'_>>,
        out: &mut [f32],
    ) -> Result<()> {
        self.few_rows.multiply_w8a8(at, op, out)
    }

    fn burst_w8a8(&self) -> usize {
        self.few_rows.burst_w8a8()
    }
}

/// For bf16 programs. Expanding the weights takes longer than multiplying a few rows by the codes, so those are left
/// to `few_rows` unless their bits must not depend on the batch.
pub(crate) fn on_amx(s: impl Simd, few_rows: Arc<dyn Multiplier>) -> Arc<dyn Multiplier> {
    Arc::new(Expanding { s, few_rows })
}

struct Codes<'a, const BITS: usize> {
    matrix: IntegerMatrix<'a>,
    /// 2³² over the runs in a segment, rounded up.
    inverse: usize,
}

impl<'a, const BITS: usize> Codes<'a, BITS> {
    fn on_amx(matrix: IntegerMatrix<'a>) -> OnAmx<Self> {
        OnAmx(Self { matrix, inverse: (1usize << 32).div_ceil(matrix.layout.segment / Amx::TERMS) })
    }
}

impl<const BITS: usize> Runs for Codes<'_, BITS> {
    const EXPANDS: bool = true;

    #[inline(always)]
    fn grid(&self) -> &PanelGrid {
        &self.matrix.layout.grid
    }

    fn values(&self, row: usize) -> impl Iterator<Item = f32> {
        self.matrix.row(row)
    }

    #[inline(always)]
    fn stored(&self, panel: usize, run: usize) -> &[Lanes] {
        let IntegerMatrix { layout, vectors } = self.matrix;
        &vectors[panel * layout.panel_len() + layout.len_of(run * Amx::TERMS)..]
    }

    #[inline(always)]
    fn expansion<S: Simd>(&self, s: S, panel: &[Lanes], run: usize) -> impl Fn(usize, &mut Run) {
        let (layout, segment) = (self.matrix.layout, (run * self.inverse) >> 32);
        let header = &panel[segment * layout.segment_len()..][..2];
        // Past the last column it repeats some, which meet zeros.
        let first = layout.header * (segment + 1) + 2 * run * BITS;
        let second = if layout.grid.columns > run * Amx::TERMS + LANES { first + BITS } else { first };
        let halves = [&panel[first..][..BITS], &panel[second..][..BITS]];
        // Bit `place` of the float `unit(place)` counts ones, so a code put there is added to it. Two 4-bit codes
        // share a rotation.
        let unit = |place: u32| (1 << (23 - place)) as f32;
        let places = [15, if BITS == 4 { 19 } else { 15 }];
        let (mut scales, mut offsets) = ([s.splat(0.0); 2], [[s.splat(0.0); 2]; 2]);
        for side in 0..2 {
            let header = s.load(&header[side]);
            scales[side] =
                s.field(s.mul(s.field(header, 0, !ZERO_MASK, 0), s.splat(RAISE)), 0, SCALE_MASK, 0);
            let zeros = s.i32_to_f32(s.field(header, 0, ZERO_MASK, 0));
            for (offset, place) in offsets[side].iter_mut().zip(places) {
                *offset = s.mul(s.sub(s.splat(-unit(place)), zeros), scales[side]);
            }
        }
        // A part is two steps.
        std::convert::identity(
            #[inline(always)]
            move |part: usize, out: &mut Run| {
                let (half, first) = (halves[part / 4], part % 4 * 2);
                for side in 0..2 {
                    let word = s.load(&half[2 * (first / (16 / BITS)) + side]);
                    for step in 0..2 {
                        let mut pair = [word; 2];
                        for (term, weight) in pair.iter_mut().enumerate() {
                            let (place, column) = (places[step], 2 * ((first + step) % (16 / BITS)) + term);
                            let moved = s.rotate_up(word, (32 + place - code_place(BITS, column)) % 32);
                            let code =
                                s.field(moved, 0, u32::MAX >> (32 - BITS) << place, unit(place).to_bits());
                            *weight = s.mul_add(code, scales[side], offsets[side][step]);
                        }
                        out[4 * part + 2 * step + side] = s.lanes(s.upper_halves(pair[0], pair[1]));
                    }
                }
            },
        )
    }
}
