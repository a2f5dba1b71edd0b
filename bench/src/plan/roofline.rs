//! The time of a step on a device that has not been measured: the backend's launches, each at assumed shares of the
//! device's rates.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use everyarch_backend_api::{LaunchPlan, Launches, Op, OpKind, Program, Rows};
use everyarch_engine::cost::{Floors, Link, Steps, Totals};
use everyarch_engine::{Cost, Work};
use serde::Serialize;

/// How near to a device's rates the kernels are assumed to come.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Efficiencies {
    /// The share of the bandwidth, for weights, KV and activations.
    pub bandwidth: f64,
    /// The share of peak FLOP/s, for matmuls.
    pub matrix: f64,
    pub(super) attention: f64,
    pub(super) link: f64,
    /// For each launch, which may do several ops.
    pub(super) microseconds_per_op: f64,
    pub(super) microseconds_per_collective: f64,
}

impl Default for Efficiencies {
    fn default() -> Self {
        Self {
            bandwidth: 0.8,
            matrix: 0.65,
            attention: 0.5,
            link: 0.75,
            microseconds_per_op: 3.0,
            microseconds_per_collective: 7.0,
        }
    }
}

pub(super) fn collectives(program: &Program) -> usize {
    program.ops().iter().filter(|op| op.is_collective()).count()
}

/// Seconds at the link's full rate.
pub(super) fn link_floor(totals: &Totals, link: &Link) -> f64 {
    totals.link_bytes / (link.gb_per_second * 1e9)
}

/// Seconds for some of a step's launches.
#[derive(Clone, Copy, Debug, Default)]
struct Times {
    all: f64,
    /// The part in which the device only waits for other ranks.
    communication: f64,
}

/// The plan of a backend that has none: a launch for each op, which wastes nothing.
struct OpByOp(Program);

impl LaunchPlan for OpByOp {
    fn step(&mut self, work: &Work) -> Vec<Launches> {
        let launches = |(index, op): (usize, &Op)| {
            let (rows, tokens) =
                (work.rows(self.0.shape(op.result()).rows) as usize, 0..work.tokens as usize);
            Launches {
                ops: index..index + 1,
                tokens,
                rows,
                count: rows.min(1),
                useful: 1.0,
                widening: 1.0,
                overlaps: false,
            }
        };
        self.0.ops().iter().enumerate().map(launches).collect()
    }

    fn tile_ends(&mut self) -> Vec<usize> {
        vec![]
    }
}

/// What has been worked out so far. A simulation prices millions of steps, most of which differ only in their
/// contexts.
#[derive(Default)]
struct Known {
    /// The ops on tokens and those on outputs, by their rows and by whether the step has a prompt and several
    /// sequences.
    launches: [HashMap<(u64, [bool; 2]), Times>; 2],
    /// By a step's tokens, sequences and outputs: its totals with no context.
    totals: HashMap<[u64; 3], Totals>,
    /// By a chunk's context and tokens: the useful share of its attention.
    attention: HashMap<[usize; 2], f64>,
}

pub(super) struct Roofline {
    floors: Floors,
    operations_per_second: f64,
    assumed: Efficiencies,
    link: Option<Link>,
    attention_slopes: [Totals; 2],
    plan: RefCell<Box<dyn LaunchPlan>>,
    tile_ends: Vec<usize>,
    known: RefCell<Known>,
}

impl Roofline {
    /// `None` if the device's peak FLOP/s is not known.
    pub(super) fn new(
        floors: &Floors,
        plan: Option<Box<dyn LaunchPlan>>,
        link: Option<Link>,
        assumed: Efficiencies,
    ) -> Option<Self> {
        let mut plan = plan.unwrap_or_else(|| Box::new(OpByOp(floors.cost.program().clone())));
        Some(Self {
            floors: floors.clone(),
            operations_per_second: floors.rates.operations_per_second?,
            assumed,
            link,
            attention_slopes: floors.cost.attention_slopes(),
            tile_ends: plan.tile_ends(),
            plan: RefCell::new(plan),
            known: RefCell::default(),
        })
    }

    /// The part of a step's seconds in which the device only waits for other ranks.
    pub(super) fn communication(&self, work: &Work) -> f64 {
        self.launches(work).communication
    }

    fn reading(&self, bytes: f64) -> f64 {
        bytes / (self.floors.rates.bytes_per_second * self.assumed.bandwidth)
    }

    /// Seconds for some launches on the device and on the link, without the work of attention and recurrent layers.
    fn price(&self, launches: &Launches) -> [f64; 2] {
        let (assumed, mut work) = (&self.assumed, Work::default());
        [work.tokens, work.outputs] = [launches.rows as u64; 2];
        let totals = self.floors.cost.totals_of(launches.ops.clone(), &work);
        let computing =
            self.floors.rates.matmul_operations(&totals) / (self.operations_per_second * assumed.matrix);
        // A W8A8 matmul's input is first read in 16 bits and written in 8.
        let program = self.floors.cost.program();
        let rounded = match program.ops()[launches.ops.start] {
            Op::Linear(op) if totals.int8_operations > 0.0 => launches.rows * program.shape(op.input).width,
            _ => 0,
        };
        let device = self.reading(totals.weight_bytes * launches.widening).max(computing / launches.useful)
            + self.reading(totals.elementwise_bytes + 3.0 * rounded as f64)
            + launches.count as f64 * assumed.microseconds_per_op / 1e6;
        let sending =
            |link| assumed.microseconds_per_collective / 1e6 + link_floor(&totals, link) / assumed.link;
        [device, self.link.as_ref().filter(|_| totals.link_bytes > 0.0).map_or(0.0, sending)]
    }

    /// Plays launches on the device's queue and the link's.
    fn play<'a>(&self, list: impl Iterator<Item = &'a Launches>) -> Times {
        let (mut now, mut link_free, mut busy) = (0.0, 0.0, 0.0);
        // The tokens that are on the link, and when they arrive.
        let mut travelling: Vec<(&Range<usize>, f64)> = vec![];
        for launches @ Launches { tokens, overlaps, .. } in list {
            let [device, link] = self.price(launches);
            if *overlaps {
                link_free = f64::max(link_free, now) + device + link;
                travelling.push((tokens, link_free));
                continue;
            }
            let is_needed = |other: &Range<usize>| other.start < tokens.end && tokens.start < other.end;
            let needed = travelling.extract_if(.., |(other, _)| is_needed(other));
            now = needed.map(|(_, arrival)| arrival).fold(now, f64::max) + device + link;
            busy += device;
        }
        let all = f64::max(now, link_free);
        Times { all, communication: all - busy }
    }

    /// A whole step, but for the work of attention and recurrent layers.
    fn launches(&self, work: &Work) -> Times {
        let (program, known) = (self.floors.cost.program(), &mut self.known.borrow_mut().launches);
        let (sort, mut list, mut sum) =
            ([work.tokens > work.sequences, work.sequences > 1], None, Times::default());
        for (known, rows) in known.iter_mut().zip([Rows::Tokens, Rows::Outputs]) {
            let times = known.entry((work.rows(rows), sort)).or_insert_with(|| {
                let list = list.get_or_insert_with(|| self.plan.borrow_mut().step(&without_context(work)));
                let result = |launches: &Launches| program.ops()[launches.ops.start].result();
                self.play(list.iter().filter(|launches| program.shape(result(launches)).rows == rows))
            });
            sum = Times { all: sum.all + times.all, communication: sum.communication + times.communication };
        }
        sum
    }

    /// How many times its pairs of a query and a key a step pays for, with the padding and idle blocks of its prompt.
    fn attention_stretch(&self, work: &Work) -> f64 {
        if work.tokens <= work.sequences {
            return 1.0;
        }
        // A single token has as many pairs as keys, so the difference is the chunk's alone, and gives its context.
        let tokens = (work.tokens + 1 - work.sequences.max(1)) as usize;
        let context = (work.pairs.saturating_sub(work.kv_reads) as usize / (tokens - 1).max(1))
            .saturating_sub(tokens / 2);
        let key @ [near_context, near_tokens] = [context.next_power_of_two(), tokens.next_multiple_of(16)];
        let useful = *self.known.borrow_mut().attention.entry(key).or_insert_with(|| {
            let list = self.plan.borrow_mut().step(&Work::sequence(near_context, near_tokens, 0, None));
            let ops = self.floors.cost.program().ops();
            let layers =
                || list.iter().filter(|launches| ops[launches.ops.start].kind() == OpKind::Attention);
            match layers().count() {
                0 => 1.0,
                count => count as f64 / layers().map(|layer| layer.useful.recip()).sum::<f64>(),
            }
        });
        let chunk = Work::sequence(context, tokens, 0, None).pairs.min(work.pairs);
        1.0 + (useful.recip() - 1.0) * chunk as f64 / work.pairs.max(1) as f64
    }

    /// Seconds for the work of attention and recurrent layers. It is taken to hide none of the link's time.
    fn mixing(&self, work: &Work) -> f64 {
        let stretch = self.attention_stretch(work);
        let key = [work.tokens, work.sequences, work.outputs];
        let mut totals = *(self.known.borrow_mut().totals.entry(key))
            .or_insert_with(|| self.floors.cost.totals(Steps::one(without_context(work))));
        let contexts = [(work.kv_reads, work.pairs), (work.window_reads, work.window_pairs)];
        for (slope, (reads, pairs)) in self.attention_slopes.iter().zip(contexts) {
            totals.cache_bytes += slope.cache_bytes * reads as f64;
            totals.attention_operations += slope.attention_operations * pairs as f64 * stretch;
        }
        let computing = totals.attention_operations / (self.operations_per_second * self.assumed.attention);
        self.reading(totals.cache_bytes + totals.state_bytes).max(computing)
    }
}

fn without_context(work: &Work) -> Work {
    let mut rows = Work::default();
    [rows.tokens, rows.sequences, rows.outputs] = [work.tokens, work.sequences, work.outputs];
    rows
}

impl Cost for Roofline {
    fn seconds(&self, work: &Work) -> f64 {
        self.launches(work).all + self.mixing(work)
    }

    fn tile_ends(&self) -> &[usize] {
        &self.tile_ends
    }
}

#[cfg(test)]
mod tests {
    use everyarch_engine::cost::{Card, Rates};
    use everyarch_engine::{Checkpoint, CheckpointOptions, DType, EngineOptions};

    use super::*;

    /// Two ranks of a small model, on A100s with a link of 1 GB/s.
    fn roofline() -> Roofline {
        let config = serde_json::json!({
            "model_type": "qwen2", "vocab_size": 256, "num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 128,
            "num_attention_heads": 2, "num_key_value_heads": 2, "use_sliding_window": true, "sliding_window": 40, "max_window_layers": 1,
        });
        let checkpoint = Checkpoint::from_config("model", &config, &CheckpointOptions::default()).unwrap();
        let programs = checkpoint.programs(DType::F16, 2, &EngineOptions::default()).unwrap();
        let card = &Card::built_in()[0];
        let (floors, mut link) = (Floors::new(&programs, Rates::of_card(card)), card.links[0].clone());
        link.gb_per_second = 1.0;
        Roofline::new(&floors, None, Some(link), Efficiencies::default()).unwrap()
    }

    /// The first op of a kind, for 1,000 rows.
    fn first(roofline: &Roofline, kind: OpKind, part: usize) -> Launches {
        let index = roofline.floors.cost.program().ops().iter().position(|op| op.kind() == kind).unwrap();
        let (ops, tokens) = (index..index + 1, 1000 * part..1000 * (part + 1));
        Launches { ops, tokens, rows: 1000, count: 1, useful: 1.0, widening: 1.0, overlaps: false }
    }

    #[track_caller]
    fn assert_near(got: f64, wanted: f64) {
        assert!((got / wanted - 1.0).abs() < 1e-9, "{got} is not {wanted}");
    }

    #[test]
    fn a_remembered_step_costs_what_it_would_afresh_in_any_context() {
        let used = roofline();
        for (context, tokens, outputs) in [(0, 1, 1), (9000, 1, 1), (10, 500, 0), (9000, 500, 1), (0, 9, 1)] {
            let work = Work::sequence(context, tokens, outputs, Some(40));
            assert_near(used.seconds(&work), roofline().seconds(&work));
            assert!(used.seconds(&work) > used.floors.steps(Steps::one(work)).total());
        }
    }

    #[test]
    fn a_matmul_pays_for_each_launch_and_for_the_tiles_that_it_wastes() {
        let roofline = roofline();
        let qkv = Launches { count: 2, useful: 0.25, ..first(&roofline, OpKind::Linear, 0) };
        let issued = 4.0 * 2.0 * 1000.0 * 128.0 * 192.0;
        assert_near(roofline.play([&qkv].into_iter()).all, issued / (0.65 * 312e12) + 6e-6);
    }

    #[test]
    fn a_sum_that_overlaps_holds_up_only_the_launches_that_need_its_tokens() {
        let roofline = roofline();
        // The matmuls are 100 launches, and each rank sends 1,000 rows of 128 16-bit terms.
        let (matmul, sum) = (300e-6 + 2e3 * 128.0 * 192.0 / (0.65 * 312e12), 10e-6 + 256e3 / 0.75e9);
        let play = |overlaps| {
            let matmuls =
                [0, 1].map(|part| Launches { count: 100, ..first(&roofline, OpKind::Linear, part) });
            let sums = [0, 1].map(|part| Launches { overlaps, ..first(&roofline, OpKind::AllReduce, part) });
            roofline
                .play([&matmuls[0], &sums[0], &matmuls[1], &sums[1], &matmuls[0], &matmuls[1]].into_iter())
        };
        assert_near(play(false).all, 4.0 * matmul + 2.0 * sum);
        assert_near(play(true).all, 2.0 * matmul + 2.0 * sum);
        assert_near(play(true).communication, 2.0 * (sum - matmul));
    }
}
