//! `RopeStoreKv` and `Attention`. Kernels change where new tokens times group size pass 16, split
//! contexts of 64 keys and more, and in the batch-invariant setting cut them every 512.

use super::heads::{EPSILON, Recipe, Stream, partly_still};
use super::{List, Mode, rope, stride};
use crate::conformance::Scale::{self, Card, Full, Tiny};
use crate::conformance::data::{Format, Random, Synthetic};
use crate::conformance::reference::first_key;
use crate::conformance::schedule::{Part, Plan, Schedule, alone, decode};
use crate::conformance::tolerance::{ATTENTION, Tolerance};
use crate::conformance::trial::{Check, Elements, Trial, every, require, same_bits};
use crate::{
    BLOCK_TOKENS, BlockId, BufferId, HeadNorms, KvFormat, KvGroup, Limits, Precision, ProgramBuilder, Rope,
    Rows, SlotId, Step, Weights,
};

#[derive(Clone)]
struct Setup {
    plan: Plan,
    layers: usize,
    /// Every block holds another sequence's NaNs at the start.
    poisoned: bool,
    /// Scores pass 100, where an exponential overflows unless the largest is taken off first.
    steep: bool,
    /// Sequences 0 and 1 have the same tokens, and must get the same bits.
    twins: bool,
    /// Multiplications that the reference spends on one step of one layer.
    budget: usize,
    window: Option<usize>,
    format: KvFormat,
    /// Heads have norms, and the rotation has a magnitude.
    normed: bool,
}

impl Setup {
    fn new(plan: Plan) -> Self {
        Self {
            plan,
            layers: 1,
            poisoned: true,
            steep: false,
            twins: false,
            budget: 40_000_000,
            window: None,
            format: KvFormat::Model,
            normed: false,
        }
    }

    fn window(self, keys: usize) -> Self {
        Self { window: Some(keys), ..self }
    }

    fn int8(self) -> Self {
        Self { format: KvFormat::Int8, ..self }
    }

    fn normed(self) -> Self {
        Self { normed: true, ..self }
    }

    /// Whether the data can be such that every backend's int8 cache holds the same codes and scales.
    fn is_on_grid(&self) -> bool {
        self.format == KvFormat::Int8 && !self.normed
    }

    fn group(&self, [heads, kv_heads, size]: Heads) -> KvGroup {
        let rope = if self.is_on_grid() { partly_still(rope(size)) } else { rope(size) };
        let rope = Rope { magnitude: if self.normed { 1.2 } else { 1.0 }, ..rope };
        KvGroup {
            window: self.window,
            format: self.format,
            ..KvGroup::new(self.layers, heads, kv_heads, rope)
        }
    }

    /// Prompts, chunks and decodes side by side, ending on both sides of block boundaries.
    fn mixed() -> Self {
        Self::new(vec![
            vec![(0, 15), (1, 1), (2, 37)],
            vec![(2, 30), (0, 1), (3, 2), (1, 4)],
            decode([0, 1, 2]),
            vec![(3, 19), (2, 1), (0, 3)],
            decode([3, 2, 1, 0]),
        ])
    }

    /// A long context beside a short one, so that some of a decode's splits are empty.
    fn long(context: usize, chunk: usize) -> Self {
        let mut plan = alone(0, (0..context).step_by(chunk).map(|start| chunk.min(context - start)));
        plan.extend([decode([0]), vec![(1, 3), (0, 1)], decode([0, 1]), vec![(0, 2)], vec![(1, 1), (0, 21)]]);
        Self::new(plan)
    }

    /// One graph, from a context of one token to the limit. A whole model hides the loss of one key
    /// among many in its rounding, and these queries do not.
    fn replayed(context: usize) -> Self {
        Self { poisoned: false, ..Self::new(alone(0, vec![1; context])) }
    }

    /// One sequence in large chunks alone, and its twin in company, decoding across each of `marks`.
    fn twins(marks: &[usize]) -> Self {
        let mut plan = vec![];
        let mut length = 0;
        for &mark in marks {
            let gap = mark - 1 - length;
            plan.extend([vec![(2, 5), (1, gap / 3)], vec![(1, gap - gap / 3), (2, 1)]]);
            plan.extend([decode([1]), decode([2, 1]), vec![(2, 18), (1, 1)], vec![(1, 3)]]);
            length = mark + 5;
        }
        plan.extend(alone(0, (0..length).step_by(400).map(|start| 400.min(length - start))));
        Self { twins: true, budget: 4_000_000, ..Self::new(plan) }
    }
}

/// Query heads, KV heads and head size.
type Heads = [usize; 3];

fn add_case(list: &mut List, scale: Scale, mode: Mode, name: &str, heads: Heads, setup: Setup) {
    let topic = if setup.format == KvFormat::Int8 { "attention-int8" } else { "attention" };
    let window = setup.window.map_or(String::new(), |keys| format!("window-{keys}-"));
    let normed = if setup.normed { "normed-" } else { "" };
    let name = format!("{window}{normed}{name}-{}q{}kv{}", heads[0], heads[1], heads[2]);
    list.add(scale, topic, mode, &name, move |trial| run(trial, heads, &setup));
}

pub(super) fn add_self_test(list: &mut List, mode: Mode, head_size: usize, format: KvFormat, windowed: bool) {
    let plan = vec![vec![(0, 135)], vec![(1, 3), (0, 1)], decode([0, 1])];
    let window = windowed.then_some(90);
    let setup = Setup { poisoned: false, budget: 500_000, window, format, ..Setup::new(plan) };
    add_case(list, Tiny, mode, "brief", [2, 1, head_size], setup);
}

pub(super) fn add(list: &mut List) {
    add_causal(list);
    add_normed(list);
    add_windows(list);
    add_int8(list);
}

fn add_causal(list: &mut List) {
    use Mode::{AsGiven, Invariant, Plain};
    let steep = || Setup { steep: true, ..Setup::long(150, 90) };
    let layered = || Setup { layers: 3, ..Setup::mixed() };

    for size in [64, 128] {
        add_self_test(list, AsGiven, size, KvFormat::Model, false);
    }
    for heads in [[2, 2, 128], [6, 2, 64], [4, 1, 128], [8, 1, 64], [2, 1, 80], [2, 1, 40]] {
        add_case(list, Tiny, AsGiven, "mixed", heads, Setup::mixed());
    }
    add_case(list, Full, AsGiven, "mixed", [6, 2, 128], Setup::mixed());
    add_case(list, Tiny, AsGiven, "layers", [2, 1, 64], layered());
    add_case(list, Tiny, AsGiven, "steep", [1, 1, 64], steep());
    add_case(list, Tiny, AsGiven, "long", [3, 1, 64], Setup::long(300, 170));
    add_case(list, Tiny, AsGiven, "replayed-to-135", [2, 1, 64], Setup::replayed(135));
    add_case(list, Tiny, Plain, "mixed", [4, 2, 64], Setup::mixed());
    add_case(list, Tiny, Invariant, "past-64", [3, 1, 128], Setup::twins(&[64]));
    add_case(list, Tiny, Invariant, "past-1024", [1, 1, 64], Setup::twins(&[512, 1024]));

    for size in [64, 128] {
        for [heads, kv_heads] in [[3, 3], [8, 2], [7, 1], [16, 2], [16, 1], [20, 1]] {
            add_case(list, Full, AsGiven, "mixed", [heads, kv_heads, size], Setup::mixed());
        }
        add_case(list, Full, AsGiven, "layers", [4, 2, size], layered());
        add_case(list, Full, AsGiven, "steep", [4, 1, size], steep());
        add_case(list, Full, AsGiven, "long", [4, 2, size], Setup::long(700, 257));
        add_case(list, Full, AsGiven, "replayed-to-530", [2, 1, size], Setup::replayed(530));
        add_case(list, Full, Plain, "steep", [2, 1, size], steep());
        add_case(list, Full, Invariant, "past-1024", [3, 1, size], Setup::twins(&[512, 1024]));
    }
    for size in [2, 32, 96, 256] {
        add_case(list, Full, AsGiven, "mixed", [4, 2, size], Setup::mixed());
    }
    add_case(list, Full, Invariant, "past-64", [2, 1, 80], Setup::twins(&[64]));

    let mut crowd: Plan = (0..48).map(|sequence| vec![(sequence, 1 + 13 * sequence)]).collect();
    crowd.extend([decode(0..48), decode(5..42)]);
    add_case(list, Card, AsGiven, "crowd", [32, 8, 128], Setup { budget: 8_000_000, ..Setup::new(crowd) });
    for heads in [[32, 32, 128], [64, 8, 128], [15, 5, 64]] {
        add_case(list, Card, AsGiven, "long-4096", heads, Setup::long(4096, 2048));
    }
    add_case(list, Card, AsGiven, "replayed-to-4096", [4, 1, 128], Setup::replayed(4096));
    add_case(list, Card, Invariant, "past-4096", [16, 4, 128], Setup::twins(&[512, 2048, 4096]));
}

/// A head's norm is shared by a power of two of threads, of which some may have no elements.
fn add_normed(list: &mut List) {
    for (scale, sizes) in [(Tiny, &[22, 64, 128][..]), (Full, &[2, 40, 80, 96, 256])] {
        for &size in sizes {
            add_case(list, scale, Mode::AsGiven, "mixed", [3, 1, size], Setup::mixed().normed());
        }
    }
    let layered = Setup { layers: 3, ..Setup::mixed().normed() };
    add_case(list, Full, Mode::AsGiven, "layers", [8, 2, 128], layered);
    add_case(list, Full, Mode::Invariant, "past-64", [4, 2, 128], Setup::twins(&[64]).normed());
    add_case(list, Card, Mode::AsGiven, "long-4096", [32, 8, 128], Setup::long(4096, 2048).normed());
}

fn add_windows(list: &mut List) {
    use Mode::{AsGiven, Invariant, Plain};
    for (window, heads) in [(1, [2, 1, 64]), (5, [6, 2, 64]), (33, [1, 1, 128])] {
        add_case(list, Tiny, AsGiven, "mixed", heads, Setup::mixed().window(window));
    }
    add_case(list, Tiny, Plain, "mixed", [2, 1, 64], Setup::mixed().window(7));
    add_case(list, Tiny, AsGiven, "long", [1, 1, 64], Setup::long(300, 170).window(100));
    add_case(list, Tiny, AsGiven, "replayed-to-105", [2, 1, 64], Setup::replayed(105).window(70));
    // The window's start, and then its end, cross from one segment to the next.
    add_case(list, Tiny, Invariant, "past-552", [1, 1, 64], Setup::twins(&[512, 552]).window(41));

    for size in [64, 128] {
        for window in [1, 2, 16, 17, 32, 64, 1 << 40] {
            add_case(list, Full, AsGiven, "mixed", [6, 2, size], Setup::mixed().window(window));
        }
        add_case(list, Full, AsGiven, "mixed", [20, 1, size], Setup::mixed().window(9));
        add_case(
            list,
            Full,
            AsGiven,
            "steep",
            [2, 1, size],
            Setup { steep: true, ..Setup::long(150, 90).window(40) },
        );
        add_case(list, Full, AsGiven, "long", [4, 2, size], Setup::long(900, 257).window(600));
        add_case(list, Full, AsGiven, "replayed-to-530", [2, 1, size], Setup::replayed(530).window(300));
        add_case(
            list,
            Full,
            Invariant,
            "past-1112",
            [3, 1, size],
            Setup::twins(&[600, 1024, 1112]).window(600),
        );
    }
    add_case(list, Full, Invariant, "past-64", [2, 1, 80], Setup::twins(&[64]).window(20));
    add_case(list, Card, AsGiven, "long-6000", [32, 8, 128], Setup::long(6000, 2048).window(4096));
}

fn add_int8(list: &mut List) {
    use Mode::{AsGiven, Invariant, Plain};
    for size in [64, 128] {
        add_self_test(list, AsGiven, size, KvFormat::Int8, false);
        add_case(list, Tiny, Invariant, "past-64", [2, 1, size], Setup::twins(&[64]).int8());
    }
    for heads in [[6, 2, 64], [2, 2, 128], [2, 1, 80], [4, 2, 22]] {
        add_case(list, Tiny, AsGiven, "mixed", heads, Setup::mixed().int8());
    }
    add_case(list, Tiny, Plain, "mixed", [2, 1, 64], Setup::mixed().int8().window(20));
    add_case(list, Tiny, AsGiven, "mixed", [2, 1, 128], Setup::mixed().int8().normed());
    add_case(list, Tiny, AsGiven, "replayed-to-70", [2, 1, 64], Setup::replayed(70).int8().window(66));
    for (mode, size) in [(AsGiven, 64), (Plain, 22)] {
        list.add(Tiny, "attention-int8", mode, &format!("not-finite-{size}"), move |trial| {
            not_finite(trial, size)
        });
    }

    for size in [64, 128] {
        for [heads, kv_heads] in [[3, 3], [8, 2], [7, 1], [20, 1]] {
            add_case(list, Full, AsGiven, "mixed", [heads, kv_heads, size], Setup::mixed().int8());
        }
        add_case(list, Full, AsGiven, "layers", [4, 2, size], Setup { layers: 3, ..Setup::mixed().int8() });
        add_case(list, Full, AsGiven, "long", [4, 2, size], Setup::long(700, 257).int8());
        add_case(
            list,
            Full,
            AsGiven,
            "long",
            [4, 2, size],
            Setup::long(700, 257).int8().normed().window(300),
        );
        add_case(list, Full, AsGiven, "replayed-to-530", [2, 1, size], Setup::replayed(530).int8());
        add_case(
            list,
            Full,
            Invariant,
            "past-1024",
            [3, 1, size],
            Setup::twins(&[512, 1024]).int8().window(700),
        );
    }
    for size in [32, 96, 256] {
        add_case(list, Full, AsGiven, "mixed", [4, 2, size], Setup::mixed().int8());
    }
    for heads in [[32, 32, 128], [15, 5, 64]] {
        add_case(list, Card, AsGiven, "long-4096", heads, Setup::long(4096, 2048).int8());
    }
}

/// A whole number cannot hold an overflow, which must still reach every query that sees it.
fn not_finite(trial: &mut Trial<'_>, size: usize) -> Check {
    let group = Setup::mixed().int8().group([1, 1, size]);
    let p = ProgramBuilder::new(trial.dtype);
    let (cache, qkv) = (p.kv_group(group), p.input(Rows::Tokens, 3 * size, Precision::Model));
    let (input, out) = (qkv.buffer(), p.attention(p.rope_and_cache(qkv, cache.layer(0))).buffer());
    let program = p.finish()?;
    let faults = [
        ("a NaN key", size + 9, f32::NAN),
        ("a NaN value", 3 * size - 1, f32::NAN),
        ("an infinite value", 2 * size, f32::INFINITY),
    ];
    let schedule =
        Schedule::new(&(0..faults.len()).flat_map(|sequence| alone(sequence, [5, 20, 1])).collect());
    trial.load(&program, Weights::Stored(&Synthetic::new(&program)), &schedule.limits)?;

    let mut random = Random::new(size, 0);
    for part in schedule.steps.iter().flatten() {
        let ((what, column, value), rows) = (faults[part.sequence], part.positions.len());
        let mut values = random.values(rows * 3 * size, 1.0, Format::new(trial.dtype, Precision::Model));
        if part.positions.start == 5 {
            values[column] = value;
        }
        let mut step = Step::default();
        schedule.push(&mut step, part, &vec![0; rows]);
        trial.write(input, &values)?;
        trial.run(&step)?;
        for (row, position) in trial.read(out, rows)?.chunks_exact(size).zip(part.positions.clone()) {
            let is_finite = row.iter().all(|value| value.is_finite());
            require(is_finite == (position < 5), || {
                format!(
                    "with {what} at position 5, position {position} is {}finite",
                    if is_finite { "" } else { "not " }
                )
            })?;
        }
    }
    Ok(())
}

/// Fills every block with NaN, as a request that overflowed would leave it.
fn poison(trial: &mut Trial<'_>, inputs: &[BufferId], width: usize, limits: &Limits) -> Check {
    let blocks: Vec<_> = (0..limits.blocks as u32).map(BlockId).collect();
    // Short sequences keep the attention that comes with them cheap.
    let per_sequence = (limits.tokens.min(limits.context) / BLOCK_TOKENS).min(8);
    let per_step = (limits.tokens / BLOCK_TOKENS).min(per_sequence * limits.sequences);
    for blocks in blocks.chunks(per_step) {
        let mut step = Step::default();
        for (table, slot) in blocks.chunks(per_sequence).zip(0..) {
            step.push_sequence(SlotId(slot), 0, &vec![0; table.len() * BLOCK_TOKENS], table);
        }
        for &input in inputs {
            trial.write(input, &vec![f32::NAN; step.tokens.len() * width])?;
        }
        trial.run(&step)?;
    }
    Ok(())
}

/// The attention of a step's rows, given as (stream, position), or a sample of their heads.
fn wanted(group: &KvGroup, rows: &[(&Stream, usize)], budget: usize) -> Elements {
    let keys: usize = rows.iter().map(|row| row.1 + 1 - first_key(group, row.1)).sum();
    let stride = stride(2 * keys * group.heads * group.head_size, budget);
    let mut wanted = vec![];
    for (row, &(stream, position)) in rows.iter().enumerate() {
        for head in (0..group.heads).filter(|head| (row + head) % stride == 0 || row + 1 == rows.len()) {
            let start = (row * group.heads + head) * group.head_size;
            wanted.extend((start..).zip(stream.attend(group, position, head)));
        }
    }
    wanted
}

fn run(trial: &mut Trial<'_>, [heads, kv_heads, size]: Heads, setup: &Setup) -> Check {
    let (dtype, width, qkv_width) = (trial.dtype, heads * size, (heads + 2 * kv_heads) * size);
    let group = setup.group([heads, kv_heads, size]);
    let p = ProgramBuilder::new(dtype);
    let cache = p.kv_group(group.clone());
    let (mut inputs, mut queries, mut outs) = (vec![], vec![], vec![]);
    let norms =
        || setup.normed.then(|| HeadNorms { query: p.gain(size), key: p.gain(size), epsilon: EPSILON });
    let norms: Vec<_> = (0..setup.layers).map(|_| norms()).collect();
    for (layer, &norms) in norms.iter().enumerate() {
        let qkv = p.input(Rows::Tokens, qkv_width, Precision::Model);
        inputs.push(qkv.buffer());
        let rotated = p.norm_rope_and_cache(qkv, norms, cache.layer(layer));
        queries.push(rotated.buffer());
        outs.push(p.attention(rotated).buffer());
    }
    let program = p.finish()?;
    let schedule = Schedule::new(&setup.plan);
    let weights = Synthetic::new(&program);
    trial.load(&program, Weights::Stored(&weights), &schedule.limits)?;
    if setup.poisoned {
        poison(trial, &inputs, qkv_width, &schedule.limits)?;
    }

    let stream = |layer: usize, (sequence, &length): (usize, &usize)| {
        let seed = if setup.twins { sequence.max(1) } else { sequence };
        let gains = norms[layer].map(|norms| [norms.query, norms.key].map(|id| weights.row(id, 0)));
        let (format, steep, on_grid) =
            (Format::new(dtype, Precision::Model), setup.steep, setup.is_on_grid());
        Recipe { group: &group, format, gains, steep, on_grid }.stream(length, Random::new(seed, layer))
    };
    let codes_may_differ = setup.format == KvFormat::Int8 && !setup.is_on_grid();
    let attended = Tolerance::chained(dtype, ATTENTION).and_int8(codes_may_differ);
    let streams: Vec<Vec<_>> = (0..setup.layers)
        .map(|layer| schedule.lengths.iter().enumerate().map(|entry| stream(layer, entry)).collect())
        .collect();
    let mut twins = [vec![], vec![]];
    for (number, parts) in schedule.steps.iter().enumerate() {
        let rows_of = |layer: usize| -> Vec<_> {
            let places = parts.iter().flat_map(|part| part.positions.clone().map(|at| (part.sequence, at)));
            places.map(|(sequence, position)| (&streams[layer][sequence], position)).collect()
        };
        let mut step = Step::default();
        for part in parts {
            schedule.push(&mut step, part, &vec![0; part.positions.len()]);
        }
        for (layer, &input) in inputs.iter().enumerate() {
            let given: Vec<_> = rows_of(layer).iter().map(|&(stream, at)| &stream.given[at][..]).collect();
            trial.write(input, &given.concat())?;
        }
        trial.run(&step)?;

        let positions: Vec<_> = parts.iter().take(4).map(|Part { positions, .. }| positions).collect();
        let what = |what: &str| format!("{what} in step {number}, which starts with positions {positions:?}");
        // Layers share a buffer for their queries, so only the last one's are still there.
        let (last, count) = (setup.layers - 1, step.tokens.len());
        let rotated =
            every(rows_of(last).iter().flat_map(|&(stream, at)| &stream.rotated[at][..width]).copied());
        let tolerance = Tolerance::stored(dtype, Precision::Model);
        trial.expect(&what("the rotated queries"), queries[last], count, &rotated, tolerance)?;
        for (layer, &out) in outs.iter().enumerate() {
            let (what, wanted) =
                (what(&format!("layer {layer}")), wanted(&group, &rows_of(layer), setup.budget));
            let got = trial.expect(&what, out, count, &wanted, attended)?;
            for (part, sequence) in parts.iter().zip(&step.sequences).filter(|_| setup.twins) {
                if let Some(twin) = twins.get_mut(part.sequence) {
                    twin.extend(&got[sequence.rows.start * width..sequence.rows.end * width]);
                }
            }
        }
    }
    same_bits("a sequence alone, and cut differently in company", width, &twins[0], &twins[1])?;
    trial.expect_replays(setup.plan.iter().filter(|parts| matches!(parts[..], [(_, 1)])).count())
}
