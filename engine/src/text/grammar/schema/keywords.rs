//! What each keyword leaves of a shape: the values that meet it, or those that fail it.

use std::rc::Rc;
use std::slice;

use indexmap::IndexMap;
use serde_json::Value;

use super::logic::{Expander, Shapes};
use super::nodes::Node;
use super::shape::{Scalar, Shape, Values};
use super::{formats, numbers};
use crate::text::grammar::lexemes::Count;

/// No reply is this long, and Lark counts no further.
const MAX_COUNT: usize = 1 << 30;

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
/// One of each list stands for them all, since they have meaning only together.
const OF_ITEMS: [&str; 2] = ["prefixItems", "items"];
pub(super) const OF_PROPERTIES: [&str; 3] = ["properties", "patternProperties", "additionalProperties"];

/// When a keyword is applied, among those of its schema. `None` if it constrains nothing.
pub(super) fn stage(keyword: &str) -> Option<u8> {
    Some(match keyword {
        "type" => 0,
        "const" | "enum" => 1,
        "$ref" | "allOf" | "$dynamicRef" | "$recursiveRef" => 2,
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" => 2,
        "minLength" | "maxLength" | "pattern" => 2,
        "prefixItems" | "items" | "minItems" | "maxItems" | "uniqueItems" | "contains"
        | "unevaluatedItems" => 2,
        "properties" | "patternProperties" | "additionalProperties" | "unevaluatedProperties" => 2,
        "required" | "propertyNames" | "minProperties" | "maxProperties" => 2,
        // These split a shape, and the more is known of it, the fewer are the pieces.
        "format" | "anyOf" | "dependencies" | "dependentRequired" | "dependentSchemas" => 3,
        "oneOf" | "not" | "if" => 4,
        _ => return None,
    })
}

/// The members of an `enum`, or a `const`.
pub(super) struct Constants<'a> {
    scalars: Values<'a>,
    composites: Vec<Node>,
}

pub(super) enum Failure {
    /// The keyword is valid, but no grammar here can hold a reply to it.
    Unenforceable(String),
    /// What it must be instead.
    Malformed(&'static str),
    Other(String),
}

use Failure::{Malformed, Unenforceable};

impl From<String> for Failure {
    fn from(reason: String) -> Self {
        Self::Other(reason)
    }
}

/// One keyword, and whether it must be met or failed.
#[derive(Clone, Copy)]
pub(super) struct Keyword<'a, 'k> {
    pub(super) node: Node,
    pub(super) name: &'k str,
    pub(super) value: &'a Value,
    pub(super) holds: bool,
}

impl Keyword<'_, '_> {
    /// For `minLength` and its like.
    fn count(self) -> Result<Option<Count>, Failure> {
        let count = self.value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
        let count = (count.ok_or(Malformed("a whole number, 0 or more"))? as usize).min(MAX_COUNT);
        Ok(match (self.name.starts_with("min"), self.holds) {
            (true, true) => Some(Count { min: count, max: None }),
            (true, false) => count.checked_sub(1).map(|max| Count { min: 0, max: Some(max) }),
            (false, true) => Some(Count { min: 0, max: (count < MAX_COUNT).then_some(count) }),
            (false, false) => Some(Count { min: count + 1, max: None }),
        })
    }

    pub(super) fn narrow(self, count: Count) -> Result<Option<Count>, Failure> {
        Ok(self.count()?.map(|own| own.and(count)).filter(|count| !count.is_empty()))
    }
}

pub(super) fn strings(value: &Value) -> Result<Vec<&str>, Failure> {
    let strings = value.as_array().and_then(|list| list.iter().map(Value::as_str).collect());
    strings.ok_or(Malformed("a list of strings"))
}

/// zod puts several patterns in an `allOf`.
fn has_pattern(schema: &Value) -> bool {
    schema.get("pattern").is_some()
        || schema["allOf"].as_array().is_some_and(|all| all.iter().any(has_pattern))
}

fn filter<'a>(values: &Values<'a>, mut keep: impl FnMut(&str, &Value) -> bool) -> Shapes<'a> {
    let kept = values.iter().filter(|(text, value)| keep(text, value));
    let kept: IndexMap<_, _> = kept.map(|(text, &value)| (text.clone(), value)).collect();
    Vec::from_iter((!kept.is_empty()).then(|| Shape::Values(Rc::new(kept))))
}

impl<'a> Expander<'a> {
    pub(super) fn restrict(
        &mut self,
        shapes: Shapes<'a>,
        node: Node,
        name: &str,
        holds: bool,
    ) -> Result<Shapes<'a>, String> {
        let schema = self.nodes.value(node);
        for group in [&OF_ITEMS[..], &OF_PROPERTIES].into_iter().filter(|group| group.contains(&name)) {
            if group.iter().find(|member| schema.get(member).is_some()) != Some(&name) {
                return Ok(if holds { shapes } else { Vec::new() });
            }
        }
        self.restrict_each(shapes, Keyword { node, name, value: &schema[name], holds })
    }

    pub(super) fn apply_constant(
        &mut self,
        shapes: Shapes<'a>,
        node: Node,
        holds: bool,
    ) -> Result<Shapes<'a>, String> {
        self.restrict_each(shapes, Keyword { node, name: "const", value: self.nodes.value(node), holds })
    }

    fn restrict_each(&mut self, shapes: Shapes<'a>, keyword: Keyword<'a, '_>) -> Result<Shapes<'a>, String> {
        let mut left = Vec::new();
        for shape in shapes {
            self.spend(shape.size())?;
            match self.restrict_one(&shape, keyword) {
                Ok(Some(shapes)) => left.extend(shapes),
                Ok(None) => left.extend(keyword.holds.then_some(shape)),
                Err(Unenforceable(reason)) => {
                    self.pass_over(keyword.node, keyword.name, &reason)?;
                    left.push(shape);
                }
                Err(Malformed(form)) => {
                    return Err(self.nodes.blame(keyword.node, &format!("{} must be {form}", keyword.name)));
                }
                Err(Failure::Other(reason)) => return Err(reason),
            }
        }
        Ok(left)
    }

    /// `None` if every value of the shape meets it.
    fn restrict_one(
        &mut self,
        shape: &Shape<'a>,
        keyword: Keyword<'a, '_>,
    ) -> Result<Option<Shapes<'a>>, Failure> {
        match (keyword.name, shape) {
            ("type", _) => self.of_type(shape, keyword).map(Some),
            ("const" | "enum", _) => self.among_constants(shape, keyword).map(Some),
            ("$dynamicRef" | "$recursiveRef", _) => Err(Unenforceable("use $ref".into())),
            (_, Shape::Array(array)) => self.restrict_array(array, keyword),
            (_, Shape::Object(object)) => self.restrict_object(object, keyword),
            (name, _) => {
                let is_string = match name {
                    "minLength" | "maxLength" | "pattern" | "format" => true,
                    "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" => false,
                    _ => return Ok(None),
                };
                let kind = Scalar { is_string, ..Scalar::default() };
                let applies = match shape {
                    Shape::Values(values) => values.values().any(|value| kind.is_kind_of(value)),
                    _ => matches!(shape, Shape::Scalar(scalar) if scalar.is_string == is_string),
                };
                if !applies {
                    return Ok(None);
                }
                let rule = if is_string { self.string_rule(keyword)? } else { self.number_rule(keyword)? };
                let left = rule.map(|rule| self.restrict_scalars(shape, &rule, keyword.holds)).transpose()?;
                // zod calls a time without a zone a `time`, and says what it means in a pattern.
                let yields = name == "format" && has_pattern(self.nodes.value(keyword.node));
                Ok(left.filter(|left| !(yields && left.is_empty())))
            }
        }
    }

    /// Listed values of another kind than the rule's stay if `keeps_others`.
    fn restrict_scalars(
        &mut self,
        shape: &Shape<'a>,
        rule: &Scalar,
        keeps_others: bool,
    ) -> Result<Shapes<'a>, Failure> {
        match shape {
            Shape::Values(values) => {
                self.spend(values.len())?;
                Ok(filter(values, |text, value| {
                    if rule.is_kind_of(value) {
                        rule.admits(text, value, &mut self.lexemes)
                    } else {
                        keeps_others
                    }
                }))
            }
            Shape::Scalar(scalar) if scalar.is_string == rule.is_string => {
                let both = scalar.clone().and(rule);
                let lexeme = both.lexeme(&mut self.lexemes);
                let is_empty = self.lexemes.is_empty(lexeme);
                let is_empty =
                    is_empty.ok_or(Unenforceable("with the other keywords it is too complex".into()))?;
                Ok(Vec::from_iter((!is_empty).then_some(Shape::Scalar(both))))
            }
            _ => Ok(Vec::new()),
        }
    }

    fn string_rule(&mut self, keyword: Keyword<'a, '_>) -> Result<Option<Scalar>, Failure> {
        if keyword.name.ends_with("Length") {
            return Ok(keyword.count()?.map(|length| Scalar { length, ..Scalar::string() }));
        }
        let text = keyword.value.as_str().ok_or(Malformed("a string"))?;
        let pattern = match (keyword.name, formats::pattern(text)) {
            ("pattern", _) => text,
            _ if formats::NOTES.contains(&text) => return Ok(None),
            // Some of the patterns leave out a format's rarer forms, so their complement would be wrong.
            (_, Some(_)) if !keyword.holds => return Err(Unenforceable("a string must fail it".into())),
            (_, Some(pattern)) => pattern,
            (_, None) if has_pattern(self.nodes.value(keyword.node)) => return Ok(None),
            (_, None) => return Err(Unenforceable(format!("{text:?} is not known; give a pattern"))),
        };
        let mut rule = Scalar::string();
        let side = if keyword.holds { &mut rule.within } else { &mut rule.without };
        side.push(self.pattern(pattern).map_err(Unenforceable)?);
        // The reply must pass its client's check, in whichever language that is written.
        if pattern.contains(r"\s") || pattern.contains(r"\S") {
            rule.without.push(self.pattern(super::pattern::DISPUTED_SPACE).map_err(Unenforceable)?);
            self.narrowings += 1;
        }
        Ok(Some(rule))
    }

    fn number_rule(
        &mut self,
        Keyword { node, name, value, holds }: Keyword<'a, '_>,
    ) -> Result<Option<Scalar>, Failure> {
        let (is_lower, exclusive) = match name {
            "minimum" | "exclusiveMinimum" => (true, "exclusiveMinimum"),
            _ => (false, "exclusiveMaximum"),
        };
        let number = match value {
            Value::Number(number) => number,
            // In draft 4 it is a switch on the bound beside it.
            Value::Bool(_) if name == exclusive => return Ok(None),
            _ => return Err(Malformed("a number")),
        };
        if name == "multipleOf" {
            if number.as_f64().is_none_or(|step| step <= 0.0) {
                return Err(Malformed("more than 0"));
            }
            return numbers::multiples(number, holds, &mut self.lexemes).map(Some).map_err(Unenforceable);
        }
        let is_exclusive = name == exclusive || self.nodes.value(node)[exclusive] == true;
        Ok(Some(numbers::bounded(number, is_lower == holds, is_exclusive == holds, &mut self.lexemes)))
    }

    fn of_type(&mut self, shape: &Shape<'a>, keyword: Keyword<'a, '_>) -> Result<Shapes<'a>, Failure> {
        let types = keyword.value.as_str().map_or_else(|| strings(keyword.value), |name| Ok(vec![name]))?;
        if let Some(name) = types.iter().find(|name| !TYPES.contains(name)) {
            let reason = format!("{name:?} is not a type; use one of {}", TYPES.join(", "));
            return Err(self.nodes.blame(keyword.node, &reason).into());
        }
        let kind = match shape {
            Shape::Values(values) => {
                self.spend(values.len())?;
                return Ok(filter(values, |text, value| {
                    let kinds: &[&str] = match value {
                        Value::Null => &["null"],
                        Value::Bool(_) => &["boolean"],
                        Value::Number(_) if text.contains('.') => &["number"],
                        Value::Number(_) => &["number", "integer"],
                        _ => &["string"],
                    };
                    kinds.iter().any(|kind| types.contains(kind)) == keyword.holds
                }));
            }
            Shape::Scalar(Scalar { is_string: true, .. }) => "string",
            Shape::Scalar(_) if types.contains(&"integer") && !types.contains(&"number") => {
                let rule = numbers::integers(keyword.holds, &mut self.lexemes);
                return self.restrict_scalars(shape, &rule, false);
            }
            Shape::Scalar(_) => "number",
            Shape::Array(_) => "array",
            Shape::Object(_) => "object",
        };
        Ok(Vec::from_iter((types.contains(&kind) == keyword.holds).then(|| shape.clone())))
    }

    fn constants(&mut self, keyword: Keyword<'a, '_>) -> Result<Rc<Constants<'a>>, Failure> {
        if let Some(known) = self.constants.get(&(keyword.value as *const _)) {
            return Ok(Rc::clone(known));
        }
        let members = match keyword.name {
            "enum" => keyword.value.as_array().ok_or(Malformed("a list"))?,
            _ => slice::from_ref(keyword.value),
        };
        let (mut scalars, mut composites) = (IndexMap::new(), Vec::new());
        for member in members {
            let text = match member {
                Value::Array(_) | Value::Object(_) => {
                    composites.push(self.nodes.constant(keyword.node, member));
                    continue;
                }
                Value::Number(number) => numbers::exact_text(number).map_err(Unenforceable)?,
                _ => member.to_string(),
            };
            scalars.insert(text, member);
        }
        let constants = Rc::new(Constants { scalars: Rc::new(scalars), composites });
        self.constants.insert(keyword.value, Rc::clone(&constants));
        Ok(constants)
    }

    fn among_constants(
        &mut self,
        shape: &Shape<'a>,
        keyword: Keyword<'a, '_>,
    ) -> Result<Shapes<'a>, Failure> {
        let Constants { scalars, composites } = &*self.constants(keyword)?;
        match shape {
            Shape::Values(values) => {
                self.spend(values.len())?;
                Ok(filter(values, |text, _| scalars.contains_key(text) == keyword.holds))
            }
            Shape::Scalar(scalar) if keyword.holds => {
                self.restrict_scalars(&Shape::Values(Rc::clone(scalars)), scalar, false)
            }
            Shape::Scalar(scalar) => {
                self.spend(scalars.len())?;
                let texts =
                    scalars.iter().filter(|(_, value)| scalar.is_kind_of(value)).map(|(text, _)| text);
                let excluded = if scalar.is_string {
                    vec![self.lexemes.texts(texts)]
                } else {
                    texts.map(|text| numbers::equal(text, &mut self.lexemes)).collect()
                };
                let rule = Scalar { without: excluded, is_sharp: true, ..Scalar::default() };
                self.restrict_scalars(shape, &Scalar { is_string: scalar.is_string, ..rule }, false)
            }
            _ => {
                let mut left = Vec::from_iter((!keyword.holds).then(|| shape.clone()));
                for &constant in composites {
                    if keyword.holds {
                        self.spend(shape.size())?;
                        left.extend(self.equal_to(shape, constant));
                    } else {
                        let pieces = left.iter().map(|shape| self.other_than(shape, constant));
                        left = pieces.collect::<Result<Vec<_>, _>>()?.concat();
                    }
                }
                Ok(left)
            }
        }
    }
}
