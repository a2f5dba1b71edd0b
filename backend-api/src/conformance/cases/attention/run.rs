//! Runs `RopeStoreKv` and `Attention` over a plan, and compares each step.

use super::setup::{Setup, Sizes, Twist};
use super::streams::{Recipe, Stream};
use crate::conformance::cases::stride;
use crate::conformance::data::{Format, Random, Synthetic};
use crate::conformance::schedule::{Part, Schedule, alone};
use crate::conformance::tolerance::{ATTENTION, Tolerance};
use crate::conformance::trial::{Check, Elements, Trial, every, require, same_bits};
use crate::ops::{HeadNorms, Heads, RopeStoreKv};
use crate::{
    BLOCK_TOKENS, BlockId, KvFormat, KvGroup, Limits, Precision, ProgramBuilder, Rows, SlotId, Step, Value,
    Weights,
};

/// A whole number cannot hold an overflow, which must still reach every query that sees it.
pub(super) fn not_finite(trial: &mut Trial<'_>, size: usize) -> Check {
    let group = Setup::mixed().int8().group([1, 1, size]);
    let p = ProgramBuilder::new(trial.dtype);
    let (cache, qkv) = (p.kv_group(group), p.input(Rows::Tokens, 3 * size, Precision::Model));
    let out = p.attention(p.rope_and_cache(qkv, cache.layer(0)));
    let program = p.finish()?;
    let faults = [
        ("a NaN key", size + 9, f32::NAN),
        ("a NaN value", 3 * size - 1, f32::NAN),
        ("an infinite value", 2 * size, f32::INFINITY),
    ];
    let schedule = Schedule::new(
        &(0..faults.len()).flat_map(|sequence| alone(sequence, [5, 20, 1])).collect(),
        &program,
    );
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
        trial.write(qkv, &values)?;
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
fn poison(trial: &mut Trial<'_>, inputs: &[Value], limits: &Limits) -> Check {
    let program = trial.runner().program().clone();
    let blocks: Vec<_> = (0..limits.blocks as u32).map(BlockId).collect();
    // Short sequences keep the attention that comes with them cheap.
    let per_sequence = (limits.tokens.min(limits.context) / BLOCK_TOKENS).min(8);
    let per_step = (limits.tokens / BLOCK_TOKENS).min(per_sequence * limits.sequences);
    for blocks in blocks.chunks(per_step) {
        let mut step = Step::default();
        for (table, slot) in blocks.chunks(per_sequence).zip(0..) {
            step.push_sequence(
                SlotId(slot),
                0,
                &vec![0; table.len() * BLOCK_TOKENS],
                [(program.caches()[0], table)],
            );
        }
        step.sequences.iter_mut().for_each(|sequence| sequence.long_rope = program.short_context().is_some());
        for &input in inputs {
            trial.write(input, &vec![f32::NAN; step.tokens.len() * program.shape(input).width])?;
        }
        trial.run(&step)?;
    }
    Ok(())
}

/// The attention of a step's rows, given as (stream, position), or a sample of their heads.
fn wanted(group: &KvGroup, rows: &[(&Stream, usize)], sinks: Option<&[f32]>, budget: usize) -> Elements {
    let keys: usize = rows.iter().map(|row| row.1 + 1 - group.kind().first_key(row.1)).sum();
    let stride = stride(2 * keys * group.heads * group.key_size, budget);
    let mut wanted = vec![];
    for (row, &(stream, position)) in rows.iter().enumerate() {
        for head in (0..group.heads).filter(|head| (row + head) % stride == 0 || row + 1 == rows.len()) {
            let start = (row * group.heads + head) * group.value_size;
            wanted.extend((start..).zip(stream.attend(
                group,
                position,
                head,
                sinks.map(|sinks| sinks[head]),
            )));
        }
    }
    wanted
}

pub(super) fn run(trial: &mut Trial<'_>, [heads, kv_heads, size]: Sizes, setup: &Setup) -> Check {
    let (dtype, group) = (trial.dtype, setup.group([heads, kv_heads, size]));
    let width = heads * group.value_size;
    let p = ProgramBuilder::new(dtype);
    let cache = p.kv_group(group.clone());
    let held = if setup.twist == Twist::KeysAsValues { Heads::Qk } else { Heads::Qkv };
    let sinks = (setup.twist == Twist::CapAndSinks).then(|| p.bias(heads));
    // Each attention, with the op that gave its queries.
    let mut layers = vec![];
    let extra = if setup.twist == Twist::ExtraColumns { 70 } else { 0 };
    for layer in 0..setup.layers {
        let values = held == Heads::Qk;
        let norms = setup.normed.then(|| HeadNorms {
            query: p.gain(size),
            key: Some(p.gain(size)),
            values,
            epsilon: 1e-5,
        });
        let sharer = (setup.twist == Twist::SharedCache)
            .then_some((Heads::Q, norms.map(|norms| HeadNorms { key: None, ..norms })));
        for (heads, norms) in [(held, norms)].into_iter().chain(sharer) {
            let (qkv, kv) =
                (p.input(Rows::Tokens, heads.width(&group) + extra, Precision::Model), cache.layer(layer));
            let rotated = p.rope_and_cache_with(qkv, heads, norms, kv);
            let rope = RopeStoreKv { qkv, heads, kv, norms, queries: p.keep(rotated.value) };
            layers.push((rope, p.attention_with(rotated, sinks)));
        }
    }
    let program = p.finish()?;
    let schedule = Schedule::new(&setup.plan, &program);
    let weights = Synthetic::new(&program);
    trial.load(&program, Weights::Stored(&weights), &schedule.limits)?;
    if setup.poisoned {
        poison(trial, &layers.iter().map(|(rope, _)| rope.qkv).collect::<Vec<_>>(), &schedule.limits)?;
    }

    let sinks = sinks.map(|sinks| weights.row(sinks, 0));
    let stream = |op: RopeStoreKv, (sequence, &length): (usize, &usize)| {
        let seed = if setup.twins { sequence.max(1) } else { sequence };
        let recipe = Recipe {
            group: &group,
            op,
            weights: &weights,
            format: Format::new(dtype, Precision::Model),
            long_rope: schedule.is_long(sequence),
            steep: setup.steep,
            on_grid: setup.is_on_grid(),
        };
        recipe.stream(length, Random::new(seed, op.kv.layer))
    };
    let codes_may_differ = setup.format == KvFormat::Int8 && !setup.is_on_grid();
    let attended = Tolerance::chained(dtype, ATTENTION).and_int8(codes_may_differ);
    let storing = layers.iter().filter(|(rope, _)| rope.heads != Heads::Q);
    let streams: Vec<Vec<_>> = storing
        .map(|&(rope, _)| schedule.lengths.iter().enumerate().map(|entry| stream(rope, entry)).collect())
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
        for (RopeStoreKv { qkv, heads, kv, .. }, _) in &layers {
            let given = |&(stream, at): &(&Stream, usize)| {
                [&stream.given[at][..heads.width(&group)], &vec![9.0; extra]].concat()
            };
            trial.write(*qkv, &rows_of(kv.layer).iter().flat_map(given).collect::<Vec<_>>())?;
        }
        trial.run(&step)?;

        let positions: Vec<_> = parts.iter().take(4).map(|Part { positions, .. }| positions).collect();
        let what = |what: &str| format!("{what} in step {number}, which starts with positions {positions:?}");
        for (layer, &(RopeStoreKv { kv, queries, .. }, out)) in layers.iter().enumerate() {
            let (rows, count) = (rows_of(kv.layer), step.tokens.len());
            let rotated = every(rows.iter().flat_map(|&(stream, at)| &stream.turned[at][0]).copied());
            let tolerance = Tolerance::stored(dtype, Precision::Model);
            trial.expect(&what("the rotated queries"), queries, count, &rotated, tolerance)?;
            let (what, wanted) =
                (what(&format!("layer {layer}")), wanted(&group, &rows, sinks.as_deref(), setup.budget));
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
