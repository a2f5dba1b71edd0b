//! How far one request has come: all that outlives a preemption.

use everyarch_backend_api::{BLOCK_TOKENS, Sampled, TokenId};

use super::cache::{Chain, Prefix};
use super::forecast::Lengths;
use super::{NotFinite, RequestId};
use crate::request::{Decoding, ValidRequest};
use crate::{FinishReason, Logprobs, Update};

/// A request, with all that the host has learned of its answer.
#[derive(Debug)]
pub(super) struct Progress {
    pub(super) id: RequestId,
    /// The prompt, and then each generated token that has been committed.
    pub(super) tokens: Vec<TokenId>,
    pub(super) prompt_len: usize,
    pub(super) decoding: Decoding,
    /// None with the prefix cache off.
    chain: Option<Chain>,
    /// The prompt's logprobs so far. They leave with the first update.
    scores: Option<Vec<Logprobs>>,
    /// The tokens that the cache had when its first step was planned.
    pub(super) cached_tokens: Option<usize>,
    pub(super) was_admitted: bool,
    /// The most tokens that it can have under LongRoPE's short frequencies. It is `None` once it uses the long ones.
    short_context: Option<usize>,
}

impl Progress {
    pub(super) fn new(
        id: RequestId,
        ValidRequest { prompt, chain, decoding }: ValidRequest,
        short_context: usize,
    ) -> Self {
        Self {
            id,
            prompt_len: prompt.len(),
            short_context: Some(short_context).filter(|&short| prompt.len() <= short),
            tokens: prompt,
            chain,
            scores: decoding.prompt_logprobs.map(|_| Vec::new()),
            decoding,
            cached_tokens: None,
            was_admitted: false,
        }
    }

    pub(super) fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    /// The most tokens that will ever go through the model. The last token is only predicted.
    pub(super) fn final_len(&self) -> usize {
        self.prompt_len + self.decoding.max_tokens - 1
    }

    /// The known tokens that have to go through the model.
    pub(super) fn tokens_now(&self) -> usize {
        self.tokens.len().min(self.final_len())
    }

    pub(super) fn has_long_rope(&self) -> bool {
        self.short_context.is_none()
    }

    /// The most tokens that can go through the model before it ends, or has to start again with the long frequencies.
    pub(super) fn run_len(&self) -> usize {
        self.final_len().min(self.short_context.unwrap_or(usize::MAX))
    }

    /// Whether its reply has passed the short context, so that nothing in its cache is of use any more.
    pub(super) fn has_outgrown_rope(&self) -> bool {
        self.short_context.is_some_and(|short| self.tokens.len() > short)
    }

    /// Called when it holds no block.
    pub(super) fn choose_rope(&mut self) {
        if self.has_outgrown_rope() {
            self.short_context = None;
        }
    }

    /// How long its reply may be expected to get, given that it goes on after `generated` tokens.
    pub(super) fn expected_reply(&self, lengths: &Lengths, generated: usize) -> usize {
        match self.decoding.can_stop_early() {
            true => lengths.guess(self.id, generated).min(self.decoding.max_tokens),
            false => self.decoding.max_tokens,
        }
    }

    /// The first row that still needs a score, or the prompt's last, which needs none.
    pub(super) fn scored(&self) -> usize {
        self.scores.as_ref().map_or(self.prompt_len - 1, Vec::len)
    }

    /// All its full blocks.
    pub(super) fn whole(&self) -> Prefix<'_> {
        self.chain.as_ref().map_or_else(Prefix::default, |chain| chain.prefix(self.has_long_rope()))
    }

    /// Those that another token follows. The last token must run for its logits, and would write to its block.
    pub(super) fn prefix(&self) -> Prefix<'_> {
        self.whole().first((self.tokens.len() - 1) / BLOCK_TOKENS)
    }

    /// From now on it offers nothing to the prefix cache.
    pub(super) fn stop_caching(&mut self) {
        self.chain = None;
    }

    /// The blocks that it may take from the cache. A row whose score is wanted has to run.
    pub(super) fn usable_prefix(&self) -> Prefix<'_> {
        match self.scored() + 1 < self.prompt_len {
            true => self.prefix().first(self.scored() / BLOCK_TOKENS),
            false => self.prefix(),
        }
    }

    /// Makes room for its whole reply, so that no later step allocates.
    pub(super) fn reserve(&mut self) {
        self.tokens.reserve_exact(self.final_len() + 1 - self.tokens.len());
        let blocks = (self.final_len() + 1) / BLOCK_TOKENS;
        self.chain.iter_mut().for_each(|chain| chain.reserve(blocks));
    }

    /// The only update of a request that wants no token, once it has all the scores that it wants.
    pub(super) fn finish_without_tokens(&mut self) -> Option<Update> {
        (self.decoding.max_tokens == 0 && self.scored() + 1 == self.prompt_len).then(|| Update {
            prompt_logprobs: self.scores.take(),
            cached_tokens: Some(self.cached_tokens.unwrap_or(0)),
            finish: Some(FinishReason::Length),
            ..Update::default()
        })
    }

    /// Takes in a step's answers, and returns what the caller should hear of them.
    pub(super) fn update(
        &mut self,
        scored: &[Sampled],
        drawn: Option<&Sampled>,
    ) -> Result<Option<Update>, NotFinite> {
        if let Some(scores) = &mut self.scores {
            for sampled in scored {
                scores.push(Logprobs::new(sampled.token.ok_or(NotFinite)?, sampled));
            }
        }
        let Some(sampled) = drawn else { return Ok(self.finish_without_tokens()) };
        let token = sampled.token.ok_or(NotFinite)?;
        self.tokens.push(token);
        if self.tokens.len().is_multiple_of(BLOCK_TOKENS) {
            self.chain.iter_mut().for_each(|chain| chain.extend(&self.tokens));
        }
        Ok(Some(Update {
            prompt_logprobs: self.scores.take(),
            cached_tokens: self.cached_tokens.filter(|_| self.generated() == 1),
            token: Some(token),
            logprobs: self.decoding.logprobs.map(|_| Logprobs::new(token, sampled)),
            finish: self.decoding.finish(token, self.generated()),
        }))
    }
}
