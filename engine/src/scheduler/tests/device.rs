//! A device whose answers are a hash of all that a real one would read, so that any mistake in a
//! block table, a slot or a penalty count changes a token.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use everyarch_backend_api::{
    BLOCK_TOKENS, Bias, BlockId, Cache, CacheKind, Choice, DType, LAST_SAMPLED, Limits, Output, Program,
    ProgramBuilder, STEPS_IN_FLIGHT, Sampled, Step, StepResult, TokenId,
};

pub(super) const VOCABULARY: usize = 40;
pub(super) const END: TokenId = 0;
/// Makes every later logit NaN. It is never drawn.
pub(super) const POISON: TokenId = VOCABULARY as TokenId - 1;

/// The tokens that penalties count: the prompt's, and the generated ones.
pub(super) type Counts = (Vec<TokenId>, Vec<TokenId>);

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// All that the model knows after some tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Context {
    hash: u64,
    length: usize,
    long_rope: bool,
    is_poisoned: bool,
}

impl Context {
    pub(super) fn of(tokens: &[TokenId], long_rope: bool) -> Self {
        tokens.iter().copied().fold(Self { long_rope, ..Self::default() }, Self::then)
    }

    fn then(self, token: TokenId) -> Self {
        Self {
            hash: (self.hash ^ u64::from(token + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29),
            length: self.length + 1,
            is_poisoned: self.is_poisoned || token == POISON,
            ..self
        }
    }

    pub(super) fn draw(self, seed: u64, counts: Option<&Counts>, forbid_end: bool) -> TokenId {
        let token = (hash((self, seed, counts)) % u64::from(POISON)) as TokenId;
        if token == END && forbid_end { END + 1 } else { token }
    }

    pub(super) fn logprob(self, token: TokenId) -> f32 {
        -((hash((self, token)) % 100_000) as f32)
    }
}

/// One token's place in a block. A state has the first place.
#[derive(Clone, Copy, Debug)]
struct Place {
    /// The cache and the part that wrote it.
    writer: (usize, usize),
    before: u64,
    after: Context,
}

pub(super) struct FakeDevice {
    program: Program,
    limits: Limits,
    caches: Vec<Cache>,
    places: Vec<Option<Place>>,
    last: Vec<Option<TokenId>>,
    counts: Vec<Option<Counts>>,
    kept_logits: Vec<Option<Context>>,
    /// Each with the outputs that are held.
    in_flight: VecDeque<(Step, Vec<usize>)>,
    /// Every token that has gone through the model.
    pub(super) rows: usize,
    pub(super) redraws: usize,
}

impl FakeDevice {
    pub(super) fn new(limits: Limits, caches: &[Cache]) -> Self {
        let p = ProgramBuilder::new(DType::F32);
        let table = p.matrix(VOCABULARY, 2);
        p.sample(p.full_linear(p.rms_norm(p.gather_residual(p.embed(table)), p.gain(2), 1e-5), table));
        Self {
            program: p.finish().unwrap(),
            limits,
            caches: caches.to_vec(),
            places: vec![None; limits.blocks * BLOCK_TOKENS],
            last: vec![None; limits.sequences],
            counts: vec![None; limits.sequences],
            kept_logits: vec![None; limits.sequences],
            in_flight: VecDeque::new(),
            rows: 0,
            redraws: 0,
        }
    }

    /// The blocks that have anything in them.
    pub(super) fn resident(&self) -> usize {
        self.places.chunks(BLOCK_TOKENS).filter(|block| block.iter().any(Option::is_some)).count()
    }

    pub(super) fn steps(&self) -> impl Iterator<Item = &Step> {
        self.in_flight.iter().map(|(step, _)| step)
    }

    /// The blocks of one of a step's sequences, each with whether the step writes it. A state may change hands
    /// between two steps in flight, so its blocks are left out unless `with_state`.
    pub(super) fn blocks(&self, step: &Step, index: usize, with_state: bool) -> Vec<(BlockId, bool)> {
        let (positions, mut blocks) = (step.sequences[index].positions(), Vec::new());
        for (&Cache { kind, parts }, table) in self.caches.iter().zip(&step.tables) {
            let written = if kind == CacheKind::State { 1 } else { positions.start / BLOCK_TOKENS };
            for entry in kind.entries(positions.clone()).filter(|_| with_state || kind != CacheKind::State) {
                blocks.extend((0..parts).map(|part| (table.block(index, entry, part), entry >= written)));
            }
        }
        blocks
    }

    pub(super) fn discard(&mut self, blocks: Range<BlockId>) {
        let mut named = self.steps().flat_map(|step| &step.tables).flat_map(|table| &table.blocks);
        assert!(named.all(|id| !blocks.contains(id)), "a block in flight is discarded");
        drop(named);
        self.places[blocks.start.0 as usize * BLOCK_TOKENS..blocks.end.0 as usize * BLOCK_TOKENS].fill(None);
    }

    pub(super) fn forward(&mut self, step: &Step) {
        step.validate(&self.program, &self.limits).unwrap();
        assert!(self.in_flight.len() < STEPS_IN_FLIGHT);
        let slots: HashSet<_> = step.sequences.iter().map(|sequence| sequence.slot).collect();
        assert_eq!(slots.len(), step.sequences.len(), "a slot is shared");

        let mut users = HashMap::<BlockId, HashSet<_>>::new();
        for (step, is_new) in self.steps().map(|old| (old, false)).chain([(step, true)]) {
            for (index, sequence) in step.sequences.iter().enumerate() {
                for (block, _) in self.blocks(step, index, is_new) {
                    users.entry(block).or_default().insert(sequence.slot);
                }
            }
        }
        for (index, new) in step.sequences.iter().enumerate() {
            let is_private = |&(block, is_written): &(BlockId, bool)| !is_written || users[&block].len() == 1;
            assert!(
                self.blocks(step, index, true).iter().all(is_private),
                "a written block is another's too"
            );
            for old in self.steps().flat_map(|step| &step.sequences).filter(|old| old.slot == new.slot) {
                assert_eq!(old.end(), new.position as usize, "a slot in flight is reused");
            }
        }
        self.rows += step.tokens.len();
        self.redraws += if step.is_redraw() { step.outputs.len() } else { 0 };
        self.in_flight.push_back((step.clone(), Vec::new()));
    }

    /// Puts off a draw of the newest step.
    pub(super) fn hold(&mut self, output: usize) {
        self.in_flight.back_mut().unwrap().1.push(output);
    }

    pub(super) fn wait(&mut self) -> StepResult {
        let (step, held) = self.in_flight.pop_front().unwrap();
        for restore in &step.restores {
            let [prompt, generated] =
                [&restore.prompt, &restore.generated].map(|part| step.history[part.clone()].to_vec());
            self.counts[restore.slot.0 as usize] = Some((prompt, generated));
        }
        let mut result = StepResult::default();
        let mut answer = |device: &mut Self, outputs: Vec<(&Output, Context)>| {
            let (start, mut end) = (result.samples.len(), result.samples.len());
            for (output, context) in outputs {
                assert_eq!(output.position as usize, context.length);
                if held.contains(&result.samples.len()) {
                    device.kept_logits[output.slot.0 as usize] = Some(context);
                    result.samples.push(Sampled::default());
                } else {
                    result.samples.push(device.sample(&step, output, context));
                    end += 1;
                }
            }
            result.answers.push(start..end);
        };
        for (index, sequence) in step.sequences.iter().enumerate() {
            self.kept_logits[sequence.slot.0 as usize] = None;
            let contexts = self.run(&step, index);
            let outputs = step.outputs.iter().filter(|output| sequence.rows.contains(&output.row));
            assert!(outputs.clone().all(|output| output.slot == sequence.slot));
            answer(
                self,
                outputs.map(|output| (output, contexts[output.row - sequence.rows.start + 1])).collect(),
            );
        }
        for output in step.outputs.iter().filter(|_| step.is_redraw()) {
            let context = self.kept_logits[output.slot.0 as usize].take().expect("no logits are kept");
            answer(self, vec![(output, context)]);
        }
        result
    }

    fn sample(&mut self, step: &Step, output: &Output, context: Context) -> Sampled {
        let slot = output.slot.0 as usize;
        let token = match output.choice {
            Choice::Score(token) => token,
            Choice::Draw(sampling) => {
                let counts =
                    sampling.has_penalties().then(|| self.counts[slot].as_mut().expect("no restore"));
                let forbidden = Bias { token: END, value: f32::NEG_INFINITY };
                let forbid_end = step.biases[output.biases.clone()].contains(&forbidden);
                let token = context.draw(sampling.seed, counts.as_deref(), forbid_end);
                if let Some((_, generated)) = counts {
                    generated.push(token);
                }
                *self.last[slot].insert(token)
            }
        };
        Sampled {
            token: (!context.is_poisoned).then_some(token),
            logprob: output.logprobs.map_or(f32::NAN, |_| context.logprob(token)),
            ..Sampled::default()
        }
    }

    /// Reads a sequence's context from every part of every cache, and writes its new tokens to them. It gives the
    /// context before the first of those, and after each.
    fn run(&mut self, step: &Step, index: usize) -> Vec<Context> {
        let sequence = &step.sequences[index];
        let Range { start, end } = sequence.positions();
        let writers = self
            .caches
            .iter()
            .enumerate()
            .flat_map(|(cache, of)| (0..of.parts).map(move |part| (cache, part)));
        let place = |(cache, part): (usize, usize), position: usize| {
            let block = step.tables[cache].block(index, position / BLOCK_TOKENS, part);
            block.0 as usize * BLOCK_TOKENS + position % BLOCK_TOKENS
        };

        let mut known = (start == 0).then(|| Context::of(&[], sequence.long_rope));
        for writer in writers.clone().filter(|_| start > 0) {
            let kind = self.caches[writer.0].kind;
            let mut context: Option<Context> = None;
            for position in if kind == CacheKind::State { 0..1 } else { kind.first_key(start)..start } {
                let read = self.places[place(writer, position)].expect("an unwritten place is read");
                assert_eq!(read.writer, writer, "another layer's block is read");
                assert!(
                    context.is_none_or(|context| context.hash == read.before),
                    "another prefix's block is read"
                );
                context = Some(read.after);
            }
            let length = context.map(|context| context.length);
            assert_eq!(length, Some(start), "a state was advanced twice, or is from the wrong place");
            assert_eq!(context, Some(*known.get_or_insert(context.unwrap())), "the caches disagree");
        }
        let mut contexts = vec![known.unwrap()];
        assert_eq!(
            contexts[0].long_rope, sequence.long_rope,
            "both of LongRoPE's frequencies are in one cache"
        );

        for &token in &step.tokens[sequence.rows.clone()] {
            let token =
                if token == LAST_SAMPLED { self.last[sequence.slot.0 as usize].unwrap() } else { token };
            contexts.push(contexts[contexts.len() - 1].then(token));
        }
        for writer in writers {
            let is_state = self.caches[writer.0].kind == CacheKind::State;
            for (position, pair) in (start..end).zip(contexts.windows(2)) {
                let at = place(writer, if is_state { BLOCK_TOKENS } else { position });
                if is_state {
                    self.places[at..at + BLOCK_TOKENS].fill(None);
                }
                self.places[at] = Some(Place { writer, before: pair[0].hash, after: pair[1] });
            }
        }
        contexts
    }
}
