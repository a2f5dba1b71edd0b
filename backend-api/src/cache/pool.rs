//! Fits caches of different sizes into the equal blocks of one pool.

use super::{Cache, CacheId, CacheKind, CachePart, KvGroup, KvGroupId, KvLayer};
use crate::{DType, Program};

/// The share of the pool that one more block in each table entry must save. Longer tables cost the host time.
const PRICE_OF_A_PART: f64 = 0.004;

/// The part of each layer, in parts of up to `block` bytes.
fn fill(layers: &[usize], block: usize) -> impl Iterator<Item = usize> {
    layers.iter().scan((0, 0), move |(part, used), &bytes| {
        if *used + bytes > block {
            (*part, *used) = (*part + 1, 0);
        }
        *used += bytes;
        Some(*part)
    })
}

/// One cache for each kind of group, and by group and layer, the part that holds it.
pub(crate) fn divide(groups: &[KvGroup], dtype: DType) -> (Vec<Cache>, Vec<Vec<CachePart>>) {
    let mut kinds: Vec<(CacheKind, Vec<usize>)> = vec![];
    let mut firsts = vec![];
    for group in groups {
        let known = kinds.iter().position(|(kind, _)| *kind == group.kind());
        let cache = known.unwrap_or(kinds.len());
        kinds.extend(known.is_none().then(|| (group.kind(), vec![])));
        firsts.push((cache, kinds[cache].1.len()));
        kinds[cache].1.extend(std::iter::repeat_n(group.token_bytes(dtype), group.layers));
    }

    let parts = |layers: &[usize], block| fill(layers, block).last().map_or(1, |last| last + 1);
    let price = |block: usize| -> f64 {
        let of_kind = |(_, layers): &(_, Vec<usize>)| {
            let parts = parts(layers, block) as f64;
            parts * (block as f64 / layers.iter().sum::<usize>() as f64 + PRICE_OF_A_PART)
        };
        kinds.iter().map(of_kind).sum()
    };
    let largest = groups.iter().map(|group| group.token_bytes(dtype)).max().unwrap_or(0);
    let sizes = kinds.iter().flat_map(|(_, layers)| (1..=layers.len()).map(|n| layers[..n].iter().sum()));
    let sizes = sizes.filter(|&size| size >= largest);
    let block = sizes.min_by(|&a, &b| price(a).total_cmp(&price(b))).unwrap_or(0);

    let places = groups.iter().zip(firsts).map(|(group, (cache, first))| {
        let parts = fill(&kinds[cache].1, block).skip(first).take(group.layers);
        parts.map(|part| CachePart { cache: CacheId(cache), part }).collect()
    });
    let caches = kinds.iter().map(|(kind, layers)| Cache { kind: *kind, parts: parts(layers, block) });
    (caches.collect(), places.collect())
}

/// Where a layer's keys, or its values, are in every block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PagePlace {
    /// An index into [`PoolLayout::regions`].
    pub region: usize,
    /// Bytes from the start of the block's share of that region.
    pub offset: usize,
}

/// The pool as regions, each of which a backend can allocate by itself: block `b` has the bytes of a region
/// from `b * size` on. The parts of all caches overlay each other in the same regions.
///
/// If all layers are alike, each region is one layer's keys or its values.
#[derive(Clone, Debug, Default)]
pub struct PoolLayout {
    /// Each region's bytes in one block.
    pub regions: Vec<usize>,
    /// By group and layer.
    places: Vec<Vec<[PagePlace; 2]>>,
}

impl PoolLayout {
    /// `page_bytes` gives the backend's size for one block of one layer's keys, and of its values. Every size
    /// and offset in the result is a sum of those, and so keeps an alignment that they all have.
    pub fn new(program: &Program, page_bytes: impl Fn(&KvGroup) -> [usize; 2]) -> Self {
        let sizes: Vec<_> = program.kv_groups().iter().map(page_bytes).collect();
        let pages = || sizes.iter().flatten().copied().filter(|&size| size > 0);
        let largest = pages().max().unwrap_or(0);
        let candidates = pages().map(|size| Self::packed(program, &sizes, largest.next_multiple_of(size)));
        candidates.min_by_key(Self::block_bytes).unwrap_or_default()
    }

    /// First fit, in regions of up to `room` bytes.
    fn packed(program: &Program, sizes: &[[usize; 2]], room: usize) -> Self {
        let mut layout = Self::default();
        let mut used = std::collections::HashMap::<CachePart, Vec<usize>>::new();
        for (index, (group, sizes)) in program.kv_groups().iter().zip(sizes).enumerate() {
            let layer = |layer| {
                let used = used.entry(program.cache_part(KvGroupId(index).layer(layer))).or_default();
                sizes.map(|size| {
                    let region = used.iter().position(|used| used + size <= room).unwrap_or(used.len());
                    used.resize(used.len().max(region + 1), 0);
                    layout.regions.resize(layout.regions.len().max(region + 1), 0);
                    let offset = used[region];
                    used[region] += size;
                    layout.regions[region] = layout.regions[region].max(used[region]);
                    PagePlace { region, offset }
                })
            };
            let places = (0..group.layers).map(layer).collect();
            layout.places.push(places);
        }
        layout
    }

    /// One block, in every region.
    pub fn block_bytes(&self) -> usize {
        self.regions.iter().sum()
    }

    /// Where a layer's keys are, and its values.
    pub fn place(&self, kv: KvLayer) -> [PagePlace; 2] {
        self.places[kv.group.0][kv.layer]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ProgramBuilder, Rope};

    /// Groups as (layers, KV heads, head size, window).
    fn program(groups: &[(usize, usize, usize, Option<usize>)]) -> Program {
        let p = ProgramBuilder::new(DType::BF16);
        for &(layers, kv_heads, size, window) in groups {
            let group = KvGroup::with_head_size(layers, kv_heads, kv_heads, size, Rope::new(vec![]));
            p.kv_group(KvGroup { window, ..group });
        }
        p.finish().unwrap()
    }

    fn pages(group: &KvGroup) -> [usize; 2] {
        [group.key_size, group.value_size].map(|size| 16 * 2 * group.kv_heads * size)
    }

    #[test]
    fn layers_that_are_alike_are_one_part_with_a_region_for_each_page() {
        let program = program(&[(27, 4, 128, None), (9, 4, 128, None)]);
        assert_eq!(program.caches(), [Cache::FULL]);
        assert_eq!(PoolLayout::new(&program, pages).regions, [16 * 2 * 4 * 128; 72]);
    }

    #[test]
    fn the_two_kinds_of_gemma_4_share_blocks_with_no_waste() {
        let program = program(&[(50, 16, 256, Some(1024)), (10, 4, 512, None)]);
        assert_eq!(program.caches(), [Cache { kind: CacheKind::Window(1024), parts: 10 }, Cache::FULL]);
        assert_eq!(PoolLayout::new(&program, pages).block_bytes(), 10 * 2 * 16 * 2 * 4 * 512);
    }

    #[test]
    fn no_two_pages_of_a_part_overlap() {
        let program = program(&[(7, 3, 22, Some(5)), (3, 1, 96, None), (2, 2, 40, None)]);
        let layout = PoolLayout::new(&program, pages);
        let mut taken = std::collections::HashSet::new();
        for (index, group) in program.kv_groups().iter().enumerate() {
            for kv in (0..group.layers).map(|layer| KvGroupId(index).layer(layer)) {
                for (PagePlace { region, offset }, size) in layout.place(kv).into_iter().zip(pages(group)) {
                    assert!(offset + size <= layout.regions[region]);
                    assert!((offset..offset + size).all(|at| taken.insert((
                        program.cache_part(kv),
                        region,
                        at
                    ))));
                }
            }
        }
    }
}
