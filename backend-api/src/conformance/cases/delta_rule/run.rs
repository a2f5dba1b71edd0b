//! Runs steps on the device and with the reference, and compares each.

use super::setup::{Setup, Sizes, Tokens};
use crate::conformance::cases::rope;
use crate::conformance::data::{Format, Random, Synthetic};
use crate::conformance::schedule::{Part, Schedule};
use crate::conformance::tolerance::{ATTENTION, DELTA_RULE, PARALLEL_KEYS, Tolerance};
use crate::conformance::trial::{Check, Trial, every, same_bits};
use crate::ops::{DeltaRule, Norm, Recurrence};
use crate::reference::Machine;
use crate::{
    BlockId, CacheKind, DType, KvGroup, Limits, Precision, Program, ProgramBuilder, Rows, SlotId, StateGroup,
    Step, Value, Weights,
};

/// Columns before the gates that belong to nothing. They put rows off any alignment.
const GAP: usize = 3;

/// A case's program, and its reference.
struct Layers {
    group: StateGroup,
    tokens: Tokens,
    rules: Vec<DeltaRule>,
    /// The attention layer's input and result.
    attention: Option<[Value; 2]>,
    program: Program,
    weights: Synthetic,
    reference: Machine,
}

impl Layers {
    fn new(dtype: DType, sizes: Sizes, setup: &Setup) -> Check<Self> {
        let (p, group) = (ProgramBuilder::new(dtype), setup.group(sizes));
        let input = |width| p.input(Rows::Tokens, width, Precision::Model);
        let (heads, width) = (group.value_heads, group.channels() + group.value_heads * group.value_size);
        let rule = |_| {
            let (input, gates) = match setup.gates_apart {
                true => (input(width), input(GAP + 2 * heads)),
                false => [input(width + 2 * heads); 2].into(),
            };
            let recurrence = Recurrence {
                layer: p.state_layer(group),
                convolution: p.gain(group.channels() * group.taps),
                log_rates: p.bias(heads),
                step_biases: p.bias(heads),
                norm: Norm { gain: p.gain(group.value_size), epsilon: 1e-6 },
                gate: setup.gate,
            };
            DeltaRule { input, gates, recurrence, out: p.delta_rule(input, gates, recurrence) }
        };
        let rules = (0..setup.layers).map(rule).collect();
        let attention = setup.with_attention.then(|| {
            let (kv, qkv) = (p.kv_layer(KvGroup::new(1, 1, 1, rope(64))), input(3 * 64));
            [qkv, p.attention(p.rope_and_cache(qkv, kv))]
        });
        let program = p.finish()?;
        let weights = Synthetic::new(&program);
        let reference = Machine::new(&program, &weights)?;
        Ok(Self { group, tokens: setup.tokens, rules, attention, program, weights, reference })
    }

    fn load(&self, trial: &mut Trial<'_>, limits: &Limits) -> Check {
        trial.load(&self.program, Weights::Stored(&self.weights), limits)
    }

    /// Every input's rows, for tokens given as (seed, position).
    fn inputs(&self, tokens: &[(usize, usize)]) -> Vec<(Value, Vec<f32>)> {
        let format = Format::new(self.program.dtype(), Precision::Model);
        let mut inputs = vec![];
        for (layer, rule) in self.rules.iter().enumerate() {
            let (mut rows, mut apart) = (vec![], vec![]);
            for &(seed, position) in tokens {
                let mut random = Random::new(seed * self.rules.len() + layer, position);
                let [row, gates] = self.tokens.draw(&self.group, &mut random, format);
                rows.extend(row);
                match rule.gates == rule.input {
                    true => rows.extend(gates),
                    false => apart.extend([f32::NAN; GAP].into_iter().chain(gates)),
                }
            }
            inputs.push((rule.input, rows));
            inputs.extend((rule.gates != rule.input).then_some((rule.gates, apart)));
        }
        inputs.extend(self.attention.map(|[qkv, _]| {
            let row = |&(seed, position)| {
                Random::new(seed, position).values(self.program.shape(qkv).width, 1.0, format)
            };
            (qkv, tokens.iter().flat_map(row).collect())
        }));
        inputs
    }

    /// Leaves NaN in the states that a step writes, as a request that overflowed would.
    fn poison(&self, trial: &mut Trial<'_>, step: &Step) -> Check {
        for (input, values) in self.inputs(&vec![(0, 0); step.tokens.len()]) {
            trial.write(input, &vec![f32::NAN; values.len()])?;
        }
        trial.run(step).map(drop)
    }

    /// Runs a step whose sequences' tokens come from `seeds`, and gives the last recurrent layer's result.
    fn compare(&mut self, trial: &mut Trial<'_>, step: &Step, seeds: &[usize]) -> Check<Vec<f32>> {
        let tokens: Vec<_> = step.positions().map(|(index, position)| (seeds[index], position)).collect();
        for (input, values) in self.inputs(&tokens) {
            trial.write(input, &values)?;
            self.reference.set(input, values);
        }
        trial.run(step)?;
        self.program.ops().iter().for_each(|op| op.definition().reference(&mut self.reference, step));

        let positions: Vec<_> = step.sequences.iter().take(4).map(|sequence| sequence.positions()).collect();
        let mut expect = |what: &str, value, places| {
            let what = format!("{what}, in the step that starts with positions {positions:?}");
            let wanted = every(self.reference.get(value).iter().copied());
            trial.expect(&what, value, tokens.len(), &wanted, Tolerance::chained(trial.dtype, places))
        };
        if let Some([_, out]) = self.attention {
            expect("attention", out, ATTENTION)?;
        }
        let places = if self.tokens == Tokens::ParallelKeys { PARALLEL_KEYS } else { DELTA_RULE };
        let mut got = vec![];
        for (layer, rule) in self.rules.iter().enumerate() {
            got = expect(&format!("layer {layer}"), rule.out, places)?;
        }
        Ok(got)
    }
}

pub(super) fn run(trial: &mut Trial<'_>, sizes: Sizes, setup: &Setup) -> Check {
    let mut layers = Layers::new(trial.dtype, sizes, setup)?;
    let (schedule, caches) = (Schedule::new(&setup.plan, &layers.program), layers.program.caches());
    let cache = caches.iter().position(|cache| cache.kind == CacheKind::State).expect("there is a layer");
    let (parts, mut limits) = (caches[cache].parts, schedule.limits);
    // States that move go back and forth between the schedule's blocks and some of their own.
    let first_spare = limits.blocks;
    limits.blocks += usize::from(setup.moves) * limits.sequences * parts;
    layers.load(trial, &limits)?;
    for (sequence, &length) in schedule.lengths.iter().enumerate().filter(|_| setup.poisoned) {
        let (mut step, tokens) = (Step::default(), length.min(limits.tokens).min(setup.taps));
        schedule.push(&mut step, &Part { sequence, positions: 0..tokens }, &vec![0; tokens]);
        layers.poison(trial, &step)?;
    }

    let width = layers.program.shape(layers.rules[0].out).width;
    let (mut is_away, mut twins) = (vec![false; limits.sequences], [vec![], vec![]]);
    for (number, members) in schedule.steps.iter().enumerate() {
        let mut step = Step::default();
        for (index, part) in members.iter().enumerate() {
            schedule.push(&mut step, part, &vec![0; part.positions.len()]);
            let was_away = is_away[part.sequence];
            is_away[part.sequence] ^= setup.moves && (number + index) % 2 == 0;
            let entries = step.tables[cache].blocks[2 * index * parts..].chunks_mut(parts);
            for (entry, _) in entries.zip([was_away, is_away[part.sequence]]).filter(|entry| entry.1) {
                let spare = first_spare + part.sequence * parts..;
                entry.iter_mut().zip(spare).for_each(|(block, spare)| *block = BlockId(spare as u32));
            }
        }
        let seeds: Vec<_> = members.iter().map(|part| part.sequence.max(setup.twins.into())).collect();
        let got = layers.compare(trial, &step, &seeds)?;
        for (part, sequence) in members.iter().zip(&step.sequences).filter(|_| setup.twins) {
            if let Some(twin) = twins.get_mut(part.sequence) {
                twin.extend(&got[sequence.rows.start * width..sequence.rows.end * width]);
            }
        }
    }
    same_bits("a sequence alone, and cut differently in company", width, &twins[0], &twins[1])?;
    let is_three_decodes = |members: &&Vec<_>| matches!(members[..], [(_, 1), (_, 1), (_, 1)]);
    trial.expect_replays(setup.plan.iter().filter(is_three_decodes).count())
}

/// A state that the prefix cache keeps: several sequences start from it, in one step and in later ones.
pub(super) fn forks(trial: &mut Trial<'_>, sizes: Sizes) -> Check {
    // Each sequence of each step as (position, new tokens, the state that it reads, the one that it writes).
    const STEPS: [&[(u32, usize, usize, usize)]; 5] = [
        &[(0, 6, 3, 0)],
        &[(6, 1, 0, 1), (6, 18, 0, 2), (6, 2, 0, 3)],
        &[(7, 1, 1, 1), (24, 1, 2, 2), (8, 1, 3, 3)],
        &[(6, 1, 0, 2), (6, 1, 0, 3), (8, 1, 1, 1)],
        &[(7, 2, 2, 2), (7, 1, 3, 1), (6, 4, 0, 0)],
    ];
    let mut layers = Layers::new(trial.dtype, sizes, &Setup::new(vec![]))?;
    let cache = layers.program.caches()[0];
    layers.load(
        trial,
        &Limits { tokens: 21, sequences: 3, outputs: 3, context: 25, blocks: 4 * cache.parts },
    )?;
    for (number, sequences) in STEPS.into_iter().enumerate() {
        let mut step = Step::default();
        for (&(position, tokens, from, to), slot) in sequences.iter().zip(0..) {
            let entry = |state| (0..cache.parts).map(move |part| BlockId((4 * part + state) as u32));
            let table: Vec<_> = entry(from).chain(entry(to)).collect();
            step.push_sequence(SlotId(slot), position, &vec![0; tokens], [(cache, &table[..])]);
        }
        layers.compare(trial, &step, &[0, 1, 2].map(|slot| 3 * number + slot))?;
    }
    Ok(())
}
