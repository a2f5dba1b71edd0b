// Ampere, Ada and Hopper: mma.m16n8k16 in f16 and bf16, and cp.async.
#pragma once

#include "nvidia.h"

namespace arch {

#define MMA_M16N8K16(type)                                                                               \
    UNROLL for (int n = 0; n < 4; n += 2) {                                                              \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                       \
            ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
            : "+f"(sums.at[0][n]), "+f"(sums.at[0][n + 1]), "+f"(sums.at[1][n]), "+f"(sums.at[1][n + 1]) \
            : "r"(left.words[0]), "r"(left.words[1]), "r"(left.words[2]), "r"(left.words[3]),            \
              "r"(right.words[n]), "r"(right.words[n + 1]));                                             \
    }

struct F16 : CommonF16 {
    DEVICE static u32 pack(float low, float high) {
        u32 pair;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }

    // sums += left * transpose(right)
    DEVICE static void multiply(Sums& sums, const Operand& left, const Operand& right) { MMA_M16N8K16("f16") }
};

struct BF16 : PairArithmetic<7, 127> {
    DEVICE static float widen(u16 bits) { return from_bits(u32(bits) << 16); }

    DEVICE static u32 pack(float low, float high) {
        u32 pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }

    static constexpr float PACKING_GAIN = 1;
    DEVICE static u32 pack_finite(float low, float high) { return pack(low, high); }

    // Before Hopper, fma is the only arithmetic on bf16. The constants are pairs of -1 and of -0.
    DEVICE static u32 subtract(u32 pair, u32 other) {
        asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(pair) : "r"(other), "r"(0xbf80bf80));
        return pair;
    }

    // The low byte of each half, less 128. The mantissa holds seven of its bits over 128, and the eighth says
    // whether to take 128 or 256 from that. The table is (word & mask) ^ bits.
    DEVICE static u32 less_128(u32 word) {
        u32 taken;
        asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(taken) : "r"(word), "r"(0x00800080), "r"(0x43804380));
        return subtract(and_or(word, 0x007f007f, 0x43004300), taken);
    }

    DEVICE static u32 times(u32 pair, u32 other) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(other), "r"(0x80008000));
        return pair;
    }

    DEVICE static void multiply(Sums& sums, const Operand& left, const Operand& right) {
        MMA_M16N8K16("bf16")
    }
};

#undef MMA_M16N8K16

constexpr bool COPIES_ARE_ASYNCHRONOUS = true;

// A thread's N chunks or words of a tile on their way to shared memory. Any number of tiles can be under way.
template <int N, class T = Chunk>
struct Copies {
    template <class To, class From>
    DEVICE void start(To to, From from) {
        UNROLL for (int i = 0; i < N; ++i) {
            u32 address = shared_address(to(i).offset);
            if constexpr (sizeof(T) == sizeof(Chunk)) {
                asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
                             :
                             : "r"(address), "l"(from(i))
                             : "memory");
            } else {
                asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                             :
                             : "r"(address), "l"(from(i))
                             : "memory");
            }
        }
    }

    // `commit` and `wait` cover all of a thread's copies.
    DEVICE static void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

    // Completes all but the last PENDING commits.
    template <int PENDING>
    DEVICE static void wait() {
        asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
    }

    template <class To>
    DEVICE void store(To) {}

    template <int PENDING, class To>
    DEVICE void finish(To) {
        wait<PENDING>();
    }
};

}  // namespace arch

#define FOR_EACH_FORMAT(define) define(f16, arch::F16) define(bf16, arch::BF16)

// Linear's tiles take 48 KB, so that two blocks share a multiprocessor even on Ada, which has 100 KB. The
// huge one has a multiprocessor to itself.
namespace tiles {
using StreamNarrow = StreamShape<16, 16, 8, 4>;
using StreamWide = StreamShape<16, 32, 8, 2>;
using StreamTall = StreamShape<32, 32, 8, 2>;
using TileSmall = TileShape<64, 64, 2, 2, 6>;
using TileLarge = TileShape<128, 128, 2, 2, 3>;
using TileHuge = TileShape<256, 128, 4, 2, 3>;
// The most rows whose operands fit a warp's registers beside packed weights.
constexpr int MOST_WARP_ROWS = 128;
// Of the 48-row tile at 4 bits.
constexpr int SHORT_INT4_COLUMNS = 128;

template <int HEAD>
struct Attention {
    using Decode = AttentionShape<16, 32, 1, 1>;
    using Prefill = AttentionShape<128, 32, 4, 1, 100>;
    using InvariantDecode = AttentionShape<16, 32, 1, 1, 100>;
    using InvariantPrefill = AttentionShape<64, 32, 4, 1, 100>;
};

template <>
struct Attention<256> {
    using Decode = AttentionShape<16, 32, 1, 2>;
    using Prefill = AttentionShape<128, 16, 4, 2, 100>;
    using InvariantDecode = AttentionShape<16, 16, 1, 2, 100>;
    using InvariantPrefill = AttentionShape<64, 16, 4, 2, 100>;
};

template <>
struct Attention<512> {
    using Decode = AttentionShape<16, 16, 1, 4>;
    using Prefill = AttentionShape<64, 16, 2, 4, 75>;
    using InvariantDecode = AttentionShape<16, 16, 1, 4, 100>;
    using InvariantPrefill = AttentionShape<32, 16, 2, 4, 100>;
};
}  // namespace tiles
