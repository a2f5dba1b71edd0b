//! Rounding at load stays within its step, and spends its bits where they matter.

use everyarch_backend_api::blocks::BlockFormat;
use everyarch_backend_api::sampling::noise;
use everyarch_backend_api::{Encoding, Packing};
use everyarch_engine::{DType, Engine, EngineOptions, LoadFormat, Quantization};
use safetensors::Dtype;
use serde_json::json;

use crate::assert_says;
use crate::device::Device;
use crate::experts::programs;
use crate::folder::Folder;
use crate::small::{distance, logprobs, model};

const MODES: [Quantization; 2] = [Quantization::Int8, Quantization::Int4];
const OUT: &str = "model.layers.0.self_attn.o_proj.weight";
const SIDE: usize = 256;

fn rounded(folder: &Folder, mode: Option<Quantization>) -> everyarch_engine::Result<Vec<Vec<f32>>> {
    let (device, mut options) = (Device::new(), EngineOptions::default());
    (options.quantization, options.dtype) = (mode, Some(DType::F16));
    Engine::start(device.boxed(), &folder.open(LoadFormat::Auto)?, &options)?;
    Ok(std::mem::take(&mut device.state().weights))
}

/// What a square matrix becomes as [`OUT`].
fn rounded_square(values: &[f32], mode: Quantization) -> everyarch_engine::Result<Vec<f32>> {
    let [_, mut files] = model(|_| None);
    files.add(OUT.into(), Dtype::F32, &[SIDE, SIDE], values);
    let weights = rounded(&files.save(json!({})), Some(mode))?;
    Ok(weights.into_iter().find(|weight| weight.len() == SIDE * SIDE).unwrap())
}

/// The deviation of the error, over that of the values.
fn error<'a>(exact: impl IntoIterator<Item = &'a f32>, rounded: impl IntoIterator<Item = &'a f32>) -> f32 {
    let squares = exact.into_iter().zip(rounded).map(|(a, b)| [(a - b).powi(2), a * a]);
    let [error, size] = squares.fold([0.0; 2], |[error, size], [a, b]| [error + a, size + b]);
    (error / size).sqrt()
}

/// Nearly normal, with a deviation of 0.02.
fn normal_square() -> Vec<f32> {
    let uniform = |index: usize| noise([1, 2], index as u32) as f32 / u32::MAX as f32 - 0.5;
    (0..SIDE * SIDE).map(|index| 0.02 * (12 * index..).take(12).map(uniform).sum::<f32>()).collect()
}

#[test]
fn rounding_errs_as_little_as_a_uniform_grid_can() {
    let [_, files] = model(|_| None);
    let folder = files.save(json!({}));
    let exact = rounded(&folder, None).unwrap();
    for (mode, steps) in MODES.into_iter().zip([255.0, 15.0]) {
        let errors = exact.iter().zip(rounded(&folder, Some(mode)).unwrap()).map(|(a, b)| error(a, &b));
        let errors: Vec<_> = errors.filter(|&error| error > 0.0).collect();
        // For uniform values, the error's deviation is theirs over the number of steps.
        let (tables, layers) = match (mode, &errors[..]) {
            (Quantization::Int4, [table, layers @ .., head]) => (table.max(*head), layers),
            (_, layers) => (0.0, layers),
        };
        assert!(
            layers.len() == 2 * 4 && layers.iter().all(|error| error * steps < 1.02),
            "{mode}: {errors:?}"
        );
        assert!(tables * 255.0 < 1.02, "{mode}: {errors:?}");
    }
}

#[test]
fn ranks_that_round_their_own_parts_lose_no_more_than_one_does() {
    let [_, files] = model(|_| None);
    let folder = files.save(json!({}));
    let exact = logprobs(&folder, 1, |_| ()).unwrap();
    for mode in MODES {
        let [whole, split] = [1, 2].map(|ranks| {
            distance(&exact, &logprobs(&folder, ranks, |o| o.quantization = Some(mode)).unwrap())
        });
        assert!(whole > 0.0 && split < 1.5 * whole, "{mode}: {whole} and {split}");
    }
}

/// llama.cpp's Q4_K errs by 0.071 of normal values, and a grid over each group's range by 0.078.
#[test]
fn four_bits_err_no_more_than_ggufs_q4_k() {
    let exact = normal_square();
    let error = error(&exact, &rounded_square(&exact, Quantization::Int4).unwrap());
    assert!(error < 0.072, "{error}");
}

#[test]
fn columns_of_an_unusual_size_are_kept_more_exactly() {
    let (mut exact, odd) = (normal_square(), [(7, 0.3), (100, 2.0)]);
    for (column, size) in odd {
        exact.iter_mut().skip(column).step_by(SIDE).for_each(|value| *value *= size);
    }
    let (rounded, usual) = (rounded_square(&exact, Quantization::Int4).unwrap(), 0.072);
    for (column, size) in odd {
        let [exact, rounded] = [&exact, &rounded].map(|all| all.iter().skip(column).step_by(SIDE));
        let error = size * error(exact, rounded);
        assert!(error < usual / 4.0, "column {column}: {error}");
    }
    assert!(error(&exact, &rounded) < 1.1 * usual);
}

#[test]
fn rounding_keeps_flat_rows_and_refuses_what_the_format_cannot_hold() {
    for mode in MODES {
        for value in [0.0, 1e-30, 3.0, -3.0] {
            let out = rounded_square(&vec![value; SIDE * SIDE], mode).unwrap();
            assert!(out.iter().all(|rounded| (rounded - value).abs() < 0.002), "{value} became {}", out[0]);
        }
        for value in [1e6, f32::NAN, f32::NEG_INFINITY] {
            let mut values = normal_square();
            values[1000] = value;
            assert_says(rounded_square(&values, mode).unwrap_err(), &[OUT, "cannot hold"]);
        }
    }
}

#[test]
fn the_last_layer_and_the_tables_get_more_bits() {
    let encodings = |config, mode| {
        let program = programs(&config, 1, Some(mode)).remove(0);
        let mut encodings: Vec<_> = program.weights().filter_map(|(_, weight)| weight.encoding()).collect();
        encodings.dedup();
        encodings
    };
    let int8 = Encoding::Integer(Packing { bits: 8, group: 128 });
    let [q4_k, q5_k, fp8] =
        [BlockFormat::Q4_K, BlockFormat::Q5_K, BlockFormat::fp8(128)].map(Encoding::Blocks);
    let mut config = json!({ "model_type": "llama", "num_hidden_layers": 3 });
    assert_eq!(encodings(config.clone(), Quantization::Int4), [int8, q4_k, q5_k, int8]);
    assert_eq!(encodings(config.clone(), Quantization::Fp8), [int8]);
    config["quantization_config"] = json!({ "quant_method": "fp8", "weight_block_size": [128, 128] });
    assert_eq!(encodings(config, Quantization::Fp8), [int8, fp8, int8]);
}
