//! Cards that are not here, for planning. Their footprints and launches come from the code that loads a real one.

use std::sync::Arc;

use everyarch_backend_api::{
    Backend, Bytes, DeviceInfo, Error, ErrorKind, Executor, Footprint, LaunchPlan, Limits, Memory, Peaks,
    PlannedCards, Program, Result, Settings, Shard,
};

use super::Card;
use super::launch_plan::launch_plan;
use super::ranks::check_rank_count;
use crate::device::Modules;
use crate::links::{self, Traffic};
use crate::lowering::Target;
use crate::tuning::Tuner;

/// What a driver is assumed to take for itself and for a context.
const DRIVER_BYTES: u64 = 600 << 20;

/// Cards like `usual`, which say what a program needs and cannot load one. No driver is called.
/// They are taken to have NCCL or RCCL, and no cuBLAS.
pub fn describe(usual: Card, cards: &PlannedCards) -> Result<Box<dyn Backend>> {
    check_rank_count(cards.ranks)?;
    let card = Card { multiprocessors: cards.multiprocessors.unwrap_or(usual.multiprocessors), ..usual };
    let modules = Arc::new(Modules::new(None, &card));
    Ok(Box::new(Described { card, modules, memory: cards.memory, ranks: cards.ranks }))
}

struct Described {
    card: Card,
    modules: Arc<Modules>,
    memory: Bytes,
    ranks: usize,
}

impl Described {
    fn absent(&self) -> Error {
        Error::new(ErrorKind::Unsupported, format!("{} is only planned for", self.card.info.name))
    }
}

impl Backend for Described {
    fn info(&self) -> &DeviceInfo {
        &self.card.info
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn memory(&self) -> Result<Memory> {
        Ok(Memory { total: self.memory, free: Bytes(self.memory.0.saturating_sub(DRIVER_BYTES)) })
    }

    fn peaks(&self) -> Result<Peaks> {
        Err(self.absent())
    }

    fn footprint(&self, program: &Program, limits: &Limits, settings: Settings) -> Result<Footprint> {
        let Self { card, modules, ranks, .. } = self;
        let target = Target { card, modules, tuner: &Tuner::default(), limits, settings, faulty: &[] };
        let mut allocator = target.lower(program, None)?.allocator;
        if *ranks > 1 {
            let traffic = Traffic::of(program, limits);
            allocator.reserve(links::footprint(
                *ranks,
                card.multiprocessors,
                traffic,
                !settings.batch_invariant,
            ));
        }
        Ok(allocator.footprint)
    }

    fn launch_plan(
        &self,
        program: &Program,
        limits: &Limits,
        settings: Settings,
    ) -> Result<Option<Box<dyn LaunchPlan>>> {
        let (Self { card, modules, .. }, tuner) = (self, &Tuner::default());
        launch_plan(
            Target { card, modules, tuner, limits, settings, faulty: &[] },
            program,
            links::overlap::PART_ROWS,
        )
    }

    fn load(&self, _: &[Shard<'_>], _: &Limits, _: Settings) -> Result<Box<dyn Executor>> {
        Err(self.absent())
    }
}
