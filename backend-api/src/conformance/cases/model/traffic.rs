//! The requests that a model serves in a case.

use crate::conformance::data::Random;
use crate::conformance::schedule::{Part, Plan, Schedule, alone, decode};
use crate::sampling::Sampling;
use crate::{Choice, LAST_SAMPLED, Masks, Step, TokenId};

#[derive(Clone)]
pub(super) struct Traffic {
    pub(super) plan: Plan,
    /// Each sequence's prompt length. It draws the rest of its tokens.
    pub(super) prompts: Vec<usize>,
    /// Sequences 0 and 1 score the same prompt, and must get the same bits.
    pub(super) twins: bool,
    /// The first two steps, of which one has no output, run through `profile`.
    pub(super) profiled: bool,
    /// Draws have masks, which are given only once the step before has been waited for.
    pub(super) masked: bool,
    /// Sequences 1 and 2 start from sequence 0's first two blocks, as from a prefix cache.
    pub(super) shared: bool,
    /// All of it runs twice, the second time in blocks that others have left.
    pub(super) twice: bool,
}

impl Traffic {
    pub(super) fn new(prompts: &[usize], plan: Plan) -> Self {
        Self {
            plan,
            prompts: prompts.to_vec(),
            twins: false,
            profiled: false,
            masked: false,
            shared: false,
            twice: false,
        }
    }

    /// A step with no output, and then prompts that end while others decode.
    pub(super) fn mixed() -> Self {
        let plan = vec![
            vec![(0, 9)],
            vec![(0, 6), (1, 3), (2, 30)],
            vec![(1, 1), (2, 5), (0, 1)],
            decode([0, 1, 2]),
            decode([2, 0]),
        ];
        Self::new(&[15, 3, 35], plan)
    }

    /// One sequence from its first token to the limit of its context.
    pub(super) fn replayed(context: usize) -> Self {
        Self::new(&[1], alone(0, vec![1; context]))
    }

    /// Batches that a graph must pad, while the sequences that were in the padding's rows wait.
    pub(super) fn padded() -> Self {
        let prompts = [1, 2, 3, 1, 15, 2, 1, 4];
        let mut plan = vec![prompts.into_iter().enumerate().collect(), decode(0..8), decode(0..4)];
        plan.extend([decode([1, 2, 4]), decode([6, 4, 2, 1, 0]), decode([5, 6, 7]), decode(0..8)]);
        Self::new(&prompts, plan)
    }

    /// A prompt of `length` whole, and again in pieces beside another sequence.
    pub(super) fn twins(length: usize) -> Self {
        let mut plan = vec![vec![(0, length)], decode([1]), vec![(2, 4), (1, length - 24)]];
        plan.extend([decode([2, 1]), vec![(1, 3), (2, 1)], vec![(1, 18)], decode([1])]);
        Self { twins: true, ..Self::new(&[length, length, 4], plan) }
    }

    /// One prompt of two blocks, computed once. Sequence 1 runs its last row again, and sequence 2 goes on.
    pub(super) fn shared() -> Self {
        let mut plan = vec![vec![(0, 32), (1, 31), (2, 32)], vec![(1, 1), (2, 5), (0, 1)]];
        plan.extend([decode([0, 1, 2]), decode([2, 1])]);
        Self { shared: true, ..Self::new(&[32, 32, 37], plan) }
    }

    /// Random halves of the vocabulary, for all but a step's second output.
    pub(super) fn masks(&self, number: usize, step: &Step, vocabulary: usize) -> Masks {
        let outputs: Vec<_> = (0..step.outputs.len()).filter(|&output| self.masked && output != 1).collect();
        let mut random = Random::new(number, vocabulary);
        let word = |_| random.below(1 << 16) as u32 * 0x1_0001;
        Masks {
            words: (0..outputs.len() * vocabulary.div_ceil(32)).map(word).collect(),
            outputs,
            held: vec![],
        }
    }

    pub(super) fn prompt_token(&self, sequence: usize, position: usize, vocabulary: usize) -> TokenId {
        let seed = if self.shared || (self.twins && sequence == 0) { 1 } else { sequence };
        Random::new(seed, position).below(vocabulary) as TokenId
    }

    pub(super) fn step(&self, schedule: &Schedule, parts: &[Part], vocabulary: usize) -> Step {
        let mut step = Step::default();
        for part @ Part { sequence, positions } in parts {
            if self.shared && *sequence > 0 && positions.start == 0 {
                continue;
            }
            let prompt = self.prompts[*sequence];
            let given = |position| self.prompt_token(*sequence, position, vocabulary);
            let token = |position| if position < prompt { given(position) } else { LAST_SAMPLED };
            let rows = schedule.push(&mut step, part, &positions.clone().map(token).collect::<Vec<_>>());
            if self.twins && *sequence < 2 {
                for (row, position) in rows.zip(positions.clone()) {
                    step.push_output(row, Choice::Score(given(position + 1)), Some(0), &[]);
                }
            } else if positions.end >= prompt {
                if positions.end == prompt {
                    let prompt: Vec<_> = (0..prompt).map(given).collect();
                    step.push_restore(schedule.slot(*sequence), &prompt, &[]);
                }
                // The penalty keeps a greedy sequence from settling on one token.
                let sampling = Sampling {
                    temperature: (sequence % 2) as f32,
                    frequency_penalty: 1.5,
                    seed: *sequence as u64,
                    ..Sampling::GREEDY
                };
                step.push_output(rows.end - 1, Choice::Draw(sampling), Some(3), &[]);
            }
        }
        step
    }
}
