//! The tensors of one GPTQ or AWQ module, checked against each other.
//!
//! Both keep a matrix transposed, in 32-bit words whose lowest bits come first. With `n` fields in a word:
//!
//! | tensor | GPTQ | AWQ |
//! |---|---|---|
//! | `qweight` | `[columns / n, rows]` | `[columns, rows / n]`, interleaved |
//! | `qzeros` | `[groups, rows / n]` | the same, interleaved |
//! | `scales` | `[groups, rows]` | the same |
//! | `g_idx` | `[columns]`, or absent | absent |

use everyarch_backend_api::{DType, Error, ErrorKind, Result};
use safetensors::Dtype;

use super::Grouping;
use super::settings::{Method, PackedFormat};
use super::tensor::{DAMAGED, Tensor};

const WORDS: [Dtype; 2] = [Dtype::I32, Dtype::U32];
/// No config has wider matrices, and a file's shapes size what is allocated here.
pub(super) const MAX_COLUMNS: usize = 1 << 22;

#[derive(Debug)]
pub(super) struct PackedMatrix {
    pub(super) method: Method,
    pub(super) rows: usize,
    pub(super) grouping: Grouping,
    pub(super) codes: Tensor,
    pub(super) zeros: Tensor,
    pub(super) scales: Tensor,
    pub(super) scale_type: DType,
}

impl PackedMatrix {
    /// `take` gives the module's tensor with a suffix.
    pub(super) fn new(
        module: &str,
        format: &PackedFormat,
        mut take: impl FnMut(&str) -> Option<Tensor>,
    ) -> Result<Self> {
        let mut matrix = |suffix: &str| {
            let missing = format!("the packed module {module:?} has no {suffix}");
            let tensor = take(suffix).ok_or_else(|| Error::new(ErrorKind::Weights, missing).help(DAMAGED))?;
            match tensor.shape[..] {
                [rows @ 1..=MAX_COLUMNS, columns @ 1..=MAX_COLUMNS] => Ok((tensor, [rows, columns])),
                _ => Err(tensor.damaged(format!("has the shape {:?}, which is no matrix", tensor.shape))),
            }
        };
        let (codes, [code_rows, _]) = matrix("qweight")?;
        let (zeros, [_, zero_words]) = matrix("qzeros")?;
        let (scales, [groups, rows]) = matrix("scales")?;
        codes.require_dtype(&WORDS)?;
        zeros.require_dtype(&WORDS)?;

        let is_awq = format.method == Method::Awq;
        let words = |bits: usize| (rows * bits).div_ceil(32);
        let widths = if is_awq { &[4][..] } else { &[format.bits, 4, 8] };
        let bits = widths.iter().copied().find(|&bits| words(bits) == zero_words).unwrap_or(format.bits);
        for (tensor, wanted) in
            [(&zeros, [groups, words(bits)]), (&codes, [code_rows, if is_awq { words(bits) } else { rows }])]
        {
            if tensor.shape != wanted {
                let what = format!(
                    "has the shape {:?}, but {format} and its scales make it {wanted:?}",
                    tensor.shape
                );
                return Err(tensor.damaged(what));
            }
        }
        let columns = if is_awq { code_rows } else { code_rows * (32 / bits) };

        let listed = take("g_idx").map(|g_idx| read_groups(&g_idx, columns, groups)).transpose()?.flatten();
        let grouping = match (listed, format.group.filter(|&size| columns.div_ceil(size) == groups)) {
            (Some(ids), _) => Grouping { bits, groups, ids: ids.into() },
            _ if format.act_order && groups > 1 => {
                return Err(codes.damaged("has no g_idx, which desc_act needs"));
            }
            (None, Some(size)) => Grouping::in_order(bits, columns, size),
            _ if columns.is_multiple_of(groups) => Grouping::in_order(bits, columns, columns / groups),
            _ => {
                return Err(
                    scales.damaged(format!("has {groups} groups, which do not fit {columns} columns"))
                );
            }
        };
        Ok(Self {
            method: format.method,
            rows,
            grouping,
            codes,
            zeros,
            scale_type: scales.float_type()?,
            scales,
        })
    }
}

/// Each column's group. Some quantisers write a `g_idx` that is empty, all 0 or all -1 when it has no use.
pub(super) fn read_groups(g_idx: &Tensor, columns: usize, groups: usize) -> Result<Option<Vec<u32>>> {
    if g_idx.bytes() == 0 {
        return Ok(None);
    }
    if g_idx.shape != [columns] {
        return Err(
            g_idx.damaged(format!("has the shape {:?}, but there are {columns} columns", g_idx.shape))
        );
    }
    let ids = g_idx.integers()?;
    if ids.iter().all(|&id| id == -1) {
        return Ok(None);
    }
    if let Some(id) = ids.iter().find(|&id| !(0..groups as i64).contains(id)) {
        return Err(g_idx.damaged(format!("names group {id}, but there are {groups}")));
    }
    Ok(ids.iter().any(|&id| id != 0).then(|| ids.iter().map(|&id| id as u32).collect()))
}
