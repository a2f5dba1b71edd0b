//! A small checkpoint of each family, against transformers. `ci/fixtures/families.py` writes `families/`, and
//! every file there is a case. `EVERYARCH_TEST_FAMILY` keeps only those whose names start with it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use everyarch_engine::{
    Backend, Checkpoint, CheckpointOptions, DType, EngineOptions, KvFormat, Quantization,
};
use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde_json::Value;

use crate::agreement::{Errors, Spread};
use crate::comparison::{request, run_on_tuned_kernels};
use crate::gguf::{self, Gap};
use crate::recipe::Tensor;
use crate::{device, devices, start};

#[derive(Deserialize)]
struct Case {
    #[serde(skip)]
    name: String,
    config: Value,
    /// `float16`, or `auto`.
    dtype: String,
    /// Its sizes are ones that a device may have no tuned kernels for.
    #[serde(default)]
    odd: bool,
    #[serde(default)]
    tensors: BTreeMap<String, Tensor>,
    /// In place of those, the large tensors of a GGUF file, which has a config of its own.
    gguf: Option<BTreeMap<String, Gap>>,
    requests: Vec<Forced>,
    /// Of each request's tokens but the first.
    logprobs: Vec<f64>,
    /// The same from models that each lack one of the family's features.
    mistakes: BTreeMap<String, Vec<f64>>,
}

#[derive(Deserialize)]
struct Forced {
    prompt: Vec<u32>,
    /// Up to nine tokens, which differ from each other and from the prompt's.
    reply: Vec<u32>,
}

fn cases() -> impl Iterator<Item = Case> {
    let wanted = std::env::var("EVERYARCH_TEST_FAMILY").unwrap_or_default();
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/families")).unwrap();
    let paths = files.map(|file| file.unwrap().path());
    let mut named: BTreeMap<String, _> =
        paths.map(|path| (path.file_stem().unwrap().to_str().unwrap().into(), path)).collect();
    named.retain(|name, _| name.starts_with(&wanted));
    assert!(!named.is_empty(), "no case's name starts with {wanted:?}");
    named
        .into_iter()
        .map(|(name, path)| Case { name, ..serde_json::from_slice(&fs::read(path).unwrap()).unwrap() })
}

impl Case {
    fn is_packed(&self) -> bool {
        self.config.get("quantization_config").is_some() || self.gguf.is_some()
    }

    fn save(&self, folder: &Path) {
        if let Some(gaps) = &self.gguf {
            return fs::write(folder.join("model.gguf"), gguf::file(&self.name, gaps.values())).unwrap();
        }
        let views = self.tensors.iter().map(|(name, Tensor { dtype, shape, bytes })| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, None, &folder.join("model.safetensors")).unwrap();
        fs::write(folder.join("config.json"), self.config.to_string()).unwrap();
    }

    /// The engine's logprobs, and the format that it ran in.
    fn run(&self, backend: Box<dyn Backend>, set: impl FnOnce(&mut EngineOptions)) -> (Vec<f64>, DType) {
        let folder = tempfile::tempdir().unwrap();
        self.save(folder.path());
        let checkpoint =
            Checkpoint::open(folder.path().to_str().unwrap(), &CheckpointOptions::default()).unwrap();
        let engine = start(backend, &checkpoint, |options| {
            options.dtype = (self.dtype == "float16").then_some(DType::F16);
            options.max_model_len = Some(128);
            set(options);
        });

        let force = |Forced { prompt, reply }: &Forced| {
            let mut request = request(prompt.clone(), reply.len(), true);
            // Each token has a smaller bias than the one before, and once it has been drawn the penalty puts it
            // below all the rest. Logprobs come before both.
            let biases = (2..=10).rev().map(|step| 10.0 * step as f32);
            request.logit_bias = reply.iter().copied().zip(biases).collect();
            (request.temperature, request.repetition_penalty) = (0.0, 100.0);
            request
        };
        let run = if self.odd { crate::run } else { run_on_tuned_kernels };
        let answers = run(&engine, &Vec::from_iter(self.requests.iter().map(force)));
        let mut found = Vec::new();
        for (forced, updates) in self.requests.iter().zip(&answers) {
            assert_eq!(Vec::from_iter(updates.iter().flat_map(|update| update.token)), forced.reply);
            let prompt = updates[0].prompt_logprobs.iter().flatten();
            let scores = prompt.chain(updates.iter().flat_map(|update| &update.logprobs));
            found.extend(scores.map(|score| f64::from(score.logprob)));
        }
        (found, engine.info().dtype)
    }

    fn errors(&self, found: &[f64], expected: &[f64]) -> Errors {
        assert_eq!(found.len(), expected.len());
        let mut errors = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs());
        let (mut prefill, mut decode) = (Vec::new(), Vec::new());
        for Forced { prompt, reply } in &self.requests {
            // The prompt's own step gives the first token of the reply.
            prefill.extend(errors.by_ref().take(prompt.len()));
            decode.extend(errors.by_ref().take(reply.len() - 1));
        }
        Errors::new(&prefill, &decode)
    }
}

/// Asserts that each case is within the bound of `format`, or else of the one that served, and that it is
/// plainly outside that bound of every model with a mistake.
fn assert_agree(
    cases: impl Iterator<Item = Case>,
    open: impl Fn() -> Box<dyn Backend>,
    format: Option<&str>,
    set: impl Fn(&mut EngineOptions),
) {
    let mut failures = Vec::new();
    for case in cases {
        let (found, dtype) = case.run(open(), &set);
        let format = format.map_or(dtype.to_string(), Into::into);
        let errors = case.errors(&found, &case.logprobs);
        let outcome = format!("{} in {format}: {errors:.4?}", case.name);
        println!("{outcome}");
        failures.extend((!errors.are_within(Spread::allowed_in(&format))).then_some(outcome));
        for (mistake, logprobs) in &case.mistakes {
            let errors = case.errors(&found, logprobs);
            if !errors.are_plainly_wrong() {
                failures.push(format!("{} would pass with {mistake}: {errors:.4?}", case.name));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn each_family_agrees_with_transformers_and_not_once_a_feature_is_dropped() {
    assert_agree(cases().filter(|case| !case.is_packed()), device, None, |_| ());
}

#[test]
fn quantised_checkpoints_of_the_families_agree() {
    assert_agree(cases().filter(Case::is_packed), device, None, |_| ());
}

#[test]
fn each_family_agrees_on_two_ranks() {
    match devices(2) {
        Ok(_) => assert_agree(cases(), || devices(2).unwrap(), None, |_| ()),
        Err(error) => eprintln!("skipped, since there are not two devices: {error}"),
    }
}

/// The tight bound of f32 shows mistakes that 16 bits would hide.
#[test]
fn each_family_agrees_in_f32_on_one_and_two_cpu_ranks() {
    for ranks in [1, 2] {
        let open = || everyarch_backend_cpu::open_ranks(ranks).unwrap();
        assert_agree(cases(), open, None, |options| options.dtype = Some(DType::F32));
    }
}

/// In f16, so that the bound is spent on int8 alone: bf16 by itself takes up to half of it.
#[test]
fn each_family_agrees_when_quantised_to_int8_at_load() {
    assert_agree(cases().filter(|case| !case.is_packed()), device, Some("int8"), |options| {
        (options.dtype, options.quantization) = (Some(DType::F16), Some(Quantization::Int8));
    });
}

/// In f16, for the same reason.
#[test]
fn each_family_agrees_with_a_quantised_cache() {
    assert_agree(cases(), device, Some("int8"), |options| {
        (options.dtype, options.kv_format) = (Some(DType::F16), KvFormat::Int8);
    });
}
