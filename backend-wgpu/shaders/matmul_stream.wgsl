// A matmul for a few rows, bound by reading the weight.
//
// A workgroup takes four rows of the weight and ROWS rows of the input. Its threads split K, each
// loading one chunk at a time, so neighbours read neighbouring 16 bytes. The order of a sum depends
// only on K, which makes this the batch-invariant kernel too.
//
// Grid: (tiles, weight rows / 4). Workgroups that share weights are neighbours.

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
    prepare_weights(thread.index);
    let job = job_of(group.x);
    let column = group.y * 4u;
    if column >= job.columns {
        return;
    }
    var starts: array<u32, ROWS>;
    for (var r = 0u; r < ROWS; r++) {
        starts[r] = input_start(job, r);
    }
    var sums: array<vec4f, ROWS>;
    for (var c = thread.index; c < chunks(); c += THREADS) {
        let chunk = load_chunk(job.first_weight + column, c);
        for (var piece = 0u; piece < CHUNK_PACKS; piece++) {
            let k = c * CHUNK_PACKS + piece;
            if piece > 0u && k >= args.packs {
                break;
            }
            let w = unpack_chunk(chunk, piece);
            for (var r = 0u; r < ROWS; r++) {
                let x = input[starts[r] + k];
                sums[r] = accumulate(accumulate(sums[r], x.low, w.low), x.high, w.high);
            }
        }
    }
    var mine = vec4f();
    for (var r = 0u; r < ROWS; r++) {
        mine = select(mine, group_sum(thread, sums[r]), thread.index == r);
    }
    if thread.index < ROWS {
        finish(job, thread.index, column, mine);
    }
}
