//! What a checkpoint's files hold, under transformers' names, whatever their format.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use everyarch_backend_api::{Error, ErrorKind, Result};

use super::block_matrix::BlockMatrix;
use super::integer_matrix::IntegerMatrix;
use super::packed::PackedMatrix;
use super::recipe::without_weight;
use super::scaled::{self, Module};
use super::settings::Formats;
use super::tensor::Tensor;
use super::{Grouping, Picks, Settings, Storage};

#[derive(Default)]
pub(super) struct Contents {
    /// By name.
    pub(super) dense: BTreeMap<String, Tensor>,
    /// By module.
    pub(super) quantised: BTreeMap<String, Quantised>,
    /// By the name that the tensor has, or would have if it were dense.
    pub(super) rewrites: BTreeMap<String, Rewrite>,
}

impl Contents {
    /// Gathers the tensors of each quantised module.
    pub(super) fn of(
        checkpoint: &str,
        mut dense: BTreeMap<String, Tensor>,
        settings: Option<&Settings>,
    ) -> Result<Self> {
        let is_codes = |(name, tensor): &(&String, &Tensor)| {
            name.ends_with(".qweight") || scaled::dense_name(name, tensor).is_some()
        };
        let names: Vec<_> = dense.iter().filter(is_codes).map(|(name, _)| name.clone()).collect();
        let (mut quantised, mut groupings) = (BTreeMap::new(), HashSet::<Grouping>::new());
        for name in &names {
            let (module, mut matrix) = match (name.strip_suffix(".qweight"), settings.map(|it| &it.0)) {
                (Some(module), Some(Formats::Packed(format))) => {
                    let take = |suffix: &str| dense.remove(&format!("{module}.{suffix}"));
                    (module, Quantised::Packed(Arc::new(PackedMatrix::new(module, format, take)?)))
                }
                (None, Some(Formats::Scaled(schemes))) => {
                    let Some(codes) = dense.remove(name) else { continue };
                    let Some(name) = scaled::dense_name(name, &codes) else { continue };
                    (without_weight(name), Module::take(name, codes, &mut dense).matrix(schemes)?)
                }
                _ => {
                    let Some(codes) = dense.get(name) else { continue };
                    return Err(undescribed(checkpoint, codes, settings));
                }
            };
            // A list for each of a large model's experts would take hundreds of megabytes.
            if let Some(grouping) = matrix.grouping_mut() {
                match groupings.get(grouping) {
                    Some(earlier) => *grouping = earlier.clone(),
                    None => _ = groupings.insert(grouping.clone()),
                }
            }
            quantised.insert(module.to_owned(), matrix);
        }
        Ok(Self { dense, quantised, ..Self::default() })
    }
}

fn undescribed(checkpoint: &str, codes: &Tensor, settings: Option<&Settings>) -> Error {
    let found = format!("{checkpoint} has the {:?} tensor {}", codes.dtype, codes.name.escape_debug());
    let said =
        settings.map_or("no quantisation settings".into(), |settings| format!("is said to be {settings}"));
    Error::new(ErrorKind::Weights, format!("{found}, but {said}")).help(
        "add the model's own quantization_config to config.json, or its quantize_config.json or hf_quant_config.json",
    )
}

/// A module's matrix.
#[derive(Clone)]
pub(super) enum Quantised {
    Packed(Arc<PackedMatrix>),
    Integers(Arc<IntegerMatrix>),
    Blocks(Arc<BlockMatrix>),
}

impl Quantised {
    /// The tensor that stands for the module in messages.
    pub(super) fn codes(&self) -> &Tensor {
        match self {
            Self::Packed(matrix) => &matrix.codes,
            Self::Integers(matrix) => &matrix.codes,
            Self::Blocks(matrix) => &matrix.codes,
        }
    }

    /// The rows and columns of a matrix, after their number if it is one of several.
    pub(super) fn shape(&self) -> Vec<usize> {
        match self {
            Self::Packed(matrix) => vec![matrix.rows, matrix.grouping.ids.len()],
            Self::Integers(matrix) => matrix.shape.clone(),
            Self::Blocks(matrix) => matrix.shape.clone(),
        }
    }

    /// Its groups, while nothing shares it.
    fn grouping_mut(&mut self) -> Option<&mut Grouping> {
        match self {
            Self::Packed(matrix) => Some(&mut Arc::get_mut(matrix)?.grouping),
            Self::Integers(matrix) => Some(&mut Arc::get_mut(matrix)?.grouping),
            Self::Blocks(_) => None,
        }
    }

    pub(super) fn storage(&self) -> Storage {
        match self {
            Self::Packed(matrix) => Storage::Integer(matrix.grouping.clone()),
            Self::Integers(matrix) => Storage::Integer(matrix.grouping.clone()),
            Self::Blocks(matrix) => Storage::Blocks(matrix.format),
        }
    }
}

/// How a converter changed a tensor.
#[derive(Clone, Default)]
pub(super) struct Rewrite {
    /// For each of transformers' rows, the file's.
    pub(super) rows: Option<Picks>,
    /// The same for columns.
    pub(super) columns: Option<Picks>,
    /// From an element of a vector in the file to transformers'.
    pub(super) restore: Option<fn(f32) -> f32>,
}
