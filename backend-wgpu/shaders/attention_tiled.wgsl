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
// Grid: (tiles, KV heads, splits). With more than one split, attention_merge.wgsl finishes.

const LINES = 4u * QUADS;
const LANES = THREADS / (PACKS * QUADS);
const HEAD = 8u * PACKS;
// Below any score, and finite when one is subtracted from it.
const MASKED = -1e30f;

@group(0) @binding(0) var<storage> tiles: array<Tile>;
@group(0) @binding(1) var<storage> blocks: array<u32>;
@group(0) @binding(2) var<storage> queries: array<f32>;
@group(0) @binding(3) var<storage, read_write> out: array<f32>;
@group(0) @binding(4) var<storage, read_write> partials: array<f32>;

// First the queries as [quad][element], and at the end the sums as [lane][quad][element].
var<workgroup> stage: array<vec4f, 8u * THREADS>;
// Each position's weight, as [quad][position].
var<workgroup> weights: array<vec4f, QUADS * THREADS>;
// The largest score and the total weight of each quad.
var<workgroup> summary: array<array<vec4f, 2>, QUADS>;

fn load_queries(tile: Tile, kv_head: u32, index: u32) {
    for (var i = index; i < QUADS * HEAD; i += THREADS) {
        var quad = vec4f();
        for (var j = 0u; j < 4u; j++) {
            let line = i / HEAD * 4u + j;
            if line < tile.lines && i % HEAD < args.head_size {
                quad[j] = queries[line_start(tile, kv_head, line) + i % HEAD] * args.scale;
            }
        }
        stage[i] = quad;
    }
}

fn add_scores(scores: vec4f, key: vec4f, at: u32) -> vec4f {
    let first_two = fma(key.yyyy, stage[at + 1u], fma(key.xxxx, stage[at], scores));
    return fma(key.wwww, stage[at + 3u], fma(key.zzzz, stage[at + 2u], first_two));
}

fn store_lines(tile: Tile, group: vec3u, index: u32) {
    for (var i = index; i < QUADS * HEAD; i += THREADS) {
        let quad = i / HEAD;
        let element = i % HEAD;
        var sums = stage[i];
        for (var lane = 1u; lane < LANES; lane++) {
            sums += stage[lane * QUADS * HEAD + i];
        }
        let largest = summary[quad][0];
        let total = summary[quad][1];
        for (var j = 0u; j < 4u && 4u * quad + j < tile.lines && element < args.head_size; j++) {
            if args.splits == 1u {
                out[line_start(tile, group.y, 4u * quad + j) + element] = sums[j] / total[j];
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
    let tile = tiles[args.first_tile + group.x];
    let start = first_key(tile) + group.z * args.span;
    let end = min(start + args.span, line_position(tile, tile.lines - 1u) + 1u);
    if start >= end {
        return;
    }
    let earliest = max(tile.position + 1u, args.window) - args.window;
    load_queries(tile, group.y, thread.index);
    workgroupBarrier();

    let piece = thread.index % PACKS;
    let quad = thread.index / PACKS % QUADS;
    let lane = thread.index / (PACKS * QUADS);

    var positions: array<vec4u, QUADS>;
    var largest: array<vec4f, QUADS>;
    // Over this thread's keys only, until the end.
    var totals: array<vec4f, QUADS>;
    for (var q = 0u; q < QUADS; q++) {
        positions[q] = tile.position + (tile.first_line % args.sharing + 4u * q + vec4u(0u, 1u, 2u, 3u)) / args.sharing;
        largest[q] = vec4f(MASKED);
    }
    var sums: array<vec4f, 8>;

    for (var first = start; first < end; first += THREADS) {
        let position = first + thread.index;
        var scores: array<vec4f, QUADS>;
        for (var q = 0u; q < QUADS; q++) {
            scores[q] = vec4f();
        }
        if earliest <= position && position < end {
            let head = head_place(blocks[tile.table + position / BLOCK], group.y);
            for (var p = 0u; p < PACKS; p++) {
                let key = unpack(cache_load(key_place(head, position, p)));
                for (var q = 0u; q < QUADS; q++) {
                    let at = q * HEAD + 8u * p;
                    scores[q] = add_scores(add_scores(scores[q], key.low, at), key.high, at + 4u);
                }
            }
        }

        var shrink = vec4f(1.0);
        for (var q = 0u; q < QUADS; q++) {
            let is_past = vec4u(position) <= min(positions[q], vec4u(end - 1u));
            let seen = is_past & (positions[q] - position < vec4u(args.window));
            // The barriers in here also end the last round's reads of `weights`.
            let now = max(largest[q], group_max(thread, select(vec4f(MASKED), scores[q], seen)));
            let factor = select(vec4f(1.0), exp(largest[q] - now), now > largest[q]);
            let weight = select(vec4f(), exp(scores[q] - now), seen);
            largest[q] = now;
            totals[q] = fma(totals[q], factor, weight);
            weights[q * THREADS + thread.index] = weight;
            shrink = select(shrink, factor, q == quad);
        }
        workgroupBarrier();

        for (var e = 0u; e < 8u; e++) {
            sums[e] *= shrink;
        }
        let count = select(0u, min(end - first, THREADS), lane < LANES);
        for (var i = lane; i < count; i += LANES) {
            if first + i < earliest {
                continue;
            }
            let head = head_place(blocks[tile.table + (first + i) / BLOCK], group.y);
            let value = unpack(cache_load(value_place(head, i, piece)));
            let weight = weights[quad * THREADS + i];
            for (var e = 0u; e < 4u; e++) {
                sums[e] = fma(vec4f(value.low[e]), weight, sums[e]);
                sums[e + 4u] = fma(vec4f(value.high[e]), weight, sums[e + 4u]);
            }
        }
    }

    for (var q = 0u; q < QUADS; q++) {
        let total = group_sum(thread, totals[q]);
        if thread.index == 0u {
            summary[q] = array(largest[q], total);
        }
    }
    for (var e = 0u; e < 8u; e++) {
        stage[8u * thread.index + e] = sums[e];
    }
    workgroupBarrier();
    store_lines(tile, group, thread.index);
}
