//! FP8, NVFP4, MXFP4 and compressed-tensors' integers answer as their values do, and stay as small as they came.

use everyarch_backend_api::blocks::BlockFormat;
use everyarch_backend_api::{Encoding, Packing, Program};
use everyarch_engine::{DType, EngineOptions, LoadFormat, Quantization};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::assert_says;
use crate::device::Device;
use crate::folder::Folder;
use crate::quantised::assert_same;
use crate::scaling::Scheme::{self, *};
use crate::small::{Files, distance, logprobs, model_of};

const BLOCK: Scheme = Fp8Block([128, 128]);
const W4: Scheme = Packed { bits: 4, group: 128, symmetric: false, act_order: false };
const W8: Scheme = Packed { bits: 8, group: usize::MAX, symmetric: true, act_order: false };
const ACT_ORDER: Scheme = Packed { bits: 4, group: 64, symmetric: false, act_order: true };
const FP8_ROWS: Encoding = Encoding::Blocks(BlockFormat::fp8(BlockFormat::WHOLE_ROW));

fn settings(groups: &[(Scheme, &[&str])]) -> Value {
    let group = |(index, (scheme, targets)): (usize, &(Scheme, &[&str]))| {
        (format!("group_{index}"), json!({ "weights": scheme.weights(), "targets": targets }))
    };
    let groups: serde_json::Map<_, _> = groups.iter().enumerate().map(group).collect();
    json!({ "quantization_config": { "quant_method": "compressed-tensors", "config_groups": groups } })
}

/// A checkpoint in which each module has the scheme of the first ending that its name has, and its values.
fn checkpoint(choices: &[(&str, Scheme)]) -> (Folder, Files) {
    let choose = |module: &str| choices.iter().find(|(end, _)| module.ends_with(end)).map(|choice| choice.1);
    let [scaled, dense] = model_of(choose);
    (scaled.save(settings(&Vec::from_iter(choices.iter().map(|it| (it.1, &["Linear"][..]))))), dense)
}

/// Those of the table, of each layer's QKV, output, gate and up, and down, and of the head.
fn encodings(program: &Program) -> Vec<Encoding> {
    program.weights().filter_map(|(_, weight)| weight.encoding()).collect()
}

/// The same for the last of `ranks`, from a checkpoint's tensors.
fn loaded(folder: &Folder, ranks: usize) -> Vec<Encoding> {
    let device = Device { ranks, ..Device::new() };
    folder.load_on(&device).unwrap();
    encodings(device.state().programs.last().unwrap())
}

/// The same from its settings alone.
fn planned(folder: &Folder) -> Vec<Encoding> {
    let checkpoint = folder.open(LoadFormat::Dummy).unwrap();
    encodings(&checkpoint.programs(DType::F16, 1, &EngineOptions::default()).unwrap()[0])
}

#[test]
fn every_scheme_gives_its_values_on_any_number_of_ranks_and_is_never_widened() {
    let floats =
        [BLOCK, Fp8Block([48, 64]), Fp8Channel, Fp8Tensor, Mxfp8, ModelOptNvfp4, CompressedNvfp4, Mxfp4];
    for scheme in floats.into_iter().chain([W4, W8, Bytes { symmetric: true }, Bytes { symmetric: false }]) {
        let (folder, dense) = checkpoint(&[("", scheme)]);
        assert_same(&folder, &dense, &[1, 2, 8], scheme);
        for ranks in [1, 8] {
            assert!(!loaded(&folder, ranks).contains(&Encoding::Dense), "{scheme:?} on {ranks} ranks");
        }
        assert_eq!(planned(&folder)[1..], loaded(&folder, 1)[1..], "{scheme:?}");
    }
    let (folder, dense) = checkpoint(&[("proj", ACT_ORDER)]);
    assert_same(&folder, &dense, &[1, 2, 8], ACT_ORDER);
}

#[test]
fn a_cut_inside_a_block_makes_the_blocks_smaller() {
    let (folder, _) = checkpoint(&[("proj", BLOCK)]);
    let fp8 = |block| Encoding::Blocks(BlockFormat::fp8(block));
    assert_eq!(loaded(&folder, 1)[1..5], [128; 4].map(fp8));
    assert_eq!(loaded(&folder, 4)[1..5], [128, 64, 128, 32].map(fp8));
}

#[test]
fn members_of_a_product_get_the_narrowest_encoding_that_holds_them_all() {
    let (folder, dense) = checkpoint(&[
        ("0.self_attn.q_proj", Fp8Tensor),
        ("0.self_attn.k_proj", Fp8Block([48, 64])),
        ("0.self_attn.v_proj", BLOCK),
        ("0.mlp.gate_proj", ModelOptNvfp4),
        ("0.mlp.up_proj", Fp8Channel),
        ("1.self_attn.k_proj", Bytes { symmetric: true }),
        ("1.mlp.up_proj", CompressedNvfp4),
        ("1.mlp.gate_proj", ModelOptNvfp4),
        ("proj", W4),
    ]);
    assert_same(&folder, &dense, &[1, 2], "a mixture");
    let [int4, int8] = [4, 8].map(|bits| Encoding::Integer(Packing { bits, group: 128 }));
    let [fp8, nvfp4] = [BlockFormat::fp8(64), BlockFormat::NVFP4].map(Encoding::Blocks);
    // The first gate and up have none in common, so each is a product of its own.
    assert_eq!(loaded(&folder, 1)[1..10], [fp8, int4, nvfp4, FP8_ROWS, int4, int8, int4, nvfp4, int4]);

    let (folder, dense) = checkpoint(&[("k_proj", Mxfp4), ("proj", W4)]);
    assert_same(&folder, &dense, &[1, 2], "nothing in common");
    assert_eq!(loaded(&folder, 1)[1], Encoding::Dense);
}

#[test]
fn any_scheme_can_be_rounded_again_to_w8a8() {
    let w8a8 = |folder: &Folder| logprobs(folder, 2, |o| o.quantization = Some(Quantization::W8A8)).unwrap();
    let (folder, dense) = checkpoint(&[("gate_proj", Mxfp4), ("up_proj", W4), ("proj", BLOCK)]);
    assert!(distance(&w8a8(&folder), &w8a8(&dense.save(json!({})))) < 1e-3);
}

#[test]
fn settings_alone_tell_each_modules_encoding() {
    let kinds = |changes: Value, file: Option<Value>| {
        let folder = Files::default().save(changes);
        file.inspect(|file| folder.write("hf_quant_config.json", file.to_string()));
        Vec::from_iter(planned(&folder).into_iter().map(|encoding| match encoding {
            Encoding::Blocks(format) => format.name(),
            Encoding::Integer(packing) => packing.bits.to_string(),
            _ => "-".into(),
        }))
        .join(" ")
    };
    let own = |settings: Value| kinds(json!({ "quantization_config": settings }), None);

    let left_out = ["model.language_model.layers.1.mlp", "model.layers.*.self_attn.o_proj"];
    let fp8 =
        json!({ "quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": left_out });
    assert_eq!(own(fp8), "- fp8 - fp8 fp8 fp8 - - - -");

    // A name counts before a pattern, and a pattern before a class. The parent of a module is not the module.
    let mut compressed = settings(&[
        (W8, &["Linear", "Embedding"]),
        (CompressedNvfp4, &["re:.*mlp.*"]),
        (W4, &["language_model.model.layers.0.mlp.down_proj"]),
    ]);
    compressed["quantization_config"]["ignore"] =
        json!(["re:.*1.self_attn.o_proj$", "lm_head", "model.layers.0"]);
    assert_eq!(kinds(compressed, None), "8 8 8 nvfp4 4 8 - nvfp4 nvfp4 -");

    let layers = json!({
        "lm_head": { "quant_algo": "W4A16_NVFP4", "group_size": 16 },
        "model.language_model.layers.1.self_attn.o_proj": { "quant_algo": "FP8" },
    });
    let mixed =
        json!({ "quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers });
    assert_eq!(own(mixed), "- - - - - - fp8 - - nvfp4");
    let left_out = ["lm_head", "model.layers.0.self_attn*", "*.1.*.down_proj"];
    let file = json!({ "quantization": { "quant_algo": "NVFP4", "exclude_modules": left_out } });
    for config in [json!({}), json!({ "quantization_config": { "quant_method": "modelopt" } })] {
        assert_eq!(kinds(config, Some(file.clone())), "- - - nvfp4 nvfp4 nvfp4 nvfp4 nvfp4 - -");
    }
    let only_the_cache = json!({ "quantization": { "quant_algo": null, "kv_cache_quant_algo": "FP8" } });
    assert_eq!(kinds(json!({}), Some(only_the_cache)), ["-"; 10].join(" "));
}

#[test]
fn a_damaged_module_is_named() {
    type Tensor = (Dtype, Vec<usize>, Vec<u8>);
    fn end_with(tensor: &mut Tensor, bytes: &[u8]) {
        let start = tensor.2.len() - bytes.len();
        tensor.2[start..].copy_from_slice(bytes);
    }
    let turn: fn(&mut Tensor) = |tensor| tensor.1.reverse();
    let nan: fn(&mut Tensor) = |tensor| end_with(tensor, &f32::NAN.to_le_bytes());
    let ones: fn(&mut Tensor) = |tensor| end_with(tensor, &[0xff]);
    type Damage = Option<fn(&mut Tensor)>;
    let cases: [(_, _, Damage, _); 22] = [
        (BLOCK, "", Some(ones), "has a weight of NaN"),
        (BLOCK, "", Some(|it| end_with(it, &[0x7f])), "has a weight of NaN"),
        (BLOCK, "", Some(|it| it.0 = Dtype::F8_E5M2), "is F8_E5M2"),
        (
            BLOCK,
            "",
            Some(|it| it.0 = Dtype::I8),
            "is I8 with scales in F32, but the checkpoint is said to be",
        ),
        (BLOCK, "", Some(|it| it.1 = vec![256 * 416]), "no matrix"),
        (BLOCK, "_scale_inv", None, "has no scales"),
        (
            BLOCK,
            "_scale_inv",
            Some(turn),
            "has the shape [4, 2], but the quantisation settings make it [2, 4]",
        ),
        (BLOCK, "_scale_inv", Some(nan), "has a scale of NaN"),
        (BLOCK, "_scale_inv", Some(|it| it.0 = Dtype::I32), "is I32, but must be F32"),
        (Fp8Channel, "_scale", Some(|it| end_with(it, &3e38f32.to_le_bytes())), "cannot hold"),
        (Mxfp8, "_scale", Some(ones), "has a scale of NaN"),
        (Mxfp4, "_scale", Some(ones), "has a scale of NaN"),
        (Mxfp4, "_scale", Some(|it| end_with(it, &[0xfe])), "cannot hold"),
        (ModelOptNvfp4, "_scale", Some(ones), "has a scale of NaN"),
        (ModelOptNvfp4, "_scale", Some(turn), "make it [256, 26]"),
        (ModelOptNvfp4, "_scale_2", None, "has no weight_scale_2"),
        (CompressedNvfp4, "_global_scale", Some(|it| end_with(it, &[0; 4])), "has a scale of inf"),
        (W4, "_zero_point", None, "has no weight_zero_point"),
        (W4, "_zero_point", Some(turn), "make it [32, 4]"),
        (W4, "_shape", Some(|it| end_with(it, &[1])), "has 52 words of 4-bit integers in a row"),
        (W4, "_scale", Some(nan), "has a scale of NaN"),
        (ACT_ORDER, "_g_idx", None, "has no weight_g_idx"),
    ];
    let module = "model.layers.1.mlp.down_proj";
    for (scheme, end, damage, fault) in cases {
        let ([mut files, _], name) =
            (model_of(|own| (own == module).then_some(scheme)), format!("{module}.weight{end}"));
        match damage {
            Some(damage) => damage(files.0.get_mut(&name).unwrap()),
            None => drop(files.0.remove(&name).unwrap()),
        }
        for ranks in [1, 2] {
            let error =
                files.save(settings(&[(scheme, &["Linear"])])).load_on(&Device { ranks, ..Device::new() });
            assert_says(error.unwrap_err(), &[module, fault]);
        }
    }
}

#[test]
fn a_mislabelled_checkpoint_is_refused() {
    let [mut files, dense] = model_of(|module| module.ends_with("proj").then_some(BLOCK));
    let error = |files: &Files, changes| files.save(changes).load().unwrap_err();
    assert_says(
        error(&files, json!({})),
        &["F8_E4M3 tensor model.layers.0.mlp.down_proj.weight, but no quantisation"],
    );
    let gptq = json!({ "quantization_config": { "quant_method": "gptq", "bits": 4 } });
    assert_says(error(&files, gptq), &["F8_E4M3", "is said to be gptq 4-bit"]);
    let said = |scheme| settings(&[(scheme, &["Linear"])]);
    assert_says(error(&files, said(CompressedNvfp4)), &["is F8_E4M3", "said to be compressed-tensors nvfp4"]);
    assert_says(error(&files, said(Fp8Block([64, 128]))), &["has the shape [2, 4]", "make it [4, 4]"]);
    let mut wider = said(BLOCK);
    wider["intermediate_size"] = json!(512);
    assert_says(error(&files, wider), &["[256, 416], but config.json makes it [256, 512]"]);

    // Weights that were cast up, but not scaled.
    let name = "model.layers.0.mlp.up_proj.weight";
    files.0.insert(name.into(), dense.0[name].clone());
    assert_says(error(&files, said(BLOCK)), &["up_proj.weight_scale_inv", "would change the answers"]);
}

#[test]
fn scales_for_the_cache_and_for_activations_are_passed_over() {
    let [mut files, dense] = model_of(|module| module.ends_with("proj").then_some(Fp8Tensor));
    for end in [
        "k_scale",
        "k_proj.k_scale",
        "v_proj.v_zero_point",
        "q_proj.activation_scale",
        "o_proj.input_zero_point",
    ] {
        files.add(format!("model.layers.0.self_attn.{end}"), Dtype::F32, &[], &[2f32]);
    }
    let settings = json!({ "quantization_config": { "quant_method": "fp8", "activation_scheme": "static" } });
    assert_same(&files.save(settings.clone()), &dense, &[1], "static FP8");
    files.add("model.layers.0.self_attn.o_proj.pre_quant_scale".into(), Dtype::F32, &[256], &[2f32; 256]);
    assert_says(files.save(settings).load().unwrap_err(), &["pre_quant_scale", "would change the answers"]);
}
