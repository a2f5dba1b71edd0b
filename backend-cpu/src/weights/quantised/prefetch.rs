//! What a low tile prefetches while it reads a panel as it is stored.

use std::ptr::without_provenance;
use std::sync::atomic::{Ordering, compiler_fence};

use super::codes::{Decoder, STEPS};
use super::{QuantisedLayout, Slab};
use crate::host::{PAGE_STREAMS, Reading};
use crate::matmul::{FAR_BYTES, even_part};
use crate::simd::{Lanes, Simd};

const LINE: usize = size_of::<Lanes>();
/// The most that [`Reading::TwoStreams`] fetches ahead. Twice this stays in the second-level cache.
const MOST_SPAN_BYTES: usize = 128 << 10;

/// Prefetches two vectors for the two that are read `at`, so that reading a run of memory fetches all of a later one.
#[inline(always)]
pub(crate) fn prefetch_pair<S: Simd>(s: S, reading: Reading, at: usize) {
    const PAIR: usize = 2 * LINE;
    const PAGE: usize = 4096;
    const BLOCK: usize = PAGE_STREAMS * PAGE;
    let ahead = match reading {
        Reading::OneStream | Reading::TwoStreams => at + FAR_BYTES,
        // Each page of the next block in turn.
        Reading::ManyStreams => {
            let pair = at % BLOCK / PAIR;
            (at / BLOCK + 1) * BLOCK + pair % PAGE_STREAMS * PAGE + pair / PAGE_STREAMS * PAIR
        }
    };
    s.prefetch_all(without_provenance::<Lanes>(ahead), 2);
}

/// The slabs in a span. With two streams, reading one span fetches the two halves of the next.
pub(super) fn span_slabs(layout: &QuantisedLayout) -> usize {
    even_part(layout.slabs, MOST_SPAN_BYTES / (layout.slab_len() * LINE))
}

/// Two addresses that move on as a slab's words are read. Each has half of the prefetches.
pub(super) struct Prefetcher {
    first: usize,
    /// From the first to the second.
    gap: usize,
    /// What they move for every 16 columns.
    pace: usize,
    /// If so, they only follow the words, and [`prefetch_pair`] leads.
    has_many_streams: bool,
}

impl Prefetcher {
    /// Also prefetches for the header of the `slab`, which has so many others `before` it in its span.
    #[inline(always)]
    pub(super) fn new<S: Simd, D: Decoder>(
        s: S,
        reading: Reading,
        layout: &QuantisedLayout,
        (slab, before): (&Slab<'_>, usize),
    ) -> Self {
        let (header, words) = (slab.header.as_ptr().addr(), slab.words.as_ptr().addr());
        if reading == Reading::TwoStreams {
            let span = (layout.span * layout.slab_len()).min(layout.panel_len()) * LINE;
            let (first, gap) = (header + span - before * layout.slab_len() * LINE / 2, span / 2);
            let mut own = Self { first, gap, pace: D::BITS * LINE / 2, has_many_streams: false };
            let end = first + (words - header) / 2;
            while own.first < end {
                s.prefetch(without_provenance(own.first));
                s.prefetch(without_provenance(own.first + gap));
                own.first = hidden(own.first + LINE);
            }
            return Self { first: end, ..own };
        }
        let mut at = header - size_of_val(slab.row_scales);
        while at < words {
            prefetch_pair(s, reading, at);
            at = hidden(at + 2 * LINE);
        }
        let has_many_streams = reading == Reading::ManyStreams;
        let first = if has_many_streams { words } else { words + FAR_BYTES };
        Self { first, gap: D::BITS.div_ceil(2) * LINE, pace: D::BITS * LINE, has_many_streams }
    }

    /// Comes before each step of 16 columns.
    #[inline(always)]
    pub(super) fn step<S: Simd, D: Decoder>(&mut self, s: S, step: usize) {
        let pairs = D::BITS.div_ceil(2);
        // A branch at every step would cost more than the spare prefetches of what is read next.
        if step == 0 && self.has_many_streams {
            for pair in 0..pairs {
                prefetch_pair(s, Reading::ManyStreams, hidden(self.first + pair * 2 * LINE));
            }
        }
        let line = (step * 2 * pairs).div_ceil(STEPS);
        if ((step + 1) * 2 * pairs).div_ceil(STEPS) > line {
            // Loads and prefetches stay in the order of their addresses.
            compiler_fence(Ordering::Acquire);
            s.prefetch(without_provenance(self.first + line / pairs * self.gap + line % pairs * LINE));
        }
        if step == STEPS - 1 {
            self.first = hidden(self.first + self.pace);
        }
    }
}

/// An address that the compiler cannot follow through a loop. It would keep a register for each use of it.
#[inline(always)]
fn hidden(address: usize) -> usize {
    cfg_select! {
        target_arch = "x86_64" => {{
            let mut address = address;
            // SAFETY: it has no instruction.
            unsafe { std::arch::asm!("/* {} */", inout(reg) address, options(nomem, nostack, preserves_flags)) };
            address
        }}
        _ => { address }
    }
}
