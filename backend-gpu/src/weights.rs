//! Puts a program's weights on the device: streamed from the host, or made there.

use std::ops::Range;
use std::sync::Arc;

use everyarch_backend_api::{
    DType, Program, QuantisedRows, Result, Weight, WeightId, WeightKind, WeightReader,
};

use crate::abi::{RandomCodes, RandomMatrix, stride_of};
use crate::kernels::Modules;
use crate::launcher::Queue;
use crate::packing::{SLAB_ROWS, Slab, affine};
use crate::resources::{Allocation, Event, Staging, Stream};

/// One piece is read while another is copied. Ranks load at the same time, so they divide a piece's bytes,
/// down to the least that still reads at full speed.
const PIECE_BYTES: usize = 32 << 20;
const LEAST_PIECE_BYTES: usize = 8 << 20;

fn format_of(weight: Weight, program: &Program) -> DType {
    if weight.kind == WeightKind::Matrix(everyarch_backend_api::Encoding::Dense) {
        program.dtype()
    } else {
        DType::F32
    }
}

/// The fewest rows that are stored apart from the rest, and their bytes.
fn band(weight: Weight, program: &Program) -> (usize, usize) {
    match weight.kind {
        WeightKind::Matrix(everyarch_backend_api::Encoding::Integer(packing)) => {
            (SLAB_ROWS, Slab::new(packing, weight.columns).bytes)
        }
        _ => (1, stride_of(weight.columns) * format_of(weight, program).size()),
    }
}

pub(crate) fn bytes_of(weight: Weight, program: &Program) -> usize {
    let (rows, bytes) = band(weight, program);
    weight.rows.div_ceil(rows).saturating_mul(bytes)
}

/// Reads rows of weights in the device's layout.
struct Converter<'a> {
    program: &'a Program,
    reader: &'a dyn WeightReader,
    codes: Vec<u8>,
    zeros: Vec<u8>,
    scales: Vec<f32>,
}

impl Converter<'_> {
    fn read(&mut self, id: WeightId, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        let (weight, count) = (self.program.weight(id), rows.len());
        if let WeightKind::Matrix(everyarch_backend_api::Encoding::Integer(packing)) = weight.kind {
            let groups = count * packing.groups(weight.columns);
            let Self { codes, zeros, scales, .. } = self;
            codes.resize(count * weight.columns, 0);
            zeros.resize(groups, 0);
            scales.resize(groups, 0.0);
            self.reader.read_quantised(id, rows, QuantisedRows { codes, zeros, scales })?;
            let rows = QuantisedRows { codes, zeros, scales };
            Slab::new(packing, weight.columns).pack(&rows, self.program.dtype(), out);
            return Ok(());
        }
        let format = format_of(weight, self.program);
        let (tight, padded) = (weight.columns * format.size(), out.len() / count);
        self.reader.read(id, rows, format, &mut out[..count * tight])?;
        if padded != tight {
            for row in (0..count).rev() {
                out.copy_within(row * tight..(row + 1) * tight, row * padded);
                out[row * padded + tight..(row + 1) * padded].fill(0);
            }
        }
        Ok(())
    }
}

pub(crate) fn stream_from_host(
    stream: &Arc<Stream>,
    program: &Program,
    reader: &dyn WeightReader,
    places: &[Allocation],
) -> Result<()> {
    let share = (PIECE_BYTES / program.rank().count).max(LEAST_PIECE_BYTES);
    let piece_of = |weight| bytes_of(weight, program).min(share).max(band(weight, program).1);
    let piece_bytes = program.weights().map(|(_, weight)| piece_of(weight)).max().unwrap_or(0);
    let piece = || -> Result<_> { Ok((Staging::new(stream, piece_bytes), Event::now(stream)?)) };
    let mut pieces = [piece()?, piece()?];
    let mut converter = Converter { program, reader, codes: vec![], zeros: vec![], scales: vec![] };

    for ((id, weight), place) in program.weights().zip(places) {
        let (band_rows, band_bytes) = band(weight, program);
        let piece_rows = piece_bytes / band_bytes * band_rows;
        for first in (0..weight.rows).step_by(piece_rows) {
            let rows = first..weight.rows.min(first + piece_rows);
            pieces.swap(0, 1);
            let (staging, copied) = &mut pieces[0];
            copied.wait()?;
            let bytes = &mut staging.bytes()[..rows.len().div_ceil(band_rows) * band_bytes];
            converter.read(id, rows, bytes)?;
            // SAFETY: the piece is not touched again until `copied` has been reached.
            unsafe { place.upload(first / band_rows * band_bytes, bytes) }?;
            copied.record()?;
        }
    }
    stream.synchronize()
}

pub(crate) fn make_random(
    queue: &mut Queue,
    modules: &Modules,
    program: &Program,
    places: &[Allocation],
) -> Result<()> {
    let dtype = program.dtype();
    let (matrix, codes) = (modules.get("random_matrix", dtype)?, modules.get("random_codes", dtype)?);
    for ((id, weight), place) in program.weights().zip(places) {
        let (out, seed, bound) = (place.pointer(), id.index() as u32, (3.0 / weight.columns as f32).sqrt());
        match weight.kind {
            WeightKind::Matrix(everyarch_backend_api::Encoding::Dense) => {
                let arguments = RandomMatrix { out, width: weight.columns as u32, seed, bound, unused: 0 };
                // SAFETY: the allocation has this many padded rows.
                unsafe { queue.launch(&matrix, [weight.rows, 1, 1], &arguments) }?;
            }
            WeightKind::Matrix(everyarch_backend_api::Encoding::Integer(packing)) => {
                let (slab, zero) = (Slab::new(packing, weight.columns), 1 << (packing.bits - 1));
                let arguments = RandomCodes {
                    out,
                    slab_words: (slab.bytes / 4) as u32,
                    code_words: (slab.code_bytes / 4) as u32,
                    seed,
                    affine: affine(dtype, bound / f32::from(zero), zero),
                };
                // SAFETY: the allocation has this many slabs.
                unsafe { queue.launch(&codes, [weight.rows.div_ceil(SLAB_ROWS), 1, 1], &arguments) }?;
            }
            WeightKind::Gain | WeightKind::Bias => {
                let mut values = vec![f32::from(weight.kind == WeightKind::Gain); weight.columns];
                values.resize(stride_of(weight.columns), 0.0);
                place.write(bytemuck::cast_slice(&values))?;
            }
        }
    }
    Ok(())
}
