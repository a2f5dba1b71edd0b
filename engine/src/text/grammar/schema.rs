//! A JSON schema, set up for llguidance.

use llguidance::api::GrammarWithLexer;
use serde_json::{Map, Value, json};

/// Between two tokens of JSON: a space, or a new line and its indent. Without a bound, a model that
/// cannot write what it wants writes white space for ever.
const WHITE_SPACE: &str = r"\x20|\n[\x20\t]{0,32}";

const COMBINERS: [&str; 4] = ["allOf", "anyOf", "oneOf", "$ref"];
/// The keywords that hold schemas by name, and those that hold one or a list.
const MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const LISTS: [&str; 6] = ["items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"];

/// For a whole reply. A keyword that cannot be enforced is an error.
pub(super) fn of_reply(schema: &str) -> GrammarWithLexer {
    GrammarWithLexer::from_json_schema(json!({"text": schema}))
}

pub(super) fn of_arguments(tool: &super::Tool) -> GrammarWithLexer {
    GrammarWithLexer::from_json_schema(json!({"parameters": tool.parameters, "strict": tool.strict}))
}

pub(super) fn lower(source: &Value) -> Result<GrammarWithLexer, String> {
    match source["text"].as_str() {
        Some(text) => reply(&serde_json::from_str(text).map_err(|error| error.to_string())?),
        None => arguments(source.get("parameters"), source["strict"] == true),
    }
}

fn reply(schema: &Value) -> Result<GrammarWithLexer, String> {
    Ok(grammar(closed(schema)?, false))
}

/// For a tool's arguments. A keyword that cannot be enforced is passed over, because tools are
/// written for every server, and rarely by the caller.
fn arguments(schema: Option<&Value>, strict: bool) -> Result<GrammarWithLexer, String> {
    let mut schema = match schema {
        None | Some(Value::Null) => Map::from_iter([("properties".into(), json!({}))]),
        Some(schema) => closed(schema)?,
    };
    schema.insert("type".into(), "object".into());
    if schema.get("properties") == Some(&json!({})) && !is_combined(&schema) {
        close(&mut schema);
    }
    Ok(grammar(schema, !strict))
}

fn grammar(mut schema: Map<String, Value>, lenient: bool) -> GrammarWithLexer {
    let options = json!({"whitespace_pattern": WHITE_SPACE, "coerce_one_of": true, "lenient": lenient});
    schema.insert("x-guidance".into(), options);
    GrammarWithLexer::from_json_schema(schema.into())
}

fn closed(schema: &Value) -> Result<Map<String, Value>, String> {
    let mut schema = match schema {
        Value::Object(fields) => fields.clone(),
        Value::Bool(true) => Map::new(),
        _ => return Err("a schema must be a JSON object".into()),
    };
    // Closing one part of a combination would forbid the properties of the others.
    let mut combined = false;
    visit(&mut schema, &mut |schema| combined |= is_combined(schema));
    if !combined {
        visit(&mut schema, &mut |schema| {
            if schema.get("properties").and_then(Value::as_object).is_some_and(|listed| !listed.is_empty()) {
                close(schema);
            }
        });
    }
    Ok(schema)
}

/// Whether it makes one value meet two descriptions of an object.
fn is_combined(schema: &Map<String, Value>) -> bool {
    let parts = COMBINERS.iter().filter(|&&key| schema.contains_key(key)).count()
        + usize::from(schema.contains_key("properties") || schema.contains_key("required"));
    parts > 1 || schema.get("allOf").is_some_and(|all| all.get(1).is_some())
}

/// Keeps a model to the properties that are listed, as vLLM and SGLang do, unless the schema asks for others.
fn close(schema: &mut Map<String, Value>) {
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    if required.all(|name| name.as_str().is_some_and(|name| schema["properties"].get(name).is_some()))
        && !schema.contains_key("minProperties")
    {
        schema.entry("additionalProperties").or_insert(false.into());
    }
}

fn visit(schema: &mut Map<String, Value>, action: &mut impl FnMut(&mut Map<String, Value>)) {
    action(schema);
    for (key, value) in schema {
        let inner: Vec<_> = match value {
            Value::Object(named) if MAPS.contains(&key.as_str()) => named.values_mut().collect(),
            _ if !LISTS.contains(&key.as_str()) => continue,
            Value::Array(list) => list.iter_mut().collect(),
            single => vec![single],
        };
        inner.into_iter().filter_map(Value::as_object_mut).for_each(|schema| visit(schema, action));
    }
}
