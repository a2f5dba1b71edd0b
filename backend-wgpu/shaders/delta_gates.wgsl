// DeltaRule's first launch: a thread puts one head's decay and beta in its record.
//
// Grid: (rows, value heads / THREADS).

struct Args {
    shape: Shape,
    stride: u32,
    // The column of the first `b`.
    first_column: u32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage> gates: array<f32>;
@group(0) @binding(1) var<storage> log_rates: array<f32>;
@group(0) @binding(2) var<storage> step_biases: array<f32>;
@group(0) @binding(3) var<storage, read_write> records: array<vec4f>;

// A device's log has a large relative error near 1, and slow heads repeat it over thousands of tokens.
fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));
    let series = e * (1.0 - e * (0.5 - e * (0.33333333 - e * 0.25)));
    return max(x, 0.0) + select(log(1.0 + e), series, e < 0.04);
}

@compute @workgroup_size(1, THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let head = id.y;
    if head >= args.shape.value_heads {
        return;
    }
    let b = id.x * args.stride + args.first_column + head;
    let decay = exp(-exp(log_rates[head]) * softplus(gates[b + args.shape.value_heads] + step_biases[head]));
    let beta = logistic(vec4f(1.0), vec4f(gates[b])).x;
    records[record_of(id.x, head) + record_quads() - 1u] = vec4f(decay, beta, 0.0, 0.0);
}
