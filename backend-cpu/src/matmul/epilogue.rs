//! From the sums of a `Linear`'s tile to its results.

use std::ops::Range;

use everyarch_backend_api::Activation;

use super::handover::Tiling;
use super::{Matmul, Panels};
use crate::memory::Disjoint;
use crate::simd::{LANES, Lanes, Simd, activation};
use crate::weights::PanelGrid;

/// An [`everyarch_backend_api::ops::Epilogue`] with its bias at hand. The matrix knows whether it is gated.
#[derive(Clone, Copy)]
pub(crate) struct Epilogue<'a> {
    pub(crate) bias: Option<&'a [f32]>,
    pub(crate) scale: f32,
    pub(crate) activation: Activation,
    /// See [`everyarch_backend_api::ops::Mixture::limit`]. Only if it is gated.
    pub(crate) limit: Option<f32>,
}

impl Epilogue<'_> {
    /// Applies all but a gate's product to the sums of a panel, which are by side and then by row. It is a function
    /// of its own so that each kernel does not hold a copy of each activation.
    #[inline(never)]
    fn apply<S: Simd>(&self, s: S, grid: &PanelGrid, panel: usize, sums: &mut [Lanes]) {
        let (rows, Self { bias, scale, activation, limit }) = (sums.len() / 2, *self);
        s.enter(
            #[inline(always)]
            || {
                if bias.is_some() || scale != 1.0 {
                    for (side, sums) in sums.chunks_exact_mut(rows).enumerate() {
                        let bias = s.load_front(bias.map_or(&[], |bias| &bias[grid.rows(panel, side)]), 0.0);
                        for sum in sums {
                            *sum = s.lanes(s.mul(s.add(s.load(sum), bias), s.splat(scale)));
                        }
                    }
                }
                if let Some(limit) = limit {
                    // Both bounds keep a NaN.
                    let (high, low, (gates, ups)) =
                        (s.splat(limit), s.splat(-limit), sums.split_at_mut(rows));
                    for (gate, up) in gates.iter_mut().zip(ups) {
                        let (gated, raised) = (s.load(gate), s.max(low, s.load(up)));
                        *gate = s.lanes(s.select_at_most(high, gated, high, gated));
                        *up = s.lanes(s.add(s.select_at_most(high, raised, high, raised), s.splat(1.0)));
                    }
                }
                activate(s, activation, &mut sums[..if grid.gated { rows } else { 2 * rows }]);
            },
        );
    }
}

/// What a tile's sums need before they are written.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    /// Nothing. Any bias is added on the way.
    None,
    /// The SiLU of a gate, and nothing else. Most models have it, so it is worth a copy in each kernel.
    SwiGlu,
    /// [`Epilogue::apply`].
    Whole,
}

impl<M: Panels> Matmul<'_, M> {
    /// Fetches the lines that [`Self::store`] will write, so that it does not wait for them.
    #[inline(always)]
    pub(crate) fn prefetch_results<S: Simd>(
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
    pub(crate) fn store<S: Simd>(
        &self,
        s: S,
        rows: Range<usize>,
        panel: usize,
        sums: &mut [Lanes],
        out: &Disjoint<'_, f32>,
    ) {
        let writer = self.writer(panel, out);
        match writer.pass {
            Pass::None => {}
            Pass::SwiGlu => activate(s, Activation::Silu, &mut sums[..rows.len()]),
            Pass::Whole => self.epilogue.apply(s, writer.grid, panel, &mut sums[..2 * rows.len()]),
        }
        let sides = sums.split_at(rows.len());
        for (row, (one, other)) in rows.zip(sides.0.iter().zip(sides.1)) {
            writer.write(s, row, [s.load(one), s.load(other)]);
        }
    }

    #[inline(always)]
    pub(crate) fn writer<'a>(&'a self, panel: usize, out: &'a Disjoint<'a, f32>) -> Writer<'a> {
        let grid = self.matrix.grid();
        let (first_row, first) = grid.origin(panel);
        let width = grid.outputs_per_panel().min(grid.outputs - first);
        let Epilogue { bias, scale, activation, limit } = self.epilogue;
        let pass = match (grid.gated, activation) {
            (false, Activation::Identity) if scale == 1.0 => Pass::None,
            (true, Activation::Silu) if scale == 1.0 && bias.is_none() && limit.is_none() => Pass::SwiGlu,
            _ => Pass::Whole,
        };
        Writer {
            out,
            grid,
            panel,
            epilogue: &self.epilogue,
            pass,
            first,
            width,
            outputs: grid.outputs,
            gated: grid.gated,
            bias: bias.filter(|_| pass == Pass::None).map(|bias| &bias[first_row..]),
            tiling: self.tiling,
        }
    }
}

/// Where one panel's results go.
#[derive(Clone, Copy)]
pub(crate) struct Writer<'a> {
    out: &'a Disjoint<'a, f32>,
    grid: &'a PanelGrid,
    panel: usize,
    epilogue: &'a Epilogue<'a>,
    pass: Pass,
    first: usize,
    width: usize,
    outputs: usize,
    gated: bool,
    /// One that no pass has added.
    bias: Option<&'a [f32]>,
    /// Only if it is gated.
    tiling: Option<Tiling>,
}

impl Writer<'_> {
    /// Fetches the lines of one row's results.
    #[inline(always)]
    pub(crate) fn prefetch<S: Simd>(&self, s: S, row: usize) {
        if let Some(tiling) = self.tiling {
            return s.prefetch_to_write(self.out.address(tiling.row(row).index(self.first / LANES)));
        }
        let first = row * self.outputs + self.first;
        s.prefetch_to_write(self.out.address(first));
        s.prefetch_to_write(self.out.address(first + self.width - 1));
    }

    /// Applies the whole epilogue to the sums of one row, and writes them out.
    #[inline(always)]
    pub(crate) fn finish<S: Simd>(&self, s: S, row: usize, [one, other]: [S::Vector; 2]) {
        let passed = match self.pass {
            Pass::None => [one, other],
            Pass::SwiGlu => [activation::silu(s, [one])[0], other],
            Pass::Whole => {
                let mut sums = [s.lanes(one), s.lanes(other)];
                self.epilogue.apply(s, self.grid, self.panel, &mut sums);
                [s.load(&sums[0]), s.load(&sums[1])]
            }
        };
        self.write(s, row, passed);
    }

    /// The same for sums that have had their pass. These stores miss the cache, and any others wait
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

#[inline(always)]
fn activate<S: Simd>(s: S, activation: Activation, sums: &mut [Lanes]) {
    let (fours, rest) = sums.as_chunks_mut::<4>();
    for sums in fours {
        activate_together(s, activation, sums);
    }
    for sum in rest {
        activate_together(s, activation, std::array::from_mut(sum));
    }
}

#[inline(always)]
fn activate_together<S: Simd, const N: usize>(s: S, activation: Activation, sums: &mut [Lanes; N]) {
    let mut vectors = [s.splat(0.0); N];
    for (vector, sum) in vectors.iter_mut().zip(&*sums) {
        *vector = s.load(sum);
    }
    for (sum, vector) in sums.iter_mut().zip(activation::apply(s, activation, vectors)) {
        *sum = s.lanes(vector);
    }
}
