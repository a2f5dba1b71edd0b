//! What a caller asks for, and the checked form that the scheduler takes.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use everyarch_backend_api::sampling::Sampling;
use everyarch_backend_api::{Bias, MAX_BIASES, MAX_TOP_LOGPROBS, TokenId};

use crate::FinishReason;
use crate::scheduler::Chain;
use crate::text::{Grammar, ThinkingBudget};

/// The longest `cache_salt`, in bytes.
const MAX_SALT: usize = 4096;

/// A prompt and how to continue it. Start from [`Request::new`], or from
/// [`GenerationDefaults::request`](crate::GenerationDefaults::request) for the model's own settings.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// At least one token.
    pub prompt: Vec<TokenId>,
    /// The most tokens to generate; `None` runs to the end of the context. 0 only scores the prompt.
    pub max_tokens: Option<usize>,
    /// No end token or stop token is drawn before this many tokens.
    pub min_tokens: usize,
    /// 0 is greedy.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: u32,
    /// Keeps the likeliest tokens that hold this share of the probability, in (0, 1].
    pub top_p: f32,
    /// Keeps tokens at least this share as likely as the likeliest, in [0, 1].
    pub min_p: f32,
    /// Scales down the logits of tokens in the prompt or the output; positive, and 1 for off.
    pub repetition_penalty: f32,
    /// Taken from the logit of each token in the output, in [-2, 2].
    pub presence_penalty: f32,
    /// Taken from a token's logit for each time it is in the output, in [-2, 2].
    pub frequency_penalty: f32,
    /// Makes the draws repeatable. Without one, the engine picks one.
    pub seed: Option<u64>,
    /// Tokens that end the request, also under `ignore_eos`.
    pub stop_token_ids: Vec<TokenId>,
    /// Treats the model's end tokens like any other.
    pub ignore_eos: bool,
    /// Added to logits before each draw, after clamping to [-100, 100]. At most 1,024 tokens, each once.
    pub logit_bias: Vec<(TokenId, f32)>,
    /// Reports each generated token's logprob, with this many alternatives (at most 20).
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens.
    pub prompt_logprobs: Option<usize>,
    /// Only requests with the same salt share cached prefixes. At most 4,096 bytes.
    pub cache_salt: Option<String>,
    /// The reply must match this. It ends where the grammar does, whatever `ignore_eos` says.
    pub grammar: Option<Grammar>,
    /// Ends the reply's thinking after this budget, so that its answer follows.
    pub thinking_budget: Option<ThinkingBudget>,
}

impl Request {
    /// Samples from the model's unchanged distribution until an end token or the end of the context.
    pub fn new(prompt: Vec<TokenId>) -> Self {
        Self {
            prompt,
            max_tokens: None,
            min_tokens: 0,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: None,
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            logit_bias: Vec::new(),
            logprobs: None,
            prompt_logprobs: None,
            cache_salt: None,
            grammar: None,
            thinking_budget: None,
        }
    }
}

/// Why a request was refused. The caller must change it, unless `retry_after` is set.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct RequestError {
    /// The name of the [`Request`] field at fault.
    pub field: &'static str,
    /// What is wrong with it, and what would be right.
    pub message: String,
    /// Set if nothing is wrong with the request, but the queue is full.
    pub retry_after: Option<Duration>,
}

fn require(holds: bool, field: &'static str, message: impl FnOnce() -> String) -> Result<(), RequestError> {
    if holds { Ok(()) } else { Err(RequestError { field, message: message(), retry_after: None }) }
}

fn within(
    field: &'static str,
    value: f32,
    range: RangeInclusive<f32>,
    wanted: &str,
) -> Result<f32, RequestError> {
    require(range.contains(&value), field, || format!("{field} must be {wanted}, but is {value}"))?;
    Ok(value)
}

fn at_most(field: &'static str, count: usize, limit: usize, what: impl Display) -> Result<(), RequestError> {
    require(count <= limit, field, || format!("{field} can have at most {limit} {what}, but has {count}"))
}

/// What requests are checked against.
#[derive(Clone, Debug)]
pub(crate) struct Rules {
    pub(crate) vocabulary: usize,
    /// The most tokens in a prompt and its output together. The KV pool holds at least this many.
    pub(crate) context: usize,
    pub(crate) end_tokens: Vec<TokenId>,
    pub(crate) prefix_cache: bool,
}

/// A request that the device can run to its end. Only [`Rules::check`] makes one.
#[derive(Clone, Debug)]
pub(crate) struct ValidRequest {
    pub(crate) prompt: Vec<TokenId>,
    /// Hashed here, on the caller's thread. None with the prefix cache off.
    pub(crate) chain: Option<Chain>,
    pub(crate) decoding: Decoding,
}

/// All of a [`ValidRequest`] but its prompt.
#[derive(Clone, Debug)]
pub(crate) struct Decoding {
    pub(crate) max_tokens: usize,
    pub(crate) sampling: Sampling,
    pub(crate) logprobs: Option<u8>,
    pub(crate) prompt_logprobs: Option<u8>,
    /// Each draw needs a mask.
    pub(crate) guided: bool,
    min_tokens: usize,
    /// Sorted by token.
    stops: Vec<(TokenId, FinishReason)>,
    biases: Vec<Bias>,
    /// `biases`, with every stop forbidden.
    early_biases: Vec<Bias>,
}

impl Decoding {
    /// The biases of the draw that follows `generated` tokens.
    pub(crate) fn biases(&self, generated: usize) -> &[Bias] {
        if generated < self.min_tokens { &self.early_biases } else { &self.biases }
    }

    /// Whether any token ends it before `max_tokens`.
    pub(crate) fn can_stop_early(&self) -> bool {
        !self.stops.is_empty()
    }

    /// Whether `token`, which makes `generated` tokens, is the last.
    pub(crate) fn finish(&self, token: TokenId, generated: usize) -> Option<FinishReason> {
        match self.stops.binary_search_by_key(&token, |&(stop, _)| stop) {
            Ok(index) => Some(self.stops[index].1),
            Err(_) => (generated == self.max_tokens).then_some(FinishReason::Length),
        }
    }
}

impl Rules {
    /// Checks every field. `seed` serves a request that has none.
    pub(crate) fn check(&self, request: Request, seed: u64) -> Result<ValidRequest, RequestError> {
        let max_tokens = self.max_tokens(&request)?;
        self.known("prompt", request.prompt.iter().copied())?;
        let min_tokens = request.min_tokens;
        require(min_tokens <= max_tokens, "min_tokens", || {
            format!("min_tokens is {min_tokens}, but at most {max_tokens} tokens can be generated")
        })?;
        require(min_tokens == 0 || request.grammar.is_none(), "min_tokens", || {
            "min_tokens cannot be used with structured output, whose grammar decides where a reply ends"
                .into()
        })?;
        let salt = request.cache_salt.as_deref();
        at_most("cache_salt", salt.map_or(0, str::len), MAX_SALT, "bytes")?;
        let stops = self.stops(&request)?;
        let biases = self.biases(&request)?;
        let decoding = Decoding {
            max_tokens,
            sampling: sampling(&request, seed)?,
            logprobs: alternatives("logprobs", request.logprobs)?,
            prompt_logprobs: alternatives("prompt_logprobs", request.prompt_logprobs)?,
            guided: request.grammar.is_some() || request.thinking_budget.is_some(),
            min_tokens,
            early_biases: if min_tokens > 0 { self.forbid(&stops, &biases)? } else { Vec::new() },
            stops,
            biases,
        };
        let chain = self.prefix_cache.then(|| Chain::new(salt, &request.prompt));
        Ok(ValidRequest { prompt: request.prompt, chain, decoding })
    }

    fn known(
        &self,
        field: &'static str,
        mut tokens: impl Iterator<Item = TokenId>,
    ) -> Result<(), RequestError> {
        let Some(token) = tokens.find(|&token| token as usize >= self.vocabulary) else { return Ok(()) };
        let message =
            format!("{field} has token {token}, but the model's ids end at {}", self.vocabulary - 1);
        Err(RequestError { field, message, retry_after: None })
    }

    fn max_tokens(&self, request: &Request) -> Result<usize, RequestError> {
        let (prompt, context) = (request.prompt.len(), self.context);
        require(prompt > 0, "prompt", || "the prompt is empty; it needs at least one token".into())?;
        // Clients recognise an overflow by the words "maximum context length", which are OpenAI's.
        let limit = || format!("this model's maximum context length is {context} tokens");
        let room = context.saturating_sub(prompt);
        require(room > 0 || (prompt == context && request.max_tokens == Some(0)), "prompt", || {
            format!("{}, and a prompt of {prompt} leaves no room for output; shorten the prompt", limit())
        })?;
        let wanted = request.max_tokens.unwrap_or(room);
        require(wanted <= room, "max_tokens", || {
            format!(
                "{}, but the prompt has {prompt} and max_tokens is {wanted}; \
                 shorten the prompt, or lower max_tokens to {room}",
                limit()
            )
        })?;
        Ok(wanted)
    }

    fn stops(&self, request: &Request) -> Result<Vec<(TokenId, FinishReason)>, RequestError> {
        at_most("stop_token_ids", request.stop_token_ids.len(), MAX_BIASES, "tokens")?;
        self.known("stop_token_ids", request.stop_token_ids.iter().copied())?;
        let ends = if request.ignore_eos && request.grammar.is_none() { &[][..] } else { &self.end_tokens };
        let mut stops: Vec<_> = ends.iter().map(|&token| (token, FinishReason::End)).collect();
        stops.extend(request.stop_token_ids.iter().map(|&token| (token, FinishReason::StopToken)));
        stops.sort_by_key(|&(token, _)| token);
        stops.dedup_by_key(|&mut (token, _)| token);
        Ok(stops)
    }

    fn biases(&self, request: &Request) -> Result<Vec<Bias>, RequestError> {
        const FIELD: &str = "logit_bias";
        at_most(FIELD, request.logit_bias.len(), MAX_BIASES, "tokens")?;
        self.known(FIELD, request.logit_bias.iter().map(|&(token, _)| token))?;
        let clamped = |&(token, value): &(TokenId, f32)| Bias { token, value: value.clamp(-100.0, 100.0) };
        let mut biases: Vec<_> = request.logit_bias.iter().map(clamped).collect();
        biases.sort_by_key(|bias| bias.token);
        for (index, &Bias { token, value }) in biases.iter().enumerate() {
            require(!value.is_nan(), FIELD, || format!("{FIELD} of token {token} is not a number"))?;
            let repeated = index > 0 && biases[index - 1].token == token;
            require(!repeated, FIELD, || format!("{FIELD} has token {token} twice"))?;
        }
        Ok(biases)
    }

    fn forbid(&self, stops: &[(TokenId, FinishReason)], biases: &[Bias]) -> Result<Vec<Bias>, RequestError> {
        let mut all: Vec<_> =
            stops.iter().map(|&(token, _)| Bias { token, value: f32::NEG_INFINITY }).collect();
        all.extend_from_slice(biases);
        all.sort_by_key(|bias| bias.token);
        all.dedup_by_key(|bias| bias.token);
        require(all.len() <= MAX_BIASES, "min_tokens", || {
            format!(
                "with min_tokens, logit_bias and the stop tokens can name at most {MAX_BIASES} tokens \
                 together, but name {}",
                all.len()
            )
        })?;
        require(stops.len() < self.vocabulary, "min_tokens", || {
            "min_tokens cannot be reached when every token is a stop token".into()
        })?;
        Ok(all)
    }
}

fn sampling(request: &Request, seed: u64) -> Result<Sampling, RequestError> {
    const POSITIVE: f32 = f32::MIN_POSITIVE;
    let temperature = within("temperature", request.temperature, 0.0..=f32::MAX, "0 or more")?;
    Ok(Sampling {
        // Dividing by less than this overflows, and the draw would be greedy anyway.
        temperature: if temperature < 1e-5 { 0.0 } else { temperature },
        top_k: request.top_k,
        top_p: within("top_p", request.top_p, POSITIVE..=1.0, "above 0 and at most 1")?,
        min_p: within("min_p", request.min_p, 0.0..=1.0, "from 0 to 1")?,
        // Past these bounds a penalty has long been absolute, and would only overflow the logits.
        repetition_penalty: within(
            "repetition_penalty",
            request.repetition_penalty,
            POSITIVE..=f32::MAX,
            "above 0",
        )?
        .clamp(1e-6, 1e6),
        presence_penalty: within("presence_penalty", request.presence_penalty, -2.0..=2.0, "from -2 to 2")?,
        frequency_penalty: within(
            "frequency_penalty",
            request.frequency_penalty,
            -2.0..=2.0,
            "from -2 to 2",
        )?,
        seed: request.seed.unwrap_or(seed),
    })
}

fn alternatives(field: &'static str, count: Option<usize>) -> Result<Option<u8>, RequestError> {
    at_most(field, count.unwrap_or(0), MAX_TOP_LOGPROBS, "alternatives")?;
    Ok(count.map(|count| count as u8))
}
