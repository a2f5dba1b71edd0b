//! Fits caches of different sizes into the equal blocks of one pool.

use super::{BLOCK_TOKENS, Cache, CacheId, CacheKind, CachePart, KvGroup, KvLayer, StateGroup, StateLayer};
use crate::Program;

/// The share of the pool that one more block in each table entry must save. Longer tables cost the host time.
const PRICE_OF_A_PART: f64 = 0.004;

/// Blocks of more pages than this are not tried. No model has as many layers, but a state has thousands of heads.
const MOST_PAGES: usize = 256;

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

/// One cache for each kind of group, and the part that holds each page: by group and layer, and last, by the
/// layers and heads of any state.
pub(crate) fn divide(program: &Program) -> (Vec<Cache>, Vec<Vec<CachePart>>) {
    let of_kv =
        |group: &KvGroup| (group.kind(), BLOCK_TOKENS * group.token_bytes(program.dtype), group.layers);
    let of_state =
        |state: &StateGroup| (CacheKind::State, state.head_bytes(), state.layers * state.value_heads);
    let groups: Vec<_> = program.kv_groups.iter().map(of_kv).chain(program.state().map(of_state)).collect();

    let mut kinds: Vec<(CacheKind, Vec<usize>)> = vec![];
    let mut firsts = vec![];
    for &(kind, bytes, pages) in &groups {
        let known = kinds.iter().position(|(other, _)| *other == kind);
        let cache = known.unwrap_or(kinds.len());
        kinds.extend(known.is_none().then(|| (kind, vec![])));
        firsts.push((cache, kinds[cache].1.len()));
        kinds[cache].1.extend(std::iter::repeat_n(bytes, pages));
    }

    let parts = |pages: &[usize], block| fill(pages, block).last().map_or(1, |last| last + 1);
    let price = |block: usize| -> f64 {
        let of_kind = |(kind, pages): &(_, Vec<usize>)| {
            // A state's table does not grow with the context.
            let table = if *kind == CacheKind::State { 0.0 } else { PRICE_OF_A_PART };
            parts(pages, block) as f64 * (block as f64 / pages.iter().sum::<usize>() as f64 + table)
        };
        kinds.iter().map(of_kind).sum()
    };
    let largest = groups.iter().map(|group| group.1).max().unwrap_or(0);
    let sizes = kinds
        .iter()
        .flat_map(|(_, pages)| (1..=pages.len().min(MOST_PAGES)).map(|n| pages[..n].iter().sum()));
    let sizes = sizes.filter(|&size| size >= largest);
    let block = sizes.min_by(|&a, &b| price(a).total_cmp(&price(b))).unwrap_or(0);

    let places = groups.iter().zip(firsts).map(|(&(_, _, pages), (cache, first))| {
        let parts = fill(&kinds[cache].1, block).skip(first).take(pages);
        parts.map(|part| CachePart { cache: CacheId(cache), part }).collect()
    });
    let caches = kinds.iter().map(|(kind, pages)| Cache { kind: *kind, parts: parts(pages, block) });
    (caches.collect(), places.collect())
}

/// Where a layer's keys, its values, or a head's state are in every block.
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
    /// By layer and value head.
    states: Vec<Vec<PagePlace>>,
}

impl PoolLayout {
    /// `page_bytes` gives the backend's size for one block of one layer's keys, and of its values, and
    /// `state_bytes` for one head's state. Every size and offset in the result is a sum of those, and so keeps an
    /// alignment that they all have.
    pub fn new(
        program: &Program,
        page_bytes: impl Fn(&KvGroup) -> [usize; 2],
        state_bytes: impl Fn(&StateGroup) -> usize,
    ) -> Self {
        let sizes: Vec<_> = program.kv_groups().iter().map(page_bytes).collect();
        let state = program.state().map_or(0, state_bytes);
        let pages = || sizes.iter().flatten().copied().chain([state]).filter(|&size| size > 0);
        let largest = pages().max().unwrap_or(0);
        // A state's size is no multiple of a KV page's, so larger regions waste less.
        let rooms = (1..=if state > 0 { 4 } else { 1 }).map(|count| count * largest);
        let rooms = rooms.flat_map(|room| pages().map(move |size| room.next_multiple_of(size)));
        rooms
            .map(|room| Self::packed(program, &sizes, state, room))
            .min_by_key(Self::block_bytes)
            .unwrap_or_default()
    }

    /// First fit, in regions of up to `room` bytes.
    fn packed(program: &Program, sizes: &[[usize; 2]], state_bytes: usize, room: usize) -> Self {
        let mut regions = Vec::<usize>::new();
        let mut used = std::collections::HashMap::<CachePart, Vec<usize>>::new();
        let mut place = |part, size: usize| {
            let used = used.entry(part).or_default();
            let region = used.iter().position(|used| used + size <= room).unwrap_or(used.len());
            used.resize(used.len().max(region + 1), 0);
            regions.resize(regions.len().max(region + 1), 0);
            let offset = used[region];
            used[region] += size;
            regions[region] = regions[region].max(used[region]);
            PagePlace { region, offset }
        };
        let (mut places, mut states) = (vec![], vec![]);
        for (parts, sizes) in program.cache_parts.iter().zip(sizes) {
            places.push(parts.iter().map(|&part| sizes.map(|size| place(part, size))).collect());
        }
        if let Some(state) = program.state() {
            for parts in program.cache_parts[sizes.len()].chunks(state.value_heads) {
                states.push(parts.iter().map(|&part| place(part, state_bytes)).collect());
            }
        }
        Self { regions, places, states }
    }

    /// Where one value head's state is.
    pub fn state_place(&self, layer: StateLayer, head: usize) -> PagePlace {
        self.states[layer.0][head]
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
    use crate::{DType, KvGroupId, ProgramBuilder, Rope};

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
        assert_eq!(PoolLayout::new(&program, pages, StateGroup::head_bytes).regions, [16 * 2 * 4 * 128; 72]);
    }

    #[test]
    fn the_two_kinds_of_gemma_4_share_blocks_with_no_waste() {
        let program = program(&[(50, 16, 256, Some(1024)), (10, 4, 512, None)]);
        assert_eq!(program.caches(), [Cache { kind: CacheKind::Window(1024), parts: 10 }, Cache::FULL]);
        assert_eq!(
            PoolLayout::new(&program, pages, StateGroup::head_bytes).block_bytes(),
            10 * 2 * 16 * 2 * 4 * 512
        );
    }

    #[test]
    fn qwen3_5s_states_and_keys_share_blocks_with_little_waste() {
        for (layers, kv_heads, value_heads) in
            [(16, 4, 48), (16, 2, 24), (10, 2, 32), (10, 1, 16), (6, 2, 16)]
        {
            let p = ProgramBuilder::new(DType::BF16);
            p.kv_group(KvGroup::with_head_size(layers, kv_heads, kv_heads, 256, Rope::new(vec![])));
            let shape =
                StateGroup { layers: 0, key_heads: 8, value_heads, key_size: 128, value_size: 128, taps: 4 };
            (0..3 * layers).for_each(|_| _ = p.state_layer(shape));
            let program = p.finish().unwrap();
            let block = PoolLayout::new(&program, pages, StateGroup::head_bytes).block_bytes();
            let needed = [layers * kv_heads * 16 * 1024, 3 * layers * value_heads * shape.head_bytes()];
            for (cache, needed) in program.caches().iter().zip(needed) {
                let share = (cache.parts * block) as f64 / needed as f64;
                assert!((1.0..1.3).contains(&share), "{cache:?} of {layers} x {kv_heads} takes {share}");
            }
        }
    }

    #[test]
    fn no_two_pages_of_a_part_overlap() {
        let program = program(&[(7, 3, 22, Some(5)), (3, 1, 96, None), (2, 2, 40, None)]);
        let layout = PoolLayout::new(&program, pages, StateGroup::head_bytes);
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
