//! Tools and earlier calls, under templates that would lose or refuse them.

use serde_json::{Value, json};

use super::conversations::{prompt_with, template, turn};
use super::masks::Model;
use super::replies::join;
use crate::text::{ChatOptions, Ending, Thinking, ThinkingFormat, ToolFormat};

/// Like gpt-oss's, it shows one call of a message, and wants descriptions and only one text beside a call.
const HARMONY: &str = "{{ reasoning_effort }}{% for t in tools or [] %}({{ t.function.name + t.function.description }}){% endfor %}\
    {% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}\
    {% if m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}\
    [{{ m.content or m.thinking }}]{{ m.tool_calls[0].function.name }}\
    {% else %}{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}{% endif %}<|end|>{% endfor %}\
    {% if add_generation_prompt %}<|start|>assistant{% endif %}";
const CONTENT_ONLY: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tools }}{% endfor %}";

fn text(source: &str, messages: &[Value]) -> String {
    let tools =
        json!({"tools": [{"type": "function", "function": {"name": "f"}}], "reasoning_effort": "none"});
    prompt_with(source, messages, Ending::Closed, tools).text().into()
}

fn exchange() -> Vec<Value> {
    let call = |name| json!({"id": name, "function": {"name": name, "arguments": {"a": [1, "é"]}}});
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": format!("of {id}")});
    let calls = json!({"role": "assistant", "content": "Wait.", "reasoning": "Hm", "tool_calls": [call("f"), call("g")]});
    vec![calls, result("g"), result("f")]
}

#[test]
fn formats_are_found_from_what_a_template_writes() {
    use ToolFormat::*;
    for (source, tools, thinking) in [
        ("<think><tool_call><function=f><parameter=a>", Some(QwenXml), Some(ThinkingFormat::Tags)),
        ("<tool_call>f<arg_key>", Some(Glm), None),
        ("<|channel>thought<|tool_call>call:", Some(Gemma4), Some(ThinkingFormat::Gemma4)),
        (HARMONY, Some(Harmony), Some(ThinkingFormat::Harmony)),
        ("<|start_of_role|><|tool_call|>Here is my response:", Some(Granite), Some(ThinkingFormat::Granite)),
        ("<|start_of_role|><tool_call>", Some(Hermes), None),
        ("<|tool|><|/tool|><|end|>", Some(Phi), None),
        ("Write functools[...]<|end|>", Some(Functools), None),
        ("<|user|><|end|>", None, None),
    ] {
        let template = template(source);
        assert_eq!((template.tool_format(), template.thinking_format()), (tools, thinking), "{source}");
    }
}

#[test]
fn template_of_single_calls_gets_each_with_its_result() {
    let expected = "low(f)<|start|>assistant[Hm\nWait.]f<|end|><|start|>tool<|message|>of f<|end|>\
                    <|start|>assistant[]g<|end|><|start|>tool<|message|>of g<|end|>";
    assert_eq!(text(HARMONY, &exchange()), expected);
}

#[test]
fn content_stays_before_its_calls_under_a_template_that_puts_it_after_their_results() {
    let source = "{% for m in messages if m.role != 'tool' %}\
        {% for c in m.tool_calls or [] %}({{ c.function.name }}){% endfor %}\
        {% for r in messages if m.tool_calls and r.role == 'tool' %}[{{ r.content }}]{% endfor %}\
        {{ m.content }}{% endfor %}";
    assert_eq!(text(source, &exchange()), "Wait.(f)(g)[of g][of f]");
}

#[test]
fn template_that_reads_no_calls_or_tools_gets_them_as_text() {
    let calls =
        r#"[{"name": "f", "arguments": {"a": [1, "é"]}}, {"name": "g", "arguments": {"a": [1, "é"]}}]"#;
    let messages = [vec![turn("system", "Be brief.")], exchange()].concat();
    assert_eq!(
        text(&format!("{{# <|/tool|> #}}{CONTENT_ONLY}"), &messages),
        format!(
            r#"[system]Be brief.[{{"name": "f"}}][assistant]Wait.<|tool_call|>{calls}<|/tool_call|>[tool]of g[tool]of f"#
        )
    );
}

#[test]
fn default_of_a_choice_becomes_text_for_a_template_that_needs_it() {
    let source = "{% for t in tools or [] %}{% for name, p in t.function.parameters.properties | items %}\
        {{ name + '=' + (p.default if p.enum or p.oneOf else p.default | tojson) }};{% endfor %}{% endfor %}";
    let properties = json!({"a": {"enum": [1, 2], "default": 1}, "b": {"oneOf": [{}], "default": null},
                            "c": {"enum": ["x"], "default": "x"}, "d": {"default": 2}});
    let tools = json!({"tools": [{"function": {"name": "f", "parameters": {"properties": properties}}}]});
    assert_eq!(
        prompt_with(source, &[turn("user", "Hi")], Ending::Closed, tools).text(),
        "a=1;b=null;c=x;d=2;"
    );
}

#[test]
fn earlier_arguments_spell_no_special_token() {
    let (source, tokenizer) =
        ("{{ messages[0].tool_calls[0].function.arguments.a }}<end>", Model::with_markers().tokenizer);
    let message = json!({"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"a": "<end>"}}}]});
    let prompt = template(source).prompt(&[message], &ChatOptions::default(), &tokenizer).unwrap();
    assert_eq!(prompt.text(), "<end><end>");
    assert_eq!(prompt.encode(&tokenizer, false).unwrap().iter().filter(|&&token| token == 257).count(), 1);
}

#[test]
fn call_that_was_cut_short_is_closed_for_a_template_that_needs_an_object() {
    let of_calls = |body| {
        [
            "{% for m in messages %}{% for c in m.tool_calls or [] %}{{ c.function.name }}:",
            body,
            "{% endfor %}{% endfor %}",
        ]
        .concat()
    };
    let pairs =
        of_calls("{% for key, value in c.function.arguments | items %}{{ key }}={{ value }};{% endfor %}");
    let cut = r#"{"n": 1, "a": "\u003cend> Os"#;
    let messages = [
        json!({"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": cut}}]}),
    ];
    assert_eq!(text(&of_calls("{{ c.function.arguments }}"), &messages), format!("f:{cut}"));
    let tokenizer = Model::with_markers().tokenizer;
    let prompt = template(&pairs).prompt(&messages, &ChatOptions::default(), &tokenizer).unwrap();
    assert_eq!(prompt.text(), "f:n=1;a=<end> Os;");
    assert!(!prompt.encode(&tokenizer, false).unwrap().contains(&257));
}

#[test]
fn harmony_starts_in_a_header_or_in_the_message_that_is_continued() {
    let quoted = "<|start|>assistant<|channel|>analysis<|message|>";
    let parser = |messages: &[Value], ending| {
        prompt_with(HARMONY, messages, ending, Value::Null).reply_parser(true, None)
    };
    for ending in [Ending::GenerationPrompt, Ending::Closed] {
        let reply = join(parser(&[turn("user", quoted)], ending), ["<|channel|>final<|message|>So"]);
        assert_eq!((reply.reasoning.as_str(), reply.content.as_str()), ("", "So"));
    }
    let continued = parser(&[turn("user", "Hi"), turn("assistant", "a <")], Ending::Open);
    assert_eq!(continued.thinking(), Thinking::Off);
    assert_eq!(join(continued, [" b"]).content, " b");
}
