//! From the sums of a `Linear`'s tile to its results.

use std::ops::Range;

use super::handover::Tiling;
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
        // In tiles they are consecutive, and the processor fetches them by itself.
        if self.tiling.is_none() {
            let writer = self.writer(panel, out);
            for row in rows {
                writer.prefetch(s, row);
            }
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
        if self.matrix.packing().gated {
            let (fours, rest) = sums[..rows.len()].as_chunks_mut::<4>();
            for gates in fours {
                activate(s, gates);
            }
            for gate in rest {
                activate(s, std::array::from_mut(gate));
            }
        }
        let (sides, writer) = (sums.split_at(rows.len()), self.writer(panel, out));
        for (row, (one, other)) in rows.zip(sides.0.iter().zip(sides.1)) {
            writer.write(s, row, [s.load(one), s.load(other)]);
        }
    }

    #[inline(always)]
    pub(super) fn writer<'a>(&'a self, panel: usize, out: &'a Disjoint<'a, f32>) -> Writer<'a> {
        let packing = self.matrix.packing();
        let first = panel * packing.outputs_per_panel();
        let width = packing.outputs_per_panel().min(packing.outputs - first);
        Writer {
            out,
            first,
            width,
            outputs: packing.outputs,
            gated: packing.gated,
            bias: self.bias,
            tiling: self.tiling,
        }
    }
}

/// Where one panel's results go.
#[derive(Clone, Copy)]
pub(super) struct Writer<'a> {
    out: &'a Disjoint<'a, f32>,
    first: usize,
    width: usize,
    outputs: usize,
    gated: bool,
    bias: Option<&'a [f32]>,
    tiling: Option<Tiling>,
}

impl Writer<'_> {
    /// Fetches the lines of one row's results.
    #[inline(always)]
    pub(super) fn prefetch<S: Simd>(&self, s: S, row: usize) {
        if let Some(tiling) = self.tiling {
            return s.prefetch_to_write(self.out.address(tiling.row(row).index(self.first / LANES)));
        }
        let first = row * self.outputs + self.first;
        s.prefetch_to_write(self.out.address(first));
        s.prefetch_to_write(self.out.address(first + self.width - 1));
    }

    /// Applies the whole epilogue to the sums of one row, and writes them out.
    #[inline(always)]
    pub(super) fn finish<S: Simd>(&self, s: S, row: usize, [one, other]: [S::Vector; 2]) {
        let one = if self.gated { s.silu([one])[0] } else { one };
        self.write(s, row, [one, other]);
    }

    /// The same for a gate that has been activated. These stores miss the cache, and any others wait
    /// behind them. So the usual cases make no others.
    #[inline(always)]
    fn write<S: Simd>(&self, s: S, row: usize, [one, other]: [S::Vector; 2]) {
        if let Some(tiling) = self.tiling {
            // SAFETY: a row and a panel meet in exactly one task.
            return unsafe { tiling.row(row).store(s, self.out, self.first / LANES, s.mul(one, other)) };
        }
        // SAFETY: a row and a panel meet in exactly one task.
        let out = unsafe { self.out.part(row * self.outputs + self.first, self.width) };
        if self.gated {
            s.store_front(s.mul(one, other), out);
        } else if let (None, [low, high]) = (self.bias, out.as_chunks_mut().0) {
            (*low, *high) = (s.lanes(one), s.lanes(other));
        } else {
            for (side, (out, sums)) in out.chunks_mut(LANES).zip([one, other]).enumerate() {
                let sums = match self.bias {
                    Some(bias) => s.add(sums, s.load_front(&bias[self.first + side * LANES..], 0.0)),
                    None => sums,
                };
                s.store_front(sums, out);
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
