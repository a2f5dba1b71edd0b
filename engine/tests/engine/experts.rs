//! Mixtures of experts: their files, their configs, and what each rank holds.

use everyarch_backend_api::blocks::BlockFormat;
use everyarch_backend_api::ops::Mixture;
use everyarch_backend_api::{Encoding, Op, Packing, Program};
use everyarch_engine::{Checkpoint, CheckpointOptions, DType, EngineOptions, LoadFormat, Quantization};
use serde_json::{Value, json};

use crate::assert_says;
use crate::device::Device;
use crate::folder::{Folder, Tensors, tensors};

/// The sizes of [`Folder::new`].
const HIDDEN: usize = 8;
const WIDTH: usize = 10;
const EXPERTS: usize = 3;
const MLP: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// Of an expert's gate, up or down. No two are equal, and the column past the last is the bias.
fn element(expert: usize, matrix: usize, row: usize, column: usize) -> f32 {
    (((expert * 3 + matrix) * 16 + row) * 16 + column) as f32
}

/// A tensor of up to three dimensions.
fn filled(shape: &[usize], value: impl Fn([usize; 3]) -> f32) -> (Vec<usize>, Vec<f32>) {
    let size = |axis: usize| shape.get(axis).copied().unwrap_or(1);
    let index = |at: usize| [at / size(2) / size(1), at / size(2) % size(1), at % size(2)];
    (shape.to_vec(), (0..shape.iter().product()).map(index).map(value).collect())
}

fn apart(prefix: &str, modules: [&str; 3], bias: bool) -> Tensors {
    let mut made = Tensors::new();
    for (expert, matrix) in (0..EXPERTS).flat_map(|expert| [0, 1, 2].map(|matrix| (expert, matrix))) {
        let [rows, columns] = if matrix == 2 { [HIDDEN, WIDTH] } else { [WIDTH, HIDDEN] };
        let module = format!("{prefix}.experts.{expert}.{}", modules[matrix]);
        made.insert(
            format!("{module}.weight"),
            filled(&[rows, columns], |[r, c, _]| element(expert, matrix, r, c)),
        );
        let terms = filled(&[rows], |[row, ..]| element(expert, matrix, row, columns));
        made.extend(bias.then_some((format!("{module}.bias"), terms)));
    }
    made
}

fn fused(prefix: &str, [both, down]: [&str; 2]) -> Tensors {
    let gate_up = filled(&[EXPERTS, 2 * WIDTH, HIDDEN], |[e, r, c]| element(e, r / WIDTH, r % WIDTH, c));
    let downs = filled(&[EXPERTS, HIDDEN, WIDTH], |[e, r, c]| element(e, 2, r, c));
    [(format!("{prefix}.{both}"), gate_up), (format!("{prefix}.{down}"), downs)].into()
}

/// As gpt-oss is published.
fn transposed() -> Tensors {
    let tensors = [
        ("gate_up_proj", filled(&[EXPERTS, HIDDEN, 2 * WIDTH], |[e, c, r]| element(e, r % 2, r / 2, c))),
        ("gate_up_proj_bias", filled(&[EXPERTS, 2 * WIDTH], |[e, r, _]| element(e, r % 2, r / 2, HIDDEN))),
        ("down_proj", filled(&[EXPERTS, WIDTH, HIDDEN], |[e, c, r]| element(e, 2, r, c))),
        ("down_proj_bias", filled(&[EXPERTS, HIDDEN], |[e, r, _]| element(e, 2, r, WIDTH))),
    ];
    tensors.map(|(name, tensor)| (format!("mlp.experts.{name}"), tensor)).into()
}

/// A checkpoint of one layer, in f32. `layer` has its experts.
fn folder(family: &str, router: &str, mut layer: Tensors) -> Folder {
    let folder = Folder::new(json!({
        "architectures": [format!("{family}ForCausalLM")], "num_local_experts": EXPERTS, "num_experts_per_tok": 2,
        "head_dim": 4, "attention_bias": false,
    }));
    layer.insert(format!("{router}.weight"), filled(&[EXPERTS, HIDDEN], |[e, c, _]| element(0, 0, e, c)));
    if family == "GptOss" {
        layer.insert(format!("{router}.bias"), filled(&[EXPERTS], |_| 1.0));
        layer.insert("self_attn.sinks".into(), filled(&[2], |_| 1.0));
    }
    let mut all = tensors();
    all.retain(|name, _| !name.contains(".mlp."));
    all.extend(layer.into_iter().map(|(name, tensor)| (format!("model.layers.0.{name}"), tensor)));
    folder.save("model.safetensors", &all, DType::F32);
    folder
}

#[test]
fn experts_load_alike_whether_their_files_fuse_them_or_not() {
    const SPARSE: &str = "block_sparse_moe";
    const NEW: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];
    let granite = |router, layer| folder("GraniteMoe", router, layer);
    let alike = [
        vec![
            folder("Mixtral", "block_sparse_moe.gate", apart(SPARSE, ["w1", "w3", "w2"], false)),
            folder("Mixtral", "mlp.gate", apart("mlp", MLP, false)),
            folder("Mixtral", "mlp.gate", fused("mlp", NEW)),
            granite("block_sparse_moe.router", fused(SPARSE, NEW)),
            granite(
                "block_sparse_moe.router.layer",
                fused(SPARSE, ["input_linear.weight", "output_linear.weight"]),
            ),
        ],
        vec![
            folder("GptOss", "mlp.router", apart("mlp", MLP, true)),
            folder("GptOss", "mlp.router", transposed()),
        ],
    ];
    for (folders, ranks) in alike.iter().flat_map(|folders| [(folders, 1), (folders, 2)]) {
        let mut device = Device { ranks, ..Device::new() };
        device.info.dtypes = &[DType::F32];
        let loaded: Vec<_> = folders.iter().map(|folder| folder.load_on(&device).unwrap()).collect();
        let own = WIDTH / ranks;
        let gate_up = filled(&[EXPERTS, 2 * own, HIDDEN], |[e, r, c]| element(e, r / own, r % own, c)).1;
        let down = filled(&[EXPERTS, HIDDEN, own], |[e, r, c]| element(e, 2, r, c)).1;
        assert!(loaded[0].contains(&gate_up) && loaded[0].contains(&down), "{ranks} ranks");
        assert!(loaded.iter().all(|weights| *weights == loaded[0]), "{ranks} ranks");
    }
}

#[test]
fn a_missing_or_misshapen_expert_is_named() {
    let error = |layer| folder("Mixtral", "mlp.gate", layer).load().unwrap_err();
    for expert in 0..EXPERTS {
        let mut layer = apart("mlp", MLP, false);
        layer.retain(|name, _| !name.contains(&format!("experts.{expert}.")));
        assert_says(
            error(layer),
            &[&format!("has no tensor model.layers.0.mlp.experts.{expert}.gate_proj.weight")],
        );
    }
    let mut layer = apart("mlp", MLP, false);
    layer.insert("mlp.experts.1.down_proj.weight".into(), filled(&[HIDDEN, 9], |_| 0.0));
    assert_says(error(layer), &["experts.1.down_proj.weight", "has the shape [8, 9]", "makes it [8, 10]"]);
    let mut layer = fused("mlp", ["experts.gate_up_proj", "experts.down_proj"]);
    layer.insert("mlp.experts.down_proj".into(), filled(&[2, HIDDEN, WIDTH], |_| 0.0));
    assert_says(error(layer), &["experts.down_proj", "has the shape [2, 8, 10]", "makes it [3, 8, 10]"]);
}

#[test]
fn a_bias_or_scale_that_fused_experts_should_not_have_is_refused() {
    let cases = [
        (["experts.gate_up_proj", "experts.down_proj"], "experts.down_proj_bias"),
        (["experts.gate_up_proj", "experts.down_proj"], "experts.down_proj_scale_inv"),
        (["input_linear.weight", "output_linear.weight"], "output_linear.bias"),
    ];
    for (names, extra) in cases {
        let mut layer = fused("block_sparse_moe", names);
        layer.insert(format!("block_sparse_moe.{extra}"), filled(&[EXPERTS, HIDDEN], |_| 2.0));
        let error = folder("GraniteMoe", "block_sparse_moe.router", layer).load().unwrap_err();
        assert_says(error, &[extra, "would change the answers"]);
    }
}

#[test]
fn numbers_of_experts_that_make_no_sense_are_refused_by_name() {
    let cases = [
        (
            "Qwen3Moe",
            json!({ "num_experts": 0 }),
            "num_experts is 0, but must be a whole number from 1 to 512",
        ),
        ("Qwen3Moe", json!({ "num_local_experts": 513 }), "num_local_experts is 513"),
        ("Qwen3Moe", json!({ "num_experts_per_tok": 17 }), "is 17, but must be a whole number from 1 to 16"),
        ("Qwen3Moe", json!({ "decoder_sparse_step": 0 }), "decoder_sparse_step is 0"),
        ("Qwen3Moe", json!({ "mlp_only_layers": [-1] }), "mlp_only_layers"),
        ("Qwen3Moe", json!({ "moe_intermediate_size": 1e15 }), "moe_intermediate_size is 1000000000000000"),
        ("Mixtral", json!({ "num_experts_per_tok": 9 }), "is 9, but must be a whole number from 1 to 8"),
        ("Mixtral", json!({ "num_experts_per_tok": 0 }), "num_experts_per_tok is 0"),
        ("Mixtral", json!({ "num_hidden_layers": 1024, "intermediate_size": 1 << 20 }), "inputs in all"),
        ("GraniteMoe", json!({ "num_local_experts": null }), "num_local_experts is missing"),
        ("GptOss", json!({ "swiglu_alpha": 1 }), "swiglu_alpha is 1, which is not supported"),
        ("GptOss", json!({ "swiglu_limit": -7 }), "swiglu_limit is -7"),
        ("Gemma4", json!({ "enable_moe_block": true }), "num_experts is missing"),
        (
            "Gemma4Unified",
            json!({ "enable_moe_block": true }),
            "enable_moe_block is true, which is not supported",
        ),
        (
            "Qwen3_5Moe",
            json!({ "shared_expert_intermediate_size": 0 }),
            "shared_expert_intermediate_size is 0",
        ),
    ];
    for (family, mut changes, fault) in cases {
        changes["architectures"] = json!([format!("{family}ForCausalLM")]);
        assert_says(Folder::new(changes).open(LoadFormat::Dummy).unwrap_err(), &["config.json", fault]);
    }
}

/// Each rank's program for a config that is mostly its family's defaults.
pub(crate) fn programs(config: &Value, ranks: usize, quantization: Option<Quantization>) -> Vec<Program> {
    let checkpoint = Checkpoint::from_config("config.json", config, &CheckpointOptions::default()).unwrap();
    let mut options = EngineOptions::default();
    options.quantization = quantization;
    checkpoint.programs(DType::F16, ranks, &options).unwrap()
}

/// The rows of each matmul's weight, and whether that is packed.
pub(crate) fn matmuls(program: &Program) -> Vec<(usize, bool)> {
    let weights = program.ops().iter().filter_map(|op| match op {
        Op::Linear(op) => Some(program.weight(op.weight)),
        _ => None,
    });
    weights.map(|weight| (weight.rows, weight.encoding() != Some(Encoding::Dense))).collect()
}

fn mixture(program: &Program) -> Mixture {
    program
        .ops()
        .iter()
        .find_map(|op| if let Op::Experts(op) = op { Some(op.mixture) } else { None })
        .unwrap()
}

/// Those of the routed experts' gate and up, and of their down.
pub(crate) fn encodings(program: &Program) -> [Encoding; 2] {
    let routed = mixture(program).routed;
    [routed.gate_up, routed.down].map(|id| program.weight(id).encoding().unwrap())
}

fn int4(group: usize) -> Encoding {
    Encoding::Integer(Packing { bits: 4, group })
}

#[test]
fn ranks_get_equal_slices_of_the_experts_even_if_that_cuts_their_groups() {
    let gptq = json!({ "quant_method": "gptq", "bits": 4, "group_size": 128 });
    let config = json!({ "model_type": "qwen3_moe", "num_hidden_layers": 1, "quantization_config": gptq });
    for ranks in [2, 4, 8, 16, 32] {
        for program in programs(&config, ranks, None) {
            let width = mixture(&program).routed.width(&program);
            assert!(
                (768 / ranks).abs_diff(width) <= if ranks > 8 { 40 } else { 0 },
                "{width} on {ranks} ranks"
            );
            assert_eq!(encodings(&program)[0], int4(128));
            assert!(ranks > 16 || encodings(&program)[1] != Encoding::Dense);
        }
    }
}

#[test]
fn act_order_keeps_down_packed_but_not_gate_and_up() {
    let gptq = json!({ "quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": true });
    let config = json!({ "model_type": "mixtral", "num_hidden_layers": 1, "quantization_config": gptq });
    assert_eq!(encodings(&programs(&config, 2, None)[1]), [Encoding::Dense, int4(128)]);
}

#[test]
fn a_plan_packs_only_what_the_quantiser_did_and_never_a_router() {
    let settings = [
        json!({ "quant_method": "gptq", "bits": 4, "dynamic": { "-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:(": {} } }),
        json!({ "quant_method": "awq", "bits": 4, "modules_to_not_convert": ["linear_attn", "shared_expert", "gate"] }),
        json!({ "quant_method": "awq", "bits": 4, "modules_to_not_convert": ["model.layers.*.linear_attn", ".*shared"] }),
    ];
    for settings in settings {
        let config = json!({ "model_type": "qwen3_5_moe_text", "num_hidden_layers": 1, "quantization_config": settings });
        let program = programs(&config, 1, None).remove(0);
        // The shared expert's gate is the router's last row.
        assert_eq!(matmuls(&program), [12_352, 2048, 257, 248_320].map(|rows| (rows, false)));
        assert_eq!(encodings(&program), [int4(128); 2]);
        assert_eq!(program.weight(mixture(&program).shared.unwrap().down).encoding(), Some(Encoding::Dense));
    }
    let config = json!({ "model_type": "mixtral", "num_hidden_layers": 1 });
    let rounded = programs(&config, 1, Some(Quantization::Int4)).remove(0);
    assert_eq!(
        (encodings(&rounded), matmuls(&rounded)[2]),
        ([Encoding::Blocks(BlockFormat::Q4_K); 2], (8, false))
    );
}

#[test]
fn more_ranks_than_an_expert_has_columns_are_refused() {
    let folder = Folder::new(json!({ "architectures": ["Qwen3MoeForCausalLM"], "moe_intermediate_size": 1 }));
    let error = folder.start(&Device { ranks: 2, ..Device::new() }, |_| ()).unwrap_err();
    assert_says(error, &["-tp 2 cannot split the model's MLP of width 1"]);
}
