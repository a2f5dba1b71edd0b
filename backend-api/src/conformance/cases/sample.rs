//! `Sample`, on logits that the case writes.

use super::{Cases, List, Mode};
use crate::conformance::Scale::{Card, Full, Tiny};
use crate::conformance::data::{Random, Synthetic};
use crate::conformance::sampler::{Sampler, masks_as_biases, without_held};
use crate::conformance::tolerance::Tolerance;
use crate::conformance::trial::{Check, Trial, every, require};
use crate::ops::Sample;
use crate::sampling::Sampling;
use crate::{
    BLOCK_TOKENS, Bias, Choice, LAST_SAMPLED, Limits, MAX_BIASES, Masks, Precision, ProgramBuilder, Rows,
    Sampled, SlotId, Step, TokenId, Value, WeightId, Weights,
};

const SLOTS: usize = 12;
const GREEDY: Sampling = Sampling::GREEDY;
const WARM: Sampling = Sampling { temperature: 1.0, ..GREEDY };

type Body = fn(&mut Rig<'_, '_>) -> Check;

impl Cases for Sample {
    fn add(list: &mut List) {
        let topics: [(&str, Body); 11] = [
            ("greedy-ties", greedy_ties),
            ("temperature", |rig| {
                draws(rig, &[0.5, 1.0, 3.0, 1e-5].map(|t| Sampling { temperature: t, ..WARM }))
            }),
            ("filters", filters),
            ("ties-at-the-cut", ties_at_the_cut),
            ("penalties", penalties),
            ("biases", biases),
            ("masks", masks),
            ("late-masks", late_masks),
            ("logprobs", logprobs),
            ("not-finite", not_finite),
            ("seeds", seeds),
        ];
        for (scale, vocabulary) in [(Tiny, 263), (Full, 7), (Full, 4099), (Card, 152_064)] {
            for (name, body) in topics {
                // More alternatives are asked for than so small a vocabulary has.
                let scale = if (name, vocabulary) == ("logprobs", 7) { Tiny } else { scale };
                let name = format!("{name}-{vocabulary}");
                list.add(scale, "sample", Mode::AsGiven, &name, move |trial| {
                    body(&mut Rig::new(trial, vocabulary)?)
                });
            }
        }
        list.add(Tiny, "sample", Mode::AsGiven, "biases-2051", |trial| biases(&mut Rig::new(trial, 2051)?));
    }
}

/// A program that samples, and whose embedding shows each slot's last token.
struct Rig<'t, 'a> {
    trial: &'t mut Trial<'a>,
    vocabulary: usize,
    input: Value,
    embedded: Value,
    table: WeightId,
    weights: Synthetic,
    reference: Sampler,
    random: Random,
    /// The slots whose last draw gave a token.
    drawn: [bool; SLOTS],
    step: Step,
    masks: Masks,
    logits: Vec<f32>,
}

impl<'t, 'a> Rig<'t, 'a> {
    fn new(trial: &'t mut Trial<'a>, vocabulary: usize) -> Check<Self> {
        let p = ProgramBuilder::new(trial.dtype);
        let table = p.matrix(vocabulary, 8);
        let (embedded, input) = (p.embed(table).value(), p.input(Rows::Outputs, vocabulary, Precision::Full));
        p.sample(input);
        let program = p.finish()?;
        let weights = Synthetic::new(&program);
        let limits =
            Limits { tokens: 24, sequences: SLOTS, outputs: 24, context: BLOCK_TOKENS, blocks: SLOTS };
        trial.load(&program, Weights::Stored(&weights), &limits)?;
        let (reference, random) = (Sampler::new(SLOTS), Random::new(vocabulary, 0));
        let (drawn, step, logits) = ([false; SLOTS], Step::default(), vec![]);
        Ok(Self {
            trial,
            vocabulary,
            input,
            embedded,
            table,
            weights,
            reference,
            random,
            drawn,
            step,
            masks: Masks::default(),
            logits,
        })
    }

    /// Bell-shaped logits on a grid, so that two are either equal or clearly apart.
    fn row(&mut self, spread: f32) -> Vec<f32> {
        let mut logit = || (self.random.value() + self.random.value() + self.random.value()) / 3f32.sqrt();
        (0..self.vocabulary).map(|_| (logit() * spread * 1024.0).round() / 1024.0 + 0.0).collect()
    }

    fn token(&mut self) -> TokenId {
        self.random.below(self.vocabulary) as TokenId
    }

    fn seeded(&mut self, sampling: Sampling) -> Choice {
        let seed = (self.random.below(1 << 31) as u64) << 33 | self.random.below(1 << 31) as u64;
        Choice::Draw(Sampling { seed, ..sampling })
    }

    /// Adds a sequence of `count` tokens to the next step, and returns its first row.
    fn sequence(&mut self, slot: usize, position: usize, count: usize) -> usize {
        let mut tokens = vec![0; count];
        if self.drawn[slot] {
            tokens[0] = LAST_SAMPLED;
        }
        self.step.push_sequence(SlotId(slot as u32), position as u32, &tokens, []).start
    }

    fn output(&mut self, row: usize, logits: &[f32], choice: Choice, logprobs: Option<u8>, biases: &[Bias]) {
        self.step.push_output(row, choice, logprobs, biases);
        self.logits.extend(logits);
    }

    /// Adds a decode to the next step.
    fn ask(&mut self, slot: usize, logits: &[f32], choice: Choice, logprobs: Option<u8>, biases: &[Bias]) {
        let position = self.random.below(BLOCK_TOKENS);
        let row = self.sequence(slot, position, 1);
        self.output(row, logits, choice, logprobs, biases);
    }

    fn run(&mut self) -> Check<Vec<Sampled>> {
        let (step, logits) = (std::mem::take(&mut self.step), std::mem::take(&mut self.logits));
        if !logits.is_empty() && !step.is_redraw() {
            self.trial.write(self.input, &logits)?;
        }
        let masks = std::mem::take(&mut self.masks);
        self.trial.forward(&step)?;
        self.trial.sample(&masks)?;
        let answers = self.trial.finish(&step)?;
        let is_unanswered = masks.held.iter().all(|&held| answers[held].token.is_none());
        require(is_unanswered, || "a held draw gave a token".into())?;
        let mut step = masks_as_biases(&step, &masks, self.vocabulary);
        step.outputs = without_held(&step.outputs, 1, &masks);
        let (logits, answers) =
            (without_held(&logits, self.vocabulary, &masks), without_held(&answers, 1, &masks));
        let tokens = self.reference.tokens(&step);
        let wanted = every(tokens.iter().flat_map(|&token| self.weights.row(self.table, token as usize)));
        self.trial.expect(
            "the slots' last tokens",
            self.embedded,
            tokens.len(),
            &wanted,
            Tolerance::EXACT,
        )?;
        let error = self.reference.judge(&step, &logits, &answers, 0.0)?;
        self.trial.note(error);
        for (output, answer) in step.outputs.iter().zip(&answers) {
            if let Choice::Draw(_) = output.choice {
                self.drawn[output.slot.0 as usize] = answer.token.is_some();
            }
        }
        Ok(answers)
    }
}

fn greedy_ties(rig: &mut Rig<'_, '_>) -> Check {
    let last = rig.vocabulary as TokenId - 1;
    for slot in 0..SLOTS {
        // Some rows are all negative, which a maximum that starts from zero gets wrong.
        let offset = if slot % 2 == 0 { 0.0 } else { -50.0 };
        let mut logits: Vec<_> = rig.row(1.0).iter().map(|logit| logit + offset).collect();
        let best = match slot {
            0 => vec![last],
            1 => vec![0, last],
            2 => (0..=last).collect(),
            _ => (0..slot).map(|_| rig.token()).collect(),
        };
        best.iter().for_each(|&token| logits[token as usize] = offset + 9.0);
        rig.ask(slot, &logits, Choice::Draw(GREEDY), None, &[]);
    }
    rig.run().map(drop)
}

/// Twelve draws with each of `settings`, mixed in each step.
fn draws(rig: &mut Rig<'_, '_>, settings: &[Sampling]) -> Check {
    for round in 0..settings.len() {
        for slot in 0..SLOTS {
            let (logits, choice) = (rig.row(1.5), rig.seeded(settings[(round + slot) % settings.len()]));
            rig.ask(slot, &logits, choice, None, &[]);
        }
        rig.run()?;
    }
    Ok(())
}

fn filters(rig: &mut Rig<'_, '_>) -> Check {
    let with = |temperature, top_k, top_p, min_p| Sampling { temperature, top_k, top_p, min_p, ..GREEDY };
    let settings = [
        with(2.0, 2, 1.0, 0.0),
        with(1.0, 40, 1.0, 0.0),
        with(0.7, 0, 0.5, 0.0),
        with(1.3, 0, 1.0, 0.3),
        // `top_p` is a share of what the other two have left.
        with(2.0, 6, 0.5, 0.0),
        with(1.5, 50, 0.6, 0.2),
    ];
    draws(rig, &settings)?;
    let extremes = [with(1.0, 1, 1.0, 0.0), with(1.0, u32::MAX, 0.999, 0.0), with(1.0, 0, 1e-9, 0.0)];
    for (slot, sampling) in extremes.into_iter().chain([with(1.0, 0, 1.0, 1.0)]).enumerate() {
        let (logits, choice) = (rig.row(1.5), rig.seeded(sampling));
        rig.ask(slot, &logits, choice, None, &[]);
    }
    rig.run().map(drop)
}

/// One best token and five equal runners-up, of which each filter needs only the first.
fn ties_at_the_cut(rig: &mut Rig<'_, '_>) -> Check {
    for sampling in [Sampling { top_k: 2, ..WARM }, Sampling { top_k: 7, top_p: 0.3, ..WARM }] {
        for slot in 0..SLOTS {
            let mut logits = rig.row(0.1);
            for (rank, &token) in rig.random.permutation(rig.vocabulary)[..6].iter().enumerate() {
                logits[token as usize] = if rank == 0 { 1.125 } else { 1.0 };
            }
            let choice = rig.seeded(sampling);
            rig.ask(slot, &logits, choice, None, &[]);
        }
        rig.run()?;
    }
    Ok(())
}

/// Each slot sees the same logits in every step, so only its counts move it from token to token.
fn penalties(rig: &mut Rig<'_, '_>) -> Check {
    let settings = [
        Sampling { repetition_penalty: 1.7, ..GREEDY },
        Sampling { presence_penalty: 0.83, ..GREEDY },
        Sampling { frequency_penalty: 0.37, ..GREEDY },
        Sampling { repetition_penalty: 0.9, presence_penalty: -0.21, frequency_penalty: 0.53, ..GREEDY },
        Sampling { repetition_penalty: 1.3, frequency_penalty: 0.71, temperature: 0.3, top_k: 3, ..GREEDY },
        GREEDY,
    ];
    let mut rows = vec![];
    for slot in 0..SLOTS {
        let offset = if slot < settings.len() { 0.0 } else { -6.0 };
        let mut logits: Vec<_> = rig.row(0.1).iter().map(|logit| logit + offset - 4.0).collect();
        let leaders = rig.random.permutation(rig.vocabulary)[..5].to_vec();
        for (rank, &token) in leaders.iter().enumerate() {
            logits[token as usize] = offset + 3.0 - 0.25 * rank as f32;
        }
        rows.push((logits, leaders));
    }
    for round in 0..7 {
        for (slot, (logits, leaders)) in rows.iter().enumerate() {
            let &[a, b, c, ..] = &leaders[..] else { unreachable!() };
            match round {
                0 => rig.step.push_restore(SlotId(slot as u32), &[a, c, a], &[b, b, c]),
                // As after preemption, in a step with no draw; then as a new request in the slot.
                3 if slot % 2 == 0 => rig.step.push_restore(SlotId(slot as u32), &[b], &[a; 300]),
                5 if slot % 3 == 0 => rig.step.push_restore(SlotId(slot as u32), &[], &[]),
                _ => {}
            }
            if round == 3 {
                rig.sequence(slot, 0, 2);
            } else {
                let choice = rig.seeded(settings[slot % settings.len()]);
                let biases = [Bias { token: c, value: 0.5 }];
                rig.ask(slot, logits, choice, Some(0), &biases[..slot % 2]);
            }
        }
        rig.run()?;
    }
    Ok(())
}

fn biases(rig: &mut Rig<'_, '_>) -> Check {
    for slot in 0..SLOTS {
        let logits = rig.row(1.0);
        let mut ranked: Vec<_> = (0..rig.vocabulary as TokenId).collect();
        ranked.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        let most = ranked.len().min(MAX_BIASES);
        let (tokens, value) = match slot / 2 {
            0 => (&ranked[..0], 0.0),
            1 => (&ranked[ranked.len() - 1..], 100.0),
            2 => (&ranked[..3], f32::NEG_INFINITY),
            3 => (&ranked[..most - 1], f32::NEG_INFINITY),
            // In a small vocabulary this forbids every token.
            4 => (&ranked[..most], f32::NEG_INFINITY),
            _ => (&ranked[1..most / 2], 1.5),
        };
        let biases: Vec<_> = tokens.iter().map(|&token| Bias { token, value }).collect();
        let choice = rig.seeded(if slot % 2 == 0 { GREEDY } else { Sampling { top_p: 0.9, ..WARM } });
        rig.ask(slot, &logits, choice, Some(2), &biases);
    }
    rig.run().map(drop)
}

/// Masks beside every other rule of a draw, on some outputs, and then gone again.
fn masks(rig: &mut Rig<'_, '_>) -> Check {
    let settings = [
        GREEDY,
        WARM,
        Sampling { top_k: 3, ..WARM },
        Sampling { top_p: 0.5, min_p: 0.1, ..WARM },
        Sampling { repetition_penalty: 1.3, presence_penalty: -0.5, ..GREEDY },
    ];
    let (vocabulary, words) = (rig.vocabulary, rig.vocabulary.div_ceil(32));
    for (round, slots) in [SLOTS, 7, 3].into_iter().enumerate() {
        for slot in 0..slots {
            let logits = rig.row(1.5);
            let best = (0..vocabulary).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0);
            if round == 0 {
                rig.step.push_restore(SlotId(slot as u32), &[0], &[best as TokenId]);
            }
            // No bias brings a forbidden token back.
            let biases = [Bias { token: best as TokenId, value: 50.0 }];
            let choice = rig.seeded(settings[(round + slot) % settings.len()]);
            rig.ask(slot, &logits, choice, Some(3), &biases[..slot % 2]);
            let mut mask = vec![0; words];
            match (slot + round) % 6 {
                _ if round == 2 => continue,
                0 => continue,
                // The bits past the vocabulary are set too.
                1 => mask[words - 1] = u32::MAX << ((vocabulary - 1) % 32),
                2 if round == 0 && slot == 2 => {}
                2 => mask.fill(u32::MAX),
                _ => mask.fill_with(|| rig.random.below(1 << 16) as u32 * 0x1_0001),
            }
            mask[best / 32] &= !(1 << (best % 32));
            rig.masks.outputs.push(slot);
            rig.masks.words.extend(mask);
        }
        rig.run()?;
    }
    Ok(())
}

/// Held draws leave their slots alone, and are made later from the same logits, after other steps.
fn late_masks(rig: &mut Rig<'_, '_>) -> Check {
    let penalised = Sampling { frequency_penalty: 9.0, ..GREEDY };
    let rows: Vec<_> = (0..4).map(|_| rig.row(1.5)).collect();
    let biases = [Bias { token: 2, value: 0.75 }];
    let decode = |rig: &mut Rig<'_, '_>, slots: &[usize], held: &[usize]| {
        for &slot in slots {
            rig.ask(slot, &rows[slot], Choice::Draw(penalised), Some(2), &biases);
        }
        rig.masks.held = held.to_vec();
        rig.run()
    };
    let redraw = |rig: &mut Rig<'_, '_>, slots: &[usize], held: &[usize]| {
        for &slot in slots {
            rig.step.push_redraw(SlotId(slot as u32), 7, penalised, Some(2), &biases);
            rig.logits.extend(&rows[slot]);
        }
        rig.masks = Masks {
            outputs: vec![0],
            words: vec![0x7777_7777; rig.vocabulary.div_ceil(32)],
            held: held.to_vec(),
        };
        rig.run()
    };
    (0..4).for_each(|slot| rig.step.push_restore(SlotId(slot), &[], &[]));
    decode(rig, &[0, 1, 2, 3], &[])?;
    decode(rig, &[0, 1, 2, 3], &[0, 2, 3])?;
    decode(rig, &[1], &[])?;
    redraw(rig, &[3, 0, 2], &[1])?;
    decode(rig, &[1, 2, 3], &[])?;
    redraw(rig, &[0], &[])?;
    decode(rig, &[0, 1, 2, 3], &[]).map(drop)
}

fn logprobs(rig: &mut Rig<'_, '_>) -> Check {
    for (slot, alternatives) in [None, Some(0), Some(1), Some(5), Some(20), Some(20)].into_iter().enumerate()
    {
        // The last row is coarse, so that its alternatives tie, and beyond what `exp` can take.
        let coarse = |logit: &f32| if slot == 5 { logit.round() + 200.0 } else { *logit };
        let logits: Vec<_> = rig.row(3.0).iter().map(coarse).collect();
        let choice = rig.seeded(if slot % 2 == 0 { GREEDY } else { Sampling { temperature: 0.5, ..WARM } });
        rig.ask(slot, &logits, choice, alternatives, &[]);
    }
    rig.run()?;

    // More outputs than slots: prompts are scored, and one ends in a draw.
    for (slot, count) in [(1, 9), (3, 6)] {
        let first = rig.sequence(slot, 2, count);
        for row in (first..first + count).filter(|&row| row != 4) {
            let choice = if row == 8 { rig.seeded(WARM) } else { Choice::Score(rig.token()) };
            let logits = rig.row(8.0);
            rig.output(row, &logits, choice, Some(row as u8 % 3), &[]);
        }
    }
    rig.run()?;
    // Scoring has left slot 3's last token alone.
    for slot in [3, 1] {
        rig.sequence(slot, 11, 1);
    }
    rig.run().map(drop)
}

fn not_finite(rig: &mut Rig<'_, '_>) -> Check {
    let last = rig.vocabulary - 1;
    for slot in 0..SLOTS {
        let mut logits = rig.row(1.0);
        match slot {
            0 | 7 => logits[last] = f32::NAN,
            2 | 9 => logits[last / 2] = f32::INFINITY,
            3 => logits[0] = f32::NEG_INFINITY,
            5 | 10 => logits.fill(f32::NAN),
            _ => {}
        }
        let sampling = if slot < 6 { GREEDY } else { Sampling { top_k: 5, top_p: 0.9, ..WARM } };
        let choice = if slot == 10 { Choice::Score(1) } else { rig.seeded(sampling) };
        rig.ask(slot, &logits, choice, Some(3), &[]);
    }
    rig.run()?;

    // The step behind a failed draw was planned before the host knew, and reads the slot.
    let mut behind = Step::default();
    for slot in [0, 2, 5, 9] {
        behind.push_sequence(SlotId(slot), 1, &[LAST_SAMPLED], []);
    }
    rig.trial.run(&behind)?;
    for row in rig.trial.read(rig.embedded, 4)?.chunks_exact(8) {
        let known = (0..=last).any(|token| rig.weights.row(rig.table, token) == row);
        require(known, || "after a failed draw, the slot's last token is not in the vocabulary".into())?;
    }
    Ok(())
}

/// The same request alone, and then in other rows and slots among others.
fn seeds(rig: &mut Rig<'_, '_>) -> Check {
    let (logits, choice) = (rig.row(1.0), rig.seeded(Sampling { top_p: 0.95, ..WARM }));
    let mut tokens = vec![];
    for (count, place) in [(1, 0), (3, 2), (5, 1)] {
        for index in 0..count {
            let other = (rig.row(1.0), rig.seeded(WARM));
            let row = rig.sequence(count + index, 6, 1);
            let (logits, choice) = if index == place { (&logits, choice) } else { (&other.0, other.1) };
            rig.output(row, logits, choice, None, &[]);
        }
        tokens.push(rig.run()?[place].token);
    }
    require(tokens.iter().all(|&token| token == tokens[0]), || format!("one seed drew {tokens:?}"))
}
