// A matmul in its plain form: a thread sums four columns of one row, and shares nothing.
//
// Grid: (tiles of one row, weight rows / 256).

@compute @workgroup_size(1, 64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let job = job_of(id.x);
    let column = id.y * 4u;
    if column >= job.columns {
        return;
    }
    let start = input_start(job, 0u);
    var sums = vec4f();
    for (var k = 0u; k < args.packs; k++) {
        let x = input[start + k];
        for (var j = 0u; j < 4u; j++) {
            let w = unpack(weight[(job.first_weight + column + j) * args.packs + k]);
            sums[j] += dot(x.low, w.low) + dot(x.high, w.high);
        }
    }
    finish(job, 0u, column, sums);
}
