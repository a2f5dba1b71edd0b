//! Hands out a program's device memory, or only plans it, and adds up its footprint either way.

use std::sync::Arc;

use bytemuck::Pod;
use everyarch_backend_api::{Bytes, Footprint, Limits, Precision, Program, Result, Shape};

use crate::abi::stride_of;
use crate::device::{Allocation, DevicePointer, Stream};
use crate::upload::spare_blocks;
use crate::weights::Stored;

/// Drivers map device memory in pages of this size, so a large allocation may waste up to one.
const PAGE: usize = 2 << 20;

/// What drivers take for graphs and launch queues once steps run.
const DRIVER_RESERVE: Bytes = Bytes(128 << 20);

pub(crate) fn row_bytes(shape: Shape) -> usize {
    stride_of(shape.width) * if shape.precision == Precision::Full { 4 } else { 2 }
}

fn mapped(bytes: usize) -> Bytes {
    let unit = if bytes > PAGE / 2 { PAGE } else { 512 };
    Bytes(bytes.checked_next_multiple_of(unit).unwrap_or(bytes) as u64)
}

pub(crate) struct Allocator {
    /// `None` while memory is only planned.
    pub(crate) stream: Option<Arc<Stream>>,
    pub(crate) footprint: Footprint,
    pub(crate) largest: Bytes,
    blocks: usize,
    spare_blocks: usize,
    tables: Vec<Allocation>,
}

impl Allocator {
    pub(super) fn new(stream: Option<&Arc<Stream>>, program: &Program, limits: &Limits) -> Self {
        Self {
            stream: stream.cloned(),
            footprint: Footprint { weights: Bytes(0), scratch: DRIVER_RESERVE, block: Bytes(0) },
            largest: Bytes(0),
            blocks: limits.blocks,
            spare_blocks: spare_blocks(program.caches()),
            tables: vec![],
        }
    }

    fn allocate(&mut self, bytes: usize) -> Result<Allocation> {
        self.largest = self.largest.max(Bytes(bytes as u64));
        self.stream.as_ref().map_or(Ok(Allocation::planned(bytes)), |stream| Allocation::new(stream, bytes))
    }

    /// Counts memory that another will allocate.
    pub(crate) fn reserve(&mut self, bytes: Bytes) {
        self.footprint.scratch = self.footprint.scratch + bytes;
    }

    /// Memory that is written before it is read.
    pub(crate) fn scratch(&mut self, bytes: usize) -> Result<Allocation> {
        self.reserve(mapped(bytes));
        self.allocate(bytes)
    }

    pub(crate) fn zeroed(&mut self, bytes: usize) -> Result<Allocation> {
        let allocation = self.scratch(bytes)?;
        self.stream.iter().try_for_each(|_| allocation.fill(0, 0, bytes))?;
        Ok(allocation)
    }

    /// `length` constants that last as long as the program. `make` is not called while memory is only planned.
    pub(crate) fn table<T: Pod>(
        &mut self,
        length: usize,
        make: impl FnOnce() -> Vec<T>,
    ) -> Result<DevicePointer> {
        let table = self.scratch(length * size_of::<T>())?;
        if self.stream.is_some() {
            table.write(bytemuck::cast_slice(&make()))?;
        }
        let pointer = table.pointer();
        self.tables.push(table);
        Ok(pointer)
    }

    /// A region of the pool, with `bytes` for each block. The [spare blocks](spare_blocks) come last.
    pub(crate) fn pool_region(&mut self, bytes: usize) -> Result<Allocation> {
        self.footprint.block = self.footprint.block + Bytes(bytes as u64);
        self.reserve(Bytes(bytes as u64) * self.spare_blocks + Bytes(PAGE as u64));
        self.allocate((self.blocks + self.spare_blocks).saturating_mul(bytes))
    }
}

/// The memory that a program itself names.
pub(crate) struct Storage {
    pub(crate) weights: Vec<Allocation>,
    pub(crate) buffers: Vec<Allocation>,
    /// Of each buffer.
    row_bytes: Vec<usize>,
}

impl Storage {
    pub(super) fn new(allocator: &mut Allocator, program: &Program, limits: &Limits) -> Result<Self> {
        let sizes = || program.weights().map(|(_, weight)| Stored::of(weight, program.dtype()).bytes());
        allocator.footprint.weights = sizes().map(mapped).sum();
        let weights = sizes().map(|bytes| allocator.allocate(bytes)).collect::<Result<_>>()?;
        let buffer = |&shape: &Shape| {
            let (bytes, is_padded) =
                (limits.rows(shape.rows) * row_bytes(shape), stride_of(shape.width) != shape.width);
            if is_padded { allocator.zeroed(bytes) } else { allocator.scratch(bytes) }
        };
        let buffers = program.buffers().iter().map(buffer).collect::<Result<_>>()?;
        Ok(Self { weights, buffers, row_bytes: program.buffers().iter().copied().map(row_bytes).collect() })
    }

    /// Of the buffer whose first row has this address.
    pub(super) fn row_bytes_at(&self, address: DevicePointer) -> usize {
        let mut rows = self.buffers.iter().map(Allocation::pointer).zip(&self.row_bytes);
        let found = rows.find(|&(first, &bytes)| (first.0..first.plus(bytes).0).contains(&address.0));
        *found.expect("the address is of a value").1
    }
}
