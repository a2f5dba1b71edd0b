// The layout of one layer's page in a block. For each KV head it holds the keys as [pack][token] and
// then the values as [token][pack]: attention gives a thread one key, but one pack of every value,
// so both are read in order.
//
// `table` starts with each sequence's origin: where its entry 0 would be, modulo 2^32. The entries
// before a window are absent and must not be looked up. A token that was never stored may hold any
// bytes, so it must not be loaded, not even to be given no weight.
//
// src/pool.rs declares `table` and the pool's buffers, with `cache_load` or `cache_store` to choose
// among them. The kernel's arguments include a `page`.

const BLOCK = 16u;

struct Place {
    buffer: u32,
    index: u32,
}

fn table_origin(sequence: u32) -> u32 {
    return table[sequence] + args.page.part;
}

fn head_place(origin: u32, position: u32, kv_head: u32) -> Place {
    let block = table[origin + position / BLOCK * args.page.entry_blocks];
    var place = Place(0u, block);
    if POOL_BUFFERS > 1u {
        place = Place(block / args.page.buffer_blocks, block % args.page.buffer_blocks);
    }
    let head = args.page.offset + kv_head * BLOCK * (KEY_PACKS + VALUE_PACKS);
    return Place(place.buffer, place.index * args.page.block_packs + head);
}

fn key_place(head: Place, position: u32, piece: u32) -> Place {
    return Place(head.buffer, head.index + piece * BLOCK + position % BLOCK);
}

fn value_place(head: Place, position: u32, piece: u32) -> Place {
    return Place(head.buffer, head.index + BLOCK * KEY_PACKS + position % BLOCK * VALUE_PACKS + piece);
}
