//! A model without weights: it writes what a test tells it to, or whatever its masks allow.

use serde_json::json;

use super::tokens::{added, byte_level, open};
use crate::text::reply::all_markers;
use crate::text::{Constraint, Grammar, GrammarCompiler, Matcher, Thinking, Tokenizer};

/// More than either tokenizer has.
const VOCABULARY: usize = 700;

pub(super) struct Model {
    pub(super) tokenizer: Tokenizer,
    pub(super) compiler: GrammarCompiler,
    ends: Vec<u32>,
}

impl Model {
    pub(super) fn new(tokenizer: Tokenizer, ends: &[u32]) -> Self {
        Self { compiler: GrammarCompiler::new(&tokenizer, VOCABULARY, ends), tokenizer, ends: ends.into() }
    }

    /// It spells markers a byte at a time. One of its end tokens is not special.
    pub(super) fn plain() -> Self {
        Self::new(open(&byte_level()), &[257, 258])
    }

    /// Its markers are special tokens, and some tokens span several of a grammar's lexemes.
    pub(super) fn with_markers() -> Self {
        let mut json = byte_level();
        let markers = all_markers().into_iter().map(|marker| (marker, true));
        let more = markers.chain(["\"}}", "\": {\"", "\n\n", "}\n"].map(|text| (text, false)));
        let more = (259..).zip(more).map(|(id, (text, special))| added(id, text, special));
        json["added_tokens"].as_array_mut().unwrap().extend(more);
        Self::new(open(&json), &[257])
    }

    pub(super) fn grammar(&self, constraint: &Constraint) -> Grammar {
        self.compiler.compile(constraint, Thinking::Off).unwrap()
    }

    pub(super) fn refusal(&self, constraint: &Constraint) -> String {
        self.compiler.compile(constraint, Thinking::Off).unwrap_err().to_string()
    }

    pub(super) fn accepts(&self, grammar: &Grammar, text: &str) -> bool {
        let mut matcher = grammar.matcher();
        let mut mask = allowed(&mut matcher, None);
        for token in self.tokenizer.encode(text, false).unwrap() {
            if !mask.contains(&token) {
                return false;
            }
            mask = allowed(&mut matcher, Some(token));
        }
        self.ends.iter().all(|end| mask.contains(end))
    }

    #[track_caller]
    pub(super) fn check(&self, grammar: &Grammar, good: &[&str], bad: &[&str]) {
        good.iter().for_each(|text| assert!(self.accepts(grammar, text), "{text:?} is refused"));
        bad.iter().for_each(|text| assert!(!self.accepts(grammar, text), "{text:?} is accepted"));
    }

    /// Random allowed tokens, up to an end token.
    pub(super) fn babble(&self, grammar: &Grammar, mut seed: u64) -> Vec<u32> {
        let mut matcher = grammar.matcher();
        let mut tokens = Vec::new();
        loop {
            let mask = allowed(&mut matcher, tokens.last().copied());
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            match mask[(seed >> 33) as usize % mask.len()] {
                token if self.ends.contains(&token) => return tokens,
                token => tokens.push(token),
            }
        }
    }
}

pub(super) fn allowed(matcher: &mut Matcher, previous: Option<u32>) -> Vec<u32> {
    let mut words = [u32::MAX; VOCABULARY.div_ceil(32)];
    matcher.next_mask(previous, &mut words).unwrap();
    (0..words.len() as u32 * 32)
        .filter(|token| words[*token as usize / 32] >> (token % 32) & 1 == 1)
        .collect()
}

#[test]
fn mask_holds_end_tokens_only_at_an_end_and_never_padding() {
    let model = Model::plain();
    let mut matcher = model.grammar(&Constraint::Regex("(?s).+".into())).matcher();
    let first = allowed(&mut matcher, None);
    assert!(first.contains(&256) && first.iter().all(|&token| token <= 256), "{first:?}");
    assert_eq!(allowed(&mut matcher, Some(first[0])), [first, vec![257, 258]].concat());
    // A request that ignores its end tokens goes on asking.
    assert_eq!([258, 257].map(|end| allowed(&mut matcher, Some(end))), [[257, 258]; 2]);
}

#[test]
fn token_outside_the_mask_is_an_error_from_then_on() {
    let mut matcher = Model::plain().grammar(&Constraint::JsonObject).matcher();
    let opening = allowed(&mut matcher, None)[0];
    for token in [256, opening] {
        assert!(matcher.next_mask(Some(token), &mut [0; 32]).is_err());
    }
}

#[test]
fn sentencepiece_model_writes_spaces_and_bytes() {
    let model = Model::new(open(&super::tokens::sentencepiece()), &[0]);
    let grammar = model.grammar(&Constraint::Choice(vec!["x Hi 世".into()]));
    let replies: Vec<_> = (0..32).map(|seed| model.babble(&grammar, seed)).collect();
    assert!(replies.iter().all(|tokens| model.tokenizer.decode(tokens, true) == "x Hi 世"));
    assert!(replies.iter().any(|tokens| tokens.contains(&260)), "none has the token of a space and H");
}

#[test]
fn model_without_an_end_token_is_refused() {
    assert!(Model::new(open(&byte_level()), &[]).refusal(&Constraint::JsonObject).contains("no end token"));
}

#[test]
fn only_the_same_constraint_comes_from_the_cache() {
    let model = Model::plain();
    let grammar = |properties| model.grammar(&Constraint::JsonSchema(json!({"properties": properties})));
    assert_eq!(grammar(json!({"a": {}, "b": {}})), grammar(json!({"a": {}, "b": {}})));
    assert_ne!(grammar(json!({"a": {}, "b": {}})), grammar(json!({"b": {}, "a": {}})));
}

#[test]
#[ignore = "spends a reply's whole limit on work"]
fn lexer_that_never_stops_growing_ends_its_reply() {
    let model = Model::plain();
    let mut matcher = model.grammar(&Constraint::Regex("([a-z]+ ?){1,1000}(?s).*e.{3000}".into())).matcher();
    let tokens = model.tokenizer.encode("the tree ", false).unwrap();
    let mut previous = [None].into_iter().chain(tokens.into_iter().cycle().take(100_000).map(Some));
    let error = previous.find_map(|token| matcher.next_mask(token, &mut [0; 32]).err()).unwrap();
    assert!(error.to_string().contains("limit of 100000000 steps"), "{error}");
}
