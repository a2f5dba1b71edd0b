// Linear in W8A8: the kernel that rounds its input, and the dense kernels over the codes.
//
// To those, a row of codes is a row of half as many 16-bit elements. Only the matrix instruction differs, and
// the scales, which apply once to the finished sums.

#include "../arch/int8.h"
#include "linear_kernels.h"
#include "w8a8_rounding.h"

EXPORT constexpr u32 W8A8_SLAB_ROWS = 32;

// Slabs of rows: their codes, laid out as a dense weight, and then their scales.
// backend-gpu/src/weights/w8a8.rs writes this.
struct W8A8Weights : DenseWeights {
    DEVICE static u32 row_start(const LinearArguments& a, u32 row) {
        return row / W8A8_SLAB_ROWS * a.slab_chunks + DenseWeights::row_start(a, row % W8A8_SLAB_ROWS);
    }

    DEVICE static float scale(const LinearArguments& a, u32 row) {
        const Chunk* scales = a.weight + (row / W8A8_SLAB_ROWS * a.slab_chunks + a.code_chunks);
        return reinterpret_cast<const float*>(scales)[row % W8A8_SLAB_ROWS];
    }
};

// Results are stored as `Format`.
template <class Format>
struct W8A8 : Format {
    DEVICE static void multiply(arch::Sums& sums, const arch::Operand& left, const arch::Operand& right) {
        arch::multiply_int8(sums, left, right);
    }

    DEVICE static float scaled(const LinearArguments& a, u32 sum, u32 row, u32 weight_row) {
        return float(int(sum)) * *row_scale(a.input, row) * W8A8Weights::scale(a, weight_row);
    }

    // The plain form's sum.
    DEVICE static float dot(const LinearArguments& a, u32 row, u32 weight_row) {
        u32 chunks = a.steps * STEP_CHUNKS, sum = 0;
        for (u32 i = arch::lane(); i < chunks; i += arch::LANES) {
            Chunk x = a.input[u64(row) * chunks + i],
                  w = W8A8Weights::load_unit(a, W8A8Weights::row_start(a, weight_row), i, 0);
            UNROLL for (int j = 0; j < 16; ++j) {
                sum += (int(x[j / 4] << j % 4 * 8) >> 24) * (int(w[j / 4] << j % 4 * 8) >> 24);
            }
        }
        return scaled(a, reduce_warp<Sum>(sum), row, weight_row);
    }
};

#define DEFINE(suffix, Format)                     \
    KERNEL(w8a8_round_##suffix, RoundRows<Format>) \
    LINEAR_KERNELS(w8a8_##suffix, W8A8<Format>, W8A8Weights)
FOR_EACH_FORMAT(DEFINE)
