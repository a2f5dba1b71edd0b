//! A tool's arguments in a model's own notation: the plans of their JSON, with its strings and punctuation respelled.
//!
//! Whatever is allowed here must be read back as the value that was planned, so a string has neither the marker that
//! would end it nor, where it has no quotes, the look of another type.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::pattern;
use super::plan::{Form, Plan, Scalars};
use crate::text::grammar::constraint::literal;
use crate::text::grammar::lexemes::{EMPTY_TEXT, Lexeme, Lexemes, NOTHING};
use crate::text::grammar::tokens::{Marker, Tokens};
use crate::text::reply::{Kinds, Notation, Parameters, WORDS};

/// Between tags. Some templates have a line end there, and some have none.
const GAP: &str = r#""\n"?"#;
/// The keys that the parser reads back as they are.
const BARE_KEY: &str = r#"[^\s"',\]:}<]([^:}<]*[^\s:}<])?"#;
const TAGGED_KEY: &str = r"[^\s<>]([^\n<>]*[^\s<>])?";

/// A [`Notation`] in one model's tokens.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(in crate::text::grammar) enum Dialect {
    #[default]
    Json,
    Quoted(Marker),
    Tagged {
        /// In Lark: what comes before a key, between it and its value, and after the last value.
        around: [String; 3],
        padding: String,
        value_close: Marker,
    },
}

impl Dialect {
    pub(in crate::text::grammar) fn new(notation: Notation, tokens: &Tokens) -> Self {
        let tags = match notation {
            Notation::Quoted(quote) => return Self::Quoted(tokens.find(quote)),
            Notation::Tagged(tags) => tags,
        };
        let [key_open, key_close, value_open, padding, end] =
            [tags.key[0], tags.key[1], tags.value[0], tags.padding, tags.end].map(|text| tokens.marker(text));
        let value_open = if value_open.is_empty() { value_open } else { format!("{GAP} {value_open}") };
        Self::Tagged {
            around: [
                format!("{GAP} {key_open}"),
                format!("{key_close} {value_open} {padding}"),
                format!("{GAP} {end}"),
            ],
            padding: tags.padding.into(),
            value_close: tokens.find(tags.value[1]),
        }
    }
}

/// The Lark around the parts of a value.
#[derive(Clone, Default)]
pub(super) struct Punctuation {
    pub(super) braces: [String; 2],
    pub(super) before_key: String,
    pub(super) colon: String,
    pub(super) comma: String,
    /// Around [`Scalars::strings`].
    pub(super) quotes: [String; 2],
    pub(super) after_container: String,
}

/// Plans that are ready to be written.
pub(super) struct Spelled {
    pub(super) plans: Vec<Plan>,
    pub(super) root: usize,
    pub(super) punctuation: Vec<Punctuation>,
    /// Otherwise the punctuation has its own white space, since a string's must not be skipped.
    pub(super) is_json: bool,
}

pub(super) fn spell(
    plans: Vec<Plan>,
    dialect: &Dialect,
    parameters: &Parameters,
    lexemes: &mut Lexemes,
) -> Spelled {
    let is_json = matches!(dialect, Dialect::Json);
    let [colon, comma] = [":", ","].map(|sign| if is_json { literal(sign) } else { format!("/{sign} ?/") });
    let punctuation =
        vec![Punctuation { braces: ["{", "}"].map(literal), colon, comma, ..Punctuation::default() }];
    let spelled = Spelled { plans, root: 0, punctuation, is_json };
    let mut speller = Speller { spelled, lexemes, unescaped: HashMap::new(), values: HashMap::new() };
    match dialect {
        Dialect::Json => {}
        Dialect::Quoted(quote) => speller.quote(quote),
        Dialect::Tagged { around, padding, value_close } => {
            speller.tag(around, padding, value_close, parameters)
        }
    }
    speller.spelled
}

struct Speller<'a> {
    spelled: Spelled,
    lexemes: &'a mut Lexemes,
    unescaped: HashMap<Lexeme, Lexeme>,
    /// The plan between a value's tags, by that of its JSON and the kinds that the parser looks for.
    values: HashMap<(usize, Kinds), usize>,
}

impl Speller<'_> {
    fn quote(&mut self, quote: &Marker) {
        self.spelled.punctuation[0].quotes = [quote.lark(), quote.token().unwrap_or_default()];
        let mut plans = std::mem::take(&mut self.spelled.plans);
        self.unescape_all(&plans);
        let impossible = plans.len();
        for plan in &mut plans {
            let mut sets = Vec::new();
            for form in &mut plan.forms {
                self.respell_keys(form, BARE_KEY, impossible);
                match form {
                    // The template sorts them, so that is how the model has learned to write them.
                    Form::Object { named, .. } => {
                        named.sort_by_cached_key(|property| property.key.to_lowercase())
                    }
                    Form::Set { members, .. } => sets.push(members),
                    Form::Array { .. } => {}
                }
            }
            for scalars in sets.iter_mut().flat_map(|members| members.iter_mut()).chain([&mut plan.scalars]) {
                let text = self.text(scalars.strings, quote, NOTHING);
                scalars.strings = self.ended(text, "", quote);
            }
            sets.into_iter().for_each(|members| members.retain(Scalars::is_possible));
        }
        plans.push(Plan::default());
        self.spelled.plans = plans;
    }

    /// Only the arguments themselves have tags. What is nested in them stays JSON, even if it has the root's schema.
    fn tag(&mut self, around: &[String; 3], padding: &str, close: &Marker, parameters: &Parameters) {
        let [before_key, colon, end] = around.clone();
        let after_container =
            format!("{} {}", if padding.is_empty() { String::new() } else { literal(padding) }, close.lark());
        let quotes = [String::new(), close.token().unwrap_or_default()];
        let of_value = Punctuation { quotes, after_container, ..self.spelled.punctuation[0].clone() };
        let of_root =
            Punctuation { braces: [String::new(), end], before_key, colon, ..Punctuation::default() };
        self.spelled.punctuation.extend([of_value, of_root]);

        let plans = std::mem::take(&mut self.spelled.plans);
        self.unescape_all(&plans);
        let (mut root, impossible) = (Plan { punctuation: 2, ..plans[0].clone() }, plans.len());
        self.spelled.plans = plans;
        self.spelled.plans.push(Plan::default());
        for form in &mut root.forms {
            self.respell_keys(form, TAGGED_KEY, impossible);
            let Form::Object { named, others, .. } = form else { continue };
            let named =
                named.iter_mut().map(|property| (&mut property.value, parameters.kinds(&property.key)));
            for (value, kinds) in named.chain(others.iter_mut().map(|(_, value)| (value, parameters.others)))
            {
                *value = self.between_tags(*value, kinds, padding, close);
            }
        }
        self.spelled.root = self.spelled.plans.len();
        self.spelled.plans.push(root);
    }

    fn between_tags(&mut self, value: usize, kinds: Kinds, padding: &str, close: &Marker) -> usize {
        if let Some(&known) = self.values.get(&(value, kinds)) {
            return known;
        }
        let Plan { scalars: Scalars { mut literals, strings }, mut forms, .. } =
            self.spelled.plans[value].clone();
        // Some templates print Python's words, and so do their models.
        let words = WORDS.into_iter().filter(|[json, _]| self.lexemes.matches(literals, json));
        let words = Vec::from_iter(words.map(|[_, python]| python));
        let words = self.lexemes.texts(words);
        literals = self.lexemes.any_of(&[literals, words]);
        let mut text = NOTHING;
        if kinds.has(Kinds::STRING) {
            let others: Vec<_> = kinds.other_regexes().map(|regex| self.lexemes.own(&regex)).collect();
            let others = self.lexemes.any_of(&others);
            text = self.text(strings, close, others);
            literals = self.narrowed(&[literals, others], &[]);
            forms.retain(|form| {
                kinds.has(if matches!(form, Form::Object { .. }) { Kinds::OBJECT } else { Kinds::ARRAY })
            });
        }
        // They are one lexeme, because the lexer cannot go back from a string that started like a number.
        let scalars = self.lexemes.any_of(&[text, literals]);
        let scalars = Scalars { literals: NOTHING, strings: self.ended(scalars, padding, close) };
        self.spelled.plans.push(Plan { scalars, forms, punctuation: 1 });
        *self.values.entry((value, kinds)).or_insert(self.spelled.plans.len() - 1)
    }

    /// All at once, before any lexeme is made that would be mistaken for one of JSON's.
    fn unescape_all(&mut self, plans: &[Plan]) {
        let mut strings = Vec::new();
        for plan in plans {
            strings.push(plan.scalars.strings);
            for form in &plan.forms {
                match form {
                    Form::Set { members, .. } => strings.extend(members.iter().map(|member| member.strings)),
                    Form::Object { others, .. } => strings.extend(others.iter().map(|&(keys, _)| keys)),
                    Form::Array { .. } => {}
                }
            }
        }
        for lexeme in strings {
            self.lexemes.rewrite(
                lexeme,
                (pattern::unescaped_regex, pattern::unescaped_text),
                &mut self.unescaped,
            );
        }
    }

    /// A property whose name the notation cannot hold gets the `impossible` plan.
    fn respell_keys(&mut self, form: &mut Form, regex: &str, impossible: usize) {
        let Form::Object { named, others, .. } = form else { return };
        let writable = self.lexemes.own(regex);
        for property in named {
            property.key = pattern::unescaped_text(&property.key);
            if !self.lexemes.matches(writable, &property.key) {
                property.value = impossible;
            }
        }
        others.retain_mut(|(keys, _)| {
            *keys = self.narrowed(&[self.unescaped[keys], writable], &[]);
            *keys != NOTHING
        });
    }

    /// The contents of these strings, but for those that hold `close` or are `excluded`.
    fn text(&mut self, strings: Lexeme, close: &Marker, excluded: Lexeme) -> Lexeme {
        let closed = self.lexemes.own(&format!("(?s:.*){}(?s:.*)", regex_syntax::escape(&close.text)));
        self.narrowed(&[self.unescaped.get(&strings).copied().unwrap_or(NOTHING)], &[closed, excluded])
    }

    /// A marker that is no token is part of the lexeme, which would otherwise run on into it.
    fn ended(&mut self, text: Lexeme, padding: &str, close: &Marker) -> Lexeme {
        let end = [padding, if close.token().is_some() { "" } else { &close.text }].concat();
        let end = if end.is_empty() { EMPTY_TEXT } else { self.lexemes.texts([end]) };
        self.lexemes.sequence(&[text, end])
    }

    fn narrowed(&mut self, within: &[Lexeme], without: &[Lexeme]) -> Lexeme {
        let lexeme = self.lexemes.all_of(within, without);
        if self.lexemes.is_empty(lexeme) == Some(true) { NOTHING } else { lexeme }
    }
}
