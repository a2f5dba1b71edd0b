//! A tokenizer's `normalizer`. The library keeps 16 bytes of offsets for each byte of text, so the kinds
//! that published models use are done here, and only the others by the library.

use serde::Deserialize;
use serde_json::Value;
use tokenizers::normalizer::Range;
use tokenizers::{NormalizedString, Normalizer as _, NormalizerWrapper};
use unicode_normalization_alignments::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::span::{Rewritten, Span};
use crate::text::vocabulary::byte_level_character;

pub(super) enum Normalizer {
    Nfc,
    Nfkc,
    Lowercase,
    Prepend(String),
    Replace(char, String),
    /// Each byte becomes its character of GPT-2's alphabet.
    ByteLevel,
    Other(NormalizerWrapper),
}

impl Normalizer {
    /// Appends the steps that `json` describes.
    pub(super) fn parse(json: &Value, steps: &mut Vec<Self>) -> tokenizers::Result<()> {
        let replaced = json["pattern"]["String"].as_str().and_then(|text| text.parse().ok());
        steps.push(match (json["type"].as_str(), replaced) {
            _ if json.is_null() => return Ok(()),
            (Some("Sequence"), _) => {
                let inner = Vec::<Value>::deserialize(&json["normalizers"])?;
                return inner.iter().try_for_each(|json| Self::parse(json, steps));
            }
            (Some("NFC"), _) => Self::Nfc,
            (Some("NFKC"), _) => Self::Nfkc,
            (Some("Lowercase"), _) => Self::Lowercase,
            (Some("Prepend"), _) => Self::Prepend(String::deserialize(&json["prepend"])?),
            (Some("Replace"), Some(from)) => Self::Replace(from, String::deserialize(&json["content"])?),
            _ => Self::Other(NormalizerWrapper::deserialize(json)?),
        });
        Ok(())
    }

    /// `span` after all of `steps`, or `None` if they leave it as it is.
    pub(super) fn run(steps: &[Self], span: Span<'_>) -> tokenizers::Result<Option<Rewritten>> {
        steps.iter().try_fold(None, |latest: Option<Rewritten>, step| {
            Ok(step.apply(latest.as_ref().map_or(span, Rewritten::span))?.or(latest))
        })
    }

    pub(super) fn apply(&self, span: Span<'_>) -> tokenizers::Result<Option<Rewritten>> {
        let (text, characters) = (span.text, span.text.char_indices());
        Ok(Some(match self {
            _ if text.is_empty() => return Ok(None),
            Self::Nfc if is_nfc_quick(text.chars()) == IsNormalized::Yes => return Ok(None),
            Self::Nfc => span.rewrite(aligned(text, text.nfc())),
            Self::Nfkc => span.rewrite(aligned(text, text.nfkc())),
            Self::Lowercase => {
                span.rewrite(characters.flat_map(|(at, old)| old.to_lowercase().map(move |new| (at, new))))
            }
            Self::Prepend(prefix) => span.rewrite(prefix.chars().map(|new| (0, new)).chain(characters)),
            Self::Replace(from, _) if !text.contains(*from) => return Ok(None),
            Self::Replace(from, to) => span.rewrite(characters.flat_map(|(at, old)| {
                let new = if old == *from { to } else { &text[at..at + old.len_utf8()] };
                new.chars().map(move |new| (at, new))
            })),
            Self::ByteLevel => span.rewrite(text.bytes().map(byte_level_character).enumerate()),
            Self::Other(normalizer) => {
                let mut normalized = NormalizedString::from(text);
                normalizer.normalize(&mut normalized)?;
                span.rewrite(normalized.get().char_indices().map(|(at, new)| {
                    let source = normalized.convert_offsets(Range::Normalized(at..at + new.len_utf8()));
                    (source.map_or(0, |source| source.start), new)
                }))
            }
        }))
    }
}

/// A change above 0 marks a character that was inserted. Any other replaces one of `text`, and as many
/// more as it is below 0.
fn aligned(text: &str, changes: impl Iterator<Item = (char, isize)>) -> impl Iterator<Item = (usize, char)> {
    let (mut sources, mut last) = (text.char_indices().map(|(at, _)| at), 0);
    changes.map(move |(character, change)| {
        if change > 0 {
            return (last, character);
        }
        let first = sources.next().unwrap_or(last);
        last = sources.by_ref().take(change.unsigned_abs()).last().unwrap_or(first);
        (first, character)
    })
}
