//! The memory that tokenizing takes. Each case runs in a process of its own, under a cap.

use std::process::Command;

use everyarch_engine::text::Tokenizer;
use rlimit::Resource;
use serde_json::{Value, json};

use crate::folder::Folder;

const CASE: &str = "EVERYARCH_TOKENIZING_CASE";
/// Texts of one word, and of nothing but words.
const UNITS: [&str; 7] = ["1", "a", " ", "\n", "世", "e\u{301} ", "<s>"];
/// For each byte of text. Ids take 4 bytes and offsets 8, and both lists double as they grow.
const BYTES_FOR_IDS: usize = 20;
const BYTES_FOR_OFFSETS: usize = 40;
/// The harness's stacks, and the caches of regular expressions.
const FIXED: usize = 40 << 20;

/// Between them, they have each model, and each way of normalizing and cutting.
const KINDS: [&str; 4] = ["qwen2", "llama", "unigram", "unusual"];

fn tokenizer(kind: &str) -> Tokenizer {
    let folder = Folder::new(json!({ "model_type": kind }));
    let first_line = include_str!("../data/tokenizers.jsonl").lines().next().unwrap();
    let parts = &serde_json::from_str::<Value>(first_line).unwrap()["parts"];
    let bytes =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    match kind {
        "qwen2" => {
            folder.write("vocab.json", parts["@byte-vocab"].to_string());
            folder.write("merges.txt", parts["@merges.txt"].as_str().unwrap());
        }
        "llama" => folder.write("tokenizer.model", include_bytes!("../data/tokenizer.model")),
        "unigram" => {
            let json = json!({
                "normalizer": { "type": "Precompiled", "precompiled_charsmap": parts["@charsmap"] },
                "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": false },
                "model": { "type": "Unigram", "vocab": parts["@unigram-vocab"], "unk_id": 0, "byte_fallback": true },
                "decoder": { "type": "Sequence", "decoders": [
                    { "type": "Replace", "pattern": { "String": "▁" }, "content": " " }, { "type": "ByteFallback" },
                ]},
            });
            folder.write("tokenizer.json", json.to_string());
        }
        _ => {
            let json = json!({
                "normalizer": { "type": "Sequence", "normalizers": [
                    { "type": "NFKD" }, { "type": "Lowercase" },
                    { "type": "Replace", "pattern": { "Regex": "e\\p{M}" }, "content": "é" },
                ]},
                "pre_tokenizer": { "type": "Sequence", "pretokenizers": [
                    { "type": "Split", "pattern": { "Regex": "\\S+|\\s" }, "behavior": "Removed", "invert": true },
                    { "type": "Punctuation", "behavior": "MergedWithPrevious" }, bytes,
                ]},
                "model": { "type": "BPE", "vocab": parts["@byte-vocab"], "merges": parts["@byte-merges"] },
                "decoder": bytes,
            });
            folder.write("tokenizer.json", json.to_string());
        }
    }
    Tokenizer::open(&folder.path("")).unwrap().unwrap()
}

fn assert_bounded(test: &str, bytes: usize) {
    let Ok(kind) = std::env::var(CASE) else {
        for kind in KINDS {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(["--exact", &format!("tokenizing::{test}"), "--include-ignored"]).env(CASE, kind);
            let output = command.output().unwrap();
            let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success() && said.contains("1 passed"), "{kind}: {said}");
        }
        return;
    };
    let tokenizer = tokenizer(&kind);
    let cap =
        |each| Resource::DATA.set((FIXED + each * bytes) as u64, Resource::DATA.get().unwrap().1).unwrap();
    for unit in UNITS {
        let text = unit.repeat(bytes / unit.len());
        cap(BYTES_FOR_IDS);
        let tokens = tokenizer.encode(&text, false).unwrap();
        let expected = if kind == "llama" { text.clone() } else { text.replace("e\u{301}", "é") };
        assert!(tokenizer.decode(&tokens, false) == expected, "{unit:?}");
        let count = tokens.len();
        drop((tokens, expected));
        cap(BYTES_FOR_OFFSETS);
        assert_eq!(tokenizer.offsets(&text, false).unwrap().len(), count);
    }
}

#[test]
fn a_megabyte_of_any_text_takes_a_small_multiple_of_its_size() {
    assert_bounded("a_megabyte_of_any_text_takes_a_small_multiple_of_its_size", 1 << 20);
}

#[test]
#[ignore = "tokenizes a gigabyte"]
fn forty_megabytes_of_any_text_take_a_small_multiple_of_their_size() {
    assert_bounded("forty_megabytes_of_any_text_take_a_small_multiple_of_their_size", 40 << 20);
}
