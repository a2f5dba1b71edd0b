// Embed: a workgroup copies one token's row of the table, a pack per thread, if the row is in the
// part of the table that this launch has.
//
// Grid: (rows).

struct Args {
    first_row: u32,
    packs: u32,
    first_token: u32,
    tokens: u32,
    scale: f32,
}

const LAST_SAMPLED = 0xffffffffu;

var<immediate> args: Args;
@group(0) @binding(0) var<storage> rows: array<Row>;
@group(0) @binding(1) var<storage> last_tokens: array<u32>;
@group(0) @binding(2) var<storage> table: array<Pack>;
@group(0) @binding(3) var<storage, read_write> out: array<Eight>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3u) {
    let row = rows[args.first_row + group.x];
    let entry = select(row.token, last_tokens[row.slot], row.token == LAST_SAMPLED) - args.first_token;
    if entry < args.tokens {
        for (var k = index; k < args.packs; k += THREADS) {
            let e = unpack(table[entry * args.packs + k]);
            out[group.x * args.packs + k] = Eight(e.low * args.scale, e.high * args.scale);
        }
    }
}
