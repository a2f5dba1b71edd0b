//! One iteration's work, as flat arrays that are reused from step to step.

use std::ops::Range;

use crate::sampling::Sampling;
use crate::{BlockId, BlockTable, Cache, Error, ErrorKind, Limits, MAX_TOP_LOGPROBS, Program, Result};

/// The most biases that one output can carry.
pub const MAX_BIASES: usize = 1024;

/// An index into the vocabulary.
pub type TokenId = u32;

/// In place of a sequence's first token: the last one drawn into its slot, which the host may not
/// have seen yet.
pub const LAST_SAMPLED: TokenId = TokenId::MAX;

/// A request's place on the device for its last token, penalty counts and kept logits, below
/// [`Limits::sequences`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SlotId(pub u32);

/// Some new tokens of one request, after some context. A decode is the case of one token.
#[derive(Clone, Debug, PartialEq)]
pub struct Sequence {
    /// Its slot, which no other sequence of the step has.
    pub slot: SlotId,
    /// The position of its first new token, which is also how many tokens the cache holds already.
    pub position: u32,
    /// Its part of [`Step::tokens`]: not empty, and straight after the previous sequence's.
    pub rows: Range<usize>,
    /// It turns by the [long](crate::Rope::long) frequencies, as did all that its cache holds. A sequence that
    /// passes the program's [short context](Program::short_context) must.
    pub long_rope: bool,
}

impl Sequence {
    /// Tokens in the cache once the step has run.
    pub fn end(&self) -> usize {
        self.position as usize + self.rows.len()
    }

    /// The positions of its new tokens.
    pub fn positions(&self) -> Range<usize> {
        self.position as usize..self.end()
    }
}

/// Which token an output reports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    /// A drawn one. It becomes the slot's last token and, under penalties, is counted. A sequence
    /// has at most one draw in a step.
    Draw(Sampling),
    /// This one, to score a prompt. The slot is not touched.
    Score(TokenId),
}

/// A row whose logits are wanted.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    /// An index into [`Step::tokens`], above the previous output's. A redraw has its own index here.
    pub row: usize,
    /// The slot of the row's sequence.
    pub slot: SlotId,
    /// The position of the token to be reported, one past the row's. It keys the draw.
    pub position: u32,
    /// Which token to report.
    pub choice: Choice,
    /// If set, the token's logprob is wanted, with this many of the likeliest alternatives.
    pub logprobs: Option<u8>,
    /// Its part of [`Step::biases`], with no token twice.
    pub biases: Range<usize>,
}

/// A term added to one logit before a draw.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Bias {
    /// Whose logit.
    pub token: TokenId,
    /// A finite number, or minus infinity to forbid the token.
    pub value: f32,
}

/// Replaces a slot's penalty counts before the step's draws: when a request starts, and again after
/// it was preempted.
#[derive(Clone, Debug, PartialEq)]
pub struct Restore {
    /// Whose counts.
    pub slot: SlotId,
    /// The prompt's part of [`Step::history`].
    pub prompt: Range<usize>,
    /// The part of [`Step::history`] that has been generated so far.
    pub generated: Range<usize>,
}

/// One iteration. There is no prefill or decode flag: any mix of sequences may share a step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// One token per row, sequence after sequence.
    pub tokens: Vec<TokenId>,
    /// At least one, unless the step is a [redraw](Self::is_redraw).
    pub sequences: Vec<Sequence>,
    /// One for each of the program's [caches](Program::caches).
    pub tables: Vec<BlockTable>,
    /// Zero or more for each sequence.
    pub outputs: Vec<Output>,
    /// Every output's biases.
    pub biases: Vec<Bias>,
    /// Slots whose counts are set anew, each at most once.
    pub restores: Vec<Restore>,
    /// The tokens that `restores` count.
    pub history: Vec<TokenId>,
    /// Each output's row of the program's [hidden](Program::hidden) value is wanted. No step may be queued
    /// behind this one.
    pub hidden: bool,
}

impl Step {
    /// Empties the step and keeps its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.sequences.clear();
        self.tables.iter_mut().for_each(BlockTable::clear);
        self.outputs.clear();
        self.biases.clear();
        self.restores.clear();
        self.history.clear();
        self.hidden = false;
    }

    /// Becomes a copy of `other` in the memory that it has.
    pub fn copy_from(&mut self, other: &Self) {
        self.tokens.clone_from(&other.tokens);
        self.sequences.clone_from(&other.sequences);
        self.tables.clone_from(&other.tables);
        self.outputs.clone_from(&other.outputs);
        self.biases.clone_from(&other.biases);
        self.restores.clone_from(&other.restores);
        self.history.clone_from(&other.history);
        self.hidden = other.hidden;
    }

    /// Whether it only draws from logits that earlier steps [held](crate::Masks::held), and runs no layer.
    pub fn is_redraw(&self) -> bool {
        self.sequences.is_empty()
    }

    /// Each row's sequence, as an index, and its position.
    pub fn positions(&self) -> impl Iterator<Item = (usize, usize)> {
        let sequences = self.sequences.iter().enumerate();
        sequences.flat_map(|(index, sequence)| sequence.positions().map(move |position| (index, position)))
    }

    /// Appends a sequence and returns its rows. `tables` has its table in each of the program's caches, from
    /// entry 0 on. Only the entries that it needs are read.
    pub fn push_sequence<'a>(
        &mut self,
        slot: SlotId,
        position: u32,
        tokens: &[TokenId],
        tables: impl IntoIterator<Item = (Cache, &'a [BlockId])>,
    ) -> Range<usize> {
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        let sequence = Sequence { slot, position, rows: rows.clone(), long_rope: false };
        for (index, (cache, blocks)) in tables.into_iter().enumerate() {
            self.tables.resize_with(self.tables.len().max(index + 1), BlockTable::default);
            self.tables[index].push(cache, sequence.positions(), blocks);
        }
        self.tokens.extend_from_slice(tokens);
        self.sequences.push(sequence);
        rows
    }

    /// Appends an output for `row`, which belongs to the sequence that was pushed last.
    pub fn push_output(&mut self, row: usize, choice: Choice, logprobs: Option<u8>, biases: &[Bias]) {
        let sequence = self.sequences.last().expect("an output follows its sequence");
        let position = sequence.position + (row - sequence.rows.start) as u32 + 1;
        let (slot, biases) = (sequence.slot, self.push_biases(biases));
        self.outputs.push(Output { row, slot, position, choice, logprobs, biases });
    }

    /// Appends a draw of the token at `position` from the logits that are kept for `slot`, to a step with no
    /// sequences. They last until the slot's next sequence, so this draw may be held too.
    pub fn push_redraw(
        &mut self,
        slot: SlotId,
        position: u32,
        sampling: Sampling,
        logprobs: Option<u8>,
        biases: &[Bias],
    ) {
        let (row, biases) = (self.outputs.len(), self.push_biases(biases));
        self.outputs.push(Output { row, slot, position, choice: Choice::Draw(sampling), logprobs, biases });
    }

    fn push_biases(&mut self, biases: &[Bias]) -> Range<usize> {
        self.biases.extend_from_slice(biases);
        self.biases.len() - biases.len()..self.biases.len()
    }

    /// Appends a [`Restore`].
    pub fn push_restore(&mut self, slot: SlotId, prompt: &[TokenId], generated: &[TokenId]) {
        let start = self.history.len();
        let middle = start + prompt.len();
        self.history.extend_from_slice(prompt);
        self.history.extend_from_slice(generated);
        self.restores.push(Restore { slot, prompt: start..middle, generated: middle..self.history.len() });
    }

    /// Checks every index that a device will follow. A [`Runner`](crate::Runner) does this for each step.
    pub fn validate(&self, program: &Program, limits: &Limits) -> Result<()> {
        let require = |holds: bool, rule: &str| match holds {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Invalid, format!("a step is malformed: {rule}"))),
        };
        let embedded = program.embedded_tokens.unwrap_or(usize::MAX);
        let known = |token: TokenId| (token as usize) < program.vocabulary().unwrap_or(usize::MAX);
        let has_slot = |slot: SlotId| (slot.0 as usize) < limits.sequences;

        let members = if self.is_redraw() { self.outputs.len() } else { self.sequences.len() };
        require((1..=limits.sequences).contains(&members), "no sequence, or too many")?;
        require(self.tokens.len() <= limits.tokens, "too many tokens")?;
        let (mut rows, short_context) = (0, program.short_context().unwrap_or(usize::MAX));
        for sequence in &self.sequences {
            let tokens = self.tokens.get(sequence.rows.clone()).unwrap_or_default();
            require(sequence.rows.start == rows && !tokens.is_empty(), "rows are not consecutive")?;
            require(has_slot(sequence.slot), "a slot is out of range")?;
            require(sequence.end() <= limits.context, "a sequence passes the context")?;
            require(sequence.long_rope || sequence.end() <= short_context, "a sequence needs LongRoPE")?;
            let given = &tokens[usize::from(tokens[0] == LAST_SAMPLED)..];
            require(given.iter().all(|&token| (token as usize) < embedded), "a token is out of range")?;
            rows = sequence.rows.end;
        }
        require(rows == self.tokens.len(), "rows have no owner")?;
        let caches = if self.is_redraw() { &[] } else { program.caches() };
        for (index, &cache) in caches.iter().enumerate() {
            let covers =
                |table: &BlockTable| table.covers(cache, self.sequences.iter().map(Sequence::positions));
            require(self.tables.get(index).is_some_and(covers), "a block table has the wrong length")?;
        }
        let last_block =
            self.tables.iter().filter_map(|table| table.blocks.iter().map(|block| block.0).max()).max();
        require(last_block.is_none_or(|last| (last as usize) < limits.blocks), "a block is out of range")?;
        require(
            !self.hidden || (program.hidden().is_some() && !self.is_redraw()),
            "there are no hidden rows",
        )?;

        require(self.outputs.len() <= limits.outputs, "too many outputs")?;
        require(self.outputs.is_sorted_by(|a, b| a.row < b.row), "outputs are out of order")?;
        require(
            self.biases.len() <= self.outputs.len().min(limits.sequences) * MAX_BIASES,
            "too many biases",
        )?;
        let rows = if self.is_redraw() { self.outputs.len() } else { rows };
        for output in &self.outputs {
            require(output.row < rows && has_slot(output.slot), "an output is out of range")?;
            require(usize::from(output.logprobs.unwrap_or(0)) <= MAX_TOP_LOGPROBS, "too many logprobs")?;
            let biases = self.biases.get(output.biases.clone());
            require(biases.is_some_and(|biases| biases.len() <= MAX_BIASES), "biases are out of range")?;
            if let Choice::Score(token) = output.choice {
                require(known(token) && !self.is_redraw(), "a scored token is out of range")?;
            }
        }
        require(self.biases.iter().all(|bias| known(bias.token)), "a biased token is out of range")?;

        require(self.restores.len() <= limits.sequences, "too many restores")?;
        for Restore { slot, prompt, generated } in &self.restores {
            let inside = |range: &Range<usize>| self.history.get(range.clone()).is_some();
            require(has_slot(*slot) && inside(prompt) && inside(generated), "a restore is out of range")?;
        }
        require(self.history.iter().all(|&token| known(token)), "a counted token is out of range")
    }
}
