use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::text::ToolFormat::{Hermes, Llama3, Mistral, MistralArgs};
use crate::text::{Part, ReplyParser, Thinking, ToolFormat};

#[derive(Debug, Default, PartialEq)]
pub(super) struct Reply {
    pub(super) reasoning: String,
    pub(super) content: String,
    /// Each one's name and arguments.
    pub(super) calls: Vec<(String, String)>,
}

/// Joins the parts as a streaming client does.
pub(super) fn join<'a>(mut parser: ReplyParser, pieces: impl IntoIterator<Item = &'a str>) -> Reply {
    let mut reply = Reply::default();
    for piece in pieces.into_iter().map(Some).chain([None]) {
        let mut parts = Vec::new();
        match piece {
            Some(piece) => parser.push(piece, &mut parts),
            None => parser.finish(&mut parts),
        }
        for part in parts {
            match part {
                Part::Reasoning(text) => reply.reasoning += &text,
                Part::Content(text) => reply.content += &text,
                Part::Call { index, name } => {
                    assert_eq!(index, reply.calls.len());
                    reply.calls.push((name, String::new()));
                }
                Part::Arguments { index, text } => reply.calls[index].1 += &text,
            }
        }
    }
    assert_eq!(parser.calls(), reply.calls.len());
    reply
}

/// The reply, which must be the same wherever the text is cut.
fn parse(thinking: Thinking, format: Option<ToolFormat>, text: &str) -> Reply {
    cut_anywhere(&ReplyParser::new(thinking, format), text)
}

pub(super) fn cut_anywhere(parser: &ReplyParser, text: &str) -> Reply {
    let parser = || parser.clone();
    let whole = join(parser(), text.split_inclusive(|_| true));
    for (cut, _) in text.char_indices() {
        assert_eq!(join(parser(), [&text[..cut], &text[cut..]]), whole, "{text:?} cut at {cut}");
    }
    whole
}

#[track_caller]
pub(super) fn check(format: ToolFormat, text: &str, content: &str, calls: &[(&str, &str)]) {
    let calls = calls.iter().map(|&(name, arguments)| (name.into(), arguments.into())).collect();
    let expected = Reply { reasoning: String::new(), content: content.into(), calls };
    assert_eq!(parse(Thinking::Off, Some(format), text), expected);
}

/// Two calls, as the format's template writes them.
fn written(format: ToolFormat, first: &str, second: &str) -> String {
    let object = |name, key, arguments| format!(r#"{{"name": "{name}", "{key}": {arguments}}}"#);
    let pair = |key| [object("f", key, first), object("g", key, second)];
    match format {
        Hermes => pair("arguments").map(|call| format!("<tool_call>\n{call}\n</tool_call>")).join("\n"),
        Llama3 => pair("parameters").join("; "),
        Mistral => format!("[TOOL_CALLS][{}]", pair("arguments").join(", ")),
        MistralArgs => format!("[TOOL_CALLS]f[ARGS]{first}[TOOL_CALLS]g[ARGS]{second}"),
        _ => unreachable!("its calls are written in formats.rs"),
    }
}

#[test]
fn empty_and_nested_arguments_arrive_as_written() {
    let nested = r#"{"a": {"b": [1, {"c": "}\"</tool_call>[TOOL_CALLS]\\"}]}, "name": "世"}"#;
    for format in [Hermes, Llama3, Mistral, MistralArgs] {
        check(format, &written(format, "{}", nested), "", &[("f", "{}"), ("g", nested)]);
    }
}

#[test]
fn arguments_stream_before_the_call_ends() {
    let mut parts = Vec::new();
    ReplyParser::new(Thinking::Off, Some(Hermes))
        .push(r#"<tool_call>{"name": "f", "arguments": {"a": "b"#, &mut parts);
    let arguments = Part::Arguments { index: 0, text: r#"{"a": "b"#.into() };
    assert_eq!(parts, [Part::Call { index: 0, name: "f".into() }, arguments]);
}

#[test]
fn content_around_calls_is_kept_without_their_layout() {
    let call = r#"{"name": "f", "parameters": {}}"#;
    let f = &[("f", "{}")];
    check(Hermes, &format!("a < b\n<tool_call>{call}</tool_call> Done.\n"), "a < b Done.", f);
    check(Hermes, &format!("<tool_call>{call}\n</tool_call>\n"), "", f);
    check(Llama3, &format!("Wait. <|python_tag|>{call}"), "Wait.", f);
    check(Llama3, &format!("\n<|python_tag|>{call}\n"), "", f);
    check(Mistral, &format!("[1] [TOOL_CALLS] [{call}]\n\nDone"), "[1]\n\nDone", f);
}

#[test]
fn calls_are_read_however_a_model_bends_them() {
    let bent = [
        (Hermes, r#"<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>"#),
        (Hermes, r#"<tool_call>{"n": -1.5, "name":"f","arguments":"{\"a\": 1}"}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": {"a": 1}}}</tool_"#),
        (Llama3, r#" {"type": "function", "name": "f", "parameters": {"a": 1}}"#),
        (Mistral, r#"[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "abcDEF123"}]"#),
        (Mistral, r#"[TOOL_CALLS]f{"a": 1}"#),
        (MistralArgs, r#"[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS] {"a": 1}"#),
    ];
    for (format, text) in bent {
        check(format, text, "", &[("f", r#"{"a": 1}"#)]);
    }
    let unclosed = r#"<tool_call>{"name": "f"} <tool_call>{"name": "g", "arguments": null}"#;
    check(Hermes, unclosed, "", &[("f", "{}"), ("g", "{}")]);
    check(Hermes, r#"<tool_call>{"name": "f", "arguments": {"a": "cut"#, "", &[("f", r#"{"a": "cut"#)]);
}

#[test]
fn what_is_no_call_comes_back_as_content() {
    let texts = [
        (Hermes, "Use \n<tool_call> tags, or <tool_c"),
        (Hermes, "<tool_call>\n{'name': 'f'}\n</tool_call>"),
        (Hermes, r#"<tool_call>{"arguments": {"a": 1}}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": 7, "arguments": {}}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": [1]}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "f", "argu"#),
        (Llama3, r#"{"name": "Ada"}"#),
        (Llama3, r#" {"name": "Ada", "age": 3, "parameters": {}}"#),
        (Llama3, r#"Write {"name": "f", "parameters": {}}"#),
        (Llama3, r#"<|python_tag|>search.call(query="a")"#),
        (Mistral, "[TOOL_CALLS][]"),
        (Mistral, "[TOOL_CALLS] I cannot {help}"),
    ];
    for (format, text) in texts {
        check(format, text, text, &[]);
    }
}

#[test]
fn thinking_is_split_from_the_answer() {
    use Thinking::{Begun, Off, Possible};
    let cases = [
        (Possible, "<think>\na <b\n\nc\n</think>\n\n d </think>\n", "a <b\n\nc", " d </think>\n"),
        (Possible, "\n<think>\n\n</think>\n\nd", "", "d"),
        (Possible, " <thinker> <think>a</think>", "", " <thinker> <think>a</think>"),
        (Possible, "<thi", "", "<thi"),
        (Possible, "<think>cut </thi", "cut </thi", ""),
        (Begun, "a\n</think>\n\nd", "a", "d"),
        (Begun, "</think>d", "", "d"),
        (Begun, "<think>\na</think>d", "a", "d"),
        (Off, "<think>a</think>d", "", "<think>a</think>d"),
    ];
    for (thinking, text, reasoning, content) in cases {
        let reply = parse(thinking, None, text);
        assert_eq!((reply.reasoning.as_str(), reply.content.as_str()), (reasoning, content), "{text:?}");
    }
    let prompts =
        ["user: <think>?\nassistant\n", "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"];
    assert_eq!(prompts.map(Thinking::after), [Possible, Begun, Off]);
}

#[test]
fn call_inside_the_thinking_is_only_a_thought() {
    let calls = written(Hermes, "{}", "{}");
    let reply = parse(Thinking::Possible, Some(Hermes), &format!("<think>{calls}</think>\n\n{calls}"));
    assert_eq!((reply.reasoning, reply.content.as_str(), reply.calls.len()), (calls, "", 2));
}

#[test]
fn call_ends_a_thinking_that_is_never_closed() {
    let (calls, parse) =
        (written(Hermes, "{}", "{}"), |text: &str| parse(Thinking::Possible, Some(Hermes), text));
    let two = vec![("f".into(), "{}".into()), ("g".into(), "{}".into())];
    let expected = Reply { reasoning: "Use <tool_call>.".into(), content: String::new(), calls: two.clone() };
    assert_eq!(parse(&format!("<think>Use <tool_call>.\n{calls}\n")), expected);
    assert_eq!(parse(&format!("<think>{calls} Done.")).calls, two);
    let draft = r#"<tool_call>{"name": "h"}</tool_call>"#;
    assert_eq!(parse(&format!("<think>{draft} No. {calls}")).calls, two);

    let (mut parser, mut parts) = (ReplyParser::new(Thinking::Begun, Some(Hermes)), Vec::new());
    parser.push(&calls, &mut parts);
    parser.cut(&mut parts);
    assert_eq!(parts, [Part::Reasoning(calls)]);
}

pub(super) fn formats() -> impl Strategy<Value = ToolFormat> {
    prop::sample::select(&ToolFormat::ALL[..])
}

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer run, or another.
pub(super) fn seeded() -> ProptestConfig {
    let config = ProptestConfig::default();
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, ..config }
}

/// Scraps of every format, in any order.
pub(super) fn scraps() -> impl Strategy<Value = String> {
    const SCRAPS: &str = "<tool_call>~</tool_call>~<|python_tag|>~[TOOL_CALLS]~[ARGS]~<think>~</think>~{~}~[~]~<~\"~\\~\
                          ,~:~ ~\n~é~f~{\"name\": \"f\", ~\"arguments\": ~\"parameters\": {~\
                          <function=f>~<parameter=a>~</parameter>~</function>~<arg_key>a</arg_key><arg_value>~\
                          </arg_value>~<|tool_call>call:f~<|\"|>~<|tool_call|>~<|channel|>~<|message|>~<|end|>~<|start|>";
    let scrap = prop::sample::select(SCRAPS.split('~').collect::<Vec<_>>());
    prop::collection::vec(
        prop_oneof![9 => scrap.prop_map(String::from), 1 => any::<char>().prop_map(String::from)],
        0..16,
    )
    .prop_map(|scraps| scraps.concat())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_arguments_survive_any_cut(
        format in prop::sample::select(&[Hermes, Llama3, Mistral, MistralArgs][..]),
        key in scraps(),
        text in scraps(),
        pretty: bool,
    ) {
        let value: Value = json!({key: [text, {}, 1.5]});
        let arguments = if pretty { format!("{value:#}") } else { value.to_string() };
        check(format, &written(format, &arguments, "{}"), "", &[("f", &arguments), ("g", "{}")]);
    }

    #[test]
    fn nothing_of_the_prompt_is_given_again(format in formats(), prompt in scraps(), text in scraps()) {
        for thinking in [Thinking::Off, Thinking::Possible, Thinking::Begun] {
            let reply = join(ReplyParser::new(thinking, Some(format)).after(&prompt), [text.as_str()]);
            prop_assert!(reply.reasoning.len() + reply.content.len() <= text.len(), "{reply:?}");
            prop_assert!(reply.calls.iter().all(|(_, arguments)| arguments.starts_with('{')), "{reply:?}");
        }
    }

    #[test]
    fn text_without_a_call_is_never_lost(format in formats(), text in scraps()) {
        parse(Thinking::Possible, Some(format), &text);
        parse(Thinking::Begun, Some(format), &text);
        for thinking in [Thinking::Possible, Thinking::Begun] {
            let inline = join(ReplyParser::new(thinking, Some(format)).with_inline_thinking(), [text.as_str()]);
            prop_assert!(!inline.calls.is_empty() || inline.content == text, "{inline:?}");
        }
        let reply = parse(Thinking::Off, Some(format), &text);
        prop_assert!(reply.calls.iter().all(|(_, arguments)| arguments.starts_with('{')), "{reply:?}");
        let has_messages = format == ToolFormat::Harmony && text.contains("<|end|>");
        prop_assert!(!reply.calls.is_empty() || has_messages || reply.content == text, "{reply:?}");
    }
}
