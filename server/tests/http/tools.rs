use serde_json::{Value, json};

use crate::scripted_model::ScriptedModel;
use crate::server::{CHAT, Server, each, everyarch, hello, list, text, with};

const HERMES: &[&str] = &["--enable-auto-tool-choice", "--tool-call-parser", "hermes"];

/// Some words, a call with no arguments, and one with nested arguments that are cut in awkward places.
const TWO_CALLS: &[&str] = &[
    "Wait.",
    "<tool_",
    "call>\n{\"name\": \"no",
    "w\", \"arguments\": {",
    "}}\n</tool_call>\n<tool_call>",
    "\n{\"name\": \"weather\", \"argu",
    "ments\": {\"city\": \"Os",
    "lo \\",
    "\"}\", \"days\": [{\"n\": 1",
    "2}]",
    "}}",
    "\n</tool_call>",
];
const NESTED: &str = r#"{"city": "Oslo \"}", "days": [{"n": 12}]}"#;

fn asking(fields: Value) -> Value {
    let city = json!({"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]});
    let tools = json!([
        {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": city}},
        {"type": "function", "function": {"name": "now"}},
    ]);
    with(&with(&hello(), json!({"tools": tools, "max_tokens": 600})), fields)
}

/// The content, each call's name and arguments, and the finish reason.
fn outcome(server: &Server, fields: Value) -> Value {
    let choice = server.chat(asking(fields));
    let calls = choice["message"]["tool_calls"].as_array().into_iter().flatten();
    let calls: Value =
        calls.map(|call| json!([call["function"]["name"], call["function"]["arguments"]])).collect();
    json!([choice["message"]["content"], calls, choice["finish_reason"]])
}

#[test]
fn streamed_calls_only_append_and_keep_empty_and_nested_arguments() {
    let server = Server::serving(ScriptedModel::saying(TWO_CALLS), HERMES);
    let calls = json!([["now", "{}"], ["weather", NESTED]]);
    assert_eq!(outcome(&server, json!({})), json!(["Wait.", calls, "tool_calls"]));

    let chunks = server.stream(CHAT, asking(json!({})));
    assert_eq!(chunks.len(), TWO_CALLS.len() + 1);
    let pieces = each(&chunks[6..10], "/choices/0/delta/tool_calls/0/function/arguments");
    assert_eq!(pieces, json!(["{\"city\": \"Os", "lo ", "\\\"}\", \"days\": [{\"n\": ", "12}]"]));
    let calls = server.post(CHAT, asking(json!({})))["choices"][0]["message"]["tool_calls"].take();
    assert_eq!(each(list(&calls), "/type"), json!(["function", "function"]));
    assert!(text(&calls[0]["id"]).starts_with("call_") && calls[0]["id"] != calls[1]["id"]);
}

#[test]
fn calls_can_be_turned_off_limited_to_one_or_cut_short() {
    let server = Server::serving(ScriptedModel::saying(TWO_CALLS), HERMES);
    for off in
        [json!({"tool_choice": "none"}), json!({"tools": null}), json!({"tools": [], "tool_choice": "auto"})]
    {
        assert_eq!(outcome(&server, off), json!([TWO_CALLS.concat(), [], "stop"]));
    }
    assert_eq!(
        outcome(&server, json!({"parallel_tool_calls": false})),
        json!(["Wait.", [["now", "{}"]], "tool_calls"])
    );
    let cut = json!([["now", "{}"], ["weather", "{\"city\": \"Os"]]);
    assert_eq!(outcome(&server, json!({"max_tokens": 7})), json!(["Wait.", cut, "length"]));
}

#[test]
fn llamas_and_mistrals_calls_are_read_through_their_special_tokens() {
    let llama = ["<|python_tag|>", "{\"name\": \"weather\", ", "\"parameters\": {\"city\"", ": \"Oslo\"}}"];
    let mistral = ["[TOOL_CALLS]", "[{\"name\": \"weather\", ", "\"arguments\": {\"city\"", ": \"Oslo\"}}]"];
    for (parser, phrases, id_length) in [("llama3_json", llama, 37), ("mistral", mistral, 9)] {
        let server = Server::serving(ScriptedModel::saying(&phrases), &["--tool-call-parser", parser]);
        assert_eq!(
            outcome(&server, json!({})),
            json!([null, [["weather", r#"{"city": "Oslo"}"#]], "tool_calls"])
        );
        let reply = server.post(CHAT, asking(json!({})));
        assert_eq!(text(&reply["choices"][0]["message"]["tool_calls"][0]["id"]).len(), id_length);
    }
}

#[test]
fn each_familys_calls_are_read_and_can_be_forced() {
    let qwen = [
        "<tool_call>",
        "\n<function=weather>\n<parameter=city>\n",
        "Os",
        "lo\n</par",
        "ameter>\n</function>\n",
        "</tool_call>",
    ];
    let gemma = [
        "<|tool_call>",
        "call:weather{city:<|\"|>Os",
        "lo<|\"|>}",
        "<tool_call|>",
        "<|tool_response>",
        "Rain",
    ];
    let harmony = [
        "<|channel|>",
        "commentary to=functions.weather",
        "<|message|>",
        "{\"city\":\"Oslo\"}",
        "<|call|>",
        "Rain",
    ];
    let granite = ["<|tool_call|>", "[{\"name\": \"weather\", \"arguments\": ", "{\"city\": \"Oslo\"}}]"];
    for (parser, phrases) in
        [("qwen3_xml", &qwen[..]), ("gemma4", &gemma), ("gpt-oss", &harmony), ("granite", &granite)]
    {
        let server = Server::serving(ScriptedModel::saying(phrases), &["--tool-call-parser", parser]);
        let named = json!({"tool_choice": {"function": {"name": "weather"}}, "logit_bias": {"32": -50}});
        for fields in [json!({}), named] {
            let mut outcome = outcome(&server, fields);
            outcome[1][0][1] = serde_json::from_str(text(&outcome[1][0][1])).unwrap();
            assert_eq!(outcome, json!([null, [["weather", {"city": "Oslo"}]], "tool_calls"]), "{parser}");
        }
    }
}

#[test]
fn required_and_named_calls_are_forced_on_a_model_that_would_rather_talk() {
    // Left to itself it says "wxyz". The biases settle each choice that the grammar leaves open.
    let biases = json!({"logit_bias": {"32": -50, "10": -50, "110": 20}});
    for parser in [&[][..], &["--tool-call-parser", "llama3_json"], &["--tool-call-parser", "mistral"]] {
        let server = Server::start(parser);
        let named = json!({"tool_choice": {"type": "function", "function": {"name": "weather"}}});
        let weather = json!([null, [["weather", r#"{"city":"Oslo"}"#]], "tool_calls"]);
        let named = with(&biases, named);
        assert_eq!(outcome(&server, named.clone()), weather, "{parser:?}");
        let cut = with(&named, json!({"max_tokens": 8}));
        assert_eq!(outcome(&server, cut), json!(["", [], "length"]), "{parser:?}");
        let required =
            json!({"tool_choice": "required", "parallel_tool_calls": false, "guided_choice": ["no"]});
        assert_eq!(
            outcome(&server, with(&biases, required)),
            json!([null, [["now", "{}"]], "tool_calls"]),
            "{parser:?}"
        );
    }
}

#[test]
fn with_a_response_format_the_model_chooses_between_a_call_and_an_answer() {
    let server = Server::start(HERMES);
    let leaning = |to: u8| json!({"guided_choice": ["Yes"], "parallel_tool_calls": false, "logit_bias": {"32": -50, "10": -50, "110": 20, to.to_string(): 9}});
    assert_eq!(outcome(&server, leaning(b'Y')), json!(["Yes", [], "stop"]));
    assert_eq!(outcome(&server, leaning(b'<')), json!([null, [["now", "{}"]], "tool_calls"]));
}

#[test]
fn strict_tool_is_held_to_its_schema_when_the_model_chooses_to_call_it() {
    let phrases = [
        "Wait.",
        "<tool_call>",
        "\n{\"name\": \"pick\", \"arguments\": {\"n\":",
        "2}}",
        "\n",
        "</tool_call>",
    ];
    let server = Server::serving(ScriptedModel::saying(&phrases), HERMES);
    let parameters = json!({"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]});
    let tool = |name, parameters: &Value, strict| json!({"function": {"name": name, "parameters": parameters, "strict": strict}});
    let misspelt = tool("odd", &json!({"properties": {"a": {"type": "str"}}}), false);
    for (tools, arguments) in [
        (json!([tool("pick", &parameters, false)]), r#"{"n":2}"#),
        (json!([tool("pick", &parameters, true), misspelt]), r#"{"n":1}"#),
        (json!([tool("pick", &parameters, false), tool("other", &parameters, true)]), r#"{"n":2}"#),
    ] {
        let fields =
            json!({"tools": tools, "parallel_tool_calls": false, "logit_bias": {"32": -50, "10": -50}});
        assert_eq!(outcome(&server, fields), json!(["Wait.", [["pick", arguments]], "tool_calls"]));
    }
}

#[test]
fn call_in_a_thinking_that_is_never_closed_is_made() {
    let phrases = ["<think>", "Let me see.", "\n<tool_call>", "{\"name\": \"now\"}", "</tool_call>"];
    let server = Server::serving(
        ScriptedModel::saying(&phrases),
        &[HERMES, &["--reasoning-parser", "qwen3"]].concat(),
    );
    assert_eq!(outcome(&server, json!({})), json!([null, [["now", "{}"]], "tool_calls"]));
    assert_eq!(server.chat(asking(json!({})))["message"]["reasoning"], "Let me see.");
}

#[test]
fn template_gets_the_tools_as_sent_and_earlier_calls_as_objects() {
    let template = "{{ tools[1] | tojson }}{% for m in messages %}|{{ m.tool_call_id }}{{ m.content }}\
        {% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}";
    let call = |id, arguments| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}});
    let messages = json!([
        {"role": "assistant", "content": null, "tool_calls": [call("call_0123456789", "{\"b\":1,\"a\":\"é\"}"), call("x", "")]},
        {"role": "tool", "tool_call_id": "call_0123456789", "content": "Rain"},
    ]);
    // The last is each of the first nine bytes of the SHA-256 of "x", modulo 36.
    for (parser, id, short) in [("qwen25", "call_0123456789", "x"), ("mistral", "123456789", "95mu32ww1")] {
        let server =
            Server::serving(ScriptedModel::new().with_template(template), &["--tool-call-parser", parser]);
        let expected = format!(
            r#"{{"type": "function", "function": {{"name": "now"}}}}|{id}{{"b": 1, "a": "é"}}{short}{{}}|{id}Rain"#
        );
        assert_eq!(server.prompt(&asking(json!({"messages": messages}))), expected);
    }
}

#[test]
fn format_is_detected_from_the_template_or_else_asked_for() {
    let template =
        "{% if tools %}Reply <tool_call>\n{\"name\": NAME, \"arguments\": JSON}\n</tool_call>{% endif %}>";
    let server = Server::serving(ScriptedModel::saying(TWO_CALLS).with_template(template), &[]);
    assert_eq!(outcome(&server, json!({}))[2], "tool_calls");

    let server = Server::start(&[]);
    server.refuses(CHAT, asking(json!({})), "tool_choice", "--tool-call-parser");
    let refused = everyarch(&["serve", server.model.path(), "--port", "0", "--enable-auto-tool-choice"])
        .output()
        .unwrap();
    assert!(
        !refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("--tool-call-parser")
    );
}

#[test]
fn bad_tools_are_refused_by_name() {
    let server = Server::start(HERMES);
    let tool = |function| json!([{"type": "function", "function": function}]);
    let cases = [
        (json!({"tools": [{"type": "web_search"}]}), "tools[0]", "function"),
        (json!({"tools": tool(json!({"name": ""}))}), "tools[0].function.name", "empty"),
        (
            json!({"tools": tool(json!({"name": "f", "parameters": 5}))}),
            "tools[0].function.parameters",
            "object",
        ),
        (json!({"tools": vec![json!({"function": {"name": "f"}}); 513]}), "tools", "at most 512"),
        (json!({"tools": null, "tool_choice": "required"}), "tool_choice", "tools is empty"),
        (json!({"tool_choice": "sometimes"}), "tool_choice", "\"required\""),
        (json!({"tool_choice": {"function": {"name": "other"}}}), "tool_choice", "not in tools"),
        (
            json!({"tool_choice": "required", "tools": tool(json!({"name": "f", "parameters": {"$ref": "#/no"}}))}),
            "tools",
            "'/no' does not exist",
        ),
    ];
    for (fields, param, words) in cases {
        server.refuses(CHAT, asking(fields), param, words);
    }
    assert_eq!(outcome(&server, json!({})), json!(["wxyz", [], "stop"]));
}
