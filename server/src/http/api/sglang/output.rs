//! What `/generate` answers.

use std::sync::Arc;
use std::time::Instant;

use everyarch_engine::{Logprobs, TokenId};
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::Model;
use crate::http::api::logprobs::Speller;
use crate::http::reply::choice::{Finish, Piece, Stop};

/// How a request's choices are shown.
pub(crate) struct Outputs {
    model: Arc<Model>,
    started: Instant,
    is_batch: bool,
    pub(crate) streamed: bool,
    pub(crate) names_tokens: bool,
    pub(crate) prompt_ids: bool,
    /// One for each choice.
    pub(crate) views: Vec<View>,
}

pub(crate) struct View {
    pub(crate) id: String,
    pub(crate) scoring: Option<Scoring>,
}

#[derive(Clone, Copy)]
pub(crate) struct Scoring {
    /// The first prompt token to list, if any is.
    pub(crate) start: Option<usize>,
    pub(crate) top: usize,
}

/// A list where the request has a list of prompts, or `n` above 1.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub(crate) enum GenerateReply<'a> {
    One(Box<GenerateOutput<'a>>),
    Batch(Vec<GenerateOutput<'a>>),
}

#[derive(Serialize, ToSchema)]
pub(crate) struct GenerateOutput<'a> {
    text: &'a str,
    #[schema(value_type = Vec<u32>)]
    output_ids: &'a [TokenId],
    meta_info: MetaInfo<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<u32>>)]
    prompt_token_ids: Option<&'a [TokenId]>,
    /// In the stream of a batch, whose event this is.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
}

#[derive(Serialize, ToSchema)]
struct MetaInfo<'a> {
    id: &'a str,
    finish_reason: Option<FinishReason>,
    prompt_tokens: usize,
    completion_tokens: usize,
    cached_tokens: usize,
    /// Seconds, once the choice has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    e2e_latency: Option<f64>,
    #[serde(flatten)]
    scores: Scores,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum FinishReason {
    Stop { matched: Option<Stop> },
    Length { length: usize },
}

#[derive(Default, Serialize, ToSchema)]
struct Scores {
    #[serde(skip_serializing_if = "Option::is_none")]
    input_token_logprobs: Option<Vec<Score>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_token_logprobs: Option<Vec<Score>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_top_logprobs: Option<Vec<Option<Vec<Score>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_top_logprobs: Option<Vec<Vec<Score>>>,
}

/// A logprob, a token id, and the token's text if it was asked for.
#[derive(Serialize, ToSchema)]
#[schema(value_type = Vec<Value>)]
struct Score((Option<f32>, TokenId, Option<String>));

impl Outputs {
    pub(crate) fn new(model: Arc<Model>, is_batch: bool) -> Self {
        let (started, views) = (Instant::now(), Vec::new());
        Self { model, started, is_batch, streamed: false, names_tokens: false, prompt_ids: false, views }
    }

    pub(crate) fn reply<'a>(&'a self, pieces: &'a [Piece]) -> GenerateReply<'a> {
        match pieces {
            [only] if self.streamed || !self.is_batch => GenerateReply::One(Box::new(self.output(only))),
            _ => GenerateReply::Batch(pieces.iter().map(|piece| self.output(piece)).collect()),
        }
    }

    fn output<'a>(&'a self, piece: &'a Piece) -> GenerateOutput<'a> {
        let view = &self.views[piece.index];
        let prompt = piece.prompt.as_ref().map_or(&[][..], |prompt| &prompt.tokens);
        let finish_reason = piece.finish.as_ref().map(|finish| match finish {
            Finish::Length => FinishReason::Length { length: piece.tokens.len() },
            Finish::Stop(stop) => FinishReason::Stop { matched: Some(stop.clone()) },
            Finish::End | Finish::ToolCalls => {
                FinishReason::Stop { matched: piece.tokens.last().copied().map(Stop::Token) }
            }
        });
        let meta_info = MetaInfo {
            id: &view.id,
            e2e_latency: piece.ended.map(|ended| (ended - self.started).as_secs_f64()),
            finish_reason,
            prompt_tokens: prompt.len(),
            completion_tokens: piece.tokens.len(),
            cached_tokens: piece.cached_tokens,
            scores: view.scoring.map(|scoring| self.scores(piece, prompt, scoring)).unwrap_or_default(),
        };
        GenerateOutput {
            text: &piece.text,
            output_ids: &piece.tokens,
            meta_info,
            prompt_token_ids: self.prompt_ids.then_some(prompt),
            index: (self.streamed && self.is_batch).then_some(piece.index),
        }
    }

    fn scores(&self, piece: &Piece, prompt: &[TokenId], Scoring { start, top }: Scoring) -> Scores {
        let speller = Speller { tokenizer: self.model.text.tokenizer.as_ref(), by_id: false };
        let score = |logprob, token| Score((logprob, token, self.names_tokens.then(|| speller.name(token))));
        let own = |logprobs: &Logprobs| score(Some(logprobs.logprob), logprobs.token);
        let alternatives = |logprobs: &Logprobs| -> Vec<_> {
            logprobs.top.iter().map(|&(token, logprob)| score(Some(logprob), token)).collect()
        };
        // SGLang lists the token at the start with no score, wherever the start is.
        let start = start.unwrap_or(prompt.len());
        let (first, rest) = (prompt.get(start), piece.prompt_logprobs.get(start..).unwrap_or_default());
        let input = first.map(|&token| score(None, token)).into_iter().chain(rest.iter().map(own));
        let input_top = first.map(|_| None).into_iter().chain(rest.iter().map(alternatives).map(Some));
        let output = piece.logprobs.iter().map(|(_, logprobs)| logprobs);
        Scores {
            input_token_logprobs: Some(input.collect()),
            output_token_logprobs: Some(output.clone().map(own).collect()),
            input_top_logprobs: (top > 0).then(|| input_top.collect()),
            output_top_logprobs: (top > 0).then(|| output.map(alternatives).collect()),
        }
    }
}
