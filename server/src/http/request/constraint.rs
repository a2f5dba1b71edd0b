//! The fields that ask for structured output, in OpenAI's, vLLM's and SGLang's spellings.

use everyarch_engine::text::Constraint;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::grammars::Structure;
use super::unsupported;
use crate::http::body::{Body, required};
use crate::http::error::{ApiError, at_most};

/// A schema takes up to forty times its size once it is parsed.
const MAX_SCHEMA_BYTES: usize = 1 << 20;

/// At most one of these may be set.
#[derive(Deserialize, ToSchema)]
pub(crate) struct Fields {
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    /// A JSON schema, or its text.
    #[schema(value_type = Option<Value>)]
    guided_json: Option<Box<RawValue>>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    /// A JSON schema, or its text.
    #[schema(value_type = Option<Value>)]
    json_schema: Option<Box<RawValue>>,
    regex: Option<String>,
    ebnf: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object with a type")]
struct ResponseFormat {
    r#type: ResponseType,
    json_schema: Option<NamedSchema>,
    /// Where some clients put the schema.
    #[schema(value_type = Option<Value>)]
    schema: Option<Box<RawValue>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ResponseType {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object with a schema")]
struct NamedSchema {
    #[schema(value_type = Option<Value>)]
    schema: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(expecting = "an object with json, regex, choice or grammar")]
struct StructuredOutputs {
    /// A JSON schema, or its text.
    #[schema(value_type = Option<Value>)]
    json: Option<Box<RawValue>>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    /// In Lark's syntax, or GBNF.
    grammar: Option<String>,
    #[schema(ignore)]
    structural_tag: Option<String>,
    #[schema(ignore)]
    whitespace_pattern: Option<String>,
    #[schema(ignore)]
    disable_any_whitespace: Option<bool>,
    #[schema(ignore)]
    disable_additional_properties: Option<bool>,
}

/// The form that the request gives its replies, if it gives one.
pub(crate) fn read(body: &Body) -> Result<Option<Structure>, ApiError> {
    let fields: Fields = body.fields()?;
    let outputs = fields.structured_outputs.unwrap_or_default();
    let lacking = [
        ("structured_outputs.structural_tag", outputs.structural_tag.is_some()),
        ("structured_outputs.whitespace_pattern", outputs.whitespace_pattern.is_some()),
        ("structured_outputs.disable_any_whitespace", outputs.disable_any_whitespace == Some(true)),
        (
            "structured_outputs.disable_additional_properties",
            outputs.disable_additional_properties == Some(true),
        ),
    ];
    unsupported::refuse_named(lacking.into_iter().filter_map(|(param, asked)| asked.then_some(param)))?;
    // SGLang's clients send an empty string for none.
    let filled = |text: &String| !text.is_empty();
    let schemas = [
        ("structured_outputs.json", outputs.json),
        ("guided_json", fields.guided_json),
        ("json_schema", fields.json_schema.filter(|schema| schema.get() != r#""""#)),
    ];
    let mut asked = vec![
        ("response_format", fields.response_format.map_or(Ok(None), ResponseFormat::constraint)?),
        (
            "structured_outputs.json_object",
            outputs.json_object.filter(|&on| on).map(|_| Constraint::JsonObject),
        ),
        ("structured_outputs.regex", outputs.regex.map(Constraint::Regex)),
        ("structured_outputs.choice", outputs.choice.map(Constraint::Choice)),
        ("structured_outputs.grammar", outputs.grammar.map(Constraint::Grammar)),
        ("guided_regex", fields.guided_regex.map(Constraint::Regex)),
        ("guided_choice", fields.guided_choice.map(Constraint::Choice)),
        ("guided_grammar", fields.guided_grammar.map(Constraint::Grammar)),
        ("regex", fields.regex.filter(filled).map(Constraint::Regex)),
        ("ebnf", fields.ebnf.filter(filled).map(Constraint::Grammar)),
    ];
    for (param, value) in schemas {
        asked.push((param, value.map(|value| schema(param, &value)).transpose()?));
    }
    let mut asked = asked.into_iter().filter_map(|(param, constraint)| Some((param, constraint?)));
    match (asked.next(), asked.next()) {
        (Some((first, _)), Some((second, _))) => Err(ApiError::invalid(
            first,
            format!("{first} and {second} both give the reply's form; keep only one"),
        )),
        (only, _) => Ok(only.map(|(param, constraint)| Structure::new(param, constraint))),
    }
}

impl ResponseFormat {
    fn constraint(self) -> Result<Option<Constraint>, ApiError> {
        const PARAM: &str = "response_format.json_schema.schema";
        Ok(match (self.r#type, self.json_schema.and_then(|named| named.schema).or(self.schema)) {
            (ResponseType::Text, _) => None,
            (ResponseType::JsonObject, None) => Some(Constraint::JsonObject),
            (_, given) => Some(schema(PARAM, &required(PARAM, given)?)?),
        })
    }
}

fn schema(param: &str, json: &RawValue) -> Result<Constraint, ApiError> {
    at_most(param, json.get().len(), MAX_SCHEMA_BYTES, "bytes")?;
    let text: String = serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().into());
    let text = text.trim_start_matches('\u{feff}');
    let unreadable = |error| ApiError::invalid(param, format!("{param} cannot be read as JSON: {error}"));
    serde_json::from_str::<IgnoredAny>(text).map_err(unreadable)?;
    Ok(Constraint::JsonSchemaText(text.into()))
}
