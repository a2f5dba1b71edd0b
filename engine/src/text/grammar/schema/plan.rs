//! Every kind of value that a reply can hold, found by expanding shapes' children until none is new.

use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

use super::logic::Expander;
use super::nodes::{Node, ROOT};
use super::shape::{Array, Object, Scalar, Shape, Term};
use crate::text::grammar::lexemes::{Count, Lexeme, NOTHING};

/// A rule's parameter has a bit for each member of a set, and Lark counts to 63 of them.
const MAX_SET: usize = 63;

/// The ways to write a value. Plans refer to each other by their index, and the first is the reply's.
#[derive(Clone, Default)]
pub(super) struct Plan {
    pub(super) scalars: Scalars,
    pub(super) forms: Vec<Form>,
    /// An index into a notation's.
    pub(super) punctuation: usize,
}

/// Some notations spell strings in a way of their own, so they are kept apart from numbers, booleans and null.
#[derive(Clone, Copy)]
pub(super) struct Scalars {
    pub(super) literals: Lexeme,
    pub(super) strings: Lexeme,
}

impl Default for Scalars {
    fn default() -> Self {
        Self { literals: NOTHING, strings: NOTHING }
    }
}

impl Scalars {
    pub(super) fn is_possible(&self) -> bool {
        self.literals != NOTHING || self.strings != NOTHING
    }
}

#[derive(Clone)]
pub(super) enum Form {
    Array {
        first: Vec<usize>,
        rest: usize,
        count: Count,
    },
    /// An array that has each of these at most once.
    Set {
        members: Vec<Scalars>,
        count: Count,
    },
    Object {
        named: Vec<Property>,
        others: Vec<(Lexeme, usize)>,
        count: Count,
    },
}

#[derive(Clone)]
pub(super) struct Property {
    /// In JSON, until a notation respells it.
    pub(super) key: String,
    pub(super) value: usize,
    pub(super) is_required: bool,
}

type Found = IndexSet<Vec<Term>>;

fn index(found: &mut Found, terms: Vec<Term>) -> usize {
    found.insert_full(IndexSet::<_>::from_iter(terms).into_iter().collect()).0
}

/// A number may be written as the schema has it, or plainly.
fn spellings(text: &str, value: &Value) -> impl Iterator<Item = String> + use<> {
    [text.to_owned()].into_iter().chain(value.is_f64().then(|| value.to_string()))
}

impl<'a> Expander<'a> {
    pub(super) fn plans(&mut self) -> Result<Vec<Plan>, String> {
        let (mut found, mut plans) = (Found::from([vec![Term::meets(ROOT)]]), Vec::new());
        while let Some(terms) = found.get_index(plans.len()) {
            let (mut texts, mut scalars, mut forms) = (Vec::new(), [Vec::new(), Vec::new()], Vec::new());
            for shape in self.expand_to_write(terms)?.iter() {
                match shape {
                    Shape::Values(values) => {
                        texts.extend(values.iter().flat_map(|(it, value)| spellings(it, value)))
                    }
                    Shape::Scalar(scalar) => {
                        scalars[usize::from(scalar.is_string)].push(scalar.lexeme(&mut self.lexemes))
                    }
                    Shape::Array(array) => forms.push(self.array(array, &mut found)?),
                    Shape::Object(object) => forms.extend(self.object(object, &mut found)?),
                }
            }
            self.spend(texts.len())?;
            let listed = self.listed_scalars(texts);
            scalars[0].push(listed.literals);
            scalars[1].push(listed.strings);
            let [literals, strings] = scalars.map(|parts| self.lexemes.any_of(&parts));
            plans.push(Plan { scalars: Scalars { literals, strings }, forms, punctuation: 0 });
        }
        Ok(plans)
    }

    fn listed_scalars(&mut self, texts: impl IntoIterator<Item = String>) -> Scalars {
        let (strings, literals): (Vec<_>, Vec<_>) = texts.into_iter().partition(|text| text.starts_with('"'));
        Scalars { literals: self.lexemes.texts(literals), strings: self.lexemes.texts(strings) }
    }

    fn array(&mut self, array: &Array, found: &mut Found) -> Result<Form, String> {
        let length = self.prefix_length(array);
        let rest = self.item_terms(array, length)?;
        if let Some(node) = array.unique.filter(|_| array.count.max.is_none_or(|max| max > 1)) {
            match self.members(&rest)?.filter(|members| length == 0 && members.len() <= MAX_SET) {
                Some(members) => return Ok(Form::Set { members, count: array.count }),
                None => {
                    let reason =
                        format!("the items must come from an enum of at most {MAX_SET} plain values");
                    self.pass_over(node, "uniqueItems", &reason)?;
                }
            }
        }
        let first = (0..length).map(|at| Ok(index(found, self.item_terms(array, at)?)));
        let first = first.collect::<Result<_, String>>()?;
        Ok(Form::Array { first, rest: index(found, rest), count: array.count })
    }

    /// The values that fit, if all are listed.
    fn members(&mut self, terms: &[Term]) -> Result<Option<Vec<Scalars>>, String> {
        let mut members = IndexMap::new();
        for shape in self.expand(terms)?.iter() {
            let Shape::Values(values) = shape else { return Ok(None) };
            let values = values.iter().take(MAX_SET + 1);
            members.extend(
                values.map(|(text, value)| (text.clone(), self.listed_scalars(spellings(text, value)))),
            );
        }
        Ok(Some(members.into_values().collect()))
    }

    fn object(&mut self, object: &Object<'a>, found: &mut Found) -> Result<Option<Form>, String> {
        let (mut names, mut open_keys, mut listed_keys) = (self.named(object), Vec::new(), IndexSet::new());
        for shape in self.expand(&object.names)?.iter() {
            match shape {
                Shape::Values(values) => {
                    listed_keys.extend(values.values().filter_map(|value| value.as_str()))
                }
                Shape::Scalar(keys @ Scalar { is_string: true, .. }) => {
                    open_keys.push(keys.lexeme(&mut self.lexemes))
                }
                _ => {}
            }
        }
        names.extend(&listed_keys);
        let open_keys = self.lexemes.any_of(&open_keys);
        self.spend(names.len())?;

        let (mut named, mut taken) = (Vec::new(), Vec::new());
        for name in names {
            let (key, is_required) = (Value::from(name).to_string(), object.required.contains(name));
            if object.names.is_empty() || listed_keys.contains(name) || self.lexemes.matches(open_keys, &key)
            {
                let value = index(found, self.property_terms(object, name)?);
                named.push(Property { key: key.clone(), value, is_required });
            } else if is_required {
                return Ok(None);
            }
            taken.push(key);
        }
        let others = self.other_properties(object, open_keys, &taken)?;
        let mut count = object.count;
        if !others.is_empty() && count.min > named.len() + 1 {
            self.pass_over(
                object.counted_by,
                "minProperties",
                "a name that is not listed could be repeated",
            )?;
            count.min = 0;
        }
        let others = others.into_iter().map(|(keys, terms)| (keys, index(found, terms))).collect();
        Ok(Some(Form::Object { named, others, count }))
    }

    /// The keys that are not `taken`, split by the patterns that they match.
    fn other_properties(
        &mut self,
        object: &Object<'a>,
        keys: Lexeme,
        taken: &[String],
    ) -> Result<Vec<(Lexeme, Vec<Term>)>, String> {
        // With the sources that have a pattern for them.
        let mut regions: Vec<(Lexeme, Vec<(Node, Node)>)> = vec![(keys, Vec::new())];
        for &source in &object.sources {
            for (pattern, schema) in self.patterns(source)? {
                for (keys, matched) in std::mem::take(&mut regions) {
                    self.spend(100)?;
                    let inside = self.lexemes.all_of(&[keys, pattern], &[]);
                    if self.lexemes.is_empty(inside) == Some(true) {
                        regions.push((keys, matched));
                        continue;
                    }
                    regions.push((inside, [&matched[..], &[(source, schema)]].concat()));
                    regions.push((self.lexemes.all_of(&[keys], &[pattern]), matched));
                }
            }
        }
        let is_closed = self.is_closed(object);
        let mut others = Vec::new();
        for (mut keys, matched) in
            regions.into_iter().filter(|(_, matched)| !is_closed || !matched.is_empty())
        {
            let mut schemas: Vec<_> = matched.iter().map(|&(_, schema)| schema).collect();
            for &source in
                object.sources.iter().filter(|&&source| matched.iter().all(|&(by, _)| by != source))
            {
                schemas.extend(self.additional(source)?);
            }
            if keys == NOTHING || schemas.iter().any(|&schema| self.nodes.value(schema) == false) {
                continue;
            }
            if !taken.is_empty() {
                let taken = self.lexemes.texts(taken);
                keys = self.lexemes.all_of(&[keys], &[taken]);
            }
            if self.lexemes.is_empty(keys) != Some(true) {
                others.push((keys, schemas.into_iter().map(Term::meets).collect()));
            }
        }
        Ok(others)
    }
}
