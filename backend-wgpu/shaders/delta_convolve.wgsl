// DeltaRule's second launch: a workgroup puts one token's query, key and value for one head in its
// record, a thread for each element. It changes no state, so tokens run side by side.
//
// Grid: (rows, the region's heads).

@group(0) @binding(3) var<storage> taps: array<f32>;
@group(0) @binding(4) var<storage, read_write> records: array<f32>;

fn convolve(head: Head, row: u32, channel: u32) -> f32 {
    let inputs = last_inputs(head, row, channel);
    let count = args.shape.taps;
    let first = column_of(head.index, channel) * count;
    var sum = 0.0;
    for (var tap = 0u; tap < count; tap++) {
        sum = fma(taps[first + tap], inputs[4u - count + tap], sum);
    }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
    let head = heads[group.y];
    let i = thread.index;
    let key_size = args.shape.key_size;
    var sums = vec4f();
    if i < key_size {
        sums.x = convolve(head, group.x, i);
        sums.y = convolve(head, group.x, key_size + i);
    }
    if i < args.shape.value_size {
        sums.z = convolve(head, group.x, 2u * key_size + i);
    }
    let qkv = logistic(sums, sums);
    let squares = group_sum(thread, qkv * qkv).xy + LENGTH_EPSILON;
    let units = qkv.xy * inverseSqrt(squares * vec2f(f32(key_size), 1.0));

    let at = 4u * record_of(group.x, head.index) + i;
    if i < 4u * KEY_QUADS {
        records[at] = units.x;
        records[at + 4u * KEY_QUADS] = units.y;
    }
    if i < args.shape.value_size {
        records[at + 8u * KEY_QUADS] = qkv.z;
    }
}
