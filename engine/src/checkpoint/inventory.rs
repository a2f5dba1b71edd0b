//! Which modules of a checkpoint are quantised, and how: from its tensors, or as its config leads one to expect.

use std::collections::BTreeSet;

use everyarch_backend_api::{Error, ErrorKind, Result};

use super::contents::{Contents, Quantised, Rewrite};
use super::names::{self, EMBEDDING, HEAD};
use super::recipe::without_weight;
use super::tensor::Tensor;
use super::{
    Fused, JsonFile, LoadFormat, Part, Role, Settings, Source, Storage, block_formats, shards, view,
};

/// What a program depends on that only the tensors can tell.
pub(crate) trait Inventory {
    /// How the whole of the matrix that `part` is cut from is stored.
    fn storage(&self, part: &Part) -> Result<Storage>;

    /// The modules that hold the embedding table and the output matrix. They are the same if tied.
    fn tables(&self) -> [&'static str; 2];

    /// Whether it comes from tensors, and not from a config alone.
    fn has_tensors(&self) -> bool;

    /// Whether there is a tensor of this name, or a module with a matrix.
    fn holds(&self, name: &str) -> bool;
}

/// What a config leads one to expect. It sizes a model before its download, and shapes dummy weights.
pub(crate) struct Expected<'a> {
    pub(crate) settings: Option<&'a Settings>,
    pub(crate) tied: bool,
}

impl Inventory for Expected<'_> {
    fn storage(&self, part: &Part) -> Result<Storage> {
        Ok(self.settings.map_or(Storage::Dense, |settings| settings.storage(&part.module, part.shape[1])))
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

/// A tensor or a quantised module that has the shape wanted of it.
pub(super) enum Found {
    Dense(Tensor),
    Quantised(Quantised, Spacing),
}

/// Where a matrix's rows are among those of the module that holds it.
#[derive(Clone, Copy)]
pub(super) struct Spacing {
    pub(super) first: usize,
    pub(super) step: usize,
}

/// The tensors in a checkpoint's files.
pub(crate) struct Stored {
    checkpoint: String,
    contents: Contents,
    tables: [&'static str; 2],
}

impl std::fmt::Debug for Stored {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Stored").field("checkpoint", &self.checkpoint).finish_non_exhaustive()
    }
}

impl Stored {
    /// Fetches the weights, and reads their headers.
    pub(crate) fn open(
        checkpoint: &str,
        source: &Source,
        load_format: LoadFormat,
        config: &JsonFile,
        Expected { settings, tied }: Expected<'_>,
    ) -> Result<Self> {
        let tensors = names::language_model(shards::open(source, load_format, config)?);
        Self::new(checkpoint, Contents::of(checkpoint, tensors, settings)?, tied)
    }

    /// `tied` is what the config says of the embedding table and the head.
    pub(super) fn new(checkpoint: &str, mut contents: Contents, tied: bool) -> Result<Self> {
        let Contents { dense, quantised, .. } = &mut contents;
        let [embedding, head] = [EMBEDDING, HEAD].map(|module| format!("{module}.weight"));
        // As in transformers, two tables that differ are both used, whatever the config says.
        let tables = match (dense.get(&embedding), dense.get(&head)) {
            _ if !tied || quantised.contains_key(HEAD) => [EMBEDDING, HEAD],
            (Some(embedding), Some(head)) if !embedding.equals(head)? => [EMBEDDING, HEAD],
            (None, Some(_)) if quantised.contains_key(EMBEDDING) => [EMBEDDING, HEAD],
            (None, Some(_)) => [HEAD; 2],
            _ => {
                dense.remove(&head);
                [EMBEDDING; 2]
            }
        };
        Ok(Self { checkpoint: checkpoint.into(), contents, tables })
    }

    /// The quantised module that holds `part`, if one does.
    fn quantised(&self, part: &Part) -> Result<Option<&Quantised>> {
        let matrix = self.contents.quantised.get(part.quantised_name()).filter(|_| part.role == Role::Matrix);
        let Some(matrix) = matrix else { return Ok(None) };
        let [rows, columns] = part.shape;
        // Quantisers store a row for each output, even where dense experts have a column.
        let wanted = match part.fused {
            Some(Fused { experts, half, .. }) => vec![experts, rows * half.map_or(1, |_| 2), columns],
            None => vec![rows, columns],
        };
        if matrix.shape() != wanted {
            return Err(matrix.codes().misshapen(&matrix.shape(), &wanted));
        }
        Ok(Some(matrix))
    }

    pub(super) fn rewrite(&self, part: &Part) -> Option<&Rewrite> {
        self.contents.rewrites.get(&part.tensor())
    }

    pub(super) fn find(&self, part: &Part) -> Result<Found> {
        if let Some(matrix) = self.quantised(part)? {
            let rows = part.shape[0];
            let (first, step) = match part.fused {
                None => (0, 1),
                Some(Fused { expert, half: None, .. }) => (expert * rows, 1),
                Some(Fused { expert, half: Some(half), transposed: true, .. }) => {
                    (2 * expert * rows + half, 2)
                }
                Some(Fused { expert, half: Some(half), .. }) => ((2 * expert + half) * rows, 1),
            };
            return Ok(Found::Quantised(matrix.clone(), Spacing { first, step }));
        }
        let name = part.tensor();
        let tensor = self.contents.dense.get(&name).ok_or_else(|| {
            Error::new(ErrorKind::Weights, format!("{} has no tensor {name}", self.checkpoint))
                .help("check that every shard is there, and that config.json belongs to these weights")
        })?;
        tensor.require_shape(&part.tensor_shape())?;
        Ok(Found::Dense(view::of(tensor, part)))
    }

    /// Like transformers, skips the tensors that are not among `parts`. But it refuses one that belongs to a
    /// module in use, such as a bias, an adapter or a scale, since that module's results would be wrong.
    pub(super) fn check_unused<'a>(&self, parts: impl Iterator<Item = &'a Part>) -> Result<()> {
        let (modules, names): (BTreeSet<_>, BTreeSet<_>) =
            parts.map(|part| (part.owner(), part.tensor())).collect();
        let matrices: BTreeSet<_> = names.iter().map(|name| without_weight(name)).collect();
        let packed = self.contents.quantised.iter().filter(|(module, _)| !matrices.contains(module.as_str()));
        let dense =
            self.contents.dense.iter().filter(|(name, _)| !names.contains(*name) && !is_harmless(name));
        let mut skipped = Vec::new();
        for (name, tensor) in packed.map(|(module, matrix)| (module, matrix.codes())).chain(dense) {
            let is_in_use = name.match_indices('.').any(|(dot, _)| modules.contains(&name[..dot]));
            if !is_in_use {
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

/// Whether a tensor says how another engine would round activations or its cache, or holds RoPE's frequencies, which
/// old conversions saved.
fn is_harmless(name: &str) -> bool {
    const ROUNDED: [&str; 8] = ["input", "output", "activation", "q", "k", "v", "kv", "prob"];
    let last = name.rsplit('.').next().unwrap_or_default();
    let subject =
        ["_global_scale", "_scale", "_scale_ub", "_zero_point"].iter().find_map(|end| last.strip_suffix(end));
    // Fused experts put the matrix's name first.
    let subject = subject.map(|subject| subject.rsplit("_proj_").next().unwrap_or_default());
    subject.is_some_and(|subject| ROUNDED.contains(&subject)) || name.contains(".rotary_emb.")
}

impl Inventory for Stored {
    fn storage(&self, part: &Part) -> Result<Storage> {
        let Some(matrix) = self.quantised(part)? else { return Ok(Storage::Dense) };
        Ok(match (matrix.storage(), self.rewrite(part).and_then(|rewrite| rewrite.columns.as_ref())) {
            (Storage::Blocks(format), Some(order)) => {
                block_formats::cut(format, order).map_or(Storage::Widened, Storage::Blocks)
            }
            (storage, _) => storage,
        })
    }

    fn tables(&self) -> [&'static str; 2] {
        self.tables
    }

    fn has_tensors(&self) -> bool {
        true
    }

    fn holds(&self, name: &str) -> bool {
        let is_dense =
            [name, &format!("{name}.weight")].iter().any(|&name| self.contents.dense.contains_key(name));
        is_dense || self.contents.quantised.contains_key(without_weight(name))
    }
}
