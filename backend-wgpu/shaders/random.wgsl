// Fills one part of a matrix with uniform values, a pack per thread. A value depends only on its
// weight, row and column, and not on how the matrix was split.
//
// Grid: (rows / 4), folded into z past the most that x can number.

struct Args {
    seed: u32,
    first_row: u32,
    rows: u32,
    columns: u32,
    // In each matrix of a stack, before it is padded to a multiple of four.
    matrix_rows: u32,
    // Whether gate and up rows alternate.
    is_gated: u32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> weight: array<Pack>;

fn four(key: u32, column: u32) -> vec4f {
    var values = vec4f();
    for (var j = 0u; j < 4u; j++) {
        let unit = (f32(scramble(scramble(column + j) ^ key) >> 9u) + 0.5) / 4194304.0 - 1.0;
        values[j] = select(0.0, unit * sqrt(3.0 / f32(args.columns)), column + j < args.columns);
    }
    return values;
}

@compute @workgroup_size(4, 32)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
    let place = id.z * 4u * grid.x + id.x;
    let stride = 4u * ceil_div(args.matrix_rows, 4u);
    let stored = (args.first_row + place) % stride;
    if place >= args.rows || stored >= args.matrix_rows {
        return;
    }
    let own = select(stored, (stored + stored % 2u * args.matrix_rows) / 2u, args.is_gated != 0u);
    let row = (args.first_row + place) / stride * args.matrix_rows + own;
    let key = scramble(scramble(args.seed + 1u) + row);
    let packs = ceil_div(args.columns, 8u);
    for (var k = id.y; k < packs; k += 32u) {
        weight[place * packs + k] = pack(Eight(four(key, 8u * k), four(key, 8u * k + 4u)));
    }
}
