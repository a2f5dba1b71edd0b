// Embed: a workgroup unpacks one token's row of the table, a pack per thread, if the row is in the
// part of the table that this launch has.
//
// Grid: (rows).

struct Args {
    first_row: u32,
    packs: u32,
    first_token: u32,
    tokens: u32,
    columns: u32,
    scale: f32,
    slab: Slab,
}

const LAST_SAMPLED = 0xffffffffu;

var<immediate> args: Args;
@group(0) @binding(0) var<storage> rows: array<Row>;
@group(0) @binding(2) var<storage> last_tokens: array<u32>;
@group(0) @binding(3) var<storage, read_write> out: array<Eight>;

// One row of four columns that start at `column`, with zeros for padding.
fn four(columns: mat4x4f, lane: u32, column: u32) -> vec4f {
    let values = vec4f(columns[0][lane], columns[1][lane], columns[2][lane], columns[3][lane]);
    return select(vec4f(), values * args.scale, column + vec4u(0u, 1u, 2u, 3u) < vec4u(args.columns));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3u) {
    prepare_weights(index);
    let row = rows[args.first_row + group.x];
    let entry = select(row.token, last_tokens[row.slot], row.token == LAST_SAMPLED) - args.first_token;
    if entry < args.tokens {
        let lane = entry % 4u;
        for (var k = index; k < args.packs; k += THREADS) {
            let w = unpack_chunk(load_chunk(entry - lane, k / CHUNK_PACKS), k % CHUNK_PACKS);
            out[group.x * args.packs + k] = Eight(four(w.low, lane, 8u * k), four(w.high, lane, 8u * k + 4u));
        }
    }
}
