// Linear's operands and epilogues, as include/matmul.wgsl asks. A gated bias has its gate and up in turn.

struct Args {
    rows: u32,
    // Packs in a row of the input and of the weight.
    packs: u32,
    // The part's rows, as columns of the whole product.
    first_column: u32,
    columns: u32,
    out_stride: u32,
    has_bias: u32,
    scale: f32,
    activation: u32,
    parameter: f32,
    is_gated: u32,
    slab: Slab,
}

var<immediate> args: Args;
@group(0) @binding(2) var<storage> bias: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

fn job_of(tile: u32) -> Job {
    return Job(tile * ROWS, min(args.rows - tile * ROWS, ROWS), 0u, args.first_column, args.columns, 0u);
}

fn input_row(job: Job, row: u32) -> u32 {
    return job.first_row + row;
}

fn finish(job: Job, row: u32, column: u32, sums: vec4f) {
    if row >= job.rows || column >= args.columns {
        return;
    }
    var first = args.first_column + column;
    var count = min(args.columns - column, 4u);
    var terms = sums;
    if args.has_bias != 0u {
        terms += bias[first / 4u];
    }
    terms *= args.scale;
    var results = terms;
    if ANY_ACTIVATION {
        results = activate(terms, args.activation, args.parameter);
    }
    if args.is_gated != 0u {
        if !ANY_ACTIVATION {
            results = logistic(terms, terms);
        }
        results = results.xzxz * terms.ywyw;
        first /= 2u;
        count /= 2u;
    }
    for (var i = 0u; i < count; i++) {
        out[(job.first_row + row) * args.out_stride + first + i] = results[i];
    }
}
