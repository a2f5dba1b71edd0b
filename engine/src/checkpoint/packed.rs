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
use super::quantization::{Method, PackedFormat};
use super::tensor::Tensor;

const DAMAGED: &str = "download the model again, and check that its quantisation settings belong to it";
/// No config has wider matrices, and a file's shapes size what is allocated here.
const MAX_COLUMNS: usize = 1 << 22;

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
                _ => Err(damaged(&tensor, format!("has the shape {:?}, which is no matrix", tensor.shape))),
            }
        };
        let (codes, [code_rows, _]) = matrix("qweight")?;
        let (zeros, [_, zero_words]) = matrix("qzeros")?;
        let (scales, [groups, rows]) = matrix("scales")?;
        require_words(&codes)?;
        require_words(&zeros)?;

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
                return Err(damaged(tensor, what));
            }
        }
        let columns = if is_awq { code_rows } else { code_rows * (32 / bits) };

        let listed = take("g_idx").map(|g_idx| read_groups(&g_idx, columns, groups)).transpose()?.flatten();
        let grouping = match (listed, format.group.filter(|&size| columns.div_ceil(size) == groups)) {
            (Some(ids), _) => Grouping { bits, groups, ids: ids.into() },
            _ if format.act_order && groups > 1 => {
                return Err(damaged(&codes, "has no g_idx, which desc_act needs".into()));
            }
            (None, Some(size)) => Grouping::in_order(bits, columns, size),
            _ if columns.is_multiple_of(groups) => Grouping::in_order(bits, columns, columns / groups),
            _ => {
                return Err(damaged(
                    &scales,
                    format!("has {groups} groups, which do not fit {columns} columns"),
                ));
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

    pub(super) fn require_shape(&self, shape: [usize; 2]) -> Result<()> {
        let own = [self.rows, self.grouping.ids.len()];
        if own == shape { Ok(()) } else { Err(self.codes.misshapen(&own, &shape)) }
    }
}

pub(super) fn damaged(tensor: &Tensor, what: String) -> Error {
    tensor.error(ErrorKind::Weights, what).help(DAMAGED)
}

fn require_words(tensor: &Tensor) -> Result<()> {
    match tensor.dtype {
        Dtype::I32 | Dtype::U32 => Ok(()),
        other => Err(damaged(tensor, format!("is {other:?}, but must be I32"))),
    }
}

/// Each column's group. Some quantisers write a `g_idx` that is empty or all zero when it has no use.
fn read_groups(g_idx: &Tensor, columns: usize, groups: usize) -> Result<Option<Vec<u32>>> {
    if g_idx.bytes() == 0 {
        return Ok(None);
    }
    if g_idx.shape != [columns] {
        return Err(damaged(
            g_idx,
            format!("has the shape {:?}, but there are {columns} columns", g_idx.shape),
        ));
    }
    let bytes = g_idx.read_range(0..g_idx.bytes())?;
    let ids: Vec<i64> = match g_idx.dtype {
        Dtype::I64 => bytes.as_chunks().0.iter().map(|&id| i64::from_le_bytes(id)).collect(),
        _ => {
            require_words(g_idx)?;
            bytes.as_chunks().0.iter().map(|&id| i32::from_le_bytes(id).into()).collect()
        }
    };
    if let Some(id) = ids.iter().find(|&id| !(0..groups as i64).contains(id)) {
        return Err(damaged(g_idx, format!("names group {id}, but there are {groups}")));
    }
    Ok(ids.iter().any(|&id| id != 0).then(|| ids.iter().map(|&id| id as u32).collect()))
}
