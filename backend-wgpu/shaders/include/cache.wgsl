// The layout of one layer's page in a block. For each KV head it holds the keys as [pack][token] and
// then the values as [token][pack]: attention gives a thread one key, but one pack of every value,
// so both are read in order. An int8 cache ends with a pack for each token's two scales.
//
// A token that was never stored may hold any bytes, so it must not be loaded, not even to be given no
// weight. The kernel's arguments include a `page`.

const BLOCK = 16u;

fn head_place(origin: u32, position: u32, kv_head: u32) -> Place {
    return past(page_place(args.page, origin, position / BLOCK), kv_head * BLOCK * TOKEN_PACKS);
}

fn key_place(head: Place, position: u32, piece: u32) -> Place {
    return past(head, piece * BLOCK + position % BLOCK);
}

fn value_place(head: Place, position: u32, piece: u32) -> Place {
    return past(head, BLOCK * KEY_PACKS + position % BLOCK * VALUE_PACKS + piece);
}

fn scales_place(head: Place, position: u32) -> Place {
    return past(head, BLOCK * (KEY_PACKS + VALUE_PACKS) + position % BLOCK);
}
