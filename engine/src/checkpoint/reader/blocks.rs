//! Reads a tensor's rows in large blocks, and lets ranks that each want a part of them share one read.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use everyarch_backend_api::Result;

use crate::checkpoint::tensor::{READ_BYTES, Tensor};

/// How far one rank can fall behind another, in blocks, and still find what that one read.
const SHARED_BLOCKS: usize = 32;

/// Whoever comes first reads it, and the rest wait.
type Block = Arc<OnceLock<Result<Vec<u8>>>>;

/// The latest blocks, by their tensor's name and their first row.
pub(super) struct Blocks {
    latest: Mutex<VecDeque<(String, usize, Block)>>,
    capacity: usize,
}

impl Blocks {
    pub(super) fn new(ranks: usize) -> Self {
        Self { latest: Mutex::default(), capacity: if ranks > 1 { SHARED_BLOCKS } else { 0 } }
    }

    /// A way through the rows of a tensor that has two dimensions, best taken in order.
    pub(super) fn rows<'a>(&'a self, tensor: &'a Tensor) -> Rows<'a> {
        let row_bytes = tensor.bytes() / tensor.shape[0];
        Rows { blocks: self, tensor, row_bytes, block_rows: (READ_BYTES / row_bytes).max(1), current: None }
    }

    fn get(&self, tensor: &Tensor, first: usize) -> Block {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((.., block)) = latest.iter().find(|(name, row, _)| *row == first && *name == tensor.name)
        {
            return block.clone();
        }
        let block = Block::default();
        latest.push_front((tensor.name.clone(), first, block.clone()));
        // A few rows of a transposed tensor take as many reads as a block of them.
        latest.truncate(if tensor.strides.is_some() { SHARED_BLOCKS } else { self.capacity });
        block
    }
}

pub(super) struct Rows<'a> {
    blocks: &'a Blocks,
    tensor: &'a Tensor,
    row_bytes: usize,
    block_rows: usize,
    current: Option<(usize, Block)>,
}

impl Rows<'_> {
    pub(super) fn get(&mut self, row: usize) -> Result<&[u8]> {
        let &mut Self { blocks, tensor, row_bytes, block_rows, .. } = self;
        let first = row - row % block_rows;
        self.current.take_if(|(held, _)| *held != first);
        let (_, block) = self.current.get_or_insert_with(|| (first, blocks.get(tensor, first)));
        let read =
            || tensor.read_range(first * row_bytes..tensor.bytes().min((first + block_rows) * row_bytes));
        let bytes = block.get_or_init(read).as_ref().map_err(Clone::clone)?;
        Ok(&bytes[(row - first) * row_bytes..][..row_bytes])
    }
}
