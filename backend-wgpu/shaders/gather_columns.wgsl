// GatherColumns: a workgroup takes one row, an element per thread at a time.
//
// Grid: (rows).

struct Args {
    width: u32,
    stride: u32,
    input_stride: u32,
}

const NO_COLUMN = 0xffffffffu;

var<immediate> args: Args;
@group(0) @binding(0) var<storage> order: array<u32>;
@group(0) @binding(1) var<storage> input: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3u) {
    for (var i = index; i < args.width; i += THREADS) {
        var x = 0.0;
        if order[i] != NO_COLUMN {
            x = input[group.x * args.input_stride + order[i]];
        }
        out[group.x * args.stride + i] = x;
    }
}
