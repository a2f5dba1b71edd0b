// DeltaRule's third launch: a workgroup takes one head through one sequence's rows in the band, in
// turn. A thread keeps the matrix's row for one element of the value in registers, so the state is
// read and written once and no thread waits for another.
//
// Grid: (rows, the region's heads). Only a sequence's first row has work.

@group(0) @binding(3) var<storage> records: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3u) {
    let first = group.x;
    if first > 0u && continues(first) {
        return;
    }
    var end = first + 1u;
    while end < args.rows && continues(end) {
        end++;
    }
    let head = heads[group.y];
    let after = state_place(head, first, 1u);
    for (var channel = index; channel < channels(); channel += THREADS) {
        cache_store(past(after, inputs_index(channel)), last_inputs(head, end - 1u, channel));
    }
    let size = args.shape.value_size;
    if index >= size {
        return;
    }

    var state: array<vec4f, KEY_QUADS>;
    for (var k = 0u; k < KEY_QUADS; k++) {
        state[k] = state_before(head, first, k * size + index);
    }
    let out_stride = 8u * ceil_div(args.shape.value_heads * size, 8u);
    for (var row = first; row < end; row++) {
        let query = record_of(row, head.index);
        let key = query + KEY_QUADS;
        let gates = records[query + record_quads() - 1u];
        var recalled = vec4f();
        for (var k = 0u; k < KEY_QUADS; k++) {
            state[k] *= gates.x;
            recalled = fma(state[k], records[key + k], recalled);
        }
        let value = records[key + KEY_QUADS + index / 4u][index % 4u];
        let change = vec4f(gates.y * (value - dot(recalled, vec4f(1.0))));
        var result = vec4f();
        for (var k = 0u; k < KEY_QUADS; k++) {
            state[k] = fma(change, records[key + k], state[k]);
            result = fma(state[k], records[query + k], result);
        }
        out[row * out_stride + head.index * size + index] = dot(result, vec4f(1.0));
    }
    for (var k = 0u; k < KEY_QUADS; k++) {
        cache_store(past(after, k * size + index), state[k]);
    }
}
