//! Regular languages with intersection and complement, kept both as derivre's expressions, which
//! answer questions about them, and as Lark's terminals, which llguidance reads.

use std::collections::{BTreeSet, HashMap};

use llguidance::derivre::raw::{DerivCache, ExprSet, RelevanceCache};
use llguidance::derivre::{AlphabetInfo, ExprRef};

use super::constraint::literal;

/// The work that one proof of emptiness may take, in derivre's units: some tens of milliseconds.
const FUEL: u64 = 1_000_000;

/// A language in a [`Lexemes`].
pub(super) type Lexeme = ExprRef;

pub(super) const EMPTY_TEXT: Lexeme = ExprRef::EMPTY_STRING;
pub(super) const NOTHING: Lexeme = ExprRef::NO_MATCH;

/// How many of something there may be.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Count {
    pub(super) min: usize,
    pub(super) max: Option<usize>,
}

impl Count {
    pub(super) fn allows(self, count: usize) -> bool {
        self.min <= count && self.max.is_none_or(|max| count <= max)
    }

    pub(super) fn is_empty(self) -> bool {
        !self.allows(self.min)
    }

    pub(super) fn and(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    /// What remains once there are `count`.
    pub(super) fn after(self, count: usize) -> Self {
        Self { min: self.min.saturating_sub(count), max: self.max.map(|max| max.saturating_sub(count)) }
    }

    /// As it follows an item in Lark or in a regular expression.
    pub(super) fn suffix(self) -> String {
        format!("{{{},{}}}", self.min, self.max.map(|max| max.to_string()).unwrap_or_default())
    }
}

/// How a language is made from others.
#[derive(Clone)]
enum Definition {
    Regex(String),
    Texts(Vec<String>),
    Sequence(Vec<Lexeme>),
    AnyOf(Vec<Lexeme>),
    AllOf(Vec<Lexeme>),
    Not(Lexeme),
    Repeat(Lexeme, Count),
}

impl Definition {
    fn parts(&self) -> &[Lexeme] {
        match self {
            Self::Regex(_) | Self::Texts(_) => &[],
            Self::Sequence(parts) | Self::AnyOf(parts) | Self::AllOf(parts) => parts,
            Self::Not(part) | Self::Repeat(part, _) => std::slice::from_ref(part),
        }
    }

    fn lark(&self) -> String {
        let joined = |sign| self.parts().iter().map(|&part| name(part)).collect::<Vec<_>>().join(sign);
        match self {
            Self::Regex(regex) => format!("/{}/", llguidance::regex_to_lark(regex, "")),
            Self::Texts(texts) if texts.is_empty() => r#""a" & "b""#.into(),
            Self::Texts(texts) => texts.iter().map(|text| literal(text)).collect::<Vec<_>>().join("|"),
            Self::Sequence(_) => joined(" "),
            Self::AnyOf(_) => joined(" | "),
            Self::AllOf(_) => joined(" & "),
            Self::Not(part) => format!("~{}", name(*part)),
            Self::Repeat(part, count) => name(*part) + &count.suffix(),
        }
    }
}

/// Turns a regular expression, or a text, into another.
type Rewriter = fn(&str) -> String;

pub(super) struct Lexemes {
    set: ExprSet,
    relevance: RelevanceCache,
    derivatives: DerivCache,
    definitions: HashMap<Lexeme, Definition>,
    regexes: HashMap<String, Lexeme>,
}

/// What Lark calls it.
pub(super) fn name(lexeme: Lexeme) -> String {
    format!("T{}", lexeme.as_u32())
}

impl Lexemes {
    pub(super) fn new() -> Self {
        let constants = [(EMPTY_TEXT, vec![String::new()]), (NOTHING, Vec::new())];
        // This is the one way to a set that does not merge the prefixes of alternatives. derivre can
        // panic if it merges those of derivatives.
        let (_, set, _) = AlphabetInfo::from_exprset(ExprSet::new(256), &[EMPTY_TEXT]);
        Self {
            set,
            relevance: RelevanceCache::new(),
            derivatives: DerivCache::new(),
            definitions: constants.map(|(lexeme, texts)| (lexeme, Definition::Texts(texts))).into(),
            regexes: HashMap::new(),
        }
    }

    pub(super) fn regex(&mut self, regex: &str) -> Result<Lexeme, String> {
        if let Some(&known) = self.regexes.get(regex) {
            return Ok(known);
        }
        let parsed = self.set.parse_expr(regex_syntax::Parser::new(), regex, false);
        let lexeme = parsed.map_err(|error| error.to_string())?;
        self.regexes.insert(regex.into(), lexeme);
        Ok(self.define(lexeme, Definition::Regex(regex.into())))
    }

    /// For a regular expression that no caller's text is part of.
    pub(super) fn own(&mut self, regex: &str) -> Lexeme {
        self.regex(regex).expect("the expression is valid")
    }

    pub(super) fn texts(&mut self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> Lexeme {
        let (mut parts, spelled): (Vec<_>, Vec<_>) = texts
            .into_iter()
            .map(|text| (self.set.mk_literal(text.as_ref()), text.as_ref().to_owned()))
            .unzip();
        let lexeme = self.set.mk_or(&mut parts);
        self.define(lexeme, Definition::Texts(spelled))
    }

    pub(super) fn sequence(&mut self, parts: &[Lexeme]) -> Lexeme {
        // derivre flattens all but the last part, and panics on equal alternatives that are nested
        // differently, such as `"a" "b" | "ab"`.
        let parts = [parts, &[EMPTY_TEXT]].concat();
        let lexeme = self.set.mk_concat_vec(&parts);
        self.define(lexeme, Definition::Sequence(parts))
    }

    pub(super) fn any_of(&mut self, parts: &[Lexeme]) -> Lexeme {
        let lexeme = self.set.mk_or(&mut parts.to_vec());
        self.define(lexeme, Definition::AnyOf(parts.into()))
    }

    /// What is in all of `within`, which has at least one, and in none of `without`.
    pub(super) fn all_of(&mut self, within: &[Lexeme], without: &[Lexeme]) -> Lexeme {
        let mut parts = within.to_vec();
        if !without.is_empty() {
            let excluded = self.any_of(without);
            parts.push(self.not(excluded));
        }
        let lexeme = self.set.mk_and(&mut parts.clone());
        self.define(lexeme, Definition::AllOf(parts))
    }

    fn not(&mut self, excluded: Lexeme) -> Lexeme {
        let others = self.set.mk_not(excluded);
        self.define(others, Definition::Not(excluded))
    }

    pub(super) fn repeat(&mut self, part: Lexeme, count: Count) -> Lexeme {
        if count.is_empty() {
            return NOTHING;
        }
        let lexeme = self.set.mk_repeat(part, count.min as u32, count.max.map_or(u32::MAX, |max| max as u32));
        self.define(lexeme, Definition::Repeat(part, count))
    }

    /// The language that is made in the same way from other regular expressions and texts. `done` has those so far.
    pub(super) fn rewrite(
        &mut self,
        lexeme: Lexeme,
        with: (Rewriter, Rewriter),
        done: &mut HashMap<Lexeme, Lexeme>,
    ) -> Lexeme {
        if let Some(&known) = done.get(&lexeme) {
            return known;
        }
        let definition = self.definitions[&lexeme].clone();
        let parts: Vec<_> = definition.parts().iter().map(|&part| self.rewrite(part, with, done)).collect();
        let rewritten = match definition {
            Definition::Regex(regex) => self.own(&with.0(&regex)),
            Definition::Texts(texts) => self.texts(texts.iter().map(|text| with.1(text))),
            Definition::Sequence(_) => self.sequence(&parts),
            Definition::AnyOf(_) => self.any_of(&parts),
            Definition::AllOf(_) => self.all_of(&parts, &[]),
            Definition::Not(_) => self.not(parts[0]),
            Definition::Repeat(_, count) => self.repeat(parts[0], count),
        };
        done.insert(lexeme, rewritten);
        rewritten
    }

    /// The first definition stands, so none can lead back to itself.
    fn define(&mut self, lexeme: Lexeme, definition: Definition) -> Lexeme {
        self.definitions.entry(lexeme).or_insert(definition);
        lexeme
    }

    /// `None` if that takes too long to find out.
    pub(super) fn is_empty(&mut self, lexeme: Lexeme) -> Option<bool> {
        self.relevance.is_non_empty_limited(&mut self.set, lexeme, FUEL).ok().map(|is_used| !is_used)
    }

    pub(super) fn matches(&mut self, lexeme: Lexeme, text: &str) -> bool {
        let rest =
            text.bytes().fold(lexeme, |rest, byte| self.derivatives.derivative(&mut self.set, rest, byte));
        self.set.is_nullable(rest)
    }

    pub(super) fn first_bytes(&mut self, lexeme: Lexeme) -> ByteSet {
        let mut bytes = ByteSet::default();
        for byte in 0..=u8::MAX {
            if self.derivatives.derivative(&mut self.set, lexeme, byte) != NOTHING {
                bytes[usize::from(byte / 32)] |= 1 << (byte % 32);
            }
        }
        bytes
    }

    /// Whether a text of `long` may start with a text of `short`, not empty, and one of `next`.
    pub(super) fn may_run_past(&mut self, long: Lexeme, short: Lexeme, next: &ByteSet) -> bool {
        let short = self.set.mk_and(&mut vec![short, ExprRef::NON_EMPTY_BYTE_STRING]);
        let next = self.set.mk_byte_set(next);
        let longer = self.set.mk_concat_vec(&[short, next, ExprRef::ANY_BYTE_STRING]);
        let both = self.set.mk_and(&mut vec![long, longer]);
        self.is_empty(both) != Some(true)
    }

    pub(super) fn is_too_tangled(&self) -> bool {
        super::lexer_cost::is_too_high(&self.set)
    }

    /// The work done so far, in derivre's units.
    pub(super) fn cost(&self) -> u64 {
        self.set.cost()
    }

    /// The lines that define these in Lark.
    pub(super) fn definitions(&self, mut wanted: Vec<Lexeme>) -> Vec<String> {
        let (mut seen, mut lines) = (BTreeSet::new(), Vec::new());
        while let Some(lexeme) = wanted.pop() {
            if seen.insert(lexeme) {
                let definition = &self.definitions[&lexeme];
                lines.push(format!("{}: {}", name(lexeme), definition.lark()));
                wanted.extend(definition.parts());
            }
        }
        lines
    }
}

/// Byte `b` is bit `b % 32` of word `b / 32`.
pub(super) type ByteSet = [u32; 8];
