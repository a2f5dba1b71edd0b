// Paged attention with online softmax: bound by reading the cache in decode, and by arithmetic in
// prefill.
//
// A workgroup takes one KV head and a tile of up to 4 * QUADS lines, so the heads of a group and
// neighbouring tokens share every read of the cache. Lines go four to a vector. It walks the context
// THREADS positions at a time, from a multiple of THREADS:
//   - for scores, a thread takes one key and every line, with the queries in workgroup memory;
//   - for sums, it takes one pack of the values for one quad of lines, and one position in LANES.
// A masked position adds an exact zero, so a line's bits do not depend on its neighbours.
//
// Workgroup memory holds 8 KiB of queries. A tile with more, such as 16 lines of 256 or 8 of 512,
// takes its heads in SLICES: each round stages the queries slice by slice, and a thread sums one pack
// of each slice. That costs less than a second tile's reads of the cache.
//
// Grid: (tiles, KV heads, splits). With more than one split, attention_merge.wgsl finishes.

// Packs in a slice. The last slice may be short.
const KEY_SLICE = (KEY_PACKS + SLICES - 1u) / SLICES;
const VALUE_SLICE = (VALUE_PACKS + SLICES - 1u) / SLICES;
const LANES = THREADS / (VALUE_SLICE * QUADS);

@group(0) @binding(2) var<storage> tiles: array<Tile>;
@group(0) @binding(3) var<storage, read_write> partials: array<f32>;
@group(0) @binding(4) var<storage> queries: array<f32>;

// One slice: of the queries as [quad][element], and at the end of the sums as [lane][quad][element].
var<workgroup> stage: array<vec4f, 8u * THREADS>;
// Each position's weight, times its value's scale, as [quad][position].
var<workgroup> weights: array<vec4f, QUADS * THREADS>;
// The largest score and the total weight of each quad.
var<workgroup> summary: array<array<vec4f, 2>, QUADS>;

// Lines past the tile's last repeat it, and are never stored.
fn quad_starts(tile: Tile, kv_head: u32, quad: u32) -> vec4u {
    var starts: vec4u;
    for (var j = 0u; j < 4u; j++) {
        starts[j] = query_start(line_query(tile, kv_head, min(4u * quad + j, tile.lines - 1u)), args.key_size);
    }
    return starts;
}

fn stage_queries(starts: vec4u, quad: u32, slice: u32, index: u32) {
    const SIZE = 8u * KEY_SLICE;
    for (var i = index; i < SIZE; i += THREADS) {
        var four = vec4f();
        if slice * SIZE + i < args.key_size {
            let at = starts + slice * SIZE + i;
            four = vec4f(queries[at.x], queries[at.y], queries[at.z], queries[at.w]) * args.scale;
        }
        stage[quad * SIZE + i] = four;
    }
}

fn add_scores(scores: vec4f, key: vec4f, at: u32) -> vec4f {
    let first_two = fma(key.yyyy, stage[at + 1u], fma(key.xxxx, stage[at], scores));
    return fma(key.wwww, stage[at + 3u], fma(key.zzzz, stage[at + 2u], first_two));
}

fn store_slice(tile: Tile, group: vec3u, slice: u32, index: u32) {
    const SIZE = 8u * VALUE_SLICE;
    for (var i = index; i < QUADS * SIZE; i += THREADS) {
        let quad = i / SIZE;
        let element = slice * SIZE + i % SIZE;
        var sums = stage[i];
        for (var lane = 1u; lane < LANES; lane++) {
            sums += stage[lane * QUADS * SIZE + i];
        }
        let largest = summary[quad][0];
        let total = summary[quad][1];
        for (var j = 0u; j < 4u && 4u * quad + j < tile.lines && element < args.value_size; j++) {
            if args.splits == 1u {
                finish(line_query(tile, group.y, 4u * quad + j), element, sums[j], total[j], largest[j]);
            } else {
                let start = partial_start(group.x, group.y, group.z, 4u * quad + j);
                partials[start + 2u + element] = sums[j];
                if element < 2u {
                    partials[start + element] = select(total[j], largest[j], element == 0u);
                }
            }
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
    let tile = tiles[args.first + group.x];
    let start = first_round(tile) + group.z * args.span;
    let end = min(start + args.span, line_position(tile, tile.lines - 1u) + 1u);
    if start >= end {
        return;
    }
    // No line sees an earlier position, and the table may have no entry for one.
    let earliest = first_key(tile.position);
    let origin = table_origin(tile.sequence);

    let piece = thread.index % VALUE_SLICE;
    let quad = thread.index / VALUE_SLICE % QUADS;
    let lane = thread.index / (VALUE_SLICE * QUADS);

    var starts: array<vec4u, QUADS>;
    var positions: array<vec4u, QUADS>;
    var largest: array<vec4f, QUADS>;
    // Over this thread's keys only, until the end.
    var totals: array<vec4f, QUADS>;
    for (var q = 0u; q < QUADS; q++) {
        starts[q] = quad_starts(tile, group.y, q);
        positions[q] = tile.position + (tile.first_line % args.sharing + 4u * q + vec4u(0u, 1u, 2u, 3u)) / args.sharing;
        largest[q] = vec4f(MASKED);
        if SLICES == 1u {
            stage_queries(starts[q], q, 0u, thread.index);
        }
    }
    var sums: array<vec4f, 8u * SLICES>;
    workgroupBarrier();

    for (var first = start; first < end; first += THREADS) {
        let position = first + thread.index;
        var scores: array<vec4f, QUADS>;
        for (var q = 0u; q < QUADS; q++) {
            scores[q] = vec4f();
        }
        var scales = vec2f(1.0);
        for (var s = 0u; s < SLICES; s++) {
            if SLICES > 1u {
                workgroupBarrier();
                for (var q = 0u; q < QUADS; q++) {
                    stage_queries(starts[q], q, s, thread.index);
                }
                workgroupBarrier();
            }
            if earliest <= position && position < end {
                let head = head_place(origin, position, group.y);
                scales = cache_scales(head, position);
                for (var p = 0u; p < min(KEY_SLICE, KEY_PACKS - s * KEY_SLICE); p++) {
                    let key = unpack(cache_load(key_place(head, position, s * KEY_SLICE + p)));
                    for (var q = 0u; q < QUADS; q++) {
                        let at = 8u * (q * KEY_SLICE + p);
                        scores[q] = add_scores(add_scores(scores[q], key.low, at), key.high, at + 4u);
                    }
                }
            }
        }

        var shrink = vec4f(1.0);
        for (var q = 0u; q < QUADS; q++) {
            let score = capped(scores[q] * scales.x);
            let is_past = vec4u(position) <= min(positions[q], vec4u(end - 1u));
            let seen = is_past & (positions[q] - position < vec4u(args.window));
            // The barriers in here also end the last round's reads of `weights`.
            let now = max(largest[q], group_max(thread, select(vec4f(MASKED), score, seen)));
            let factor = select(vec4f(1.0), exp(largest[q] - now), now > largest[q]);
            let weight = select(vec4f(), exp(score - now), seen);
            largest[q] = now;
            totals[q] = fma(totals[q], factor, weight);
            weights[q * THREADS + thread.index] = weight * scales.y;
            shrink = select(shrink, factor, q == quad);
        }
        workgroupBarrier();

        for (var e = 0u; e < 8u * SLICES; e++) {
            sums[e] *= shrink;
        }
        let skipped = ceil_div(max(earliest, first + lane) - (first + lane), LANES) * LANES;
        let count = select(0u, min(end - first, THREADS), lane < LANES);
        for (var i = lane + skipped; i < count; i += LANES) {
            let head = head_place(origin, first + i, group.y);
            let weight = weights[quad * THREADS + i];
            for (var s = 0u; s < SLICES; s++) {
                // Past a short slice it repeats the last pack, whose sums are never stored.
                let value = unpack(cache_load(value_place(head, i, min(s * VALUE_SLICE + piece, VALUE_PACKS - 1u))));
                for (var e = 0u; e < 4u; e++) {
                    sums[8u * s + e] = fma(vec4f(value.low[e]), weight, sums[8u * s + e]);
                    sums[8u * s + e + 4u] = fma(vec4f(value.high[e]), weight, sums[8u * s + e + 4u]);
                }
            }
        }
    }

    for (var q = 0u; q < QUADS; q++) {
        let total = group_sum(thread, totals[q]);
        if thread.index == 0u {
            summary[q] = array(largest[q], total);
        }
    }
    for (var s = 0u; s < SLICES; s++) {
        if s > 0u {
            workgroupBarrier();
        }
        for (var e = 0u; e < 8u; e++) {
            stage[8u * thread.index + e] = sums[8u * s + e];
        }
        workgroupBarrier();
        store_slice(tile, group, s, thread.index);
    }
}
