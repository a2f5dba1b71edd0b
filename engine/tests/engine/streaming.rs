//! Weights pass through the host's memory, and do not stay there.

use std::fs::{self, File};
use std::process::Command;

use everyarch_engine::{Engine, EngineOptions, LoadFormat, Quantization};
use serde_json::{Map, json};

use crate::device::Device;
use crate::folder::Folder;

/// Set in the process of its own in which a case is measured.
const CASE: &str = "EVERYARCH_TEST_STREAMING";
const TEST: &str = "streaming::host_memory_stays_bounded_while_weights_stream";
/// Layers of Qwen1.5-72B's size. Three have 2.6 billion weights, so no form of them fits under the bound.
const LAYERS: usize = 3;
const HIDDEN: usize = 8192;
const MLP: usize = 24_576;
const BOUND: u64 = 1_300_000_000;

/// A checkpoint of zeros, in a file that is nearly all a hole. With `experts`, it is a gpt-oss whose MLP's width is
/// divided among them.
fn hollow(form: &str, experts: Option<usize>) -> Folder {
    let settings = match form {
        "gptq" => json!({ "bits": 8, "group_size": 128 }),
        "fp8" => json!({ "quant_method": "fp8", "weight_block_size": [128, 128] }),
        "mxfp4" => json!({ "quant_method": "mxfp4" }),
        "w4a16" => json!({
            "quant_method": "compressed-tensors",
            "config_groups": { "all": { "targets": ["Linear"], "weights": { "num_bits": 4, "group_size": 128 } } },
        }),
        _ => json!(null),
    };
    let packed = form == "gptq";
    let width = MLP / experts.unwrap_or(1);
    let folder = Folder::new(json!({
        "architectures": [if experts.is_some() { "GptOssForCausalLM" } else { "LlamaForCausalLM" }],
        "num_local_experts": experts, "attention_bias": false, "head_dim": 128,
        "vocab_size": 2000, "hidden_size": HIDDEN, "intermediate_size": width, "num_hidden_layers": LAYERS,
        "num_attention_heads": 64, "num_key_value_heads": 64, "tie_word_embeddings": true,
        "quantization_config": settings,
    }));
    let (mut header, mut end) = (Map::new(), 0);
    let mut add = |name: String, dtype: &str, shape: &[usize]| {
        let start = end;
        end += shape.iter().product::<usize>()
            * match dtype {
                "I32" => 4,
                "U8" | "F8_E4M3" => 1,
                _ => 2,
            };
        header.insert(name, json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] }));
    };
    add("model.embed_tokens.weight".into(), "BF16", &[2000, HIDDEN]);
    add("model.norm.weight".into(), "BF16", &[HIDDEN]);
    for layer in (0..LAYERS).map(|layer| format!("model.layers.{layer}")) {
        add(format!("{layer}.input_layernorm.weight"), "BF16", &[HIDDEN]);
        add(format!("{layer}.post_attention_layernorm.weight"), "BF16", &[HIDDEN]);
        let attention = ["q", "k", "v", "o"].map(|name| (format!("self_attn.{name}"), HIDDEN, HIDDEN));
        let mut mlps = vec!["mlp".to_owned()];
        if let Some(count) = experts {
            add(format!("{layer}.self_attn.sinks"), "BF16", &[64]);
            add(format!("{layer}.mlp.router.weight"), "BF16", &[count, HIDDEN]);
            add(format!("{layer}.mlp.router.bias"), "BF16", &[count]);
            mlps = (0..count).filter(|_| packed).map(|expert| format!("mlp.experts.{expert}")).collect();
            let fused = [("gate_up", 2 * width, HIDDEN), ("down", HIDDEN, width)];
            for (name, rows, columns) in fused.into_iter().filter(|_| !packed) {
                let name = format!("{layer}.mlp.experts.{name}_proj");
                add(format!("{name}_bias"), "BF16", &[count, rows]);
                if form == "mxfp4" {
                    add(format!("{name}_blocks"), "U8", &[count, rows, columns / 32, 16]);
                    add(format!("{name}_scales"), "U8", &[count, rows, columns / 32]);
                } else {
                    add(name, "BF16", &[count, columns, rows]);
                }
            }
        }
        let mlps = mlps.iter().flat_map(|mlp| {
            [("gate", width, HIDDEN), ("up", width, HIDDEN), ("down", HIDDEN, width)]
                .map(|(name, rows, columns)| (format!("{mlp}.{name}"), rows, columns))
        });
        for (module, rows, columns) in attention.into_iter().chain(mlps) {
            let name = |suffix| format!("{layer}.{module}_proj.{suffix}");
            if module.contains("experts") {
                add(name("bias"), "BF16", &[rows]);
            }
            if packed {
                add(name("qweight"), "I32", &[columns / 4, rows]);
                add(name("qzeros"), "I32", &[columns / 128, rows / 4]);
                add(name("scales"), "F16", &[columns / 128, rows]);
            } else if form == "fp8" {
                add(name("weight"), "F8_E4M3", &[rows, columns]);
                add(name("weight_scale_inv"), "BF16", &[rows / 128, columns / 128]);
            } else if form == "w4a16" {
                add(name("weight_packed"), "I32", &[rows, columns / 8]);
                add(name("weight_scale"), "BF16", &[rows, columns / 128]);
            } else {
                add(name("weight"), "BF16", &[rows, columns]);
            }
        }
    }
    let header = serde_json::to_vec(&header).unwrap();
    folder.write("model.safetensors", [&(header.len() as u64).to_le_bytes()[..], &header].concat());
    let file = File::options().write(true).open(folder.path("model.safetensors")).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
    folder
}

fn peak_memory() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    1024 * line.trim().trim_end_matches(" kB").parse::<u64>().unwrap()
}

#[test]
#[ignore = "streams 34 GB of zeros"]
fn host_memory_stays_bounded_while_weights_stream() {
    let Ok(case) = std::env::var(CASE) else {
        let plain = ["dense 8", "gptq 1", "gptq 8", "int8 1", "int4 2", "fp8 1", "fp8 8", "w4a16 2"];
        for case in plain.into_iter().chain(["dense-experts 2", "gptq-experts 2", "mxfp4-experts 2"]) {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(["--exact", TEST, "--ignored", "--nocapture"]).env(CASE, case);
            let output = command.output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success() && said.contains("peak"), "{case}: {said}");
            eprint!("{said}");
        }
        return;
    };
    let (form, ranks) = case.split_once(' ').unwrap();
    let device =
        Device { ranks: ranks.parse().unwrap(), keeps_weights: false, ..Device::with_megabytes(80_000) };
    let (folder, mut options) = (
        hollow(form.trim_end_matches("-experts"), form.ends_with("experts").then_some(96)),
        EngineOptions::default(),
    );
    options.quantization =
        [Quantization::Int8, Quantization::Int4].into_iter().find(|mode| mode.to_string() == form);
    Engine::start(device.boxed(), &folder.open(LoadFormat::Auto).unwrap(), &options).unwrap();
    eprintln!("{form} on {ranks} ranks: a peak of {} MB", peak_memory() / 1_000_000);
    assert!(peak_memory() < BOUND);
}
