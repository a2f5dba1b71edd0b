//! W8A8 starts from a checkpoint's values, however its files hold them.

use everyarch_backend_api::{Encoding, Op, Packing};
use everyarch_engine::{EngineOptions, Quantization};
use serde_json::json;

use crate::device::Device;
use crate::experts::{encodings, programs};
use crate::packing::Format;
use crate::quantised::{ACT_ORDER, AWQ, layers_in, save};
use crate::small::{distance, logprobs, model};

fn w8a8(options: &mut EngineOptions) {
    options.quantization = Some(Quantization::W8A8);
}

#[test]
fn logprobs_move_a_little_on_any_number_of_ranks() {
    let [_, files] = model(|_| None);
    let folder = files.save(json!({}));
    let exact = logprobs(&folder, 1, |_| ()).unwrap();
    for ranks in [1, 2, 8] {
        // Each of eight matmuls errs by about 1% of logits whose deviation is about 1.
        let distance = distance(&logprobs(&folder, ranks, w8a8).unwrap(), &exact);
        assert!((1e-3..0.1).contains(&distance), "{ranks} ranks are off by {distance}");
    }
}

#[test]
fn a_packed_checkpoint_gives_the_bits_that_its_values_do_in_a_dense_one() {
    for format in [Format { bits: 8, ..ACT_ORDER }, ACT_ORDER, AWQ] {
        let [packed, dense] = layers_in(format);
        let folders = [save(&packed, format), dense.save(json!({}))];
        for ranks in [1, 2] {
            let [packed, dense] = folders.each_ref().map(|folder| logprobs(folder, ranks, w8a8).unwrap());
            assert_eq!(packed, dense, "{format:?} on {ranks} ranks");
        }
        let engine = folders[0].start(&Device::new(), w8a8).unwrap();
        assert_eq!(engine.info().quantization.as_deref(), Some("w8a8"));
    }
}

#[test]
fn experts_are_quantised_without_their_inputs_and_routers_gates_and_the_head_are_spared() {
    let packed = json!({ "quant_method": "gptq", "bits": 4, "group_size": 128 });
    for (settings, bits) in [(json!(null), 8), (packed, 4)] {
        let config = json!({ "model_type": "qwen3_5_moe_text", "num_hidden_layers": 1, "quantization_config": settings });
        let program = programs(&config, 2, Some(Quantization::W8A8)).remove(1);
        let matmuls = program.ops().iter().filter_map(|op| match op {
            Op::Linear(op) => program.weight(op.weight).encoding(),
            _ => None,
        });
        let wanted = [Encoding::W8A8, Encoding::Dense, Encoding::W8A8, Encoding::Dense, Encoding::Dense];
        assert_eq!(matmuls.collect::<Vec<_>>(), wanted);
        assert_eq!(encodings(&program), [Encoding::Integer(Packing { bits, group: 128 }); 2]);
    }
}
