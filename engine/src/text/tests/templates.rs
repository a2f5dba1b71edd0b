use serde_json::{Map, Value, json};

use super::folder;
use crate::text::template::strftime;
use crate::text::{ChatOptions, ChatTemplate, Ending, Error};

const TURNS: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}\
                     {% if add_generation_prompt %}<assistant>{% endif %}";

fn render_files(files: &[(&str, &str)], ending: Ending, variables: Value) -> Result<String, Error> {
    let template = ChatTemplate::open(folder(files).path())?.expect("the files hold a template");
    let options = ChatOptions { ending, variables: variables.as_object().cloned().unwrap_or_default() };
    template.render(&[json!({"role": "user", "content": " a <b> & "})], &options)
}

fn render(source: &str, variables: Value) -> Result<String, Error> {
    render_files(&[("chat_template.jinja", source)], Ending::default(), variables)
}

#[test]
fn conversation_can_end_in_three_ways() {
    let end = |source, ending| render_files(&[("chat_template.jinja", source)], ending, Value::Null).unwrap();
    assert_eq!(end(TURNS, Ending::GenerationPrompt), "<user> a <b> & </><assistant>");
    assert_eq!(end(TURNS, Ending::Closed), "<user> a <b> & </>");
    assert_eq!(end(TURNS, Ending::Open), "<user> a <b> & ");
    assert_eq!(end("[{{ messages[-1].content | trim }}]", Ending::Open), "[a <b> &");
}

#[test]
fn blocks_are_trimmed_however_the_file_was_saved() {
    let source = "{% for m in messages %}\n    {% if m.role %}\n{{ m.content.strip() }}\n    {% endif %}\n{% endfor %}\nend\n";
    for source in [source.to_owned(), format!("\u{feff}{}", source.replace('\n', "\r\n"))] {
        assert_eq!(render(&source, Value::Null).unwrap(), "a <b> &\nend");
    }
}

#[test]
fn template_and_special_tokens_come_from_the_checkpoints_files() {
    let source = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}";
    let config = |template: Value| {
        json!({"chat_template": template, "bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": null})
            .to_string()
    };
    let single = config(source.into());
    let named = config(json!([{"name": "rag", "template": "no"}, {"name": "default", "template": source}]));
    let found = |files: &[_]| render_files(files, Ending::default(), Value::Null).unwrap();
    assert_eq!(found(&[("tokenizer_config.json", &single)]), "<s>|</s>|");
    assert_eq!(found(&[("tokenizer_config.json", &named)]), "<s>|</s>|");
    assert_eq!(
        found(&[("tokenizer_config.json", &single), ("chat_template.jinja", "{{ bos_token }}")]),
        "<s>"
    );
    let older = r#"{"pad_token": "<pad>"}"#;
    assert_eq!(
        found(&[("tokenizer_config.json", &single), ("special_tokens_map.json", older)]),
        "<s>|</s>|<pad>"
    );
    let (tokens, other) = (config(Value::Null), r#"{"chat_template": "other"}"#);
    for name in ["chat_template.json", "processor_config.json"] {
        assert_eq!(found(&[("tokenizer_config.json", &tokens), (name, &single)]), "<s>|</s>|");
        assert_eq!(found(&[("tokenizer_config.json", &single), (name, other)]), "<s>|</s>|");
    }
    assert!(ChatTemplate::open(folder(&[("tokenizer_config.json", "{}")]).path()).unwrap().is_none());
}

#[test]
fn tojson_is_pythons() {
    let json = |filter: &str| {
        let value = json!({"z": "<é'\n🦀>", "a": [1, 1.0, 1e-7, 1e16, null, true, {}]});
        render(&format!("{{{{ value | {filter} }}}}"), json!({"value": value})).unwrap()
    };
    assert_eq!(json("tojson"), r#"{"z": "<é'\n🦀>", "a": [1, 1.0, 1e-07, 1e+16, null, true, {}]}"#);
    assert_eq!(
        json("tojson(ensure_ascii=true, separators=(',', ':'), sort_keys=true)"),
        r#"{"a":[1,1.0,1e-07,1e+16,null,true,{}],"z":"<\u00e9'\n\ud83e\udd80>"}"#
    );
    let indented = render("{{ {'a': [1, []], 'b': 2} | tojson(indent=2) }}", Value::Null).unwrap();
    assert_eq!(indented, "{\n  \"a\": [\n    1,\n    []\n  ],\n  \"b\": 2\n}");
}

#[test]
fn environment_is_that_of_transformers() {
    let cases = [
        ("{{ tools is none }} {{ tools is iterable }} {{ 'a' is sequence }}", "True False True"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("a {%- generation %}\nb\n  {% endgeneration -%} c", "ab\nc"),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
        ("{{ 'on' if enable_thinking else 'off' }}", "on"),
    ];
    for (source, expected) in cases {
        assert_eq!(render(source, json!({"enable_thinking": true})).unwrap(), expected, "{source}");
    }
}

/// `ci/fixtures/jinja.py` took the texts from transformers and Python.
#[test]
fn expressions_and_times_are_pythons() {
    let mut lines = include_str!("../../../tests/data/jinja.jsonl").lines();
    let (variables, time, times): (Value, String, Map<String, Value>) =
        serde_json::from_str(lines.next().unwrap()).unwrap();
    let time = time.parse::<jiff::civil::DateTime>().unwrap().in_tz("UTC").unwrap();
    for (format, expected) in times {
        assert_eq!(strftime(&format, time.clone()).unwrap(), expected, "{format}");
    }
    let differences = lines.filter_map(|line| {
        let (source, theirs): (String, Option<String>) = serde_json::from_str(line).unwrap();
        let ours = render(&source, variables.clone());
        (ours.as_ref().ok() != theirs.as_ref()).then(|| format!("{source}\n  {ours:?}\n  {theirs:?}\n"))
    });
    let differences: String = differences.collect();
    assert!(differences.is_empty(), "{differences}");
}

#[test]
fn empty_template_is_refused_as_a_file_and_absent_in_a_config() {
    assert!(render("\u{feff} \r\n", Value::Null).unwrap_err().to_string().contains("is empty"));
    let config = folder(&[("tokenizer_config.json", r#"{"chat_template": ""}"#)]);
    assert!(ChatTemplate::open(config.path()).unwrap().is_none());
}

#[test]
fn exceptions_endless_loops_and_bad_syntax_are_errors() {
    let error = |source| render(source, Value::Null).unwrap_err().to_string();
    assert!(error("{{ raise_exception('Roles must alternate') }}").contains("Roles must alternate"));
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    assert!(error(endless).contains("fuel"));
    let deep = (0..100).fold(json!(vec![0; 20_000]), |inner, _| json!([inner]));
    let indented = render("{{ deep | tojson(indent=64) | length }}", json!({"deep": deep}));
    assert!(indented.unwrap_err().to_string().contains("fuel"));
    let broken = error("{% for %}");
    assert!(broken.contains("chat_template.jinja") && broken.contains("help:"), "{broken}");
}

#[test]
fn tool_use_template_serves_only_requests_with_tools() {
    let list =
        json!([{"name": "tool_use", "template": "<tool_call>"}, {"name": "default", "template": "plain"}]);
    let files = folder(&[("chat_template.jinja", "plain")]);
    std::fs::create_dir(files.path().join("additional_chat_templates")).unwrap();
    std::fs::write(files.path().join("additional_chat_templates/tool_use.jinja"), "<tool_call>").unwrap();
    for folder in [files, folder(&[("tokenizer_config.json", &json!({"chat_template": list}).to_string())])] {
        let template = ChatTemplate::open(folder.path()).unwrap().unwrap();
        let render = |tools: Value| {
            let options = ChatOptions {
                variables: [("tools".into(), tools)].into_iter().collect(),
                ..Default::default()
            };
            template.render(&[json!({"role": "user", "content": ""})], &options).unwrap()
        };
        assert_eq!([render(Value::Null), render(json!([{}]))], ["plain", "<tool_call>"]);
        assert!(template.tool_format().is_some());
    }
}
