//! The carrier that needs nothing of the machine: plain copies to the host and back. Each rank's thread adds
//! one share of a sum, so a message crosses a card's link once each way. It cannot be part of a graph.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use everyarch_backend_api::{DType, Result};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use parking_lot::{RwLock, RwLockWriteGuard};

use super::Call;
use super::message::CHUNK;
use super::waiting::Meeting;
use super::wire::Carrier;
use crate::DevicePointer;
use crate::device::Stream;

/// Chunks that one rank writes, and that all read after the next meeting.
type Shelf = RwLock<Vec<u128>>;

/// A shelf only grows, so that a large message after a small one is not cleared first.
fn with_room(shelf: &Shelf, chunks: usize) -> RwLockWriteGuard<'_, Vec<u128>> {
    let mut shelf = shelf.write();
    if shelf.len() < chunks {
        shelf.resize(chunks, 0);
    }
    shelf
}

pub(super) struct HostCopies {
    dtype: DType,
    meeting: Meeting,
    parts: Vec<Shelf>,
    sums: Vec<Shelf>,
}

impl HostCopies {
    pub(super) fn new(ranks: usize, dtype: DType) -> Self {
        let shelves = || (0..ranks).map(|_| Shelf::default()).collect();
        Self { dtype, meeting: Meeting::new(ranks), parts: shelves(), sums: shelves() }
    }

    /// Shelves a rank's part, and waits for the others'.
    unsafe fn collect(&self, call: &Call<'_>, from: DevicePointer, chunks: usize) -> Result<()> {
        let (stream, mut part) = (&call.queue.stream, with_room(&self.parts[call.rank], chunks));
        // SAFETY: the caller vouches for the card's side, and the shelf is held until the stream is idle.
        unsafe { stream.driver.download(stream.handle, part.as_mut_ptr().cast(), from, chunks * CHUNK) }?;
        stream.synchronize()?;
        drop(part);
        self.meeting.attend(call.patience)
    }
}

/// Copies `total` chunks to the card, `each` from each shelf in turn, and waits.
unsafe fn deliver(
    stream: &Stream,
    shelves: &[Shelf],
    each: usize,
    total: usize,
    to: DevicePointer,
) -> Result<()> {
    let shelves: Vec<_> = shelves.iter().map(Shelf::read).collect();
    let queued = shelves.iter().zip((0..total).step_by(each)).try_for_each(|(shelf, first)| {
        let bytes: &[u8] = cast_slice(&shelf[..each.min(total - first)]);
        // SAFETY: the caller vouches for the card's side, and the shelves are held until the stream is idle.
        unsafe { stream.driver.upload(stream.handle, to.plus(first * CHUNK), bytes.as_ptr(), bytes.len()) }
    });
    queued.and(stream.synchronize())
}

/// Adds as the kernels do: in f32, in rank order.
fn add<T: Pod>(parts: &[&[u128]], sums: &mut [u128])
where
    [T]: HalfFloatSliceExt,
{
    /// Few enough to stay in the first cache.
    const ELEMENTS: usize = 2048;
    let (mut total, mut term) = ([0.0; ELEMENTS], [0.0; ELEMENTS]);
    for (index, out) in cast_slice_mut::<_, T>(sums).chunks_mut(ELEMENTS).enumerate() {
        let (total, term) = (&mut total[..out.len()], &mut term[..out.len()]);
        total.fill(0.0);
        for part in parts {
            cast_slice::<_, T>(part)[index * ELEMENTS..][..out.len()].convert_to_f32_slice(term);
            total.iter_mut().zip(&*term).for_each(|(total, term)| *total += term);
        }
        out.convert_from_f32_slice(total);
    }
}

impl Carrier for HostCopies {
    unsafe fn sum(&self, call: &Call<'_>, wire: DevicePointer, chunks: usize) -> Result<()> {
        // SAFETY: the caller vouches for the wire.
        unsafe { self.collect(call, wire, chunks) }?;
        let each = chunks.div_ceil(self.parts.len());
        let share = chunks.min(call.rank * each)..chunks.min((call.rank + 1) * each);
        {
            let parts: Vec<_> = self.parts.iter().map(Shelf::read).collect();
            let parts: Vec<_> = parts.iter().map(|part| &part[share.clone()]).collect();
            let add = if self.dtype == DType::BF16 { add::<bf16> } else { add::<f16> };
            add(&parts, &mut with_room(&self.sums[call.rank], each)[..share.len()]);
        }
        self.meeting.attend(call.patience)?;
        // SAFETY: as above.
        unsafe { deliver(&call.queue.stream, &self.sums, each, chunks, wire) }
    }

    unsafe fn gather(
        &self,
        call: &Call<'_>,
        input: DevicePointer,
        wire: DevicePointer,
        chunks: usize,
    ) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe {
            self.collect(call, input, chunks)?;
            deliver(&call.queue.stream, &self.parts, chunks, self.parts.len() * chunks, wire)?;
        }
        // Nobody shelves the next part until all have read this one.
        self.meeting.attend(call.patience)
    }

    fn stop(&self) {
        self.meeting.call_off();
    }
}
