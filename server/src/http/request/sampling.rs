//! The fields that every route that generates shares, and the engine's requests that they make.

use std::collections::BTreeMap;
use std::sync::Arc;

use everyarch_engine::text::{Stops, Thinking, ThinkingBudget};
use everyarch_engine::{Request, TokenId};
use serde::Deserialize;
use utoipa::ToSchema;

use super::grammars::Structure;
use super::{constraint, unsupported};
use crate::http::Model;
use crate::http::body::{Body, whole};
use crate::http::error::{ApiError, at_most, excerpt};
use crate::http::reply::splitter::Splitting;

const MAX_N: usize = 128;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_SALT_BYTES: usize = 1024;
const BUDGET: &str = "thinking_token_budget";

#[derive(Deserialize, ToSchema)]
pub(crate) struct Fields {
    /// Choices for each prompt.
    #[schema(minimum = 1, maximum = 128)]
    #[serde(default, deserialize_with = "whole")]
    n: Option<usize>,
    /// 0 is greedy.
    #[schema(minimum = 0)]
    temperature: Option<f32>,
    #[schema(exclusive_minimum = 0, maximum = 1)]
    top_p: Option<f32>,
    /// 0 and -1 mean off.
    #[schema(minimum = -1)]
    #[serde(default, deserialize_with = "whole")]
    top_k: Option<i64>,
    #[schema(minimum = 0, maximum = 1)]
    min_p: Option<f32>,
    /// Choice `i` uses `seed + i`, and -1 is unset.
    #[schema(value_type = Option<i64>)]
    #[serde(default, deserialize_with = "whole")]
    seed: Option<Seed>,
    /// SGLang's name for `seed`.
    #[schema(value_type = Option<i64>)]
    #[serde(default, deserialize_with = "whole")]
    sampling_seed: Option<Seed>,
    #[schema(minimum = -2, maximum = 2)]
    presence_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    frequency_penalty: Option<f32>,
    #[schema(exclusive_minimum = 0)]
    repetition_penalty: Option<f32>,
    /// What to add to logits, by token id.
    logit_bias: Option<BTreeMap<String, f32>>,
    stop: Option<Stop>,
    #[schema(value_type = Option<Vec<u32>>)]
    stop_token_ids: Option<Vec<TokenId>>,
    ignore_eos: Option<bool>,
    include_stop_str_in_output: Option<bool>,
    /// SGLang's name for `include_stop_str_in_output`.
    no_stop_trim: Option<bool>,
    skip_special_tokens: Option<bool>,
    /// Ends the model's thinking after this many tokens; -1 is no limit.
    #[schema(minimum = -1)]
    #[serde(default, deserialize_with = "whole")]
    thinking_token_budget: Option<i64>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected a whole number of at most 64 bits")]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

/// How a prompt's replies are drawn and decoded. The engine checks the ranges in `request`.
#[derive(Clone)]
pub(crate) struct Settings {
    /// Every choice's request, but for its prompt and its seed.
    pub(crate) request: Request,
    /// The limit where the caller gave none. Unlike theirs, it gives way to the context.
    pub(crate) default_max_tokens: Option<usize>,
    /// The server's cap on any limit.
    token_limit: Option<usize>,
    /// What the caller calls the fields of the engine's [`Request`], where that differs.
    pub(crate) names: BTreeMap<&'static str, &'static str>,
    pub(crate) n: usize,
    pub(crate) stops: Stops,
    pub(crate) include_stop: bool,
    pub(crate) skip_special_tokens: bool,
    /// Until it is compiled into `request`.
    pub(crate) structure: Option<Arc<Structure>>,
    pub(crate) thinking: Thinking,
    /// The most tokens of thinking, until [`Self::set_thinking`] puts it in `request`.
    pub(crate) thinking_budget: Option<usize>,
    pub(crate) splitting: Splitting,
}

impl Settings {
    /// What the caller calls a field of the engine's [`Request`].
    pub(crate) fn name_of(&self, field: &'static str) -> &'static str {
        self.names.get(field).copied().unwrap_or(field)
    }

    /// Each route adds the lengths and the logprobs, which it names in its own way.
    pub(crate) fn read(model: &Model, body: &Body) -> Result<Self, ApiError> {
        let fields: Fields = body.fields()?;
        unsupported::refuse(body)?;
        let n = fields.n.unwrap_or(1);
        if !(1..=MAX_N).contains(&n) {
            return Err(ApiError::invalid("n", format!("n must be from 1 to {MAX_N}, but is {n}")));
        }
        let include_stop = fields.include_stop_str_in_output.or(fields.no_stop_trim).unwrap_or(false);
        Ok(Self {
            thinking_budget: fields.thinking_budget(model)?,
            request: fields.request(model)?,
            default_max_tokens: model.defaults.max_new_tokens,
            token_limit: model.defaults.token_limit,
            names: BTreeMap::new(),
            n,
            stops: stop_strings(model, fields.stop, include_stop)?,
            include_stop,
            skip_special_tokens: fields.skip_special_tokens.unwrap_or(true),
            structure: constraint::read(body)?.map(Arc::new),
            thinking: Thinking::Off,
            splitting: Splitting::default(),
        })
    }

    /// Applies any budget to a reply that starts with this `thinking`.
    pub(crate) fn set_thinking(&mut self, model: &Model, thinking: Thinking) -> Result<(), ApiError> {
        if let Some(tokens) = self.thinking_budget.filter(|_| thinking != Thinking::Off) {
            let format = model.text.thinking_format.unwrap_or_default();
            let budget = ThinkingBudget::new(tokens, thinking, format, model.tokenizer(BUDGET)?);
            self.request.thinking_budget =
                Some(budget.map_err(|error| ApiError::invalid(BUDGET, error.to_string()))?);
        }
        Ok(())
    }

    /// The settings for a prompt that no template has made.
    pub(crate) fn for_prompt(&self, model: &Model, prompt: &[TokenId]) -> Result<Self, ApiError> {
        let mut settings = self.clone();
        if self.thinking_budget.is_some() {
            let context = model.engine.info().max_model_len;
            let text = model.tokenizer(BUDGET)?.decode(&prompt[..prompt.len().min(context)], false);
            settings.set_thinking(
                model,
                Thinking::within(&text, model.text.thinking_format.unwrap_or_default()),
            )?;
        }
        Ok(settings)
    }

    /// The `n` requests for one prompt. Their seeds count up from the caller's, as in vLLM.
    pub(crate) fn requests(&self, prompt: &[TokenId], context: usize) -> impl Iterator<Item = Request> {
        let capped = |count: usize| count.min(self.token_limit.unwrap_or(count));
        let default = self.default_max_tokens.map(|count| count.max(self.request.min_tokens));
        let default = default.or(self.token_limit).map(capped);
        let default = default.filter(|&count| count <= context.saturating_sub(prompt.len()));
        let max_tokens = self.request.max_tokens.map(capped).or(default);
        (0..self.n as u64).map(move |index| {
            let mut request = self.request.clone();
            request.prompt = prompt.to_vec();
            request.max_tokens = max_tokens;
            request.seed = request.seed.map(|seed| seed.wrapping_add(index));
            request
        })
    }
}

/// The engine's one salt, from `cache_salt` and SGLang's `extra_key`. No two pairs give the same.
pub(crate) fn salt(salt: Option<&str>, key: Option<&str>) -> Result<Option<String>, ApiError> {
    if salt == Some("") {
        let message = "cache_salt is empty, which would keep nothing apart; give a secret, or leave it out";
        return Err(ApiError::invalid("cache_salt", message));
    }
    let (salt, key) = (salt.unwrap_or(""), key.unwrap_or(""));
    at_most("cache_salt", salt.len(), MAX_SALT_BYTES, "bytes")?;
    at_most("extra_key", key.len(), MAX_SALT_BYTES, "bytes")?;
    Ok((salt.len() + key.len() > 0).then(|| format!("{}:{salt}{key}", salt.len())))
}

impl Fields {
    fn thinking_budget(&self, model: &Model) -> Result<Option<usize>, ApiError> {
        let refuse = |reason: &str| Err(ApiError::invalid(BUDGET, format!("{BUDGET} {reason}")));
        match self.thinking_token_budget.filter(|&tokens| tokens != -1).map(usize::try_from) {
            Some(Err(_)) => refuse("must be 0 or more, or -1 for no limit"),
            Some(_) if model.text.thinking_format.is_none() => refuse(
                "needs a model whose thinking can be told from its answer; leave it out, or serve the model with \
                 --reasoning-parser",
            ),
            tokens => Ok(tokens.and_then(Result::ok)),
        }
    }

    fn request(&self, model: &Model) -> Result<Request, ApiError> {
        let mut request = model.defaults.request(Vec::new());
        request.temperature = self.temperature.unwrap_or(request.temperature);
        request.top_p = self.top_p.unwrap_or(request.top_p);
        request.top_k = match self.top_k {
            None => request.top_k,
            Some(-1) => 0,
            Some(k @ 0..) => k.try_into().unwrap_or(u32::MAX),
            Some(k) => {
                let message = format!("top_k must be positive, or 0 or -1 for off, but is {k}");
                return Err(ApiError::invalid("top_k", message));
            }
        };
        request.min_p = self.min_p.unwrap_or(request.min_p);
        request.seed = match self.seed.or(self.sampling_seed) {
            // Several clients send -1 to mean "any".
            None | Some(Seed::Signed(-1)) => None,
            Some(Seed::Signed(seed)) => Some(seed.cast_unsigned()),
            Some(Seed::Unsigned(seed)) => Some(seed),
        };
        request.presence_penalty = self.presence_penalty.unwrap_or(request.presence_penalty);
        request.frequency_penalty = self.frequency_penalty.unwrap_or(request.frequency_penalty);
        request.repetition_penalty = self.repetition_penalty.unwrap_or(request.repetition_penalty);
        for (key, &bias) in self.logit_bias.iter().flatten() {
            let token = key.parse().map_err(|_| {
                let message = format!("the keys of logit_bias are token ids, but one is {:?}", excerpt(key));
                ApiError::invalid("logit_bias", message)
            })?;
            request.logit_bias.push((token, bias));
        }
        request.stop_token_ids = self.stop_token_ids.clone().unwrap_or_default();
        request.ignore_eos = self.ignore_eos.unwrap_or(false);
        Ok(request)
    }
}

fn stop_strings(model: &Model, stop: Option<Stop>, include_stop: bool) -> Result<Stops, ApiError> {
    let mut strings = match stop {
        Some(Stop::One(string)) => vec![string],
        Some(Stop::Many(strings)) => strings,
        None => Vec::new(),
    };
    at_most("stop", strings.len(), MAX_STOPS, "strings")?;
    strings.retain(|string| !string.is_empty());
    let Some(longest) = strings.iter().map(String::len).max() else { return Ok(Stops::default()) };
    at_most("stop", longest, MAX_STOP_BYTES, "bytes in a string")?;
    Ok(Stops::new(strings, model.tokenizer("stop")?, include_stop))
}
