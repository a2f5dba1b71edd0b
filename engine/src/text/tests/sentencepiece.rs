//! `ci/fixtures/files.py` trained the model, and took the ids from transformers.

use std::fs;

use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::folder;
use super::tokens::pieces;
use crate::text::{ChatOptions, ChatTemplate, Tokenizer};

const MODEL: &[u8] = include_bytes!("../../../tests/data/tokenizer.model");

#[derive(Deserialize)]
struct Sample {
    text: String,
    ids: Vec<u32>,
    /// Without the space that goes before a text.
    bare: Vec<u32>,
}

fn samples() -> impl Iterator<Item = Sample> {
    include_str!("../../../tests/data/sentencepiece.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
}

fn sample(text: &str) -> Sample {
    samples().find(|sample| sample.text == text).unwrap()
}

/// The model, with JSON files as Windows saves them.
fn checkpoint(files: Value) -> TempDir {
    let folder = folder(&[]);
    fs::write(folder.path().join("tokenizer.model"), MODEL).unwrap();
    for (name, json) in files.as_object().unwrap() {
        fs::write(folder.path().join(name), format!("\u{feff}{json:#}").replace('\n', "\r\n")).unwrap();
    }
    folder
}

fn open(files: Value) -> Tokenizer {
    Tokenizer::open(checkpoint(files).path()).unwrap().unwrap()
}

fn configured(config: Value) -> Tokenizer {
    open(json!({ "tokenizer_config.json": config }))
}

#[test]
fn ids_are_those_of_transformers_and_decode_to_the_text() {
    let (usual, folder) = (open(json!({})), checkpoint(json!({})));
    // This field turns `add_dummy_prefix` off.
    fs::write(folder.path().join("tokenizer.model"), [MODEL, b"\x1a\x02\x18\0"].concat()).unwrap();
    let bare = Tokenizer::open(folder.path()).unwrap().unwrap();
    for sample in samples() {
        for (tokenizer, ids) in [(&usual, &sample.ids), (&bare, &sample.bare)] {
            assert_eq!(&tokenizer.encode(&sample.text, false).unwrap(), ids, "{:?}", sample.text);
            assert_eq!(tokenizer.decode(ids, true), sample.text.replace('▁', " "));
        }
    }
}

#[test]
fn a_text_gets_bos_and_eos_as_the_config_says() {
    let there = &sample("there").ids[..];
    for (config, expected) in [
        (json!({}), there.to_vec()),
        (json!({ "add_bos_token": true }), [&[1], there].concat()),
        (json!({ "add_bos_token": false, "add_eos_token": true }), [there, &[2]].concat()),
    ] {
        assert_eq!(configured(config).encode("there", true).unwrap(), expected);
    }
}

#[test]
fn a_chat_has_one_bos() {
    let config = json!({ "add_bos_token": true, "chat_template": "{{ bos_token + messages[0].content }}" });
    let folder = checkpoint(json!({ "tokenizer_config.json": config }));
    let template = ChatTemplate::open(folder.path()).unwrap().unwrap();
    let prompt = template.render(&[json!({"role": "user", "content": "there"})], &ChatOptions::default());
    let tokens = Tokenizer::open(folder.path()).unwrap().unwrap().encode(&prompt.unwrap(), false);
    assert_eq!(tokens.unwrap(), [&[1], &sample("there").ids[..]].concat());
}

#[test]
fn added_tokens_are_the_same_from_each_file_that_can_list_them() {
    let named = json!({ "pad_token": { "content": "[PAD]" }, "additional_special_tokens": ["<|im_end|>"] });
    let decoder = json!({
        "400": { "content": "[PAD]", "special": true }, "401": { "content": "<|im_end|>", "special": true },
    });
    for files in [
        json!({ "added_tokens.json": { "<|im_end|>": 401, "[PAD]": 400 }, "special_tokens_map.json": named }),
        json!({ "tokenizer_config.json": named }),
        json!({ "tokenizer_config.json": { "added_tokens_decoder": decoder } }),
    ] {
        let tokenizer = open(files);
        let tokens = tokenizer.encode("there<|im_end|>[PAD]</s>", false).unwrap();
        assert_eq!(tokens, [&sample("there").ids[..], &[401, 400, 2]].concat());
        assert_eq!(tokenizer.decode(&tokens, false), "there<|im_end|>[PAD]</s>");
        assert_eq!(tokenizer.decode(&tokens, true), "there");
    }
    assert_eq!(open(json!({ "added_tokens.json": { "<tool>": 400 } })).decode(&[400], true), "<tool>");
}

#[test]
fn only_a_legacy_tokenizer_puts_a_space_after_an_added_token() {
    let Sample { ids, bare, .. } = sample("there");
    for (legacy, after) in [(true, &ids), (false, &bare)] {
        let tokens = configured(json!({ "legacy": legacy })).encode("there</s>there", false).unwrap();
        assert_eq!(tokens, [&ids[..], &[2], after].concat());
    }
}

#[test]
fn an_added_token_can_take_in_spaces_or_need_them() {
    let tokenizer = configured(json!({ "added_tokens_decoder": {
        "400": { "content": "<a>", "lstrip": true, "rstrip": true },
        "401": { "content": "here", "single_word": true },
    }}));
    let there = &sample("there").ids[..];
    assert_eq!(
        tokenizer.encode("there <a> \n<a> there", false).unwrap(),
        [there, &[400, 400], there].concat()
    );
    assert_eq!(tokenizer.encode("here", false).unwrap(), [401]);
}

#[test]
fn a_stream_keeps_its_leading_space_and_holds_back_part_of_a_character() {
    let tokenizer = open(json!({}));
    let tokens = tokenizer.encode("Hello世", false).unwrap();
    assert_eq!(pieces(&tokenizer, &[1], &tokens), ["Hello", "", "", "世", ""]);
    assert_eq!(pieces(&tokenizer, &tokens, &tokens), [" Hello", "", "", "世", ""]);
    assert_eq!(tokenizer.offsets("Hello世</s>Hello Hello", true).unwrap(), [0, 5, 5, 5, 6, 10, 15]);
}

#[test]
fn a_damaged_or_foreign_model_is_named_with_its_fault() {
    let folder = folder(&[]);
    // Fields at the end of a message replace earlier ones.
    let cases: [(&[u8], &str); 5] = [
        (b"", "no pieces"),
        (&MODEL[..MODEL.len() - 3], "not a SentencePiece model"),
        (b"IQ== 0\nIg== 1\n", "no token for the byte 0x00"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (&[MODEL, b"\x1a\x03\x12\x01\x00"].concat(), "normalization rule (precompiled_charsmap) is damaged"),
    ];
    for (bytes, fault) in cases {
        fs::write(folder.path().join("tokenizer.model"), bytes).unwrap();
        let error = Tokenizer::open(folder.path()).err().unwrap().to_string();
        assert!(error.contains("tokenizer.model") && error.contains(fault), "{error}");
    }
}
