//! A tokenizer's `normalizer`. The library keeps 16 bytes of offsets for each byte of text, so it never gets
//! a whole text.

use std::iter;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::normalizer::Range;
use tokenizers::{NormalizedString, Normalizer as _, NormalizerWrapper};
use unicode_normalization_alignments::char::canonical_combining_class;
use unicode_normalization_alignments::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::character_map::CharacterMap;
use super::pattern::Pattern;
use super::span::{PIECE_BYTES, Rewritten, Span};
use crate::text::vocabulary::byte_level_character;

pub(super) enum Normalizer {
    Nfc,
    Nfkc,
    Nfd,
    Nfkd,
    Prepend(String),
    Replace(Pattern, String),
    Strip {
        left: bool,
        right: bool,
    },
    Map(CharacterMap),
    /// Each byte becomes its character of GPT-2's alphabet.
    ByteLevel,
    /// The library's other kinds, such as `Lowercase`, change a letter and its marks whatever is around them.
    EachLetter(NormalizerWrapper),
}

impl Normalizer {
    /// Appends the steps that `json` describes.
    pub(super) fn parse(json: &Value, steps: &mut Vec<Self>) -> tokenizers::Result<()> {
        let text = |key| String::deserialize(&json[key]);
        // The oldest files leave out `type`.
        steps.push(match json["type"].as_str() {
            _ if json.is_null() => return Ok(()),
            _ if json["normalizers"].is_array() => {
                let mut inner = json["normalizers"].as_array().into_iter().flatten();
                return inner.try_for_each(|json| Self::parse(json, steps));
            }
            _ if json["prepend"].is_string() => Self::Prepend(text("prepend")?),
            _ if json["pattern"].is_object() => {
                Self::Replace(Pattern::parse(&json["pattern"])?, text("content")?)
            }
            _ if json["strip_left"].is_boolean() => {
                Self::Strip { left: json["strip_left"] == true, right: json["strip_right"] == true }
            }
            kind if kind == Some("Precompiled") || json.get("precompiled_charsmap").is_some() => {
                Self::Map(CharacterMap::new(&BASE64_STANDARD.decode(text("precompiled_charsmap")?)?)?)
            }
            Some("NFC") => Self::Nfc,
            Some("NFKC") => Self::Nfkc,
            Some("NFD") => Self::Nfd,
            Some("NFKD") => Self::Nfkd,
            _ => Self::EachLetter(NormalizerWrapper::deserialize(json)?),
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
            Self::Nfd => span.rewrite(aligned(text, text.nfd())),
            Self::Nfkd => span.rewrite(aligned(text, text.nfkd())),
            Self::Prepend(prefix) => span.rewrite(prefix.chars().map(|new| (0, new)).chain(characters)),
            Self::Replace(Pattern::Character(old), _) if !text.contains(*old) => return Ok(None),
            Self::Replace(pattern, new) => {
                let mut rewritten = span.rewrite(iter::empty());
                pattern.parts(text, |part, is_match| {
                    if is_match {
                        rewritten.extend(span, new.chars().map(|new| (part.end.saturating_sub(1), new)));
                    } else {
                        rewritten.extend(span.slice(part.clone()), text[part].char_indices());
                    }
                    Ok(())
                })?;
                rewritten
            }
            &Self::Strip { left, right } => {
                let end = if right { text.trim_end().len() } else { text.len() };
                let start = if left { end - text[..end].trim_start().len() } else { 0 };
                span.slice(start..end).rewrite(text[start..end].char_indices())
            }
            Self::Map(map) => span.rewrite(map.apply(text)),
            Self::ByteLevel => span.rewrite(text.bytes().map(byte_level_character).enumerate()),
            Self::EachLetter(normalizer) => in_pieces(normalizer, span)?,
        }))
    }
}

fn in_pieces(normalizer: &NormalizerWrapper, span: Span<'_>) -> tokenizers::Result<Rewritten> {
    /// A letter is kept with this many of its marks, whose order may change.
    const MARKS: usize = 1024;
    let (text, mut rewritten, mut start) = (span.text, span.rewrite(iter::empty()), 0);
    while start < text.len() {
        let least = text.ceil_char_boundary(start + PIECE_BYTES);
        let marks =
            text[least..].chars().take(MARKS).take_while(|&next| canonical_combining_class(next) != 0);
        let piece = span.slice(start..least + marks.map(char::len_utf8).sum::<usize>());
        let mut normalized = NormalizedString::from(piece.text);
        normalizer.normalize(&mut normalized)?;
        let characters = normalized.get().char_indices().map(|(at, new)| {
            let source = normalized.convert_offsets(Range::Normalized(at..at + new.len_utf8()));
            (source.map_or(0, |source| source.start), new)
        });
        rewritten.extend(piece, characters);
        start += piece.text.len();
    }
    Ok(rewritten)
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
