//! Which modules of a checkpoint are packed, and how: from its tensors, or supposed from its config.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use everyarch_backend_api::{Error, ErrorKind, Result};

use super::packed::PackedMatrix;
use super::quantization::PackedFormat;
use super::shards::StoredTensor;
use super::tensor::Tensor;
use crate::model::{EMBEDDING, Grouping, HEAD, Inventory, Model, Part, Role};

/// What a config leads one to expect. It sizes a model before its download, and shapes dummy weights.
pub(super) struct Supposed<'a> {
    pub(super) format: Option<&'a PackedFormat>,
    pub(super) tied: bool,
}

impl Inventory for Supposed<'_> {
    fn grouping(&self, module: &str, [_, columns]: [usize; 2]) -> Result<Option<Grouping>> {
        let is_table = module == EMBEDDING || module == HEAD;
        let format = self.format.filter(|format| !is_table || (module == HEAD && format.packs_head));
        Ok(format.map(|format| {
            let mut grouping = Grouping::in_order(format.bits, columns, format.group.unwrap_or(columns));
            if format.act_order {
                shuffle(Arc::make_mut(&mut grouping.ids));
            }
            grouping
        }))
    }

    fn tables(&self) -> [&'static str; 2] {
        [EMBEDDING, if self.tied { EMBEDDING } else { HEAD }]
    }
}

/// Scatters groups as act-order does, and alike for stacked modules. The generator is Knuth's for MMIX.
fn shuffle(ids: &mut [u32]) {
    let mut state = 0u64;
    for last in (1..ids.len()).rev() {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ids.swap(last, (((state >> 32) * (last as u64 + 1)) >> 32) as usize);
    }
}

/// A tensor or a packed module that has the shape wanted of it.
pub(super) enum Found {
    Dense(Tensor),
    Packed(Arc<PackedMatrix>),
}

/// The tensors in a checkpoint's files.
pub(crate) struct Stored {
    checkpoint: String,
    /// By name.
    dense: BTreeMap<String, Tensor>,
    /// By module.
    packed: BTreeMap<String, Arc<PackedMatrix>>,
    tables: [&'static str; 2],
}

impl Stored {
    pub(super) fn new(
        checkpoint: &str,
        tensors: BTreeMap<String, StoredTensor>,
        Supposed { format, tied }: Supposed<'_>,
    ) -> Result<Self> {
        let mut dense = decoder_tensors(tensors);
        let modules: Vec<String> =
            dense.keys().filter_map(|name| Some(name.strip_suffix(".qweight")?.into())).collect();
        let mut packed = BTreeMap::new();
        for module in modules {
            let format = format.ok_or_else(|| {
                Error::new(
                    ErrorKind::Weights,
                    format!("{checkpoint} has {module}.qweight, but no quantisation settings"),
                )
                .help("add the model's quantize_config.json, or quantization_config in config.json")
            })?;
            let take = |suffix: &str| dense.remove(&format!("{module}.{suffix}"));
            let matrix = PackedMatrix::new(&module, format, take)?;
            packed.insert(module, Arc::new(matrix));
        }

        let [embedding, head] = [EMBEDDING, HEAD].map(|module| format!("{module}.weight"));
        // As in transformers, two tables that differ are both used, whatever the config says.
        let tables = match (dense.get(&embedding), dense.get(&head)) {
            _ if !tied || packed.contains_key(HEAD) => [EMBEDDING, HEAD],
            (Some(embedding), Some(head)) if !embedding.equals(head)? => [EMBEDDING, HEAD],
            (None, Some(_)) => [HEAD; 2],
            _ => {
                dense.remove(&head);
                [EMBEDDING; 2]
            }
        };
        Ok(Self { checkpoint: checkpoint.into(), dense, packed, tables })
    }

    pub(super) fn find(&self, part: &Part) -> Result<Found> {
        if let (Role::Matrix, Some(matrix)) = (part.role, self.packed.get(&part.module)) {
            return matrix.require_shape(part.shape).map(|()| Found::Packed(matrix.clone()));
        }
        let name = tensor_name(part);
        let tensor = self.dense.get(&name).ok_or_else(|| {
            Error::new(ErrorKind::Weights, format!("{} has no tensor {name}", self.checkpoint))
                .help("check that every shard is there, and that config.json belongs to these weights")
        })?;
        tensor.require_shape(if part.role == Role::Matrix { &part.shape } else { &part.shape[..1] })?;
        Ok(Found::Dense(tensor.clone()))
    }

    /// Refuses a tensor that no rank reads, unless leaving it out changes nothing.
    pub(super) fn require_all_used(&self, shards: &[Model]) -> Result<()> {
        let parts = || shards.iter().flat_map(|shard| &shard.recipes).flat_map(|recipe| &recipe.parts);
        let is_packed = |part: &&Part| part.role == Role::Matrix && self.packed.contains_key(&part.module);
        let modules: BTreeSet<_> = parts().filter(is_packed).map(|part| &part.module).collect();
        let names: BTreeSet<_> = parts().filter(|part| !is_packed(part)).map(tensor_name).collect();

        let packed = self.packed.iter().filter(|(module, _)| !modules.contains(module));
        // Old conversions saved RoPE's frequencies, which follow from the config.
        let dense =
            self.dense.iter().filter(|(name, _)| !names.contains(*name) && !name.contains(".rotary_emb."));
        for tensor in packed.map(|(_, matrix)| &matrix.codes).chain(dense.map(|(_, tensor)| tensor)) {
            // AutoGPTQ gives every module a bias, of zeros if it had none.
            if !tensor.is_zero()? {
                return Err(tensor
                    .error(ErrorKind::Unsupported, "has no place in the model that config.json describes")
                    .help("use the config.json that belongs to these weights, or remove the tensor if it is unused"));
            }
        }
        Ok(())
    }
}

/// The tensors of the decoder and its head, under the names that they have in a model with a head.
fn decoder_tensors(tensors: BTreeMap<String, StoredTensor>) -> BTreeMap<String, Tensor> {
    let is_bare = !tensors.keys().any(|name| name.starts_with("model."));
    let (mut own, mut others) = (BTreeMap::new(), Vec::new());
    for (name, stored) in tensors {
        let key = match name.split('.').next() {
            Some("model" | HEAD) => name.clone(),
            Some("embed_tokens" | "layers" | "norm") if is_bare => format!("model.{name}"),
            _ => {
                others.push(name);
                continue;
            }
        };
        own.insert(key, Tensor { name, stored });
    }
    // A value head or a draft head changes no logit.
    if let Some(name) = others.first() {
        tracing::warn!(
            "{} tensors, such as {name:?}, are no part of the language model, and are not read",
            others.len()
        );
    }
    own
}

fn tensor_name(part: &Part) -> String {
    format!("{}.{}", part.module, if part.role == Role::Bias { "bias" } else { "weight" })
}

impl Inventory for Stored {
    fn grouping(&self, module: &str, shape: [usize; 2]) -> Result<Option<Grouping>> {
        let checked =
            |matrix: &Arc<PackedMatrix>| matrix.require_shape(shape).map(|()| matrix.grouping.clone());
        self.packed.get(module).map(checked).transpose()
    }

    fn tables(&self) -> [&'static str; 2] {
        self.tables
    }
}
