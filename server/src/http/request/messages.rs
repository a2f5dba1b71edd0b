//! A chat's messages, and the prompt that the model's template makes of them.

use everyarch_engine::text::{ChatOptions, Ending, Prompt, ToolFormat};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::{thinking, unsupported};
use crate::http::Model;
use crate::http::body::{Body, required};
use crate::http::error::{ApiError, at_most, excerpt};

const MAX_MESSAGES: usize = 16_384;
const MAX_PARTS: usize = 65_536;
/// A template's own values take up to a hundred times their size as JSON.
const MAX_STRUCTURED_BYTES: usize = 2 << 20;

/// The parts of a chat that may hold any JSON, still as text.
#[derive(Deserialize)]
struct Structured<'a> {
    #[serde(borrow)]
    messages: Option<Vec<Calls<'a>>>,
    chat_template_kwargs: Option<&'a RawValue>,
    tools: Option<&'a RawValue>,
    documents: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with a role and a content")]
struct Calls<'a> {
    #[serde(borrow)]
    tool_calls: Option<&'a RawValue>,
}

#[derive(Deserialize, ToSchema)]
pub(crate) struct Conversation {
    #[schema(value_type = Vec<Message>, min_items = 1)]
    messages: Option<Vec<Message>>,
    add_generation_prompt: Option<bool>,
    /// Leaves the last message open, for the model to go on with.
    continue_final_message: Option<bool>,
    /// Variables for the chat template, such as `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    tools: Option<Vec<Value>>,
    documents: Option<Vec<Value>>,
    #[serde(skip)]
    pub(crate) thinking: thinking::Fields,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "a message with a role and a content")]
struct Message {
    #[schema(examples("system", "user", "assistant", "tool"))]
    role: String,
    /// Only the assistant's may be null.
    content: Option<Content>,
    name: Option<String>,
    /// An earlier turn's thinking, like `reasoning_content` and `thinking`.
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    thinking: Option<String>,
    /// What an assistant said in place of a content.
    refusal: Option<String>,
    #[schema(ignore, value_type = Option<Value>)]
    function_call: Option<IgnoredAny>,
    #[schema(ignore, value_type = Option<Value>)]
    audio: Option<IgnoredAny>,
    tool_call_id: Option<String>,
    /// The calls of an earlier reply, as it gave them.
    #[schema(value_type = Option<Vec<Object>>)]
    tool_calls: Option<Vec<Map<String, Value>>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected text, or a list of parts that each have a type")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize, ToSchema)]
#[schema(as = ContentPart)]
struct Part {
    #[schema(examples("text"))]
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    thinking: Option<String>,
}

impl Conversation {
    pub(crate) fn read(body: &Body) -> Result<Self, ApiError> {
        let Structured { messages, chat_template_kwargs, tools, documents } = body.fields()?;
        let calls = messages.into_iter().flatten().map(|message| ("messages", message.tool_calls));
        let others =
            [("chat_template_kwargs", chat_template_kwargs), ("tools", tools), ("documents", documents)];
        let mut bytes = 0;
        for (param, value) in calls.chain(others) {
            bytes += value.map_or(0, |value| value.get().len());
            if bytes > MAX_STRUCTURED_BYTES {
                let message = format!(
                    "tool calls, tools, documents and chat_template_kwargs can have at most {} MiB together; \
                     shorten {param}",
                    MAX_STRUCTURED_BYTES >> 20
                );
                return Err(ApiError::invalid(param, message));
            }
        }
        Ok(Self { thinking: body.fields()?, ..body.fields()? })
    }

    pub(crate) fn is_given(&self) -> bool {
        self.messages.is_some()
    }

    pub(crate) fn prompt(self, model: &Model) -> Result<Prompt, ApiError> {
        let messages = required("messages", self.messages)?;
        if messages.is_empty() {
            return Err(ApiError::invalid("messages", "messages is empty; it needs at least one message"));
        }
        at_most("messages", messages.len(), MAX_MESSAGES, "messages")?;
        let parts = |message: &Message| {
            if let Some(Content::Parts(parts)) = &message.content { parts.len() } else { 0 }
        };
        at_most("messages", messages.iter().map(parts).sum(), MAX_PARTS, "parts of content")?;
        let (tokenizer, template) = (model.tokenizer("messages")?, model.template()?);

        let mut options = ChatOptions::default();
        options.ending = match (self.continue_final_message, self.add_generation_prompt) {
            (Some(true), Some(true)) => {
                let message = "continue_final_message and add_generation_prompt cannot both be true";
                return Err(ApiError::invalid("continue_final_message", message));
            }
            (Some(true), _) => Ending::Open,
            (_, Some(false)) => Ending::Closed,
            _ => Ending::GenerationPrompt,
        };
        options.variables = model.text.template_variables.clone();
        self.thinking.apply(&mut options.variables);
        let given = self.chat_template_kwargs.into_iter().flatten();
        options.variables.extend(given.filter(|(_, value)| !value.is_null()));
        options.variables.extend(present([
            ("tools", self.tools.filter(|tools| !tools.is_empty()).into()),
            ("documents", self.documents.into()),
        ]));
        let id_length = model.text.tool_format.and_then(ToolFormat::id_length);
        let messages =
            messages.into_iter().enumerate().map(|(index, message)| message.for_template(index, id_length));
        let messages: Vec<_> = messages.collect::<Result<_, _>>()?;
        template
            .prompt(&messages, &options, tokenizer)
            .map_err(|error| ApiError::invalid("messages", excerpt(&error.to_string())))
    }
}

impl Message {
    /// The message as templates expect it: with a content, and tool arguments as objects.
    fn for_template(mut self, index: usize, id_length: Option<usize>) -> Result<Value, ApiError> {
        let param = format!("messages[{index}].content");
        let role = template_role(self.role);
        let lacking = [("function_call", self.function_call), ("audio", self.audio)];
        if let Some((name, _)) = lacking.iter().find(|(_, value)| value.is_some()) {
            return Err(unsupported::error(
                &format!("messages[{index}].{name}"),
                &format!("{name} in a message"),
            ));
        }
        let content: Value = match self.content {
            Some(Content::Text(text)) => text.into(),
            Some(Content::Parts(parts)) => {
                let (thoughts, parts): (Vec<_>, _) =
                    parts.into_iter().partition(|part| part.r#type == "thinking");
                let texts = |parts: Vec<Part>| {
                    parts.into_iter().map(|part| part.text(&param)).collect::<Result<Vec<_>, _>>()
                };
                if !thoughts.is_empty() {
                    self.reasoning.get_or_insert(texts(thoughts)?.join("\n"));
                }
                match texts(parts)? {
                    texts if texts.is_empty() => "".into(),
                    texts => texts.into_iter().map(|text| json!({"type": "text", "text": text})).collect(),
                }
            }
            None if role == "assistant" => self.refusal.unwrap_or_default().into(),
            None => required(&param, None)?,
        };
        let mut calls = self.tool_calls.filter(|calls| !calls.is_empty());
        for call in calls.iter_mut().flatten() {
            if let Some(arguments) =
                call.get_mut("function").and_then(|function| function.get_mut("arguments"))
            {
                parse_arguments(arguments);
            }
            if let Some(Value::String(id)) = call.get_mut("id") {
                fit_id(id, id_length);
            }
        }
        self.tool_call_id.iter_mut().for_each(|id| fit_id(id, id_length));
        let fields = present([
            ("role", role.into()),
            ("content", content),
            ("name", self.name.into()),
            ("reasoning", self.reasoning.into()),
            ("reasoning_content", self.reasoning_content.into()),
            ("thinking", self.thinking.into()),
            ("tool_call_id", self.tool_call_id.into()),
            ("tool_calls", calls.into()),
        ]);
        Ok(Value::Object(fields.collect()))
    }
}

/// Templates know the standard roles only in lower case, and some silently drop a message with any other.
fn template_role(role: String) -> String {
    match role.trim().to_ascii_lowercase().as_str() {
        standard @ ("system" | "developer" | "user" | "assistant" | "tool") => standard.into(),
        _ => role,
    }
}

/// Text that is not JSON, such as a call that `max_tokens` cut short, stays text.
fn parse_arguments(arguments: &mut Value) {
    let Some(text) = arguments.as_str().or(arguments.is_null().then_some("")) else { return };
    if let Ok(parsed) = serde_json::from_str(if text.trim().is_empty() { "{}" } else { text }) {
        *arguments = parsed;
    }
}

/// Gives an id the `length` that the template wants. A long one keeps its end, as in vLLM.
fn fit_id(id: &mut String, length: Option<usize>) {
    let Some(length) = length else { return };
    *id = match id.chars().count().checked_sub(length) {
        Some(extra) => id.chars().skip(extra).collect(),
        None => Sha256::digest(&id)
            .iter()
            .take(length)
            .filter_map(|&byte| char::from_digit(u32::from(byte) % 36, 36))
            .collect(),
    };
}

impl Part {
    fn text(self, param: &str) -> Result<String, ApiError> {
        match self.r#type.as_str() {
            "text" | "input_text" | "output_text" | "refusal" | "thinking" => self
                .text
                .or(self.refusal)
                .or(self.thinking)
                .ok_or_else(|| ApiError::invalid(param, format!("a text part of {param} has no text"))),
            other => Err(unsupported::error(param, &format!("content of type {:?}", excerpt(other)))),
        }
    }
}

/// Templates test whether a key is defined, so one that is unset must be absent, not null.
fn present<const N: usize>(fields: [(&str, Value); N]) -> impl Iterator<Item = (String, Value)> {
    fields.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.to_owned(), value))
}
