//! Chooses each row's experts, and sorts the choices by expert.

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use everyarch_backend_api::ops::Routing;
use everyarch_backend_api::{Bytes, Result};

use crate::matmul::grouped::Band;
use crate::memory::{Disjoint, Region, bytes_of};
use crate::simd::{Lanes, Simd};
use crate::threads::ThreadPool;

/// Rows in a task. Fewer are not worth handing to another thread.
const TASK_ROWS: usize = 32;
/// Vectors of scratch memory on each thread.
pub(super) const SCRATCH: usize = Routing::MAX_EXPERTS * size_of::<u64>() / size_of::<Lanes>();

/// One of a row's experts.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Pick {
    expert: u32,
    pub(super) weight: f32,
    /// Where it comes when all are sorted by expert.
    pub(super) place: u32,
}

/// One layer's choices.
pub(super) struct Routes {
    /// By row, and best first.
    pub(super) picks: Region<Pick>,
    /// The row of each place.
    pub(super) sources: Region<u32>,
    /// The places of each chosen expert.
    pub(super) bands: Vec<Band>,
}

impl Routes {
    pub(super) fn size(picks: usize) -> Bytes {
        let bands = Band::most(picks.min(Routing::MAX_EXPERTS), picks);
        bytes_of::<Pick>(picks) + bytes_of::<u32>(picks) + bytes_of::<Band>(bands)
    }

    pub(super) fn new(picks: usize) -> Result<Self> {
        Ok(Self {
            picks: Region::new(picks)?,
            sources: Region::new(picks)?,
            bands: Vec::with_capacity(Band::most(picks.min(Routing::MAX_EXPERTS), picks)),
        })
    }

    /// Routes each row by the first `experts` of its `width` scores.
    pub(super) fn choose<S: Simd>(
        &mut self,
        s: S,
        pool: &mut ThreadPool,
        (scores, width, experts): (&[f32], usize, usize),
        Routing { chosen, renormalised, .. }: Routing,
        factors: Option<&[f32]>,
    ) -> Result<()> {
        let (rows, picks) = (scores.len() / width, Disjoint::new(&mut self.picks));
        pool.run(rows.div_ceil(TASK_ROWS), |task, scratch| {
            let keys = &mut cast_slice_mut(scratch)[..experts];
            for row in task * TASK_ROWS..rows.min((task + 1) * TASK_ROWS) {
                // SAFETY: each row is in one task.
                let (picks, scores) =
                    (unsafe { picks.part(row * chosen, chosen) }, &scores[row * width..][..experts]);
                s.enter(
                    #[inline(always)]
                    || take_best(scores, keys, picks),
                );
                let best = scores[picks[0].expert as usize];
                for pick in &mut *picks {
                    pick.weight = (scores[pick.expert as usize] - best).exp();
                }
                let total: f32 = match renormalised {
                    true => picks.iter().map(|pick| pick.weight).sum(),
                    false => scores.iter().map(|score| (score - best).exp()).sum(),
                };
                for pick in picks {
                    pick.weight *= factors.map_or(1.0, |factors| factors[pick.expert as usize]) / total;
                }
            }
        })?;
        self.sort(rows, chosen, experts);
        Ok(())
    }

    /// A counting sort, which keeps each expert's rows in their order.
    fn sort(&mut self, rows: usize, chosen: usize, experts: usize) {
        let (picks, mut next) = (&mut self.picks[..rows * chosen], [0u32; Routing::MAX_EXPERTS]);
        for pick in &*picks {
            next[pick.expert as usize] += 1;
        }
        self.bands.clear();
        let mut end = 0;
        for (expert, next) in next[..experts].iter_mut().enumerate().filter(|(_, count)| **count > 0) {
            (*next, end) = (end, end + *next);
            self.bands.extend(Band::all_of(expert, *next as usize..end as usize));
        }
        let sources = &mut self.sources[..];
        for (row, picks) in picks.chunks_exact_mut(chosen).enumerate() {
            for pick in picks {
                let next = &mut next[pick.expert as usize];
                (pick.place, sources[*next as usize]) = (*next, row as u32);
                *next += 1;
            }
        }
    }
}

/// Each score has a key that no other has, even if it is NaN, so the picks are always different experts. No branch
/// depends on a score.
#[inline(always)]
fn take_best(scores: &[f32], keys: &mut [u64], picks: &mut [Pick]) {
    for (expert, (key, score)) in keys.iter_mut().zip(scores).enumerate() {
        // Adding zero makes the two zeros equal.
        let bits = (score + 0.0).to_bits();
        let ordered = if bits >> 31 == 0 { bits | 1 << 31 } else { !bits };
        *key = u64::from(ordered) << 32 | u64::from(u32::MAX - 1 - expert as u32);
    }
    let mut last = u64::MAX;
    for pick in picks {
        let mut best = 0;
        for &key in &*keys {
            best = best.max(if key < last { key } else { 0 });
        }
        (pick.expert, last) = (u32::MAX - 1 - best as u32, best);
    }
}
