//! The routes on which kernels only pack and unpack a buffer, and a [`Carrier`] moves it. Terms that are
//! already in 16 bits are summed where they are.

use std::sync::Arc;

use everyarch_backend_api::Result;

use super::message::{CHUNK, Content, Message, Traffic};
use super::{Call, Member, Route};
use crate::abi::{ConvertArguments, PlaceArguments};
use crate::device::{Allocation, DevicePointer, Kernel, Stream};

/// Pieces this large run at a link's full rate.
const MOST_CHUNKS: usize = (64 << 20) / CHUNK;
const LEAST_CHUNKS: usize = 512;

/// Moves chunks between the ranks' cards, in the order of the call's stream.
///
/// # Safety
///
/// The pointers must name enough memory on the rank's card, which outlives the stream's work.
pub(super) trait Carrier: Send + Sync + 'static {
    /// Replaces 16-bit terms by their sums.
    unsafe fn sum(&self, call: &Call<'_>, wire: DevicePointer, chunks: usize) -> Result<()>;
    /// Puts every rank's `input` in `wire`, in rank order.
    unsafe fn gather(
        &self,
        call: &Call<'_>,
        input: DevicePointer,
        wire: DevicePointer,
        chunks: usize,
    ) -> Result<()>;
    /// As [`Route::stop`].
    fn stop(&self);
}

struct End {
    wire: Allocation,
    pack: Kernel,
    unpack: Kernel,
    place: Kernel,
}

pub(super) struct Wire<C> {
    /// Before the buffers, since freeing one waits for whatever the carrier has left running.
    carrier: C,
    ends: Vec<End>,
    chunks: usize,
}

/// The size of each rank's buffer.
pub(super) fn wire_chunks(ranks: usize, traffic: Traffic) -> usize {
    traffic.sum_chunks.max(ranks * traffic.gather_chunks).clamp(LEAST_CHUNKS, MOST_CHUNKS)
}

impl<C> Wire<C> {
    pub(super) fn new(
        members: &[Member],
        streams: &[Arc<Stream>],
        traffic: Traffic,
        carrier: C,
    ) -> Result<Self> {
        let chunks = wire_chunks(members.len(), traffic);
        let end = |(member, stream): (&Member, _)| {
            Ok(End {
                // Zeroed, because a step that was stopped unpacks what never came.
                wire: Allocation::zeroed(stream, chunks * CHUNK)?,
                pack: member.modules.get("all_reduce_pack", traffic.dtype)?,
                unpack: member.modules.get("all_reduce_unpack", traffic.dtype)?,
                place: member.modules.get("all_gather_place", traffic.dtype)?,
            })
        };
        Ok(Self { carrier, ends: members.iter().zip(streams).map(end).collect::<Result<_>>()?, chunks })
    }
}

impl<C: Carrier> Route for Wire<C> {
    unsafe fn carry(&self, call: &mut Call<'_>, Message { chunks, content }: Message) -> Result<()> {
        let end = &self.ends[call.rank];
        let parts = if matches!(content, Content::Sum { .. }) { 1 } else { self.ends.len() };
        let (wire, most) = (end.wire.pointer(), self.chunks / parts);
        for first in (0..chunks).step_by(most) {
            let count = most.min(chunks - first);
            let grid = |kernel: &Kernel| [count.div_ceil(kernel.threads()), parts, 1];
            // SAFETY: the piece fits the wire, and the caller vouches for the message.
            unsafe {
                match content {
                    Content::Gather { input, columns } => {
                        let piece =
                            PlaceArguments { columns, wire, first: first as u32, count: count as u32 };
                        self.carrier.gather(call, input.plus(first * CHUNK), wire, count)?;
                        call.queue.launch(&end.place, grid(&end.place), &piece)?;
                    }
                    Content::Sum { terms, is_narrow: true } => {
                        self.carrier.sum(call, terms.values.plus(first * CHUNK), count)?;
                    }
                    Content::Sum { terms, is_narrow: false } => {
                        let piece =
                            ConvertArguments { terms, wire, first: first as u32, count: count as u32 };
                        call.queue.launch(&end.pack, grid(&end.pack), &piece)?;
                        self.carrier.sum(call, wire, count)?;
                        call.queue.launch(&end.unpack, grid(&end.unpack), &piece)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn stop(self: Arc<Self>) {
        self.carrier.stop();
    }
}
