//! Weights in the order in which `Linear` reads them, packed as they are loaded.
//!
//! A matrix is a list of panels. A panel holds two sides of 16 rows each: 32 consecutive outputs, or
//! the gate and the up of 16. For every 16 columns it has one [`Square`] of each side, the two woven
//! together step by step. A panel is therefore read strictly from front to back, which is what the
//! processor's own prefetcher follows. Rows and columns past the matrix's edge are zeros.

use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::{Zeroable, cast_slice_mut};
use everyarch_backend_api::sampling::{Sampling, noise};
use everyarch_backend_api::{Bytes, DType, Encoding, Op, Program, Result, WeightId, WeightKind, Weights};

use crate::format::{Format, Left, Square};
use crate::memory::{Disjoint, Region, bytes_of};
use crate::pool::Pool;
use crate::simd::{LANES, Simd};

/// The shape and the place of one packed matrix.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    weight: WeightId,
    pub(crate) gated: bool,
    /// Results for each input row: half of the matrix's rows if it is gated.
    pub(crate) outputs: usize,
    pub(crate) columns: usize,
    first_square: usize,
    first_panel: usize,
}

impl Packing {
    /// The panels of a matrix that is placed first.
    pub(crate) fn new(program: &Program, weight: WeightId, gated: bool) -> Self {
        let shape = program.weight(weight);
        let outputs = if gated { shape.rows / 2 } else { shape.rows };
        Self { weight, gated, outputs, columns: shape.columns, first_square: 0, first_panel: 0 }
    }

    /// The panel, the side and the lane of one row of the matrix as it was declared.
    pub(crate) fn locate(&self, row: usize) -> (usize, usize, usize) {
        match self.gated {
            true => (row % self.outputs / LANES, row / self.outputs, row % self.outputs % LANES),
            false => (row / (2 * LANES), row / LANES % 2, row % LANES),
        }
    }

    pub(crate) fn outputs_per_panel(&self) -> usize {
        if self.gated { LANES } else { 2 * LANES }
    }

    pub(crate) fn panels(&self) -> usize {
        self.outputs.div_ceil(self.outputs_per_panel())
    }

    /// A multiple of four, which AMX takes at once.
    pub(crate) fn squares_per_panel(&self) -> usize {
        4 * self.columns.div_ceil(2 * LANES)
    }

    fn squares(&self) -> usize {
        self.panels().saturating_mul(self.squares_per_panel())
    }

    /// The matrix's rows in one side of a panel.
    pub(crate) fn rows(&self, panel: usize, side: usize) -> Range<usize> {
        let (base, first) =
            if self.gated { (side * self.outputs, panel * LANES) } else { (0, (2 * panel + side) * LANES) };
        base + first.min(self.outputs)..base + (first + LANES).min(self.outputs)
    }
}

pub(crate) struct Matrix<'a, F: Format> {
    pub(crate) packing: Packing,
    pub(crate) squares: &'a [Square<F>],
}

impl<F: Format> Matrix<'_, F> {
    /// The values of one row of the matrix as it was declared.
    pub(crate) fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        let (columns, (panel, side, lane)) = (self.packing.columns, self.packing.locate(row));
        let panel = &self.squares[panel * self.packing.squares_per_panel()..];
        let (panel, step) = (panel.as_flattened().as_flattened(), F::Left::STEP * LANES);
        (0..columns).map(move |column| {
            let index = F::index(column, lane);
            F::to_f32(panel[(index / step * 2 + side) * step + index % step])
        })
    }
}

fn is_vector(kind: WeightKind) -> bool {
    matches!(kind, WeightKind::Gain | WeightKind::Bias)
}

/// Where each of a program's weights goes, unless it is quantised.
pub(crate) struct WeightLayout {
    packings: Vec<Packing>,
    /// For each weight, its place in `packings` when it is not gated and when it is.
    index: Vec<[Option<usize>; 2]>,
    squares: usize,
    panels: usize,
    vector_elements: usize,
}

impl WeightLayout {
    pub(crate) fn new(program: &Program) -> Self {
        let vectors = program.weights().filter(|(_, weight)| is_vector(weight.kind));
        let mut layout = Self {
            packings: Vec::new(),
            index: vec![[None; 2]; program.weights().len()],
            squares: 0,
            panels: 0,
            vector_elements: vectors.fold(0, |sum, (_, weight)| weight.columns.saturating_add(sum)),
        };
        for op in program.ops() {
            let (weight, gated) = match *op {
                Op::Embed(op) => (op.table, false),
                Op::Linear(op) if program.weight(op.weight).encoding() == Some(Encoding::Dense) => {
                    (op.weight, op.epilogue.gated)
                }
                _ => continue,
            };
            // A tied head finds the embedding's packing here, and shares it.
            layout.index[weight.index()][usize::from(gated)].get_or_insert_with(|| {
                let (first_square, first_panel) = (layout.squares, layout.panels);
                let packing = Packing { first_square, first_panel, ..Packing::new(program, weight, gated) };
                layout.squares = layout.squares.saturating_add(packing.squares());
                layout.panels = layout.panels.saturating_add(packing.panels());
                layout.packings.push(packing);
                layout.packings.len() - 1
            });
        }
        layout
    }

    pub(crate) fn size(&self, dtype: DType) -> Bytes {
        Bytes((LANES * LANES * dtype.size()) as u64) * self.squares + bytes_of::<f32>(self.vector_elements)
    }

    /// Vectors of scratch memory that loading needs on each thread: one side of a panel.
    pub(crate) fn scratch(&self) -> usize {
        self.packings.iter().map(|packing| packing.columns).max().unwrap_or(0)
    }
}

pub(crate) struct PackedWeights<F: Format> {
    layout: WeightLayout,
    squares: Region<Square<F>>,
    /// Gains and biases by weight; empty for a matrix.
    vectors: Vec<Vec<f32>>,
}

impl<F: Format> PackedWeights<F> {
    pub(crate) fn load<S: Simd>(
        s: S,
        pool: &mut Pool,
        program: &Program,
        layout: WeightLayout,
        source: Weights<'_>,
    ) -> Result<Self> {
        let mut squares = Region::new(layout.squares)?.with_huge_pages();
        let (out, failure) = (Disjoint::new(&mut squares), OnceLock::new());
        pool.run(layout.panels, |task, scratch| {
            if failure.get().is_some() {
                return;
            }
            let packing = &layout.packings[layout.packings.partition_point(|p| p.first_panel <= task) - 1];
            let (panel, len) = (task - packing.first_panel, packing.squares_per_panel());
            // SAFETY: panels do not overlap, and each is one task.
            let out = unsafe { out.part(packing.first_square + panel * len, len) };
            let rows = cast_slice_mut(scratch);
            if let Err(error) = load_panel::<S, F>(s, source, packing, panel, rows, out) {
                _ = failure.set(error);
            }
        })?;
        if let Some(error) = failure.into_inner() {
            return Err(error);
        }
        let vectors = program.weights().map(|(id, weight)| {
            if !is_vector(weight.kind) {
                return Ok(Vec::new());
            }
            let mut values = vec![f32::from(weight.kind == WeightKind::Gain); weight.columns];
            if let Weights::Stored(reader) = source {
                reader.read(id, 0..1, DType::F32, cast_slice_mut(&mut values))?;
            }
            Ok(values)
        });
        Ok(Self { layout, squares, vectors: vectors.collect::<Result<_>>()? })
    }

    pub(crate) fn matrix(&self, weight: WeightId, gated: bool) -> Matrix<'_, F> {
        let index = self.layout.index[weight.index()][usize::from(gated)];
        let packing = self.layout.packings[index.expect("each op's matrix was packed")];
        Matrix { packing, squares: &self.squares[packing.first_square..][..packing.squares()] }
    }

    pub(crate) fn vector(&self, weight: WeightId) -> &[f32] {
        &self.vectors[weight.index()]
    }
}

fn load_panel<S: Simd, F: Format>(
    s: S,
    source: Weights<'_>,
    packing: &Packing,
    panel: usize,
    scratch: &mut [F::Element],
    out: &mut [Square<F>],
) -> Result<()> {
    let columns = packing.columns;
    let values = &mut scratch[..LANES * columns];
    for side in 0..2 {
        let rows = packing.rows(panel, side);
        let (filled, padding) = values.split_at_mut(rows.len() * columns);
        padding.fill(Zeroable::zeroed());
        match source {
            _ if rows.is_empty() => continue,
            Weights::Stored(reader) => reader.read(packing.weight, rows, F::DTYPE, cast_slice_mut(filled))?,
            Weights::Random => s.enter(
                #[inline(always)]
                || {
                    for (row, out) in rows.zip(filled.chunks_exact_mut(columns)) {
                        random_row::<S, F>(s, packing.weight, row, out);
                    }
                },
            ),
        }
        s.enter(
            #[inline(always)]
            || {
                for (group, squares) in (0..columns.div_ceil(LANES)).zip(out.as_chunks_mut::<2>().0) {
                    let square = transpose::<F>(&values[group * LANES..], columns, columns - group * LANES);
                    let (step, woven) = (F::Left::STEP, squares.as_flattened_mut());
                    for (from, to) in square.chunks_exact(step).zip(woven.chunks_exact_mut(2 * step)) {
                        to[side * step..][..step].copy_from_slice(from);
                    }
                }
            },
        );
    }
    Ok(())
}

/// The square of the first 16 of `width` columns, in 16 rows that are `stride` apart.
#[inline(always)]
fn transpose<F: Format>(values: &[F::Element], stride: usize, width: usize) -> Square<F> {
    let mut square = Square::<F>::zeroed();
    for lane in 0..LANES {
        let (row, place) = (&values[lane * stride..], &mut square[F::place(lane)]);
        if width >= LANES {
            place.copy_from_slice(&row[..LANES]);
        } else {
            place[..width].copy_from_slice(&row[..width]);
        }
    }
    // Interleaving the top half's steps with the bottom's four times is a transposition made of shuffles.
    let step = F::Left::STEP;
    for _ in 0..4 {
        let before = square;
        let (top, bottom) = before.as_flattened().split_at(LANES * LANES / 2);
        for (i, both) in square.as_flattened_mut().chunks_exact_mut(2 * step).enumerate() {
            both[..step].copy_from_slice(&top[i * step..][..step]);
            both[step..].copy_from_slice(&bottom[i * step..][..step]);
        }
    }
    square
}

#[inline(always)]
fn random_row<S: Simd, F: Format>(s: S, weight: WeightId, row: usize, out: &mut [F::Element]) {
    let key = Sampling { seed: weight.index() as u64, ..Sampling::GREEDY }.key(row as u32);
    let scale = (3.0 / out.len() as f32).sqrt() / i32::MAX as f32;
    for (group, out) in out.chunks_mut(LANES).enumerate() {
        let mut values = [0.0; LANES];
        for (lane, value) in values.iter_mut().enumerate() {
            *value = noise(key, (group * LANES + lane) as u32) as i32 as f32 * scale;
        }
        let rounded = F::round(s, s.load(&values));
        match out.first_chunk_mut() {
            Some(whole) => *whole = rounded,
            None => out.copy_from_slice(&rounded[..out.len()]),
        }
    }
}
