//! What each keyword leaves of an array's or an object's shape.

use serde_json::Value;

use super::keywords::Failure::{self, Malformed, Unenforceable};
use super::keywords::{Keyword, OF_PROPERTIES, strings};
use super::logic::{Expander, Shapes};
use super::nodes::Node;
use super::shape::{Array, Object, Shape, Term};
use crate::text::grammar::lexemes::Count;

impl<'a> Expander<'a> {
    pub(super) fn equal_to(&self, shape: &Shape<'a>, constant: Node) -> Option<Shape<'a>> {
        match (shape.clone(), self.nodes.value(constant)) {
            (Shape::Array(mut array), Value::Array(items)) if array.count.allows(items.len()) => {
                array.sources.push(constant);
                Some(Shape::Array(Array {
                    count: Count { min: items.len(), max: Some(items.len()) },
                    ..array
                }))
            }
            (Shape::Object(mut object), Value::Object(properties))
                if object.count.allows(properties.len()) =>
            {
                object.sources.push(constant);
                object.required.extend(properties.keys().map(String::as_str));
                Some(Shape::Object(object))
            }
            _ => None,
        }
    }

    pub(super) fn other_than(&mut self, shape: &Shape<'a>, constant: Node) -> Result<Shapes<'a>, Failure> {
        match (shape, self.nodes.value(constant)) {
            (Shape::Array(array), Value::Array(items)) => {
                let shorter = items.len().checked_sub(1).map(|max| Count { min: 0, max: Some(max) });
                let counts = shorter.into_iter().chain([Count { min: items.len() + 1, max: None }]);
                let counts = counts.map(|count| count.and(array.count)).filter(|count| !count.is_empty());
                let others = counts.map(|count| Shape::Array(Array { count, ..array.clone() }));
                Ok(others.chain(self.with_a_failing_item(array, constant)?).collect())
            }
            (Shape::Object(object), Value::Object(properties)) => {
                let lacking = properties.keys().filter_map(|name| object.without(name)).map(Shape::Object);
                Ok(lacking.chain(self.with_a_failing_property(object, constant)?).collect())
            }
            _ => Ok(vec![shape.clone()]),
        }
    }

    pub(super) fn restrict_array(
        &mut self,
        array: &Array,
        keyword: Keyword<'a, '_>,
    ) -> Result<Option<Shapes<'a>>, Failure> {
        let mut array = array.clone();
        match keyword.name {
            "minItems" | "maxItems" => {
                let count = keyword.narrow(array.count)?;
                return Ok(Some(Vec::from_iter(count.map(|count| Shape::Array(Array { count, ..array })))));
            }
            "prefixItems" if !keyword.value.is_array() => return Err(Malformed("a list")),
            "prefixItems" | "items" if keyword.holds => array.sources.push(keyword.node),
            "prefixItems" | "items" => return self.with_a_failing_item(&array, keyword.node).map(Some),
            "uniqueItems" if keyword.value == false => return Ok(None),
            "uniqueItems" if keyword.holds => array.unique = Some(keyword.node),
            "unevaluatedItems" if keyword.value == true => return Ok(None),
            "uniqueItems" | "contains" | "unevaluatedItems" => {
                return Err(Unenforceable("it depends on all the items together".into()));
            }
            _ => return Ok(None),
        }
        Ok(Some(vec![Shape::Array(array)]))
    }

    /// Of the items that share a schema, the first is the one to fail it.
    fn with_a_failing_item(&mut self, array: &Array, source: Node) -> Result<Shapes<'a>, Failure> {
        let (first, rest) = self.items(source);
        self.narrowings += usize::from(rest.is_some());
        let mut shapes = Vec::new();
        for index in 0..=first.len().max(self.prefix_length(array)) {
            self.spend(1 + array.demands.len())?;
            let count = array.count.and(Count { min: index + 1, max: None });
            if let Some(schema) = self.item_schema(source, index)?.filter(|_| !count.is_empty()) {
                let demands = [&array.demands[..], &[(index, Term::fails(schema))]].concat();
                shapes.push(Shape::Array(Array { demands, count, ..array.clone() }));
            }
        }
        Ok(shapes)
    }

    pub(super) fn restrict_object(
        &mut self,
        object: &Object<'a>,
        keyword: Keyword<'a, '_>,
    ) -> Result<Option<Shapes<'a>>, Failure> {
        let Keyword { node, name, value, holds } = keyword;
        let mut object = object.clone();
        match name {
            "minProperties" | "maxProperties" => {
                let Some(count) = keyword.narrow(object.count)? else { return Ok(Some(Vec::new())) };
                let counted_by = if count.min > object.count.min { node } else { object.counted_by };
                object = Object { count, counted_by, ..object };
            }
            "required" => return self.requiring(object, &strings(value)?, holds).map(Some),
            "properties" | "patternProperties" if !value.is_object() => return Err(Malformed("an object")),
            _ if OF_PROPERTIES.contains(&name) && holds => object.sources.push(node),
            _ if OF_PROPERTIES.contains(&name) => {
                return self.with_a_failing_property(&object, node).map(Some);
            }
            "propertyNames" if holds => object.names.push(Term::meets(self.nodes.child(node, value, None)?)),
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                return self.with_dependencies(object, keyword).map(Some);
            }
            "unevaluatedProperties" if value == true => return Ok(None),
            "propertyNames" | "unevaluatedProperties" => {
                return Err(Unenforceable("it depends on all the properties together".into()));
            }
            _ => return Ok(None),
        }
        Ok(Some(vec![Shape::Object(object)]))
    }

    fn requiring(
        &mut self,
        mut object: Object<'a>,
        names: &[&'a str],
        holds: bool,
    ) -> Result<Shapes<'a>, Failure> {
        if holds {
            self.spend(names.len())?;
            object.required.extend(names);
            return Ok(vec![Shape::Object(object)]);
        }
        self.spend(names.len() * (1 + object.required.len() + object.demands.len()))?;
        Ok(names.iter().filter_map(|name| object.without(name)).map(Shape::Object).collect())
    }

    /// Only a property that one of the schemas names can be the one to fail.
    fn with_a_failing_property(&mut self, object: &Object<'a>, source: Node) -> Result<Shapes<'a>, Failure> {
        let names = self.named(object);
        let mut unnamed =
            self.patterns(source)?.into_iter().map(|(_, node)| node).chain(self.additional(source)?);
        if unnamed.any(|node| self.nodes.value(node) != true) {
            if names.is_empty() && self.listed(source).is_none_or(|listed| listed.is_empty()) {
                return Err(Unenforceable("a property without a listed name would have to fail it".into()));
            }
            self.narrowings += 1;
        }
        let listed = self.listed(source).into_iter().flatten().map(|(name, _)| name.as_str());
        let foreign: Vec<_> = listed.filter(|name| !names.contains(name)).collect();
        let mut shapes = self.with_one_failing(object, source, names)?;
        // A closed object gets another schema's property only if it has no way to fail with its own.
        if shapes.is_empty() || !self.is_closed(object) {
            shapes.extend(self.with_one_failing(object, source, foreign)?);
        } else {
            self.narrowings += foreign.len();
        }
        Ok(shapes)
    }

    fn with_one_failing(
        &mut self,
        object: &Object<'a>,
        source: Node,
        names: impl IntoIterator<Item = &'a str>,
    ) -> Result<Shapes<'a>, String> {
        let mut shapes = Vec::new();
        for name in names {
            for schema in self.property_schemas(source, name)? {
                self.spend(1 + object.required.len() + object.demands.len())?;
                let mut failing = object.with(name);
                failing.demands.push((name, Term::fails(schema)));
                let terms = self.property_terms(&failing, name)?;
                shapes.extend((!self.expand(&terms)?.is_empty()).then_some(Shape::Object(failing)));
            }
        }
        Ok(shapes)
    }

    fn with_dependencies(
        &mut self,
        object: Object<'a>,
        keyword: Keyword<'a, '_>,
    ) -> Result<Shapes<'a>, Failure> {
        let Keyword { node, value, holds, .. } = keyword;
        let (mut meeting, mut failing) = (vec![Shape::Object(object)], Vec::new());
        for (name, needs) in value.as_object().ok_or(Malformed("an object"))? {
            let (mut absent, mut present) = (Vec::new(), Vec::new());
            for shape in &meeting {
                let Shape::Object(object) = shape else { continue };
                self.spend(shape.size())?;
                absent.extend(object.without(name).map(Shape::Object));
                present.extend(if needs.is_array() {
                    self.requiring(object.with(name), &strings(needs)?, holds)?
                } else {
                    let node = self.nodes.child(node, needs, None)?;
                    self.apply(vec![Shape::Object(object.with(name))], Term { node, holds })?
                });
            }
            if holds {
                meeting = [absent, present].concat();
            } else {
                failing.extend(present);
            }
        }
        Ok(if holds { meeting } else { failing })
    }
}
