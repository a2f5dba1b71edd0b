//! Tools and earlier calls, put in the form that one template reads so that none of them is lost.

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value, json};

use super::messages::{self, THINKING_KEYS, role};
use crate::text::ToolFormat;
use crate::text::reply::{Body, Several, closed_object};

const NAMES: [&str; 2] = ["qz_first", "qz_second"];
const OFFERED: &str = "qz_offered";
const CONTENT: &str = "qz_content";
const RESULT: &str = "qz_result";

/// What a template does with tools, found by giving it small conversations.
#[derive(Clone, Copy)]
pub(super) struct CallReading {
    /// It prints a message's content and drops its calls, as Granite 3's does.
    drops_calls: bool,
    /// It drops or refuses a message's second call, as gpt-oss's and Llama 3's do.
    takes_one_call: bool,
    /// It refuses content beside the thinking of a message with calls, as gpt-oss's does.
    takes_one_text: bool,
    /// It takes the content beside calls for the answer to their results, and ends the turn there, as Gemma 4's does.
    defers_content: bool,
    /// It drops or refuses arguments that are text, as Qwen3.5's and Gemma 4's do.
    needs_objects: bool,
    needs_descriptions: bool,
    /// It takes the default of an `enum` or a `oneOf` for a string, as gpt-oss's does.
    needs_text_defaults: bool,
    /// It has no variable `tools`, and reads their JSON from the system message, as Phi-4-mini's does.
    takes_tools_in_system: bool,
}

impl CallReading {
    /// `render` takes the messages and the tools.
    pub(super) fn probe(render: impl Fn(Vec<Value>, Value) -> Option<String>) -> Self {
        let tools = |description: Option<&str>| {
            let mut function = json!({"name": OFFERED, "parameters": {"type": "object", "properties": {}}});
            description.into_iter().for_each(|text| function["description"] = text.into());
            json!([{"type": "function", "function": function}])
        };
        let user = json!({"role": "user", "content": "x"});
        let exchange = |count: usize, text: &str, arguments: Value| {
            let ids = &["123456789", "987654321"][..count];
            let call = |(id, name)| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
            let calls: Value = ids.iter().zip(NAMES).map(call).collect();
            let mut message =
                json!({"role": "assistant", "content": text, "thinking": text, "tool_calls": calls});
            messages::name_thinking(&mut message);
            let results = ids.iter().map(|id| json!({"role": "tool", "tool_call_id": id, "content": RESULT}));
            render([user.clone(), message].into_iter().chain(results).collect(), tools(Some("x")))
        };
        let shows = |prompt: Option<String>, text: &str| prompt.map(|prompt| prompt.contains(text));
        let first = shows(exchange(1, "", json!({})), NAMES[0]);
        let offered = shows(render(vec![user.clone()], tools(Some("x"))), OFFERED);
        let mut with_default = tools(Some("x"));
        with_default[0]["function"]["parameters"]["properties"]["a"] =
            json!({"type": "integer", "description": "x", "enum": [1], "default": 1});
        let system = json!({"role": "system", "content": "x", "tools": OFFERED});
        Self {
            drops_calls: first == Some(false),
            takes_one_call: first == Some(true) && shows(exchange(2, "", json!({})), NAMES[1]) != Some(true),
            takes_one_text: first == Some(true) && exchange(1, "x", json!({})).is_none(),
            defers_content: exchange(1, CONTENT, json!({})).is_some_and(|prompt| {
                prompt.split_once(RESULT).is_some_and(|(_, after)| after.contains(CONTENT))
            }),
            needs_objects: first == Some(true)
                && shows(exchange(1, "", json!(NAMES[1])), NAMES[1]) != Some(true),
            needs_descriptions: offered.is_some() && render(vec![user.clone()], tools(None)).is_none(),
            needs_text_defaults: offered.is_some() && render(vec![user.clone()], with_default).is_none(),
            takes_tools_in_system: offered == Some(false)
                && shows(render(vec![system, user], Value::Null), OFFERED) == Some(true),
        }
    }

    /// Makes an object of arguments that are still text, as those of a call that was cut short are.
    pub(super) fn close_arguments(self, arguments: &mut Value) {
        if let Some(object) = arguments.as_str().filter(|_| self.needs_objects).and_then(closed_object) {
            *arguments = object;
        }
    }

    /// `dumps` is the template's `tojson`.
    pub(super) fn adapt(
        self,
        messages: &mut Vec<Value>,
        variables: &mut Map<String, Value>,
        format: Option<ToolFormat>,
        dumps: impl Fn(&Value) -> String,
    ) {
        for message in messages.iter_mut().filter(|message| has_calls(message)) {
            if let Some(text) =
                format.filter(|_| self.drops_calls).and_then(|it| written(message, it, &dumps))
            {
                message["content"] =
                    (messages::joined(&message["content"]).unwrap_or_default() + &text).into();
            }
            if self.takes_one_text {
                merge_content_into_thinking(message);
            }
        }
        if self.defers_content {
            *messages = with_content_before_calls(std::mem::take(messages));
        }
        if self.takes_one_call {
            *messages = with_a_message_for_each_call(std::mem::take(messages));
        }
        let tools = variables.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten();
        let mut functions: Vec<_> =
            tools.filter_map(|tool| tool.get_mut("function")?.as_object_mut()).collect();
        for function in functions.iter_mut().filter(|_| self.needs_descriptions) {
            if function.get("description").is_none_or(Value::is_null) {
                function.insert("description".into(), "".into());
            }
        }
        for function in functions.iter_mut().filter(|_| self.needs_text_defaults) {
            let properties = function.get_mut("parameters").and_then(|it| it.get_mut("properties"));
            for property in properties.and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut) {
                let is_choice = property.get("enum").or(property.get("oneOf")).is_some();
                if let Some(default) = property.get_mut("default").filter(|it| is_choice && !it.is_string()) {
                    *default = dumps(default).into();
                }
            }
        }
        if self.takes_tools_in_system && !functions.is_empty() {
            if messages.first().is_none_or(|first| !matches!(role(first), "system" | "developer")) {
                messages.insert(
                    0,
                    json!({"role": "system", "content": "You are a helpful assistant that can call tools."}),
                );
            }
            messages[0]["tools"] = dumps(&json!(functions)).into();
        }
    }
}

pub(super) fn has_calls(message: &Value) -> bool {
    message["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty())
}

/// The arguments of each of a message's calls.
pub(super) fn arguments(message: &mut Value) -> impl Iterator<Item = &mut Value> {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.filter_map(|call| call.pointer_mut("/function/arguments"))
}

/// A message's calls as the model wrote them, if each is a JSON object.
fn written(message: &Value, format: ToolFormat, dumps: impl Fn(&Value) -> String) -> Option<String> {
    let syntax = format.syntax();
    let Body::Object(key) = syntax.bodies[0] else { return None };
    let calls = message["tool_calls"].as_array()?.iter().map(|call| call.get("function").unwrap_or(call));
    let calls = calls.map(|call| dumps(&json!({"name": call["name"], key: call["arguments"]})));
    let marked = |body: String| {
        [syntax.opens[0], syntax.padding, &body, syntax.padding, syntax.close.unwrap_or("")].concat()
    };
    Some(match syntax.several {
        Several::Listed => marked(format!("{}{}]", syntax.list_opening(), Vec::from_iter(calls).join(", "))),
        Several::Repeated(between) => Vec::from_iter(calls.map(marked)).join(between),
        Several::Never => calls.map(marked).collect(),
    })
}

fn merge_content_into_thinking(message: &mut Value) {
    messages::name_thinking(message);
    let texts =
        [&message["thinking"], &message["content"]].map(|text| messages::joined(text).unwrap_or_default());
    if texts.iter().all(|text| !text.is_empty()) {
        THINKING_KEYS.into_iter().for_each(|key| message[key] = texts.join("\n").into());
        message["content"] = "".into();
    }
}

/// What was said before calls that have results gets a message of its own.
fn with_content_before_calls(messages: Vec<Value>) -> Vec<Value> {
    let (mut split, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let has_text = messages::joined(&message["content"]).is_some_and(|text| !text.trim().is_empty());
        if has_text && has_calls(&message) && messages.peek().is_some_and(|next| role(next) == "tool") {
            let calls = message.as_object_mut().and_then(|fields| fields.remove("tool_calls"));
            let of_calls = json!({"role": "assistant", "content": "", "tool_calls": calls});
            split.push(std::mem::replace(&mut message, of_calls));
        }
        split.push(message);
    }
    split
}

/// Each call is followed by its result: the one with its id, or else the next.
fn with_a_message_for_each_call(messages: Vec<Value>) -> Vec<Value> {
    let (mut split, mut messages) = (Vec::new(), VecDeque::from(messages));
    while let Some(mut message) = messages.pop_front() {
        let Some(calls) =
            message.get_mut("tool_calls").and_then(Value::as_array_mut).filter(|it| it.len() > 1)
        else {
            split.push(message);
            continue;
        };
        let calls = std::mem::take(calls);
        let mut results =
            Vec::from_iter(std::iter::from_fn(|| messages.pop_front_if(|next| role(next) == "tool")));
        let places: HashMap<_, _> = calls.iter().map(|call| call["id"].as_str()).zip(0..).collect();
        // Ids that repeat say nothing.
        let owner = |result: &Value| {
            places.get(&result["tool_call_id"].as_str()).copied().filter(|_| places.len() == calls.len())
        };
        results.sort_by_cached_key(|result| owner(result).unwrap_or(usize::MAX));
        let mut results = results.into_iter().peekable();
        for (place, call) in calls.iter().enumerate() {
            message["tool_calls"] = json!([call]);
            split.push(std::mem::replace(&mut message, json!({"role": "assistant", "content": ""})));
            split.extend(results.next_if(|result| owner(result).is_none_or(|it| it <= place)));
        }
        split.extend(results);
    }
    split
}
