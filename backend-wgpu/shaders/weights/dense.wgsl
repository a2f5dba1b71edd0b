// Reads a dense weight, as include/weights.wgsl asks. Its rows are whole packs, one row after another.

const CHUNK_PACKS = 1u;

@group(0) @binding(1) var<storage> weight: array<Pack>;

fn prepare_weights(index: u32) {}

alias Chunk = array<Pack, 4>;

fn load_chunk(row: u32, chunk: u32) -> Chunk {
    let at = row * args.packs + chunk;
    return Chunk(weight[at], weight[at + args.packs], weight[at + 2u * args.packs], weight[at + 3u * args.packs]);
}

fn unpack_chunk(chunk: Chunk, piece: u32) -> Columns {
    let a = unpack(chunk[0]);
    let b = unpack(chunk[1]);
    let c = unpack(chunk[2]);
    let d = unpack(chunk[3]);
    return Columns(transpose(mat4x4f(a.low, b.low, c.low, d.low)), transpose(mat4x4f(a.high, b.high, c.high, d.high)));
}

// A thread's share of a tile is one pack of one row. The tile is [k / 4][row], with vectors along K. Rows are
// dealt out, row 4t + j at place 16j + t, so that neighbouring threads read neighbouring vectors.
alias Share = Pack;

var<workgroup> weight_tile: array<vec4f, 4u * TILE_STRIDE>;

fn load_share(first_row: u32, rows: u32, k: u32, index: u32) -> Share {
    let place = index / 2u;
    let row = first_row + min(place % 16u * 4u + place / 16u, rows - 1u);
    if k + index % 2u < args.packs {
        return weight[row * args.packs + k + index % 2u];
    }
    return Share();
}

fn stage_share(share: Share, k: u32, index: u32) {
    let at = index % 2u * 2u * TILE_STRIDE + index / 2u;
    let unpacked = unpack(share);
    weight_tile[at] = unpacked.low;
    weight_tile[at + TILE_STRIDE] = unpacked.high;
}

fn staged(slab: u32, quad: u32) -> mat4x4f {
    let at = quad * TILE_STRIDE + slab;
    return transpose(mat4x4f(weight_tile[at], weight_tile[at + 16u], weight_tile[at + 32u], weight_tile[at + 48u]));
}
