//! Whatever a `tokenizer.model` holds, it is refused by name or encodes any text.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use prost::Message;
use serde_json::json;

use super::proto::Model;
use crate::mutation::{check, mutants};
use crate::text::Tokenizer;

const MODEL: &[u8] = include_bytes!("../../../tests/data/tokenizer.model");
const TEXT: &str = " the<sep>lamp  <s>aaaaa é世🦀</s>\0▁ ";
/// Fields, scores and lengths at the ends of their ranges.
const WORDS: &[&[u8]] = &[
    b"\x18\x01",
    b"\x18\x02",
    b"\x18\x03",
    b"\x18\x04",
    b"\x18\x06",
    b"\x18\x7f",
    b"\x0a\0",
    b"\x15\0\0\xc0\x7f",
    b"\x15\xff\xff\x7f\xff",
    b"\xff\xff\xff\xff\x0f",
    b"\x0b",
    b"\x0c",
    b"\x12\x02\x18\x01",
    b"\x1a\x02\x20\x01",
];

/// Models that are sound as protobuf, with odd pieces and settings.
fn odd_models() -> impl Strategy<Value = Vec<u8>> {
    let text = select(
        &["", "a", "▁", " ", "▁▁", "<s>", "<sep", "é", "世", "(", "\\", "\0", "<0x41>", "e<", "\n"][..],
    );
    let edit = (any::<Index>(), prop::option::of(text), 0..8, any::<f32>());
    (prop::collection::vec(edit, 0..4), 1..3, any::<[bool; 3]>()).prop_map(|(edits, algorithm, switches)| {
        let mut model = Model::decode(MODEL).unwrap();
        for (index, text, kind, score) in edits {
            let piece = index.get_mut(&mut model.pieces);
            piece.text = text.map_or(piece.text.clone(), str::to_owned);
            (piece.kind, piece.score) = (Some(kind), score);
        }
        model.trainer.algorithm = Some(algorithm);
        [
            model.trainer.byte_fallback,
            model.normalizer.add_dummy_prefix,
            model.normalizer.remove_extra_whitespaces,
        ] = switches;
        model.encode_to_vec()
    })
}

fn fuzz(cases: u32) {
    let (folder, accepted) = (tempfile::tempdir().unwrap(), std::cell::Cell::new(0));
    let models = prop_oneof![mutants(MODEL.into(), WORDS), odd_models()];
    check(cases, (models, select(&["LlamaTokenizer", ""][..]), any::<bool>()), |(model, class, legacy)| {
        std::fs::write(folder.path().join("tokenizer.model"), model).unwrap();
        let config = json!({ "tokenizer_class": class, "legacy": legacy });
        std::fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
        let tokenizer = match Tokenizer::open(folder.path()) {
            Ok(tokenizer) => tokenizer.unwrap(),
            Err(error) => {
                prop_assert!(error.to_string().contains("tokenizer.model"), "{error}");
                return Ok(());
            }
        };
        accepted.update(|count| count + 1);
        let (tokens, offsets) = (tokenizer.encode(TEXT, true)?, tokenizer.offsets(TEXT, true)?);
        prop_assert!(tokens.len() == offsets.len() && offsets.is_sorted());
        prop_assert!(tokens.iter().all(|&token| !tokenizer.token_bytes(token).is_empty()));
        tokenizer.encode_literal(TEXT, &tokenizer.find_control_tokens(TEXT)?, false)?;
        Ok(())
    });
    assert!(accepted.get() > cases / 10, "only {} files got through the parser", accepted.get());
}

#[test]
fn a_mutated_model_is_refused_by_name_or_encodes() {
    fuzz(1000);
}

#[test]
#[ignore = "takes minutes"]
fn a_mutated_model_is_refused_by_name_or_encodes_in_a_long_run() {
    fuzz(600_000);
}
