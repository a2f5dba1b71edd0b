// Reads a packed weight, as include/weights.wgsl asks. src/weights/slab.rs describes the layout, and sets the
// constants that leave only one format's branches.
//
// Every vector has one lane for each row of a slab. A chunk of 32 columns takes BITS loads of 16 bytes for its
// codes, and one or two for its scales, which are decoded once.

const CHUNK_PACKS = 4u;
const COPIES = select(1u, 2u, HAS_MINIMA);

@group(0) @binding(1) var<storage> weight: array<vec4u>;

// Cards serialise constant loads that differ between threads, but not these.
var<workgroup> levels: array<f32, 16>;

fn prepare_weights(index: u32) {
    if HAS_LEVELS {
        if index < 16u {
            levels[index] = LEVELS[index];
        }
        workgroupBarrier();
    }
}

// Floats with these many bits of exponent and mantissa. No step meets a subnormal, which a device may flush.
fn small_floats(bits: vec4u, exponent: u32, mantissa: u32) -> vec4f {
    let rebias = (128u - (1u << (exponent - 1u))) << 23u;
    let magnitude = bits & vec4u((1u << (exponent + mantissa)) - 1u);
    let normal = bitcast<vec4f>((magnitude << vec4u(23u - mantissa)) + rebias);
    // The second is the smaller only if the exponent is zero, where it takes away the implicit one.
    let size = min(normal, 2.0 * normal - bitcast<f32>(rebias + (1u << 23u)));
    let sign = (bits << vec4u(31u - exponent - mantissa)) & vec4u(0x80000000u);
    return bitcast<vec4f>(bitcast<vec4u>(size) | sign);
}

fn scales_of(words: vec4u) -> vec4f {
    if SCALE_WORDS == 4u {
        return bitcast<vec4f>(words);
    }
    let halves = words.xxyy >> vec4u(0u, 16u, 0u, 16u);
    if SCALES_ARE_F16 {
        return small_floats(halves, 5u, 10u);
    }
    return bitcast<vec4f>(halves << vec4u(16u));
}

fn factors_of(word: u32) -> vec4f {
    if CHUNK_GROUPS == 0u {
        return vec4f(1.0);
    } else if FACTORS_ARE_E4M3 {
        return small_floats(bytes_of(word), 4u, 3u);
    } else if FACTORS_ARE_E8M0 {
        return bitcast<vec4f>(max(bytes_of(word) << vec4u(23u), vec4u(1u << 22u)));
    }
    return signed_bytes_of(word);
}

// A chunk's scales and minimum scales, and its factors or zeros, as they are stored.
struct Terms {
    scales: vec4u,
    bytes: vec4u,
}

// One of the records of 1, 2 or 4 words that follow `start`, in the first lanes.
fn load_record(start: u32, index: u32, words: u32) -> vec4u {
    let all = weight[start + index * words / 4u];
    if words == 1u {
        return vec4u(all[index % 4u]);
    }
    return select(all, all.zwxy, words == 2u && index % 2u == 1u);
}

fn load_terms(start: u32, chunk: u32) -> Terms {
    let block = chunk / args.slab.block_chunks;
    var terms = Terms(load_record(start + BITS * chunks(), block, SCALE_WORDS * COPIES), vec4u());
    if HAS_ZEROS {
        terms.bytes = load_record(start + args.slab.first_byte, block, 1u);
    } else if CHUNK_GROUPS > 0u {
        terms.bytes = load_record(start + args.slab.first_byte, chunk, CHUNK_GROUPS * COPIES);
    }
    return terms;
}

// An element is its code's value times `scale`, plus `offset`.
struct Affine {
    scale: vec4f,
    offset: vec4f,
}

fn affine_of(terms: Terms, is_second_half: bool) -> Affine {
    let second = select(terms.bytes.yy, terms.bytes.zw, HAS_MINIMA);
    let bytes = select(terms.bytes.xy, second, CHUNK_GROUPS == 2u && is_second_half);
    let scale = factors_of(bytes.x) * scales_of(terms.scales);
    if HAS_MINIMA {
        return Affine(scale, -factors_of(bytes.y) * scales_of(terms.scales.zwxy));
    } else if HAS_ZEROS {
        return Affine(scale, -vec4f(bytes_of(bytes.x)) * scale);
    }
    return Affine(scale, -f32(1u << (BITS - 1u)) * scale);
}

// The word of a chunk that a column's code starts in, and the one that it may end in.
fn words_of(column: u32) -> vec2u {
    return (column * BITS + vec2u(0u, BITS - 1u)) / 8u;
}

// The codes of one column of each of a chunk's four packs, a byte each.
fn codes_of(first: vec4u, last: vec4u, column: u32) -> vec4u {
    const WHOLE = ((1u << BITS) - 1u) * 0x01010101u;
    let shift = column * BITS % 8u;
    if 8u % BITS == 0u {
        return (first >> vec4u(shift)) & vec4u(WHOLE);
    }
    let in_first = min(BITS, 8u - shift);
    let mask = ((1u << in_first) - 1u) * 0x01010101u;
    return ((first >> vec4u(shift)) & vec4u(mask)) | ((last << vec4u(in_first)) & vec4u(WHOLE ^ mask));
}

fn elements_of(codes: vec4u, piece: u32, affine: Affine) -> vec4f {
    let code = (codes >> vec4u(8u * piece)) & vec4u(255u);
    if HAS_LEVELS {
        return vec4f(levels[code.x], levels[code.y], levels[code.z], levels[code.w]) * affine.scale;
    } else if CODES_ARE_E4M3 {
        return small_floats(code, 4u, 3u) * affine.scale;
    }
    return fma(vec4f(code), affine.scale, affine.offset);
}

struct Chunk {
    codes: array<vec4u, 8>,
    halves: array<Affine, 2>,
}

fn load_chunk(row: u32, chunk: u32) -> Chunk {
    let start = row / 4u * args.slab.size;
    var words: array<vec4u, BITS>;
    for (var word = 0u; word < BITS; word++) {
        words[word] = weight[start + word * chunks() + chunk];
    }
    let terms = load_terms(start, chunk);
    var codes: array<vec4u, 8>;
    for (var column = 0u; column < 8u; column++) {
        codes[column] = codes_of(words[words_of(column).x], words[words_of(column).y], column);
    }
    return Chunk(codes, array(affine_of(terms, false), affine_of(terms, true)));
}

fn unpack_chunk(chunk: Chunk, piece: u32) -> Columns {
    let scale = select(chunk.halves[0].scale, chunk.halves[1].scale, piece >= 2u);
    let affine = Affine(scale, select(chunk.halves[0].offset, chunk.halves[1].offset, piece >= 2u));
    let low = mat4x4f(
        elements_of(chunk.codes[0], piece, affine),
        elements_of(chunk.codes[1], piece, affine),
        elements_of(chunk.codes[2], piece, affine),
        elements_of(chunk.codes[3], piece, affine),
    );
    let high = mat4x4f(
        elements_of(chunk.codes[4], piece, affine),
        elements_of(chunk.codes[5], piece, affine),
        elements_of(chunk.codes[6], piece, affine),
        elements_of(chunk.codes[7], piece, affine),
    );
    return Columns(low, high);
}

// A thread's share of a tile is one column of both packs of one slab. The tile is [column][slab].
struct Share {
    first: vec4u,
    last: vec4u,
    terms: Terms,
}

var<workgroup> weight_tile: array<vec4f, 256>;

fn load_share(first_row: u32, rows: u32, k: u32, index: u32) -> Share {
    let start = (first_row + min(index % 16u * 4u, rows - 1u)) / 4u * args.slab.size;
    let chunk = min(k / CHUNK_PACKS, chunks() - 1u);
    let at = start + words_of(index / 16u) * chunks() + chunk;
    return Share(weight[at.x], weight[at.y], load_terms(start, chunk));
}

fn stage_share(share: Share, k: u32, index: u32) {
    let piece = k % CHUNK_PACKS;
    let codes = codes_of(share.first, share.last, index / 16u);
    let affine = affine_of(share.terms, piece >= 2u);
    weight_tile[index] = elements_of(codes, piece, affine);
    weight_tile[128u + index] = elements_of(codes, piece + 1u, affine);
}

fn staged(slab: u32, quad: u32) -> mat4x4f {
    let at = 64u * quad + slab;
    return mat4x4f(weight_tile[at], weight_tile[at + 16u], weight_tile[at + 32u], weight_tile[at + 48u]);
}
