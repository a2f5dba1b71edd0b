//! The tensors of a file, or of the parts of a split one, each checked to lie where its type and shape say.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use everyarch_backend_api::{DType, Error, ErrorKind, Result};
use safetensors::Dtype;
use serde_json::Value;

use super::header::{Entry, Header, quoted};
use super::types::{Elements, TYPES, Type};
use crate::checkpoint::json::damaged;
use crate::checkpoint::shards::Shard;

const ALIGNMENT: &str = "general.alignment";
/// More than any disk holds, and little enough that sums of sizes cannot overflow.
const MAX_BYTES: u64 = 1 << 46;

#[derive(Debug)]
pub(super) struct Listed {
    pub(super) shard: Arc<Shard>,
    /// From the start of the file.
    pub(super) offset: u64,
    pub(super) kind: &'static Type,
    /// Outermost first. The innermost is a whole number of blocks.
    pub(super) shape: Vec<usize>,
    pub(super) bytes: u64,
}

/// By their names in the files.
#[derive(Debug, Default)]
pub(super) struct Listing(pub(super) BTreeMap<String, Listed>);

impl Listing {
    /// Adds the tensors of a file. Unless it `is_whole`, no more than its header has been downloaded.
    pub(super) fn add(&mut self, path: &Path, header: &Header, is_whole: bool) -> Result<()> {
        let shard = Arc::new(Shard::open(path)?);
        let alignment = header.fields.get(ALIGNMENT).map_or(Some(32), Value::as_u64);
        let alignment = alignment.filter(|bytes| bytes.is_power_of_two() && *bytes <= 1 << 30);
        let alignment = alignment.ok_or_else(|| damaged(path, format_args!("has a damaged {ALIGNMENT}")))?;
        let (data, mut end) = (header.length.next_multiple_of(alignment), header.length);

        let mut entries = Vec::from_iter(&header.tensors);
        entries.sort_by_key(|entry| entry.offset);
        let kinds = entries.iter().map(|entry| kind_of(entry, path)).collect::<Result<Vec<_>>>()?;
        for (entry, kind) in entries.into_iter().zip(kinds) {
            let wrong =
                |what: &str| damaged(path, format_args!("is damaged: {} {what}", quoted(&entry.name)));
            let bytes = size(entry, kind)
                .ok_or_else(|| wrong(&format!("cannot be {} with the shape {:?}", kind.name, entry.shape)))?;
            // Only this shows a tensor that is labelled with another type than its own.
            let offset = end.next_multiple_of(alignment);
            if entry.offset != offset - data {
                return Err(wrong("does not start where the type and shape of the tensor before it say"));
            }
            end = offset + bytes;
            let shape = entry.shape.iter().map(|&size| size as usize).collect();
            let listed = Listed { shard: shard.clone(), offset, kind, shape, bytes };
            if self.0.insert(entry.name.clone(), listed).is_some() {
                return Err(wrong("is listed twice"));
            }
        }
        if !is_whole {
            return Ok(());
        }
        if shard.size > end.next_multiple_of(alignment) {
            let what = format_args!("is damaged: it has {} bytes, but its tensors end at {end}", shard.size);
            return Err(damaged(path, what));
        }
        shard.require_size(end)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The types that it has, from the one with the most bytes.
    pub(super) fn types(&self) -> impl Iterator<Item = &'static Type> {
        let bytes =
            |kind: &Type| self.0.values().filter(|it| it.kind == kind).map(|it| u128::from(it.bytes)).sum();
        let mut types: Vec<(u128, _)> = TYPES.iter().map(|kind| (bytes(kind), kind)).collect();
        types.sort_by_key(|&(bytes, _)| Reverse(bytes));
        types.into_iter().filter(|&(bytes, _)| bytes > 0).map(|(_, kind)| kind)
    }

    /// The format of most of the bytes, if it is of 16 bits.
    pub(super) fn dtype(&self) -> Option<DType> {
        match self.types().next()?.elements {
            Elements::Floats(Dtype::F16) => Some(DType::F16),
            Elements::Floats(Dtype::BF16) => Some(DType::BF16),
            _ => None,
        }
    }
}

impl Listed {
    /// The values of a short vector in f32.
    pub(super) fn floats(&self, name: &str) -> Result<Vec<f32>> {
        if self.kind.elements != Elements::Floats(Dtype::F32) || self.bytes > 1 << 16 {
            return Err(damaged(
                &self.shard.path,
                format_args!("is damaged: {name} is not a short F32 vector"),
            ));
        }
        let mut values = vec![0f32; self.bytes as usize / size_of::<f32>()];
        self.shard.read(self.offset, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }
}

fn kind_of(entry: &Entry, path: &Path) -> Result<&'static Type> {
    Type::numbered(entry.kind).map_err(|kind| {
        let message =
            format!("{} in {} is {kind}, which is not supported", quoted(&entry.name), path.display());
        let known = Vec::from_iter(TYPES.iter().map(|kind| kind.name)).join(", ");
        Error::new(ErrorKind::Unsupported, message).help(format!(
            "use another file of the model, such as Q4_K_M. The types that are read are {known}"
        ))
    })
}

/// In bytes, unless no tensor of the type can have the shape.
fn size(entry: &Entry, kind: &Type) -> Option<u64> {
    let (columns, outer) = entry.shape.split_last()?;
    let blocks = columns.is_multiple_of(kind.columns as u64).then_some(columns / kind.columns as u64)?;
    let bytes =
        outer.iter().chain([&blocks]).try_fold(kind.bytes as u64, |bytes, &size| bytes.checked_mul(size));
    bytes.filter(|bytes| (1..MAX_BYTES).contains(bytes))
}
