// A matmul for many rows, bound by arithmetic.
//
// A workgroup of 128 threads makes a 64 x 64 tile, and each thread 8 rows by 4 columns of it. K
// advances 16 at a time through workgroup memory, while the next 16 wait in registers.
//
// Both tiles are [k / 4][row], with vectors along K. Weight rows are dealt out, row 4t + j at
// place 16j + t, so that neighbouring threads read neighbouring vectors.
//
// Grid: (tiles, weight rows / 64).

const TILE = ROWS;
// The padding puts the two threads that fill one row in different banks.
const STRIDE = TILE + 2u;

var<workgroup> inputs: array<vec4f, 4u * STRIDE>;
var<workgroup> weights: array<vec4f, 4u * STRIDE>;

@compute @workgroup_size(128)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3u) {
    let job = job_of(group.x);
    let first_column = group.y * TILE;
    if first_column >= job.columns {
        return;
    }

    // What this thread loads. Past an edge it repeats the last row, whose sums are never stored.
    let place = index / 2u;
    let side = index % 2u;
    let input_at = input_start(job, place);
    let column = min(first_column + place % 16u * 4u + place / 16u, job.columns - 1u);
    let weight_at = (job.first_weight + column) * args.packs;
    let filled = side * 2u * STRIDE + place;

    // What it sums.
    let across = index % 16u;
    let down = index / 16u * 8u;
    var sums: array<vec4f, 8>;

    var x = Eight();
    var w = Pack();
    if side < args.packs {
        x = input[input_at + side];
        w = weight[weight_at + side];
    }
    for (var k = 0u; k < args.packs; k += 2u) {
        let unpacked = unpack(w);
        workgroupBarrier();
        inputs[filled] = x.low;
        inputs[filled + STRIDE] = x.high;
        weights[filled] = unpacked.low;
        weights[filled + STRIDE] = unpacked.high;
        workgroupBarrier();

        x = Eight();
        w = Pack();
        let next = k + 2u + side;
        if next < args.packs {
            x = input[input_at + next];
            w = weight[weight_at + next];
        }
        for (var q = 0u; q < 4u; q++) {
            let at = q * STRIDE + across;
            let columns = transpose(mat4x4f(weights[at], weights[at + 16u], weights[at + 32u], weights[at + 48u]));
            for (var r = 0u; r < 8u; r++) {
                sums[r] = accumulate(sums[r], inputs[q * STRIDE + down + r], columns);
            }
        }
    }
    for (var r = 0u; r < 8u; r++) {
        finish(job, down + r, first_column + across * 4u, sums[r]);
    }
}
