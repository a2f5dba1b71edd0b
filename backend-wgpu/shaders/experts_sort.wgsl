// Sorts a band's pairs by expert, by counting, and cuts each expert's into tiles. The other tiles
// stay as experts_route.wgsl left them, empty. The order within an expert differs from run to run,
// and no sum depends on it.
//
// Grid: (1).

struct Args {
    pairs: u32,
    tile_rows: u32,
    count: u32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> routes: array<Route>;

var<workgroup> counts: array<atomic<u32>, MAX_EXPERTS>;
// Each expert's next free place.
var<workgroup> places: array<atomic<u32>, MAX_EXPERTS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32) {
    for (var expert = index; expert < args.count; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();
    for (var pair = index; pair < args.pairs; pair += THREADS) {
        atomicAdd(&counts[routes[pair].expert], 1u);
    }
    workgroupBarrier();
    for (var expert = index; expert < args.count; expert += THREADS) {
        var start = 0u;
        var tile = 0u;
        for (var other = 0u; other < expert; other++) {
            let rows = atomicLoad(&counts[other]);
            start += rows;
            tile += ceil_div(rows, args.tile_rows);
        }
        atomicStore(&places[expert], start);
        let end = start + atomicLoad(&counts[expert]);
        for (; start < end; start += args.tile_rows) {
            routes[tile].tile_start = start;
            routes[tile].tile_rows = min(end - start, args.tile_rows);
            tile++;
        }
    }
    workgroupBarrier();
    for (var pair = index; pair < args.pairs; pair += THREADS) {
        let place = atomicAdd(&places[routes[pair].expert], 1u);
        routes[place].sorted = pair;
    }
}
