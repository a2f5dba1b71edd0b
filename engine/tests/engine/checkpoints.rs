//! Weight files: every layout gives the same weights, and every damage one clear message.

use std::fs;

use everyarch_engine::{Checkpoint, CheckpointOptions, DType};
use serde_json::json;

use crate::assert_says;
use crate::device::Device;
use crate::folder::{Folder, Tensors, tensors};

const FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The program's weights: the tensors in the order of use, with QKV and gate-and-up stacked.
fn expected() -> Vec<Vec<f32>> {
    let all = tensors();
    let values = |part: &str| all.iter().find(|(name, _)| name.contains(part)).unwrap().1.1.clone();
    "embed input_layernorm q_proj+k_proj+v_proj o_proj post_attention gate_proj+up_proj down_proj model.norm lm_head"
        .split(' ')
        .map(|weight| weight.split('+').flat_map(values).collect())
        .collect()
}

#[test]
fn each_file_format_reaches_each_device_format() {
    for stored in [DType::BF16, DType::F16, DType::F32] {
        for dtypes in [&[DType::BF16], &[DType::F16], &[DType::F32]] {
            let (folder, mut device) = (Folder::new(json!({})), Device::new());
            device.info.dtypes = dtypes;
            folder.save(FILE, &tensors(), stored);
            assert!(folder.load_on(&device).unwrap() == expected(), "{stored} to {dtypes:?}");
        }
    }
}

#[test]
fn shards_load_with_or_without_their_index() {
    let folder = Folder::new(json!({}));
    folder.save_shards();
    assert!(folder.load().unwrap() == expected());
    fs::remove_file(folder.path(INDEX)).unwrap();
    assert!(folder.load().unwrap() == expected());
}

#[test]
fn an_index_may_spell_its_shards_as_paths_and_list_either_format() {
    let folder = Folder::new(json!({}));
    folder.save_torch_shards();
    fs::remove_file(folder.path("pytorch_model.bin.index.json")).unwrap();
    fs::create_dir(folder.path("more")).unwrap();
    fs::rename(folder.path("second.bin"), folder.path("more/second.bin")).unwrap();
    let map = json!({ "a": "./first.bin", "b": "first.bin", "c": "more//second.bin" });
    folder.write(INDEX, json!({ "weight_map": map }).to_string());
    assert!(folder.load().unwrap() == expected());
}

#[test]
fn a_tensor_in_two_shards_is_the_later_ones_but_only_under_an_index() {
    let (folder, mut stale) = (Folder::new(json!({})), tensors());
    let later = stale.split_off("model.norm");
    stale.insert("model.norm.weight".into(), (vec![8], vec![1.0; 8]));
    folder.save("a.safetensors", &stale, DType::BF16);
    folder.save("b.safetensors", &later, DType::BF16);
    assert_says(folder.load().unwrap_err(), &["model.norm.weight", "is in both"]);
    let map = json!({ "lm_head.weight": "a.safetensors", "model.norm.weight": "b.safetensors" });
    folder.write(INDEX, json!({ "weight_map": map }).to_string());
    assert!(folder.load().unwrap() == expected());
}

#[test]
fn the_file_that_the_config_names_wins() {
    let folder = Folder::new(json!({ "transformers_weights": "best.safetensors" }));
    folder.write(FILE, "");
    assert_says(folder.load().unwrap_err(), &["has no best.safetensors"]);
    folder.save("best.safetensors", &tensors(), DType::BF16);
    assert!(folder.load().unwrap() == expected());
    let outside = Folder::new(json!({ "transformers_weights": "../best.safetensors" }));
    assert_says(outside.load().unwrap_err(), &["transformers_weights", "inside the model's folder"]);
}

#[test]
fn a_model_saved_without_its_prefix_or_with_another_head_loads() {
    let folder = Folder::new(json!({ "architectures": ["LlamaModel"] }));
    let mut bare: Tensors =
        tensors().into_iter().map(|(name, tensor)| (name.replace("model.", ""), tensor)).collect();
    bare.insert("v_head.summary.weight".into(), (vec![1, 8], vec![1.0; 8]));
    folder.save(FILE, &bare, DType::BF16);
    assert!(folder.load().unwrap() == expected());
}

#[test]
fn a_tied_table_is_found_under_either_name() {
    for (dropped, kept) in [("lm_head.weight", 0), ("model.embed_tokens.weight", 8)] {
        let (folder, mut tensors) = (Folder::new(json!({ "tie_word_embeddings": true })), tensors());
        tensors.remove(dropped);
        folder.save(FILE, &tensors, DType::BF16);
        let weights = folder.load().unwrap();
        assert!(weights.len() == 8 && weights[0] == expected()[kept]);
    }
}

#[test]
fn tables_that_differ_are_both_used_although_the_config_ties_them() {
    let (folder, mut tensors) = (Folder::new(json!({ "tie_word_embeddings": true })), tensors());
    folder.save(FILE, &tensors, DType::BF16);
    assert!(folder.load().unwrap() == expected());
    tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
    folder.save(FILE, &tensors, DType::BF16);
    assert!(folder.load().unwrap() == expected()[..8]);
}

#[test]
fn a_language_model_is_found_beside_its_towers_under_each_published_prefix() {
    for (decoder, head, tower) in [
        ("model.language_model.", "lm_head.", "model.vision_tower"),
        ("language_model.model.", "language_model.lm_head.", "vision_tower"),
        ("language_model.", "lm_head.", "audio_tower"),
    ] {
        let rename = |name: String| name.replace("model.", decoder).replace("lm_head.", head);
        let mut all: Tensors = tensors().into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
        // A tower is never looked into, however it is quantised.
        all.insert(format!("{tower}.layers.0.q_proj.qweight"), (vec![1], vec![1.0]));
        let folder = Folder::new(json!({}));
        folder.save(FILE, &all, DType::BF16);
        let (weights, log) = logged(|| folder.load().unwrap());
        assert!(weights == expected(), "{decoder}");
        let lines: Vec<_> = log.lines().filter(|line| line.contains("skipping")).collect();
        assert!(matches!(lines[..], [line] if line.ends_with(tower.trim_start_matches("model."))), "{log}");
    }
}

/// What `work` gives, and what it logs on this thread.
fn logged<T>(work: impl FnOnce() -> T) -> (T, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).finish();
    (tracing::subscriber::with_default(subscriber, work), fs::read_to_string(file.path()).unwrap())
}

#[test]
fn an_unused_tensor_is_skipped_unless_it_would_change_a_module_in_use() {
    let (folder, mut harmless) = (Folder::new(json!({})), tensors());
    let module = "model.layers.0.self_attn.k_proj";
    harmless.insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), (vec![2], vec![1.0, 0.01]));
    harmless.insert(format!("{module}.bias"), (vec![4], vec![0.0, -0.0, 0.0, 0.0]));
    for name in [&format!("{module}.k_scale"), "model.layers.1.input_layernorm.weight", "model.mtp.weight"] {
        harmless.insert(name.into(), (vec![1], vec![2.0]));
    }
    folder.save(FILE, &harmless, DType::F16);
    let (weights, log) = logged(|| folder.load().unwrap());
    assert!(weights == expected() && log.contains("skipping 2 tensors that the model does not use"), "{log}");
    for end in ["bias", "weight_scale", "weight.absmax", "lora_A.weight"] {
        let (name, mut all) = (format!("{module}.{end}"), harmless.clone());
        all.insert(name.clone(), (vec![4], vec![0.0, 0.0, 0.0, 2.0]));
        folder.save(FILE, &all, DType::F16);
        assert_says(folder.load().unwrap_err(), &[&name, "would change the answers"]);
    }
}

#[test]
fn a_damaged_file_is_named_with_its_fault() {
    let folder = Folder::whole();
    let whole = fs::read(folder.path(FILE)).unwrap();
    let cases: [(&[u8], &str); 6] = [
        (b"", "is cut short: it has 0 bytes"),
        (&whole[..100], "is cut short: it has 100 bytes"),
        (&whole[..whole.len() - 1], "is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "is not a safetensors file"),
        (&[&whole[..20], b"\"\"", &whole[22..]].concat(), "has a damaged header"),
    ];
    for (bytes, fault) in cases {
        folder.write(FILE, bytes);
        assert_says(folder.load().unwrap_err(), &[FILE, fault, "help:"]);
    }
}

#[test]
fn weights_that_do_not_match_the_config_are_refused() {
    for (changes, fault) in [
        (json!({ "intermediate_size": 12 }), "has the shape [10, 8], but config.json makes it [12, 8]"),
        (json!({ "num_hidden_layers": 2 }), "has no tensor model.layers.1.input_layernorm.weight"),
    ] {
        let folder = Folder::new(changes);
        folder.save(FILE, &tensors(), DType::BF16);
        assert_says(folder.load().unwrap_err(), &[fault]);
    }
}

#[test]
fn a_weight_that_f16_cannot_hold_is_refused() {
    let (folder, mut tensors, mut device) = (Folder::new(json!({})), tensors(), Device::new());
    device.info.dtypes = &[DType::F16];
    tensors.get_mut("lm_head.weight").unwrap().1[5] = 1e6;
    folder.save(FILE, &tensors, DType::BF16);
    assert_says(
        folder.load_on(&device).unwrap_err(),
        &["lm_head.weight has a value that float16 cannot hold"],
    );
}

#[test]
fn an_index_cannot_name_a_file_that_is_missing_or_elsewhere() {
    let (folder, elsewhere) = (Folder::new(json!({})), Folder::whole());
    let absolute = elsewhere.path(FILE).display().to_string();
    for (shard, fault) in
        [("gone.safetensors", "is missing"), ("../x", "is not inside"), (&absolute, "is not inside")]
    {
        folder.write(INDEX, json!({ "weight_map": { "lm_head.weight": shard } }).to_string());
        assert_says(folder.load().unwrap_err(), &[shard, fault]);
    }
}

#[test]
fn a_folder_without_weights_points_to_dummy_ones() {
    let folder = Folder::new(json!({}));
    assert_says(folder.load().unwrap_err(), &["has no model.safetensors", "--load-format dummy"]);
    folder.start(&Device::new(), |_| ()).unwrap();
}

#[test]
fn a_wrong_path_is_not_taken_for_a_hub_name() {
    let folder = Folder::whole();
    fs::create_dir(folder.path("empty")).unwrap();
    for (name, fault) in [("typo", "is not a folder"), (FILE, "is a file"), ("empty", "has no config.json")] {
        let error = Checkpoint::open(folder.path(name).to_str().unwrap(), &CheckpointOptions::default());
        assert_says(error.unwrap_err(), &[name, fault]);
    }
}
