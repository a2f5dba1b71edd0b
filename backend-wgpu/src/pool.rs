//! The pool of blocks, and how a kernel reaches one layer of it.
//!
//! A layer's keys and values are one page, so that they take one binding. Each region of the [`PoolLayout`] is
//! a tensor with a row for each block. A page's offset is a kernel's argument, not a binding's, so the
//! adapter's alignment for bindings does not apply.

use std::collections::BTreeMap;

use everyarch_backend_api::{
    BLOCK_TOKENS, Bytes, CacheKind, CachePart, DType, KvFormat, KvGroup, KvLayer, PagePlace, PoolLayout,
    Program, Result, StateGroup, StateLayer,
};
use wgpu::Buffer;

use crate::feed::{Feed, Section};
use crate::gpu::Gpu;
use crate::kernel::{Kernel, PACK, QUAD, shader};
use crate::refusals::too_large;
use crate::tensor::{Split, Tensor};

/// The most buffers that a kernel binds besides a region's, the block table included.
const OTHER_BINDINGS: usize = 6;
/// What a cache in the model's format has in place of the scales of `formats/int8.wgsl`.
const UNSCALED: &str = "fn cache_scales(head: Place, position: u32) -> vec2f { return vec2f(1.0); }\n";

/// Packs in a key head, and in a value head.
pub(crate) fn head_packs(group: &KvGroup) -> [usize; 2] {
    [group.key_size, group.value_size].map(|size| size.div_ceil(PACK))
}

/// Packs that a token takes in one KV head, as `include/cache.wgsl` lays them out.
fn token_packs(group: &KvGroup) -> usize {
    head_packs(group).iter().sum::<usize>() + usize::from(group.format == KvFormat::Int8)
}

fn pack_bytes(group: &KvGroup, dtype: DType) -> usize {
    PACK * if group.format == KvFormat::Int8 { 1 } else { dtype.size() }
}

/// One head's page, as `include/state.wgsl` lays it out. Keys and values that follow it stay aligned.
fn state_bytes(&StateGroup { key_size, value_size, .. }: &StateGroup) -> usize {
    let quads = key_size.div_ceil(QUAD) * value_size + 2 * key_size + value_size;
    (quads * QUAD).next_multiple_of(PACK) * size_of::<f32>()
}

/// The pool's sizes.
pub(crate) struct PoolPlan {
    layout: PoolLayout,
    regions: Vec<Split>,
    /// Blocks that [`BLOCK_TOKENS`] tokens take in all caches of keys and values.
    entry_blocks: usize,
}

impl PoolPlan {
    pub(crate) fn new(program: &Program, blocks: usize, part_limit: usize) -> Result<Self> {
        let layout = PoolLayout::new(
            program,
            |group| {
                [BLOCK_TOKENS * group.kv_heads * token_packs(group) * pack_bytes(group, program.dtype()), 0]
            },
            state_bytes,
        );
        let regions = layout.regions.iter().map(|&row| Split::new("one KV block", blocks, row, part_limit));
        let caches = program.caches().iter().filter(|cache| cache.kind != CacheKind::State);
        let entry_blocks = caches.map(|cache| cache.parts).sum::<usize>().max(1);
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
    /// The block table, then a region's buffers. They follow a kernel's own bindings.
    fn buffers<'a>(&'a self, feed: &'a Feed, part: CachePart, region: usize) -> Vec<&'a Buffer> {
        let table = feed.buffer(Section::Table(part.cache.index()));
        [table].into_iter().chain(self.regions[region].parts.iter().map(|part| &part.buffer)).collect()
    }

    /// `Page` in `include/types.wgsl`.
    fn page(&self, program: &Program, part: CachePart, place: PagePlace, pack_bytes: usize) -> [usize; 5] {
        let Split { part_rows, row_bytes, .. } = self.regions[place.region].split;
        let entry_blocks = program.caches()[part.cache.index()].parts;
        [entry_blocks, part.part, part_rows, row_bytes / pack_bytes, place.offset / pack_bytes]
    }

    pub(crate) fn layer<'a>(&'a self, program: &'a Program, feed: &'a Feed, kv: KvLayer) -> LayerCache<'a> {
        let ([place, _], part) = (self.layout.place(kv), program.cache_part(kv));
        let (group, dtype) = (program.kv_group(kv), program.dtype());
        LayerCache {
            buffers: self.buffers(feed, part, place.region),
            args: self.page(program, part, place, pack_bytes(group, dtype)),
            group,
            dtype,
        }
    }

    /// A recurrent layer's heads, by region.
    pub(crate) fn state<'a>(
        &'a self,
        gpu: &Gpu,
        program: &Program,
        feed: &'a Feed,
        layer: StateLayer,
    ) -> Result<Vec<StateRegion<'a>>> {
        let mut regions = BTreeMap::<usize, (usize, Vec<u32>)>::new();
        for head in 0..program.state().map_or(0, |group| group.value_heads) {
            let place = self.layout.state_place(layer, head);
            let page = self.page(program, program.state_part(layer, head), place, size_of::<[f32; QUAD]>());
            let (count, words) = regions.entry(place.region).or_default();
            *count += 1;
            words.extend([head].into_iter().chain(page).map(|word| word as u32));
        }
        let regions = regions.into_iter().map(|(region, (count, words))| {
            let buffers = self.buffers(feed, program.state_part(layer, 0), region);
            Ok(StateRegion { buffers, heads: gpu.constants(&words)?, count })
        });
        regions.collect()
    }
}

/// WGSL cannot index a list of buffers, so this declares the table and each buffer after a kernel's own `bindings`,
/// and functions that pick among them: `cache_load`, and if it `writes`, `cache_store`.
fn with_region(kernel: Kernel, bindings: usize, buffers: &[&Buffer], element: &str, writes: bool) -> Kernel {
    let (count, mode) = (buffers.len() - 1, if writes { "read_write" } else { "read" });
    let mut source = format!("@group(0) @binding({bindings}) var<storage> table: array<u32>;\n");
    for (buffer, binding) in (0..count).zip(bindings + 1..) {
        source +=
            &format!("@group(0) @binding({binding}) var<storage, {mode}> pool{buffer}: array<{element}>;\n");
    }
    let pick = |before: &str, after: &str| -> String {
        let act = |buffer| format!("{before}pool{buffer}[place.index]{after}");
        let cases =
            (0..count - 1).map(|buffer| format!("if place.buffer == {buffer}u {{ {} }}\n", act(buffer)));
        cases.chain([act(count - 1)]).collect()
    };
    source += &format!("fn cache_load(place: Place) -> {element} {{\n{}\n}}\n", pick("return ", ";"));
    if writes {
        source += &format!(
            "fn cache_store(place: Place, value: {element}) {{\n{}\n}}\n",
            pick("", " = value; return;")
        );
    }
    kernel.constant("POOL_BUFFERS", count).include(&source).include(shader!("include/pool"))
}

/// What a kernel needs to find one layer's keys and values.
pub(crate) struct LayerCache<'a> {
    /// They follow the kernel's own bindings.
    pub(crate) buffers: Vec<&'a Buffer>,
    /// `Page` in `include/types.wgsl`.
    pub(crate) args: [usize; 5],
    group: &'a KvGroup,
    dtype: DType,
}

impl LayerCache<'_> {
    /// Gives `cache_load`, `cache_scales` and the format of a `Pack` to a kernel that has `bindings` of its own.
    pub(crate) fn reader(&self, kernel: Kernel, bindings: usize) -> Kernel {
        self.access(kernel, bindings, false)
    }

    /// The same for `cache_store`.
    pub(crate) fn writer(&self, kernel: Kernel, bindings: usize) -> Kernel {
        self.access(kernel, bindings, true)
    }

    fn access(&self, kernel: Kernel, bindings: usize, writes: bool) -> Kernel {
        let kernel = match self.group.format {
            KvFormat::Model => kernel.format(self.dtype).include(UNSCALED),
            KvFormat::Int8 => kernel.include(shader!("formats/int8")),
        };
        let [key_packs, value_packs] = head_packs(self.group);
        with_region(kernel, bindings, &self.buffers, "Pack", writes)
            .constant("KEY_PACKS", key_packs)
            .constant("VALUE_PACKS", value_packs)
            .constant("TOKEN_PACKS", token_packs(self.group))
            .include(shader!("include/cache"))
    }
}

/// The heads of a recurrent layer whose state is in one region.
pub(crate) struct StateRegion<'a> {
    /// They follow the kernel's own bindings.
    pub(crate) buffers: Vec<&'a Buffer>,
    /// A `Head` of `include/state.wgsl` for each.
    pub(crate) heads: Buffer,
    pub(crate) count: usize,
}

impl StateRegion<'_> {
    /// Gives the state to a kernel that has `bindings` of its own.
    pub(crate) fn access(&self, kernel: Kernel, bindings: usize) -> Kernel {
        with_region(kernel, bindings, &self.buffers, "vec4f", true).include(shader!("include/state"))
    }
}
