//! Small random models against the reference.

use everyarch_engine::DType;

use crate::comparison::{assert_agrees, assert_matches_transformers, assert_tells_apart, request};
use crate::random::{Random, RandomModel};
use crate::reference::Mistake;
use crate::{device, start};

const MISTAKES_IN_ANY_MODEL: [Mistake; 7] = [
    Mistake::RopeBaseTenfold,
    Mistake::RopeTurnsBackwards,
    Mistake::NormDropped("1.input_layernorm"),
    Mistake::NormDropped("0.post_attention_layernorm"),
    Mistake::NormDropped("1.post_attention_layernorm"),
    Mistake::NormDropped("model.norm"),
    Mistake::GateAndUpSwapped,
];

/// The engine is within the bound of the reference, and outside it for each mistaken reference.
fn agrees_with_only_the_right_reference(model: &RandomModel, more_mistakes: &[Mistake]) {
    // The first prompt is cut across two steps, and the others cross a block while they decode.
    let mut random = Random(7);
    let requests = [(91, 12, true), (1, 18, false), (27, 8, false)]
        .map(|(prompt, max_tokens, scores)| request(random.tokens(prompt), max_tokens, scores));
    let reference = model.reference();
    let answers = assert_agrees(&start(device(), &model.checkpoint(), |_| ()), &reference, &requests);
    let mistakes = [&MISTAKES_IN_ANY_MODEL, more_mistakes].concat();
    assert_tells_apart(reference, &mistakes, &requests, &answers);
}

#[test]
fn bf16_with_a_tied_head_and_grouped_heads_of_64() {
    agrees_with_only_the_right_reference(&RandomModel::tied(), &[Mistake::KvHeadsInterleaved]);
}

#[test]
fn f16_shards_with_llama3_rope_and_grouped_heads_of_128() {
    let mistakes = [Mistake::KvHeadsInterleaved, Mistake::RopeScalingIgnored];
    agrees_with_only_the_right_reference(&RandomModel::llama3(), &mistakes);
}

#[test]
fn f32_with_linear_rope() {
    agrees_with_only_the_right_reference(&RandomModel::linear(), &[Mistake::RopeScalingIgnored]);
}

#[test]
fn the_cpu_in_f32_is_all_but_exact() {
    let (model, cpu) = (RandomModel::linear(), everyarch_backend_cpu::open().unwrap());
    let engine = start(cpu, &model.checkpoint(), |options| options.dtype = Some(DType::F32));
    assert_agrees(&engine, &model.reference(), &[request(Random(7).tokens(91), 12, true)]);
}

#[test]
fn the_reference_matches_transformers() {
    // From `LlamaForCausalLM` in float32, in transformers 5.27.1.
    let cases = [
        (RandomModel::tied(), [-6.9658, -8.1223, -6.753, -5.7394]),
        (RandomModel::llama3(), [-6.006, -5.715, -8.002, -8.3871]),
        (RandomModel::linear(), [-6.9954, -9.3874, -9.1991, -6.0634]),
    ];
    let tokens: Vec<_> = (0..100).map(|index| index * index % 251).collect();
    for (model, expected) in cases {
        assert_matches_transformers(&model.reference(), &tokens, &expected);
    }
}
