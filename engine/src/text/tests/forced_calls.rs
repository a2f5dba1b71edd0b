use serde_json::{Value, json};

use super::masks::Model;
use super::replies::join;
use crate::text::ToolFormat::{Hermes, Llama3, Mistral, MistralArgs};
use crate::text::{Constraint, ReplyParser, Thinking, Tool, ToolFormat};

fn calls(format: ToolFormat, parallel: bool) -> Constraint {
    let city = json!({"$defs": {"City": {"type": "string", "maxLength": 4, "format": "not-a-known-one"}},
                      "properties": {"city": {"$ref": "#/$defs/City"}}, "required": ["city"]});
    let tools = vec![
        Tool { name: "get".into(), parameters: None, strict: false },
        Tool { name: "get_sky".into(), parameters: Some(city), strict: false },
    ];
    Constraint::ToolCalls { format, tools, parallel }
}

#[test]
fn whatever_the_masks_allow_is_read_back_as_valid_calls() {
    for model in [Model::plain(), Model::with_markers()] {
        for format in [Hermes, Llama3, Mistral, MistralArgs] {
            let grammar = model.grammar(&calls(format, true));
            let mut most = 0;
            for seed in 0..24 {
                let parser = ReplyParser::new(Thinking::Off, Some(format));
                let mut decoder = model.tokenizer.decoder(&[], true).showing(parser.markers());
                let mut text = String::new();
                model.babble(&grammar, seed).into_iter().for_each(|token| decoder.push(token, &mut text));
                let reply = join(parser, [text.as_str()]);
                assert!(reply.content.is_empty() && !reply.calls.is_empty(), "{text}");
                most = most.max(reply.calls.len());
                for (name, arguments) in reply.calls {
                    let arguments: Value = serde_json::from_str(&arguments).expect(&text);
                    match name.as_str() {
                        "get" => assert_eq!(arguments, json!({})),
                        "get_sky" => assert!(arguments["city"].as_str().unwrap().chars().count() <= 4),
                        _ => panic!("{text}"),
                    }
                }
            }
            assert_eq!(most > 1, format != Llama3, "{format:?}");
        }
    }
}

#[test]
fn call_may_be_written_as_in_training_and_only_once_if_asked() {
    let cases = [
        (Hermes, "<tool_call>\n{\"name\": \"get_sky\", \"arguments\": {\"city\": \"Rome\"}}\n</tool_call>"),
        (Llama3, r#"{"name": "get_sky", "parameters": {"city": "Rome"}}"#),
        (Mistral, r#"[TOOL_CALLS][{"name": "get_sky", "arguments": {"city": "Rome"}}]"#),
        (MistralArgs, r#"[TOOL_CALLS]get_sky[ARGS]{"city": "Rome"}"#),
    ];
    for model in [Model::plain(), Model::with_markers()] {
        for (format, text) in cases {
            let bad = [
                text.replace("Rome", "Paris"),
                text.replace("_sky", ""),
                format!("{text}\n{text}"),
                text.repeat(2),
            ];
            model.check(&model.grammar(&calls(format, false)), &[text], &bad.each_ref().map(String::as_str));
        }
    }
}

#[test]
fn reply_may_be_a_call_or_an_answer_that_starts_alike() {
    let model = Model::plain();
    let answer =
        Constraint::JsonSchema(json!({"type": "object", "properties": {"name": {"type": "string"}}}));
    let grammar = model.grammar(&Constraint::AnyOf(vec![calls(Llama3, false), answer]));
    let good = [r#"{"name": "get"}"#, r#"{"name": "Ada"}"#, r#"{"name": "get", "parameters": {}}"#];
    model.check(&grammar, &good, &[r#"{"name": "Ada", "parameters": {}}"#]);
}

#[test]
fn text_is_free_but_whatever_is_read_as_a_call_is_held_to_its_schema() {
    let written = [
        (Hermes, "<tool_call>\n{\"name\": \"get_sky\", \"arguments\": {\"city\": \"Rome\"}}\n</tool_call>"),
        (Llama3, r#"<|python_tag|>{"name": "get_sky", "parameters": {"city": "Rome"}}"#),
        (Mistral, r#"[TOOL_CALLS][{"name": "get_sky", "arguments": {"city": "Rome"}}]"#),
    ];
    for model in [Model::plain(), Model::with_markers()] {
        for (format, call) in written {
            let Constraint::ToolCalls { tools, parallel, .. } = calls(format, true) else { unreachable!() };
            let grammar = model.grammar(&Constraint::TextOrToolCalls { format, tools, parallel });
            let (led, bare) =
                (format!("Let me [see] <it>.\n{call}"), call.trim_start_matches("<|python_tag|>"));
            let bad = [call, &led, bare].map(|text| text.replace("Rome", "Paris"));
            model.check(
                &grammar,
                &["", "Hi", "{\"a\": 1} <tool_", call, &led, bare],
                &bad.each_ref().map(String::as_str),
            );
        }
    }
}

#[test]
fn forced_call_may_end_the_thinking_where_its_marker_is_a_token() {
    let (model, call) =
        (Model::with_markers(), "<tool_call>\n{\"name\": \"get\", \"arguments\": {}}\n</tool_call>");
    let grammar = model.compiler.compile(&calls(Hermes, true), Thinking::Begun).unwrap();
    model.check(
        &grammar,
        &[&format!("Hm.\n{call}")],
        &["Hm.", &format!("Hm.{}", call.replace("get", "put"))],
    );
}

#[test]
fn hundreds_of_tools_fit() {
    let model = Model::plain();
    let tools = (0..512).map(|n| Tool {
        name: format!("t{n}"),
        parameters: Some(json!({"properties": {"n": {"const": n}}})),
        strict: true,
    });
    let grammar = model.grammar(&Constraint::ToolCalls {
        format: MistralArgs,
        tools: tools.collect(),
        parallel: false,
    });
    model.check(&grammar, &[r#"[TOOL_CALLS]t300[ARGS]{"n": 300}"#], &[r#"[TOOL_CALLS]t300[ARGS]{"n": 44}"#]);
}

#[test]
fn thinking_is_free_and_only_what_follows_is_held() {
    let call = "<tool_call>\n{\"name\": \"get\", \"arguments\": {}}\n</tool_call>";
    for model in [Model::plain(), Model::with_markers()] {
        let answers = [
            (Constraint::JsonObject, "{}"),
            (Constraint::Grammar("root ::= \"yes\"".into()), "yes"),
            (calls(Hermes, true), call),
        ];
        for (constraint, answer) in answers {
            let grammar = |thinking| model.compiler.compile(&constraint, thinking).unwrap();
            let thought = format!("\n{{ \"any\" <thing>\n</think>\n\n{answer}");
            let opened = format!("<think>{thought}");
            let twice = format!("<think></think>no</think>{answer}");
            model.check(&grammar(Thinking::Possible), &[answer, &opened], &[&thought, "<think>a", &twice]);
            let unclosed = if answer == call { "{}" } else { answer };
            model.check(&grammar(Thinking::Begun), &[&thought, &format!("</think>{answer}")], &[unclosed]);
            model.check(&grammar(Thinking::Off), &[answer], &[&opened]);
        }
    }
}
