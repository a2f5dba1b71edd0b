// AMD CDNA 2 (MI210, MI250): 64 lanes, 16 x 16 x 16 MFMA in f16 and bf16, no asynchronous copy, and 64 KB
// of shared memory. No instruction is written in assembly, so that the emulator can run this very header.
#pragma once

#include "register_copies.h"
#include "types.h"

// Two waves to a SIMD leave each 256 registers. With more allowed, the compiler keeps sums in the accumulator
// half of the file, and copies them in and out within the loop.
#define LAUNCH_BOUNDS(threads, blocks) \
    __attribute__((amdgpu_flat_work_group_size(threads, threads), amdgpu_waves_per_eu(2)))

namespace arch {

constexpr int LANES = 64;

DEVICE u32 thread() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 lane() { return thread() % LANES; }
// Read from one lane, so that the compiler knows it is uniform and branches on it with scalar code.
DEVICE u32 warp() { return __builtin_amdgcn_readfirstlane(thread() / LANES); }
DEVICE u32 block_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 block_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE u32 block_z() { return __builtin_amdgcn_workgroup_id_z(); }

// s_barrier alone does not wait for memory.
DEVICE void barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE void warp_barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE void device_fence() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }
DEVICE u32 shuffle_xor(u32 value, int mask) {
    return __builtin_amdgcn_ds_bpermute(4 * (lane() ^ mask), value);
}

template <class T>
DEVICE T atomic_add(T* at, T value) {
    return __scoped_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

DEVICE void atomic_or(u32* at, u32 value) {
    __scoped_atomic_fetch_or(at, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

DEVICE u32 and_or(u32 value, u32 mask, u32 bits) { return (value & mask) | bits; }

// The same value in a lane's own register, with the compiler told nothing of it.
template <class T>
DEVICE T in_lane(T value) {
    asm("" : "+v"(value));
    return value;
}

// Four of the eight bytes of two words, of which `low` has the first four.
DEVICE u32 pick_bytes(u32 low, u32 high, int first, int second, int third, int fourth) {
    return __builtin_amdgcn_perm(high, low, first | second << 8 | third << 16 | fourth << 24);
}

// One instruction converts any byte of a word.
DEVICE float count_byte(u32 word, int byte) { return word >> 8 * byte & 0xff; }

DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float log2(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// Adjacent lanes hold different rows of an operand, and only adjacent lanes' loads are sure to be coalesced.
// So 16-bit weights keep the same chunk of 16 rows together.
constexpr u32 DENSE_SLAB_ROWS = 16;

// For bytes that are read once.
DEVICE Chunk load_once(const Chunk* from) { return __builtin_nontemporal_load(from); }

// For what another block of this launch wrote before its fence. The reader's fence has emptied L1.
template <class T>
DEVICE T load_published(const T* from) {
    return *from;
}

// Of a 16 x 16 tile, a lane holds one row of four columns. MFMA gives a lane four rows of one column, so
// `multiply` swaps its operands and computes the transpose.
constexpr int LANE_ROWS = 1;
// The four lanes that share a row differ in this bit and the next.
constexpr int QUAD_STRIDE = 16;
// The columns from a lane's first pair to its second.
constexpr int PAIR_STRIDE = 2;
DEVICE u32 quad() { return lane() / 16; }
DEVICE u32 tile_row(int) { return lane() % 16; }
DEVICE u32 tile_column(int c) { return 4 * quad() + c; }

struct Sums {
    Float4 at[LANE_ROWS];
};

using Operand = HalfChunk;

// The left operand, from each lane's pairs of elements in the layout of `Sums`.
DEVICE Operand left_from_pairs(const u32 (&pairs)[LANE_ROWS][2]) { return Operand{pairs[0][0], pairs[0][1]}; }
DEVICE Operand right_from_pairs(const u32 (&pairs)[LANE_ROWS][2]) { return left_from_pairs(pairs); }

// The 16 lanes that are served together read the same half of a chunk, each in its own row. That would leave
// half of the banks idle, so the last eight rows of every 16 keep their chunks' halves swapped.
DEVICE u32 swap_of(u32 row) { return row & 8; }

DEVICE void store_chunk(TilePlace to, Chunk chunk) {
    *shared<Chunk>(to.offset) = swap_of(to.row) ? Chunk{chunk[2], chunk[3], chunk[0], chunk[1]} : chunk;
}

// From 16 adjacent chunks, one for each row, the word that holds each of a lane's pairs, if a row's pairs are
// dealt to the four words in turn. Pairs of the second turn are shifted down `bits`, to where the first's
// were.
DEVICE void load_words(u32 tile, int bits, u32 (&words)[LANE_ROWS][2]) {
    u32 row = lane() % 16;
    u64 both = *shared<u64>(tile + row * sizeof(Chunk) + (quad() % 2 * 8 ^ swap_of(row)));
    UNROLL for (int c = 0; c < 2; ++c) words[0][c] = u32(both >> 32 * c) >> quad() / 2 * bits;
}

// Each load takes 16 rows that start at `tile`, and two chunks of each from `chunk` on.
template <class Layout>
DEVICE Operand load_left(u32 tile, int chunk) {
    u32 row = lane() % 16;
    return *shared<Operand>(tile + Layout::offset(row, chunk + quad() / 2) + (quad() % 2 * 8 ^ swap_of(row)));
}

template <class Layout>
DEVICE Operand load_right(u32 tile, int chunk) {
    return load_left<Layout>(tile, chunk);
}

// A right operand whose rows in memory run along the sum. No instruction transposes, so it takes four reads.
template <class Layout>
DEVICE Operand load_right_transposed(u32 tile, int chunk) {
    u32 elements[4], byte = lane() % 8 * 2 ^ swap_of(4 * quad());
    UNROLL for (int i = 0; i < 4; ++i) {
        elements[i] = *shared<u16>(tile + Layout::offset(4 * quad() + i, chunk + lane() / 8 % 2) + byte);
    }
    return Operand{elements[0] | elements[1] << 16, elements[2] | elements[3] << 16};
}

struct F16 : PairArithmetic<10, 15> {
    DEVICE static float widen(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

    DEVICE static u32 pack(float low, float high) {
        return __builtin_bit_cast(u16, _Float16(low)) | u32(__builtin_bit_cast(u16, _Float16(high))) << 16;
    }

    using Pair = _Float16 __attribute__((vector_size(4)));

    DEVICE static u32 subtract(u32 pair, u32 other) {
        return __builtin_bit_cast(u32, __builtin_bit_cast(Pair, pair) - __builtin_bit_cast(Pair, other));
    }

    DEVICE static u32 times(u32 pair, u32 other) {
        return __builtin_bit_cast(u32, __builtin_bit_cast(Pair, pair) * __builtin_bit_cast(Pair, other));
    }

    // sums += left * transpose(right), with subnormal inputs read as zero.
    DEVICE static void multiply(Sums& sums, const Operand& left, const Operand& right) {
        using Halves = _Float16 __attribute__((vector_size(8)));
        sums.at[0] = __builtin_amdgcn_mfma_f32_16x16x16f16(
            __builtin_bit_cast(Halves, right), __builtin_bit_cast(Halves, left), sums.at[0], 0, 0, 0);
    }
};

struct BF16 {
    // There is no arithmetic on bf16.
    static constexpr int PAIR_CODE_BITS = 0;

    DEVICE static float widen(u16 bits) { return from_bits(u32(bits) << 16); }

    // No instruction rounds to bf16. Ties go to even, and a NaN must not carry into infinity or zero.
    DEVICE static u32 round(float value) {
        u32 bits = bits_of(value);
        return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }

    DEVICE static u32 pack(float low, float high) { return round(low) | round(high) << 16; }

    // One instruction, which truncates. A value that comes times PACKING_GAIN has grown by 3/8 to 3/4 of a
    // last place, so it is rounded to a neighbour with next to no bias, and kept if bf16 holds it.
    static constexpr float PACKING_GAIN = 1 + 0x3p-10f;
    DEVICE static u32 pack_finite(float low, float high) {
        return pick_bytes(bits_of(low), bits_of(high), 2, 3, 6, 7);
    }

    DEVICE static void multiply(Sums& sums, const Operand& left, const Operand& right) {
        using Shorts = short __attribute__((vector_size(8)));
        sums.at[0] = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
            __builtin_bit_cast(Shorts, right), __builtin_bit_cast(Shorts, left), sums.at[0], 0, 0, 0);
    }
};

}  // namespace arch

#define FOR_EACH_FORMAT(define) define(f16, arch::F16) define(bf16, arch::BF16)

// Only the huge tile takes more than half of a compute unit's shared memory, so a second block can hide the
// waits of any other.
namespace tiles {
using StreamNarrow = StreamShape<16, 16, 8, 4>;
using StreamWide = StreamShape<16, 32, 8, 4>;
using StreamTall = StreamShape<32, 32, 8, 4>;
using TileSmall = TileShape<64, 64, 2, 2, 2>;
using TileLarge = TileShape<128, 128, 2, 2, 2>;
using TileHuge = TileShape<256, 128, 4, 2, 2>;
// The most rows whose operands fit a warp's registers beside packed weights.
constexpr int MOST_WARP_ROWS = 128;
// Of the 48-row tile at 4 bits. Half as many would keep too few bytes in flight.
constexpr int SHORT_INT4_COLUMNS = 256;

template <int HEAD>
struct Attention {
    using Decode = AttentionShape<16, 32, 1, 1>;
    using Prefill = AttentionShape<128, 32, 4, 1>;
    using InvariantDecode = AttentionShape<16, 32, 1, 1>;
    using InvariantPrefill = AttentionShape<64, 32, 4, 1>;
};

template <>
struct Attention<256> {
    using Decode = AttentionShape<16, 16, 1, 2>;
    using Prefill = AttentionShape<64, 16, 2, 2>;
    using InvariantDecode = AttentionShape<16, 16, 1, 2>;
    using InvariantPrefill = AttentionShape<32, 16, 2, 2>;
};

template <>
struct Attention<512> {
    using Decode = AttentionShape<16, 16, 1, 4>;
    using Prefill = AttentionShape<64, 16, 2, 4>;
    using InvariantDecode = AttentionShape<16, 16, 1, 4>;
    using InvariantPrefill = AttentionShape<32, 16, 2, 4>;
};
}  // namespace tiles
