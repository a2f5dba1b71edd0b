//! What a template reads, found by giving it small conversations and seeing what reaches the prompt.

use serde_json::{Value, json};

const FIRST: &str = "QzFirstText";
const SECOND: &str = "QzSecondText";
/// The first system message, where a later one is tried.
const LEADING: &str = "QzLeadingText";
/// A key of a part, which shows in the prompt only if the template prints the part as a value.
const TRACER: &str = "qz_tracer";

/// The forms in which a message's content gets into the prompt whole.
#[derive(Clone, Copy)]
pub(super) struct ContentForms {
    pub(super) string: bool,
    pub(super) one_part: bool,
    pub(super) parts: bool,
}

/// What becomes of a system message that is not the first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Shown,
    /// It is lost, or it takes the first one's place, as under DeepSeek-R1's template.
    Dropped,
    Refused,
}

#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// For the system, the user, the assistant and a tool.
    forms: [ContentForms; 4],
    pub(super) knows_developer: bool,
    /// For the system's role and the developer's.
    pub(super) later: [Fate; 2],
}

impl Reading {
    pub(super) fn probe(source: &str, render: impl Fn(Vec<Value>) -> Option<String>) -> Self {
        let fate = |role: &str, is_later: bool, content: &Value| {
            // The other messages need a form that the template takes too.
            let prompts = [false, true]
                .into_iter()
                .filter_map(|in_parts| render(conversation(role, is_later, content, in_parts)));
            let texts = [FIRST, SECOND].into_iter().filter(|text| content.to_string().contains(text));
            let texts = texts.chain(is_later.then_some(LEADING));
            let fates = prompts
                .map(|prompt| texts.clone().all(|text| prompt.contains(text)) && !prompt.contains(TRACER));
            fates.max().map_or(Fate::Refused, |is_shown| if is_shown { Fate::Shown } else { Fate::Dropped })
        };
        let contents = [json!(FIRST), parts(&[FIRST]), parts(&[FIRST, SECOND])];
        let forms = ["system", "user", "assistant", "tool"].map(|role| {
            let [string, one_part, parts] =
                contents.each_ref().map(|content| fate(role, false, content) == Fate::Shown);
            ContentForms { string, one_part, parts }
        });
        let instruction = &contents[usize::from(!forms[0].string && forms[0].one_part)];
        // Many templates print any role, also those that their models have never seen.
        let names_developer = source.contains("'developer'") || source.contains("\"developer\"");
        Self {
            forms,
            knows_developer: names_developer && fate("developer", false, instruction) == Fate::Shown,
            later: ["system", "developer"].map(|role| fate(role, true, instruction)),
        }
    }

    /// Whether a user's words got into the prompt in any form.
    pub(super) fn shows_users(&self) -> bool {
        self.forms[1].string || self.forms[1].one_part
    }

    pub(super) fn forms(&self, role: &str) -> ContentForms {
        let forms = match role {
            "system" | "developer" => self.forms[0],
            "assistant" => self.forms[2],
            "tool" => self.forms[3],
            _ => self.forms[1],
        };
        if forms.string || forms.one_part { forms } else { self.forms[1] }
    }
}

fn parts(texts: &[&str]) -> Value {
    texts.iter().map(|text| json!({"type": "text", "text": text, TRACER: 0})).collect()
}

/// The shortest conversation that has `content` in `role`. The other messages are strings, or `in_parts`.
fn conversation(role: &str, is_later: bool, content: &Value, in_parts: bool) -> Vec<Value> {
    const ID: &str = "123456789";
    let turn = |role| {
        let text = if role == "system" { LEADING } else { "x" };
        // A tracer in another message would hide that this one is read.
        let content = if in_parts { json!([{"type": "text", "text": text}]) } else { text.into() };
        json!({"role": role, "content": content})
    };
    let mut message = json!({"role": role, "content": content});
    match role {
        _ if is_later => vec![turn("system"), turn("user"), turn("assistant"), message, turn("user")],
        "user" => vec![message],
        "assistant" => vec![turn("user"), message, turn("user")],
        "tool" => {
            let mut call = turn("assistant");
            call["tool_calls"] =
                json!([{"id": ID, "type": "function", "function": {"name": "f", "arguments": {}}}]);
            message["tool_call_id"] = ID.into();
            vec![turn("user"), call, message]
        }
        _ => vec![message, turn("user")],
    }
}
