// RopeStoreKv for an int8 cache. A workgroup takes one KV head's key and value, whose scales share a pack. Those
// after the last KV head take queries, a pack to each thread.
//
// Grid: (rows, KV heads + query heads * KEY_PACKS / THREADS).

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3u) {
    let heads = args.heads;
    if group.y >= heads.keys {
        let own = (group.y - heads.keys) * THREADS + index;
        if own / KEY_PACKS < heads.queries {
            _ = turned(group.x, own / KEY_PACKS, own % KEY_PACKS);
        }
        return;
    }
    let row = rows[args.first_row + group.x];
    var scales = vec2f();
    for (var side = 0u; side < 2u; side++) {
        let head = heads.queries + side * heads.keys + group.y;
        var largest = 0u;
        for (var piece = index; piece < head_packs(head); piece += THREADS) {
            largest = max(largest, magnitude_of(turned(group.x, head, piece)));
        }
        let peak = group_peak(index, largest);
        for (var piece = index; piece < head_packs(head); piece += THREADS) {
            let e = turned(group.x, head, piece);
            store_pack(row, head, piece, Eight(e.low * (127.0 / peak), e.high * (127.0 / peak)));
        }
        scales[side] = peak / 127.0;
    }
    if index == 0u {
        cache_store(scales_place(stored_head(row, heads.queries + group.y), row.position), bitcast<vec2u>(scales));
    }
}
