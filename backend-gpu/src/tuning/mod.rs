//! Times the ways to run a model's products and to split its contexts, on the card and with the model's own
//! weights, and keeps the winners for later starts.

mod cache;
mod contexts;
mod products;
mod track;

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use everyarch_backend_api::{Error, ErrorKind, Limits, Program, Result};

use self::cache::Cache;
pub(crate) use self::track::Track;
use crate::linear_plan::{Choice, FEW_ROWS, LinearOp, MAX_SPLITS, Variant};
use crate::{Card, Driver};

const SECONDS_VARIABLE: &str = "EVERYARCH_TUNE_SECONDS";
const CACHE_VARIABLE: &str = "EVERYARCH_CACHE_DIR";
const LINEAR_VARIABLE: &str = "EVERYARCH_LINEAR";

const DEFAULT_BUDGET: Duration = Duration::from_secs(2);
/// With fewer weights than this, a product takes the time of a launch whichever kernel runs it.
const LEAST_WEIGHTS: usize = 1 << 17;

fn variable(name: &str) -> Option<String> {
    let text = std::env::var_os(name)?.to_string_lossy().trim().to_ascii_lowercase();
    (!text.is_empty()).then_some(text)
}

fn refusal(name: &str, text: &str, wanted: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{name} is {text:?}"))
        .help(format!("set it to {wanted}, or unset it"))
}

fn budget() -> Result<Duration> {
    let Some(text) = variable(SECONDS_VARIABLE) else { return Ok(DEFAULT_BUDGET) };
    match text.parse() {
        Ok(seconds @ 0.0..=3600.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(refusal(SECONDS_VARIABLE, &text, "a number of seconds from 0 to 3600")),
    }
}

fn forced() -> Result<Option<Choice>> {
    let Some(text) = variable(LINEAR_VARIABLE) else { return Ok(None) };
    let kernels = |variant| (1..=MAX_SPLITS).map(move |splits| Choice::Kernel(variant, splits));
    let mut choices = Variant::ALL.into_iter().flat_map(kernels).chain([Choice::Library]);
    choices.find(|choice| choice.to_string() == text).map(Some).ok_or_else(|| {
        let names = Variant::ALL.map(Variant::name).join(", ");
        let wanted = format!("blas, or to KERNEL/SPLITS with 1 to {MAX_SPLITS} splits and one of {names}");
        refusal(LINEAR_VARIABLE, &text, &wanted)
    })
}

/// The products that are worth timing. A program that is not a whole model is a test, and has none.
fn worth_timing(program: &Program) -> impl Iterator<Item = LinearOp> {
    LinearOp::all(program).filter(|op| {
        let weight = program.weight(op.weight);
        program.vocabulary().is_some() && weight.rows * weight.columns >= LEAST_WEIGHTS
    })
}

/// One card's settings for tuning.
pub(crate) struct Tuner {
    forced: Option<Choice>,
    budget: Duration,
    folder: Option<PathBuf>,
    /// Ranks that share a card would spoil each other's times.
    turn: Mutex<()>,
}

impl Tuner {
    pub(crate) fn from_environment() -> Result<Self> {
        let chosen = std::env::var_os(CACHE_VARIABLE).filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let folder = chosen.or_else(|| Some(dirs::cache_dir()?.join("everyarch")));
        Ok(Self { forced: forced()?, budget: budget()?, folder, turn: Mutex::new(()) })
    }

    /// What the user asked for, unless it is missing. This is not asked as a card opens, where an error would
    /// make `--device auto` go on to the CPU.
    pub(crate) fn forced_on(&self, driver: &dyn Driver) -> Result<Option<Choice>> {
        if self.forced == Some(Choice::Library) && driver.blas().is_none() {
            let message = format!("{LINEAR_VARIABLE} is \"blas\", but cuBLAS is not loaded");
            return Err(Error::new(ErrorKind::Unsupported, message)
                .help("on an NVIDIA card, install it or name its file in EVERYARCH_CUBLAS; or unset it"));
        }
        Ok(self.forced)
    }

    /// Whether anything is timed for a program. One that is not a whole model is a test.
    pub(crate) fn times(&self, program: &Program) -> bool {
        !self.budget.is_zero() && program.vocabulary().is_some()
    }

    /// Whether a vendor's library could serve any product, and so is worth loading.
    pub(crate) fn wants_library(&self, program: &Program, limits: &Limits) -> bool {
        let is_dense = |op: LinearOp| op.product(program, 1).bits == 16;
        limits.tokens > FEW_ROWS
            && self
                .forced
                .map_or_else(|| worth_timing(program).any(is_dense), |choice| choice == Choice::Library)
    }

    /// Puts the winners in the track's plans. What there is no time for keeps its rule until a later start.
    pub(crate) fn tune(&self, card: &Card, track: &mut Track<'_>) -> Result<()> {
        if worth_timing(track.program).next().is_none() {
            return Ok(());
        }
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let started = Instant::now();
        let cache = Cache::open(self.folder.as_deref(), card);
        let deadline = self.times(track.program).then(|| started + self.budget);
        let mut season = Season { cache, deadline, held: 0, missed: 0 };
        contexts::tune(track, &mut season)?;
        if self.forced.is_none() && !track.plans.linear.is_plain() {
            products::tune(track, &mut season, card.l2_bytes)?;
        }
        let Season { cache, held, missed, .. } = season;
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
struct Season {
    cache: Cache,
    /// `None` if nothing at all is to be timed.
    deadline: Option<Instant>,
    held: usize,
    missed: usize,
}

impl Season {
    /// The candidate that the cache names, or else what `contest` gives if there is time for it.
    fn winner<T: Copy + ToString>(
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
fn challengers<T: Copy>(candidates: &[T], mut time: impl FnMut(T) -> Result<Duration>) -> Result<Vec<T>> {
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
