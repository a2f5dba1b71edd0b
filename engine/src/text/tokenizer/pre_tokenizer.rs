//! A tokenizer's `pre_tokenizer`, which cuts text into words. The library holds all the words at once, at
//! some hundred bytes each. Here each is passed on as it is found.

use std::ops::Range;

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer as _, PreTokenizerWrapper, Result,
};
use unicode_categories::UnicodeCategories;

use super::normalizer::Normalizer;
use super::span::{Rewritten, Span};

/// What `ByteLevel` splits by.
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
/// How that pattern and its descendants end: a run of white space leaves its last character to the next word.
const SPACES: &str = r"|\s+(?!\S)|\s+";

pub(super) enum PreTokenizer {
    /// Puts `space` before text that does not start with one: any text, or only the prompt's start.
    Prefix {
        space: char,
        only_first: bool,
    },
    Rewrite(Normalizer),
    Split(Pattern, Cut),
    Other(PreTokenizerWrapper),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cut {
    AroundEach,
    AroundRuns,
    BeforeEach,
}

pub(super) enum Pattern {
    Character(char),
    Class(fn(char) -> bool),
    Regex(Regex),
    /// A pattern that ends in [`SPACES`], without its look-ahead. With it, the engine would backtrack,
    /// which is slow, and fails on a run of a million spaces.
    Words {
        any: Regex,
        before_spaces: Regex,
    },
}

impl Pattern {
    fn regex(pattern: &str) -> Result<Self> {
        // In Oniguruma, which the library uses from Python, `^` and `$` match at every line.
        Ok(match pattern.strip_suffix(SPACES).filter(|head| !head.contains("(?<")) {
            Some(head) => Self::Words {
                any: Regex::new(&format!(r"(?m){head}|\s+"))?,
                before_spaces: Regex::new(&format!(r"(?m)\A(?:{head})"))?,
            },
            None => Self::Regex(Regex::new(&format!("(?m){pattern}"))?),
        })
    }

    fn find(&self, text: &str, from: usize) -> Result<Option<Range<usize>>> {
        let at = |(start, found): (usize, &str)| from + start..from + start + found.len();
        Ok(match self {
            Self::Character(character) => text[from..].match_indices(*character).next().map(at),
            Self::Class(is_in) => text[from..].match_indices(*is_in).next().map(at),
            Self::Regex(regex) => regex.find_from_pos(text, from)?.map(|found| found.range()),
            Self::Words { any, before_spaces } => {
                let Some(found) = any.find_from_pos(text, from)? else { return Ok(None) };
                let last = found.as_str().char_indices().next_back().map_or(0, |(at, _)| at);
                let leaves_last = last > 0
                    && found.end() < text.len()
                    && found.as_str().chars().all(char::is_whitespace)
                    && !before_spaces.is_match(&text[found.start()..])?;
                Some(if leaves_last { found.start()..found.start() + last } else { found.range() })
            }
        })
    }
}

impl PreTokenizer {
    /// Appends the steps that `json` describes.
    pub(super) fn parse(json: &Value, steps: &mut Vec<Self>) -> Result<()> {
        match (json["type"].as_str(), json["pattern"]["Regex"].as_str()) {
            _ if json.is_null() => {}
            (Some("Sequence"), _) => {
                let inner = Vec::<Value>::deserialize(&json["pretokenizers"])?;
                inner.iter().try_for_each(|json| Self::parse(json, steps))?;
            }
            (Some("Split"), Some(pattern)) if json["behavior"] == "Isolated" => {
                steps.push(Self::Split(Pattern::regex(pattern)?, Cut::AroundEach));
            }
            (Some("Digits"), _) => {
                let cut = if json["individual_digits"] == true { Cut::AroundEach } else { Cut::AroundRuns };
                steps.push(Self::Split(Pattern::Class(char::is_numeric), cut));
            }
            (Some("Punctuation"), _) if json["behavior"] == "Contiguous" => {
                let is_in = |character: char| character.is_ascii_punctuation() || character.is_punctuation();
                steps.push(Self::Split(Pattern::Class(is_in), Cut::AroundRuns));
            }
            (Some("ByteLevel"), _) => {
                let settings = ByteLevel::deserialize(json)?;
                if settings.add_prefix_space {
                    steps.push(Self::Prefix { space: ' ', only_first: false });
                }
                if settings.use_regex {
                    steps.push(Self::Split(Pattern::regex(GPT2)?, Cut::AroundEach));
                }
                steps.push(Self::Rewrite(Normalizer::ByteLevel));
            }
            (Some("Metaspace"), _) => {
                let settings = Metaspace::deserialize(json)?;
                let (space, scheme) = (settings.get_replacement(), settings.prepend_scheme);
                if scheme != PrependScheme::Never {
                    steps.push(Self::Prefix { space, only_first: scheme == PrependScheme::First });
                }
                steps.push(Self::Rewrite(Normalizer::Replace(' ', space.into())));
                if settings.split {
                    steps.push(Self::Split(Pattern::Character(space), Cut::BeforeEach));
                }
            }
            _ => steps.push(Self::Other(PreTokenizerWrapper::deserialize(json)?)),
        }
        Ok(())
    }

    /// Gives `word` each word that `steps` make of `span`. None is empty.
    pub(super) fn run(
        steps: &[Self],
        span: Span<'_>,
        word: &mut dyn FnMut(Span<'_>) -> Result<()>,
    ) -> Result<()> {
        if span.text.is_empty() {
            return Ok(());
        }
        let Some((step, rest)) = steps.split_first() else { return word(span) };
        let mut pass = |part: Span<'_>| Self::run(rest, part, word);
        match *step {
            Self::Prefix { space, only_first } => {
                if span.text.starts_with([' ', space]) || (only_first && span.origin(0) > 0) {
                    return pass(span);
                }
                pass(span.rewrite([(0, space)].into_iter().chain(span.text.char_indices())).span())
            }
            Self::Rewrite(ref step) => pass(step.apply(span)?.as_ref().map_or(span, Rewritten::span)),
            Self::Split(ref pattern, cut) => split(span, pattern, cut, pass),
            Self::Other(ref other) => {
                let mut parts = PreTokenizedString::from(span.text);
                other.pre_tokenize(&mut parts)?;
                let parts = parts.get_splits(OffsetReferential::Original, OffsetType::Byte);
                parts.into_iter().try_for_each(|(_, (start, end), _)| pass(span.slice(start..end)))
            }
        }
    }
}

fn split(
    span: Span<'_>,
    pattern: &Pattern,
    cut: Cut,
    mut pass: impl FnMut(Span<'_>) -> Result<()>,
) -> Result<()> {
    let mut done = 0;
    let mut cut_at = |at| pass(span.slice(std::mem::replace(&mut done, at)..at));
    let (mut from, mut last_end) = (0, 0);
    while from < span.text.len()
        && let Some(found) = pattern.find(span.text, from)?
    {
        if cut != Cut::AroundRuns || found.start > last_end {
            if cut != Cut::BeforeEach {
                cut_at(last_end)?;
            }
            cut_at(found.start)?;
        }
        last_end = found.end;
        from = span.text.ceil_char_boundary(found.end.max(found.start + 1));
    }
    if cut != Cut::BeforeEach {
        cut_at(last_end)?;
    }
    cut_at(span.text.len())
}
