// Sums one row's results by their weights, best expert first. A shared expert has left its result
// in `out`.
//
// Grid: (rows).

struct Args {
    width: u32,
    chosen: u32,
    has_shared: u32,
    score_stride: u32,
    count: u32,
    scale: f32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage> scores: array<f32>;
@group(0) @binding(1) var<storage> routes: array<Route>;
@group(0) @binding(2) var<storage> results: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3u) {
    let stride = 8u * ceil_div(args.width, 8u);
    let first = group.x * args.chosen;
    for (var i = index; i < args.width; i += THREADS) {
        var sum = 0.0;
        if args.has_shared != 0u {
            let score = scores[group.x * args.score_stride + args.count];
            sum = logistic(vec4f(out[group.x * stride + i]), vec4f(score)).x;
        }
        for (var pair = first; pair < first + args.chosen; pair++) {
            sum = fma(routes[pair].weight, results[pair * stride + i], sum);
        }
        out[group.x * stride + i] = sum * args.scale;
    }
}
