//! How a device's memory is divided, for a model with the shape of Llama-2-13b.

use everyarch_engine::{Bytes, EngineInfo, EngineOptions, Quantization, Result};
use serde_json::json;

use crate::assert_says;
use crate::device::Device;
use crate::folder::Folder;

/// 2 x 40 layers x 5,120 x 2 bytes.
const KV_BYTES_PER_TOKEN: u64 = 819_200;

fn plan(device: &Device, set: impl FnOnce(&mut EngineOptions)) -> Result<EngineInfo> {
    let folder = Folder::new(json!({
        "vocab_size": 32_000, "hidden_size": 5120, "intermediate_size": 13_824, "num_hidden_layers": 40,
        "num_attention_heads": 40, "num_key_value_heads": 40, "max_position_embeddings": 4096,
    }));
    Ok(folder.start(device, set)?.info().clone())
}

fn taken(info: &EngineInfo) -> u64 {
    (info.weight_bytes + info.kv_bytes + info.scratch_bytes).0
}

#[test]
fn the_pool_takes_what_is_left_of_the_share() {
    let info = plan(&Device::with_megabytes(80_000), |_| ()).unwrap();
    assert_eq!((info.max_model_len, info.max_num_seqs, info.max_batched_tokens), (4096, 1024, 2048));
    assert_eq!(info.kv_bytes.0, info.max_total_tokens as u64 * KV_BYTES_PER_TOKEN);
    assert!((72_000_000_000 - 16 * KV_BYTES_PER_TOKEN..=72_000_000_000).contains(&taken(&info)));
}

#[test]
fn a_shared_card_gives_no_more_than_is_free() {
    let mut device = Device::with_megabytes(80_000);
    device.memory.free = Bytes(40_000_000_000);
    assert!((39_000_000_000..40_000_000_000).contains(&taken(&plan(&device, |_| ()).unwrap())));
}

#[test]
fn the_pool_is_no_larger_than_its_sequences_can_fill() {
    let info =
        plan(&Device::with_megabytes(80_000), |o| (o.max_num_seqs, o.max_model_len) = (Some(2), Some(100)));
    assert_eq!(info.unwrap().max_total_tokens, 2 * 112);
}

#[test]
fn a_model_that_is_too_large_gives_the_numbers_and_the_way_out() {
    let error = plan(&Device::with_megabytes(21_600), |_| ()).unwrap_err();
    assert_says(error, &["needs 26.0 GB for its weights, but Card has 21.6 GB free", "help:"]);
    let error = plan(&Device::with_megabytes(40_000), |o| o.memory_share = 0.5).unwrap_err();
    assert_says(error, &["allows 20.0 GB", "raise --gpu-memory-utilization"]);
}

#[test]
fn a_model_that_is_too_large_is_offered_only_what_would_make_it_fit() {
    let mut device = Device::with_megabytes(21_600);
    let offers = ["-tp 2 (13.0 GB on each)", "--quantization int8 (13.6 GB)", "--quantization int4 (7.7 GB)"];
    assert_says(plan(&device, |_| ()).unwrap_err(), &offers);
    let info = plan(&device, |o| o.quantization = Some(Quantization::Int8)).unwrap();
    assert_eq!((info.weight_bytes.to_string(), info.max_model_len), ("13.6 GB".into(), 4096));
    device.ranks = 2;
    let info = plan(&device, |_| ()).unwrap();
    assert_eq!(info.kv_bytes.0, info.max_total_tokens as u64 * KV_BYTES_PER_TOKEN / 2);

    let error = plan(&Device::with_megabytes(11_000), |_| ()).unwrap_err().to_string();
    assert!(error.contains("-tp 4") && error.contains("int4") && !error.contains("int8"), "{error}");
    device = Device { ranks: 2, ..Device::with_megabytes(1000) };
    assert_says(
        plan(&device, |_| ()).unwrap_err(),
        &["13.0 GB for its weights on each of 2 ranks", "smaller model"],
    );
}

#[test]
fn a_context_larger_than_the_pool_is_lowered_unless_it_was_asked_for() {
    let device = Device::with_megabytes(31_000);
    let info = plan(&device, |_| ()).unwrap();
    assert!(info.max_model_len < 4096 && info.max_model_len == info.max_total_tokens);
    let error = plan(&device, |o| o.max_model_len = Some(4096)).unwrap_err();
    assert_says(error, &["--max-model-len is 4096", &format!("use --max-model-len {}", info.max_model_len)]);
    plan(&device, |o| o.max_model_len = Some(info.max_model_len)).unwrap();

    let error = plan(&device, |o| (o.max_model_len, o.max_total_tokens) = (Some(65), Some(64))).unwrap_err();
    assert_says(error, &["caps the KV pool at 64 tokens", "raise --max-total-tokens"]);
}

#[test]
fn a_context_beyond_the_models_own_needs_the_variable() {
    let device = Device::with_megabytes(80_000);
    let error = plan(&device, |o| o.max_model_len = Some(4097)).unwrap_err();
    assert_says(error, &["made for 4096 tokens", "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"]);
    let info = plan(&device, |o| (o.max_model_len, o.allow_long_max_model_len) = (Some(4097), true));
    assert_eq!(info.unwrap().max_model_len, 4097);
}

#[test]
fn a_large_step_does_not_eat_the_pool() {
    let device = Device::with_megabytes(40_000);
    let usual = plan(&device, |_| ()).unwrap();
    let large = plan(&device, |o| o.max_batched_tokens = Some(usize::MAX)).unwrap();
    assert!(large.max_batched_tokens > usual.max_batched_tokens);
    assert!(large.max_total_tokens * 8 >= usual.max_total_tokens * 7);
}

#[test]
fn options_at_their_extremes_start_or_are_named() {
    let device = Device::with_megabytes(80_000);
    for count in [Some(1), Some(usize::MAX)] {
        plan(&device, |o| o.max_num_seqs = count).unwrap();
        plan(&device, |o| o.max_total_tokens = count).unwrap();
        plan(&device, |o| o.max_batched_tokens = count).unwrap();
    }
    assert_says(plan(&device, |o| o.max_num_seqs = Some(0)).unwrap_err(), &["--max-num-seqs is 0"]);
    assert_says(
        plan(&device, |o| o.memory_share = f64::NAN).unwrap_err(),
        &["--gpu-memory-utilization is NaN"],
    );
}
