// How kernels read a weight, whatever its encoding. A slab is four rows that start at a multiple of four, and a
// chunk is CHUNK_PACKS packs of a slab. `args` has the `packs` in a row, and a `slab`.
//
// One of weights/ declares binding 1 and these functions:
//
//   prepare_weights(index)                           every thread calls it first
//   load_chunk(row, chunk) -> Chunk                  of the slab that starts at `row`
//   unpack_chunk(chunk, piece) -> Columns            one of its packs
//
// For matmul_tiled.wgsl, 128 threads bring packs k and k + 1 of 64 rows to workgroup memory:
//
//   load_share(first_row, rows, k, index) -> Share   rows past `rows` repeat earlier ones
//   stage_share(share, k, index)
//   staged(slab, quad) -> mat4x4f                    four of the 16 columns
//
// Past a row's last column a weight is finite, but need not be zero.

// A packed slab's layout, as src/weights/slab.rs gives it.
struct Slab {
    // Chunks that share a scale.
    block_chunks: u32,
    // Where its bytes start, and where it ends, in vectors.
    first_byte: u32,
    size: u32,
}

// Eight columns of a slab, each a vector of its four rows.
struct Columns {
    low: mat4x4f,
    high: mat4x4f,
}

// Vectors between the quads of a tile. The padding puts the two threads that fill one row in different banks.
const TILE_STRIDE = 66u;

fn chunks() -> u32 {
    return ceil_div(args.packs, CHUNK_PACKS);
}
