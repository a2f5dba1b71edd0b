// AddRmsNorm: a workgroup takes one row, four elements per thread at a time. Each thread reads back
// only what it wrote itself.
//
// Grid: (rows).

struct Args {
    width: u32,
    has_delta: u32,
    delta_epsilon: f32,
    epsilon: f32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> residual: array<vec4f>;
@group(0) @binding(1) var<storage> delta: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> out: array<vec4f>;
@group(0) @binding(3) var<storage> delta_gain: array<vec4f>;
@group(0) @binding(4) var<storage> factor: array<f32>;
@group(0) @binding(5) var<storage> gain: array<vec4f>;

// A NaN in the padding would outlive its request.
fn padded(x: vec4f, quad: u32) -> vec4f {
    return select(vec4f(), x, 4u * quad + vec4u(0u, 1u, 2u, 3u) < vec4u(args.width));
}

fn inverse_rms(thread: Thread, squares: vec4f, epsilon: f32) -> f32 {
    return inverseSqrt(dot(group_sum(thread, squares), vec4f(1.0)) / f32(args.width) + epsilon);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
    let quads = 2u * ceil_div(args.width, 8u);
    let row = group.x * quads;
    var delta_scale = 1.0;
    if HAS_DELTA_NORM {
        var squares = vec4f();
        for (var i = thread.index; i < quads; i += THREADS) {
            squares = fma(delta[row + i], delta[row + i], squares);
        }
        delta_scale = inverse_rms(thread, squares, args.delta_epsilon);
    }

    var squares = vec4f();
    for (var i = thread.index; i < quads; i += THREADS) {
        var x = residual[row + i];
        if HAS_DELTA_NORM {
            x += padded(delta[row + i] * delta_scale * delta_gain[i], i);
        } else if args.has_delta != 0u {
            x += delta[row + i];
        }
        if HAS_FACTOR {
            x = padded(x * factor[0], i);
        }
        if args.has_delta != 0u || HAS_FACTOR {
            residual[row + i] = x;
        }
        if HAS_NORM {
            squares = fma(x, x, squares);
        } else {
            out[row + i] = x;
        }
    }
    if HAS_NORM {
        let scale = inverse_rms(thread, squares, args.epsilon);
        for (var i = thread.index; i < quads; i += THREADS) {
            out[row + i] = padded(residual[row + i] * scale * gain[i], i);
        }
    }
}
