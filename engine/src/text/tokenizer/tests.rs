//! `ci/fixtures/tokenizer_files.py` wrote the cases, with transformers' ids. Elsewhere the tokenizers
//! library gives the expected ones.

use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::Tokenizer;
use super::character_map::CharacterMap;
use crate::mutation::{check, mutants};

#[derive(Deserialize)]
struct Case {
    name: String,
    files: Map<String, Value>,
    eos: Option<u32>,
    /// For each text.
    ids: Vec<Vec<u32>>,
    /// The fifth text, without its special tokens.
    shown: String,
}

fn cases() -> (Vec<String>, Vec<Case>) {
    fn expand(value: &mut Value, parts: &Value) {
        match value {
            Value::Object(fields) => fields.values_mut().for_each(|field| expand(field, parts)),
            Value::String(name) if name.starts_with('@') => *value = parts[&*name].clone(),
            _ => {}
        }
    }
    let own = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/tokenizers.jsonl");
    let file = fs::read_to_string(env::var_os("EVERYARCH_TEST_TOKENIZERS").unwrap_or(own.into())).unwrap();
    let mut rows = file.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let shared = rows.next().unwrap();
    let cases = rows.map(|mut row| {
        expand(&mut row["files"], &shared["parts"]);
        Case::deserialize(row).unwrap()
    });
    (Vec::deserialize(&shared["texts"]).unwrap(), cases.collect())
}

impl Case {
    fn named(name: &str) -> Self {
        cases().1.into_iter().find(|case| case.name == name).unwrap()
    }

    /// Its files, with the text ones changed by `save`.
    fn folder(&self, save: fn(String) -> String) -> TempDir {
        let folder = TempDir::new().unwrap();
        for (name, value) in &self.files {
            let bytes = match (value.as_str(), value["base64"].as_str()) {
                (Some(text), _) => save(text.into()).into_bytes(),
                (_, Some(binary)) => BASE64_STANDARD.decode(binary).unwrap(),
                _ => save(format!("{value:#}")).into_bytes(),
            };
            fs::write(folder.path().join(name), bytes).unwrap();
        }
        folder
    }

    fn open(&self) -> Tokenizer {
        open(&self.folder(|text| text))
    }
}

fn open(folder: &TempDir) -> Tokenizer {
    Tokenizer::open(folder.path()).unwrap().unwrap()
}

/// Ours and the library's.
fn both(json: &Value) -> (Tokenizer, tokenizers::Tokenizer) {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("tokenizer.json"), json.to_string()).unwrap();
    (open(&folder), json.to_string().parse().unwrap())
}

fn assert_transformers_agrees(is_chosen: impl Fn(&str) -> bool, save: fn(String) -> String) {
    let (texts, mut cases) = cases();
    cases.retain(|case| is_chosen(&case.name));
    assert!(!cases.is_empty());
    let mut faults = Vec::new();
    for case in cases {
        let (name, tokenizer) = (&case.name, open(&case.folder(save)));
        for (text, theirs) in texts.iter().zip(&case.ids) {
            let ours = tokenizer.encode(text, true).unwrap();
            faults.extend((ours != *theirs).then(|| format!("{name}, {text:?}:\n  {ours:?}\n  {theirs:?}")));
        }
        let ours = (tokenizer.end_token(), tokenizer.decode(&case.ids[4], true));
        let theirs = (case.eos, case.shown);
        faults.extend((ours != theirs).then(|| format!("{name}:\n  {ours:?}\n  {theirs:?}")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn every_published_form_gives_transformers_ids() {
    assert_transformers_agrees(|_| true, |text| text);
}

#[test]
fn vocab_and_merges_give_transformers_ids_even_as_windows_saves_them() {
    let windows = |text: String| format!("\u{feff}{text}\n\n").replace('\n', "\r\n");
    assert_transformers_agrees(|name| name.starts_with("vocab.json") || name.starts_with('t'), windows);
    assert_transformers_agrees(|name| name.starts_with("vocab.json"), |text| text.replace('\n', "\r"));
}

#[test]
fn legacy_false_puts_no_space_after_an_added_token_in_an_old_tokenizer_json() {
    let tokenizer = Case::named("old tokenizer.json llama LlamaTokenizer").open();
    assert_eq!(tokenizer.decode(&tokenizer.encode("<s>user", false).unwrap(), false), "<s>user");
}

#[test]
fn html_tags_in_a_users_text_keep_gemmas_tokens_and_turn_markers_do_not() {
    for name in ["gemma3 GemmaTokenizer", "gemma3 GemmaTokenizer model", "gemma4 None model"] {
        let tokenizer = Case::named(name).open();
        let found = tokenizer.find_control_tokens("<b>the\n\n<end_of_turn><bos>").unwrap();
        assert_eq!(found, [8..21, 21..26], "{name}");
    }
}

#[test]
fn fix_mistral_regex_gives_a_large_older_vocabulary_tekkens_pattern() {
    // The ids are those of transformers. Only tekken's pattern cuts between the cases.
    let size = 100_001;
    let tokens = ["a", "B", "aB"].map(String::from).into_iter().chain((3..size).map(|id| format!("{id}")));
    let vocab: Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
    let mut case = Case::named("mistral3");
    case.files["tokenizer.json"]["model"] = json!({ "type": "BPE", "vocab": vocab, "merges": ["a B"] });
    case.files["tokenizer_config.json"] = json!({ "fix_mistral_regex": true });
    for (version, expected) in [("4.50.0", &[0, 1][..]), ("5.0.0", &[2])] {
        case.files["config.json"]["transformers_version"] = version.into();
        assert_eq!(case.open().encode("aB", false).unwrap(), expected);
    }
}

#[test]
fn a_mutated_character_map_is_refused_or_normalizes_any_text() {
    let json = &Case::named("Unigram True").files["tokenizer.json"];
    let map = BASE64_STANDARD.decode(json["normalizer"]["precompiled_charsmap"].as_str().unwrap()).unwrap();
    let text: String = ('\0'..'\u{180}').chain("e\u{301}\u{200b}ＴＡ\u{fb01}世🦀".chars()).collect();
    let accepted = std::cell::Cell::new(0);
    check(3000, mutants(map, &[b"\0", b"\xff\xff\xff\x7f", b"a\x01\0\0", b"e\xfd\x03\0"]), |map| {
        if let Ok(map) = CharacterMap::new(&map) {
            prop_assert!(map.apply(&text).all(|(source, _)| text.is_char_boundary(source)));
            accepted.update(|count| count + 1);
        }
        Ok(())
    });
    assert!(accepted.get() > 60, "only {} maps were accepted", accepted.get());
}

#[test]
fn a_long_word_gets_the_librarys_ids_whatever_the_pieces_and_scores() {
    let pieces =
        prop::collection::vec(("[abé]{1,5}", (-40..0).prop_map(|score| f64::from(score) / 4.0)), 1..25);
    check(
        1000,
        (pieces, any::<Index>(), "[abé]{0,120}|[abcé]{0,60}|a{0,99}"),
        |(pieces, unknown, word)| {
            let model = json!({ "type": "Unigram", "vocab": pieces, "unk_id": unknown.index(pieces.len()) });
            let (ours, theirs) = both(&json!({ "model": model, "decoder": { "type": "Fuse" } }));
            let expected = theirs.encode(&*word, false).unwrap();
            prop_assert_eq!(ours.encode(&word, false)?, expected.get_ids());
            Ok(())
        },
    );
}

#[test]
fn a_fault_in_vocab_or_merges_names_its_file_and_cause() {
    for (file, contents, fault) in [
        ("merges.txt", json!("#version: 0.2\nt h\nt h e\n"), "merges.txt: line 3"),
        ("merges.txt", json!("q q\n"), r#"has no token "qq""#),
        ("merges.txt", json!(""), "has no merges"),
        ("vocab.json", json!([1]), "vocab.json: invalid type"),
        ("tokenizer_config.json", json!({}), "set tokenizer_class"),
    ] {
        let mut case = Case::named("vocab.json GPT2Tokenizer {}");
        case.files[file] = contents;
        let error = Tokenizer::open(case.folder(|text| text).path()).err().unwrap().to_string();
        assert!(error.contains(fault), "{error}");
    }
}

fn texts() -> impl Strategy<Value = String> {
    const PARTS: &[&str] = &[
        " ",
        "\n",
        "\r\n",
        "\t",
        "\u{a0}",
        "a",
        "the",
        "lamp",
        "keeper",
        "TEA",
        "ｔｅａ",
        "İ",
        "'s",
        "1",
        "²",
        ".",
        "_",
        "é",
        "Ａ",
        "\u{fb01}",
        "¨",
        "\u{200b}",
        "あ",
        "e\u{301}",
        "\u{323}",
        "世",
        "🦀",
        "▁",
        "<s>",
        "</s>",
        "<|im_end|>",
        "<tool_call>",
        "[PAD]",
        "<",
        ">",
    ];
    let run = (select(PARTS), prop_oneof![4 => Just(1), 1 => 2..40_usize]);
    prop::collection::vec(run.prop_map(|(part, count)| part.repeat(count)), 0..12)
        .prop_map(|runs| runs.concat())
}

/// Each `tokenizer.json` of the cases, once.
fn definitions() -> Vec<Value> {
    let mut all = Vec::new();
    // Built without Oniguruma, the library takes `$` for the end of the text alone. With this
    // workspace's serde_json, it reads scores exactly.
    let cases =
        cases().1.into_iter().filter(|case| !["ends of lines", "Unigram with ties"].contains(&&*case.name));
    for json in cases.filter_map(|mut case| case.files.remove("tokenizer.json")) {
        if !all.contains(&json) {
            all.push(json);
        }
    }
    all
}

#[test]
fn any_text_gets_the_librarys_ids_and_offsets() {
    for json in definitions() {
        let (ours, theirs) = both(&json);
        check(200, texts(), |text| {
            let expected = theirs.encode_char_offsets(&*text, false).unwrap();
            prop_assert_eq!(ours.encode(&text, false)?, expected.get_ids());
            let starts: Vec<_> = expected.get_offsets().iter().map(|&(start, _)| start).collect();
            prop_assert_eq!(ours.offsets(&text, false)?, starts);
            Ok(())
        });
    }
}

#[test]
fn a_long_word_gets_the_librarys_ids_whatever_the_merges() {
    let merges = prop::collection::vec(any::<(Index, Index, Index)>(), 0..30);
    check(1500, (merges, "[ab]{0,200}|[abc]{0,100}|a{0,99}b{0,99}a?"), |(picks, word)| {
        let (mut tokens, mut merges) = (vec!["a".to_owned(), "b".to_owned()], Vec::new());
        for (left, right, rank) in picks {
            let pair = [left.get(&tokens).clone(), right.get(&tokens).clone()];
            if !tokens.contains(&pair.concat()) {
                tokens.push(pair.concat());
            }
            merges.insert(rank.index(merges.len() + 1), pair);
        }
        let vocab: Map<_, _> = tokens.into_iter().zip((0..).map(Value::from)).collect();
        let model = json!({ "type": "BPE", "vocab": vocab, "merges": merges });
        let (ours, theirs) = both(&json!({ "model": model, "decoder": { "type": "Fuse" } }));
        let expected = theirs.encode(&*word, false).unwrap();
        prop_assert_eq!(ours.encode(&word, false)?, expected.get_ids());
        Ok(())
    });
}

#[test]
fn a_words_last_letter_can_change_its_first_token() {
    // Each pair outranks the one before it, so they form from the right.
    let letters: Vec<_> = ('一'..).take(200).map(String::from).collect();
    let merges: Vec<_> = letters.windows(2).rev().collect();
    let tokens = letters.iter().cloned().chain(merges.iter().map(|pair| pair.concat()));
    let vocab: Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
    let model = json!({ "type": "BPE", "vocab": vocab, "merges": merges });
    let (ours, theirs) = both(&json!({ "model": model, "decoder": { "type": "Fuse" } }));
    for word in [letters.concat(), letters[..199].concat()] {
        assert_eq!(ours.encode(&word, false).unwrap(), theirs.encode(&*word, false).unwrap().get_ids());
    }
}

#[test]
fn literal_text_is_encoded_as_if_there_were_no_control_tokens() {
    for mut json in definitions() {
        let ours = both(&json).0;
        for token in json["added_tokens"].as_array_mut().unwrap() {
            if let Some(control) = ours.control_tokens().iter().find(|&control| token["content"] == **control)
            {
                token["content"] = format!("never {control}").into();
            }
        }
        let theirs = both(&json).1;
        check(100, texts(), |text| {
            let (whole, expected) = (0..text.len(), theirs.encode(&*text, false).unwrap());
            prop_assert_eq!(ours.encode_literal(&text, &[whole], false)?, expected.get_ids());
            prop_assert_eq!(
                ours.encode_literal(&text, &ours.find_control_tokens(&text)?, false)?,
                expected.get_ids()
            );
            Ok(())
        });
    }
}

#[test]
fn a_control_token_is_text_if_any_of_it_is_literal() {
    let tokenizer = Case::named("Llama 3").open();
    assert_eq!(tokenizer.control_tokens(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool_call>"]);
    let (text, end) = ("<|im_end|>é<|im_end|><|im_end|>", tokenizer.encode("<|im_end|>", false).unwrap()[0]);
    for (literal, controls) in [(10..12, 3), (15..15, 3), (10..13, 2), (21..22, 2), (21..23, 1), (0..32, 0)] {
        let tokens = tokenizer.encode_literal(text, &[literal], false).unwrap();
        assert_eq!(tokens.iter().filter(|&&token| token == end).count(), controls);
        assert_eq!(tokenizer.decode(&tokens, false), text);
    }
}

#[test]
fn no_merge_or_piece_makes_a_control_token_of_literal_text() {
    let token = json!({ "id": 0, "content": "<a>", "special": true,
                        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false });
    let vocab = json!({ "<a>": 0, "<": 1, "a": 2, ">": 3, "<a": 4 });
    let pieces = json!([["<a>", 0], ["<", -1], ["a", -1], [">", -1]]);
    for (model, expected) in [
        (json!({ "type": "BPE", "vocab": vocab, "merges": ["< a", "<a >"] }), &[0, 4, 3][..]),
        (json!({ "type": "BPE", "vocab": vocab, "merges": [], "ignore_merges": true }), &[0, 1, 2, 3]),
        (json!({ "type": "Unigram", "vocab": pieces, "unk_id": 1 }), &[0, 1, 2, 3]),
    ] {
        let tokenizer =
            both(&json!({ "added_tokens": [token], "model": model, "decoder": { "type": "Fuse" } })).0;
        let second = 3..6;
        assert_eq!(tokenizer.encode_literal("<a><a>", &[second], false).unwrap(), expected);
    }
}

#[test]
fn a_piece_that_is_markup_stays_text_under_either_class() {
    for family in ["llama", "mistral"] {
        let tokenizer = Case::named(&format!("tokenizer.model {family} {{}}")).open();
        let text = "the<sep>";
        let piece = *tokenizer.encode(text, false).unwrap().last().unwrap();
        assert_eq!(tokenizer.token_bytes(piece), b"<sep>");
        let tokens =
            tokenizer.encode_literal(text, &tokenizer.find_control_tokens(text).unwrap(), false).unwrap();
        assert!(!tokens.contains(&piece) && tokenizer.decode(&tokens, false) == text, "{family}: {tokens:?}");
    }
}
