use std::cell::Cell;
use std::collections::BTreeSet;

use proptest::prelude::*;

use super::{Header, files};
use crate::mutation::{check, mutants};
use crate::text::{ChatTemplate, Tokenizer};
use crate::{Checkpoint, CheckpointOptions, DType, EngineOptions};

const FILE: &[u8] = include_bytes!("../../../tests/data/gguf/tiny-Q4_0.gguf");
const BYTE_LEVEL: &[u8] = include_bytes!("../../../tests/data/gguf/qwen2.gguf");
/// Numbers that counts, sizes and types may be changed to.
const WORDS: &[&[u8]] = &[
    &[0],
    &[1],
    &[2],
    &[8],
    &[9],
    &[12],
    &[32],
    &[0; 4],
    &[0xff; 4],
    &[0xff; 8],
    &[0, 0, 0, 0x40],
    &[0, 0, 0, 0, 0, 0, 0, 0x40],
    &[9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0],
];

/// Copies of `file` with damage in some of its bytes.
fn damaged_within(
    file: &'static [u8],
    part: std::ops::Range<usize>,
) -> impl Strategy<Value = Vec<u8>> + use<> {
    let (before, after) = (&file[..part.start], &file[part.end..]);
    mutants(file[part].into(), WORDS).prop_map(move |part| [before, &part, after].concat())
}

fn fuzz(cases: u32) {
    let find = |text: &[u8]| FILE.windows(text.len()).position(|window| window == text).unwrap();
    let (vocabulary, settings) = (find(b"tokenizer.ggml.tokens"), find(b"tokenizer.ggml.bos_token_id"));
    let end = Header::read(FILE).unwrap().length as usize;
    let files = prop_oneof![
        3 => damaged_within(FILE, 0..vocabulary),
        1 => damaged_within(FILE, vocabulary..settings),
        3 => damaged_within(FILE, settings..end),
        1 => damaged_within(BYTE_LEVEL, 0..BYTE_LEVEL.len()),
    ];
    let (folder, accepted) = (tempfile::tempdir().unwrap(), Cell::new(0));
    let path = folder.path().join("model.gguf");
    check(cases, files, |file| {
        std::fs::write(&path, &file).unwrap();
        if let Ok(Some(tokenizer)) = Tokenizer::open(&path) {
            tokenizer.decode(&tokenizer.encode("<s> the lamp  世界\n", true).unwrap_or_default(), false);
            drop(ChatTemplate::open(&path));
        }
        let Ok(checkpoint) = Checkpoint::open_config(path.to_str().unwrap(), &CheckpointOptions::default())
        else {
            return Ok(());
        };
        accepted.update(|count| count + 1);
        prop_assert!(checkpoint.programs(DType::F32, 1, &EngineOptions::default()).is_ok());
        let gguf = super::Gguf::open(&super::Files::beside(&path)).unwrap();
        for (name, tensor) in &gguf.tensors.0 {
            prop_assert!(tensor.offset + tensor.bytes <= file.len() as u64, "{name} ends outside the file");
        }
        Ok(())
    });
    assert!(accepted.get() > cases / 50, "only {} files got through the parser", accepted.get());
}

#[test]
fn a_mutated_file_is_refused_or_has_its_tensors_inside_it() {
    fuzz(3000);
}

#[test]
#[ignore = "takes minutes"]
fn a_mutated_file_is_refused_or_has_its_tensors_inside_it_in_a_long_run() {
    fuzz(300_000);
}

#[test]
fn a_header_that_never_ends_is_given_up() {
    use std::io::Read;
    let count = |count: u64| count.to_le_bytes();
    let text =
        [&b"GGUF\x03\0\0\0"[..], &count(0), &count(1), &count(0), &[8, 0, 0, 0], &count(128 << 20)].concat();
    let fault = Header::read(text.chain(std::io::repeat(b'a'))).err().unwrap();
    assert_eq!(fault, "has a header of more than 128 MiB");
}

#[test]
fn a_type_names_one_model_among_a_repositorys_files() {
    let names = "README.md m-Q4_K_M.gguf m-UD-Q4_K_M.gguf m-UD-Q4_K_XL.gguf m.q4_0.gguf m-IQ4_NL.gguf m-BF16.gguf \
        mmproj-F16.gguf m-Q6_K_L.gguf Q6_K/m-Q6_K-00001-of-00002.gguf Q6_K/m-Q6_K-00002-of-00002.gguf \
        a-Q8_0.gguf b-Q8_0.gguf";
    let all = BTreeSet::from_iter(names.split(' ').map(String::from));
    let choose = |tag| files::choose("maker/m", &all, Some(tag)).map_err(|error| error.message);
    for (tag, file) in [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q4_0", "m.q4_0.gguf"),
        ("Q6_K", "Q6_K/m-Q6_K-00001-of-00002.gguf"),
        ("b-Q8_0.gguf", "b-Q8_0.gguf"),
    ] {
        assert_eq!(choose(tag), Ok(file));
    }
    for tag in ["F16", "Q4_NL", "Q4_K"] {
        assert_eq!(choose(tag), Err(format!("maker/m has no GGUF file for {tag}")));
    }
    assert_eq!(choose("Q8_0").unwrap_err(), "maker/m has several GGUF files for Q8_0");
}
