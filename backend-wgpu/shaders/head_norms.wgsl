// The norms of RopeStoreKv, which rope_store_kv.wgsl then reads. A workgroup takes one head. Values
// that have no norm are copied.
//
// Grid: (rows, heads + 2 * KV heads).

struct Args {
    given: Heads,
    normed: Heads,
    norms_values: u32,
    epsilon: f32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage> qkv: array<f32>;
@group(0) @binding(1) var<storage> query_gains: array<f32>;
@group(0) @binding(2) var<storage> key_gains: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
    let head = group.y;
    let size = head_size(args.given, head);
    let start = head_start(args.given, group.x, head);
    var scale = 1.0;
    if !is_value(args.given, head) || args.norms_values != 0u {
        var squares = 0.0;
        for (var i = thread.index; i < size; i += THREADS) {
            squares = fma(qkv[start + i], qkv[start + i], squares);
        }
        scale = inverseSqrt(group_sum(thread, vec4f(squares)).x / f32(size) + args.epsilon);
    }
    let out_start = head_start(args.normed, group.x, head);
    for (var i = thread.index; i < size; i += THREADS) {
        var gain = 1.0;
        if head < args.given.queries {
            gain = query_gains[i];
        } else if !is_value(args.given, head) {
            gain = key_gains[i];
        }
        out[out_start + i] = qkv[start + i] * scale * gain;
    }
}
