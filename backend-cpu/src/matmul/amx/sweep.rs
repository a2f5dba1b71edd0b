//! One tile's way through the slab of a panel, a run at a time.

use std::ops::Range;

use super::{Run, Runs};
use crate::simd::{Amx, Lanes, Simd};

/// How many runs before its use a run is expanded or brought into the first-level cache.
pub(super) const LEAD: usize = 2;

pub(super) struct Sweep<'a, M> {
    pub(super) matrix: &'a M,
    pub(super) panel: usize,
    pub(super) slab: Range<usize>,
    /// For each of the matrix's runs, a vector of each row.
    pub(super) left: &'a [Lanes],
    /// The slab, if it is expanded: a ring of a power of two runs.
    pub(super) expanded: &'a mut [Run],
    /// Whether it falls to this tile to expand it.
    pub(super) is_first: bool,
}

impl<M: Runs> Sweep<'_, M> {
    /// Adds to the `sums` of any earlier slabs, and calls `meanwhile` after each run.
    #[inline(always)]
    pub(super) fn multiply<S: Simd>(self, s: S, sums: &mut [Lanes], mut meanwhile: impl FnMut()) {
        let Self { matrix, panel, slab, left, expanded, is_first } = self;
        let (rows, stored, mask) = (sums.len() / 2, matrix.stored(panel, 0), expanded.len().wrapping_sub(1));
        let unexpanded = if M::EXPANDS && is_first { slab.len() } else { 0 };
        for (run, out) in expanded[..LEAD.min(unexpanded)].iter_mut().enumerate() {
            let expand = matrix.expansion(s, stored, slab.start + run);
            unrolled!(part in Amx::GAPS, { expand(part, out) });
        }
        // SAFETY: a thread multiplies one tile at a time.
        let mut sums = unsafe { s.amx().begin(sums, slab.start > 0) };
        for (run, left) in left[slab.start * rows..slab.end * rows].chunks_exact(rows).enumerate() {
            if run + LEAD < unexpanded {
                let expand = matrix.expansion(s, stored, slab.start + run + LEAD);
                let [right, later] = expanded
                    .get_disjoint_mut([run & mask, (run + LEAD) & mask])
                    .expect("the ring is longer than the lead");
                sums.add(
                    left,
                    [&right[..], &right[1..]],
                    2,
                    #[inline(always)]
                    |part| expand(part, later),
                );
            } else {
                let right = match M::EXPANDS {
                    true => &expanded[run & mask],
                    false => &stored.as_chunks().0[slab.start + run],
                };
                if rows > Amx::ROWS / 2 {
                    sums.add(
                        left,
                        [right, &right[1..]],
                        2,
                        #[inline(always)]
                        |gap| {
                            const LINES: usize = Amx::TERMS / Amx::GAPS;
                            for line in gap * LINES..(gap + 1) * LINES {
                                Amx::prefetch(left.as_ptr().wrapping_add(LEAD * rows + line));
                                Amx::prefetch(right.as_ptr().wrapping_add(LEAD * Amx::TERMS + line));
                            }
                        },
                    );
                } else {
                    sums.add(left, [right, &right[1..]], 2, |_| Amx::pause());
                }
            }
            meanwhile();
        }
    }
}
