// Finds a page in the pool. src/pool.rs declares `table` and a region's buffers, with functions that
// choose among them.
//
// `table` starts with each sequence's origin: where its entry 0 would be, modulo 2^32. The entries
// before a window are absent and must not be looked up.

struct Place {
    buffer: u32,
    index: u32,
}

fn table_origin(sequence: u32) -> u32 {
    return table[sequence];
}

fn page_place(page: Page, origin: u32, entry: u32) -> Place {
    let block = table[origin + entry * page.entry_blocks + page.part];
    var place = Place(0u, block);
    if POOL_BUFFERS > 1u {
        place = Place(block / page.buffer_blocks, block % page.buffer_blocks);
    }
    return Place(place.buffer, place.index * page.block_packs + page.offset);
}

fn past(place: Place, elements: u32) -> Place {
    return Place(place.buffer, place.index + elements);
}
