// GroupRmsNorm: a workgroup takes one run of one row, an element per thread at a time.
//
// Grid: (rows, runs).

struct Args {
    stride: u32,
    first_column: u32,
    size: u32,
    epsilon: f32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> runs: array<f32>;
@group(0) @binding(1) var<storage> gain: array<f32>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
    let start = group.x * args.stride + args.first_column + group.y * args.size;
    var squares = 0.0;
    for (var i = thread.index; i < args.size; i += THREADS) {
        squares = fma(runs[start + i], runs[start + i], squares);
    }
    let scale = inverseSqrt(group_sum(thread, vec4f(squares)).x / f32(args.size) + args.epsilon);
    for (var i = thread.index; i < args.size; i += THREADS) {
        runs[start + i] = runs[start + i] * scale * gain[i];
    }
}
