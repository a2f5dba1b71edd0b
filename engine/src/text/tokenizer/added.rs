//! Added tokens: which a checkpoint has, and finding them in text.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, Input, Match, MatchKind};
use everyarch_backend_api::TokenId;
use fancy_regex::Regex;
use tokenizers::Result;

use super::definition::Definition;
use super::span::Span;
use crate::text::Error;
use crate::text::token_config::{AddedToken, Class, TokenConfig};

/// The tokens that transformers adds to a model's vocabulary, in its order and with its ids.
pub(super) struct AddedTokens {
    pub(super) tokens: BTreeMap<TokenId, AddedToken>,
    ids: HashMap<String, TokenId>,
}

impl AddedTokens {
    pub(super) fn new(definition: &Definition, config: &TokenConfig) -> std::result::Result<Self, Error> {
        let mut this = Self { tokens: BTreeMap::new(), ids: HashMap::new() };
        if config.class == Class::Generic {
            definition.added_tokens.iter().for_each(|listed| this.add(listed.token.clone(), definition));
        }
        let named: Vec<_> = config.named_tokens().collect();
        for mut token in config.added_tokens(&definition.added_tokens)?.into_values() {
            if this.id(&token.content).map(|id| &this.tokens[&id]) != Some(&token) {
                token.special |= named.iter().any(|named| named.content == token.content);
                if definition.has_raw_tokens {
                    token.normalized = Some(false);
                }
                this.add(token, definition);
            }
        }
        for token in named.into_iter().chain(config.extra_tokens(definition.pieces.as_deref())) {
            if config.class == Class::Qwen2 {
                this.add(AddedToken::special(token.content), definition);
            } else if this.id(&token.content).is_none() {
                this.add(token, definition);
            }
        }
        Ok(this)
    }

    /// The id that a file gives a token only orders it. It gets the id that its text has, or the next free one.
    fn add(&mut self, token: AddedToken, definition: &Definition) {
        if token.content.is_empty() {
            return;
        }
        let after_last = self.tokens.last_key_value().map_or(0, |(&id, _)| id.saturating_add(1));
        let known = self.id(&token.content).or_else(|| definition.model.id(&token.content));
        let id = known.unwrap_or(after_last.max(definition.model.size()));
        self.ids.insert(token.content.clone(), id);
        self.tokens.insert(id, token);
    }

    pub(super) fn id(&self, text: &str) -> Option<TokenId> {
        self.ids.get(text).copied()
    }
}

/// A part of a text that a [`Finder`] has cut up.
pub(super) enum Part<'a> {
    Text(Span<'a>),
    /// A token, with the white space that it takes in, and where its own text is in the prompt.
    Token(TokenId, Span<'a>, Range<usize>),
}

/// Finds the longest added token at the first place where there is any.
pub(super) struct Finder {
    automaton: AhoCorasick,
    /// By pattern.
    tokens: Vec<(TokenId, AddedToken)>,
}

impl Finder {
    /// Each token's `content` is what to look for.
    pub(super) fn new(mut tokens: Vec<(TokenId, AddedToken)>) -> Result<Self> {
        tokens.retain(|(_, token)| !token.content.is_empty());
        let patterns = tokens.iter().map(|(_, token)| &token.content);
        let automaton = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(patterns);
        Ok(Self { automaton: automaton.map_err(|error| error.to_string())?, tokens })
    }

    /// Gives `emit` all of `span`. A token that `allows` refuses for those bytes of the prompt stays text.
    pub(super) fn split<'a>(
        &self,
        span: Span<'a>,
        allows: &impl Fn(TokenId, Range<usize>) -> bool,
        mut emit: impl FnMut(Part<'a>) -> Result<()>,
    ) -> Result<()> {
        let text = span.text;
        let (mut from, mut done) = (0, 0);
        while let Some(longest) = self.find(text, from..text.len()) {
            let shorter = |found: &Match| {
                self.find(text, found.start()..found.end() - 1).filter(|next| next.start() == found.start())
            };
            let allowed = std::iter::successors(Some(longest), shorter)
                .find(|found| allows(self.tokens[found.pattern()].0, own_text(span, found)));
            let Some(found) = allowed else {
                from = longest.start() + 1;
                continue;
            };
            from = found.end();
            let ((id, token), Range { mut start, mut end }) = (&self.tokens[found.pattern()], found.range());
            if token.single_word && touches_word(text, found.range())? {
                continue;
            }
            if token.lstrip && done < start {
                start = done + text[done..start].trim_end().len();
            }
            if token.rstrip {
                end = text.len() - text[end.max(done)..].trim_start().len();
            }
            if done < start {
                emit(Part::Text(span.slice(done..start)))?;
            }
            emit(Part::Token(*id, span.slice(start..end), own_text(span, &found)))?;
            done = end;
        }
        emit(Part::Text(span.slice(done..text.len())))
    }

    fn find(&self, text: &str, within: Range<usize>) -> Option<Match> {
        self.automaton.find(Input::new(text).range(within))
    }
}

/// A normalizer may put a space before a token's text, which then matches the end of what came before.
fn own_text(span: Span<'_>, found: &Match) -> Range<usize> {
    let own = span.text[found.range()].trim_start_matches([' ', '▁']).len();
    span.origins(if own == 0 { found.range() } else { found.end() - own..found.end() })
}

fn touches_word(text: &str, range: Range<usize>) -> Result<bool> {
    static WORD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w").expect("the pattern is valid"));
    let neighbours = [text[..range.start].chars().next_back(), text[range.end..].chars().next()];
    Ok(WORD.is_match(&String::from_iter(neighbours.into_iter().flatten()))?)
}
