//! Grammars of calls in each format's own notation.

use serde_json::{Value, json};

use super::formats::{FORMATS, parser, tool, written};
use super::masks::Model;
use super::replies::join;
use crate::text::ToolFormat::{Gemma4, Glm, Granite, Harmony, QwenXml};
use crate::text::{
    Constraint, Grammar, GrammarCompiler, Thinking, ThinkingBudget, ThinkingFormat, ToolFormat,
};

const NEXT: &str = "<|end|><|start|>assistant";

fn required(model: &Model, format: ToolFormat, parameters: &Value) -> Grammar {
    let calls = Constraint::ToolCalls { format, tools: vec![tool(parameters.clone())], parallel: false };
    model
        .compiler
        .compile(&calls, if format == Harmony { Thinking::Possible } else { Thinking::Off })
        .unwrap()
}

/// In alphabetical order, which is Gemma's.
fn parameters() -> Value {
    json!({"required": ["code", "mixed"], "additionalProperties": {"type": "boolean"}, "properties": {
        "code": {"type": "string", "pattern": "^[\"\\\\\n]{2}$"},
        "mixed": {"anyOf": [{"type": "string", "pattern": "^[0-9]{1,2}$"}, {"type": "integer", "minimum": 98, "maximum": 99}]},
        "self": {"type": "array", "maxItems": 1, "items": {"$ref": "#"}},
        "set": {"type": "array", "uniqueItems": true, "items": {"enum": ["a\"", 1]}},
        "text": {"type": ["string", "null"], "maxLength": 40},
    }, "propertyNames": {"maxLength": 5}})
}

/// What [`parameters`] says.
fn is_valid(arguments: &Value) -> bool {
    let is_made_of = |value: &Value, alphabet: &str, lengths: &[usize]| {
        value
            .as_str()
            .is_some_and(|text| lengths.contains(&text.len()) && text.chars().all(|it| alphabet.contains(it)))
    };
    let fits = |(key, value): (&String, &Value)| match key.as_str() {
        "code" => is_made_of(value, "\"\\\n", &[2]),
        "mixed" => is_made_of(value, "0123456789", &[1, 2]) || value == 98 || value == 99,
        "self" => value.as_array().is_some_and(|items| items.len() < 2 && items.iter().all(is_valid)),
        "set" => {
            [json!([]), json!([1]), json!(["a\""]), json!([1, "a\""]), json!(["a\"", 1])].contains(value)
        }
        "text" => value.is_null() || value.as_str().is_some_and(|text| text.chars().count() <= 40),
        _ => value.is_boolean() && key.chars().count() <= 5,
    };
    ["code", "mixed"].iter().all(|key| arguments.get(key).is_some())
        && arguments.as_object().unwrap().iter().all(fits)
}

#[test]
fn whatever_the_masks_allow_is_read_back_as_valid_arguments() {
    for model in [Model::plain(), Model::with_markers()] {
        for format in [QwenXml, Glm, Gemma4] {
            let grammar = required(&model, format, &parameters());
            for seed in 0..12 {
                let text = model.tokenizer.decode(&model.babble(&grammar, seed), false);
                let reply = join(parser(format, &parameters()), [&*text]);
                assert!(reply.content.is_empty() && reply.calls.len() == 1, "{text}");
                assert!(
                    is_valid(&serde_json::from_str(&reply.calls[0].1).expect(&text)),
                    "{reply:?} of {text}"
                );
            }
        }
    }
}

#[test]
fn call_is_written_as_the_template_would_and_held_to_its_schema() {
    let least = json!({"code": "\n\"", "mixed": "07"});
    let with = |key: &str, value: Value| {
        let mut arguments = least.clone();
        arguments[key] = value;
        arguments
    };
    let good = [
        with("mixed", json!(99)),
        with("self", json!([least])),
        with("set", json!([1, "a\""])),
        with("text", json!("")),
        with("text", json!(" <b>\"é\"\n\\ </par\n")),
        with("text", json!(null)),
        with("x y", json!(true)),
    ];
    let bad = [
        json!({"code": "\n\""}),
        with("code", json!("\\n")),
        with("mixed", json!(97)),
        with("self", json!([{}])),
        with("set", json!([1, 1])),
        with("text", json!("a".repeat(41))),
        with("x", json!(1)),
    ];
    for model in [Model::plain(), Model::with_markers()] {
        for format in FORMATS {
            let grammar = required(&model, format, &parameters());
            for (arguments, is_good) in
                good.iter().map(|it| (it, true)).chain(bad.iter().map(|it| (it, false)))
            {
                let text = written(format, arguments);
                assert_eq!(model.accepts(&grammar, &text), is_good, "{text}");
            }
        }
    }
}

#[test]
fn value_between_tags_may_be_one_of_pythons_words() {
    let model = Model::plain();
    let grammar = required(&model, QwenXml, &json!({"properties": {"a": {"enum": [true, null]}}}));
    let [yes, none, no] = ["True", "None", "False"].map(|word| written(QwenXml, &json!({"a": word})));
    model.check(&grammar, &[&yes, &none], &[&no]);
}

#[test]
fn string_cannot_hold_what_would_end_it() {
    let model = Model::plain();
    for (format, close) in [(QwenXml, "</parameter>"), (Glm, "</arg_value>"), (Gemma4, "<|\"|>")] {
        let grammar = required(&model, format, &json!({"properties": {"a": {"type": "string"}}}));
        let [none, good, bad] =
            [json!({}), json!({"a": "b"}), json!({"a": format!("{close}b")})].map(|it| written(format, &it));
        model.check(&grammar, &[&none, &good], &[&bad]);
        for parameters in
            [json!({"properties": {"a": {"const": close}}, "required": ["a"]}), json!({"required": ["<"]})]
        {
            let refusal = model.refusal(&Constraint::ToolCalls {
                format,
                tools: vec![tool(parameters)],
                parallel: true,
            });
            assert!(refusal.contains("markup of the model's calls"), "{refusal}");
        }
    }
}

#[test]
fn text_may_come_first_but_no_call_escapes_a_strict_schema() {
    let tools = vec![tool(json!({"properties": {"a": {"const": 1}}}))];
    for model in [Model::plain(), Model::with_markers()] {
        for format in FORMATS {
            let grammar =
                model.grammar(&Constraint::TextOrToolCalls { format, tools: tools.clone(), parallel: true });
            let lead = if format == Harmony { format!("Wait.{NEXT}") } else { "import functools\n".into() };
            let [good, bad] = [1, 2].map(|a| lead.clone() + &written(format, &json!({"a": a})));
            let (mut good, mut bad) = (vec![good, "Hi <b>".into()], vec![bad]);
            match format {
                QwenXml => bad.push(bad[0].replace("<tool_call>", "")),
                Granite => [&mut good, &mut bad].into_iter().for_each(|it| it.push(it[0].replace('|', ""))),
                _ => {}
            }
            model.check(
                &grammar,
                &Vec::from_iter(good.iter().map(|it| &**it)),
                &Vec::from_iter(bad.iter().map(|it| &**it)),
            );
        }
    }
}

#[test]
fn harmony_thinks_freely_and_then_answers_in_its_own_channel() {
    let (header, answer) = ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>");
    for model in [Model::plain(), Model::with_markers()] {
        let compiler = GrammarCompiler::new(&model.tokenizer, 320, &[257, 258])
            .with_thinking_format(ThinkingFormat::Harmony);
        let grammar = compiler.compile(&Constraint::JsonObject, Thinking::Possible).unwrap();
        let [good, bad] = ["{}", "no"].map(|text| format!("{header}Hm <{NEXT}{answer}{text}"));
        model.check(&grammar, &[&good, &format!("{answer}{{}}")], &[&bad, "{}", &format!("{header}Hm")]);

        let grammar = required(&model, Harmony, &json!({}));
        let call = format!("{header}Hm{NEXT} to=functions.f<|channel|>commentary json<|message|>{{}}");
        model.check(&grammar, &[&call], &[&good, &call.replace(".f", ".g")]);
    }
}

#[test]
fn budget_lets_harmony_choose_its_next_channel_once() {
    let (header, tokenizer) = ("<|channel|>analysis<|message|>", Model::with_markers().tokenizer);
    let run = |wanted: &str| {
        let mut wanted = tokenizer.encode(wanted, false).unwrap().into_iter();
        let mut budget =
            ThinkingBudget::new(2, Thinking::Possible, ThinkingFormat::Harmony, &tokenizer).unwrap();
        let mut tokens = Vec::new();
        while let Some(token) = budget.next_token(tokens.last().copied()).or_else(|| wanted.next()) {
            tokens.push(token);
        }
        tokenizer.decode(&tokens, false)
    };
    let call = written(Harmony, &json!({}));
    assert_eq!(run(&format!("{header}ab{call}")), format!("{header}ab{NEXT}{call}"));
    assert_eq!(run(&format!("{header}a{NEXT}{call}")), format!("{header}a{NEXT}{call}"));
    assert_eq!(
        run(&format!("{header}ab{header}So")),
        format!("{header}ab{NEXT}{header}{NEXT}<|channel|>final<|message|>So")
    );
}
