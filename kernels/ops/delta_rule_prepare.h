// All of the chunked delta rule that does not need the state. delta_rule_chunked.cu has the algebra.
//
// A block takes one key head of one chunk. The first in z convolves the query and key, multiplies them, and
// makes T and P for up to four of the value heads that share them. More heads take more such blocks. Each
// block after those convolves one head's values. Bound by memory.
#pragma once

#include "delta_rule.h"

// No element of Q, K, T or P is above 1, and they are stored times this. Small ones would be f16 subnormals,
// which lose digits on every card and are flushed on some.
constexpr float ONE = 0x1p14f;

// Rows of CHUNKS in shared memory. One chunk of padding puts eight rows in a row on different banks.
template <u32 CHUNKS>
struct PaddedRows {
    static constexpr u32 ROW_CHUNKS = CHUNKS, BYTES = DELTA_CHUNK * (CHUNKS + 1) * sizeof(Chunk);

    DEVICE static u32 offset(u32 row, u32 chunk) { return (row * (CHUNKS + 1) + chunk) * sizeof(Chunk); }
};

constexpr u32 HEAD_CHUNKS = DELTA_HEAD / 8;
// A token's query and then its key.
using UnitRows = PaddedRows<2 * HEAD_CHUNKS>;

// A value head's index in the arrays of the workspace.
DEVICE u64 record_of(const DeltaArguments& a, u32 row, u32 head) { return u64(row) * a.value_heads + head; }

DEVICE Chunk* units_of(const DeltaArguments& a, u32 row, u32 key_head) {
    return a.workspace.units + (u64(row) * a.key_heads + key_head) * UnitRows::ROW_CHUNKS;
}

template <class Format>
struct PrepareChunks {
    // A thread convolves eight channels of RUN tokens. Later, DELTA_CHUNK threads take each of HEADS value
    // heads.
    static constexpr u32 RUN = 4, THREADS = DELTA_CHUNK / RUN * HEAD_CHUNKS, HEADS = THREADS / DELTA_CHUNK;
    static constexpr u32 EARLIER = DELTA_TAPS - 1, TILES = DELTA_CHUNK / 16;
    // Q K' and then K K', in f32. The padding spreads a tile's columns over the banks.
    static constexpr u32 PRODUCTS = UnitRows::BYTES, PRODUCT_STRIDE = DELTA_CHUNK + 4;
    static constexpr u32 GATES = PRODUCTS + 2 * DELTA_CHUNK * PRODUCT_STRIDE * sizeof(float);
    static constexpr Launch LAUNCH{THREADS, GATES + THREADS * sizeof(Float2), DELTA_CHUNK, HEADS, TUNED};
    using Arguments = DeltaArguments;
    static_assert(RUN >= EARLIER, "only a sequence's first run reaches back into its state");

    DEVICE static float* products(u32 kind, u32 token) {
        return shared<float>(PRODUCTS) + (kind * DELTA_CHUNK + token) * PRODUCT_STRIDE;
    }

    // Visits this thread's tokens of a head's query, key or value. Those past the chunk's end are finite.
    template <class Visit>
    DEVICE static void convolve_run(const Arguments& a, const DeltaChunk& chunk, u32 kind, u32 head,
                                    Visit visit) {
        DeltaShape<true> shape{a};
        u32 element = arch::thread() % HEAD_CHUNKS * 8, first = arch::thread() / HEAD_CHUNKS * RUN;
        u32 channel = shape.first_column(kind, arch::block_y(), head) + element;
        bool is_start = chunk.earlier + first == 0;
        Chunk inputs[EARLIER + RUN] = {};
        UNROLL for (u32 i = 0; i < EARLIER + RUN; ++i) {
            if (i < EARLIER && is_start) continue;
            u32 row = min(chunk.row + first + i - EARLIER, chunk.row + chunk.tokens - 1);
            inputs[i] = *reinterpret_cast<const Chunk*>(a.input + u64(row) * a.input_stride + channel);
        }
        Float4 taps[8];
        UNROLL for (u32 c = 0; c < 8; ++c) taps[c] = shape.taps(channel + c);
        if (is_start && chunk.from != NONE) {
            const Window* windows = shape.windows(a.state(a.heads[head], chunk.from), kind) + element;
            UNROLL for (u32 c = 0; c < 8; ++c) {
                Window window = windows[c];
                UNROLL for (u32 i = 0; i < EARLIER; ++i) {
                    inputs[i][c / 2] |= u32(u16(window >> 16 * (i + 1))) << c % 2 * 16;
                }
            }
        }
        UNROLL for (u32 token = 0; token < RUN; ++token) {
            float x[8];
            UNROLL for (u32 c = 0; c < 8; ++c) {
                x[c] = convolve<Format>(taps[c],
                                        [&](int i) { return u16(inputs[token + i][c / 2] >> c % 2 * 16); });
            }
            visit(first + token, x);
        }
    }

    DEVICE static void make_values(const Arguments& a, const DeltaChunk& chunk, u32 head) {
        convolve_run(a, chunk, 2, head, [&](u32 token, const float(&x)[8]) {
            if (token >= chunk.tokens) return;
            float* values = a.workspace.values + record_of(a, chunk.row + token, head) * DELTA_HEAD;
            Float4* out = reinterpret_cast<Float4*>(values) + arch::thread() % HEAD_CHUNKS * 2;
            out[0] = Float4{x[0], x[1], x[2], x[3]};
            out[1] = Float4{x[4], x[5], x[6], x[7]};
        });
    }

    DEVICE static void make_units(const Arguments& a, const DeltaChunk& chunk, u32 kind, u32 head) {
        convolve_run(a, chunk, kind, head, [&](u32 token, const float(&x)[8]) {
            float squares = 0;
            UNROLL for (float element : x) squares = fma(element, element, squares);
            float scale = ONE * arch::rsqrt(reduce_lanes<Sum, 1, HEAD_CHUNKS>(squares) + LENGTH_EPSILON);
            Chunk unit;
            UNROLL for (int i = 0; i < 4; ++i) unit[i] =
                arch::F16::pack(x[2 * i] * scale, x[2 * i + 1] * scale);
            u32 column = kind * HEAD_CHUNKS + arch::thread() % HEAD_CHUNKS;
            arch::store_chunk({UnitRows::offset(token, column), token}, unit);
            if (token < chunk.tokens && arch::block_z() == 0)
                units_of(a, chunk.row + token, arch::block_y())[column] = unit;
        });
    }

    // A warp multiplies 16 queries or keys by all the keys.
    DEVICE static void multiply_units() {
        NO_UNROLL for (u32 job = arch::warp(); job < 2 * TILES; job += THREADS / arch::LANES) {
            u32 kind = job / TILES, first = job % TILES * 16;
            arch::Sums sums[TILES] = {};
            UNROLL for (u32 k = 0; k < HEAD_CHUNKS; k += 2) {
                arch::Operand right =
                    arch::load_right<UnitRows>(UnitRows::offset(first, kind * HEAD_CHUNKS), k);
                UNROLL for (u32 m = 0; m < TILES; ++m) {
                    arch::Operand keys = arch::load_left<UnitRows>(UnitRows::offset(16 * m, HEAD_CHUNKS), k);
                    arch::F16::multiply(sums[m], keys, right);
                }
            }
            UNROLL for (u32 i = 0; i < TILES * arch::LANE_ROWS * 4; ++i) {
                u32 m = i / 4 / arch::LANE_ROWS, r = i / 4 % arch::LANE_ROWS, c = i % 4;
                products(kind, first + arch::tile_column(c))[16 * m + arch::tile_row(r)] =
                    sums[m].at[r][c] * (1 / (ONE * ONE));
            }
        }
    }

    // A thread makes one column of T and of P, by forward substitution in f32. The decays factor out of the
    // inverse. They are running products, since a difference of summed logarithms loses its digits after one
    // strong decay.
    DEVICE static void make_column(const Arguments& a, const DeltaChunk& chunk, u32 head, float beta) {
        u32 column = arch::thread() % DELTA_CHUNK;
        const Float2* gates = shared<Float2>(GATES) + (arch::thread() - column);
        float since_start = 1, since_column = 0;
        Float4 weighted[DELTA_CHUNK / 4] = {};
        u16* mixes = a.workspace.mixes + record_of(a, chunk.row, head) * (2 * DELTA_CHUNK) + column;
        UNROLL for (u32 i = 0; i < DELTA_CHUNK; ++i) {
            Float4 sums = {};
            UNROLL for (u32 j = 0; 4 * j < i; ++j) {
                sums = __builtin_elementwise_fma(reinterpret_cast<Float4*>(products(1, i))[j], weighted[j],
                                                 sums);
            }
            Float2 gate = gates[i];
            float inverse = i == column ? 1.0f : -((sums[0] + sums[2]) + (sums[1] + sums[3]));
            weighted[i / 4][i % 4] = gate[1] * inverse;
            since_start *= i <= column ? gate[0] : 1.0f;
            since_column = i == column ? ONE : since_column * gate[0];
            if (i < chunk.tokens) {
                mixes[0] = narrow<arch::F16>(since_column * inverse);
                mixes[DELTA_CHUNK] = narrow<arch::F16>(since_column * beta * products(0, i)[column]);
            }
            mixes += a.value_heads * (2 * DELTA_CHUNK);
        }
        if (column >= chunk.tokens) return;
        a.workspace.factors[record_of(a, chunk.row + column, head)] =
            Float2{since_start, since_column * beta / ONE};
    }

    DEVICE static void run(const Arguments& a) {
        DeltaChunk chunk = a.chunks[arch::block_x()];
        u32 group = a.value_heads / a.key_heads, first_head = arch::block_y() * group;
        u32 batches = (group + HEADS - 1) / HEADS;
        if (arch::block_z() >= batches) return make_values(a, chunk, first_head + arch::block_z() - batches);

        u32 member = arch::block_z() * HEADS + arch::thread() / DELTA_CHUNK,
            token = arch::thread() % DELTA_CHUNK;
        u32 head = first_head + min(member, group - 1);
        DeltaGates<Format> gates;
        gates.load_head(a, head);
        gates.load_token(a, chunk.row + min(token, chunk.tokens - 1), head);
        NO_UNROLL for (u32 kind = 0; kind < 2; ++kind) make_units(a, chunk, kind, first_head);
        // A token past the end changes nothing.
        Float2 own = token < chunk.tokens ? gates.get() : Float2{1, 0};
        shared<Float2>(GATES)[arch::thread()] = own;
        arch::barrier();
        multiply_units();
        arch::barrier();
        if (member < group) make_column(a, chunk, head, own[1]);
    }
};
