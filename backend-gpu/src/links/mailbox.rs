//! The route of our own kernels, through memory that every rank can write: on the cards, or on the host.
//! `kernels/ops/collective_mailbox.h` has the protocol and the layout.

use std::sync::Arc;
use std::time::Duration;

use everyarch_backend_api::Result;

use super::message::{CHUNK, Content, Message, Norm, Traffic};
use super::waiting::within;
use super::{Call, Member, Route};
use crate::abi::{self, Deal, GatherPushArguments, SumArguments, SumNormArguments};
use crate::device::{Allocation, DevicePointer, Kernel, Mapped, Stream};

/// A block has this many flags.
pub(crate) const MAX_RANKS: usize = abi::FLAG_STRIDE as usize;
const MAX_BLOCKS: usize = abi::MAX_BLOCKS as usize;
const FLAG_BYTES: usize = MAX_BLOCKS * MAX_RANKS * 4;
/// A block is worth starting for a chunk to each of its threads.
const LEAST_SPAN: usize = 256;
/// What all ranks may send one block in a round. Over 64 blocks, a round then takes NVLink several times
/// longer than its signals do.
const ROUND_CHUNKS: usize = (128 << 10) / CHUNK;
/// How long a card gets to take the order to stop. If it does not, its waits still time out.
const STOP_PATIENCE: Duration = Duration::from_secs(5);

/// Blocks wait for each other, so all must be resident at once. Ranks that share a card also leave half of it
/// free, for the kernels that come before the one that they wait for.
pub(super) fn resident_blocks(members: &[Member]) -> usize {
    let resident = members.iter().map(|member| match member.sharers(members) {
        1 => member.multiprocessors,
        sharers => member.multiprocessors / (2 * sharers),
    });
    resident.min().unwrap_or(1)
}

/// The size of every rank's mailbox.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    ranks: usize,
    blocks: usize,
    slot_chunks: usize,
}

impl Geometry {
    pub(super) fn new(ranks: usize, resident: usize, traffic: Traffic) -> Self {
        Self::fitting(ranks, resident, traffic.sum_chunks.max(traffic.gather_chunks))
    }

    fn fitting(ranks: usize, resident: usize, largest_chunks: usize) -> Self {
        let blocks = largest_chunks.div_ceil(LEAST_SPAN).min(resident).clamp(1, MAX_BLOCKS);
        let spans = largest_chunks.div_ceil(blocks * LEAST_SPAN).min(ROUND_CHUNKS / ranks / LEAST_SPAN);
        Self { ranks, blocks, slot_chunks: spans.max(1) * LEAST_SPAN }
    }

    pub(super) fn bytes(self) -> usize {
        FLAG_BYTES + 2 * self.blocks * self.ranks * self.slot_chunks * CHUNK
    }

    /// A block takes `spans` spans in a turn. The turns are as few as the slots allow, and about equal.
    fn deal(self, chunks: usize, spans: usize) -> Deal {
        let share = chunks.div_ceil(spans);
        let blocks = share.div_ceil(LEAST_SPAN).min(self.blocks);
        let turns = share.div_ceil(blocks * self.slot_chunks);
        // Spans start on whole cache lines.
        let span = share.div_ceil(blocks * turns).next_multiple_of(8);
        Deal { chunks: chunks as u32, span: span as u32, blocks: blocks as u32, unused: 0 }
    }

    /// The same when each block takes whole rows.
    fn deal_rows(self, chunks: usize, rows: usize, spans: usize) -> Deal {
        let blocks = rows.min(self.blocks);
        let longest = Self { blocks: 1, ..self }.deal(rows.div_ceil(blocks) * (chunks / rows), spans);
        Deal { chunks: chunks as u32, blocks: blocks as u32, ..longest }
    }
}

/// For terms that are stored in one format.
struct SumKernels {
    push: Kernel,
    scatter: Kernel,
    push_to_norm: Kernel,
    push_row_to_norm: Kernel,
    scatter_to_norm: Kernel,
}

/// What one rank launches with.
struct Office {
    mail: abi::Mailboxes,
    /// For f32 terms, and for narrow ones.
    sums: [SumKernels; 2],
    gather: Kernel,
    stop: Allocation,
    /// The order to stop must pass the kernels that it is for.
    stop_stream: Arc<Stream>,
    _state: [Allocation; 2],
}

pub(super) struct Mailboxes {
    geometry: Geometry,
    /// First, because dropping these waits for every rank's stream.
    offices: Vec<Office>,
    _on_cards: Vec<Allocation>,
    _on_host: Option<Mapped>,
}

impl Mailboxes {
    /// Unless they are `on_host`, every card must have been given access to the others.
    pub(super) fn new(
        members: &[Member],
        streams: &[Arc<Stream>],
        traffic: Traffic,
        on_host: bool,
    ) -> Result<Self> {
        let geometry = Geometry::new(members.len(), resident_blocks(members), traffic);
        let (ranks, bytes) = (members.len(), geometry.bytes());
        let (on_cards, mapped): (Vec<Allocation>, _) = if on_host {
            (vec![], Some(Mapped::zeroed(&members[0].driver, ranks * bytes)?))
        } else {
            (streams.iter().map(|stream| Allocation::coherent(stream, bytes)).collect::<Result<_>>()?, None)
        };
        let office = |(rank, (member, stream)): (usize, (&Member, &Arc<Stream>))| -> Result<Office> {
            let addresses: Vec<DevicePointer> = match &mapped {
                Some(memory) => {
                    let first = memory.address_for(&*member.driver)?;
                    (0..ranks).map(|owner| first.plus(owner * bytes)).collect()
                }
                None => on_cards.iter().map(Allocation::pointer).collect(),
            };
            let stop = Allocation::coherent(stream, 4)?;
            let rounds = Allocation::zeroed(stream, 4 * MAX_BLOCKS)?;
            let boxes = Allocation::new(stream, size_of_val(&*addresses))?;
            // This also waits for the zeros above, which must be there before another rank writes.
            boxes.write(bytemuck::cast_slice(&addresses))?;
            let sums = |suffix: &str| -> Result<_> {
                let kernel = |name| member.modules.get(&format!("all_reduce_{name}{suffix}"), traffic.dtype);
                Ok(SumKernels {
                    push: kernel("push")?,
                    scatter: kernel("scatter")?,
                    push_to_norm: kernel("push_norm")?,
                    push_row_to_norm: kernel("push_row")?,
                    scatter_to_norm: kernel("scatter_norm")?,
                })
            };
            Ok(Office {
                mail: abi::Mailboxes {
                    boxes: boxes.pointer(),
                    own: addresses[rank],
                    board: addresses[if on_host { 0 } else { rank }],
                    rounds: rounds.pointer(),
                    stop: stop.pointer(),
                    patience_ns: 0,
                    rank: rank as u32,
                    ranks: ranks as u32,
                    slot_chunks: geometry.slot_chunks as u32,
                    on_host: on_host.into(),
                },
                sums: [sums("")?, sums("_narrow")?],
                gather: member.modules.get("all_gather_push", traffic.dtype)?,
                stop,
                stop_stream: Stream::new(&member.driver)?,
                _state: [boxes, rounds],
            })
        };
        let offices = members.iter().zip(streams).enumerate().map(office).collect::<Result<_>>()?;
        Ok(Self { geometry, offices, _on_cards: on_cards, _on_host: mapped })
    }
}

impl Route for Mailboxes {
    unsafe fn carry(&self, call: &mut Call<'_>, Message { chunks, content }: Message) -> Result<()> {
        let office = &self.offices[call.rank];
        let mail = abi::Mailboxes { patience_ns: call.patience.as_nanos() as u64, ..office.mail };
        let (kernel, spans) = match content {
            Content::Sum { is_narrow, .. } if call.one_shot => (&office.sums[usize::from(is_narrow)].push, 1),
            Content::Sum { is_narrow, .. } => {
                (&office.sums[usize::from(is_narrow)].scatter, self.geometry.ranks)
            }
            Content::Gather { .. } => (&office.gather, 1),
        };
        let deal = self.geometry.deal(chunks, spans);
        let grid = [deal.blocks as usize, 1, 1];
        // SAFETY: each kernel gets its own struct, the deal fits the mailboxes, and the caller vouches for
        // the message.
        unsafe {
            match content {
                Content::Sum { terms, .. } => {
                    call.queue.launch(kernel, grid, &SumArguments { mail, terms, deal })
                }
                Content::Gather { input, columns } => {
                    call.queue.launch(kernel, grid, &GatherPushArguments { mail, input, columns, deal })
                }
            }
        }
    }

    unsafe fn carry_to_norm(&self, call: &mut Call<'_>, sum: Message, norm: &Norm) -> Option<Result<()>> {
        let (office, Content::Sum { terms, is_narrow }) = (&self.offices[call.rank], sum.content) else {
            return None;
        };
        let mail = abi::Mailboxes { patience_ns: call.patience.as_nanos() as u64, ..office.mail };
        let spans = if call.one_shot { 1 } else { self.geometry.ranks };
        let deal = self.geometry.deal_rows(sum.chunks, norm.rows, spans);
        let is_one_row_each = deal.blocks as usize == norm.rows && deal.span * deal.blocks >= deal.chunks;
        let kernels = &office.sums[usize::from(is_narrow)];
        let kernel = match call.one_shot {
            true if is_one_row_each && norm.fits_in_registers() => &kernels.push_row_to_norm,
            true => &kernels.push_to_norm,
            false => &kernels.scatter_to_norm,
        };
        let arguments = SumNormArguments {
            sum: SumArguments { mail, terms, deal },
            norm: norm.arguments,
            second: norm.second,
        };
        // SAFETY: as in `carry`, and the caller vouches for the norm.
        Some(unsafe { call.queue.launch(kernel, [deal.blocks as usize, 1, 1], &arguments) })
    }

    fn stop(self: Arc<Self>) {
        for rank in 0..self.offices.len() {
            let route = self.clone();
            // A card that has failed refuses, and has no wait left to end.
            let _ = within(STOP_PATIENCE, move || {
                let Office { stop, stop_stream, .. } = &route.offices[rank];
                stop.fill_beside(stop_stream, 0xff)
            });
        }
    }

    fn stop_word(&self, rank: usize) -> Option<&Allocation> {
        Some(&self.offices[rank].stop)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_deal_of_any_size_fits_the_mailboxes(
            ranks in 2..=MAX_RANKS,
            resident in 0..140usize,
            largest in 0..1usize << 24,
            chunks in prop_oneof![1..5000usize, 1..1usize << 26],
            rows in 1..2000usize,
            one_shot: bool,
        ) {
            let geometry = Geometry::fitting(ranks, resident, largest);
            let spans = if one_shot { 1 } else { ranks };
            for deal in [geometry.deal(chunks, spans), geometry.deal_rows(chunks.next_multiple_of(rows), rows, spans)] {
                prop_assert!((1..=geometry.slot_chunks).contains(&(deal.span as usize)));
                prop_assert!((1..=geometry.blocks).contains(&(deal.blocks as usize)));
            }
            prop_assert!(geometry.bytes() <= FLAG_BYTES + (16 << 20));
        }
    }
}
