// A matmul in its plain form: a thread sums four columns of one row, and shares nothing.
//
// Grid: (tiles of one row, weight rows / 256).

@compute @workgroup_size(1, 64)
fn main(@builtin(local_invocation_index) index: u32, @builtin(global_invocation_id) id: vec3u) {
    prepare_weights(index);
    let job = job_of(id.x);
    let column = id.y * 4u;
    if column >= job.columns {
        return;
    }
    let start = input_start(job, 0u);
    var sums = vec4f();
    for (var k = 0u; k < args.packs; k++) {
        let x = input[start + k];
        let w = unpack_chunk(load_chunk(job.first_weight + column, k / CHUNK_PACKS), k % CHUNK_PACKS);
        sums += w.low * x.low + w.high * x.high;
    }
    finish(job, 0u, column, sums);
}
