//! Where each tensor lies in a file from `torch.save`: an uncompressed zip archive that holds a pickled
//! dictionary, `data.pkl`, and under `data/` the storages of which its tensors are views.

mod pickle;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt::Display;
use std::io::BufReader;
use std::ops::Range;
use std::sync::Arc;

use everyarch_backend_api::{Error, ErrorKind, Result};
use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use self::pickle::{Fault, Global, Id, Object, Pickle};
use super::json;
use super::shards::{Shard, StoredTensor};

/// Room for about 100,000 tensors.
const MAX_PICKLE: u64 = 16 << 20;
/// An entry that repeats another takes four bytes of a pickle, and a kilobyte here.
const MAX_TENSORS: usize = 100_000;
const MAX_DIMENSIONS: usize = 8;
/// How a file starts that was saved before PyTorch 1.6, or as if it were: a pickled magic number.
const OLD_FORMAT: [u8; 6] = *b"\x80\x02\x8a\x0a\x6c\xfc";

pub(super) fn read(shard: &Arc<Shard>) -> Result<Vec<(String, StoredTensor)>> {
    let archive = Archive::open(shard)?;
    if archive.record("byteorder")?.is_some_and(|order| order != b"little") {
        return Err(unsupported(shard, "is big-endian"));
    }
    let bytes = archive.record("data.pkl")?;
    let bytes = bytes.ok_or_else(|| json::damaged(&shard.path, "is a zip archive, but has no data.pkl"))?;
    let (pickle, root) = Pickle::read(&bytes).map_err(|fault| match fault {
        Fault::Names(name) => {
            let path = shard.path.display();
            let message =
                format!("{path} names {name:?}, which is no part of a plain tensor, and was not run");
            Error::new(ErrorKind::Unsupported, message).help("use a safetensors checkpoint of this model")
        }
        Fault::Malformed(what) => {
            json::damaged(&shard.path, format_args!("is not a pickled dictionary of tensors: {what}"))
        }
    })?;
    let Object::Dict(items) = pickle.get(root) else {
        return Err(unsupported(shard, "is not a dictionary of tensors"));
    };
    if items.len() / 2 > MAX_TENSORS {
        return Err(unsupported(shard, format_args!("has over {MAX_TENSORS} tensors")));
    }
    let tensor = |&[key, value]: &[Id; 2]| {
        let Object::Text(name) = *pickle.get(key) else {
            return Err(unsupported(shard, "has a key that is not text"));
        };
        let view = View::new(&pickle, value);
        let view =
            view.ok_or_else(|| unsupported(shard, format_args!("has {name:?}, which is not a tensor")))?;
        Ok((name.to_owned(), archive.locate(name, view)?))
    };
    items.as_chunks().0.iter().map(tensor).collect()
}

fn unsupported(shard: &Shard, what: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{} {what}", shard.path.display()))
        .help("use a safetensors checkpoint of this model, such as transformers' save_pretrained writes")
}

/// A tensor as PyTorch describes it. Its offset and strides are in elements.
struct View<'a> {
    storage: &'a str,
    dtype: Dtype,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<'a> View<'a> {
    fn new(pickle: &Pickle<'a>, mut id: Id) -> Option<Self> {
        let tuple = |id| match pickle.get(id) {
            Object::Tuple(items) => Some(&items[..]),
            _ => None,
        };
        let count = |id| match *pickle.get(id) {
            Object::Integer(value) => usize::try_from(value).ok(),
            _ => None,
        };
        let counts = |id| {
            let items = tuple(id).filter(|items| items.len() <= MAX_DIMENSIONS)?;
            items.iter().map(|&id| count(id)).collect::<Option<Vec<_>>>()
        };
        if let Object::Call(Global::RebuildParameter, arguments) = *pickle.get(id) {
            id = *tuple(arguments)?.first()?;
        }
        let Object::Call(Global::RebuildTensor, arguments) = *pickle.get(id) else { return None };
        // A seventh argument would mark the values as negated or conjugated.
        let &[storage, offset, shape, strides, _requires_grad, _hooks] = tuple(arguments)? else {
            return None;
        };
        let Object::Persistent(storage) = *pickle.get(storage) else { return None };
        let &[_kind, class, key, _device, _elements] = tuple(storage)? else { return None };
        let (&Object::Global(Global::Storage(dtype)), &Object::Text(storage)) =
            (pickle.get(class), pickle.get(key))
        else {
            return None;
        };
        let view =
            Self { storage, dtype, offset: count(offset)?, shape: counts(shape)?, strides: counts(strides)? };
        (view.shape.len() == view.strides.len()).then_some(view)
    }

    fn is_contiguous(&self) -> bool {
        let mut inner = 1_usize;
        let mut dimensions = self.shape.iter().zip(&self.strides).rev();
        self.shape.contains(&0)
            || dimensions.all(|(&size, &stride)| {
                let follows = size == 1 || stride == inner;
                inner = inner.saturating_mul(size);
                follows
            })
    }

    /// Its bytes in its storage, if it is contiguous.
    fn bytes(&self) -> Option<Range<u64>> {
        // An empty tensor's other sizes are multiplied too.
        self.shape.iter().try_fold(self.dtype.bitsize(), |bits, &size| bits.checked_mul(size.max(1)))?;
        let elements = self.shape.iter().product();
        let byte = |element: usize| (element as u64).checked_mul(self.dtype.bitsize() as u64 / 8);
        Some(byte(self.offset)?..byte(self.offset.checked_add(elements)?)?)
    }
}

struct Archive<'a> {
    shard: &'a Arc<Shard>,
    /// Each record's bytes in the file, by its name inside the archive's one folder.
    records: HashMap<String, Range<u64>>,
}

impl<'a> Archive<'a> {
    fn open(shard: &'a Arc<Shard>) -> Result<Self> {
        let mut start = [0; OLD_FORMAT.len()];
        shard.require_size(start.len() as u64)?;
        shard.read(0, &mut start)?;
        if start == OLD_FORMAT {
            return Err(unsupported(shard, "is in the format of PyTorch before 1.6"));
        }
        if !start.starts_with(b"PK\x03\x04") {
            return Err(json::damaged(&shard.path, "is not a PyTorch file"));
        }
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

    fn locate(&self, name: &str, view: View<'_>) -> Result<StoredTensor> {
        if !view.is_contiguous() {
            let what =
                format_args!("has {name:?} with the strides {:?}, which is not row-major", view.strides);
            return Err(unsupported(self.shard, what));
        }
        let storage = self.records.get(&format!("data/{}", view.storage));
        let (storage, bytes) = storage
            .zip(view.bytes())
            .filter(|(storage, bytes)| bytes.end <= storage.end - storage.start)
            .ok_or_else(|| json::damaged(&self.shard.path, format_args!("lacks the values of {name:?}")))?;
        let offset = storage.start + bytes.start;
        Ok(StoredTensor { shard: self.shard.clone(), offset, dtype: view.dtype, shape: view.shape })
    }
}
