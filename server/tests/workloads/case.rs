//! A checkpoint, and what transformers makes of it.

use std::collections::BTreeMap;
use std::fs;

use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::agreement::{Errors, Spread};
use crate::recipe::Tensor;
use crate::server::{Rig, Server};
use crate::torch_file;

const SENTENCEPIECE: &[u8] = include_bytes!("../../../engine/tests/data/tokenizer.model");

#[derive(Deserialize)]
pub(crate) struct Case {
    #[serde(skip)]
    pub(crate) name: String,
    /// The JSON files, by name.
    pub(crate) files: BTreeMap<String, Value>,
    /// The names of the files that share the tensors.
    weights: Vec<String>,
    pub(crate) tensors: BTreeMap<String, Tensor>,
    requests: Vec<Request>,
}

#[derive(Deserialize)]
struct Request {
    /// The prompt as text, which must give `tokens`.
    text: Option<String>,
    tokens: Vec<u32>,
    /// Up to nine tokens, which differ from each other and from the prompt's.
    reply: Vec<u32>,
    /// Of each token but the first, in the prompt and then in the reply.
    logprobs: Vec<f64>,
}

impl Case {
    pub(crate) fn named(name: &str) -> Self {
        let path = format!("{}/tests/workloads/cases/{name}.json", env!("CARGO_MANIFEST_DIR"));
        Self { name: name.into(), ..serde_json::from_slice(&fs::read(path).unwrap()).unwrap() }
    }

    pub(crate) fn config(&mut self) -> &mut Value {
        self.files.get_mut("config.json").unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_agrees(&self, rig: &Rig, flags: &str) {
        let (errors, bound) = self.errors(rig, flags);
        assert!(errors.are_within(bound), "{} on {rig:?}: {errors:?} is outside {bound:?}", self.name);
    }

    /// Serves the checkpoint on `rig`, and sends all the requests at once. Also gives the bound of the format
    /// that served.
    pub(crate) fn errors(&self, rig: &Rig, flags: &str) -> (Errors, Spread) {
        let folder = self.save();
        let server = Server::start(folder.path(), rig, flags);
        let replies: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = self.requests.iter().map(|it| scope.spawn(|| it.errors(&server))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        let format = if flags.contains("int8") { "int8".into() } else { server.dtype() };
        server.stop();

        let (mut prefill, mut decode) = (Vec::new(), Vec::new());
        for (request, errors) in self.requests.iter().zip(replies) {
            // The prompt's own step gives the first token of the reply.
            prefill.extend(&errors[..request.tokens.len()]);
            decode.extend(&errors[request.tokens.len()..]);
        }
        let errors = Errors::new(&prefill, &decode);
        println!(
            "{} {flags} in {format} on {} x {}: {errors:.4?}",
            self.name,
            rig.ranks,
            rig.card.unwrap_or("cpu")
        );
        (errors, Spread::allowed_in(&format))
    }

    fn save(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
        for (name, json) in &self.files {
            write(name, json.to_string().as_bytes());
        }
        if !self.files.contains_key("tokenizer.json") {
            write("tokenizer.model", SENTENCEPIECE);
            write("tokenizer_config.json", br#"{"add_bos_token": true}"#);
        }
        let is_torch = self.weights[0].ends_with(".bin");
        let mut weight_map = BTreeMap::new();
        for (index, file) in self.weights.iter().enumerate() {
            let tensors: Vec<_> = self.tensors.iter().skip(index).step_by(self.weights.len()).collect();
            weight_map.extend(tensors.iter().map(|&(name, _)| (name, file)));
            if is_torch {
                torch_file::save(&folder.path().join(file), &tensors);
            } else {
                let views = tensors.into_iter().map(|(name, Tensor { dtype, shape, bytes })| {
                    (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
                });
                write(file, &safetensors::serialize(views, None).unwrap());
            }
        }
        if self.weights.len() > 1 {
            let name = if is_torch { "pytorch_model.bin.index.json" } else { "model.safetensors.index.json" };
            write(name, json!({ "metadata": {}, "weight_map": weight_map }).to_string().as_bytes());
        }
        folder
    }
}

impl Request {
    /// How far each of the server's logprobs is from the expected one. They come before the bias.
    fn errors(&self, server: &Server) -> Vec<f64> {
        // The reply must not part ways with the expected one. Each of its tokens has a smaller bias than the
        // one before, and once it has been drawn the penalty puts it below all the rest.
        let biases = self.reply.iter().map(u32::to_string).zip((2..=10).rev().map(|step| 10 * step));
        let choice = server.complete(json!({
            "prompt": self.text.as_ref().map_or(json!(self.tokens), |text| json!(text)),
            "max_tokens": self.reply.len(), "ignore_eos": true, "temperature": 0,
            "logit_bias": BTreeMap::from_iter(biases), "repetition_penalty": 100,
            "echo": true, "logprobs": 0, "return_token_ids": true,
        }));
        assert_eq!(choice["prompt_token_ids"], json!(self.tokens));
        assert_eq!(choice["token_ids"], json!(self.reply));
        let found = &choice["logprobs"]["token_logprobs"].as_array().unwrap()[1..];
        assert_eq!(found.len(), self.logprobs.len());
        found
            .iter()
            .zip(&self.logprobs)
            .map(|(found, wanted)| (found.as_f64().unwrap() - wanted).abs())
            .collect()
    }
}

#[test]
fn one_position_that_is_off_by_half_fails_in_the_prompt_and_in_the_reply() {
    for position in [16, 75] {
        let mut case = Case::named("llama2");
        case.requests[0].logprobs[position] += 0.5;
        let (errors, bound) = case.errors(&Rig::cpu(1), "");
        assert!(!errors.are_within(bound), "{errors:?}");
        assert!(errors.are_within(Spread { worst: f64::INFINITY, ..bound }), "the mean alone shows it");
    }
}
