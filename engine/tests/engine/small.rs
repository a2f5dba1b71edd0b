//! A random model that is large enough to pack and to split, and its logprobs on the CPU.

use std::collections::BTreeMap;

use everyarch_engine::{DType, Engine, EngineOptions, LoadFormat, Request, Result};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::folder::Folder;
use crate::packing::Format;

const VOCABULARY: usize = 101;
const HIDDEN: usize = 256;
const HEAD: usize = 32;
/// Three groups of 128 and a short one.
const MLP: usize = 416;

pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn below(&mut self, bound: u32) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (((self.0 >> 32) * u64::from(bound)) >> 32) as u32
    }

    /// From -1 to 1.
    pub(crate) fn value(&mut self) -> f32 {
        self.below(1 << 20) as f32 / (1 << 19) as f32 - 1.0
    }
}

/// Tensors by name.
#[derive(Clone, Default)]
pub(crate) struct Files(pub(crate) BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>);

impl Files {
    pub(crate) fn add<T: bytemuck::Pod>(
        &mut self,
        name: String,
        dtype: Dtype,
        shape: &[usize],
        values: &[T],
    ) {
        self.0.insert(name, (dtype, shape.into(), bytemuck::cast_slice(values).into()));
    }

    /// A Qwen3 with attention biases, which has every kind of tensor. `changes` go into its config.
    pub(crate) fn save(&self, changes: Value) -> Folder {
        let mut config = json!({
            "architectures": ["Qwen3ForCausalLM"], "attention_bias": true, "vocab_size": VOCABULARY,
            "hidden_size": HIDDEN, "intermediate_size": MLP, "num_hidden_layers": 2, "num_attention_heads": 8,
            "num_key_value_heads": 2, "head_dim": HEAD,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let folder = Folder::new(config);
        let views = self.0.iter().map(|(name, (dtype, shape, data))| {
            (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
        });
        folder.write("model.safetensors", safetensors::serialize(views, None).unwrap());
        folder
    }
}

/// A way to quantise a matrix.
pub(crate) trait Pack: Copy {
    /// Adds a random matrix's tensors to `files`, and returns the values that they stand for.
    fn pack(self, module: &str, shape: [usize; 2], random: &mut Random, files: &mut Files) -> Vec<f32>;
}

/// A model in which each module has the format that `choose` gives it, and the same values in f32.
pub(crate) fn model(choose: impl Fn(&str) -> Option<Format>) -> [Files; 2] {
    model_of(choose)
}

/// The same for any kind of format.
pub(crate) fn model_of<F: Pack>(choose: impl Fn(&str) -> Option<F>) -> [Files; 2] {
    let mut shapes = vec![
        ("model.embed_tokens".to_string(), vec![VOCABULARY, HIDDEN]),
        ("model.norm".into(), vec![HIDDEN]),
        ("lm_head".into(), vec![VOCABULARY, HIDDEN]),
    ];
    for layer in 0..2 {
        let modules: [(&str, &[usize]); 11] = [
            ("input_layernorm", &[HIDDEN]),
            ("self_attn.q_proj", &[8 * HEAD, HIDDEN]),
            ("self_attn.k_proj", &[2 * HEAD, HIDDEN]),
            ("self_attn.v_proj", &[2 * HEAD, HIDDEN]),
            ("self_attn.q_norm", &[HEAD]),
            ("self_attn.k_norm", &[HEAD]),
            ("self_attn.o_proj", &[HIDDEN, 8 * HEAD]),
            ("post_attention_layernorm", &[HIDDEN]),
            ("mlp.gate_proj", &[MLP, HIDDEN]),
            ("mlp.up_proj", &[MLP, HIDDEN]),
            ("mlp.down_proj", &[HIDDEN, MLP]),
        ];
        shapes
            .extend(modules.map(|(module, shape)| (format!("model.layers.{layer}.{module}"), shape.into())));
    }
    let (mut random, mut packed, mut dense) = (Random(1), Files::default(), Files::default());
    for (module, shape) in shapes {
        let name = format!("{module}.weight");
        let format = choose(&module).filter(|_| shape.len() == 2);
        let values: Vec<_> = match (format, &shape[..]) {
            (Some(format), &[rows, columns]) => {
                format.pack(&module, [rows, columns], &mut random, &mut packed)
            }
            (_, &[rows, columns]) => {
                (0..rows * columns).map(|_| 2.0 * random.value() / (columns as f32).sqrt()).collect()
            }
            _ => (0..shape[0]).map(|_| 1.0 + random.value() / 2.0).collect(),
        };
        dense.add(name.clone(), Dtype::F32, &shape, &values);
        if format.is_none() {
            packed.add(name, Dtype::F32, &shape, &values);
        }
        if module.contains("attn") && module.ends_with("proj") {
            let bias: Vec<_> = (0..shape[0]).map(|_| random.value() / 2.0).collect();
            for files in [&mut packed, &mut dense] {
                files.add(format!("{module}.bias"), Dtype::F32, &shape[..1], &bias);
            }
        }
    }
    [packed, dense]
}

/// The logprobs of a fixed prompt, in f32.
pub(crate) fn logprobs(
    folder: &Folder,
    ranks: usize,
    set: impl FnOnce(&mut EngineOptions),
) -> Result<Vec<f32>> {
    let mut options = EngineOptions::default();
    (options.dtype, options.max_num_seqs) = (Some(DType::F32), Some(1));
    set(&mut options);
    let engine =
        Engine::start(everyarch_backend_cpu::open_ranks(ranks)?, &folder.open(LoadFormat::Auto)?, &options)?;
    let mut request = Request::new((0..24).map(|i| 100 - i * 37 % VOCABULARY as u32).collect());
    (request.max_tokens, request.prompt_logprobs) = (Some(1), Some(0));
    let update = engine.submit(request).unwrap().next().unwrap()?;
    Ok(update.prompt_logprobs.unwrap().iter().map(|scores| scores.logprob).collect())
}

/// The largest difference.
pub(crate) fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert!(a.len() == b.len() && a.len() > 20 && a.iter().chain(b).all(|value| value.is_finite()));
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}
