//! Where each tensor lies in a safetensors file.

use std::sync::Arc;

use everyarch_backend_api::Result;
use safetensors::tensor::Metadata;

use super::json;
use super::shards::Shard;
use super::tensor::Tensor;

/// The format's own bound on a header.
const MAX_HEADER: u64 = 100_000_000;

pub(super) fn read(shard: &Arc<Shard>) -> Result<Vec<Tensor>> {
    let mut length = [0; 8];
    shard.require_size(8)?;
    shard.read(0, &mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER {
        return Err(json::damaged(&shard.path, "is not a safetensors file"));
    }
    let data = 8 + length;
    shard.require_size(data)?;
    let mut header = vec![0; length as usize];
    shard.read(8, &mut header)?;
    // Parsing checks that the tensors tile the data, and that each has the size of its shape.
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| json::damaged(&shard.path, format_args!("has a damaged header: {error}")))?;
    shard.require_size(data.saturating_add(metadata.data_len() as u64))?;

    let tensors = metadata.tensors().into_iter().map(|(name, info)| Tensor {
        name,
        shard: shard.clone(),
        offset: data + info.data_offsets.0 as u64,
        dtype: info.dtype,
        shape: info.shape.clone(),
        strides: None,
    });
    Ok(tensors.collect())
}
