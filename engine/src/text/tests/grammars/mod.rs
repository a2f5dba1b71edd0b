mod gbnf;
mod memory;
mod schemas;

use serde_json::json;

use super::masks::Model;
use crate::text::Constraint::{self, Choice, Grammar, JsonObject, JsonSchema, Regex};

#[track_caller]
fn check(constraint: Constraint, good: &[&str], bad: &[&str]) {
    let model = Model::with_markers();
    model.check(&model.grammar(&constraint), good, bad);
}

#[test]
fn json_has_room_for_layout_but_not_for_endless_white_space() {
    let deep = format!("{{\n{}}}", " ".repeat(33));
    let good = ["{}", r#"{"a":[1,null]}"#, "{\n    \"a\": {\"b\": \"\\n世\"}\n}"];
    check(JsonObject, &good, &["[]", "{", "{a: 1}", " {}", "{} ", "{\n\n}", "{  }", &deep]);
}

#[test]
fn schema_is_enforced_through_references() {
    let node = json!({"type": "object", "required": ["n"], "properties": {
        "n": {"type": "integer", "maximum": 9},
        "next": {"anyOf": [{"$ref": "#/$defs/A%20node"}, {"type": "null"}]},
    }});
    let good = [r#"{"n": 1}"#, r#"{"n": -20, "next": {"n": 9, "next": null}}"#];
    let bad = ["{}", r#"{"n": 10}"#, r#"{"n": 1, "next": {}}"#, r#"{"n": 1, "other": 1}"#];
    check(JsonSchema(json!({"$defs": {"A node": node}, "$ref": "#/$defs/A%20node"})), &good, &bad);
}

#[test]
fn other_properties_stay_where_the_schema_needs_them() {
    let [a, b] = ["a", "b"].map(|name| json!({"properties": {name: {"const": 1}}, "required": [name]}));
    for schema in [
        json!({"allOf": [a, b]}),
        json!({"properties": a["properties"], "anyOf": [b]}),
        json!({"properties": a["properties"], "required": ["b"]}),
        json!({"properties": a["properties"], "additionalProperties": true}),
    ] {
        check(JsonSchema(schema), &[r#"{"a": 1, "b": 1}"#], &[r#"{"a": 2, "b": 1}"#]);
    }
}

#[test]
fn regex_and_choices_match_the_whole_reply() {
    check(Regex(r"^\d{2}/(a|b\n)+?$".into()), &["12/a", "00/b\na"], &["12/", "x12/a", "12/ac", "١٢/a"]);
    check(Regex(String::new()), &[""], &["a"]);
    let choices = ["no", "no.*", "", "\"é\\\n\x7f\u{1}"];
    check(Choice(choices.map(String::from).into()), &choices, &["n", "no!"]);
}

#[test]
fn lark_and_gbnf_are_told_apart() {
    let lark = "\n  // sums ::= \n  ?start: N | \"(\" start \"+\" start \")\"\n  N: /[0-9]+/\n";
    let gbnf = "# sums: \nn ::= [0-9]+ # digits\nroot ::= n\n  | \"(\" root\n '+' root \")\"\n";
    for text in [lark, gbnf] {
        for text in [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            check(Grammar(text), &["7", "(1+(20+3))"], &["", "(1+2", "1+2"]);
        }
    }
}

#[test]
fn gbnf_has_its_own_escapes_counts_and_empty_alternatives() {
    let cases: [(&str, &[&str], &[&str]); 6] = [
        (r#"root ::= [a-z]+ "a" "b"?"#, &["ba", "aab"], &["a", "bb"]),
        (
            r##"root ::= "\x41\u4e16\U0001F980\"#" [^\]\n/-] [\d&&^]"##,
            &["A世🦀\"#é&", "A世🦀\"#a7"],
            &["A世🦀\"#-7"],
        ),
        (r#"root ::= "a"{2} "b"{ 1, } (| "c" | .){0,2} "d"+?"#, &["aab", "aabb\ncdd"], &["ab", "aabccc"]),
        ("root ::= \"[\" ws (root ws)* \"]\"\nws ::= ([ \\n] ws)?", &["[]", "[ \n[[]] []]"], &["[", "[] "]),
        ("root ::= \"<\" ws root? ws \">\"\nws ::= \" \"*", &["<>", "< <  > >"], &["<<>"]),
        ("text ::= (\"!\" | [a-z!] text) (= [,])", &["!", "a!b!"], &["a!b"]),
    ];
    for (text, good, bad) in cases {
        check(Grammar(text.into()), good, bad);
    }
}

#[test]
fn mistakes_are_named() {
    let cases = [
        (JsonSchema(json!({"type": "thing"})), "thing"),
        (JsonSchema(json!([])), "must be a JSON object"),
        (JsonSchema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (JsonSchema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (JsonSchema(json!({"$ref": "other.json"})), "other.json"),
        (JsonSchema(json!({"$ref": "#"})), "no text can meet it"),
        (Regex("(a".into()), "unclosed group"),
        (Regex("(?=a)".into()), "look-around"),
        (Choice(Vec::new()), "at least one"),
        (Grammar("start: missing".into()), "missing"),
        (Grammar("root ::= missing".into()), "missing is used but not defined"),
        (Grammar("root ::= \"a\"\nb ::= (\"b\"".into()), "line 2: a ( is never closed"),
        (Grammar("root ::= root".into()), "no text can meet it"),
    ];
    let model = Model::plain();
    for (constraint, words) in cases {
        let refusal = model.refusal(&constraint);
        assert!(refusal.starts_with("cannot use the") && refusal.contains(words), "{refusal}");
    }
}

#[test]
fn what_passes_a_limit_is_refused() {
    let cases = [
        (Regex("a".repeat(200_000)), "limit of 131072"),
        (Regex("(".repeat(50_000) + &")".repeat(50_000)), "maximum number of nested"),
        (Grammar(format!("root ::= {}", "(".repeat(100_000))), "limit of 64"),
    ];
    let model = Model::plain();
    for (constraint, words) in cases {
        let refusal = model.refusal(&constraint);
        assert!(refusal.contains(words) && refusal.len() < 1000, "{refusal}");
    }
}

#[test]
fn longest_chain_of_rules_overflows_no_stack() {
    let rules: String = (0..8000).map(|n| format!("r{n}:r{}\n", n + 1)).collect();
    check(Grammar(format!("start: r0\n{rules}r8000: \"a\"")), &["a"], &["b"]);
}
