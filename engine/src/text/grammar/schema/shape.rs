//! Sets of JSON values of one kind, and the schemas that their items and properties must meet.

use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

use super::logic::Expander;
use super::nodes::{NEVER, Node, ROOT};
use super::{numbers, pattern};
use crate::text::grammar::lexemes::{Count, Lexeme, Lexemes};

static LITERALS: [Value; 3] = [Value::Null, Value::Bool(true), Value::Bool(false)];

/// A schema that a value must meet, or must fail.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Term {
    pub(super) node: Node,
    pub(super) holds: bool,
}

impl Term {
    pub(super) fn meets(node: Node) -> Self {
        Self { node, holds: true }
    }

    pub(super) fn fails(node: Node) -> Self {
        Self { node, holds: false }
    }
}

/// Values that are neither arrays nor objects, by the one text that equal values share.
pub(super) type Values<'a> = Rc<IndexMap<String, &'a Value>>;

#[derive(Clone)]
pub(super) enum Shape<'a> {
    Values(Values<'a>),
    Scalar(Scalar),
    Array(Array),
    Object(Object<'a>),
}

/// Strings or numbers, as languages of their JSON.
#[derive(Clone, Default)]
pub(super) struct Scalar {
    pub(super) is_string: bool,
    pub(super) within: Vec<Lexeme>,
    pub(super) without: Vec<Lexeme>,
    /// Of a string. It is no part of `within`, since llguidance's fast path knows only one repetition.
    pub(super) length: Count,
    /// Whether a number could stop meeting it when a client rounds it to a double.
    pub(super) is_sharp: bool,
}

#[derive(Clone, Default)]
pub(super) struct Array {
    /// The schemas whose `items` and `prefixItems` apply.
    pub(super) sources: Vec<Node>,
    pub(super) demands: Vec<(usize, Term)>,
    pub(super) count: Count,
    /// The schema that asks for `uniqueItems`.
    pub(super) unique: Option<Node>,
}

#[derive(Clone, Default)]
pub(super) struct Object<'a> {
    /// The schemas whose `properties`, `patternProperties` and `additionalProperties` apply.
    pub(super) sources: Vec<Node>,
    pub(super) required: IndexSet<&'a str>,
    pub(super) demands: Vec<(&'a str, Term)>,
    /// From `propertyNames`.
    pub(super) names: Vec<Term>,
    pub(super) count: Count,
    /// The schema that last raised the least count.
    pub(super) counted_by: Node,
}

impl Shape<'_> {
    /// Every value.
    pub(super) fn all() -> Vec<Self> {
        vec![
            Self::Values(Rc::new(LITERALS.iter().map(|value| (value.to_string(), value)).collect())),
            Self::Scalar(Scalar::default()),
            Self::Scalar(Scalar::string()),
            Self::Array(Array::default()),
            Self::Object(Object::default()),
        ]
    }

    /// About what a copy costs.
    pub(super) fn size(&self) -> usize {
        1 + match self {
            Self::Values(_) => 0,
            Self::Scalar(scalar) => scalar.within.len() + scalar.without.len(),
            Self::Array(array) => array.sources.len() + array.demands.len(),
            Self::Object(object) => object.sources.len() + object.required.len() + object.demands.len(),
        }
    }
}

impl Scalar {
    pub(super) fn string() -> Self {
        Self { is_string: true, ..Self::default() }
    }

    pub(super) fn and(mut self, other: &Self) -> Self {
        self.within.extend(&other.within);
        self.without.extend(&other.without);
        Self { length: self.length.and(other.length), is_sharp: self.is_sharp || other.is_sharp, ..self }
    }

    pub(super) fn is_kind_of(&self, value: &Value) -> bool {
        if self.is_string { value.is_string() } else { value.is_number() }
    }

    /// `text` is the value's key in [`Values`].
    pub(super) fn admits(&self, text: &str, value: &Value, lexemes: &mut Lexemes) -> bool {
        self.is_kind_of(value)
            && value.as_str().is_none_or(|string| self.length.allows(string.chars().count()))
            && self.within.iter().all(|&lexeme| lexemes.matches(lexeme, text))
            && !self.without.iter().any(|&lexeme| lexemes.matches(lexeme, text))
    }

    pub(super) fn lexeme(&self, lexemes: &mut Lexemes) -> Lexeme {
        let mut within = self.within.clone();
        if !self.is_string {
            let is_free = within.is_empty() && self.without.is_empty();
            within.push(numbers::spellings(is_free, self.is_sharp, lexemes));
        } else if within.is_empty() || self.length != Count::default() {
            within.push(pattern::strings(self.length, lexemes));
        }
        lexemes.all_of(&within, &self.without)
    }
}

impl<'a> Object<'a> {
    pub(super) fn with(&self, name: &'a str) -> Self {
        let mut object = self.clone();
        object.required.insert(name);
        object
    }

    pub(super) fn without(&self, name: &'a str) -> Option<Self> {
        let mut object = (!self.required.contains(name)).then(|| self.clone())?;
        object.demands.push((name, Term::meets(NEVER)));
        Some(object)
    }
}

impl<'a> Expander<'a> {
    /// The schemas of an array's first items, and that of the rest.
    pub(super) fn items(&self, source: Node) -> (&'a [Value], Option<&'a Value>) {
        let schema = self.nodes.value(source);
        match (schema, &schema["prefixItems"], &schema["items"]) {
            (Value::Array(items), ..) => (items, None),
            (_, _, Value::Array(first)) => (first, schema.get("additionalItems")),
            (_, Value::Array(first), _) => (first, schema.get("items")),
            _ => (&[], schema.get("items")),
        }
    }

    pub(super) fn item_schema(&mut self, source: Node, index: usize) -> Result<Option<Node>, String> {
        let (first, rest) = self.items(source);
        first.get(index).or(rest).map(|schema| self.nodes.child(source, schema, None)).transpose()
    }

    /// The index from which all items have the same terms.
    pub(super) fn prefix_length(&self, array: &Array) -> usize {
        let lengths = array.sources.iter().map(|&source| self.items(source).0.len());
        lengths.chain(array.demands.iter().map(|(index, _)| index + 1)).max().unwrap_or(0)
    }

    pub(super) fn item_terms(&mut self, array: &Array, index: usize) -> Result<Vec<Term>, String> {
        let mut terms = Vec::new();
        for &source in &array.sources {
            terms.extend(self.item_schema(source, index)?.map(Term::meets));
        }
        terms.extend(array.demands.iter().filter(|(at, _)| *at == index).map(|(_, term)| term));
        self.spend(array.sources.len() + array.demands.len())?;
        Ok(terms)
    }

    pub(super) fn listed(&self, source: Node) -> Option<&'a serde_json::Map<String, Value>> {
        let schema = self.nodes.value(source);
        if self.nodes.is_constant(source) { schema.as_object() } else { schema["properties"].as_object() }
    }

    /// The keys that each of `patternProperties` matches, and its schema.
    pub(super) fn patterns(&mut self, source: Node) -> Result<Vec<(Lexeme, Node)>, String> {
        let mut patterns = Vec::new();
        let schemas = self.nodes.value(source)["patternProperties"].as_object();
        for (pattern, schema) in schemas.filter(|_| !self.nodes.is_constant(source)).into_iter().flatten() {
            match self.pattern(pattern) {
                Ok(keys) => patterns.push((keys, self.nodes.child(source, schema, None)?)),
                Err(reason) => self.pass_over(source, "patternProperties", &reason)?,
            }
        }
        self.spend(patterns.len())?;
        Ok(patterns)
    }

    pub(super) fn additional(&mut self, source: Node) -> Result<Option<Node>, String> {
        if self.nodes.is_constant(source) {
            return Ok(Some(NEVER));
        }
        let schema = self.nodes.value(source);
        let patterns = schema["patternProperties"].as_object();
        // Without one of the patterns, nobody can tell which properties are additional.
        if patterns.is_some_and(|patterns| patterns.keys().any(|pattern| self.pattern(pattern).is_err())) {
            return Ok(None);
        }
        schema.get("additionalProperties").map(|schema| self.nodes.child(source, schema, None)).transpose()
    }

    pub(super) fn property_schemas(&mut self, source: Node, name: &'a str) -> Result<Vec<Node>, String> {
        let listed = self.listed(source).and_then(|listed| listed.get(name));
        let mut nodes =
            Vec::from_iter(listed.map(|it| self.nodes.child(source, it, Some(name))).transpose()?);
        for (keys, node) in self.patterns(source)? {
            nodes.extend(self.lexemes.matches(keys, &Value::from(name).to_string()).then_some(node));
        }
        if nodes.is_empty() {
            nodes.extend(self.additional(source)?);
        }
        Ok(nodes)
    }

    pub(super) fn property_terms(&mut self, object: &Object<'a>, name: &'a str) -> Result<Vec<Term>, String> {
        let mut terms = Vec::new();
        for &source in &object.sources {
            terms.extend(self.property_schemas(source, name)?.into_iter().map(Term::meets));
        }
        terms.extend(object.demands.iter().filter(|(of, _)| *of == name).map(|(_, term)| term));
        self.spend(object.sources.len() + object.demands.len())?;
        Ok(terms)
    }

    /// The properties that any of its schemas names, in their order.
    pub(super) fn named(&self, object: &Object<'a>) -> IndexSet<&'a str> {
        let listed = object.sources.iter().filter_map(|&source| self.listed(source)).flatten();
        let demanded = object.demands.iter().map(|(name, _)| name);
        listed.map(|(name, _)| name.as_str()).chain(object.required.iter().chain(demanded).copied()).collect()
    }

    /// Whether a model is kept to the properties that are listed, as in vLLM and SGLang, although the
    /// schemas may allow others. It is unless they ask for others.
    pub(super) fn is_closed(&self, object: &Object<'a>) -> bool {
        let is_of_tool = |source| source == ROOT && self.nodes.is_of_tool;
        let lists =
            |&source: &Node| self.listed(source).is_some_and(|it| !it.is_empty() || is_of_tool(source));
        let opens = |&source: &Node| {
            !self.nodes.is_constant(source)
                && self.nodes.value(source).get("additionalProperties").is_some_and(|others| others != false)
        };
        object.sources.iter().any(lists)
            && !object.sources.iter().any(opens)
            && object.names.is_empty()
            && (object.count.min == 0 || object.count.min <= self.named(object).len())
    }
}
