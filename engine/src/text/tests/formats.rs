//! Formats whose arguments are not plain JSON. Each call is written from a value, which must come back.

use proptest::prelude::*;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::replies::{Reply, check, cut_anywhere, join, seeded};
use crate::mutation::{self, mutants};
use crate::text::ToolFormat::{Functools, Gemma4, Glm, Granite, Harmony, Hermes, Phi, QwenXml};
use crate::text::{Part, ReplyParser, Thinking, ThinkingFormat, Tool, ToolFormat};

pub(super) const FORMATS: [ToolFormat; 8] = [QwenXml, Glm, Gemma4, Harmony, Granite, Phi, Functools, Hermes];

fn gemma(value: &Value) -> String {
    let list = |items: Vec<String>| items.join(",");
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", list(items.iter().map(gemma).collect())),
        Value::Object(fields) => {
            let mut fields: Vec<_> = fields.iter().collect();
            fields.sort_by_key(|&(key, _)| key);
            format!(
                "{{{}}}",
                list(fields.iter().map(|(key, value)| format!("{key}:{}", gemma(value))).collect())
            )
        }
        _ => value.to_string(),
    }
}

/// One call of `f`, laid out as the format's template does.
pub(super) fn written(format: ToolFormat, arguments: &Value) -> String {
    let pairs = |pair: fn(&str, &str) -> String| -> String {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        arguments.as_object().unwrap().iter().map(|(key, value)| pair(key, &text(value))).collect()
    };
    let object = format!(r#"{{"name": "f", "arguments": {arguments}}}"#);
    match format {
        QwenXml => {
            let pairs = pairs(|key, value| format!("<parameter={key}>\n{value}\n</parameter>\n"));
            format!("<tool_call>\n<function=f>\n{pairs}</function>\n</tool_call>")
        }
        Glm => {
            let pairs = pairs(|key, value| format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"));
            format!("<tool_call>f{pairs}</tool_call>")
        }
        Gemma4 => format!("<|tool_call>call:f{}<tool_call|>", gemma(arguments)),
        Harmony => format!("<|channel|>commentary to=functions.f <|constrain|>json<|message|>{arguments}"),
        Granite => format!("<|tool_call|>[{object}]"),
        Phi => format!("<|tool_call|>[{object}]<|/tool_call|>"),
        Functools => format!("functools[{object}]"),
        _ => format!("<tool_call>\n{object}\n</tool_call>"),
    }
}

pub(super) fn tool(parameters: Value) -> Tool {
    Tool { name: "f".into(), parameters: Some(parameters), strict: false }
}

pub(super) fn parser(format: ToolFormat, parameters: &Value) -> ReplyParser {
    ReplyParser::with_tools(
        Thinking::Possible,
        ThinkingFormat::Tags,
        Some(format),
        &[tool(parameters.clone())],
    )
}

/// The arguments of each call, in a reply that has nothing else.
#[track_caller]
fn arguments(format: ToolFormat, parameters: &Value, text: &str) -> Vec<Value> {
    let reply = cut_anywhere(&parser(format, parameters), text);
    assert_eq!((reply.reasoning.as_str(), reply.content.as_str()), ("", ""), "{text}");
    reply.calls.iter().map(|(_, arguments)| serde_json::from_str(arguments).expect(arguments)).collect()
}

fn of_text() -> Value {
    json!({"properties": {"text": {"type": "string"}}})
}

#[test]
fn every_type_comes_back_from_every_format() {
    let value = json!({"text": "  two\n\n\"lines\" \\n 世\t\u{1}\n", "n": -1.5e3, "on": true, "none": null,
                       "list": [1, "a,]", {"deep": {"k": ["}"]}}], "empty": {}, "blank": ""});
    for format in FORMATS {
        let between = if format == Harmony { "<|call|><|start|>assistant" } else { "\n" };
        let text = [written(format, &value), written(format, &json!({}))].join(between);
        assert_eq!(arguments(format, &of_text(), &text), [value.clone(), json!({})], "{format:?}");
    }
}

#[test]
fn schema_says_what_a_value_without_quotes_is() {
    let (text, optional) =
        (json!({"type": "string"}), json!({"anyOf": [{"type": "string"}, {"type": "null"}]}));
    let cases = [
        (
            &text,
            vec![
                ("5", json!("5")),
                ("null", json!("null")),
                ("[1]", json!("[1]")),
                ("\n a\n", json!("\n a\n")),
            ],
        ),
        (
            &optional,
            vec![("null", json!(null)), ("None", json!(null)), ("nulls", json!("nulls")), ("5", json!("5"))],
        ),
        (&json!({"$ref": "#/$defs/Zip"}), vec![("90210", json!("90210"))]),
        (
            &json!({"allOf": [{"$ref": "#/$defs/Zip"}], "nullable": true}),
            vec![("1", json!("1")), ("null", json!(null))],
        ),
        (&json!({"$ref": "#/$defs/Loop"}), vec![("1", json!(1)), ("a", json!("a"))]),
        (
            &json!({"enum": ["1", "None", null]}),
            vec![("1", json!("1")), ("None", json!("None")), ("null", json!(null))],
        ),
        (
            &json!({"type": ["string", "integer"]}),
            vec![("7", json!(7)), ("07", json!("07")), ("1.5", json!("1.5"))],
        ),
        (&json!({"type": "integer"}), vec![(" 7 ", json!(7)), ("seven", json!("seven"))]),
        (&json!({"type": "boolean"}), vec![("True", json!(true)), ("false", json!(false))]),
        (&json!({"type": "array"}), vec![("['it\\'s', None]", json!(["it's", null])), ("[[1", json!([[1]]))]),
        (
            &json!({}),
            vec![("{\"a\": 1}", json!({"a": 1})), ("{a} b", json!("{a} b")), ("\"a\"", json!("\"a\""))],
        ),
    ];
    let definitions = json!({"Zip": text, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}]}});
    for (schema, values) in cases {
        let named = json!({"$defs": definitions, "properties": {"a": schema}});
        let indirect = json!({"$defs": definitions, "anyOf": [{"additionalProperties": schema}]});
        for (text, value) in values {
            for (format, parameters) in [(QwenXml, &named), (Glm, &indirect)] {
                let call = written(format, &json!({"a": text}));
                assert_eq!(arguments(format, parameters, &call), [json!({"a": value})], "{schema}");
            }
        }
    }
}

#[test]
fn markers_that_are_only_quoted_stay_in_their_string() {
    let text = "<think></think> <tool_call>\n<function=g>\n<parameter=b>\n</parameter> and </function>\n</tool_call> \
                </arg_value> and <arg_key> <|\"|> or <tool_call|><|end|><|start|>assistant<|/tool_call|></parameter>";
    for format in FORMATS {
        let value = json!({"text": text});
        assert_eq!(arguments(format, &of_text(), &written(format, &value)), [value], "{format:?}");
    }
    let value = json!({"list": ["</parameter><parameter=b>"]});
    let parameters = json!({"properties": {"list": {"type": "array"}}});
    assert_eq!(arguments(QwenXml, &parameters, &written(QwenXml, &value)), [value]);
}

#[test]
fn calls_are_read_however_a_model_bends_them() {
    let bent = [
        (QwenXml, "<function=f><parameter=a>1</parameter></function>"),
        (QwenXml, "<tool_call>\n<function=f>\n<parameter= a >\n1</parameter>\n</tool_call>"),
        (QwenXml, "<tool_call>\n<function=f>\n<parameter=a>\n1\n</function>\n</tool_call>\n"),
        (QwenXml, "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n"),
        (QwenXml, r#"<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"#),
        (Glm, "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"),
        (Gemma4, "<|tool_call>call:f{ <|\"|>a<|\"|>: 1, }<tool_call|>"),
        (Gemma4, "<|tool_call>call:f{\"a\":1<tool_call|>"),
        (Granite, r#"<tool_call> [{"arguments": {"a": 1}, "name": "f"}]"#),
        (Phi, r#"<|tool_call|>{"name": "f", "arguments": {"a": 1}}<|/tool_call|>"#),
        (Harmony, " to=functions.f<|channel|>commentary json<|message|>{\"a\": 1}"),
        (Harmony, "<|channel|>commentary to=functions.f<|message|>{\"a\": 1"),
        (Harmony, "<|channel|>analysis to=f code<|message|> {\"a\": 1}\n<|end|>"),
    ];
    for (format, text) in bent {
        assert_eq!(arguments(format, &json!({}), text), [json!({"a": 1})], "{text}");
    }
}

#[test]
fn slips_in_json_are_mended() {
    for (slip, value) in [
        ("{\"a\": \"x\ny \\d \\u12 \\u00e9\"}", json!({"a": "x\ny \\d \\u12 é"})),
        (r#"{"a": "say "hi" now", 'b': True,}"#, json!({"a": "say \"hi\" now", "b": true})),
        ("{\"a\": \"x\"\n\"b\": [1, {c: d e}}", json!({"a": "x", "b": [1, {"c": "d e"}]})),
        (r#"{"a": [1,"#, json!({"a": [1]})),
    ] {
        let text = format!(r#"<tool_call>{{"name": "f", "arguments": {slip}</tool_call>"#);
        assert_eq!(arguments(Hermes, &json!({}), &text), [value]);
    }
}

#[test]
fn what_is_no_call_comes_back_as_content() {
    for (format, text) in [
        (QwenXml, "Write <function=name> tags in <tool_call>\n<function=>, or <tool_call><func"),
        (Glm, "The <tool_call> marker <b>opens</b> a call, as in <tool_call>f"),
        (Gemma4, "<|tool_call>call:f(a=1)<tool_call|>"),
        (Functools, "import functools\nfunctools[0]"),
    ] {
        check(format, text, text, &[]);
    }
    let broken = "<tool_call>\n<function=f>\n<parameter=a\nb</parameter>";
    check(QwenXml, broken, "<parameter=a\nb</parameter>", &[("f", "{}")]);
}

#[test]
fn long_string_streams_and_a_cut_call_stays_open_with_all_its_text() {
    for format in FORMATS {
        let text = written(format, &json!({"text": "ab</par@"}));
        let (mut parser, mut parts) = (parser(format, &of_text()), Vec::new());
        let ends_with =
            |parts: &[Part], end| matches!(parts, [_, Part::Arguments { text, .. }] if text.ends_with(end));
        let (first, second) = text[..text.find('@').unwrap()].split_at(text.find("</par").unwrap());
        parser.push(first, &mut parts);
        assert!(ends_with(&parts, "\"ab"), "{parts:?}");
        parser.push(second, &mut parts);
        parser.cut(&mut parts);
        assert!(ends_with(&parts, "\"ab</par") && parser.is_in_arguments(), "{parts:?}");
    }
}

#[test]
fn call_in_a_thinking_that_is_never_closed_has_its_types() {
    let text = format!("<think>Hm.\n{}", written(QwenXml, &json!({"text": "5"})));
    let calls = vec![("f".into(), r#"{"text": "5"}"#.into())];
    let expected = Reply { reasoning: "Hm.".into(), content: String::new(), calls };
    assert_eq!(cut_anywhere(&parser(QwenXml, &of_text()), &text), expected);
}

#[test]
fn call_that_words_break_off_in_such_a_thinking_stays_a_thought() {
    let call =
        "<tool_call>\n<function=f>\n<parameter=list>\n[1] or so\n</parameter>\n</function>\n</tool_call>";
    let parameters = json!({"properties": {"list": {"type": "array"}}});
    let reply = cut_anywhere(&parser(QwenXml, &parameters), &format!("<think>{call}"));
    assert_eq!(reply, Reply { reasoning: call.into(), content: String::new(), calls: vec![] });
}

#[test]
fn harmonys_channels_are_sorted_into_thinking_content_and_calls() {
    let reply = |messages: &[&str]| {
        let text = messages.join("<|end|><|start|>assistant");
        let Reply { reasoning, content, calls } = cut_anywhere(&parser(Harmony, &json!({})), &text);
        (reasoning, content, calls.len())
    };
    let (thought, call) = ("<|channel|>analysis<|message|>Hm", &*written(Harmony, &json!({})));
    let (preamble, answer) =
        ("<|channel|>commentary<|message|>Wait", "<|channel|>final<|message|>So <|end|> it is");
    let cases: [(&[&str], _, _, _); 8] = [
        (&[thought, answer], "Hm", "So <|end|> it is", 0),
        (&[thought, preamble, thought, call], "Hm\nHm", "Wait", 1),
        (&[preamble, "<|channel|>final <|constrain|>json<|message|>{}<|end|>"], "", "Wait\n{}", 0),
        (&["<|channel|>analysis to=python<|message|>1 + 1"], "1 + 1", "", 0),
        (&[thought, "<|channel|>fin"], "Hm", "", 0),
        (&["<|channel|>commentary to=functions.f<|message|>"], "", "", 1),
        (&[" to=functions.f<|message|>no"], "", " to=functions.f<|message|>no", 0),
        (&["today, no header"], "", "today, no header", 0),
    ];
    for (messages, reasoning, content, calls) in cases {
        assert_eq!(reply(messages), (reasoning.into(), content.into(), calls), "{messages:?}");
    }
}

const WORDS: &[&[u8]] = &[
    b"<tool_call>",
    b"</tool_call>",
    b"<function=f>",
    b"</function>",
    b"<parameter=list>",
    b"</parameter>",
    b"<arg_key>",
    b"</arg_value>",
    b"<|\"|>",
    b"<tool_call|>",
    b"<|end|><|start|>",
    b"<|message|>",
    b"<think>",
    b"\\u",
    b"\\",
    b"\"",
    b"'",
    b"{",
    b"}",
    b"[",
    b"]",
    b",",
    b":",
    b"\n",
    b"<",
];

fn fuzz(cases: u32) {
    let value = json!({"text": "a \"é\"\n", "list": [1, {"k": "v\\"}, null], "n": 12, "any": {"b": true}});
    let parameters = json!({"properties": {"text": {"type": "string"}, "list": {"type": "array"}, "n": {"type": "integer"}}});
    for format in FORMATS {
        let parser = parser(format, &parameters);
        let calls = mutants(written(format, &value).repeat(2).into_bytes(), WORDS);
        mutation::check(cases, calls, |bytes| {
            let text = String::from_utf8_lossy(&bytes);
            let reply = join(parser.clone(), [&*text]);
            prop_assert_eq!(&join(parser.clone(), text.split_inclusive(|_| true)), &reply);
            let mut ended = parser.clone();
            ended.push(&text, &mut Vec::new());
            ended.finish(&mut Vec::new());
            for (_, json) in &reply.calls[..reply.calls.len() - usize::from(ended.is_in_arguments())] {
                prop_assert!(
                    json.starts_with('{') && serde_json::from_str::<IgnoredAny>(json).is_ok(),
                    "{json} of {text}"
                );
            }
            Ok(())
        });
    }
}

#[test]
fn a_mutated_call_has_valid_arguments_or_is_unfinished() {
    fuzz(300);
}

#[test]
#[ignore = "slow"]
fn a_mutated_call_has_valid_arguments_or_is_unfinished_in_a_long_run() {
    fuzz(20_000);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

    #[test]
    fn any_string_comes_back_whole(text in r#"(?s)(</?parameter|</arg_|<\|"|[\n\\"<> ]|.){0,12}"#) {
        // These would be the formats' own endings.
        prop_assume!(!text.contains("parameter>"));
        let value = json!({"text": text, "n": 1});
        for format in FORMATS {
            let reply = join(parser(format, &of_text()), [&*written(format, &value)]);
            prop_assert_eq!(&serde_json::from_str::<Value>(&reply.calls[0].1).unwrap(), &value, "{:?}", format);
        }
    }
}
