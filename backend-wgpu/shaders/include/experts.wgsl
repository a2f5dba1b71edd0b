// Either matmul of some experts, as include/matmul.wgsl asks. A row of `out` is a pair, or for the
// shared expert a row of the layer. An expert may lie in any number of the weight's parts.

struct Args {
    pairs: u32,
    packs: u32,
    // The part's rows of the stack, where each matrix is padded to a multiple of four.
    part_start: u32,
    part_end: u32,
    matrix_rows: u32,
    // Pairs that read one row of the input.
    sharing: u32,
    is_routed: u32,
    has_bias: u32,
    is_gated: u32,
    activation: u32,
    parameter: f32,
    has_limit: u32,
    limit: f32,
    slab: Slab,
}

var<immediate> args: Args;
@group(0) @binding(2) var<storage> bias: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;
@group(0) @binding(4) var<storage> routes: array<Route>;

// Tiles of one row need no sorting.
fn is_sorted() -> bool {
    return ROWS > 1u && args.is_routed != 0u;
}

fn pair_of(job: Job, row: u32) -> u32 {
    if is_sorted() {
        return routes[job.first_row + row].sorted;
    }
    return job.first_row + row;
}

fn job_of(tile: u32) -> Job {
    var job = Job(tile * ROWS, 0u, 0u, 0u, 0u, 0u);
    if is_sorted() {
        job.first_row = routes[tile].tile_start;
        job.rows = routes[tile].tile_rows;
    } else {
        job.rows = min(args.pairs - job.first_row, ROWS);
    }
    if args.is_routed != 0u {
        job.matrix = routes[pair_of(job, 0u)].expert;
    }
    let origin = job.matrix * 4u * ceil_div(args.matrix_rows, 4u);
    let start = max(origin, args.part_start);
    let end = min(origin + args.matrix_rows, args.part_end);
    job.first_weight = start - args.part_start;
    job.first_column = start - origin;
    job.columns = select(0u, end - start, start < end && job.rows > 0u);
    return job;
}

fn input_row(job: Job, row: u32) -> u32 {
    return pair_of(job, row) / args.sharing;
}

fn finish(job: Job, row: u32, column: u32, sums: vec4f) {
    if row >= job.rows || column >= job.columns {
        return;
    }
    let halves = 1u + args.is_gated;
    let width = args.matrix_rows / halves;
    let first = (job.first_column + column) / halves;
    let count = min(job.columns - column, 4u);
    var results = sums;
    if args.has_bias != 0u {
        // It is as given: all of an expert's gate, and then its up.
        for (var i = 0u; i < count; i++) {
            results[i] += bias[job.matrix * args.matrix_rows + i % halves * width + first + i / halves];
        }
    }
    if args.is_gated != 0u {
        var gate = results.xzxz;
        var up = results.ywyw;
        if args.has_limit != 0u {
            let limit = vec4f(args.limit);
            gate = select(min(gate, limit), gate, is_nan(gate));
            up = select(clamp(up, -limit, limit), up, is_nan(up)) + 1.0;
        }
        results = activate(gate, args.activation, args.parameter) * up;
    }
    let stride = 8u * ceil_div(width, 8u);
    let start = pair_of(job, row) * stride;
    let end = first + count / halves;
    for (var i = first; i < end; i++) {
        out[start + i] = results[i - first];
    }
    // Other ops leave anything in a workspace.
    for (var i = select(stride, end, end == width); i < stride; i++) {
        out[start + i] = 0.0;
    }
}
