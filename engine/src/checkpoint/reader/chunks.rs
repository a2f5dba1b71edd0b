//! Reads a tensor's rows in large chunks, and lets ranks that each want a part of them share one read.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use everyarch_backend_api::Result;

use crate::checkpoint::tensor::{READ_BYTES, Tensor};

/// How far one rank can fall behind another, in chunks, and still find what that one read.
const SHARED_CHUNKS: usize = 32;

/// Whoever comes first reads it, and the rest wait.
type Chunk = Arc<OnceLock<Result<Vec<u8>>>>;

/// The latest chunks, by their tensor's name and their first row.
pub(super) struct Chunks {
    latest: Mutex<VecDeque<(String, usize, Chunk)>>,
    capacity: usize,
}

impl Chunks {
    pub(super) fn new(ranks: usize) -> Self {
        Self { latest: Mutex::default(), capacity: if ranks > 1 { SHARED_CHUNKS } else { 0 } }
    }

    pub(super) fn are_shared(&self) -> bool {
        self.capacity > 0
    }

    /// A way through the rows of a tensor that has two dimensions, best taken in order.
    pub(super) fn rows<'a>(&'a self, tensor: &'a Tensor) -> Rows<'a> {
        let row_bytes = tensor.row_bytes();
        Rows { chunks: self, tensor, row_bytes, chunk_rows: (READ_BYTES / row_bytes).max(1), current: None }
    }

    fn get(&self, tensor: &Tensor, first: usize) -> Chunk {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((.., chunk)) = latest.iter().find(|(name, row, _)| *row == first && *name == tensor.name)
        {
            return chunk.clone();
        }
        let chunk = Chunk::default();
        latest.push_front((tensor.name.clone(), first, chunk.clone()));
        // A few rows of a transposed tensor take as many reads as a chunk of them.
        latest.truncate(if tensor.strides.is_some() { SHARED_CHUNKS } else { self.capacity });
        chunk
    }
}

pub(super) struct Rows<'a> {
    chunks: &'a Chunks,
    tensor: &'a Tensor,
    row_bytes: usize,
    chunk_rows: usize,
    current: Option<(usize, Chunk)>,
}

impl Rows<'_> {
    pub(super) fn get(&mut self, row: usize) -> Result<&[u8]> {
        let &mut Self { chunks, tensor, row_bytes, chunk_rows, .. } = self;
        let first = row - row % chunk_rows;
        self.current.take_if(|(held, _)| *held != first);
        let (_, chunk) = self.current.get_or_insert_with(|| (first, chunks.get(tensor, first)));
        let read =
            || tensor.read_range(first * row_bytes..tensor.bytes().min((first + chunk_rows) * row_bytes));
        let bytes = chunk.get_or_init(read).as_ref().map_err(Clone::clone)?;
        Ok(&bytes[(row - first) * row_bytes..][..row_bytes])
    }
}
