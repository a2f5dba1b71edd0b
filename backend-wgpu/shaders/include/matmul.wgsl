// What the matmul kernels ask of the op that they serve. Its include declares `args`, as
// include/weights.wgsl asks, and three functions:
//
//   job_of(tile) -> Job                a tile of up to ROWS rows, by its place in the grid
//   input_row(job, row) -> u32         where one of the job's rows is in `input`
//   finish(job, row, column, sums)     stores the sums of four of the job's columns, if it has them
//
// A launch covers one band of rows and one part of the weight. A part has a multiple of four rows,
// and a gated matrix has its gate and up rows in turn.

struct Job {
    first_row: u32,
    rows: u32,
    // Its first row in the part.
    first_weight: u32,
    // Its rows of the weight, as columns of the whole product. There may be none.
    first_column: u32,
    columns: u32,
    // Which of a stack.
    matrix: u32,
}

@group(0) @binding(0) var<storage> input: array<Eight>;

// The first pack of a row. Past the job's edge it repeats the last, whose sums are never stored.
fn input_start(job: Job, row: u32) -> u32 {
    return input_row(job, min(row, job.rows - 1u)) * args.packs;
}

// Adds the products of four inputs with four rows' weights, which `w` holds one input to a column.
fn accumulate(sums: vec4f, x: vec4f, w: mat4x4f) -> vec4f {
    return fma(x.wwww, w[3], fma(x.zzzz, w[2], fma(x.yyyy, w[1], fma(x.xxxx, w[0], sums))));
}
