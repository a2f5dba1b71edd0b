//! A packed checkpoint answers as its values do in a dense one.

use everyarch_backend_api::{Encoding, Op, Packing, WeightKind};
use everyarch_engine::{DType, EngineOptions, LoadFormat, Quantization};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::assert_says;
use crate::device::Device;
use crate::folder::Folder;
use crate::packing::{Format, Layout};
use crate::small::{Files, distance, logprobs, model};

const GPTQ: Format = Format { layout: Layout::Gptq, bits: 4, group: 128, order: None, has_g_idx: true };
pub(crate) const ACT_ORDER: Format = Format { order: Some(7), ..GPTQ };
pub(crate) const AWQ: Format = Format { layout: Layout::Awq, has_g_idx: false, ..GPTQ };

fn settings(format: Format) -> Value {
    let Format { layout, bits, group, order, .. } = format;
    let group = group as isize;
    match layout {
        Layout::Awq => json!({ "quant_method": "awq", "bits": bits, "group_size": group, "version": "gemm" }),
        _ => json!({
            "quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": order.is_some(),
            "checkpoint_format": if layout == Layout::GptqV2 { "gptq_v2" } else { "gptq" },
            "meta": (layout == Layout::GptqModel).then(|| json!({ "quantizer": ["gptqmodel:2.2.0"] })),
        }),
    }
}

pub(crate) fn layers_in(format: Format) -> [Files; 2] {
    model(|module| module.ends_with("proj").then_some(format))
}

pub(crate) fn save(files: &Files, format: Format) -> Folder {
    files.save(json!({ "quantization_config": settings(format) }))
}

#[track_caller]
pub(crate) fn assert_same(packed: &Folder, dense: &Files, counts: &[usize], case: impl std::fmt::Debug) {
    let expected = logprobs(&dense.save(json!({})), 1, |_| ()).unwrap();
    for &ranks in counts {
        let distance = distance(&logprobs(packed, ranks, |_| ()).unwrap(), &expected);
        assert!(distance < 1e-3, "{case:?} on {ranks} ranks is off by {distance}");
    }
}

#[test]
fn every_packed_format_gives_its_values_on_any_number_of_ranks() {
    for format in [
        GPTQ,
        ACT_ORDER,
        Format { bits: 8, ..ACT_ORDER },
        Format { layout: Layout::GptqModel, ..GPTQ },
        Format { layout: Layout::GptqModel, bits: 8, ..GPTQ },
        Format { group: 32, layout: Layout::GptqV2, ..ACT_ORDER },
        Format { bits: 8, group: 64, has_g_idx: false, ..GPTQ },
        Format { group: usize::MAX, ..ACT_ORDER },
        AWQ,
        Format { group: 32, ..AWQ },
    ] {
        let [packed, dense] = layers_in(format);
        assert_same(&save(&packed, format), &dense, &[1, 2, 8], format);
    }
}

#[test]
fn modules_may_be_dense_or_packed_unlike_their_neighbours() {
    let [packed, dense] = model(|module| match module.trim_start_matches("model.layers.") {
        "0.self_attn.k_proj" => Some(Format { order: Some(8), ..GPTQ }),
        "0.mlp.up_proj" | "1.self_attn.o_proj" => Some(Format { bits: 8, group: 32, ..GPTQ }),
        "1.mlp.gate_proj" | "1.mlp.up_proj" | "1.self_attn.v_proj" | "model.embed_tokens" => None,
        _ => Some(ACT_ORDER),
    });
    assert_same(&save(&packed, ACT_ORDER), &dense, &[1, 4], "a mixture");
}

#[test]
fn settings_may_be_in_the_quantisers_own_file() {
    let old_awq = json!({ "zero_point": true, "q_group_size": 128, "w_bit": 4, "version": "GEMM" });
    let old_gptq = json!({ "bits": 4, "group_size": 128, "desc_act": true, "sym": true });
    for (format, file, settings) in
        [(AWQ, "quant_config.json", old_awq), (ACT_ORDER, "quantize_config.json", old_gptq)]
    {
        let [packed, dense] = layers_in(format);
        let folder = packed.save(json!({}));
        assert_says(folder.load().unwrap_err(), &["qweight, but no quantisation settings"]);
        folder.write(file, format!("\u{feff}{settings}\r\n"));
        assert_same(&folder, &dense, &[1], file);
    }
}

#[test]
fn a_damaged_packed_module_is_named() {
    type Damage = fn(&mut Files, String);
    let cases: [(&str, Damage, &str); 7] = [
        ("g_idx", |files, name| drop(files.0.remove(&name)), "has no g_idx, which desc_act needs"),
        ("qzeros", |files, name| drop(files.0.remove(&name)), "has no qzeros"),
        (
            "g_idx",
            |files, name| files.add(name, Dtype::I32, &[256], &[2; 256]),
            "names group 2, but there are 2",
        ),
        ("g_idx", |files, name| files.add(name, Dtype::I32, &[8], &[1; 8]), "there are 256 columns"),
        ("qzeros", |files, name| files.add(name, Dtype::I32, &[1, 32], &[0; 32]), "make it [2, 32]"),
        ("qweight", |files, name| files.add(name, Dtype::I32, &[0, 256], &[0; 0]), "no matrix"),
        ("scales", |files, name| files.add(name, Dtype::F32, &[2, 256], &[f32::NAN; 512]), "a scale of NaN"),
    ];
    let ([whole, _], module) = (layers_in(ACT_ORDER), "model.layers.1.self_attn.o_proj");
    for (suffix, damage, fault) in cases {
        let mut files = whole.clone();
        damage(&mut files, format!("{module}.{suffix}"));
        assert_says(save(&files, ACT_ORDER).load().unwrap_err(), &[module, fault]);
    }
    let folder = whole.save(json!({ "quantization_config": settings(ACT_ORDER), "intermediate_size": 512 }));
    assert_says(folder.load().unwrap_err(), &["[256, 416], but config.json makes it [256, 512]"]);
}

#[test]
fn act_order_costs_a_gather_but_for_down_and_only_a_split_output_has_smaller_groups() {
    let shape = |format, ranks| {
        let changes =
            json!({ "quantization_config": settings(format), "num_hidden_layers": 1, "head_dim": 128 });
        let checkpoint = Files::default().save(changes).open(LoadFormat::Dummy).unwrap();
        let program = checkpoint.programs(DType::F16, ranks, &EngineOptions::default()).unwrap().remove(0);
        let groups = program.weights().filter_map(|(_, weight)| match weight.kind {
            WeightKind::Matrix(Encoding::Integer(Packing { bits: 4, group })) => Some(group),
            _ => None,
        });
        let gathers = program.ops().iter().filter(|op| matches!(op, Op::GatherColumns(_)));
        (gathers.count(), groups.collect::<Vec<_>>())
    };
    assert_eq!(shape(GPTQ, 2), (0, vec![128; 4]));
    assert_eq!(shape(ACT_ORDER, 1), (3, vec![128; 4]));
    assert_eq!(shape(ACT_ORDER, 2), (3, vec![128, 32, 128, 128]));
}

#[test]
fn the_flag_must_suit_the_checkpoint() {
    let start = |folder: &Folder, wanted| folder.start(&Device::new(), |o| o.quantization = Some(wanted));
    let (packed, dense) = (save(&Files::default(), ACT_ORDER), Files::default().save(json!({})));
    let engine = start(&packed, Quantization::Gptq).unwrap();
    assert_eq!(engine.info().quantization.as_deref(), Some("gptq 4-bit g128 act-order"));
    assert_says(start(&packed, Quantization::Awq).unwrap_err(), &["--quantization is awq", "is gptq 4-bit"]);
    assert_says(start(&packed, Quantization::Int8).unwrap_err(), &["--quantization is int8", "leave"]);
    assert_says(start(&dense, Quantization::Gptq).unwrap_err(), &["is not quantised", "--quantization int8"]);
}
