use serde_json::{Map, Value, json};

use super::check;
use crate::text::Constraint::{self, JsonSchema, JsonSchemaText, ToolCalls};
use crate::text::tests::masks::Model;
use crate::text::{Thinking, Tool, ToolFormat};

/// From `ci/fixtures/schemas.py`.
fn fixture(is_random: bool) -> impl Iterator<Item = (String, Value)> {
    let lines = include_str!("../../../../tests/data/schemas.jsonl").lines();
    let cases = lines.map(|line| serde_json::from_str::<Value>(line).unwrap());
    let named = cases.map(|case| (case["name"].as_str().unwrap().to_owned(), case));
    named.filter(move |(name, _)| name.starts_with("random") == is_random)
}

/// Compiles every case, and gives the names and errors of those that are refused.
fn refusals_in_fixture(is_random: bool) -> Vec<(String, String)> {
    let (model, mut refusals, mut faults) = (Model::plain(), Vec::new(), Vec::new());
    for (name, case) in fixture(is_random) {
        match model.compiler.compile(&JsonSchema(case["schema"].clone()), Thinking::Off) {
            Err(error) => refusals.push((name, error.to_string())),
            Ok(grammar) => {
                for (verdict, is_valid) in [("valid", true), ("invalid", false)] {
                    let texts = case[verdict].as_array().unwrap().iter().map(|text| text.as_str().unwrap());
                    let wrong = texts.filter(|text| model.accepts(&grammar, text) != is_valid);
                    faults.extend(wrong.map(|text| format!("{name}: {text} is {verdict}")));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
    refusals
}

fn call_of(parameters: &Value, strict: bool) -> Constraint {
    let tools = vec![Tool { name: "f".into(), parameters: Some(parameters.clone()), strict }];
    ToolCalls { format: ToolFormat::Llama3, tools, parallel: false }
}

#[track_caller]
fn check_call(parameters: &Value, strict: bool, good: &[&str], bad: &[&str]) {
    let [good, bad] = [good, bad].map(|texts| {
        texts.iter().map(|text| format!(r#"{{"name": "f", "parameters": {text}}}"#)).collect::<Vec<_>>()
    });
    let [good, bad] = [&good, &bad].map(|texts| texts.iter().map(String::as_str).collect::<Vec<_>>());
    check(call_of(parameters, strict), &good, &bad);
}

#[test]
fn schemas_of_pydantic_and_zod_take_what_their_libraries_take() {
    let expected = [
        ("pydantic Pattern", "format"),
        ("pydantic set", "uniqueItems"),
        ("pydantic dict of two", "minProperties"),
        ("zod back-reference draft-2020-12", "pattern"),
    ];
    let refusals = refusals_in_fixture(false);
    assert!(refusals.iter().map(|(name, _)| name).eq(expected.iter().map(|(name, _)| name)), "{refusals:#?}");
    for ((name, refusal), (_, keyword)) in refusals.iter().zip(expected) {
        assert!(refusal.contains(&format!("property \"field\", {keyword} cannot be enforced")), "{refusal}");
        let (_, case) = fixture(false).find(|(known, _)| known == name).unwrap();
        check_call(&case["schema"], false, &[case["valid"][0].as_str().unwrap()], &[r#"{"field": null}"#]);
    }
}

#[test]
fn random_schemas_agree_with_jsonschema_or_are_refused() {
    let refusals = refusals_in_fixture(true);
    assert!(refusals.len() < fixture(true).count() / 2, "{refusals:#?}");
    for (name, refusal) in refusals {
        let (_, case) = fixture(true).find(|(known, _)| *known == name).unwrap();
        let is_empty = refusal.contains("no text can meet it") && case["valid"] == json!([]);
        let is_beyond_us =
            ["cannot be enforced", "too many parts"].iter().any(|words| refusal.contains(words));
        assert!(is_empty || is_beyond_us, "{name}: {refusal}");
    }
}

#[test]
fn numbers_keep_every_digit() {
    let (big, rounded) = ("1234567890123456789", "1234567890123456768");
    let schema = |text: String| JsonSchemaText(text);
    check(schema(format!(r#"{{"enum": [{big}]}}"#)), &[big], &[rounded]);
    check(
        schema(format!(r#"{{"const": {{"a": [{big}]}}}}"#)),
        &[&format!(r#"{{"a": [{big}]}}"#)],
        &[rounded],
    );
    check(
        schema(format!(r#"{{"minimum": {big}, "maximum": {big}}}"#)),
        &[big],
        &[rounded, "1234567890123456790"],
    );
    check(
        JsonSchema(json!({"enum": [u64::MAX, 1.0, 1e-7]})),
        &["18446744073709551615", "1.0", "1", "1e-7"],
        &["0"],
    );
    check(JsonSchema(json!({"multipleOf": 0.07})), &["0.7", "-0.210", "7"], &["0.08", "0.071", "1"]);
    // A client would read the last as 1.
    check(JsonSchema(json!({"exclusiveMaximum": 1})), &["0.999", "-3"], &["1", "1.0", "0.99999999999999999"]);
    let refusal = Model::plain().refusal(&schema(format!(r#"{{"const": {big}{big}}}"#)));
    assert!(refusal.contains("beyond 64 bits"), "{refusal}");
}

#[test]
fn one_of_takes_exactly_one() {
    let (email, phone) = (r#"{"email": ""}"#, r#"{"phone": ""}"#);
    let mut schema = json!({"oneOf": [{"required": ["email"]}, {"required": ["phone"]}]});
    let bad = [r#"{"email": "", "phone": ""}"#, r#"{"phone": "", "email": ""}"#, "{}", "1"];
    check(JsonSchema(schema.clone()), &[email, phone], &bad);
    schema["properties"] = json!({"email": {"type": "string"}, "phone": {"type": "string"}});
    check(JsonSchema(schema), &[email, phone], &bad);
    let numbers = json!({"type": "integer", "oneOf": [{"multipleOf": 3}, {"multipleOf": 5}]});
    check(JsonSchema(numbers), &["9", "-10"], &["15", "0", "7"]);
}

#[test]
fn wide_unions_compile_whether_or_not_their_tag_is_required() {
    for (count, required) in [(1000, json!(["kind"])), (40, json!([]))] {
        let branch = |kind: usize| {
            let properties = json!({"kind": {"const": kind}, "name": {"type": "string"}, format!("p{kind}"): {"const": 1}});
            json!({"type": "object", "properties": properties, "required": required})
        };
        let schema = json!({"oneOf": (0..count).map(branch).collect::<Vec<_>>()});
        check(
            JsonSchema(schema),
            &[r#"{"kind": 37, "p37": 1}"#],
            &[r#"{"kind": 37, "p37": 2}"#, r#"{"name": ""}"#],
        );
    }
}

#[test]
fn tool_that_is_not_strict_takes_as_any_of_a_one_of_that_it_cannot_meet() {
    let text = |description| json!({"type": "string", "description": description});
    let number = json!({"type": "integer", "oneOf": [{"multipleOf": 3}, {"multipleOf": 5}]});
    let properties = json!({"user": {"oneOf": [text("An id"), text("A name")]}, "n": number});
    for required in [json!([]), json!(["user"])] {
        let parameters = json!({"properties": properties, "required": required});
        let bad = [r#"{"user": 1}"#, r#"{"user": "a", "n": 15}"#];
        check_call(&parameters, false, &[r#"{"user": "a", "n": 9}"#], &bad);
    }
    let refusal =
        Model::plain().refusal(&call_of(&json!({"properties": properties, "required": ["user"]}), true));
    assert!(refusal.contains("equal branches of a oneOf"), "{refusal}");

    let branch =
        |n| json!({"type": "object", "properties": {format!("x{n}"): text(""), format!("y{n}"): text("")}});
    let parameters = json!({"properties": {"a": {"oneOf": (0..14).map(branch).collect::<Vec<_>>()}}});
    check_call(&parameters, false, &[r#"{"a": {"y9": ""}}"#], &[r#"{"a": {"y9": 1}}"#]);
}

#[test]
fn meta_schema_need_not_be_known() {
    for name in [
        "http://json-schema.org/schema#",
        "https://json-schema.org/draft-07/schema#",
        "https://spec.openapis.org/oas/3.1/dialect/base",
    ] {
        check(JsonSchema(json!({"$schema": name, "type": "integer"})), &["1"], &["true"]);
    }
    // A known one still says how the rest is read.
    let defs = json!({"n": {"id": "#whole", "type": "integer"}});
    let schema = json!({"$schema": "http://json-schema.org/draft-04/schema#", "definitions": defs,
                        "items": {"$ref": "#whole"}});
    check(JsonSchema(schema), &["[1]"], &["[true]"]);
}

#[test]
fn tool_is_held_to_not_and_if() {
    let parameters = json!({
        "properties": {"n": {"type": "integer", "not": {"const": 2}}, "why": {"type": "string"}},
        "required": ["n"],
        "if": {"properties": {"n": {"minimum": 10}}},
        "then": {"required": ["why"]},
    });
    for strict in [true, false] {
        let good = [r#"{"n": 1}"#, r#"{"n": 20, "why": ""}"#];
        check_call(&parameters, strict, &good, &[r#"{"n": 2}"#, r#"{"n": 20}"#]);
    }
}

#[test]
fn only_a_tool_that_is_not_strict_goes_on_without_a_keyword() {
    let tag = json!({"type": "string", "pattern": r"(a)\1", "maxLength": 2});
    let parameters = json!({"properties": {"post": {"properties": {"tag": tag}}}});
    check_call(&parameters, false, &[r#"{"post": {"tag": "b"}}"#], &[r#"{"post": {"tag": "aaa"}}"#]);
    let refusal = Model::plain().refusal(&call_of(&parameters, true));
    assert!(refusal.contains(r#""f": in the property "post.tag", pattern cannot be enforced"#), "{refusal}");
}

#[test]
fn patterns_are_read_as_javascript_reads_them() {
    let cases: [(&str, &[&str], &[&str]); 8] = [
        (r"^\s\S$", &[" a", "\u{a0}é"], &["\u{feff}a", " \u{85}", " \x1c", "aa"]),
        (r"\Aa+\Z", &["aa"], &["a\n", "ba", "aZ"]),
        (r"^\d\w.$", &["1aé"], &["١aa", "1éa", "1a\r", "1a\u{2028}", "1aa\n"]),
        (r"^[[&&~~]+$", &["[&~"], &["a", ""]),
        (r"^[^]\cJ\0[\b]$", &["\n\n\0\x08"], &["\ncJ0b"]),
        (r"^\ud83e\udd80\/\<a{$", &["🦀/<a{"], &["🦀/a{"]),
        (r"^a|b$", &["ax", "xb"], &["xa", "bx"]),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", &["-1.5", ".5"], &["", "-.", "1a"]),
    ];
    for (pattern, good, bad) in cases {
        let [good, bad] =
            [good, bad].map(|texts| texts.iter().map(|text| json!(text).to_string()).collect::<Vec<_>>());
        let [good, bad] = [&good, &bad].map(|texts| texts.iter().map(String::as_str).collect::<Vec<_>>());
        check(JsonSchema(json!({"pattern": pattern})), &good, &bad);
    }
}

#[test]
fn listed_name_cannot_come_again_in_another_spelling() {
    let schema = json!({"properties": {"a\n": {"const": 1}}, "additionalProperties": true});
    let bad = [r#"{"a\n": 1, "a\n": 2}"#, r#"{"a\u000a": 2}"#, r#"{"\u0061\n": 2}"#];
    check(JsonSchema(schema), &[r#"{"a\n": 1, "a": 2}"#], &bad);
}

#[test]
fn counts_hold_for_listed_and_other_members_together() {
    let (one, two, three) = (r#"{"b":1}"#, r#"{"a":1,"c":1}"#, r#"{"a":1,"b":1,"c":1}"#);
    for properties in [json!({"a": {}, "b": {}, "c": {}}), json!({"a": {}})] {
        let counted = |min: u8, max: Option<u8>| {
            let mut schema =
                json!({"properties": properties, "additionalProperties": true, "minProperties": min});
            schema.as_object_mut().unwrap().extend(max.map(|max| ("maxProperties".into(), max.into())));
            JsonSchema(schema)
        };
        check(counted(2, None), &[two, three], &["{}", one]);
        check(counted(1, Some(2)), &[one, two], &["{}", three]);
        check(counted(0, Some(1)), &["{}", one], &[two]);
    }
    check(JsonSchema(json!({"maxItems": 1})), &["[]", "[1]"], &["[1, 1]"]);
}

#[test]
fn set_has_each_member_once_in_any_order() {
    let schema = json!({"items": {"enum": [1, 12, "a"]}, "uniqueItems": true, "minItems": 2});
    check(JsonSchema(schema), &["[12, 1]", r#"[1, "a", 12]"#], &["[1]", "[1, 1]", "[1, 12, 1]"]);
}

#[test]
fn references_follow_anchors_and_ids_and_keep_their_siblings() {
    let inner = json!({"$id": "inner.json", "$defs": {"n": {"maximum": 5}}, "$ref": "#/$defs/n"});
    let defs = json!({"n": {"$anchor": "whole", "type": "integer"}, "inner": inner});
    let schema = json!({"$id": "https://example.org/outer.json", "$defs": defs, "$ref": "#whole", "minimum": 2,
                        "allOf": [{"$ref": "inner.json"}]});
    check(JsonSchema(schema), &["2", "5"], &["1", "6", "2.5"]);
}

#[test]
fn thousands_of_optional_properties_come_in_any_selection() {
    let model = Model::plain();
    for (count, step) in [(600, 1), (6000, 997)] {
        let properties: Map<_, _> =
            (0..count).map(|n| (format!("p{n}"), json!({"type": "integer"}))).collect();
        let grammar = model.grammar(&JsonSchema(json!({"type": "object", "properties": properties})));
        let reply: Map<_, _> = (0..count).step_by(step).map(|n| (format!("p{n}"), json!(n))).collect();
        model.check(
            &grammar,
            &["{}", &json!(reply).to_string()],
            &[r#"{"p2": 1, "p1": 1}"#, r#"{"p1": 1,}"#],
        );
    }
}
