// RopeStoreKv: a thread makes one pack of one query, key or value head. The host supplies each row's
// cosines and sines, because a device's own are only good for small angles.
//
// Grid: (rows, heads * KEY_PACKS / THREADS).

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

@compute @workgroup_size(1, THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let heads = args.heads;
    let head = id.y / KEY_PACKS;
    let piece = id.y % KEY_PACKS;
    let size = head_size(heads, head);
    if head >= heads.queries + 2u * heads.keys || piece * 8u >= size {
        return;
    }
    let source = head_start(heads, id.x, head);
    let query = id.x * 8u * ceil_div(heads.queries * size, 8u) + head * size;
    let half = size / 2u;
    let pairs = select(args.pairs, 0u, is_value(heads, head));
    let first_turn = (args.first_row + id.x) * (args.pairs + 1u);
    let query_scale = turns[first_turn + args.pairs].x;

    var e: array<f32, 8>;
    for (var j = 0u; j < 8u; j++) {
        let i = piece * 8u + j;
        if i < size {
            var x = qkv[source + i];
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
            e[j] = x;
        }
    }
    if head >= heads.queries {
        let row = rows[args.first_row + id.x];
        let stored = head_place(table_origin(row.sequence), row.position, (head - heads.queries) % heads.keys);
        var place = key_place(stored, row.position, piece);
        if is_value(heads, head) {
            place = value_place(stored, row.position, piece);
        }
        cache_store(place, pack(Eight(vec4f(e[0], e[1], e[2], e[3]), vec4f(e[4], e[5], e[6], e[7]))));
    }
}
