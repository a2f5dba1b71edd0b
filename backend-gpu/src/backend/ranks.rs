//! Several cards of one backend that run a model together, a rank on each.

use std::sync::Arc;

use everyarch_backend_api::{
    Backend, Bytes, DeviceInfo, Error, ErrorKind, Executor, Footprint, LaunchPlan, Limits, Memory, Peaks,
    Program, Result, Settings, Shard, join_ranks,
};

use super::Gpu;
use super::launch_plan::launch_plan;
use crate::executor::GpuExecutor;
use crate::links::{MAX_RANKS, Member, Switchboard, Traffic, another_rank_failed, same_collectives};
use crate::{Card, CollectiveLibrary, Driver};

/// Opens a rank on each of the cards that the driver numbers `indices`. An index may repeat.
pub fn open_ranks(
    indices: &[usize],
    library: CollectiveLibrary,
    connect: impl Fn(usize) -> Result<(Arc<dyn Driver>, Card)> + Sync,
) -> Result<Box<dyn Backend>> {
    let open = |index| connect(index).and_then(|(driver, card)| Gpu::new(driver, card));
    if let &[index] = indices {
        return Ok(Box::new(open(index)?));
    }
    check_rank_count(indices.len())?;
    let mut distinct = indices.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    let opened = at_once(distinct.iter(), |&index| open(index).map(Arc::new)).into_iter();
    let opened = opened.collect::<Result<Vec<_>>>()?;
    let cards: Vec<_> =
        indices.iter().map(|index| opened[distinct.partition_point(|other| other < index)].clone()).collect();
    let member = |(gpu, &index): (&Arc<Gpu>, _)| Member {
        index,
        driver: gpu.driver.clone(),
        modules: gpu.modules.clone(),
        multiprocessors: gpu.card.multiprocessors,
    };
    let switchboard = Switchboard::new(cards.iter().zip(indices).map(member).collect(), library);
    Ok(Box::new(Ranks { cards, switchboard }))
}

pub(super) fn check_rank_count(ranks: usize) -> Result<()> {
    if (1..=MAX_RANKS).contains(&ranks) {
        return Ok(());
    }
    let message = format!("cannot run {ranks} ranks on GPUs");
    Err(Error::new(ErrorKind::Unsupported, message).help(format!("use from 1 to {MAX_RANKS}")))
}

/// Does `work` for each item, each on a thread of its own.
fn at_once<T: Send, R: Send>(items: impl Iterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

struct Ranks {
    /// By rank.
    cards: Vec<Arc<Gpu>>,
    switchboard: Switchboard,
}

impl Ranks {
    fn blame(&self, rank: usize, mut error: Error) -> Error {
        let index = self.switchboard.members[rank].index;
        error.message = format!("rank {rank} of {} (GPU {index}): {}", self.cards.len(), error.message);
        error
    }

    /// Does `work` for every rank at once, and gives the error of the first that fails.
    fn on_each<T: Send, R: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        work: impl Fn(&Gpu, T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let work =
            |(rank, item): (usize, T)| work(&self.cards[rank], item).map_err(|error| self.blame(rank, error));
        at_once(items.into_iter().enumerate(), work).into_iter().collect()
    }
}

impl Backend for Ranks {
    fn info(&self) -> &DeviceInfo {
        self.cards[0].info()
    }

    fn ranks(&self) -> usize {
        self.cards.len()
    }

    fn memory(&self) -> Result<Memory> {
        let members = &self.switchboard.members;
        let mut least = Memory { total: Bytes(u64::MAX), free: Bytes(u64::MAX) };
        for member in members {
            let Memory { total, free } = member.driver.memory()?;
            let share = |bytes: Bytes| Bytes(bytes.0 / member.sharers(members) as u64);
            least = Memory { total: least.total.min(share(total)), free: least.free.min(share(free)) };
        }
        Ok(least)
    }

    fn peaks(&self) -> Result<Peaks> {
        self.cards[0].peaks()
    }

    fn footprint(&self, program: &Program, limits: &Limits, settings: Settings) -> Result<Footprint> {
        let mut footprint = self.cards[0].footprint(program, limits, settings)?;
        // Workspaces grow with a card's size, and the cards may differ.
        for card in &self.cards[1..] {
            footprint.scratch = footprint.scratch.max(card.footprint(program, limits, settings)?.scratch);
        }
        footprint.scratch =
            footprint.scratch + self.switchboard.footprint(Traffic::of(program, limits), settings);
        Ok(footprint)
    }

    fn launch_plan(
        &self,
        program: &Program,
        limits: &Limits,
        settings: Settings,
    ) -> Result<Option<Box<dyn LaunchPlan>>> {
        launch_plan(self.cards[0].target(limits, settings, &[]), program, self.switchboard.part_rows()?)
    }

    /// Each stage ends on all ranks before the next begins. Allocating, freeing or making a graph may wait
    /// for the whole card, so none may overlap a collective, in which another rank waits for this one.
    fn load(&self, shards: &[Shard<'_>], limits: &Limits, settings: Settings) -> Result<Box<dyn Executor>> {
        // Shards that disagree would wait for each other until they timed out, or read past a mailbox.
        if !shards.iter().all(|shard| same_collectives(shard.program, shards[0].program)) {
            return Err(Error::new(ErrorKind::Invalid, "every rank's shard must have the same collectives"));
        }
        let faults = self.on_each(shards, |gpu, shard| gpu.self_test(shard.program, limits, settings))?;
        // Before the weights, which can take minutes to load.
        let (traffic, is_timed) =
            (Traffic::of(shards[0].program, limits), self.cards[0].tuner.times(shards[0].program));
        let (network, links) = self.switchboard.connect(traffic, settings, is_timed)?;
        let mut executors =
            self.on_each(shards.iter().zip(faults).zip(links), |gpu, ((shard, faulty), links)| {
                let target = gpu.target(limits, settings, &faulty);
                GpuExecutor::load(target, &links.stream, *shard)?.linked(links)
            })?;
        if executors.iter().any(GpuExecutor::calls_library) {
            network.hold_meetings(executors.len());
        }
        if settings.graphs {
            // NCCL may wait for the other ranks even in a capture.
            self.on_each(&mut executors, |_, executor| {
                executor.capture_graphs().inspect_err(|error| network.stop(error.clone()))
            })?;
        }
        let executors =
            executors.into_iter().map(|executor| Box::new(executor) as Box<dyn Executor>).collect();
        join_ranks(executors, move || network.stop(another_rank_failed()))
    }
}
