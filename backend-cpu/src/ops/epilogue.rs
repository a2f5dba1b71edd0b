//! From the sums of a `Linear`'s tile to its results.

use std::ops::Range;

use super::linear::{Linear, Panels};
use crate::memory::Disjoint;
use crate::simd::{LANES, Lanes, Simd};

impl<M: Panels> Linear<'_, M> {
    /// Fetches the lines that [`Self::store`] will write, so that it does not wait for them.
    #[inline(always)]
    pub(super) fn prefetch_results<S: Simd>(
        &self,
        s: S,
        rows: Range<usize>,
        panel: usize,
        out: &Disjoint<'_, f32>,
    ) {
        let packing = self.matrix.packing();
        for row in rows {
            let first = row * packing.outputs + panel * packing.outputs_per_panel();
            s.prefetch(out.address(first));
            s.prefetch(out.address(first + packing.outputs_per_panel() - 1));
        }
    }

    /// Applies the epilogue to one tile's sums, which it may change, and writes them out.
    #[inline(always)]
    pub(super) fn store<S: Simd>(
        &self,
        s: S,
        rows: Range<usize>,
        panel: usize,
        sums: &mut [Lanes],
        out: &Disjoint<'_, f32>,
    ) {
        let packing = self.matrix.packing();
        let first = panel * packing.outputs_per_panel();
        let width = packing.outputs_per_panel().min(packing.outputs - first);
        if packing.gated {
            let (fours, rest) = sums[..rows.len()].as_chunks_mut::<4>();
            for gates in fours {
                activate(s, gates);
            }
            for gate in rest {
                activate(s, std::array::from_mut(gate));
            }
        }
        let (sides, outputs, gated) = (sums.split_at(rows.len()), packing.outputs, packing.gated);
        // These stores miss the cache, and any others wait behind them. So the usual cases make no others.
        for (row, (one, other)) in rows.zip(sides.0.iter().zip(sides.1)) {
            // SAFETY: a row and a panel meet in exactly one task.
            let out = unsafe { out.part(row * outputs + first, width) };
            if gated {
                s.store_front(s.mul(s.load(one), s.load(other)), out);
            } else if let (None, [low, high]) = (self.bias, out.as_chunks_mut().0) {
                (*low, *high) = (*one, *other);
            } else {
                for (side, (out, sums)) in out.chunks_mut(LANES).zip([one, other]).enumerate() {
                    let sums = match self.bias {
                        Some(bias) => s.add(s.load(sums), s.load_front(&bias[first + side * LANES..], 0.0)),
                        None => s.load(sums),
                    };
                    s.store_front(sums, out);
                }
            }
        }
    }
}

/// Several at once, so that their exponentials overlap.
#[inline(always)]
fn activate<S: Simd, const N: usize>(s: S, gates: &mut [Lanes; N]) {
    let mut vectors = [s.splat(0.0); N];
    for (vector, gate) in vectors.iter_mut().zip(&*gates) {
        *vector = s.load(gate);
    }
    for (gate, vector) in gates.iter_mut().zip(s.silu(vectors)) {
        *gate = s.lanes(vector);
    }
}
