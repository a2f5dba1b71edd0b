//! A conversation, put in the form that one template reads so that none of it is lost.

use serde_json::{Value, json};

use super::reading::{ContentForms, Fate, Reading};

/// Templates and clients each know an earlier turn's thinking by one of these. The first counts most.
pub(super) const THINKING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// The form in which a template gets a message's `content`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContentFormat {
    /// As it came if the template reads that form, and otherwise in the form that it does read.
    #[default]
    Auto,
    /// One string, with a line end between parts.
    String,
    /// A list of parts like `{"type": "text", "text": "Hi"}`.
    Parts,
}

pub(super) fn role(message: &Value) -> &str {
    message["role"].as_str().unwrap_or_default()
}

/// Whether a message has the words of someone other than the model and those who instruct it.
pub(super) fn is_from_outside(message: &Value) -> bool {
    !matches!(role(message), "system" | "developer" | "assistant")
}

/// The text of a content that is a string, or parts that all have text.
pub(super) fn joined(content: &Value) -> Option<String> {
    match content {
        Value::Array(parts) => {
            Some(parts.iter().map(|part| part["text"].as_str()).collect::<Option<Vec<_>>>()?.join("\n"))
        }
        _ => content.as_str().map(str::to_owned),
    }
}

pub(super) fn adapt(messages: Vec<Value>, reading: &Reading, format: ContentFormat) -> Vec<Value> {
    let mut messages = with_instructions_in_place(messages, reading);
    for message in &mut messages {
        let forms = match format {
            ContentFormat::Auto => reading.forms(role(message)),
            ContentFormat::String => ContentForms { string: true, one_part: false, parts: false },
            ContentFormat::Parts => ContentForms { string: false, one_part: true, parts: true },
        };
        let Some(content) = message.get_mut("content") else { continue };
        let is_read = if content.is_array() { forms.parts } else { forms.string };
        if !is_read && let Some(text) = joined(content) {
            *content = if forms.one_part && !forms.string {
                json!([{"type": "text", "text": text}])
            } else {
                text.into()
            };
        }
    }
    messages
}

/// Gives `developer` the role that the template knows, and moves instructions that it would lose into the first.
fn with_instructions_in_place(messages: Vec<Value>, reading: &Reading) -> Vec<Value> {
    let instructs = |message: &Value| matches!(role(message), "system" | "developer");
    let leading = messages.iter().take_while(|message| instructs(message)).count();
    let (mut kept, mut moved) = (Vec::new(), Vec::new());
    for (index, mut message) in messages.into_iter().enumerate() {
        let is_developer = role(&message) == "developer";
        if is_developer && !reading.knows_developer {
            message["role"] = "system".into();
        }
        let is_lost = match reading.later[usize::from(is_developer && reading.knows_developer)] {
            Fate::Shown => false,
            Fate::Dropped => true,
            // Moving a system message out of the conversation changes its meaning, so there the refusal stands.
            Fate::Refused => index < leading || is_developer,
        };
        if index > 0 && instructs(&message) && is_lost { moved.push(message) } else { kept.push(message) }
    }
    if !moved.is_empty() {
        if leading > 0 {
            moved.insert(0, kept.remove(0));
        }
        let texts = moved.iter().filter_map(|message| joined(&message["content"]));
        let text = texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n");
        kept.insert(0, moved.swap_remove(0));
        kept[0]["content"] = text.into();
    }
    kept
}

/// Puts a message's thinking under each name that it lacks.
pub(super) fn name_thinking(message: &mut Value) {
    let thought = THINKING_KEYS.iter().map(|&key| &message[key]).find(|thought| !thought.is_null()).cloned();
    if let (Some(thought), Some(fields)) = (thought, message.as_object_mut()) {
        for key in THINKING_KEYS {
            fields.entry(key).or_insert_with(|| thought.clone());
        }
    }
}
