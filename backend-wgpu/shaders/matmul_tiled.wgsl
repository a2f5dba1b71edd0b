// A matmul for many rows, bound by arithmetic.
//
// A workgroup of 128 threads makes a 64 x 64 tile, and each thread 8 rows by 4 columns of it. K
// advances 16 at a time through workgroup memory, while the next 16 wait in registers.
//
// The input's tile is [k / 4][row], with vectors along K. A weight is unpacked on its way to its tile.
//
// Grid: (tiles, weight rows / 64).

var<workgroup> inputs: array<vec4f, 4u * TILE_STRIDE>;

@compute @workgroup_size(128)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3u) {
    prepare_weights(index);
    let job = job_of(group.x);
    let first_column = group.y * ROWS;
    if first_column >= job.columns {
        return;
    }

    // What this thread loads. Past an edge it repeats the last row, whose sums are never stored.
    let place = index / 2u;
    let side = index % 2u;
    let input_at = input_start(job, place);
    let filled = side * 2u * TILE_STRIDE + place;
    let first_weight = job.first_weight + first_column;
    let weight_rows = job.columns - first_column;

    // What it sums.
    let across = index % 16u;
    let down = index / 16u * 8u;
    var sums: array<vec4f, 8>;

    var x = Eight();
    if side < args.packs {
        x = input[input_at + side];
    }
    var share = load_share(first_weight, weight_rows, 0u, index);
    for (var k = 0u; k < args.packs; k += 2u) {
        workgroupBarrier();
        inputs[filled] = x.low;
        inputs[filled + TILE_STRIDE] = x.high;
        stage_share(share, k, index);
        workgroupBarrier();

        x = Eight();
        let next = k + 2u + side;
        if next < args.packs {
            x = input[input_at + next];
        }
        share = load_share(first_weight, weight_rows, k + 2u, index);
        for (var q = 0u; q < 4u; q++) {
            let columns = staged(across, q);
            for (var r = 0u; r < 8u; r++) {
                sums[r] = accumulate(sums[r], inputs[q * TILE_STRIDE + down + r], columns);
            }
        }
    }
    for (var r = 0u; r < 8u; r++) {
        finish(job, down + r, first_column + across * 4u, sums[r]);
    }
}
