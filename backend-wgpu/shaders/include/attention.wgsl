// What the forms of Attention share: their arguments, their last step, and where a tile's lines are.

struct Args {
    // The launch's first tile or, in the plain form, its first row.
    first: u32,
    // Positions in one split of the context, and the most splits that any tile has.
    span: u32,
    splits: u32,
    // Query heads to a KV head.
    sharing: u32,
    kv_heads: u32,
    key_size: u32,
    value_size: u32,
    scale: f32,
    // 0 for none.
    cap: f32,
    window: u32,
    has_sinks: u32,
    page: Page,
}

// Below any score, and finite when one is subtracted from it.
const MASKED = -1e30f;

var<immediate> args: Args;
@group(0) @binding(0) var<storage> sinks: array<f32>;
@group(0) @binding(1) var<storage, read_write> out: array<f32>;

// A row of the band, and one of its query heads.
struct Query {
    row: u32,
    head: u32,
}

// Where its head starts: in the queries if `size` is a key's, and in the output if it is a value's.
fn query_start(query: Query, size: u32) -> u32 {
    return query.row * 8u * ceil_div(args.kv_heads * args.sharing * size, 8u) + query.head * size;
}

// The first position that the query at `position` sees.
fn first_key(position: u32) -> u32 {
    return max(position + 1u, args.window) - args.window;
}

fn capped(scores: vec4f) -> vec4f {
    if args.cap != 0.0 {
        return soft_cap(scores, args.cap);
    }
    return scores;
}

// Stores one element of the output. `sum` and `total` are weighted by exp(score - largest).
fn finish(query: Query, element: u32, sum: f32, total: f32, largest: f32) {
    var divisor = total;
    if args.has_sinks != 0u {
        divisor += exp(min(sinks[query.head] - largest, 80.0));
    }
    out[query_start(query, args.value_size) + element] = sum / divisor;
}

fn line_query(tile: Tile, kv_head: u32, line: u32) -> Query {
    let counted = tile.first_line + line;
    return Query(counted / args.sharing, kv_head * args.sharing + counted % args.sharing);
}

fn line_position(tile: Tile, line: u32) -> u32 {
    return tile.position + (tile.first_line % args.sharing + line) / args.sharing;
}

// Where a tile's first split starts: on a multiple of THREADS, whatever the step.
fn first_round(tile: Tile) -> u32 {
    return first_key(tile.position) / THREADS * THREADS;
}

const MOST_LINES = 16u;

// Where a split's result for a line starts: its largest score, its total weight, then its sums.
fn partial_start(tile: u32, kv_head: u32, split: u32, line: u32) -> u32 {
    return (((tile * args.kv_heads + kv_head) * args.splits + split) * MOST_LINES + line) * (args.value_size + 2u);
}
