// mma on signed bytes: m16n8k32 from Ampere on, and on Turing its four quarters, each an m8n8k16.
#pragma once

#include "nvidia.h"

namespace arch {

DEVICE void multiply_int8(Sums& sums, const Operand& left, const Operand& right) {
    u32 at[LANE_ROWS][4];
    UNROLL for (int i = 0; i < 4 * LANE_ROWS; ++i) at[i / 4][i % 4] = bits_of(sums.at[i / 4][i % 4]);
#if __CUDA_ARCH__ >= 800
    UNROLL for (int n = 0; n < 4; n += 2) {
        asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+r"(at[0][n]), "+r"(at[0][n + 1]), "+r"(at[1][n]), "+r"(at[1][n + 1])
            : "r"(left.words[0]), "r"(left.words[1]), "r"(left.words[2]), "r"(left.words[3]),
              "r"(right.words[n]), "r"(right.words[n + 1]));
    }
#else
    UNROLL for (int k = 0; k < 2; ++k) {
        UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
            UNROLL for (int n = 0; n < 4; n += 2) {
                asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                    : "+r"(at[r][n]), "+r"(at[r][n + 1])
                    : "r"(left.words[2 * k + r]), "r"(right.words[n + k]));
            }
        }
    }
#endif
    UNROLL for (int i = 0; i < 4 * LANE_ROWS; ++i) sums.at[i / 4][i % 4] = from_bits(at[i / 4][i % 4]);
}

}  // namespace arch
