//! A device whose answers are a hash of all that a real one would read, so that any mistake in a
//! block table, a slot or a penalty count changes a token.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use everyarch_backend_api::{
    BLOCK_TOKENS, Bias, BlockId, Choice, DType, LAST_SAMPLED, Limits, Program, ProgramBuilder,
    STEPS_IN_FLIGHT, Sampled, Sequence, Step, TokenId,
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

/// The model's draw after `context`.
pub(super) fn draw(context: &[TokenId], seed: u64, counts: Option<&Counts>, forbid_end: bool) -> TokenId {
    let token = (hash((context, seed, counts)) % u64::from(POISON)) as TokenId;
    if token == END && forbid_end { END + 1 } else { token }
}

/// The model's logprob of `token` after `context`.
pub(super) fn logprob(context: &[TokenId], token: TokenId) -> f32 {
    -((hash((context, token)) % 100_000) as f32)
}

fn table<'a>(step: &'a Step, sequence: &Sequence) -> &'a [BlockId] {
    let index = step.sequences.iter().position(|other| other == sequence).unwrap();
    &step.tables[0].blocks[step.tables[0].spans[index].start..][..sequence.end().div_ceil(BLOCK_TOKENS)]
}

fn written<'a>(step: &'a Step, sequence: &Sequence) -> &'a [BlockId] {
    &table(step, sequence)[sequence.position as usize / BLOCK_TOKENS..]
}

pub(super) struct FakeDevice {
    program: Program,
    limits: Limits,
    /// At each place of each block, a token and the hash of all that it attended to.
    cache: Vec<Option<(u64, TokenId)>>,
    last: Vec<Option<TokenId>>,
    counts: Vec<Option<Counts>>,
    in_flight: VecDeque<Step>,
    /// Every token that has gone through the model.
    pub(super) rows: usize,
}

impl FakeDevice {
    pub(super) fn new(limits: Limits) -> Self {
        let p = ProgramBuilder::new(DType::F32);
        let table = p.matrix(VOCABULARY, 2);
        p.sample(p.full_linear(p.rms_norm(p.gather_residual(p.embed(table)), p.gain(2), 1e-5), table));
        Self {
            program: p.finish().unwrap(),
            limits,
            cache: vec![None; limits.blocks * BLOCK_TOKENS],
            last: vec![None; limits.sequences],
            counts: vec![None; limits.sequences],
            in_flight: VecDeque::new(),
            rows: 0,
        }
    }

    /// The blocks that have anything in them.
    pub(super) fn resident(&self) -> usize {
        self.cache.chunks(BLOCK_TOKENS).filter(|block| block.iter().any(Option::is_some)).count()
    }

    pub(super) fn discard(&mut self, blocks: Range<BlockId>) {
        let mut named = self.in_flight.iter().flat_map(|step| &step.tables[0].blocks);
        assert!(
            named.all(|id| !(blocks.start.0..blocks.end.0).contains(&id.0)),
            "a block in flight is discarded"
        );
        self.cache[blocks.start.0 as usize * BLOCK_TOKENS..blocks.end.0 as usize * BLOCK_TOKENS].fill(None);
    }

    pub(super) fn forward(&mut self, step: &Step) {
        step.validate(&self.program, &self.limits).unwrap();
        assert!(self.in_flight.len() < STEPS_IN_FLIGHT);
        let mut readers = HashMap::<BlockId, usize>::new();
        step.tables[0].blocks.iter().for_each(|&block| *readers.entry(block).or_default() += 1);
        for sequence in &step.sequences {
            assert!(
                written(step, sequence).iter().all(|block| readers[block] == 1),
                "a written block is shared"
            );
        }
        let slots: HashSet<_> = step.sequences.iter().map(|sequence| sequence.slot).collect();
        assert_eq!(slots.len(), step.sequences.len(), "a slot is shared");
        for earlier in &self.in_flight {
            for (old, new) in
                earlier.sequences.iter().flat_map(|old| step.sequences.iter().map(move |new| (old, new)))
            {
                let (before, now) = (table(earlier, old), table(step, new));
                if old.slot == new.slot {
                    // A draw that was given up runs again.
                    let follows = (old.end() - 1..=old.end()).contains(&(new.position as usize));
                    assert!(follows && now.starts_with(before), "a slot in flight is reused");
                } else {
                    let is_reused = written(step, new).iter().any(|block| before.contains(block));
                    assert!(!is_reused, "a block in flight is reused");
                }
            }
        }
        self.rows += step.tokens.len();
        self.in_flight.push_back(step.clone());
    }

    pub(super) fn wait(&mut self) -> Vec<Sampled> {
        let step = self.in_flight.pop_front().unwrap();
        for restore in &step.restores {
            let [prompt, generated] =
                [&restore.prompt, &restore.generated].map(|part| step.history[part.clone()].to_vec());
            self.counts[restore.slot.0 as usize] = Some((prompt, generated));
        }
        let mut results = Vec::new();
        for sequence in &step.sequences {
            let context = self.store(&step, sequence);
            for output in step.outputs.iter().filter(|output| sequence.rows.contains(&output.row)) {
                assert_eq!(output.slot, sequence.slot);
                let (context, slot) = (&context[..output.position as usize], output.slot.0 as usize);
                let token = match output.choice {
                    Choice::Score(token) => token,
                    Choice::Draw(sampling) => {
                        let counts =
                            sampling.has_penalties().then(|| self.counts[slot].as_mut().expect("no restore"));
                        let forbidden = Bias { token: END, value: f32::NEG_INFINITY };
                        let forbid_end = step.biases[output.biases.clone()].contains(&forbidden);
                        let token = draw(context, sampling.seed, counts.as_deref(), forbid_end);
                        if let Some((_, generated)) = counts {
                            generated.push(token);
                        }
                        *self.last[slot].insert(token)
                    }
                };
                results.push(Sampled {
                    token: (!context.contains(&POISON)).then_some(token),
                    logprob: output.logprobs.map_or(f32::NAN, |_| logprob(context, token)),
                    ..Sampled::default()
                });
            }
        }
        results
    }

    /// Writes a sequence's new tokens to the cache, and reads its whole context back through its table.
    fn store(&mut self, step: &Step, sequence: &Sequence) -> Vec<TokenId> {
        let table = table(step, sequence);
        let place = |position: usize| {
            table[position / BLOCK_TOKENS].0 as usize * BLOCK_TOKENS + position % BLOCK_TOKENS
        };
        let (mut context, mut seen) = (Vec::new(), 0);
        for position in 0..sequence.end() {
            if let Some(row) = position.checked_sub(sequence.position as usize) {
                let token = match step.tokens[sequence.rows.start + row] {
                    LAST_SAMPLED => self.last[sequence.slot.0 as usize].unwrap(),
                    token => token,
                };
                self.cache[place(position)] = Some((seen, token));
            }
            let (attended, token) = self.cache[place(position)].expect("an unwritten place is read");
            assert_eq!(attended, seen, "position {position} was computed after another prefix");
            seen = hash((seen, token));
            context.push(token);
        }
        context
    }
}
