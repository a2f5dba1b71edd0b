//! Text to ids, in the tokenizers library's stages and with its results: added tokens, the normalizer,
//! normalized added tokens, the pre-tokenizer, the model. Each stage passes its parts on one at a time,
//! so the memory that a text takes is a small multiple of its size.

use std::collections::HashSet;
use std::ops::Range;

use everyarch_backend_api::TokenId;
use tokenizers::{Model as _, ModelWrapper, Result};

use super::added::{AddedTokens, Finder, Part};
use super::bpe::{Bpe, Window};
use super::definition::{Definition, Model};
use super::normalizer::Normalizer;
use super::pre_tokenizer::PreTokenizer;
use super::span::{Rewritten, Span};
use super::unigram::Unigram;
use crate::text::token_config::AddedToken;

pub(super) struct Encoding {
    pub(super) ids: Vec<TokenId>,
    /// Each token's first byte in the prompt, if that is wanted.
    pub(super) starts: Option<Vec<usize>>,
}

impl Encoding {
    pub(super) fn push(&mut self, id: TokenId, span: Span<'_>, at: usize) {
        self.ids.push(id);
        if let Some(starts) = &mut self.starts {
            starts.push(span.origin(at));
        }
    }

    pub(super) fn truncate(&mut self, length: usize) {
        self.ids.truncate(length);
        if let Some(starts) = &mut self.starts {
            starts.truncate(length);
        }
    }
}

enum WordModel {
    Bpe(Box<Bpe>),
    Unigram(Box<Unigram>),
    Other(Box<ModelWrapper>),
}

pub(super) struct Encoder {
    raw_tokens: Finder,
    normalizer: Vec<Normalizer>,
    normalized_tokens: Finder,
    pre_tokenizer: Vec<PreTokenizer>,
    model: WordModel,
    /// The model's own tokens that are markup, such as SentencePiece's user-defined pieces.
    markup: Finder,
    controls: HashSet<TokenId, ahash::RandomState>,
    pub(super) control_tokens: Vec<String>,
}

impl Encoder {
    /// With `split_special_tokens`, no special token is looked for.
    pub(super) fn new(
        definition: Definition,
        added: &AddedTokens,
        split_special_tokens: bool,
    ) -> Result<Self> {
        let (mut normalizer, mut pre_tokenizer) = (Vec::new(), Vec::new());
        Normalizer::parse(&definition.normalizer, &mut normalizer)?;
        PreTokenizer::parse(&definition.pre_tokenizer, &mut pre_tokenizer)?;
        let piece = |text: &String| {
            Some((definition.model.id(text)?, AddedToken { content: text.clone(), ..AddedToken::default() }))
        };
        let pieces = definition.user_defined.iter().filter(|text| added.id(text).is_none()).filter_map(piece);
        let markup: Vec<_> = pieces.filter(|(_, token)| token.is_control()).collect();
        let all = added.tokens.iter().chain(markup.iter().map(|(id, token)| (id, token)));
        let (controls, control_tokens): (HashSet<_, _>, _) = all
            .filter(|(_, token)| token.is_control())
            .map(|(&id, token)| (id, token.content.clone()))
            .unzip();
        let model = match definition.model {
            Model::Bpe(bpe) => {
                let spelling =
                    pre_tokenizer.pop_if(|last| matches!(last, PreTokenizer::Rewrite(Normalizer::ByteLevel)));
                WordModel::Bpe(Bpe::new(&bpe, spelling.is_some())?.into())
            }
            Model::Unigram(unigram, ids) => WordModel::Unigram(Unigram::new(&unigram, &ids)?.into()),
            Model::Other(model) => WordModel::Other(model),
        };
        let (mut raw, mut normalized) = (Vec::new(), Vec::new());
        for (&id, token) in added.tokens.iter().filter(|(_, token)| !(split_special_tokens && token.special))
        {
            if token.normalized.unwrap_or(!token.special) {
                let rewritten = Normalizer::run(&normalizer, Span::new(&token.content, false))?;
                let content = rewritten.as_ref().map_or(&*token.content, |text| text.span().text).into();
                normalized.push((id, AddedToken { content, ..*token }));
            } else {
                raw.push((id, token.clone()));
            }
        }
        Ok(Self {
            raw_tokens: Finder::new(raw)?,
            normalizer,
            normalized_tokens: Finder::new(normalized)?,
            pre_tokenizer,
            model,
            markup: Finder::new(markup)?,
            controls,
            control_tokens,
        })
    }

    /// Appends the tokens of `text`, with no control token for any byte in the sorted ranges `literal`.
    pub(super) fn encode(&self, text: &str, literal: &[Range<usize>], out: &mut Encoding) -> Result<()> {
        let is_guarded = |id| !literal.is_empty() && self.controls.contains(&id);
        let allows = |id, place: Range<usize>| !(is_guarded(id) && overlaps(literal, place));
        let mut window = Window::default();
        let prompt = Span::new(text, out.starts.is_some() || !literal.is_empty());
        self.split(prompt, &allows, |part| match part {
            Part::Token(id, span, _) => {
                out.push(id, span, 0);
                Ok(())
            }
            Part::Text(span) => PreTokenizer::run(&self.pre_tokenizer, span, &mut |word| {
                let allows = |id, bytes| !(is_guarded(id) && overlaps(literal, word.origins(bytes)));
                match &self.model {
                    WordModel::Bpe(bpe) => bpe.encode(word, allows, &mut window, out),
                    WordModel::Unigram(unigram) => unigram.encode(word, allows, out)?,
                    WordModel::Other(model) => encode_with(model, word, allows, out)?,
                }
                Ok(())
            }),
        })
    }

    /// The bytes of `text` that spell control tokens, as they are or once they are normalized.
    pub(super) fn find_controls(&self, text: &str) -> Result<Vec<Range<usize>>> {
        let mut found = Vec::new();
        let is_control = |id, _| self.controls.contains(&id);
        let mut note = |part: Part<'_>| {
            if let Part::Token(_, _, place) = part {
                let after = found.last().map_or(0, |last: &Range<usize>| last.end);
                found.push(place.start.max(after)..text.ceil_char_boundary(place.end).max(after));
            }
            Ok(())
        };
        self.split(Span::new(text, true), &is_control, |part| match part {
            Part::Text(span) => self.markup.split(span, &is_control, &mut note),
            token @ Part::Token(..) => note(token),
        })?;
        Ok(found)
    }

    /// Gives `emit` the added tokens, and the normalized text between them.
    fn split(
        &self,
        prompt: Span<'_>,
        allows: &impl Fn(TokenId, Range<usize>) -> bool,
        mut emit: impl FnMut(Part<'_>) -> Result<()>,
    ) -> Result<()> {
        self.raw_tokens.split(prompt, allows, |part| {
            let Part::Text(span) = part else { return emit(part) };
            let rewritten = Normalizer::run(&self.normalizer, span)?;
            self.normalized_tokens.split(rewritten.as_ref().map_or(span, Rewritten::span), allows, &mut emit)
        })
    }
}

fn overlaps(sorted: &[Range<usize>], place: Range<usize>) -> bool {
    let later = &sorted[sorted.partition_point(|range| range.end <= place.start)..];
    later.iter().take_while(|range| range.start < place.end).any(|range| !range.is_empty())
}

/// Appends the library's tokens for `word`, but spells one that `allows` refuses a character at a time.
fn encode_with(
    model: &ModelWrapper,
    word: Span<'_>,
    allows: impl Fn(TokenId, Range<usize>) -> bool,
    out: &mut Encoding,
) -> Result<()> {
    for token in model.tokenize(word.text)? {
        let (start, end) = token.offsets;
        match word.text.get(start..end).filter(|_| !allows(token.id, start..end)) {
            None => out.push(token.id, word, start),
            Some(text) => {
                for (at, character) in text.match_indices(|_: char| true) {
                    model.tokenize(character)?.iter().for_each(|token| out.push(token.id, word, start + at));
                }
            }
        }
    }
    Ok(())
}
