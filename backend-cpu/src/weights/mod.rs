//! A program's weights, packed as they load into the order in which products read them.
//!
//! Each [`Encoding`] has a module that packs and unpacks it, and only this file tells them apart.

mod dense;
mod panels;
pub(crate) mod quantised;
mod w8a8;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::{cast_slice, cast_slice_mut};
use everyarch_backend_api::{Bytes, DType, Encoding, Program, Result, WeightId, WeightKind, Weights};

pub(crate) use self::dense::DenseMatrix;
pub(crate) use self::panels::PanelGrid;
use self::quantised::{Multiplier, QuantisedLayout, QuantisedMatrix};
use self::w8a8::W8A8Matrix;
use crate::format::{Format, Left};
use crate::matmul::handover::TileKind;
use crate::matmul::{self, Matmul, Workplace};
use crate::memory::{Disjoint, Region, bytes_of};
use crate::simd::{LANES, Lanes, Simd};
use crate::threads::ThreadPool;

/// A weight as some op reads it. Ops that agree share one copy, as a tied head does with the embedding.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct MatrixId {
    pub(crate) weight: WeightId,
    pub(crate) gated: bool,
}

/// Vectors of scratch memory on each thread, for a product with rows of so many `columns`.
pub(crate) fn product_scratch(columns: usize) -> usize {
    matmul::scratch(columns).saturating_add(quantised::SCRATCH.max(matmul::AMX_SLAB_COLUMNS))
}

/// Vectors of the workspace for each row of such a product's input.
pub(crate) fn workspace_row(encoding: Encoding, columns: usize) -> usize {
    match encoding {
        Encoding::Dense | Encoding::Integer(_) | Encoding::Blocks(_) => columns.div_ceil(LANES),
        Encoding::W8A8 => everyarch_backend_api::w8a8::padded(columns) / LANES,
    }
}

/// Whether a product with a matrix in `encoding` can read its input in such tiles.
pub(crate) fn takes_tiles(encoding: Encoding, tiles: TileKind) -> bool {
    match encoding {
        Encoding::Dense => true,
        // Only AMX multiplies them in bf16.
        Encoding::Integer(_) | Encoding::Blocks(_) => tiles == TileKind::Amx,
        Encoding::W8A8 => false,
    }
}

/// What the name of a product's kernel says of its matrix.
pub(crate) fn kernel_variant(encoding: Encoding) -> String {
    encoding.name().map_or_else(String::new, |name| format!("_{name}"))
}

enum Encoded {
    Dense,
    Quantised(Box<QuantisedLayout>),
    W8A8,
}

/// Where one matrix is, in vectors.
struct Placement {
    weight: WeightId,
    grid: PanelGrid,
    encoded: Encoded,
    first: usize,
    panel_len: usize,
}

impl Placement {
    fn new(program: &Program, id: MatrixId, first: usize) -> Self {
        let (weight, grid, dtype) = (id.weight, PanelGrid::new(program, id), program.dtype());
        let (encoded, panel_len) = match program.weight(weight).encoding().expect("ops multiply by matrices")
        {
            Encoding::Dense => {
                let square_len = LANES * LANES * dtype.size() / size_of::<Lanes>();
                (Encoded::Dense, grid.squares_per_panel().saturating_mul(square_len))
            }
            Encoding::Integer(_) | Encoding::Blocks(_) => {
                let layout = QuantisedLayout::new(program, weight, grid);
                (Encoded::Quantised(Box::new(layout)), layout.panel_len())
            }
            Encoding::W8A8 => (Encoded::W8A8, w8a8::panel_len(&grid)),
        };
        Self { weight, grid, encoded, first, panel_len }
    }

    fn vectors(&self) -> Range<usize> {
        self.first..self.first.saturating_add(self.grid.panels().saturating_mul(self.panel_len))
    }
}

/// Where each of a program's weights goes.
pub(crate) struct WeightLayout {
    placements: Vec<Placement>,
    /// For each weight, its place in `placements` when it is not gated and when it is.
    index: Vec<[Option<usize>; 2]>,
    /// Vectors in all the matrices.
    len: usize,
}

impl WeightLayout {
    pub(crate) fn new(program: &Program, matrices: impl Iterator<Item = MatrixId>) -> Self {
        let mut layout =
            Self { placements: Vec::new(), index: vec![[None; 2]; program.weights().len()], len: 0 };
        for id in matrices {
            layout.index[id.weight.index()][usize::from(id.gated)].get_or_insert_with(|| {
                let placement = Placement::new(program, id, layout.len);
                layout.len = placement.vectors().end;
                layout.placements.push(placement);
                layout.placements.len() - 1
            });
        }
        layout
    }

    pub(crate) fn size(&self, program: &Program) -> Bytes {
        let terms = program.weights().filter(|(_, weight)| weight.encoding().is_none());
        bytes_of::<Lanes>(self.len) + terms.map(|(_, weight)| bytes_of::<f32>(weight.columns)).sum()
    }

    /// Vectors of scratch memory that loading needs on each thread: one side of a panel.
    pub(crate) fn scratch(&self) -> usize {
        self.placements.iter().map(|placement| placement.grid.columns).max().unwrap_or(0)
    }
}

pub(crate) struct PackedWeights<F> {
    layout: WeightLayout,
    matrices: Region<Lanes>,
    /// Gains and biases by weight; empty for a matrix.
    vectors: Vec<Vec<f32>>,
    format: PhantomData<fn() -> F>,
}

impl<F: Format> PackedWeights<F> {
    /// One matrix at a time, because the reader holds on to what it has begun.
    pub(crate) fn load<S: Simd>(
        s: S,
        pool: &mut ThreadPool,
        program: &Program,
        layout: WeightLayout,
        source: Weights<'_>,
    ) -> Result<Self> {
        let mut matrices = Region::<Lanes>::new(layout.len)?.with_huge_pages();
        for placement @ Placement { weight, grid, encoded, panel_len, .. } in &layout.placements {
            let (out, failure) = (Disjoint::new(&mut matrices[placement.vectors()]), OnceLock::new());
            pool.run(grid.panels(), |panel, scratch| {
                // SAFETY: panels do not overlap, and each is one task.
                let out = unsafe { out.part(panel * panel_len, *panel_len) };
                let outcome = match encoded {
                    _ if failure.get().is_some() => return,
                    Encoded::Dense => {
                        let (scratch, out) = (cast_slice_mut(scratch), cast_slice_mut(out));
                        dense::load_panel::<S, F>(s, source, (*weight, grid), panel, scratch, out)
                    }
                    Encoded::Quantised(layout) => quantised::load_panel(s, source, layout, panel, out),
                    Encoded::W8A8 => w8a8::load_panel(s, source, (*weight, grid), panel, out),
                };
                _ = outcome.map_err(|error| failure.set(error));
            })?;
            failure.into_inner().map_or(Ok(()), Err)?;
        }
        let vectors = program.weights().map(|(id, weight)| {
            if weight.encoding().is_some() {
                return Ok(Vec::new());
            }
            let mut values = vec![f32::from(weight.kind == WeightKind::Gain); weight.columns];
            if let Weights::Stored(reader) = source {
                reader.read(id, 0..1, DType::F32, cast_slice_mut(&mut values))?;
            }
            Ok(values)
        });
        Ok(Self { layout, matrices, vectors: vectors.collect::<Result<_>>()?, format: PhantomData })
    }

    fn find(&self, id: MatrixId) -> (&Placement, &[Lanes]) {
        let index = self.layout.index[id.weight.index()][usize::from(id.gated)];
        let placement = &self.layout.placements[index.expect("each op asks for its matrices")];
        (placement, &self.matrices[placement.vectors()])
    }

    pub(crate) fn vector(&self, weight: WeightId) -> &[f32] {
        &self.vectors[weight.index()]
    }

    /// A matrix that is known to be dense.
    fn dense(&self, id: MatrixId) -> DenseMatrix<'_, F> {
        let (placement, vectors) = self.find(id);
        DenseMatrix { grid: placement.grid, squares: cast_slice(vectors) }
    }

    /// Writes one row of a table, times `scale`.
    #[inline(always)]
    pub(crate) fn look_up<S: Simd>(&self, s: S, table: MatrixId, row: usize, scale: f32, out: &mut [f32]) {
        let (placement, vectors) = self.find(table);
        if let Encoded::Quantised(layout) = &placement.encoded {
            return QuantisedMatrix { layout, vectors }.copy_row(row, scale, out);
        }
        for (out, values) in out.chunks_mut(LANES).zip(self.dense(table).row_vectors(row)) {
            s.store_front(s.mul(s.load(&values), s.splat(scale)), out);
        }
    }

    /// Tells waiting threads which matrix to prefetch.
    pub(crate) fn forecast(&self, pool: &ThreadPool, id: MatrixId) {
        let (placement, vectors) = self.find(id);
        matmul::forecast(pool, cast_slice(vectors), placement.grid.panels());
    }

    /// Runs a product with the kernel for its matrix's encoding.
    pub(crate) fn multiply<S: Simd>(
        &self,
        (s, multiplier): (S, &dyn Multiplier),
        at: Workplace<'_>,
        op: Matmul<'_, MatrixId>,
        out: &mut [f32],
    ) -> Result<()> {
        let (placement, vectors) = self.find(op.matrix);
        match &placement.encoded {
            Encoded::Dense => {
                let op = op.map(|id| self.dense(id));
                #[cfg(target_arch = "x86_64")]
                if const { F::Left::AMX } {
                    return op.map(matmul::amx::OnAmx).run(s, at, out);
                }
                op.run(s, at, out)
            }
            Encoded::Quantised(layout) => {
                multiplier.multiply(at, op.map(|_| QuantisedMatrix { layout, vectors }), out)
            }
            Encoded::W8A8 => {
                multiplier.multiply_w8a8(at, op.map(|_| W8A8Matrix { grid: placement.grid, vectors }), out)
            }
        }
    }
}
