//! A checkpoint's tokenizer, from any of the files that transformers reads one from.

mod added;
mod bpe;
mod character_map;
pub(super) mod definition;
mod encoder;
mod normalizer;
mod pattern;
mod pre_tokenizer;
mod span;
#[cfg(test)]
mod tests;
mod tiktoken;
mod unigram;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use everyarch_backend_api::TokenId;

use self::added::AddedTokens;
use self::definition::Definition;
use self::encoder::{Encoder, Encoding};
use self::span::Span;
use super::token_config::{Class, TokenConfig};
use super::vocabulary::Vocabulary;
use super::{Decoder, Error};
use crate::checkpoint::gguf;

const MERGES: &str = "merges.txt";
/// Places in a text are kept in 32 bits, and normalizing can make it 11 times as long.
const MAX_TEXT_BYTES: usize = 1 << 28;

/// A kind of file that holds a vocabulary.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Json,
    Tekken,
    SentencePiece,
    Tiktoken,
    VocabAndMerges,
    Gguf,
}

impl Format {
    /// The file of `folder` that counts, or `folder` itself if it is a GGUF file.
    pub(super) fn find(folder: &Path) -> Option<(Self, PathBuf)> {
        if gguf::is_file(folder) {
            return Some((Self::Gguf, folder.into()));
        }
        let files = [
            (Self::Json, "tokenizer.json"),
            (Self::Tekken, "tekken.json"),
            (Self::SentencePiece, "tokenizer.model"),
            (Self::VocabAndMerges, "vocab.json"),
        ];
        match files
            .map(|(format, name)| (format, folder.join(name)))
            .into_iter()
            .find(|(_, path)| path.exists())?
        {
            (Self::SentencePiece, path) if tiktoken::is_its_file(&path) => Some((Self::Tiktoken, path)),
            found => Some(found),
        }
    }
}

/// The ids that go before a text and after it, where no post-processor gives them.
fn configured_frame(
    format: Format,
    config: &TokenConfig,
    added: &AddedTokens,
) -> Result<[Vec<TokenId>; 2], Error> {
    let wanted = |setting, default, role| {
        let is_wanted = match format {
            Format::Json => default,
            _ => config.get(setting)?.unwrap_or(default),
        };
        Ok(Vec::from_iter(config.role(role).and_then(|text| added.id(text)).filter(|_| is_wanted)))
    };
    let is_code_llama = config.class == Class::CodeLlama;
    Ok([wanted("add_bos_token", is_code_llama, "bos_token")?, wanted("add_eos_token", false, "eos_token")?])
}

/// Turns text into ids and back. Clones are cheap and share one vocabulary.
#[derive(Clone)]
pub struct Tokenizer {
    encoder: Arc<Encoder>,
    /// The ids that go before a text and after it.
    frame: [Vec<TokenId>; 2],
    end_token: Option<TokenId>,
    vocabulary: Arc<Vocabulary>,
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

impl Tokenizer {
    /// Reads the first of `tokenizer.json`, `tekken.json`, `tokenizer.model` and `vocab.json` that a
    /// folder has, if any, and the files that go with it. `folder` may also be a GGUF file.
    pub fn open(folder: &Path) -> Result<Option<Self>, Error> {
        let Some((format, path)) = Format::find(folder) else { return Ok(None) };
        let config = TokenConfig::read(folder)?;
        let Some(definition) = Definition::read(format, &path, &config)? else { return Ok(None) };
        let added = AddedTokens::new(&definition, &config)?;
        let frame = match format == Format::Json && config.class != Class::CodeLlama {
            true => definition.frame().map_err(|error| Error::damaged(&path, error))?,
            false => configured_frame(format, &config, &added)?,
        };
        let end_token = config.role("eos_token").and_then(|text| added.id(text));
        let vocabulary = Vocabulary::new(&definition.decoder, definition.model.vocab(), &added.tokens);
        let vocabulary = vocabulary.map_err(|reason| Error::File {
            path: path.clone(),
            reason,
            help: "use a byte-level or SentencePiece-style tokenizer, as saved by transformers",
        })?;
        let encoder = Encoder::new(definition, &added, config.get("split_special_tokens")?.unwrap_or(false));
        let encoder = encoder.map_err(|error| Error::damaged(&path, error))?;
        Ok(Some(Self { encoder: Arc::new(encoder), frame, end_token, vocabulary: Arc::new(vocabulary) }))
    }

    /// The id of its `eos_token`.
    pub fn end_token(&self) -> Option<TokenId> {
        self.end_token
    }

    /// The ids of `text`. With `add_special_tokens` they include what the model expects around any
    /// text, such as BOS: pass false for a rendered chat, whose template has written those.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>, Error> {
        self.encode_literal(text, &[], add_special_tokens)
    }

    /// As [`Self::encode`], but the text of a [control token](Self::control_tokens) that overlaps one of
    /// the byte ranges `literal` is encoded as ordinary text. The ranges are sorted, and do not overlap.
    pub fn encode_literal(
        &self,
        text: &str,
        literal: &[Range<usize>],
        add_special_tokens: bool,
    ) -> Result<Vec<TokenId>, Error> {
        Ok(self.run(text, literal, add_special_tokens, None)?.ids)
    }

    /// For each token that [`Self::encode`] gives, how many characters of `text` come before it.
    pub fn offsets(&self, text: &str, add_special_tokens: bool) -> Result<Vec<usize>, Error> {
        let mut starts =
            self.run(text, &[], add_special_tokens, Some(Vec::new()))?.starts.unwrap_or_default();
        let mut characters = text.char_indices().peekable();
        let mut passed = 0;
        for start in &mut starts {
            passed += std::iter::from_fn(|| characters.next_if(|&(at, _)| at < *start)).count();
            *start = passed;
        }
        Ok(starts)
    }

    fn run(
        &self,
        text: &str,
        literal: &[Range<usize>],
        add_special_tokens: bool,
        starts: Option<Vec<usize>>,
    ) -> Result<Encoding, Error> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(Error::Encode(format!(
                "it has {} bytes, and the most is {MAX_TEXT_BYTES}",
                text.len()
            )));
        }
        let [before, after] =
            self.frame.each_ref().map(|ids| if add_special_tokens { &ids[..] } else { &[] });
        let (mut out, prompt) = (Encoding { ids: Vec::new(), starts }, Span::new(text, true));
        before.iter().for_each(|&id| out.push(id, prompt, 0));
        self.encoder.encode(text, literal, &mut out).map_err(|error| Error::Encode(error.to_string()))?;
        after.iter().for_each(|&id| out.push(id, prompt, text.len()));
        Ok(out)
    }

    /// The texts of the tokens that give a prompt its structure: the special ones, and added ones that
    /// are markup, such as `<tool_call>` and `[INST]`.
    pub fn control_tokens(&self) -> &[String] {
        &self.encoder.control_tokens
    }

    /// The sorted byte ranges of `text` that spell control tokens, as they are or once they are normalized.
    pub fn find_control_tokens(&self, text: &str) -> Result<Vec<Range<usize>>, Error> {
        self.encoder.find_controls(text).map_err(|error| Error::Encode(error.to_string()))
    }

    /// The text of `tokens`, with U+FFFD for bytes that are not UTF-8.
    pub fn decode(&self, tokens: &[TokenId], skip_special_tokens: bool) -> String {
        let mut decoder = self.decoder(&[], skip_special_tokens);
        let mut text = String::new();
        for &token in tokens {
            decoder.push(token, &mut text);
        }
        decoder.finish(&mut text);
        text
    }

    /// A decoder for the tokens that follow `prompt`, which is empty at the start of a text.
    pub fn decoder(&self, prompt: &[TokenId], skip_special_tokens: bool) -> Decoder {
        Decoder::new(Arc::clone(&self.vocabulary), prompt, skip_special_tokens)
    }

    /// The bytes of one token, which may be part of a character. Models pad their vocabularies
    /// beyond the tokenizer's, and those ids have none.
    pub fn token_bytes(&self, token: TokenId) -> &[u8] {
        self.vocabulary.bytes(token)
    }

    /// The most bytes in one token, which bounds the text that a context can hold.
    pub fn longest_token(&self) -> usize {
        self.vocabulary.longest
    }

    pub(super) fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }
}
