//! The schemas within a schema, numbered as they are met, with their references resolved.

use std::collections::HashMap;

use referencing::{Draft, Resolver};
use serde_json::Value;

use super::keywords::stage;

pub(super) type Node = usize;

pub(super) const ROOT: Node = 0;
/// The schemas `false` and `true`.
pub(super) const NEVER: Node = 1;
const ALWAYS: Node = 2;

static FALSE: Value = Value::Bool(false);
static TRUE: Value = Value::Bool(true);

/// More references in a row are followed one by one, where a cycle is noticed.
const MAX_SHORTCUT: usize = 8;

struct Entry<'a> {
    value: &'a Value,
    /// It is a part of a `const` or `enum`, and stands for the schema that only it meets.
    is_constant: bool,
    resolver: Resolver<'a>,
    /// Where it was first met, and the property that it describes there.
    parent: Node,
    property: Option<&'a str>,
}

pub(super) struct Nodes<'a> {
    entries: Vec<Entry<'a>>,
    by_address: HashMap<(*const Value, bool), Node>,
    pub(super) draft: Draft,
    pub(super) is_of_tool: bool,
}

impl<'a> Nodes<'a> {
    pub(super) fn new(root: &'a Value, resolver: Resolver<'a>, draft: Draft, is_of_tool: bool) -> Self {
        let mut nodes = Self { entries: Vec::new(), by_address: HashMap::new(), draft, is_of_tool };
        for value in [root, &FALSE, &TRUE] {
            let resolver = resolver.clone();
            nodes.add(Entry { value, is_constant: false, resolver, parent: ROOT, property: None });
        }
        nodes
    }

    fn add(&mut self, entry: Entry<'a>) -> Node {
        *self.by_address.entry((entry.value, entry.is_constant)).or_insert_with(|| {
            self.entries.push(entry);
            self.entries.len() - 1
        })
    }

    pub(super) fn value(&self, node: Node) -> &'a Value {
        self.entries[node].value
    }

    pub(super) fn is_constant(&self, node: Node) -> bool {
        self.entries[node].is_constant
    }

    pub(super) fn constant(&mut self, parent: Node, value: &'a Value) -> Node {
        let resolver = self.entries[parent].resolver.clone();
        self.add(Entry { value, is_constant: true, resolver, parent, property: None })
    }

    /// A schema within `parent`. One that is only a reference is its target, so that all the uses of
    /// a definition share their rules.
    pub(super) fn child(
        &mut self,
        parent: Node,
        value: &'a Value,
        property: Option<&'a str>,
    ) -> Result<Node, String> {
        if self.is_constant(parent) {
            return Ok(self.constant(parent, value));
        }
        if !value.is_object() && !value.is_boolean() {
            let of = property.map(|name| format!(" of {name:?}")).unwrap_or_default();
            return Err(self.blame(parent, &format!("the schema{of} must be a JSON object")));
        }
        if value == true || value.as_object().is_some_and(|it| it.keys().all(|key| stage(key).is_none())) {
            return Ok(ALWAYS);
        }
        let resolver = self.entries[parent].resolver.in_subresource(self.draft.create_resource_ref(value));
        let resolver = resolver.map_err(|error| self.blame(parent, &error.to_string()))?;
        let mut node = self.add(Entry { value, is_constant: false, resolver, parent, property });
        for _ in 0..MAX_SHORTCUT {
            let keys = self.value(node).as_object().into_iter().flat_map(|schema| schema.keys());
            if !keys.filter(|key| stage(key).is_some()).eq(["$ref"]) {
                break;
            }
            node = self.target(node)?;
        }
        Ok(node)
    }

    /// What the `$ref` of `node` refers to.
    pub(super) fn target(&mut self, node: Node) -> Result<Node, String> {
        let reference = self.value(node)["$ref"].as_str();
        let reference = reference.ok_or_else(|| self.blame(node, "$ref must be a string"))?;
        let found = self.entries[node].resolver.lookup(reference);
        let (value, resolver, _) = found.map_err(|error| self.blame(node, &error.to_string()))?.into_inner();
        Ok(self.add(Entry { value, is_constant: false, resolver, parent: node, property: None }))
    }

    /// An error that names the property which `node` describes.
    pub(super) fn blame(&self, mut node: Node, reason: &str) -> String {
        let mut names = Vec::new();
        while node != ROOT {
            names.extend(self.entries[node].property);
            node = self.entries[node].parent;
        }
        names.reverse();
        if names.is_empty() {
            reason.into()
        } else {
            format!("in the property {:?}, {reason}", names.join("."))
        }
    }
}
