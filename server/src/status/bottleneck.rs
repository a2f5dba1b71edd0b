//! What limits a running engine, as a pure function of its [`Stats`] over some seconds.

#[cfg(test)]
mod tests;

use std::fmt;

use everyarch_backend_api::{DeviceClass, KvFormat, KvGroup, Program};
use everyarch_engine::cost::{FloorFormula, FloorParts, Floors, Rates};
use everyarch_engine::{EngineInfo, EngineOptions, Hold, Stats};
use serde::Serialize;

use super::interval::Interval;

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
    HostMemory,
    KvCapacity,
    Flag,
    TooLittleLoad,
    Host,
    Communication,
    MemoryBandwidth,
    Arithmetic,
}

/// An engine's throughput and its bottleneck. Its `Display` is the status line.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Bottleneck {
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
pub(crate) struct Diagnosis {
    options: EngineOptions,
    pool: usize,
    sequences: usize,
    /// The most requests that the pool could hold, however short.
    pool_sequences: usize,
    step_tokens: usize,
    /// How many of the pool's tokens a recurrent state takes.
    state_tokens: usize,
    /// How many times smaller int8 keys and values would be, if that is open to it.
    int8_gain: Option<f64>,
    can_quantise: bool,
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
    pub(crate) fn new(info: &EngineInfo, programs: &[Program], rates: Option<Rates>) -> Self {
        let capabilities = info.device.capabilities;
        let is_cpu = capabilities.class == DeviceClass::Cpu;
        let bytes_per_second = rates.map_or(1.0, |rates| rates.bytes_per_second);
        let operations =
            rates.and_then(|rates| rates.operations_per_second).unwrap_or(USUAL_RIDGE * bytes_per_second);
        let int8_speedup = rates.map_or(1.0, |rates| rates.int8_speedup);
        let guess = Rates {
            source: "guessed",
            bytes_per_second,
            operations_per_second: Some(operations),
            int8_speedup,
        };
        let kv_bytes = |element: usize, scale: usize| -> f64 {
            let head = |group: &KvGroup| (group.key_size + group.value_size) * element + 2 * scale;
            programs[0]
                .kv_groups()
                .iter()
                .map(|group| (group.layers * group.kv_heads * head(group)) as f64)
                .sum()
        };
        // The CPU and wgpu keep their scales in f32.
        let scale_bytes = if capabilities.class == DeviceClass::NativeGpu { 2 } else { 4 };
        let int8_gain = kv_bytes(info.dtype.size(), 0) / kv_bytes(1, scale_bytes);
        Self {
            options: info.options.clone(),
            pool: info.max_total_tokens,
            sequences: info.max_num_seqs,
            pool_sequences: info.kv_pool.requests(1),
            step_tokens: info.max_batched_tokens,
            state_tokens: info.kv_pool.state_tokens(),
            int8_gain: (info.kv_format == KvFormat::Model).then_some(int8_gain),
            can_quantise: info.quantization.is_none(),
            // A GPU works on one step while the next is planned. The CPU does one after the other.
            most_host: if is_cpu { 0.5 } else { 0.8 },
            collectives: info.collectives.clone(),
            floors: rates.map(|rates| Floors::new(programs, rates)),
            balance: Floors::new(programs, guess),
        }
    }

    /// The model's floors on the device, if its rates are known.
    pub(crate) fn floors(&self) -> Option<FloorFormula> {
        self.floors.as_ref().map(Floors::formula)
    }

    /// `readings` are in order, each with its time in seconds. `communication` is the collectives' share of
    /// the ops' time.
    pub(crate) fn bottleneck(&self, readings: &[(f64, Stats)], communication: f64) -> Bottleneck {
        let interval = Interval::new(readings, &self.balance);
        let (kind, mut message) = self.name(&interval, communication);
        let floor = self.floors.as_ref().map(|floors| Interval::new(readings, floors).bound.total());
        let is_unexplained = floor.is_some_and(|floor| floor < LEAST_EFFICIENCY * interval.busy);
        if is_unexplained && matches!(kind, Kind::MemoryBandwidth | Kind::Arithmetic) {
            message += ". But steps are far slower than the hardware allows: see what else uses the device, or POST /start_profile";
        }
        let rate = |count: f64| if interval.seconds > 0.0 { count / interval.seconds } else { 0.0 };
        Bottleneck {
            kind,
            message,
            seconds: interval.seconds,
            output_tokens_per_second: rate(interval.generated),
            prompt_tokens_per_second: rate((interval.tokens - interval.generated).max(0.0)),
            // A model that fits in a cache can beat its floor.
            floor_share: floor.map(|floor| rate(floor).min(1.0)),
        }
    }

    fn name(&self, interval: &Interval, communication: f64) -> (Kind, String) {
        let &Interval { seconds, steps, busy, host, bound, running, waiting, .. } = interval;
        let load = format!("{running} running and {waiting} waiting");
        if steps == 0.0 && running + waiting == 0 {
            (Kind::Idle, "no requests".into())
        } else if interval.held_by == Some(Hold::HostMemory) {
            let (room, pool) = (interval.host_room_tokens.unwrap_or(interval.kv_tokens), self.pool);
            let cause = format!("the host has free memory for only {room} of the KV cache's {pool} tokens");
            (
                Kind::HostMemory,
                format!("{cause}, with {load}; stop other programs, or raise the memory limit"),
            )
        } else if self.is_out_of_pool(interval) {
            (Kind::KvCapacity, self.pool_advice(interval, &load))
        } else if let Some(cap) = self.cap(interval) {
            (Kind::Flag, format!("{cap}, with {load}; raise it"))
        } else if interval.ran_dry && busy < LEAST_BUSY * seconds {
            let idle = percent(1.0 - busy / seconds);
            (
                Kind::TooLittleLoad,
                format!("the server was idle {idle} of the time; send more requests at once"),
            )
        } else if host > self.most_host * busy {
            let way_out =
                if self.options.graphs { "give the server more CPU time" } else { "drop --enforce-eager" };
            let share = percent(host / busy);
            (
                Kind::Host,
                format!("scheduling and kernel launches take {share} of a step, with {load}; {way_out}"),
            )
        } else if communication >= MOST_COMMUNICATION {
            let (share, route) = (percent(communication), self.collectives.as_deref().unwrap_or_default());
            let message = format!("collectives ({route}) take {share} of a step, with {load}");
            (Kind::Communication, message + "; a lower -tp or a faster interconnect would help")
        } else if is_arithmetic(bound) || steps == 0.0 {
            (
                Kind::Arithmetic,
                format!(
                    "steps are large enough to be compute-bound, with {load}; only more compute would help"
                ),
            )
        } else {
            (Kind::MemoryBandwidth, self.bandwidth_advice(bound, &load))
        }
    }

    /// The default of `--max-num-seqs` is lowered to what the pool can hold, and is then not to blame.
    fn is_out_of_pool(&self, interval: &Interval) -> bool {
        let pool_caps_sequences = self.sequences >= self.pool_sequences
            && self.options.max_num_seqs.is_none_or(|asked| asked > self.sequences);
        interval.held_by == Some(Hold::KvPool)
            || (interval.held_by == Some(Hold::Sequences) && pool_caps_sequences)
    }

    fn pool_advice(&self, interval: &Interval, load: &str) -> String {
        let mut message =
            format!("KV cache {} full with {load}", percent(interval.kv_tokens as f64 / self.pool as f64));
        if (interval.kv_tokens as f64) < NEARLY_FULL * self.pool as f64 {
            message += ", and the rest is reserved for the running requests to grow";
        }
        if interval.preemptions > 0 {
            message += &format!(", after {} preemptions", interval.preemptions);
        }
        let is_capped = self.options.max_total_tokens.is_some_and(|cap| cap <= self.pool);
        if is_capped {
            message += &format!("; raise --max-total-tokens from {}", self.pool);
        }
        // States stay in f32. The count of tokens leaves out the first.
        let states = ((interval.running * self.state_tokens) as f64
            / (interval.kv_tokens + self.state_tokens).max(1) as f64)
            .min(1.0);
        match self.int8_gain.map(|gain| 1.0 / (states + (1.0 - states) / gain)).filter(|&gain| gain >= 1.1) {
            Some(gain) => {
                let place = if is_capped { " in the same memory" } else { "" };
                let gain = (10.0 * gain).floor() / 10.0;
                message + &format!("; --kv-cache-dtype int8 would fit {gain:.1} times as many tokens{place}")
            }
            None if is_capped => message,
            None => message + "; only more memory would fit more",
        }
    }

    /// The flag that keeps steps small, if one does.
    fn cap(&self, interval: &Interval) -> Option<String> {
        let Self { options, sequences, step_tokens, .. } = self;
        let each = interval.tokens / interval.steps;
        let could_gain = each < SHORT_STEP || !is_arithmetic(interval.bound);
        let is_step_capped = options.max_batched_tokens.is_some();
        let step_cap = || format!("--max-num-batched-tokens caps a step at {step_tokens} tokens");
        match interval.held_by {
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

    fn bandwidth_advice(&self, bound: FloorParts, load: &str) -> String {
        let (read, help) = if bound.weights >= bound.cache.max(bound.state) {
            match self.balance.cost.unchosen_experts() > 0.0 {
                true => ("weights of the active experts", "a larger batch would share more of them"),
                false => ("weights", "a larger batch would cost little"),
            }
        } else if bound.state > bound.cache {
            ("recurrent state", "only a higher -tp would help")
        } else if self.int8_gain.is_some() {
            ("KV cache", "--kv-cache-dtype int8 would nearly halve it")
        } else {
            ("KV cache", "only shorter contexts or a higher -tp would help")
        };
        let can_halve = self.can_quantise && bound.weights >= bound.cache.max(bound.state);
        let or = if can_halve { ", and --quantization int8 would halve them" } else { "" };
        format!("most of each step is spent reading the {read}, with {load}; {help}{or}")
    }
}

fn is_arithmetic(bound: FloorParts) -> bool {
    bound.arithmetic > bound.weights + bound.cache + bound.state
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

impl Bottleneck {
    /// Whether the engine had nothing to do.
    pub(crate) fn is_idle(&self) -> bool {
        self.kind == Kind::Idle
    }
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { prompt_tokens_per_second: prefill, output_tokens_per_second: decode, .. } = self;
        write!(f, "Prefill {prefill:.0} tokens/s, decode {decode:.0} tokens/s")?;
        if let Some(share) = self.floor_share {
            write!(f, ", {} of the hardware's peak", percent(share))?;
        }
        let name = match self.kind {
            Kind::Idle | Kind::TooLittleLoad => "too little load",
            Kind::HostMemory => "host memory",
            Kind::KvCapacity => "KV cache capacity",
            Kind::Flag => "a flag",
            Kind::Host => "CPU overhead",
            Kind::Communication => "communication",
            Kind::MemoryBandwidth => "memory bandwidth",
            Kind::Arithmetic => "compute",
        };
        write!(f, ". The bottleneck is {name}: {}", self.message)
    }
}
