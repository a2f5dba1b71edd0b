//! Quantised weights for AMX, which are expanded to bf16 as on a GPU.

use std::sync::Arc;

use bytemuck::Zeroable;
use everyarch_backend_api::{Encoding, GROUP_ALIGNMENT, Result};

use super::codes::Decoder;
use super::scales::Scaling;
use super::{Multiplier, Offset, QuantisedMatrix};
use crate::matmul::amx::{OnAmx, Run, Runs};
use crate::matmul::handover::FEWEST_ROWS;
use crate::matmul::{Matmul, Workplace};
use crate::simd::{Amx, LANES, Lanes, Simd};
use crate::weights::PanelGrid;
use crate::weights::w8a8::W8A8Matrix;

const _: () = assert!(GROUP_ALIGNMENT.is_multiple_of(Amx::TERMS), "a run is within one slab");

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
    fn multiply(
        &self,
        at: Workplace<'_>,
        op: Matmul<'_, QuantisedMatrix<'_>>,
        out: &mut [f32],
    ) -> Result<()> {
        if op.mean_rows(op.matrix.layout.grid.columns) < FEWEST_ROWS && !at.batch_invariant {
            return self.few_rows.multiply(at, op, out);
        }
        op.map(Codes::on_amx).run(self.s, at, out)
    }

    fn burst(&self, encoding: Encoding) -> usize {
        if encoding == Encoding::W8A8 { self.few_rows.burst(encoding) } else { self.s.amx().burst() }
    }

    fn multiply_w8a8(
        &self,
        at: Workplace<'_>,
        op: Matmul<'_, W8A8Matrix<'_>>,
        out: &mut [f32],
    ) -> Result<()> {
        self.few_rows.multiply_w8a8(at, op, out)
    }
}

/// For bf16 programs. Expanding the weights takes longer than multiplying a few rows by the codes, so those are left
/// to `few_rows` unless their bits must not depend on the batch.
pub(crate) fn on_amx(s: impl Simd, few_rows: Arc<dyn Multiplier>) -> Arc<dyn Multiplier> {
    Arc::new(Expanding { s, few_rows })
}

struct Codes<'a> {
    matrix: QuantisedMatrix<'a>,
    /// 2³² over the vectors of terms in a slab and in a segment, rounded up.
    inverses: [usize; 2],
}

impl<'a> Codes<'a> {
    fn on_amx(matrix: QuantisedMatrix<'a>) -> OnAmx<Self> {
        let inverses =
            [matrix.layout.slab, matrix.layout.segment].map(|len| (1usize << 32).div_ceil(len / LANES));
        OnAmx(Self { matrix, inverses })
    }

    /// The slab that a run is in, and how many vectors of terms come before it there.
    #[inline(always)]
    fn locate(&self, run: usize) -> (usize, usize) {
        let slab = (2 * run * self.inverses[0]) >> 32;
        (slab, 2 * run - slab * (self.matrix.layout.slab / LANES))
    }
}

impl Runs for Codes<'_> {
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
        let (QuantisedMatrix { layout, vectors }, (slab, before)) = (self.matrix, self.locate(run));
        &vectors[panel * layout.panel_len() + slab * layout.slab_len() + before * layout.coding.bits()..]
    }

    #[inline(always)]
    fn expansion<S: Simd>(&self, s: S, panel: &[Lanes], run: usize) -> impl Fn(usize, &mut Run) {
        let (layout, (slab, first)) = (self.matrix.layout, self.locate(run));
        let (slab, coding) = (layout.slab(panel, slab), layout.coding);
        // Past the last column it repeats some, which meet zeros.
        let second = first + usize::from(layout.grid.columns > run * Amx::TERMS + LANES);
        let halves = [&slab.words[first * coding.bits()..], &slab.words[second * coding.bits()..]];
        let (segment, last) = ((first * self.inverses[1]) >> 32, (second * self.inverses[1]) >> 32);
        let mut scalings = [Scaling::zeroed(); 2];
        layout.header.widen_from(s, &slab, segment, &mut scalings[..=last - segment]);
        let (mut scales, mut offsets) = ([[s.splat(0.0); 2]; 2], [[s.splat(0.0); 2]; 2]);
        for (half, scaling) in [&scalings[0], &scalings[last - segment]].into_iter().enumerate() {
            for side in 0..2 {
                let (scale, offset) =
                    (s.mul(s.load(&scaling.scales[side]), s.splat(RAISE)), s.load(&scaling.offsets[side]));
                let short = s.field(scale, 0, SCALE_MASK, 0);
                let (scale, offset) = match layout.offset {
                    Offset::Centre(centre) => (short, s.mul(short, s.splat(-f32::from(centre)))),
                    Offset::Zero => (short, s.mul(short, s.sub(s.splat(0.0), s.i32_to_f32(offset)))),
                    Offset::Minimum => (scale, s.mul(offset, s.splat(-RAISE))),
                };
                (scales[half][side], offsets[half][side]) =
                    (s.mul(scale, s.splat(coding.lowering(side))), offset);
            }
        }
        let table = coding.entries(s);
        std::convert::identity(
            #[inline(always)]
            move |part: usize, out: &mut Run| {
                let (words, line) = (halves[part / 4], [scales[part / 4], offsets[part / 4]]);
                with_decoder!(coding, D => expand::<S, D>(s, (&words[..D::BITS], table), line, part, out));
            },
        )
    }
}

/// Makes one part of a run, which is two steps, from the `words` of its half.
#[inline(always)]
fn expand<S: Simd, D: Decoder>(
    s: S,
    (words, table): (&[Lanes], S::Vector),
    [scales, offsets]: [[S::Vector; 2]; 2],
    part: usize,
    out: &mut Run,
) {
    for step in 0..2 {
        for side in 0..2 {
            let mut pair = [table; 2];
            for (term, weight) in pair.iter_mut().enumerate() {
                let code = D::float(s, words, table, (part % 4 * 4 + 2 * step + term, side));
                *weight = s.mul_add(code, scales[side], offsets[side]);
            }
            out[4 * part + 2 * step + side] = s.lanes(s.upper_halves(pair[0], pair[1]));
        }
    }
}
