//! The format of PyTorch before 1.6: three pickles that describe the format, the dictionary, the list of
//! its storages' keys, and then each storage after its length.

use std::collections::HashMap;
use std::sync::Arc;

use everyarch_backend_api::Result;

use super::pickle::Object;
use super::{MAX_PICKLE, locate, unpickle, views};
use crate::checkpoint::json;
use crate::checkpoint::shards::Shard;
use crate::checkpoint::tensor::Tensor;

/// The first pickle's opcode and number.
const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub(super) fn starts_with(start: &[u8]) -> bool {
    start.windows(MAGIC.len()).any(|bytes| bytes == MAGIC)
}

pub(super) fn read(shard: &Arc<Shard>) -> Result<Vec<Tensor>> {
    let mut start = vec![0; shard.size.min(MAX_PICKLE) as usize];
    shard.read(0, &mut start)?;
    let mut unread = &start[..];
    // PyTorch writes little-endian values whatever these say of the machine.
    for _ in 0..3 {
        unpickle(shard, &mut unread)?;
    }
    let (pickle, root) = unpickle(shard, &mut unread)?;
    let views = views(shard, &pickle, root)?;
    let widths: HashMap<_, _> = views.iter().map(|(_, view)| (view.storage, view.width())).collect();

    let unlisted = || json::damaged(&shard.path, "does not list the storages of its tensors");
    let (list, root) = unpickle(shard, &mut unread)?;
    let Object::List(keys) = list.get(root) else { return Err(unlisted()) };
    let (mut storages, mut end) = (HashMap::new(), (start.len() - unread.len()) as u64);
    for &key in keys {
        let Object::Text(key) = *list.get(key) else { return Err(unlisted()) };
        let width = widths.get(key).ok_or_else(unlisted)?;
        let (mut count, first) = ([0; 8], end + 8);
        shard.require_size(first)?;
        shard.read(end, &mut count)?;
        end = first.saturating_add(u64::from_le_bytes(count).saturating_mul(*width as u64));
        shard.require_size(end)?;
        storages.insert(key, first..end);
    }
    locate(shard, views, |key| storages.get(key).cloned())
}
