//! The pool of KV blocks, and how a kernel reaches one layer of it.
//!
//! A layer's keys and values are one page, so that they take one binding. Each region of the [`PoolLayout`] is
//! a tensor with a row for each block. A page's offset is a kernel's argument, not a binding's, so the
//! adapter's alignment for bindings does not apply.

use everyarch_backend_api::{BLOCK_TOKENS, Bytes, KvGroup, KvLayer, PoolLayout, Program, Result, StateGroup};
use wgpu::Buffer;

use crate::feed::{Feed, Section};
use crate::gpu::Gpu;
use crate::kernel::{Kernel, PACK, shader};
use crate::refusals::{rows_that_fit, too_large};
use crate::tensor::{Split, Tensor};

/// The most buffers that a kernel binds besides a region's, the block table included.
const OTHER_BINDINGS: usize = 6;

/// Packs in a key head, and in a value head.
pub(crate) fn head_packs(group: &KvGroup) -> [usize; 2] {
    [group.key_size, group.value_size].map(|size| size.div_ceil(PACK))
}

/// The pool's sizes.
pub(crate) struct PoolPlan {
    layout: PoolLayout,
    regions: Vec<Split>,
    /// Blocks that [`BLOCK_TOKENS`] tokens take in all caches.
    entry_blocks: usize,
}

impl PoolPlan {
    pub(crate) fn new(program: &Program, blocks: usize, part_limit: usize) -> Result<Self> {
        let layout = PoolLayout::new(
            program,
            |group| {
                let packs: usize = head_packs(group).iter().sum();
                [BLOCK_TOKENS * group.kv_heads * packs * PACK * program.dtype().size(), 0]
            },
            StateGroup::head_bytes,
        );
        let regions = layout.regions.iter().map(|&row_bytes| {
            Ok(Split {
                rows: blocks,
                row_bytes,
                part_rows: rows_that_fit("one KV block", row_bytes, part_limit)?,
            })
        });
        let entry_blocks = program.caches().iter().map(|cache| cache.parts).sum();
        Ok(Self { regions: regions.collect::<Result<_>>()?, layout, entry_blocks })
    }

    pub(crate) fn block_bytes(&self) -> Bytes {
        Bytes(self.layout.block_bytes() as u64)
    }

    /// Attention binds all of a region's buffers at once. Too many are refused only here, because callers may
    /// ask for a footprint at more blocks than they will take.
    pub(crate) fn allocate(&self, gpu: &Gpu) -> Result<Pool> {
        let most = gpu.device.limits().max_storage_buffers_per_shader_stage as usize - OTHER_BINDINGS;
        let widest = self.regions.iter().max_by_key(|region| region.row_bytes);
        if let Some(region) = widest.filter(|region| region.parts().len() > most) {
            let blocks = most * region.part_rows;
            let error =
                too_large("one layer's KV cache", region.rows * region.row_bytes, blocks * region.row_bytes);
            return Err(
                error.help(format!("pass --max-total-tokens {}", blocks / self.entry_blocks * BLOCK_TOKENS))
            );
        }
        let regions = self.regions.iter().map(|region| region.allocate(gpu)).collect::<Result<_>>()?;
        Ok(Pool { layout: self.layout.clone(), regions })
    }
}

pub(crate) struct Pool {
    layout: PoolLayout,
    regions: Vec<Tensor>,
}

impl Pool {
    pub(crate) fn layer<'a>(&'a self, program: &Program, feed: &'a Feed, kv: KvLayer) -> LayerCache<'a> {
        let ([page, _], place) = (self.layout.place(kv), program.cache_part(kv));
        let (region, pack_bytes) = (&self.regions[page.region], PACK * program.dtype().size());
        let table = feed.buffer(Section::Table(place.cache.index()));
        LayerCache {
            buffers: [table].into_iter().chain(region.parts.iter().map(|part| &part.buffer)).collect(),
            args: [
                program.caches()[place.cache.index()].parts,
                place.part,
                region.split.part_rows,
                region.split.row_bytes / pack_bytes,
                page.offset / pack_bytes,
            ],
            head_packs: head_packs(program.kv_group(kv)),
        }
    }
}

/// What a kernel needs to find one layer's keys and values.
pub(crate) struct LayerCache<'a> {
    /// The block table, then the region's buffers. They follow the kernel's own bindings.
    pub(crate) buffers: Vec<&'a Buffer>,
    /// `Page` in `include/types.wgsl`.
    pub(crate) args: [usize; 5],
    head_packs: [usize; 2],
}

impl LayerCache<'_> {
    /// Gives `cache_load` to a kernel that has `bindings` of its own.
    pub(crate) fn reader(&self, kernel: Kernel, bindings: usize) -> Kernel {
        let signature = "cache_load(place: Place) -> Pack";
        self.access(kernel, bindings, "read", signature, |element| format!("return {element};"))
    }

    /// The same for `cache_store`.
    pub(crate) fn writer(&self, kernel: Kernel, bindings: usize) -> Kernel {
        let signature = "cache_store(place: Place, value: Pack)";
        self.access(kernel, bindings, "read_write", signature, |element| {
            format!("{element} = value; return;")
        })
    }

    /// WGSL cannot index a list of buffers, so this declares each one and a function that picks among them.
    fn access(
        &self,
        kernel: Kernel,
        bindings: usize,
        mode: &str,
        signature: &str,
        act: impl Fn(&str) -> String,
    ) -> Kernel {
        let count = self.buffers.len() - 1;
        let mut source = format!("@group(0) @binding({bindings}) var<storage> table: array<u32>;\n");
        let mut body = String::new();
        for (buffer, binding) in (0..count).zip(bindings + 1..) {
            source +=
                &format!("@group(0) @binding({binding}) var<storage, {mode}> pool{buffer}: array<Pack>;\n");
            let action = act(&format!("pool{buffer}[place.index]"));
            body += &if buffer + 1 < count {
                format!("if place.buffer == {buffer}u {{ {action} }}\n")
            } else {
                action
            };
        }
        kernel
            .constant("KEY_PACKS", self.head_packs[0])
            .constant("VALUE_PACKS", self.head_packs[1])
            .constant("POOL_BUFFERS", count)
            .include(&format!("{source}fn {signature} {{\n{body}\n}}\n"))
            .include(shader!("include/cache"))
    }
}
