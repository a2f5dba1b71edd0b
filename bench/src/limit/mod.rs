//! What limits a running engine, as a pure function of its [`Stats`] over some seconds.

#[cfg(test)]
mod tests;
mod window;

use std::fmt;

use everyarch_backend_api::{BLOCK_TOKENS, KvFormat, Program};
use everyarch_engine::{EngineInfo, EngineOptions, Hold, Stats};
use serde::Serialize;

use self::window::Window;
use crate::floors::{Bound, Coefficients, Floors};
use crate::rates::Rates;
use crate::wording::grouped;

/// Below this share of the time with a step to run, the load is the limit.
const LEAST_BUSY: f64 = 0.7;
/// From this share of the ops' time, the collectives are the limit.
const MOST_COMMUNICATION: f64 = 0.4;
/// Steps that reach less than this share of their floor's speed are held back by more than the device's rates.
const LEAST_EFFICIENCY: f64 = 0.25;
/// A pool that holds requests back with less than this share in use needs a word more.
const NEARLY_FULL: f64 = 0.85;
/// Steps of fewer tokens than this do not reach the matrix rate on any device.
const SHORT_STEP: f64 = 256.0;
/// Operations for each byte read at which a GPU is bound by both, where its matrix rate is not known.
const USUAL_RIDGE: f64 = 100.0;

/// What limits an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Idle,
    KvCapacity,
    Flag,
    TooLittleLoad,
    Host,
    Communication,
    MemoryBandwidth,
    Arithmetic,
}

/// An engine's throughput and its limit. Its `Display` is the status line.
#[derive(Clone, Debug, Serialize)]
pub struct Limit {
    kind: Kind,
    message: String,
    seconds: f64,
    output_tokens_per_second: f64,
    prompt_tokens_per_second: f64,
    /// The floor of the work done, over the time that it took.
    floor_share: Option<f64>,
}

/// What a diagnosis depends on, apart from the load.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    options: EngineOptions,
    pool: usize,
    sequences: usize,
    step_tokens: usize,
    /// How many times as many tokens an int8 pool would hold, unless it is one.
    int8_gain: Option<f64>,
    is_quantised: bool,
    /// The share of a step from which the engine's own thread is the limit.
    most_host: f64,
    collectives: Option<String>,
    /// At the known rates.
    floors: Option<Floors>,
    /// With rates guessed where they are not known. It tells the two bounds apart, and no more.
    balance: Floors,
}

impl Diagnosis {
    /// For an engine and its programs, with its device's rates if they are known.
    pub fn new(info: &EngineInfo, programs: &[Program], rates: Option<Rates>) -> Self {
        let is_cpu = info.device.backend == "cpu";
        let bytes_per_second = rates.map_or(1.0, |rates| rates.bytes_per_second);
        let operations =
            rates.and_then(|rates| rates.operations_per_second).unwrap_or(USUAL_RIDGE * bytes_per_second);
        let guess = Rates { source: "guessed", bytes_per_second, operations_per_second: Some(operations) };
        let head = programs[0].kv_groups().first().filter(|group| group.format == KvFormat::Model);
        let (element, scale) = (info.dtype.size(), if is_cpu { 4 } else { 2 });
        Self {
            options: info.options.clone(),
            pool: info.max_total_tokens,
            sequences: info.max_num_seqs,
            step_tokens: info.max_batched_tokens,
            int8_gain: head.map(|group| (element * group.key_size) as f64 / (group.key_size + scale) as f64),
            is_quantised: info.quantization.is_some(),
            // A GPU works on one step while the next is planned. The CPU does one after the other.
            most_host: if is_cpu { 0.5 } else { 0.8 },
            collectives: info.collectives.clone(),
            floors: rates.map(|rates| Floors::new(programs, rates)),
            balance: Floors::new(programs, guess),
        }
    }

    /// The model's floors on the device, if its rates are known.
    pub fn floors(&self) -> Option<Coefficients> {
        self.floors.as_ref().map(Floors::coefficients)
    }

    /// `readings` are in order, each with its time in seconds. `communication` is the collectives' share of
    /// the ops' time.
    pub fn limit(&self, readings: &[(f64, Stats)], communication: f64) -> Limit {
        let window = Window::new(readings, &self.balance);
        let (kind, mut message) = self.name(&window, communication);
        let floor = self.floors.as_ref().map(|floors| Window::new(readings, floors).bound.total());
        let is_unexplained = floor.is_some_and(|floor| floor < LEAST_EFFICIENCY * window.busy);
        if is_unexplained && matches!(kind, Kind::MemoryBandwidth | Kind::Arithmetic) {
            message +=
                ". But steps are far above their floor: see what else uses the device, or /start_profile";
        }
        let rate = |count: f64| if window.seconds > 0.0 { count / window.seconds } else { 0.0 };
        Limit {
            kind,
            message,
            seconds: window.seconds,
            output_tokens_per_second: rate(window.generated),
            prompt_tokens_per_second: rate((window.tokens - window.generated).max(0.0)),
            // A model that fits in a cache can beat its floor.
            floor_share: floor.map(|floor| rate(floor).min(1.0)),
        }
    }

    fn name(&self, window: &Window, communication: f64) -> (Kind, String) {
        let &Window { seconds, steps, busy, host, bound, running, waiting, .. } = window;
        let load = format!("{} running and {} waiting", grouped(running as f64), grouped(waiting as f64));
        if steps == 0.0 && running + waiting == 0 {
            (Kind::Idle, "no requests".into())
        } else if self.is_out_of_pool(window) {
            (Kind::KvCapacity, self.pool_advice(window, &load))
        } else if let Some(cap) = self.cap(window) {
            (Kind::Flag, format!("{cap}, with {load}; raise it"))
        } else if window.ran_dry && busy < LEAST_BUSY * seconds {
            let idle = percent(1.0 - busy / seconds);
            (Kind::TooLittleLoad, format!("no request was open {idle} of the time; send more at once"))
        } else if host > self.most_host * busy {
            let way_out =
                if self.options.graphs { "give the server more CPU time" } else { "drop --enforce-eager" };
            let share = percent(host / busy);
            (Kind::Host, format!("scheduling and launching take {share} of a step, with {load}; {way_out}"))
        } else if communication >= MOST_COMMUNICATION {
            let (share, route) = (percent(communication), self.collectives.as_deref().unwrap_or_default());
            let message = format!("collectives ({route}) take {share} of a step, with {load}");
            (Kind::Communication, message + "; fewer ranks or a faster link would help")
        } else if is_arithmetic(bound) || steps == 0.0 {
            (
                Kind::Arithmetic,
                format!("steps are full enough to be bound by it, with {load}; only more compute would help"),
            )
        } else {
            (Kind::MemoryBandwidth, self.bandwidth_advice(bound, &load))
        }
    }

    /// A pool with one block for each place is what set the number of places.
    fn is_out_of_pool(&self, window: &Window) -> bool {
        let has_no_more_places = self.sequences * BLOCK_TOKENS == self.pool
            && self.options.max_num_seqs.is_none_or(|asked| asked > self.sequences);
        window.held_by == Some(Hold::KvPool)
            || (window.held_by == Some(Hold::Sequences) && has_no_more_places)
    }

    fn pool_advice(&self, window: &Window, load: &str) -> String {
        let mut message =
            format!("KV pool {} full with {load}", percent(window.kv_tokens as f64 / self.pool as f64));
        if (window.kv_tokens as f64) < NEARLY_FULL * self.pool as f64 {
            message += ", and the rest is kept for the replies under way";
        }
        if window.preemptions > 0 {
            message += &format!(", after {} preemptions", grouped(window.preemptions as f64));
        }
        let is_capped = self.options.max_total_tokens.is_some_and(|cap| cap <= self.pool);
        if is_capped {
            message += &format!("; raise --max-total-tokens from {}", self.pool);
        }
        match self.int8_gain {
            Some(gain) => {
                let place = if is_capped { " in the same memory" } else { "" };
                let gain = (10.0 * gain).floor() / 10.0;
                message
                    + &format!("; int8 KV would fit {gain:.1} times as many{place} (--kv-cache-dtype int8)")
            }
            None if is_capped => message,
            None => message + "; only more memory would fit more",
        }
    }

    /// The flag that keeps steps small, if one does.
    fn cap(&self, window: &Window) -> Option<String> {
        let Self { options, sequences, step_tokens, .. } = self;
        let each = window.tokens / window.steps;
        let could_gain = each < SHORT_STEP || !is_arithmetic(window.bound);
        let is_step_capped = options.max_batched_tokens.is_some();
        let step_cap = || format!("--max-num-batched-tokens caps a step at {step_tokens} tokens");
        match window.held_by {
            Some(Hold::Sequences) if is_step_capped && sequences == step_tokens => Some(step_cap()),
            Some(Hold::Sequences) => Some(format!("--max-num-seqs caps the running requests at {sequences}")),
            Some(Hold::Pace) => (options.itl_target.filter(|_| could_gain)).map(|target| {
                format!("--itl-target {} keeps steps to {each:.0} tokens", 1e3 * target.as_secs_f64())
            }),
            hold => {
                let are_full = hold == Some(Hold::StepTokens) || each >= 0.9 * *step_tokens as f64;
                (is_step_capped && are_full && could_gain).then(step_cap)
            }
        }
    }

    fn bandwidth_advice(&self, bound: Bound, load: &str) -> String {
        let (read, help) = match (bound.weights >= bound.cache, self.is_quantised, self.int8_gain) {
            (true, false, _) => (
                "weights",
                "more requests at once would cost little, and --quantization int8 would halve them",
            ),
            (true, true, _) => ("weights", "more requests at once would cost little"),
            (false, _, Some(_)) => ("KV cache", "--kv-cache-dtype int8 would nearly halve it"),
            (false, _, None) => ("KV cache", "only shorter contexts or more ranks would help"),
        };
        format!("most of a step reads the {read}, with {load}; {help}")
    }
}

fn is_arithmetic(bound: Bound) -> bool {
    bound.arithmetic > bound.weights + bound.cache
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

impl Limit {
    /// Whether the engine had nothing to do.
    pub fn is_idle(&self) -> bool {
        self.kind == Kind::Idle
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [output, prompt] = [self.output_tokens_per_second, self.prompt_tokens_per_second].map(grouped);
        write!(f, "{output} tokens/s out and {prompt} in")?;
        if let Some(share) = self.floor_share {
            write!(f, ", {} of the floor's speed", percent(share))?;
        }
        let name = match self.kind {
            Kind::Idle | Kind::TooLittleLoad => "too little load",
            Kind::KvCapacity => "KV capacity",
            Kind::Flag => "a flag",
            Kind::Host => "the host",
            Kind::Communication => "communication",
            Kind::MemoryBandwidth => "memory bandwidth",
            Kind::Arithmetic => "arithmetic",
        };
        write!(f, ". The limit is {name}: {}", self.message)
    }
}
