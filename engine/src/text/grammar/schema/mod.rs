//! A JSON schema, rewritten as llguidance's Lark.
//!
//! llguidance has a compiler of its own, but that one rounds numbers to doubles, takes `oneOf` as
//! `anyOf`, has no `not`, `propertyNames` or look-ahead, and is quadratic in optional properties.
//!
//! Here the schemas that one value must meet or fail are expanded into a union of [`shape::Shape`]s.
//! A shape names its children's schemas without expanding them, so recursion needs no special case.
//! Every step may leave out valid texts, and none may let in an invalid one.

mod containers;
mod formats;
mod keywords;
mod logic;
mod nodes;
mod notation;
mod numbers;
mod pattern;
mod plan;
mod rules;
mod shape;

use llguidance::api::GrammarWithLexer;
use referencing::{Draft, Registry};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Tool;
use super::lexemes::Lexemes;
use super::lexer_cost::TOO_TANGLED;
use super::lowering::Lark;
use crate::text::reply::Parameters;
use logic::Expander;
use nodes::Nodes;
pub(super) use notation::Dialect;

const BASE_URI: &str = "json-schema:///";

/// A schema on its way to [`to_lark`], which runs under the limits of a trial.
#[derive(Deserialize, Serialize)]
struct Source {
    text: String,
    /// The tool whose arguments it describes.
    tool: Option<String>,
    /// Whether a keyword that cannot be enforced is an error, or is passed over.
    is_strict: bool,
    dialect: Dialect,
}

pub(super) fn of_reply(schema: &str) -> GrammarWithLexer {
    let source = Source { text: schema.into(), tool: None, is_strict: true, dialect: Dialect::Json };
    GrammarWithLexer::from_json_schema(json!(source))
}

pub(super) fn of_arguments(tool: &Tool, dialect: Dialect) -> GrammarWithLexer {
    let parameters = tool.parameters.as_ref().filter(|schema| !schema.is_null());
    let text = parameters.map_or_else(|| r#"{"properties": {}}"#.into(), Value::to_string);
    let source = Source { text, tool: Some(tool.name.clone()), is_strict: tool.strict, dialect };
    GrammarWithLexer::from_json_schema(json!(source))
}

/// Takes the `json_schema` of a grammar that [`of_reply`] or [`of_arguments`] made.
pub(super) fn to_lark(source: Value) -> Result<Lark, String> {
    let source: Source = serde_json::from_value(source).expect("this module wrote it");
    // Overlapping branches can take exponential work to tell apart.
    let compiled = compile(&source, true)
        .or_else(|reason| if source.is_strict { Err(reason) } else { compile(&source, false) });
    compiled.map_err(|reason| match &source.tool {
        Some(tool) => format!("{tool:?}: {reason}"),
        None => reason,
    })
}

fn compile(source: &Source, is_one_of_exact: bool) -> Result<Lark, String> {
    let mut schema = match serde_json::from_str(&source.text) {
        Ok(Value::Bool(true)) => json!({}),
        Ok(schema @ Value::Object(_)) => schema,
        Ok(_) => return Err("a schema must be a JSON object".into()),
        Err(error) => return Err(format!("it cannot be read as JSON: {error}")),
    };
    let parameters = Parameters::new(&schema);
    if source.tool.is_some() {
        schema["type"] = "object".into();
    }
    let draft = Draft::Draft202012.detect(&schema).unwrap_or(Draft::Draft202012);
    // The registry would ask for any meta-schema that it does not know, such as OpenAPI's.
    if let Some(keywords) = schema.as_object_mut() {
        keywords.shift_remove("$schema");
    }
    let resource = draft.create_resource(schema);
    let base = resource.id().unwrap_or(BASE_URI).to_owned();
    let registry = Registry::try_new(&base, resource).map_err(|error| error.to_string())?;
    let root = registry.try_resolver(&base).and_then(|resolver| resolver.lookup(""));
    let (root, resolver, _) = root.map_err(|error| error.to_string())?.into_inner();
    let nodes = Nodes::new(root, resolver, draft, source.tool.is_some());
    let mut expander = Expander::new(nodes, Lexemes::new(), source.is_strict);
    expander.is_one_of_exact = is_one_of_exact;
    let plans = expander.plans()?;
    // The estimate is far too high for the languages of numbers, so it is made for the patterns alone.
    let mut patterns = Lexemes::new();
    expander.patterns.keys().for_each(|text| drop(pattern::search(text, &mut patterns)));
    if patterns.is_too_tangled() {
        return Err(TOO_TANGLED.into());
    }
    let spelled = notation::spell(plans, &source.dialect, &parameters, &mut expander.lexemes);
    rules::write(&spelled, &mut expander.lexemes)
}
