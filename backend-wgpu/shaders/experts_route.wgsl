// Chooses one row's experts. A thread finds an expert's rank by counting those that beat it. Scores
// are compared as integers, so the ranks are a permutation even if some are NaN.
//
// Grid: (rows).

struct Args {
    stride: u32,
    count: u32,
    chosen: u32,
    is_renormalised: u32,
    has_factors: u32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage> scores: array<f32>;
@group(0) @binding(1) var<storage> factors: array<f32>;
@group(0) @binding(2) var<storage, read_write> routes: array<Route>;

var<workgroup> keys: array<u32, MAX_EXPERTS>;
var<workgroup> ranked: array<u32, MAX_EXPERTS>;

// In the order of the floats, with the two zeros equal.
fn key_of(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
    let row = group.x * args.stride;
    for (var expert = thread.index; expert < args.count; expert += THREADS) {
        keys[expert] = key_of(scores[row + expert]);
    }
    workgroupBarrier();
    for (var expert = thread.index; expert < args.count; expert += THREADS) {
        let key = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < args.count; other++) {
            rank += u32(keys[other] > key || (keys[other] == key && other < expert));
        }
        ranked[rank] = expert;
    }
    workgroupBarrier();

    let best = scores[row + ranked[0]];
    let among = select(args.count, args.chosen, args.is_renormalised != 0u);
    var part = 0.0;
    for (var rank = thread.index; rank < among; rank += THREADS) {
        part += exp(scores[row + ranked[rank]] - best);
    }
    let total = group_sum(thread, vec4f(part)).x;
    if thread.index < args.chosen {
        let expert = ranked[thread.index];
        var weight = exp(scores[row + expert] - best) / total;
        if args.has_factors != 0u {
            weight *= factors[expert];
        }
        routes[group.x * args.chosen + thread.index] = Route(expert, weight, 0u, 0u, 0u);
    }
}
