//! A tokenizer's `pre_tokenizer`, which cuts text into words. The library holds all the words at once, at
//! some hundred bytes each. Here each is passed on as it is found.

use serde::Deserialize;
use serde_json::Value;
use tokenizers::SplitDelimiterBehavior::{
    self, Contiguous, Isolated, MergedWithNext, MergedWithPrevious, Removed,
};
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::pre_tokenizers::unicode_scripts::UnicodeScripts;
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer as _, PreTokenizerWrapper, Result,
};
use unicode_categories::UnicodeCategories;

use super::normalizer::Normalizer;
use super::pattern::Pattern;
use super::span::{PIECE_BYTES, Rewritten, Span};

/// What `ByteLevel` splits by.
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

pub(super) enum PreTokenizer {
    /// Puts `space` before text that does not start with one: any text, or only the prompt's start.
    Prefix {
        space: char,
        only_first: bool,
    },
    Rewrite(Normalizer),
    Split {
        pattern: Pattern,
        behavior: SplitDelimiterBehavior,
        /// What the pattern does not match is the delimiter.
        invert: bool,
    },
    /// Cuts wherever the script changes.
    Scripts,
}

impl PreTokenizer {
    /// Appends the steps that `json` describes.
    pub(super) fn parse(json: &Value, steps: &mut Vec<Self>) -> Result<()> {
        use PreTokenizerWrapper as Kind;
        let split = |pattern, behavior| Self::Split { pattern, behavior, invert: false };
        let spaces = || split(Pattern::Class(char::is_whitespace), Removed);
        let punctuation =
            Pattern::Class(|character| character.is_ascii_punctuation() || character.is_punctuation());
        if json.is_null() {
            return Ok(());
        } else if let Some(inner) = json["pretokenizers"].as_array() {
            return inner.iter().try_for_each(|json| Self::parse(json, steps));
        } else if json["type"] == "Split" {
            let (pattern, behavior) =
                (Pattern::parse(&json["pattern"])?, Deserialize::deserialize(&json["behavior"])?);
            steps.push(Self::Split { pattern, behavior, invert: json["invert"] == true });
            return Ok(());
        }
        match Kind::deserialize(json)? {
            Kind::Digits(settings) => {
                let behavior = if settings.individual_digits { Isolated } else { Contiguous };
                steps.push(split(Pattern::Class(char::is_numeric), behavior));
            }
            Kind::Punctuation(settings) => steps.push(split(punctuation, settings.behavior)),
            Kind::BertPreTokenizer(_) => steps.extend([spaces(), split(punctuation, Isolated)]),
            Kind::WhitespaceSplit(_) => steps.push(spaces()),
            Kind::Whitespace(_) => steps.extend([spaces(), split(Pattern::regex(r"\w+")?, Isolated)]),
            Kind::Delimiter(settings) => steps.push(split(Pattern::Character(settings.delimiter), Removed)),
            Kind::FixedLength(settings) => {
                steps.push(split(Pattern::regex(&format!("(?s:.){{1,{}}}", settings.length))?, Isolated));
            }
            Kind::UnicodeScripts(_) => steps.push(Self::Scripts),
            Kind::ByteLevel(settings) => {
                if settings.add_prefix_space {
                    steps.push(Self::Prefix { space: ' ', only_first: false });
                }
                if settings.use_regex {
                    steps.push(split(Pattern::regex(GPT2)?, Isolated));
                }
                steps.push(Self::Rewrite(Normalizer::ByteLevel));
            }
            Kind::Metaspace(settings) => {
                let (space, scheme) = (settings.get_replacement(), settings.prepend_scheme);
                if scheme != PrependScheme::Never {
                    steps.push(Self::Prefix { space, only_first: scheme == PrependScheme::First });
                }
                steps.push(Self::Rewrite(Normalizer::Replace(Pattern::Character(' '), space.into())));
                if settings.split {
                    steps.push(split(Pattern::Character(space), MergedWithNext));
                }
            }
            Kind::Split(_) | Kind::Sequence(_) => return Err("a pre_tokenizer lacks its type".into()),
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
            Self::Split { ref pattern, behavior, invert } => {
                let (mut word, mut after_delimiter) = (0..0, false);
                pattern.parts(span.text, |part, is_match| {
                    let is_delimiter = is_match != invert;
                    let joins = match behavior {
                        Isolated | Removed => false,
                        Contiguous => is_delimiter == after_delimiter,
                        MergedWithPrevious => is_delimiter && !after_delimiter,
                        MergedWithNext => after_delimiter && !is_delimiter,
                    };
                    if !joins {
                        pass(span.slice(word.clone()))?;
                        word.start = if behavior == Removed && is_delimiter { part.end } else { part.start };
                    }
                    (word.end, after_delimiter) = (part.end, is_delimiter);
                    Ok(())
                })?;
                pass(span.slice(word))
            }
            Self::Scripts => split_scripts(span, pass),
        }
    }
}

/// The library's table of scripts is private, so it gets the text in pieces. Each comes after the first
/// character of the word so far, which has that word's script.
fn split_scripts(span: Span<'_>, mut pass: impl FnMut(Span<'_>) -> Result<()>) -> Result<()> {
    let (text, mut word, mut start) = (span.text, None, 0);
    while start < text.len() {
        let end = text.ceil_char_boundary(start + PIECE_BYTES);
        let lead = word.map_or("", |word| &text[word..text.ceil_char_boundary(word + 1)]);
        let mut parts = PreTokenizedString::from([lead, &text[start..end]].concat());
        UnicodeScripts.pre_tokenize(&mut parts)?;
        for (_, (at, _), _) in parts.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            let Some(next) = at.checked_sub(lead.len()).map(|at| start + at) else { continue };
            word.replace(next).map_or(Ok(()), |last| pass(span.slice(last..next)))?;
        }
        start = end;
    }
    word.map_or(Ok(()), |last| pass(span.slice(last..text.len())))
}
