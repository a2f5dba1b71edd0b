//! The tensors of one module that is stored row by row, checked against each other and against the settings.
//!
//! | scheme | codes | scales | more |
//! |---|---|---|---|
//! | FP8 | `weight` | `weight_scale_inv` or `weight_scale`, which both multiply | |
//! | NVFP4, ModelOpt | `weight` | `weight_scale` | `weight_scale_2`, which multiplies |
//! | NVFP4, compressed-tensors | `weight_packed` | `weight_scale` | `weight_global_scale`, which divides |
//! | MXFP4 | `weight` or `weight_packed` | `weight_scale` | |
//! | MXFP4, gpt-oss | `NAME_blocks` | `NAME_scales` | |
//! | integers | `weight` or `weight_packed` | `weight_scale` | `weight_shape`, `weight_zero_point`, `weight_g_idx` |
//!
//! Fused experts have `NAME` in place of `weight`.

use std::collections::BTreeMap;
use std::sync::Arc;

use everyarch_backend_api::blocks::{BlockFormat, Factors};
use everyarch_backend_api::{Error, Result};
use safetensors::Dtype;

use super::Grouping;
use super::block_matrix::{BlockMatrix, Layout};
use super::contents::Quantised;
use super::grid::{Extent, Grid};
use super::integer_matrix::IntegerMatrix;
use super::packed::{MAX_COLUMNS, read_groups};
use super::settings::{Scheme, Schemes};
use super::tensor::Tensor;

const SCALES: [&str; 4] = ["_scale", "_scale_inv", "_scales", "_weight_scale"];
const MULTIPLIERS: [&str; 2] = ["_scale_2", "_weight_scale_2"];

/// The name that a matrix would have if it were dense, if `tensor` holds its codes.
pub(super) fn dense_name<'a>(name: &'a str, tensor: &Tensor) -> Option<&'a str> {
    let is_bytes = matches!(tensor.dtype, Dtype::F8_E4M3 | Dtype::I8 | Dtype::U8);
    match name.rsplit_once('_') {
        Some((matrix, "packed")) if matrix.ends_with(".weight") => Some(matrix),
        Some((matrix, "blocks")) if matrix.ends_with("_proj") => Some(matrix),
        _ => (is_bytes && (name.ends_with(".weight") || name.ends_with("_proj"))).then_some(name),
    }
}

pub(super) struct Module<'a> {
    /// See [`dense_name`].
    name: &'a str,
    codes: Tensor,
    /// By what follows `name`.
    others: BTreeMap<&'static str, Tensor>,
}

impl<'a> Module<'a> {
    /// Takes the tensors that go with `codes` out of `dense`.
    pub(super) fn take(name: &'a str, mut codes: Tensor, dense: &mut BTreeMap<String, Tensor>) -> Self {
        // gpt-oss has a dimension for the bytes of a group.
        if let ([experts, rows, groups, 16], None) = (&codes.shape[..], &codes.strides) {
            codes.shape = vec![*experts, *rows, groups.saturating_mul(16)];
        }
        let more: &[&str] = match codes.dtype {
            Dtype::F8_E4M3 => &[],
            Dtype::U8 => &[MULTIPLIERS[0], MULTIPLIERS[1], "_global_scale"],
            _ => &["_shape", "_zero_point", "_g_idx"],
        };
        // Of two tensors of scales, the second stays behind and is refused as unused.
        let mut take = |&end: &&'static str| Some((end, dense.remove(&format!("{name}{end}"))?));
        let scales = SCALES.iter().find_map(&mut take);
        let others = more.iter().filter_map(take).chain(scales).collect();
        Self { name, codes, others }
    }

    /// The matrix, in the first of the checkpoint's schemes that its tensors fit.
    pub(super) fn matrix(&self, schemes: &Schemes) -> Result<Quantised> {
        let scales = self.any(&SCALES).ok_or_else(|| self.lacks("scales"))?;
        let mut candidates: Vec<_> = schemes.all().collect();
        // Bytes are 4-bit integers only if they cannot be 8-bit ones.
        candidates.sort_by_key(|scheme| matches!(scheme, Scheme::Integer { bits: 4, .. }));
        let has_float_factors = scales.dtype == Dtype::F8_E4M3 || self.others.len() > 1;
        let mut fault = None;
        for scheme in candidates {
            let matrix = match (scheme, self.codes.dtype) {
                (Scheme::Fp8 { block }, Dtype::F8_E4M3) => self.fp8(scales, block),
                (Scheme::Nvfp4, Dtype::U8) if has_float_factors => self.fp4(scales, Factors::E4m3),
                (Scheme::Mxfp4, Dtype::U8) if !has_float_factors => self.fp4(scales, Factors::E8m0),
                (Scheme::Integer { bits, block, symmetric, act_order }, Dtype::I8 | Dtype::I32) => {
                    self.integers(scales, bits, block, [symmetric, act_order])
                }
                _ => continue,
            };
            match matrix {
                Ok(matrix) => return Ok(matrix),
                Err(error) => fault = fault.or(Some(error)),
            }
        }
        let (codes, scales) = (self.codes.dtype, scales.dtype);
        let what = format_args!(
            "is {codes:?} with scales in {scales:?}, but the checkpoint is said to be {schemes}"
        );
        Err(fault.unwrap_or_else(|| self.codes.damaged(what)))
    }

    fn any(&self, ends: &[&str]) -> Option<&Tensor> {
        ends.iter().find_map(|end| self.others.get(*end))
    }

    fn lacks(&self, what: &str) -> Error {
        self.codes.damaged(format_args!("has no {what}"))
    }

    /// The module's shape in both forms, and its codes with a row for each of all its rows. `columns` gives the
    /// codes in a row of so many elements.
    fn measure(&self, columns: impl FnOnce(usize) -> Result<usize>) -> Result<(Vec<usize>, Extent, Tensor)> {
        let mut shape = self.codes.shape.clone();
        let is_sane = shape.iter().all(|size| (1..=MAX_COLUMNS).contains(size));
        let (matrices, rows, width) = match shape[..] {
            [rows, width] if is_sane => (1, rows, width),
            [matrices, rows, width] if is_sane => (matrices, rows, width),
            _ => return Err(self.codes.damaged(format_args!("has the shape {shape:?}, which is no matrix"))),
        };
        let (columns, last) = (columns(width)?, shape.len() - 1);
        shape[last] = columns;
        Ok((shape, Extent { matrices, rows, columns }, self.codes.with_rows(matrices * rows)?))
    }

    fn fp8(&self, scales: &Tensor, block: Option<[usize; 2]>) -> Result<Quantised> {
        let (shape, extent, codes) = self.measure(Ok)?;
        let format = BlockFormat::fp8(block.map_or(BlockFormat::WHOLE_ROW, |[_, width]| width));
        let scales = Some(Grid::of_scales(scales, extent, block)?);
        let layout = Layout::Apart { factors: None, scales, divides: false };
        Ok(Quantised::Blocks(Arc::new(BlockMatrix { format, shape, codes, layout })))
    }

    fn fp4(&self, factors: &Tensor, kind: Factors) -> Result<Quantised> {
        let (shape, extent, codes) = self.measure(|bytes| Ok(2 * bytes))?;
        let (format, dtype) = match kind {
            Factors::E4m3 => (BlockFormat::NVFP4, Dtype::F8_E4M3),
            _ => (BlockFormat::MXFP4, Dtype::F8_E8M0),
        };
        factors.require_dtype(&[dtype, Dtype::U8])?;
        let factors = Some(Grid::new(factors, extent, Some([1, kind.group()]))?.tensor);
        let (scales, divides) = match (self.any(&MULTIPLIERS), self.any(&["_global_scale"])) {
            _ if kind == Factors::E8m0 => (None, false),
            (Some(scales), None) => (Some(Grid::of_scales(scales, extent, None)?), false),
            (None, Some(scales)) => (Some(Grid::of_scales(scales, extent, None)?), true),
            (None, None) => return Err(self.lacks("weight_scale_2 or weight_global_scale")),
            (Some(_), Some(scales)) => return Err(scales.damaged("is beside a weight_scale_2")),
        };
        let layout = Layout::Apart { factors, scales, divides };
        Ok(Quantised::Blocks(Arc::new(BlockMatrix { format, shape, codes, layout })))
    }

    /// The columns in a row of so many `words`, whose last may not be full.
    fn packed_columns(&self, words: usize, bits: usize) -> Result<usize> {
        let Some(shape) = self.any(&["_shape"]) else { return Ok(words * 32 / bits) };
        shape.require_shape(&[self.codes.shape.len()])?;
        let listed = shape.integers()?;
        match usize::try_from(listed[listed.len() - 1]) {
            Ok(columns) if columns.div_ceil(32 / bits) == words => Ok(columns),
            _ => Err(shape.damaged(format_args!(
                "is {listed:?}, but {}_packed has {words} words of {bits}-bit integers in a row",
                self.name.escape_debug()
            ))),
        }
    }

    fn integers(
        &self,
        scales: &Tensor,
        bits: usize,
        block: Option<[usize; 2]>,
        [symmetric, act_order]: [bool; 2],
    ) -> Result<Quantised> {
        let is_plain = self.codes.dtype == Dtype::I8;
        let (shape, extent, codes) =
            self.measure(|width| if is_plain { Ok(width) } else { self.packed_columns(width, bits) })?;
        let size = block.map_or(extent.columns, |[_, width]| width);
        let scales = Grid::of_scales(scales, extent, block)?;
        let zeros = match self.any(&["_zero_point"]) {
            Some(zeros) => {
                zeros.require_dtype(&[Dtype::I32, Dtype::I8])?;
                Some(Grid::new(
                    zeros,
                    extent,
                    if zeros.dtype == Dtype::I8 { block } else { Some([32 / bits, size]) },
                )?)
            }
            None if symmetric => None,
            None => return Err(self.lacks("weight_zero_point, which asymmetric weights need")),
        };
        let mut grouping = Grouping::in_order(bits, extent.columns, size);
        match self
            .any(&["_g_idx"])
            .map(|g_idx| read_groups(g_idx, extent.columns, grouping.groups))
            .transpose()?
        {
            Some(Some(ids)) => grouping.ids = ids.into(),
            _ if act_order && grouping.groups > 1 => {
                return Err(self.lacks("weight_g_idx, which actorder needs"));
            }
            _ => {}
        }
        Ok(Quantised::Integers(Arc::new(IntegerMatrix { shape, grouping, codes, scales, zeros })))
    }
}
