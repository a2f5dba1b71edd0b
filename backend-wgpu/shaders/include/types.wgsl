// What every kernel may name. The records mirror the structs of src/feed.rs, src/pool.rs and
// src/ops/attention/tiles.rs.
//
// Activations are row-major f32. Every row, of activations or dense weights, is padded with zeros to a
// multiple of eight elements, and no kernel may leave anything else in the padding.

struct Eight {
    low: vec4f,
    high: vec4f,
}

// One token of the step.
struct Row {
    token: u32,
    slot: u32,
    position: u32,
    // Its sequence's index in the step.
    sequence: u32,
}

// Some consecutive lines of one sequence. A line is one token's query for one head, among the
// heads that share a KV head.
struct Tile {
    // Counted over the band of rows: row * sharing + head.
    first_line: u32,
    lines: u32,
    // The position of the first line's token.
    position: u32,
    sequence: u32,
}

// Where one layer's keys and values, or one head's state, are in the pool.
struct Page {
    // Blocks in an entry of its table, and the one among them that holds it.
    entry_blocks: u32,
    part: u32,
    // Blocks in each buffer of its region, packs in each of them, and its own first pack there. A
    // state's packs are vectors of four floats.
    buffer_blocks: u32,
    block_packs: u32,
    offset: u32,
}

// Stands for minus infinity, which WGSL does not promise to keep.
const LOWEST = -3.4028234e38f;

fn ceil_div(a: u32, b: u32) -> u32 {
    return (a + b - 1u) / b;
}

fn bytes_of(word: u32) -> vec4u {
    return (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u);
}

fn signed_bytes_of(word: u32) -> vec4f {
    return vec4f(bitcast<vec4i>(vec4u(word) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u));
}

// By bits, because a compiler may assume that no float is NaN.
fn is_nan(x: vec4f) -> vec4<bool> {
    return (bitcast<vec4u>(x) & vec4u(0x7fffffffu)) > vec4u(0x7f800000u);
}

// Some devices' tanh overflows far from zero, where it is 1 to the last bit.
fn soft_cap(x: vec4f, cap: f32) -> vec4f {
    return select(cap * tanh(clamp(x / cap, vec4f(-15.0), vec4f(15.0))), x, is_nan(x));
}

// MurmurHash3's finaliser.
fn scramble(bits: u32) -> u32 {
    var h = (bits ^ (bits >> 16u)) * 0x85ebca6bu;
    h = (h ^ (h >> 13u)) * 0xc2b2ae35u;
    return h ^ (h >> 16u);
}

// The bits of each value, rounded to nearest even with its `dropped` lowest bits cleared. Devices
// may truncate when they narrow a float, and NaN must not carry over into a number.
fn round_bits(values: vec4f, dropped: u32) -> vec4u {
    let bits = bitcast<vec4u>(values);
    let mask = (1u << dropped) - 1u;
    let rounded = (bits + (mask >> 1u) + ((bits >> vec4u(dropped)) & vec4u(1u))) & vec4u(~mask);
    return select(rounded, vec4u(0x7fc00000u), is_nan(values));
}
