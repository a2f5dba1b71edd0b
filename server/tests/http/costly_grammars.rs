//! Short grammars that ask the compiler or the matcher for work without bound.

use std::collections::HashSet;
use std::thread;

use serde_json::{Value, json};

use crate::operations::limited;
use crate::server::{CHAT, COMPLETIONS, Server, hello, list, text, with};

/// Each level has two copies of the one inside it.
fn doubling(levels: usize) -> Value {
    (0..levels).fold(json!({"type": "null"}), |inner, _| {
        json!({"type": "object", "properties": {"p": inner}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]})
    })
}

/// Each choice doubles the kinds of object.
fn forking(choices: usize) -> Value {
    let choice = |n| json!({"anyOf": [{"required": [format!("a{n}")]}, {"required": [format!("b{n}")]}]});
    json!({"type": "object", "allOf": (0..choices).map(choice).collect::<Vec<_>>()})
}

/// A request for 128 choices of one of 50,000 names, for each prompt.
fn naming(prompts: usize, seed: u64) -> Value {
    let name = |n: u64| format!("{:x}", (n + seed * 50_000).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24);
    let schema = json!({"enum": (0..50_000).map(name).collect::<Vec<_>>()});
    json!({"prompt": vec!["a"; prompts], "n": 128, "temperature": 1, "max_tokens": 16, "guided_json": schema})
}

#[test]
fn schema_that_would_fill_the_memory_is_refused_wherever_it_comes() {
    let (server, schema) = (Server::start(&[]), forking(40));
    let tools = json!([{"function": {"name": "f", "parameters": schema}}]);
    let cases = [
        (json!({"guided_json": schema}), "guided_json"),
        (json!({"guided_grammar": format!("start: <[257]> %json {}", doubling(40))}), "guided_grammar"),
        (json!({"tools": tools, "tool_choice": "required"}), "tools"),
    ];
    for (fields, param) in cases {
        server.refuses(CHAT, with(&hello(), fields), param, "make it smaller");
    }
    for schema in [forking(3), doubling(40)] {
        server.post(COMPLETIONS, json!({"prompt": "a", "guided_json": schema, "max_tokens": 4}));
    }
}

#[test]
fn choices_share_their_grammar() {
    let server = Server::start(&[]);
    let request = naming(16, 0);
    let names: HashSet<_> = list(&request["guided_json"]["enum"]).iter().map(Value::to_string).collect();
    let reply = server.post(COMPLETIONS, request);
    assert_eq!(
        list(&reply["choices"]).iter().filter(|choice| names.contains(text(&choice["text"]))).count(),
        2048
    );
    assert!(server.peak_resident() < 400_000, "{} kB", server.peak_resident());
}

#[test]
#[ignore = "compiles forty large grammars"]
fn many_large_grammars_at_once_stay_within_the_budget() {
    let server = limited("-d 3000000", "--max-total-tokens 16384");
    let statuses = thread::scope(|scope| {
        let server = &server;
        let send = |seed| scope.spawn(move || server.send(COMPLETIONS, &naming(4, seed)).status().as_u16());
        let clients: Vec<_> = (0..40).map(send).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect::<Vec<_>>()
    });
    assert!(
        statuses.contains(&200) && statuses.iter().all(|status| [200, 503].contains(status)),
        "{statuses:?}"
    );
    assert!(server.peak_resident() < 1_500_000, "{} kB", server.peak_resident());
    server.post(COMPLETIONS, naming(1, 0));
}

#[test]
fn pattern_whose_one_byte_would_fill_the_memory_is_refused_but_a_long_list_is_not() {
    let server = Server::start(&[]);
    let request = json!({"prompt": "a", "guided_regex": format!("later{}", "a?".repeat(60_000))});
    server.refuses(COMPLETIONS, request, "guided_regex", "make it smaller");
    let request = json!({"prompt": "a", "guided_json": {"pattern": format!("^later{}$", "a?".repeat(5000))}});
    server.refuses(COMPLETIONS, request, "guided_json", "make it smaller");
    let choices: Vec<_> = (0..10_000).map(|n| n.to_string()).collect();
    assert_eq!(server.complete(json!({"prompt": "1", "guided_choice": choices}))["text"], "2345");
}

#[test]
fn hundreds_of_ranges_and_thousands_of_free_properties_fit() {
    let range =
        |n: u32| json!({"type": "number", "exclusiveMinimum": f64::from(n) * 1.25, "maximum": 1000 * n + 7});
    let ranges = (0..600).map(range).chain([json!({"multipleOf": 365})]);
    let schemas = ranges.chain((0..6000).map(|_| json!({"description": "Anything"})));
    let properties: serde_json::Map<_, _> =
        schemas.enumerate().map(|(n, it)| (format!("p{n}"), it)).collect();
    let schema = json!({"type": "object", "properties": properties});
    let choice = Server::start(&[]).complete(json!({"prompt": "a", "guided_json": schema, "max_tokens": 1}));
    assert_eq!(choice["text"], "{");
}

#[test]
fn schema_of_too_many_parts_is_refused_with_the_fix() {
    let properties: serde_json::Map<_, _> = (0..30_000).map(|n| (n.to_string(), json!(true))).collect();
    let request = json!({"prompt": "a", "guided_json": {"properties": properties}});
    Server::start(&[]).refuses(COMPLETIONS, request, "guided_json", "too many parts");
}

#[test]
#[ignore = "spends the whole limit on time"]
fn schema_that_would_take_too_long_is_refused() {
    let property = |n| (format!("p{n}"), json!({"pattern": format!("^(a|{n})*$"), "minLength": 2000}));
    let properties: serde_json::Map<_, _> = (0..10_000).map(property).collect();
    let request = json!({"prompt": "a", "guided_json": {"properties": properties}});
    Server::start(&[]).refuses(COMPLETIONS, request, "guided_json", "the limit of 2 s");
}
