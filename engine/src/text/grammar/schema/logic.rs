//! Whole schemas applied to shapes: `allOf`, `anyOf`, `oneOf`, `not`, `if` and `$ref`.
//!
//! Negation is pushed down to single keywords. Taking the complement of a finished set would turn
//! the valid texts that it leaves out into invalid ones.

use std::collections::{HashMap, HashSet};
use std::mem::take;
use std::rc::Rc;

use referencing::Draft;
use serde_json::Value;

use super::keywords::{Constants, stage};
use super::nodes::{Node, Nodes};
use super::pattern;
use super::shape::{Shape, Term};
use crate::text::grammar::lexemes::{Lexeme, Lexemes};

/// Parts of shapes that are visited or copied. A schema of 6,000 properties takes 2% of it.
const MAX_WORK: usize = 4_000_000;
/// Of schemas applied to one value, or looked into for a proof.
const MAX_DEPTH: usize = 256;
/// How many levels of properties a proof of emptiness looks into.
const PROOF_DEPTH: usize = 3;

pub(super) type Shapes<'a> = Vec<Shape<'a>>;

/// Some terms' shapes, and whether they were narrowed.
type Expansion<'a> = (Rc<[Shape<'a>]>, bool);

pub(super) struct Expander<'a> {
    pub(super) nodes: Nodes<'a>,
    pub(super) lexemes: Lexemes,
    is_strict: bool,
    /// Otherwise `oneOf` is taken as `anyOf`, which is how a tool that is not strict goes on without it.
    pub(super) is_one_of_exact: bool,
    /// How often valid values were left out. An empty result is a proof only if this stayed the same.
    pub(super) narrowings: usize,
    /// `None` while they are being expanded.
    expanded: HashMap<Vec<Term>, Option<Expansion<'a>>>,
    pub(super) constants: HashMap<*const Value, Rc<Constants<'a>>>,
    pub(super) patterns: HashMap<&'a str, Result<Lexeme, String>>,
    /// The schemas that are being applied to the present value.
    applying: Vec<Node>,
    depth: usize,
    work: usize,
}

impl<'a> Expander<'a> {
    pub(super) fn new(nodes: Nodes<'a>, lexemes: Lexemes, is_strict: bool) -> Self {
        let (narrowings, expanded, constants, patterns, applying, depth, work) = Default::default();
        Self {
            nodes,
            lexemes,
            is_strict,
            is_one_of_exact: true,
            narrowings,
            expanded,
            constants,
            patterns,
            applying,
            depth,
            work,
        }
    }

    pub(super) fn spend(&mut self, work: usize) -> Result<(), String> {
        self.work += work;
        if self.work > MAX_WORK || self.depth > MAX_DEPTH {
            return Err("it expands to too many parts; make it smaller or simpler".into());
        }
        Ok(())
    }

    /// Goes on without a keyword, where that is allowed.
    pub(super) fn pass_over(&self, node: Node, keyword: &str, reason: &str) -> Result<(), String> {
        if self.is_strict {
            return Err(self.nodes.blame(node, &format!("{keyword} cannot be enforced: {reason}")));
        }
        Ok(())
    }

    pub(super) fn pattern(&mut self, pattern: &'a str) -> Result<Lexeme, String> {
        self.patterns.entry(pattern).or_insert_with(|| pattern::search(pattern, &mut self.lexemes)).clone()
    }

    /// The values that fit all the terms.
    pub(super) fn expand(&mut self, terms: &[Term]) -> Result<Rc<[Shape<'a>]>, String> {
        match self.expanded.get(terms) {
            Some(Some((shapes, is_narrowed))) => {
                self.narrowings += usize::from(*is_narrowed);
                return Ok(Rc::clone(shapes));
            }
            // Only a proof comes back to the same terms, and it learns nothing from this.
            Some(None) => return Ok(Shape::all().into()),
            None => self.expanded.insert(terms.into(), None),
        };
        let (outer, before) = (take(&mut self.applying), self.narrowings);
        let shapes: Rc<[_]> = self.apply_all(Shape::all(), terms.iter().copied())?.into();
        self.applying = outer;
        self.expanded.insert(terms.into(), Some((Rc::clone(&shapes), self.narrowings > before)));
        Ok(shapes)
    }

    /// As [`Self::expand`], but a tool that is not strict keeps a value whose `oneOf` has only equal branches.
    pub(super) fn expand_to_write(&mut self, terms: &[Term]) -> Result<Rc<[Shape<'a>]>, String> {
        let shapes = self.expand(terms)?;
        if !shapes.is_empty() || self.is_strict || !self.is_one_of_exact {
            return Ok(shapes);
        }
        let exact = take(&mut self.expanded);
        self.is_one_of_exact = false;
        let shapes = self.expand(terms);
        (self.expanded, self.is_one_of_exact) = (exact, true);
        shapes
    }

    pub(super) fn apply_all(
        &mut self,
        shapes: Shapes<'a>,
        terms: impl IntoIterator<Item = Term>,
    ) -> Result<Shapes<'a>, String> {
        terms.into_iter().try_fold(shapes, |shapes, term| self.apply(shapes, term))
    }

    /// What fits any one of the lists of terms.
    fn apply_any<T: IntoIterator<Item = Term>>(
        &mut self,
        shapes: &[Shape<'a>],
        options: impl IntoIterator<Item = T>,
    ) -> Result<Shapes<'a>, String> {
        let mut union = Vec::new();
        for terms in options {
            union.extend(self.apply_all(shapes.to_vec(), terms)?);
        }
        Ok(union)
    }

    pub(super) fn apply(&mut self, shapes: Shapes<'a>, term: Term) -> Result<Shapes<'a>, String> {
        self.spend(1 + shapes.iter().map(Shape::size).sum::<usize>())?;
        // A schema that refers to itself for the same value gives no answer either way.
        if shapes.is_empty() || self.applying.contains(&term.node) {
            return Ok(Vec::new());
        }
        if term.holds {
            return self.apply_keywords(shapes, term);
        }
        let mut failing = Vec::new();
        for shape in shapes {
            let before = self.narrowings;
            let both = self.apply_keywords(vec![shape.clone()], Term::meets(term.node))?;
            let is_apart = self.is_empty(&both, PROOF_DEPTH)? && self.narrowings == before;
            self.narrowings = before;
            if is_apart {
                failing.push(shape);
            } else if let Some(shape) = self.without_a_foreign_property(&shape, term.node) {
                self.narrowings += 1;
                failing.push(shape);
            } else {
                failing.extend(self.apply_keywords(vec![shape], term)?);
            }
        }
        Ok(failing)
    }

    /// An object that is kept to its own properties fails a schema that requires another. Trying
    /// every other way to fail would take time exponential in the branches of a `oneOf`.
    fn without_a_foreign_property(&self, shape: &Shape<'a>, node: Node) -> Option<Shape<'a>> {
        let (Shape::Object(object), Value::Array(required)) = (shape, &self.nodes.value(node)["required"])
        else {
            return None;
        };
        let named = (self.is_closed(object) && !self.nodes.is_constant(node)).then(|| self.named(object))?;
        let foreign = required.iter().filter_map(Value::as_str).find(|name| !named.contains(name))?;
        object.without(foreign).map(Shape::Object)
    }

    fn apply_keywords(
        &mut self,
        mut shapes: Shapes<'a>,
        Term { node, holds }: Term,
    ) -> Result<Shapes<'a>, String> {
        let schema = match self.nodes.value(node) {
            _ if self.nodes.is_constant(node) => return self.apply_constant(shapes, node, holds),
            Value::Bool(allows) => return Ok(if *allows == holds { shapes } else { Vec::new() }),
            Value::Object(schema) => schema,
            _ => return Err(self.nodes.blame(node, "a schema must be a JSON object")),
        };
        let mut keywords: Vec<_> =
            schema.keys().filter_map(|key| Some((stage(key)?, key.as_str()))).collect();
        keywords.sort_by_key(|&(stage, _)| stage);
        // The older drafts ignore what stands beside `$ref`. Its writer wants it met, but failing it
        // does not fail the schema.
        if self.nodes.draft <= Draft::Draft7 && schema.contains_key("$ref") && keywords.len() > 1 {
            self.narrowings += 1;
            keywords.retain(|&(_, keyword)| holds || keyword == "$ref");
        }
        self.spend(schema.len())?;
        self.applying.push(node);
        self.depth += 1;
        let mut failing = Vec::new();
        for (_, keyword) in keywords {
            if holds {
                shapes = self.apply_keyword(shapes, node, keyword, true)?;
            } else {
                failing.extend(self.apply_keyword(shapes.clone(), node, keyword, false)?);
            }
        }
        self.depth -= 1;
        self.applying.pop();
        Ok(if holds { shapes } else { failing })
    }

    fn apply_keyword(
        &mut self,
        shapes: Shapes<'a>,
        node: Node,
        keyword: &str,
        holds: bool,
    ) -> Result<Shapes<'a>, String> {
        let schema = self.nodes.value(node);
        let term = |node| Term { node, holds };
        match keyword {
            "$ref" => {
                let target = self.nodes.target(node)?;
                self.apply(shapes, term(target))
            }
            "not" => {
                let inner = self.nodes.child(node, &schema["not"], None)?;
                self.apply(shapes, Term { node: inner, holds: !holds })
            }
            "allOf" | "anyOf" => {
                let terms = self.branches(node, keyword)?.into_iter().map(term);
                if (keyword == "allOf") == holds {
                    self.apply_all(shapes, terms)
                } else {
                    self.apply_any(&shapes, terms.map(|term| [term]))
                }
            }
            "oneOf" => {
                let branches = self.branches(node, keyword)?;
                if holds {
                    self.exactly_one(&shapes, &branches)
                } else {
                    self.none_or_several(shapes, &branches)
                }
            }
            "if" => {
                let condition = self.nodes.child(node, &schema["if"], None)?;
                let mut options = Vec::new();
                for (key, case) in [("then", Term::meets(condition)), ("else", Term::fails(condition))] {
                    match schema.get(key) {
                        Some(inner) => options.push(vec![case, term(self.nodes.child(node, inner, None)?)]),
                        None => options.extend(holds.then(|| vec![case])),
                    }
                }
                self.apply_any(&shapes, options)
            }
            _ => self.restrict(shapes, node, keyword, holds),
        }
    }

    fn branches(&mut self, node: Node, keyword: &str) -> Result<Vec<Node>, String> {
        let branches = self.nodes.value(node)[keyword].as_array();
        let branches =
            branches.ok_or_else(|| self.nodes.blame(node, &format!("{keyword} must be a list")))?;
        branches.iter().map(|branch| self.nodes.child(node, branch, None)).collect()
    }

    fn exactly_one(&mut self, shapes: &[Shape<'a>], branches: &[Node]) -> Result<Shapes<'a>, String> {
        let before = self.narrowings;
        let each = branches.iter().map(|&branch| self.apply(shapes.to_vec(), Term::meets(branch)));
        let each = each.collect::<Result<Vec<_>, _>>()?;
        if !self.is_one_of_exact || (self.is_discriminated(&each)? && self.narrowings == before) {
            return Ok(each.concat());
        }
        let mut union = Vec::new();
        for (index, shapes) in each.into_iter().enumerate() {
            let others = branches[..index].iter().chain(&branches[index + 1..]);
            union.extend(self.apply_all(shapes, others.copied().map(Term::fails))?);
        }
        Ok(union)
    }

    fn none_or_several(&mut self, shapes: Shapes<'a>, branches: &[Node]) -> Result<Shapes<'a>, String> {
        let with_earlier =
            |last| (0..last).map(move |first| [branches[first], branches[last]].map(Term::meets));
        let mut union = self.apply_any(&shapes, (0..branches.len()).flat_map(with_earlier))?;
        union.extend(self.apply_all(shapes, branches.iter().copied().map(Term::fails))?);
        Ok(union)
    }

    /// Whether the branches list different values, or do so in one required property. This saves
    /// comparing every pair.
    fn is_discriminated(&mut self, branches: &[Shapes<'a>]) -> Result<bool, String> {
        let properties: Vec<_> = match branches.iter().flatten().next() {
            Some(Shape::Object(object)) => object.required.iter().copied().map(Some).collect(),
            _ => vec![None],
        };
        'properties: for property in properties {
            let mut seen = HashSet::new();
            for shape in branches.iter().flatten() {
                let tags = match (shape, property) {
                    (_, None) => Rc::from([shape.clone()]),
                    (Shape::Object(object), Some(name)) if object.required.contains(name) => {
                        let terms = self.property_terms(object, name)?;
                        self.expand(&terms)?
                    }
                    _ => continue 'properties,
                };
                for tag in tags.iter() {
                    let Shape::Values(values) = tag else { continue 'properties };
                    self.spend(values.len())?;
                    if !values.keys().all(|text| seen.insert(text.clone())) {
                        continue 'properties;
                    }
                }
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// True only if none of the shapes has a value.
    fn is_empty(&mut self, shapes: &[Shape<'a>], depth: usize) -> Result<bool, String> {
        'shapes: for shape in shapes {
            let needed: Result<Vec<_>, _> = match shape {
                _ if depth == 0 => return Ok(false),
                Shape::Object(object) => {
                    object.required.iter().map(|it| self.property_terms(object, it)).collect()
                }
                Shape::Array(array) => {
                    let count = array.count.min.min(self.prefix_length(array) + 1);
                    (0..count).map(|index| self.item_terms(array, index)).collect()
                }
                _ => return Ok(false),
            };
            for terms in needed? {
                let before = self.narrowings;
                let inner = self.expand(&terms)?;
                if self.is_empty(&inner, depth - 1)? && self.narrowings == before {
                    continue 'shapes;
                }
                self.narrowings = before;
            }
            return Ok(false);
        }
        Ok(true)
    }
}
