// A matmul for a few rows, bound by reading the weight.
//
// A workgroup takes four rows of the weight and ROWS rows of the input. Its threads split K, each
// loading one pack of every weight row at a time, so neighbours read neighbouring 16 bytes. The order
// of a sum depends only on K, which makes this the batch-invariant kernel too.
//
// Grid: (tiles, weight rows / 4). Workgroups that share weights are neighbours.

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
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
    for (var k = thread.index; k < args.packs; k += THREADS) {
        let at = (job.first_weight + column) * args.packs + k;
        let a = unpack(weight[at]);
        let b = unpack(weight[at + args.packs]);
        let c = unpack(weight[at + 2u * args.packs]);
        let d = unpack(weight[at + 3u * args.packs]);
        let low = transpose(mat4x4f(a.low, b.low, c.low, d.low));
        let high = transpose(mat4x4f(a.high, b.high, c.high, d.high));
        for (var r = 0u; r < ROWS; r++) {
            let x = input[starts[r] + k];
            sums[r] = accumulate(accumulate(sums[r], x.low, low), x.high, high);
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
