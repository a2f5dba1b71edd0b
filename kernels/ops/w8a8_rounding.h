// Rotates and rounds the input of a W8A8 product, to the very codes that backend-api/src/w8a8.rs gives.
//
// A block takes a row, and a thread 16 adjacent columns of it, so eight lanes share a rotation. The first
// 8,192 columns wait in registers until the peak is known, and any more are rotated again. Bound by memory,
// or with few rows by the launch.
#pragma once

#include "reduce.h"

EXPORT constexpr u32 ROTATED_COLUMNS = 128;

EXPORT struct RoundRowsArguments {
    const Chunk* input;
    // Rows of whole rotations. Their scales go before them: see `row_scale`.
    Chunk* codes;
    u32 width;
    float scale_per_peak;
};

// Scales run backwards from the codes, so that the one pointer finds both.
template <class T>
DEVICE float* row_scale(T* codes, u32 row) {
    return (float*)codes - 1 - row;
}

template <class Format>
struct RoundRows {
    static constexpr int THREADS = 512, OWN = sizeof(Chunk);
    static constexpr Launch LAUNCH{THREADS, REDUCE_BYTES};
    using Arguments = RoundRowsArguments;
    using Values = float[OWN];

    // A column is negated if its bits have an odd number of pairs of adjacent ones.
    DEVICE static u32 odd_pairs(u32 column) { return __builtin_popcount(column & column >> 1) % 2; }

    // The whole warp must come here. Columns past the end are zeros.
    DEVICE static void rotate(const Arguments& a, u32 first, Values& values) {
        u32 stride = stride_of(a.width);
        const Chunk* from = a.input + (u64(arch::block_x()) * stride + first) / 8;
        UNROLL for (int half = 0; half < 2; ++half) {
            Chunk chunk = first < stride ? from[half] : Chunk{};
            // Pairs above a column's lowest three bits are the same throughout a chunk.
            chunk ^= odd_pairs(first % ROTATED_COLUMNS + 8 * half) * 0x80008000;
            UNROLL for (int i = 0; i < 8; ++i) {
                float value = Format::widen(chunk[i / 2] >> i % 2 * 16);
                values[8 * half + i] = odd_pairs(8 * half + i) ? -value : value;
            }
        }
        UNROLL for (int distance = 1; distance < OWN; distance *= 2) {
            UNROLL for (int i = 0; i < OWN; ++i) {
                if (i & distance) continue;
                float low = values[i], high = values[i + distance];
                values[i] = low + high;
                values[i + distance] = low - high;
            }
        }
        UNROLL for (u32 distance = 1; distance < ROTATED_COLUMNS / OWN; distance *= 2) {
            float sign = arch::lane() & distance ? -1.0f : 1.0f;
            UNROLL for (float& value : values) value = fma(value, sign, shuffle_xor(value, distance));
        }
    }

    DEVICE static void run(const Arguments& a) {
        constexpr u32 LEAST_PEAK = 27 << 23, TURN = THREADS * OWN;
        constexpr float ROUNDER = 12582912.0f;
        u32 padded = (a.width + ROTATED_COLUMNS - 1) / ROTATED_COLUMNS * ROTATED_COLUMNS;
        u32 start = arch::warp() * arch::LANES * OWN, own = arch::lane() * OWN, peak = LEAST_PEAK;
        u32 turns = (padded + TURN - 1 - start) / TURN;

        // Backwards, so that the first turn is the one that is left.
        Values values = {};
        NO_UNROLL for (u32 turn = turns; turn-- > 0;) {
            rotate(a, start + turn * TURN + own, values);
            UNROLL for (float value : values) peak = max(peak, bits_of(value) & 0x7fffffff);
        }
        peak = reduce_block<Largest, THREADS>(peak);
        if (arch::thread() == 0) *row_scale(a.codes, arch::block_x()) = from_bits(peak) * a.scale_per_peak;

        float inverse = 127.0f / from_bits(peak);
        NO_UNROLL for (u32 turn = 0; turn < turns; ++turn) {
            u32 first = start + turn * TURN + own;
            if (turn > 0) rotate(a, first, values);
            Chunk codes = {};
            UNROLL for (int i = 0; i < OWN; ++i) {
                codes[i / 4] |= (bits_of(values[i] * inverse + ROUNDER) & 0xff) << i % 4 * 8;
            }
            if (first < padded) a.codes[(u64(arch::block_x()) * padded + first) / OWN] = codes;
        }
    }
};
