// Turing: mma.m16n8k8 in f16 only, no cp.async, and 64 KB of shared memory. Sums stay in f32, although
// f16 sums would run twice as fast, because real models overflow them.
#pragma once

#include "nvidia.h"
#include "register_copies.h"

namespace arch {

struct F16 : CommonF16 {
    DEVICE static u32 pack(float low, float high) {
        u16 halves[2];
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[0]) : "f"(low));
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(halves[1]) : "f"(high));
        return halves[0] | u32(halves[1]) << 16;
    }

    // sums += left * transpose(right)
    DEVICE static void multiply(Sums& sums, const Operand& left, const Operand& right) {
        UNROLL for (int k = 0; k < 2; ++k) {
            UNROLL for (int n = 0; n < 4; n += 2) {
                asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
                    "{%0, %1, %2, %3};"
                    : "+f"(sums.at[0][n]), "+f"(sums.at[0][n + 1]), "+f"(sums.at[1][n]),
                      "+f"(sums.at[1][n + 1])
                    : "r"(left.words[2 * k]), "r"(left.words[2 * k + 1]), "r"(right.words[n + k]));
            }
        }
    }
};

}  // namespace arch

#define FOR_EACH_FORMAT(define) define(f16, arch::F16)

// Copies pass through registers, so tiles are spread over more warps or are shorter than Ampere's.
namespace tiles {
using StreamNarrow = StreamShape<16, 16, 8, 4>;
using StreamWide = StreamShape<16, 32, 8, 2>;
using StreamTall = StreamShape<32, 32, 8, 2>;
using TileSmall = TileShape<64, 64, 2, 2, 2>;
using TileLarge = TileShape<128, 128, 2, 2, 2>;
using TileHuge = TileShape<256, 128, 4, 2, 2>;
// The most rows whose operands fit a warp's registers beside packed weights.
constexpr int MOST_WARP_ROWS = 64;
// Of the 48-row tile at 4 bits.
constexpr int SHORT_INT4_COLUMNS = 128;

template <int HEAD>
struct Attention {
    using Decode = AttentionShape<16, 16, 1, 1>;
    using Prefill = AttentionShape<128, 64, 8, 1>;
    using InvariantDecode = AttentionShape<16, 16, 1, 1, 100>;
    using InvariantPrefill = AttentionShape<64, 16, 4, 1, 100>;
};

template <>
struct Attention<256> {
    using Decode = AttentionShape<16, 16, 1, 2>;
    using Prefill = AttentionShape<64, 32, 4, 2>;
    using InvariantDecode = AttentionShape<16, 16, 1, 2, 100>;
    using InvariantPrefill = AttentionShape<64, 16, 4, 2, 100>;
};

template <>
struct Attention<512> {
    using Decode = AttentionShape<16, 16, 1, 4>;
    using Prefill = AttentionShape<32, 16, 2, 4>;
    using InvariantDecode = AttentionShape<16, 16, 1, 4, 100>;
    using InvariantPrefill = AttentionShape<32, 16, 2, 4, 50>;
};
}  // namespace tiles
