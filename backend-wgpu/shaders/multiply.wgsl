// Multiply: a workgroup takes one row, an element per thread at a time.
//
// Grid: (rows).

struct Args {
    width: u32,
    stride: u32,
    factor_stride: u32,
    first_column: u32,
    activation: u32,
    parameter: f32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage> input: array<f32>;
@group(0) @binding(1) var<storage> factors: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3u) {
    let row = group.x * args.stride;
    let first_factor = group.x * args.factor_stride + args.first_column;
    for (var i = index; i < args.width; i += THREADS) {
        out[row + i] = input[row + i] * activate(vec4f(factors[first_factor + i]), args.activation, args.parameter).x;
    }
}
