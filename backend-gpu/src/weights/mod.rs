//! Puts a program's weights on the device: streamed from the host, or made there.

mod block_scales;
mod blocks;
mod packing;
mod stored;
mod w8a8;

use std::sync::Arc;

use everyarch_backend_api::{Result, Shard, Weight, WeightId, Weights};

use self::stored::Unpacked;
pub(crate) use self::stored::{MatrixFormat, Stored};
use crate::device::{Allocation, Event, Modules, Queue, Staging, Stream};

/// One piece is read while another is copied. Ranks load at the same time, so they divide a piece's bytes,
/// down to the least that still reads at full speed.
const PIECE_BYTES: usize = 32 << 20;
const LEAST_PIECE_BYTES: usize = 8 << 20;

/// Fills `places`, which has one for each weight, and waits.
pub(crate) fn load(
    stream: &Arc<Stream>,
    modules: &Modules,
    shard: Shard<'_>,
    places: &[Allocation],
) -> Result<()> {
    let Shard { program, weights } = shard;
    let stored = |weight| Stored::of(weight, program.dtype());
    let (streamed, made): (Vec<_>, Vec<_>) = (program.weights().zip(places)).partition(|((_, weight), _)| {
        matches!(weights, Weights::Stored(_)) || stored(*weight).is_in_blocks()
    });
    let queue = &mut Queue::new(stream);
    for ((id, weight), place) in made {
        stored(weight).make_random(queue, modules, id.index() as u32, place)?;
    }
    if !streamed.is_empty() {
        stream_from_host(stream, modules, shard, &streamed)?;
    }
    stream.synchronize()
}

fn stream_from_host(
    stream: &Arc<Stream>,
    modules: &Modules,
    Shard { program, weights }: Shard<'_>,
    streamed: &[((WeightId, Weight), &Allocation)],
) -> Result<()> {
    let share = (PIECE_BYTES / program.rank().count).max(LEAST_PIECE_BYTES);
    let stored = |weight| Stored::of(weight, program.dtype());
    let piece_of = |weight| stored(weight).bytes().min(share).max(stored(weight).band().1);
    let piece_bytes = streamed.iter().map(|&((_, weight), _)| piece_of(weight)).max().unwrap_or(0);
    let piece = || -> Result<_> { Ok((Staging::new(stream, piece_bytes), Event::now(stream)?)) };
    let mut pieces = [piece()?, piece()?];
    let unpacked = &mut Unpacked::new(modules, program.dtype())?;

    for &((id, weight), place) in streamed {
        let (band_rows, band_bytes) = stored(weight).band();
        let tail = stored(weight).tail_bytes();
        place.fill(stored(weight).bytes() - tail, 0, tail)?;
        let piece_rows = piece_bytes / band_bytes * band_rows;
        for first in (0..weight.rows).step_by(piece_rows) {
            let rows = first..weight.rows.min(first + piece_rows);
            pieces.swap(0, 1);
            let (staging, copied) = &mut pieces[0];
            copied.wait()?;
            let bytes = &mut staging.bytes()[..rows.len().div_ceil(band_rows) * band_bytes];
            stored(weight).read(weights, (id, rows), unpacked, bytes)?;
            // SAFETY: the piece is not touched again until `copied` has been reached.
            unsafe { place.upload(first / band_rows * band_bytes, bytes) }?;
            copied.record()?;
        }
    }
    Ok(())
}
