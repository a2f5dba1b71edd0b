// What the kernels of RopeStoreKv share. The host supplies each row's cosines and sines, because a device's own
// are only good for small angles.

struct Args {
    first_row: u32,
    // How many pairs turn.
    pairs: u32,
    heads: Heads,
    page: Page,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage> rows: array<Row>;
// For each row, its pairs and then the scale of its queries.
@group(0) @binding(1) var<storage> turns: array<vec2f>;
@group(0) @binding(2) var<storage> qkv: array<f32>;
@group(0) @binding(3) var<storage, read_write> queries: array<f32>;

// One pack of a head, after any rotation. A query's is stored too.
fn turned(row: u32, head: u32, piece: u32) -> Eight {
    let heads = args.heads;
    let size = head_size(heads, head);
    let source = head_start(heads, row, head);
    let query = row * 8u * ceil_div(heads.queries * size, 8u) + head * size;
    let half = size / 2u;
    let pairs = select(args.pairs, 0u, is_value(heads, head));
    let first_turn = (args.first_row + row) * (args.pairs + 1u);
    let query_scale = turns[first_turn + args.pairs].x;

    var e: array<f32, 8>;
    for (var j = 0u; j < 8u; j++) {
        let i = piece * 8u + j;
        var x = 0.0;
        if i < size {
            x = qkv[source + i];
            let leads = i < half;
            let pair = select(i - half, i, leads);
            if pair < pairs {
                let turn = turns[first_turn + pair];
                let partner = qkv[source + select(pair, i + half, leads)];
                x = fma(x, turn.x, select(partner, -partner, leads) * turn.y);
            }
            if head < heads.queries {
                queries[query + i] = x * query_scale;
            }
        }
        e[j] = x;
    }
    return Eight(vec4f(e[0], e[1], e[2], e[3]), vec4f(e[4], e[5], e[6], e[7]));
}

fn head_packs(head: u32) -> u32 {
    return select(KEY_PACKS, VALUE_PACKS, is_value(args.heads, head));
}

// Where the page has a key's or a value's KV head.
fn stored_head(row: Row, head: u32) -> Place {
    return head_place(table_origin(row.sequence), row.position, (head - args.heads.queries) % args.heads.keys);
}

fn store_pack(row: Row, head: u32, piece: u32, e: Eight) {
    var place = key_place(stored_head(row, head), row.position, piece);
    if is_value(args.heads, head) {
        place = value_place(stored_head(row, head), row.position, piece);
    }
    cache_store(place, pack(e));
}
