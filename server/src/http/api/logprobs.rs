//! Logprobs in their three wire shapes: a completion's, a chat's, and vLLM's `prompt_logprobs`.

use std::collections::BTreeMap;

use everyarch_engine::text::Tokenizer;
use everyarch_engine::{Logprobs, TokenId};
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use crate::http::reply::choice::Piece;

/// Gives tokens the names that they have in logprobs.
#[derive(Clone, Copy)]
pub(crate) struct Speller<'a> {
    pub(crate) tokenizer: Option<&'a Tokenizer>,
    /// Names every token by its id.
    pub(crate) by_id: bool,
}

#[derive(Default, Serialize, ToSchema)]
pub(crate) struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    #[schema(value_type = Vec<Option<BTreeMap<String, f32>>>)]
    top_logprobs: Vec<Option<Alternatives>>,
    text_offset: Vec<usize>,
}

/// An object whose keys are in order, likeliest first.
struct Alternatives(Vec<(String, f32)>);

impl Serialize for Alternatives {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(token, logprob)| (token, logprob)))
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ChatLogprobs<'a> {
    content: Vec<ChatPosition<'a>>,
}

#[derive(Serialize, ToSchema)]
struct ChatPosition<'a> {
    #[serde(flatten)]
    chosen: ChatToken<'a>,
    top_logprobs: Vec<ChatToken<'a>>,
}

#[derive(Serialize, ToSchema)]
struct ChatToken<'a> {
    token: String,
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: &'a [u8],
}

pub(crate) type PromptLogprobs = Vec<Option<BTreeMap<TokenId, PromptToken>>>;

#[derive(Serialize, ToSchema)]
pub(crate) struct PromptToken {
    logprob: f32,
    /// From 1. It is known only for the alternatives that were asked for.
    rank: Option<usize>,
    decoded_token: String,
}

impl<'a> Speller<'a> {
    fn bytes(self, token: TokenId) -> &'a [u8] {
        self.tokenizer.map_or(&[], |tokenizer| tokenizer.token_bytes(token))
    }

    /// Names are keys, so they must tell apart the tokens that are not text: parts of characters
    /// are spelled as OpenAI spells them, and tokens with no bytes as vLLM does.
    pub(crate) fn name(self, token: TokenId) -> String {
        let bytes = if self.by_id { &[] } else { self.bytes(token) };
        match str::from_utf8(bytes) {
            Ok("") => format!("token_id:{token}"),
            Ok(text) => text.to_owned(),
            Err(_) => bytes.iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}")),
        }
    }

    /// The piece's tokens, after the prompt's if the piece echoes it.
    pub(crate) fn completion(self, piece: &Piece, top: usize) -> CompletionLogprobs {
        let mut all = CompletionLogprobs::default();
        let mut push = |token, offset, logprobs: Option<&Logprobs>| {
            all.tokens.push(self.name(token));
            all.token_logprobs.push(logprobs.map(|logprobs| logprobs.logprob));
            all.top_logprobs.push(logprobs.map(|logprobs| self.alternatives(logprobs, top)));
            all.text_offset.push(offset);
        };
        if let Some(prompt) = &piece.prompt
            && let Some(echo) = &prompt.echo
        {
            let scores = [None].into_iter().chain(piece.prompt_logprobs.iter().map(Some));
            for ((&token, &offset), logprobs) in prompt.tokens.iter().zip(&echo.offsets).zip(scores) {
                push(token, offset, logprobs);
            }
        }
        for (offset, logprobs) in &piece.logprobs {
            push(logprobs.token, *offset, Some(logprobs));
        }
        all
    }

    /// The likeliest tokens and the chosen one. Where two have the same text, the likelier stays.
    fn alternatives(self, logprobs: &Logprobs, top: usize) -> Alternatives {
        let mut entries: Vec<(String, f32)> = Vec::new();
        for &(token, logprob) in logprobs.top.iter().take(top).chain([&(logprobs.token, logprobs.logprob)]) {
            let name = self.name(token);
            if entries.iter().all(|(taken, _)| *taken != name) {
                entries.push((name, logprob));
            }
        }
        Alternatives(entries)
    }

    pub(crate) fn chat(self, piece: &Piece) -> ChatLogprobs<'a> {
        let entry = |token, logprob| ChatToken { token: self.name(token), logprob, bytes: self.bytes(token) };
        let positions = piece.logprobs.iter().map(|(_, logprobs)| ChatPosition {
            chosen: entry(logprobs.token, logprobs.logprob),
            top_logprobs: logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect(),
        });
        ChatLogprobs { content: positions.collect() }
    }

    /// One entry for each prompt token. Nothing predicts the first, so it is null.
    pub(crate) fn prompt(self, scored: &[Logprobs], top: usize) -> PromptLogprobs {
        let entry =
            |token, logprob, rank| (token, PromptToken { logprob, rank, decoded_token: self.name(token) });
        let positions = scored.iter().map(|logprobs| {
            let mut position = BTreeMap::from([entry(logprobs.token, logprobs.logprob, None)]);
            let ranked = logprobs.top.iter().zip(1..=top);
            position.extend(ranked.map(|(&(token, logprob), rank)| entry(token, logprob, Some(rank))));
            Some(position)
        });
        [None].into_iter().chain(positions).collect()
    }
}
