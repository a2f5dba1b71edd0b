// The operands and epilogues that every form of Linear shares. A launch covers one band of rows and
// one part of the weight. A part has a multiple of four rows, and a gated weight has its gate and
// up rows in turn, as does its bias.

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
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage> input: array<Eight>;
@group(0) @binding(1) var<storage> weight: array<Pack>;
@group(0) @binding(2) var<storage> bias: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

// Adds the products of four inputs with four rows' weights, which `w` holds one input to a column.
fn accumulate(sums: vec4f, x: vec4f, w: mat4x4f) -> vec4f {
    return fma(x.wwww, w[3], fma(x.zzzz, w[2], fma(x.yyyy, w[1], fma(x.xxxx, w[0], sums))));
}

// Stores the sums of four columns of the part, from `column` on.
fn finish(row: u32, column: u32, sums: vec4f) {
    if row >= args.rows || column >= args.columns {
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
        out[row * args.out_stride + first + i] = results[i];
    }
}
