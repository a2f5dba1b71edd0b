// Joins the splits of attention_tiled.wgsl, in order. A thread takes one element of one line.
//
// Grid: (tiles, KV heads).

@group(0) @binding(2) var<storage> tiles: array<Tile>;
@group(0) @binding(3) var<storage> partials: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3u) {
    let tile = tiles[args.first + group.x];
    for (var i = index; i < tile.lines * args.value_size; i += THREADS) {
        let line = i / args.value_size;
        let element = i % args.value_size;
        let splits = (line_position(tile, line) - first_round(tile)) / args.span + 1u;
        var largest = LOWEST;
        for (var split = 0u; split < splits; split++) {
            largest = max(largest, partials[partial_start(group.x, group.y, split, line)]);
        }
        var total = 0.0;
        var sum = 0.0;
        for (var split = 0u; split < splits; split++) {
            let start = partial_start(group.x, group.y, split, line);
            let factor = exp(partials[start] - largest);
            total += factor * partials[start + 1u];
            sum += factor * partials[start + 2u + element];
        }
        finish(line_query(tile, group.y, line), element, sum, total, largest);
    }
}
