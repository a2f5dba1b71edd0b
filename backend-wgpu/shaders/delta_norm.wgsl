// DeltaRule's last launch: a workgroup norms and gates one head's result in place, a thread for each
// element.
//
// Grid: (rows, value heads).

struct Args {
    shape: Shape,
    epsilon: f32,
    activation: u32,
    parameter: f32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage> input: array<f32>;
@group(0) @binding(1) var<storage> gain: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
    let shape = args.shape;
    let size = shape.value_size;
    let at = group.x * 8u * ceil_div(shape.value_heads * size, 8u) + group.y * size + thread.index;
    var x = 0.0;
    if thread.index < size {
        x = out[at];
    }
    let scale = inverseSqrt(group_sum(thread, vec4f(x * x)).x / f32(size) + args.epsilon);
    if thread.index < size {
        let column = column_of(shape.value_heads + group.y, 2u * shape.key_size + thread.index);
        let z = vec4f(input[group.x * shape.input_stride + column]);
        out[at] = x * scale * gain[thread.index] * activate(z, args.activation, args.parameter).x;
    }
}
