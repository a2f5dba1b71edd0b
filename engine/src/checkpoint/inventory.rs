//! Which modules of a checkpoint are packed, and how: from its tensors, or as its config leads one to expect.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use everyarch_backend_api::{Error, ErrorKind, Result};

use super::names::{self, EMBEDDING, HEAD};
use super::packed::PackedMatrix;
use super::quantization::PackedFormat;
use super::tensor::Tensor;
use super::{Grouping, JsonFile, LoadFormat, Part, Role, Source, shards, view};

/// What a program depends on that only the tensors can tell.
pub(crate) trait Inventory {
    /// How a module's matrix of this shape is packed, or `None` if it is dense.
    fn grouping(&self, module: &str, shape: [usize; 2]) -> Result<Option<Grouping>>;

    /// The modules that hold the embedding table and the output matrix. They are the same if tied.
    fn tables(&self) -> [&'static str; 2];

    /// Whether it comes from tensors, and not from a config alone.
    fn has_tensors(&self) -> bool;

    /// Whether there is a tensor of this name, or a module with a matrix.
    fn holds(&self, name: &str) -> bool;
}

/// What a config leads one to expect. It sizes a model before its download, and shapes dummy weights.
pub(crate) struct Expected<'a> {
    pub(crate) format: Option<&'a PackedFormat>,
    pub(crate) tied: bool,
}

impl Inventory for Expected<'_> {
    fn grouping(&self, module: &str, [_, columns]: [usize; 2]) -> Result<Option<Grouping>> {
        let is_table = module == EMBEDDING || module == HEAD;
        let format = self.format.filter(|format| !is_table || (module == HEAD && format.packs_head));
        Ok(format.filter(|format| !format.exclusions.contain(module)).map(|format| {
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

    fn has_tensors(&self) -> bool {
        false
    }

    fn holds(&self, _: &str) -> bool {
        false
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
    /// Fetches the weights, and reads their headers.
    pub(crate) fn open(
        checkpoint: &str,
        source: &Source,
        load_format: LoadFormat,
        config: &JsonFile,
        Expected { format, tied }: Expected<'_>,
    ) -> Result<Self> {
        let mut dense = names::language_model(shards::open(source, load_format, config)?);
        let modules: Vec<String> =
            dense.keys().filter_map(|name| Some(name.strip_suffix(".qweight")?.into())).collect();
        let (mut packed, mut groupings) = (BTreeMap::new(), HashSet::<Grouping>::new());
        for module in modules {
            let format = format.ok_or_else(|| {
                Error::new(
                    ErrorKind::Weights,
                    format!("{checkpoint} has {module}.qweight, but no quantisation settings"),
                )
                .help("add the model's quantize_config.json, or quantization_config in config.json")
            })?;
            let take = |suffix: &str| dense.remove(&format!("{module}.{suffix}"));
            let mut matrix = PackedMatrix::new(&module, format, take)?;
            // A list for each of a large model's experts would take hundreds of megabytes.
            match groupings.get(&matrix.grouping) {
                Some(earlier) => matrix.grouping = earlier.clone(),
                None => _ = groupings.insert(matrix.grouping.clone()),
            }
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
        let name = part.tensor();
        let tensor = self.dense.get(&name).ok_or_else(|| {
            Error::new(ErrorKind::Weights, format!("{} has no tensor {name}", self.checkpoint))
                .help("check that every shard is there, and that config.json belongs to these weights")
        })?;
        tensor.require_shape(&part.tensor_shape())?;
        Ok(Found::Dense(view::of(tensor, part)))
    }

    /// Like transformers, skips the tensors that are not among `parts`. But it refuses one that belongs to a
    /// module in use, such as a bias, an adapter or a scale, since that module's results would be wrong.
    pub(super) fn check_unused<'a>(&self, parts: impl Iterator<Item = &'a Part>) -> Result<()> {
        /// These say how another engine would round activations or its cache.
        const HARMLESS: [&str; 4] = [".input_scale", ".output_scale", ".k_scale", ".v_scale"];
        let (modules, names): (BTreeSet<_>, BTreeSet<_>) =
            parts.map(|part| (part.owner(), part.tensor())).collect();
        let packed = self.packed.iter().filter(|(module, _)| !modules.contains(module.as_str()));
        // Old conversions saved RoPE's frequencies, which follow from the config.
        let dense =
            self.dense.iter().filter(|(name, _)| !names.contains(*name) && !name.contains(".rotary_emb."));
        let mut skipped = Vec::new();
        for (name, tensor) in packed.map(|(module, matrix)| (module, &matrix.codes)).chain(dense) {
            let is_in_use = name.match_indices('.').any(|(dot, _)| modules.contains(&name[..dot]));
            if !is_in_use || HARMLESS.iter().any(|end| name.ends_with(end)) {
                skipped.push(&tensor.name);
            // AutoGPTQ gives every module a bias, of zeros if it had none.
            } else if !tensor.is_zero()? {
                return Err(tensor
                    .error(ErrorKind::Unsupported, "would change the answers, but config.json does not describe it")
                    .help("use the config.json that belongs to these weights, or remove the tensor if it is unused"));
            }
        }
        if let Some(name) = skipped.first() {
            tracing::warn!(
                "skipping {} tensors that the model does not use, such as {name:?}",
                skipped.len()
            );
        }
        Ok(())
    }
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

    fn has_tensors(&self) -> bool {
        true
    }

    fn holds(&self, name: &str) -> bool {
        let is_dense = [name, &format!("{name}.weight")].iter().any(|&name| self.dense.contains_key(name));
        is_dense || self.packed.contains_key(name)
    }
}
