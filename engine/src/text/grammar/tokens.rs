//! A model's tokens, as llguidance sees them.

use std::collections::HashMap;
use std::sync::Arc;

use everyarch_backend_api::TokenId;
use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use serde::{Deserialize, Serialize};

use super::constraint::literal;
use crate::text::reply::all_markers;
use crate::text::vocabulary::Vocabulary;

/// The trie cannot hold a longer token. A model can always write the same text in shorter ones.
const MAX_TOKEN_BYTES: usize = 1000;

pub(super) struct Tokens {
    pub(super) factory: ParserFactory,
    /// The markers that are single tokens.
    markers: HashMap<&'static str, TokenId>,
}

impl Tokens {
    /// `size` is the model's, which may be more or less than the tokenizer's.
    pub(super) fn new(vocabulary: &Vocabulary, size: usize, end_tokens: &[TokenId]) -> Result<Self, String> {
        let first_end = *end_tokens.first().ok_or("it has no end token to finish a reply with")?;
        let (known, mut markers) = (all_markers(), HashMap::new());
        let words: Vec<_> = (0..size as TokenId)
            .map(|token| {
                let bytes = vocabulary.bytes(token);
                let marker = known.iter().copied().find(|marker| marker.as_bytes() == bytes);
                markers.extend(marker.map(|marker| (marker, token)));
                if bytes.is_empty() || bytes.len() > MAX_TOKEN_BYTES {
                    Vec::new()
                } else if marker.is_some() || vocabulary.is_special(token) || end_tokens.contains(&token) {
                    // Such a token is allowed only where a grammar names it, and never as text.
                    [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
                } else {
                    bytes.to_vec()
                }
            })
            .collect();
        let trie = TokTrie::from(&TokRxInfo::new(size as u32, first_end), &words).with_eos_tokens(end_tokens);
        // With this environment llguidance forces no tokens: a mask holds every way to go on.
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
        // Its log and its longer errors would quote the reply.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, markers })
    }

    pub(super) fn is_token(&self, marker: &str) -> bool {
        self.markers.contains_key(marker)
    }

    pub(super) fn find(&self, marker: &str) -> Marker {
        Marker { text: marker.into(), token: self.markers.get(marker).copied() }
    }

    pub(super) fn marker(&self, marker: &str) -> String {
        self.find(marker).lark()
    }
}

/// A text of a format's, and its token if it is one.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Marker {
    pub(super) text: String,
    token: Option<TokenId>,
}

impl Marker {
    pub(super) fn token(&self) -> Option<String> {
        self.token.map(|token| format!("<[{token}]>"))
    }

    /// Its token, or else any text that it has.
    pub(super) fn lark(&self) -> String {
        self.token().or_else(|| (!self.text.is_empty()).then(|| literal(&self.text))).unwrap_or_default()
    }
}
