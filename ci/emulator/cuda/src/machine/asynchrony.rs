//! Finds missing waits and fences around bulk copies and `wgmma`, which use shared memory beside the threads.
//!
//! Both take effect at once here, so what matters is what a card would have promised. Each warp has a vector clock
//! of the events that it knows to be over, and learns more only at a barrier or by waiting on an mbarrier. Each
//! chunk remembers the events that end its last write and its reads since. An access is safe if its warp knows of
//! those, whatever order the warps happened to run in. The lanes of a warp count as one.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::mbarrier::Mbarrier;

/// The bytes that are tracked as one.
pub(crate) const CHUNK: usize = 16;
const GROUP_WARPS: usize = 4;

type Checked<T = ()> = Result<T, String>;

/// Something that happens again and again.
#[derive(Clone, Copy, PartialEq)]
enum Series {
    /// A warp's arrivals at any barrier, which end its loads.
    Arrivals(usize),
    /// Its proxy fences, which show its stores to copies and to `wgmma`.
    Fences(usize),
    /// Its fences of either kind that cover `mbarrier.init`.
    InitFences(usize),
    /// The completions of its `wgmma` groups.
    Groups(usize),
    /// The completions of an mbarrier's phases.
    Phases(usize),
}

/// One of a series, counted from 1.
type Event = (Series, u32);

/// How many of each series are known to be over.
#[derive(Clone, Default)]
struct Clock(Vec<u32>);

impl Clock {
    fn place(series: Series) -> usize {
        match series {
            Series::Arrivals(warp) => 5 * warp,
            Series::Fences(warp) => 5 * warp + 1,
            Series::InitFences(warp) => 5 * warp + 2,
            Series::Groups(warp) => 5 * warp + 3,
            Series::Phases(barrier) => 5 * barrier + 4,
        }
    }

    fn count(&self, series: Series) -> u32 {
        self.0.get(Self::place(series)).copied().unwrap_or(0)
    }

    fn next(&self, series: Series) -> Event {
        (series, self.count(series) + 1)
    }

    fn knows(&self, (series, number): Event) -> bool {
        self.count(series) >= number
    }

    fn learn(&mut self, (series, number): Event) {
        let place = Self::place(series);
        self.0.resize(self.0.len().max(place + 1), 0);
        self.0[place] = self.0[place].max(number);
    }

    fn advance(&mut self, series: Series) {
        self.learn(self.next(series));
    }

    fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &count)| *own = count.max(*own));
    }

    fn require(&self, event: Event) -> Checked {
        Err(match event.0 {
            _ if self.knows(event) => return Ok(()),
            Series::Arrivals(warp) => {
                format!("shared-memory race: warp {warp} used it, with no barrier since")
            }
            Series::Fences(warp) => {
                format!("warp {warp} wrote it, with no fence.proxy.async and barrier since")
            }
            Series::InitFences(warp) => format!("warp {warp} initialised the mbarrier, with no fence since"),
            Series::Groups(warp) => {
                format!(
                    "a wgmma of warp {warp} may still be reading it: no wgmma.wait_group and barrier since"
                )
            }
            Series::Phases(_) => "a bulk copy writes it, and its mbarrier has not been waited for".to_owned(),
        })
    }
}

#[derive(Clone, Default)]
struct Chunk {
    write: Option<Event>,
    /// The latest of each series.
    reads: Vec<Event>,
}

impl Chunk {
    fn add_read(&mut self, event: Event) {
        match self.reads.iter_mut().find(|read| read.0 == event.0) {
            Some(read) => *read = event,
            None => self.reads.push(event),
        }
    }
}

struct Barrier {
    offset: u32,
    counts: Mbarrier,
    /// The warp that initialised it, and what others and bulk copies must know of before they use it.
    maker: usize,
    made: [Event; 2],
    /// What all arrivals so far knew, and the same as of the last completion.
    gathered: Clock,
    released: Clock,
    /// The phase that the last bulk copy belongs to, and the warp that began it.
    last_copy: Option<(Event, usize)>,
}

#[derive(Clone, Default)]
struct Warp {
    clock: Clock,
    /// The `wgmma` groups that it has committed.
    committed: u32,
    /// A hash of the `wgmma` instructions that it has executed.
    history: u64,
}

/// Offsets are within the block's shared memory. An error is the hazard, in words.
#[derive(Default)]
pub(crate) struct Asynchrony {
    /// Empty unless the kernel has such instructions.
    warps: Vec<Warp>,
    barriers: Vec<Barrier>,
    chunks: Vec<Chunk>,
}

impl Asynchrony {
    pub(super) fn begin_block(&mut self, warps: Option<usize>, bytes: u32) {
        self.warps.clear();
        self.barriers.clear();
        let Some(warps) = warps else { return };
        self.warps.resize(warps, Warp::default());
        self.chunks.resize((bytes as usize).div_ceil(CHUNK), Chunk::default());
        for chunk in &mut self.chunks {
            chunk.write = None;
            chunk.reads.clear();
        }
    }

    /// The error names a warp.
    pub(super) fn end_block(&self) -> Result<(), (usize, String)> {
        for (index, group) in self.warps.chunks(GROUP_WARPS).enumerate() {
            let history = |warp: usize| group.get(warp).map_or(0, |warp| warp.history);
            if (1..GROUP_WARPS).any(|warp| history(warp) != history(0)) {
                let cause = "the four warps of this group did not execute the same wgmma instructions";
                return Err((GROUP_WARPS * index, cause.to_owned()));
            }
        }
        // It would land in the memory of the next block.
        let mut copies = self.barriers.iter().filter_map(|barrier| barrier.last_copy);
        match copies.find(|&(phase, _)| !self.warps.iter().any(|warp| warp.clock.knows(phase))) {
            Some((_, warp)) => {
                Err((warp, "the block ended with a bulk copy that nothing waited for".to_owned()))
            }
            None => Ok(()),
        }
    }

    #[inline(always)]
    pub(super) fn is_active(&self) -> bool {
        !self.warps.is_empty()
    }

    /// All warps have met.
    pub(super) fn barrier(&mut self) {
        let mut all = Clock::default();
        for (index, warp) in self.warps.iter_mut().enumerate() {
            warp.clock.advance(Series::Arrivals(index));
            all.join(&warp.clock);
        }
        self.warps.iter_mut().for_each(|warp| warp.clock.clone_from(&all));
    }

    /// Checks an ordinary read, and says whether a bulk copy wrote its bytes.
    pub(super) fn load(&mut self, warp: usize, offset: u32) -> Checked<bool> {
        let (clock, chunk) = (&self.warps[warp].clock, &mut self.chunks[offset as usize / CHUNK]);
        chunk.add_read(clock.next(Series::Arrivals(warp)));
        match chunk.write {
            Some(copy @ (Series::Phases(_), _)) => clock.require(copy).map(|()| true),
            _ => Ok(false),
        }
    }

    /// Checks an ordinary write. `Races` does so against other ordinary accesses.
    pub(super) fn store(&mut self, warp: usize, offset: u32) -> Checked {
        let (clock, chunk) = (&self.warps[warp].clock, &mut self.chunks[offset as usize / CHUNK]);
        (chunk.write.iter().chain(&chunk.reads))
            .filter(|event| matches!(event.0, Series::Phases(_) | Series::Groups(_)))
            .try_for_each(|&event| clock.require(event))?;
        chunk.write = Some(clock.next(Series::Fences(warp)));
        Ok(())
    }

    /// Checks a write by a bulk copy that will complete on a barrier.
    pub(super) fn copy(&mut self, warp: usize, offset: u32, barrier: usize) -> Checked {
        let (clock, chunk) = (&self.warps[warp].clock, &mut self.chunks[offset as usize / CHUNK]);
        (chunk.write.iter().chain(&chunk.reads))
            .filter(|event| event.0 != Series::Arrivals(warp))
            .try_for_each(|&event| clock.require(event))?;
        chunk.reads.clear();
        chunk.write = Some((Series::Phases(barrier), self.barriers[barrier].counts.phase + 1));
        Ok(())
    }

    /// Checks a read by a `wgmma`, which goes on until its group has been waited for.
    pub(super) fn multiply(&mut self, warp: usize, offset: u32) -> Checked {
        let (own, chunk) = (&self.warps[warp], &mut self.chunks[offset as usize / CHUNK]);
        chunk.add_read((Series::Groups(warp), own.committed + 1));
        own.clock.require(chunk.write.ok_or("read of unwritten shared memory")?)
    }

    /// `fence.proxy.async`, or else `fence.mbarrier_init`.
    pub(crate) fn fence(&mut self, warp: usize, is_proxy: bool) {
        let clock = &mut self.warps[warp].clock;
        clock.advance(Series::InitFences(warp));
        if is_proxy {
            clock.advance(Series::Fences(warp));
        }
    }

    /// Notes a `wgmma` instruction, by all that the warps of a group must agree on.
    pub(crate) fn note(&mut self, warp: usize, instruction: usize, operand: u64) {
        let history = &mut self.warps[warp].history;
        *history = BuildHasherDefault::<DefaultHasher>::new().hash_one((*history, instruction, operand));
    }

    pub(crate) fn commit_group(&mut self, warp: usize) {
        self.warps[warp].committed += 1;
    }

    pub(crate) fn wait_for_groups(&mut self, warp: usize, newest: u32) {
        let own = &mut self.warps[warp];
        own.clock.learn((Series::Groups(warp), own.committed.saturating_sub(newest)));
    }

    pub(crate) fn initialise(&mut self, warp: usize, offset: u32, arrivals: u32) -> Checked {
        if self.barriers.iter().any(|barrier| barrier.offset == offset) {
            return Err("the mbarrier has been initialised already".to_owned());
        }
        self.barriers.push(Barrier {
            offset,
            counts: Mbarrier::new(arrivals)?,
            maker: warp,
            made: [Series::Arrivals(warp), Series::InitFences(warp)]
                .map(|series| self.warps[warp].clock.next(series)),
            gathered: Clock::default(),
            released: Clock::default(),
            last_copy: None,
        });
        Ok(())
    }

    /// The number of the mbarrier at an offset, if the warp may use it.
    pub(crate) fn find(&self, warp: usize, offset: u32) -> Checked<usize> {
        let index = self.barriers.iter().position(|barrier| barrier.offset == offset);
        let index = index.ok_or_else(|| format!("no mbarrier has been initialised at offset {offset}"))?;
        if self.barriers[index].maker != warp {
            self.warps[warp].clock.require(self.barriers[index].made[0])?;
        }
        Ok(index)
    }

    /// One thread arrives, and announces some bytes.
    pub(crate) fn arrive(&mut self, warp: usize, barrier: usize, bytes: u32) -> Checked {
        self.warps[warp].clock.advance(Series::Arrivals(warp));
        self.barriers[barrier].gathered.join(&self.warps[warp].clock);
        self.count(barrier, bytes.into(), 1)
    }

    /// The bytes of a warp's bulk copy arrive.
    pub(crate) fn complete(&mut self, warp: usize, index: usize, bytes: u32) -> Checked {
        let barrier = &mut self.barriers[index];
        self.warps[warp].clock.require(barrier.made[1])?;
        barrier.last_copy = Some(((Series::Phases(index), barrier.counts.phase + 1), warp));
        self.count(index, -i64::from(bytes), 0)
    }

    fn count(&mut self, index: usize, bytes: i64, arrivals: u32) -> Checked {
        let barrier = &mut self.barriers[index];
        if barrier.counts.count(bytes, arrivals)? {
            barrier.gathered.learn((Series::Phases(index), barrier.counts.phase));
            barrier.released.clone_from(&barrier.gathered);
        }
        Ok(())
    }

    /// Whether the phase of this parity has completed. If so, the warp learns what its arrivals knew.
    pub(crate) fn test(&mut self, warp: usize, barrier: usize, parity: u32) -> bool {
        let barrier = &self.barriers[barrier];
        let is_over = barrier.counts.has_completed(parity);
        if is_over {
            self.warps[warp].clock.join(&barrier.released);
        }
        is_over
    }
}
