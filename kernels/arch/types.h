// The vocabulary that every architecture header and every op shares.
//
// An architecture header supplies, in namespace `arch`: LANES; thread and block numbers; barriers,
// fences, atomics and a shuffle; approximate exp2, log2 and rsqrt; a 16 x 16 x 16 matrix product over
// `Operand` and `Sums`, with the loads that feed it; and `Copies`, which moves tiles from global to
// shared memory. Its `tiles` namespace picks each kernel's shape. docs/internals/adding-a-card.md has the
// contract.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Sixteen bytes: the widest load, and the unit in which tiles are addressed.
using Chunk = u32 __attribute__((vector_size(16)));
using HalfChunk = u32 __attribute__((vector_size(8)));
using Float2 = float __attribute__((vector_size(8)));
using Float4 = float __attribute__((vector_size(16)));

#define DEVICE __attribute__((device, always_inline)) inline
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("nounroll")

extern __attribute__((shared, aligned(128))) char shared_memory[];

// Kernels lay shared memory out themselves, in byte offsets.
template <class T>
DEVICE T* shared(u32 offset) {
    return reinterpret_cast<T*>(shared_memory + offset);
}

// Where a chunk of a tile goes in shared memory, and which of the tile's rows it is part of.
struct TilePlace {
    u32 offset, row;
};

template <class T>
DEVICE constexpr T min(T a, T b) {
    return a < b ? a : b;
}

template <class T>
DEVICE constexpr T max(T a, T b) {
    return a > b ? a : b;
}

DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }

// What a format's arithmetic on pairs can unpack. From the power of two whose bits are COUNTING_BASE, the
// format counts in ones, through codes of up to PAIR_CODE_BITS.
template <int MANTISSA_BITS, int EXPONENT_BIAS>
struct PairArithmetic {
    static constexpr int PAIR_CODE_BITS = MANTISSA_BITS;
    static constexpr u32 COUNTING_BASE = (EXPONENT_BIAS + MANTISSA_BITS) << MANTISSA_BITS;
};

// Linear for few rows: a block's WARPS split K and share one tile of ROWS x COLUMNS, each with
// DEPTH 32-element steps of loads in flight.
template <int ROWS_, int COLUMNS_, int WARPS_, int DEPTH_>
struct StreamShape {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, WARPS = WARPS_, DEPTH = DEPTH_;
};

// Linear for many rows: a grid of DOWN x ACROSS warps covers ROWS x COLUMNS, fed through STAGES
// buffers of shared memory.
template <int ROWS_, int COLUMNS_, int DOWN_, int ACROSS_, int STAGES_>
struct TileShape {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, DOWN = DOWN_, ACROSS = ACROSS_, STAGES = STAGES_;
};

// Attention: a grid of DOWN x SLICES warps covers ROWS query rows and the width of a head, and walks the
// context KEYS at a time. SHARED_PERCENT of the queries wait in shared memory, because the sums leave no
// registers for them.
template <int ROWS_, int KEYS_, int DOWN_, int SLICES_, int SHARED_PERCENT_ = 0>
struct AttentionShape {
    static constexpr int ROWS = ROWS_, KEYS = KEYS_, DOWN = DOWN_, SLICES = SLICES_;
    static constexpr int SHARED_PERCENT = SHARED_PERCENT_;
};
