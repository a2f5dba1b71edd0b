//! Text from tokens, one token at a time.

use std::borrow::Cow;
use std::sync::Arc;

use everyarch_backend_api::TokenId;

use super::vocabulary::Vocabulary;

/// Decodes a stream of tokens. Its pieces, joined, are the lossy UTF-8 of all the tokens' bytes,
/// however those were cut into tokens.
#[derive(Clone)]
pub struct Decoder {
    vocabulary: Arc<Vocabulary>,
    skip_special_tokens: bool,
    /// Special tokens that are not skipped.
    markers: Vec<&'static str>,
    /// No text has come yet, so a leading space would be the tokenizer's own.
    at_start: bool,
    /// The first bytes of a character.
    unfinished: Vec<u8>,
}

impl Decoder {
    pub(super) fn new(vocabulary: Arc<Vocabulary>, prompt: &[TokenId], skip_special_tokens: bool) -> Self {
        let at_start = prompt.iter().all(|&token| shown(&vocabulary, token, skip_special_tokens).is_empty());
        Self { vocabulary, skip_special_tokens, markers: Vec::new(), at_start, unfinished: Vec::new() }
    }

    /// Keeps these texts even where they are special tokens, for a [`super::ReplyParser`] to find.
    #[must_use]
    pub fn showing(self, markers: Vec<&'static str>) -> Self {
        Self { markers, ..self }
    }

    pub(super) fn show(&mut self, markers: impl Iterator<Item = &'static str>) {
        self.markers.clear();
        self.markers.extend(markers);
    }

    /// Appends to `text` the characters that `token` completes, which may be none.
    pub fn push(&mut self, token: TokenId, text: &mut String) {
        let mut bytes = shown(&self.vocabulary, token, self.skips(token));
        if !bytes.is_empty() && std::mem::take(&mut self.at_start) && self.vocabulary.adds_leading_space {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.unfinished.extend_from_slice(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_finish = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.unfinished.len() - if may_finish { tail.len() } else { 0 };
        text.push_str(&String::from_utf8_lossy(&self.unfinished[..ready]));
        self.unfinished.drain(..ready);
    }

    /// The text of `token` if it is left out, and otherwise none.
    pub(super) fn skipped(&self, token: TokenId) -> Cow<'_, str> {
        String::from_utf8_lossy(if self.skips(token) { self.vocabulary.bytes(token) } else { &[] })
    }

    fn skips(&self, token: TokenId) -> bool {
        let is_marker = |marker: &&str| marker.as_bytes() == self.vocabulary.bytes(token);
        self.skip_special_tokens && self.vocabulary.is_special(token) && !self.markers.iter().any(is_marker)
    }

    /// Ends the stream. A character that was never finished becomes U+FFFD.
    pub fn finish(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&self.unfinished));
        self.unfinished.clear();
    }
}

fn shown(vocabulary: &Vocabulary, token: TokenId, skip_special_tokens: bool) -> &[u8] {
    if skip_special_tokens && vocabulary.is_special(token) { &[] } else { vocabulary.bytes(token) }
}
