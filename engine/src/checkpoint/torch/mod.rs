//! Where each tensor lies in a file from `torch.save`. Both of its formats hold a pickled dictionary of
//! tensors, and the storages of which those are views.

mod archive;
mod legacy;
mod pickle;
mod strides;
#[cfg(test)]
mod tests;
mod view;

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use everyarch_backend_api::{Error, ErrorKind, Result};

use self::pickle::{Fault, Id, Object, Pickle};
pub(super) use self::strides::gather;
use self::view::View;
use super::json;
use super::shards::Shard;
use super::tensor::Tensor;

/// Room for about 100,000 tensors.
const MAX_PICKLE: u64 = 16 << 20;
/// An entry that repeats another takes four bytes of a pickle, and a kilobyte here.
const MAX_TENSORS: usize = 100_000;
/// With a stride of 0, a few bytes can stand for terabytes. A tensor may have this many, or as many as its file.
const MAX_EXPANDED: u64 = 1 << 20;

pub(super) fn read(shard: &Arc<Shard>) -> Result<Vec<Tensor>> {
    let mut start = vec![0; shard.size.min(32) as usize];
    shard.read(0, &mut start)?;
    if start.starts_with(b"PK\x03\x04") {
        archive::read(shard)
    } else if legacy::starts_with(&start) {
        legacy::read(shard)
    } else {
        shard.require_size(32)?;
        Err(json::damaged(&shard.path, "is not a PyTorch file"))
    }
}

/// Takes one pickle from the start of `bytes`.
fn unpickle<'a>(shard: &Shard, bytes: &mut &'a [u8]) -> Result<(Pickle<'a>, Id)> {
    Pickle::read(bytes).map_err(|fault| match fault {
        Fault::Names(name) => {
            let path = shard.path.display();
            let message =
                format!("{path} names {name:?}, which is no part of a plain tensor, and was not run");
            Error::new(ErrorKind::Unsupported, message).help("use a safetensors checkpoint of this model")
        }
        Fault::Malformed(what) => {
            json::damaged(&shard.path, format_args!("is not a pickled dictionary of tensors: {what}"))
        }
    })
}

fn views<'a>(shard: &Shard, pickle: &Pickle<'a>, root: Id) -> Result<Vec<(&'a str, View<'a>)>> {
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
        let view = View::new(pickle, value);
        let view =
            view.ok_or_else(|| unsupported(shard, format_args!("has {name:?}, which is not a tensor")))?;
        Ok((name, view))
    };
    items.as_chunks().0.iter().map(tensor).collect()
}

/// `storage` gives the bytes of the file that have a key.
fn locate(
    shard: &Arc<Shard>,
    views: Vec<(&str, View<'_>)>,
    storage: impl Fn(&str) -> Option<Range<u64>>,
) -> Result<Vec<Tensor>> {
    let tensor = |(name, view): (&str, View<'_>)| {
        let (storage, bytes) = storage(view.storage)
            .zip(view.bytes())
            .filter(|(storage, bytes)| bytes.end <= storage.end - storage.start)
            .ok_or_else(|| json::damaged(&shard.path, format_args!("lacks the values of {name:?}")))?;
        if (view.shape.iter().product::<usize>() * view.width()) as u64 > shard.size.max(MAX_EXPANDED) {
            return Err(unsupported(shard, format_args!("has {name:?}, which is larger than the file")));
        }
        let (offset, strides) = (storage.start + bytes.start, (!view.is_row_major()).then_some(view.strides));
        let (shard, dtype, shape) = (shard.clone(), view.dtype, view.shape);
        Ok(Tensor { name: name.to_owned(), shard, offset, dtype, shape, strides })
    };
    views.into_iter().map(tensor).collect()
}

fn unsupported(shard: &Shard, what: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{} {what}", shard.path.display()))
        .help("use a safetensors checkpoint of this model, such as transformers' save_pretrained writes")
}
