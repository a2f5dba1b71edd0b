// Attention in its plain form: a thread takes one head of one row through the whole context, one
// position at a time, and shares nothing.
//
// Grid: (rows, heads / THREADS).

@group(0) @binding(2) var<storage> rows: array<Row>;
@group(0) @binding(3) var<storage> queries: array<f32>;

@compute @workgroup_size(1, THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.y >= args.kv_heads * args.sharing {
        return;
    }
    let row = rows[args.first + id.x];
    let own = Query(id.x, id.y);
    var query: array<vec4f, 2u * KEY_PACKS>;
    for (var i = 0u; i < args.key_size; i++) {
        query[i / 4u][i % 4u] = queries[query_start(own, args.key_size) + i] * args.scale;
    }

    let origin = table_origin(row.sequence);
    var largest = MASKED;
    var total = 0.0;
    var sums: array<vec4f, 2u * VALUE_PACKS>;
    for (var position = first_key(row.position); position <= row.position; position++) {
        let head = head_place(origin, position, id.y / args.sharing);
        let scales = cache_scales(head, position);
        var score = 0.0;
        for (var p = 0u; p < KEY_PACKS; p++) {
            let key = unpack(cache_load(key_place(head, position, p)));
            score += dot(query[2u * p], key.low) + dot(query[2u * p + 1u], key.high);
        }
        score = capped(vec4f(score * scales.x)).x;
        let now = max(largest, score);
        let shrink = exp(largest - now);
        let weight = exp(score - now);
        largest = now;
        total = total * shrink + weight;
        for (var p = 0u; p < VALUE_PACKS; p++) {
            let value = unpack(cache_load(value_place(head, position, p)));
            sums[2u * p] = sums[2u * p] * shrink + value.low * (weight * scales.y);
            sums[2u * p + 1u] = sums[2u * p + 1u] * shrink + value.high * (weight * scales.y);
        }
    }
    for (var i = 0u; i < args.value_size; i++) {
        finish(own, i, sums[i / 4u][i % 4u], total, largest);
    }
}
