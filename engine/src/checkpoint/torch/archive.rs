//! The format of PyTorch 1.6 and later: an uncompressed zip archive that holds the dictionary, `data.pkl`,
//! and its storages under `data/`.

use std::collections::HashMap;
use std::io::BufReader;
use std::ops::Range;
use std::sync::Arc;

use everyarch_backend_api::Result;
use zip::{CompressionMethod, ZipArchive};

use super::{MAX_PICKLE, locate, unpickle, unsupported, views};
use crate::checkpoint::json;
use crate::checkpoint::shards::Shard;
use crate::checkpoint::tensor::Tensor;

pub(super) fn read(shard: &Arc<Shard>) -> Result<Vec<Tensor>> {
    let archive = Archive::open(shard)?;
    if archive.record("byteorder")?.is_some_and(|order| order != b"little") {
        return Err(unsupported(shard, "is big-endian"));
    }
    let bytes = archive.record("data.pkl")?;
    let bytes = bytes.ok_or_else(|| json::damaged(&shard.path, "is a zip archive, but has no data.pkl"))?;
    let (pickle, root) = unpickle(shard, &mut &bytes[..])?;
    locate(shard, views(shard, &pickle, root)?, |key| archive.records.get(&format!("data/{key}")).cloned())
}

struct Archive<'a> {
    shard: &'a Arc<Shard>,
    /// Each record's bytes in the file, by its name inside the archive's one folder.
    records: HashMap<String, Range<u64>>,
}

impl<'a> Archive<'a> {
    fn open(shard: &'a Arc<Shard>) -> Result<Self> {
        let damaged = |error| json::damaged(&shard.path, format_args!("is cut short or damaged: {error}"));
        let mut zip = ZipArchive::new(BufReader::new(&shard.file)).map_err(damaged)?;
        let mut records = HashMap::new();
        for index in 0..zip.len() {
            let record = zip.by_index_raw(index).map_err(damaged)?;
            if record.compression() != CompressionMethod::Stored || record.encrypted() {
                return Err(unsupported(shard, "is compressed or encrypted, as torch.save never writes it"));
            }
            let start = record.data_start().expect("opening a record finds its data");
            let end = start.saturating_add(record.size());
            shard.require_size(end)?;
            if let Some((_folder, name)) = record.name().map_err(damaged)?.split_once('/') {
                records.insert(name.to_owned(), start..end);
            }
        }
        Ok(Self { shard, records })
    }

    /// The contents of a record that is not a storage.
    fn record(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(&Range { start, end }) = self.records.get(name) else { return Ok(None) };
        if end - start > MAX_PICKLE {
            return Err(unsupported(self.shard, format_args!("has a {name} of over {MAX_PICKLE} bytes")));
        }
        let mut bytes = vec![0; (end - start) as usize];
        self.shard.read(start, &mut bytes)?;
        Ok(Some(bytes))
    }
}
