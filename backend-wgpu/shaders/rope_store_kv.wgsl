// RopeStoreKv: a thread makes one pack of one query, key or value head.
//
// Grid: (rows, heads * KEY_PACKS / THREADS).

@compute @workgroup_size(1, THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let head = id.y / KEY_PACKS;
    let piece = id.y % KEY_PACKS;
    if head >= args.heads.queries + 2u * args.heads.keys || piece >= head_packs(head) {
        return;
    }
    let e = turned(id.x, head, piece);
    if head >= args.heads.queries {
        store_pack(rows[args.first_row + id.x], head, piece, e);
    }
}
