//! Lets ops time the ways to run them, on the card and with the model's own weights, and keeps the winners for
//! later starts.

mod agreement;
mod cache;
mod trial;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use everyarch_backend_api::{Program, Result, Weight};
use parking_lot::Mutex;

pub(crate) use self::agreement::agree;
use self::cache::Cache;
pub(crate) use self::trial::Trial;
use crate::device::{Queue, Stream};
use crate::environment::seconds;
use crate::lowering::{LoweredProgram, Target};
use crate::ops::{attention, experts, linear};

const SECONDS_VARIABLE: &str = "EVERYARCH_TUNE_SECONDS";
const CACHE_VARIABLE: &str = "EVERYARCH_CACHE_DIR";

const DEFAULT_BUDGET: Duration = Duration::from_secs(2);
/// A timed run goes through weights of this many times the L2, so that none is found there.
pub(crate) const CACHE_TURNS: usize = 4;
/// With fewer weights than this, a product takes the time of a launch whichever kernel runs it.
const LEAST_WEIGHTS: usize = 1 << 17;

/// Whether a weight is large enough to time its op. A program that is not a whole model is a test, and has none.
pub(crate) fn is_worth_timing(program: &Program, weight: Weight) -> bool {
    program.vocabulary().is_some() && weight.rows * weight.columns >= LEAST_WEIGHTS
}

/// What one kind of op times.
pub(crate) struct Tuning {
    /// About how many contests it holds. The shortest goes first, so that a long one cannot take all the time.
    pub(crate) contests: usize,
    /// Holds them, and adopts the winners.
    pub(crate) run: fn(&mut Trial<'_>, &mut Session) -> Result<()>,
}

/// One card's settings for tuning.
#[derive(Default)]
pub(crate) struct Tuner {
    /// How the user asked for products to be run.
    pub(crate) forced: Option<linear::Choice>,
    /// The same for experts.
    pub(crate) forced_experts: Option<experts::Choice>,
    /// Whether Hopper's own products may be used.
    pub(crate) wgmma: linear::wgmma::Verdicts,
    /// The same for the merge of a split context.
    pub(crate) forced_merge: Option<attention::Merge>,
    budget: Duration,
    folder: Option<PathBuf>,
    /// Ranks that share a card would spoil each other's times.
    turn: Mutex<()>,
}

impl Tuner {
    pub(crate) fn from_environment() -> Result<Self> {
        let chosen = std::env::var_os(CACHE_VARIABLE).filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let folder = chosen.or_else(|| Some(dirs::cache_dir()?.join("everyarch")));
        let (forced, forced_experts) =
            (linear::Choice::from_environment()?, experts::Choice::from_environment()?);
        let budget = seconds(SECONDS_VARIABLE, 0.0..=3600.0)?.unwrap_or(DEFAULT_BUDGET);
        let wgmma = linear::wgmma::Verdicts::from_environment()?;
        let forced_merge = attention::Merge::from_environment()?;
        Ok(Self { forced, forced_experts, forced_merge, wgmma, budget, folder, turn: Mutex::new(()) })
    }

    /// One that runs every product in a way that has yet to pass its self-test.
    pub(crate) fn trying(choice: linear::Choice) -> Self {
        Self { forced: Some(choice), wgmma: linear::wgmma::Verdicts::OnTrial, ..Self::default() }
    }

    /// Whether anything is timed for a program. One that is not a whole model is a test.
    pub(crate) fn times(&self, program: &Program) -> bool {
        !self.budget.is_zero() && program.vocabulary().is_some()
    }

    /// Shapes that are not timed within the budget use the default kernel until a later start.
    pub(crate) fn tune(
        &self,
        target: Target<'_>,
        program: &Program,
        lowered: &mut LoweredProgram,
        stream: &Arc<Stream>,
    ) -> Result<()> {
        if !program.weights().any(|(_, weight)| is_worth_timing(program, weight)) {
            return Ok(());
        }
        let _turn = self.turn.lock();
        let started = Instant::now();
        let cache = Cache::open(self.folder.as_deref(), target.card);
        let deadline = self.times(program).then(|| started + self.budget);
        let mut session = Session { cache, deadline, held: 0, missed: 0 };
        let LoweredProgram { ops, states, storage, upload, .. } = lowered;
        let mut tunings: Vec<_> = states.iter().filter_map(|state| state.tuning()).collect();
        tunings.sort_by_key(|tuning| tuning.contests);
        let mut trial = Trial { target, program, ops, storage, states, upload, queue: Queue::new(stream) };
        tunings.iter().try_for_each(|tuning| (tuning.run)(&mut trial, &mut session))?;
        let Session { cache, held, missed, .. } = session;
        if held > 0 {
            let seconds = started.elapsed().as_secs_f64();
            tracing::info!(
                "timed the kernels for {held} of {} shapes in {seconds:.1} s; {}",
                held + missed,
                cache.save()
            );
        }
        Ok(())
    }
}

/// The contests of one start.
pub(crate) struct Session {
    cache: Cache,
    /// `None` if nothing at all is to be timed.
    deadline: Option<Instant>,
    held: usize,
    missed: usize,
}

impl Session {
    /// Whether anything is timed at this start.
    pub(crate) fn is_timed(&self) -> bool {
        self.deadline.is_some()
    }

    /// The candidate that the cache names, or else what `contest` gives if there is time for it.
    pub(crate) fn winner<T: Copy + ToString>(
        &mut self,
        key: String,
        candidates: &[T],
        contest: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        let cached = self.cache.winners.get(&key);
        if let Some(&winner) = candidates.iter().find(|candidate| Some(&candidate.to_string()) == cached) {
            return Ok(Some(winner));
        }
        if candidates.len() == 1 || self.deadline.is_none_or(|deadline| Instant::now() >= deadline) {
            self.missed += usize::from(candidates.len() > 1);
            return Ok(None);
        }
        let winner = contest()?;
        self.cache.winners.insert(key, winner.to_string());
        self.held += 1;
        Ok(Some(winner))
    }
}

/// The candidates that beat the first by more than noise would, fastest first.
pub(crate) fn challengers<T: Copy>(
    candidates: &[T],
    mut time: impl FnMut(T) -> Result<Duration>,
) -> Result<Vec<T>> {
    const MARGIN: f64 = 0.98;
    let mut times = vec![Duration::MAX; candidates.len()];
    // Twice round, because a card's clocks rise under load, which would count against the first.
    for _ in 0..2 {
        for (best, &candidate) in times.iter_mut().zip(candidates) {
            *best = time(candidate)?.min(*best);
        }
    }
    let mut places: Vec<_> =
        (1..times.len()).filter(|&place| times[place] < times[0].mul_f64(MARGIN)).collect();
    places.sort_by_key(|&place| times[place]);
    Ok(places.into_iter().map(|place| candidates[place]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challengers_are_ranked_by_their_best_time_and_must_clearly_beat_the_rule() {
        // The rule's first time is that of a cold card.
        let mut times = [200, 99, 90, 80, 150, 100, 99, 70, 85, 150].into_iter();
        let ranked =
            challengers(&['a', 'b', 'c', 'd', 'e'], |_| Ok(Duration::from_micros(times.next().unwrap())));
        assert_eq!(ranked.unwrap(), ['c', 'd']);
    }
}
