// MFMA on signed bytes. It takes as many terms as it does in 16 bits, so an operand needs two, and only
// memory is saved.
#pragma once

#include "gfx90a.h"

namespace arch {

DEVICE void multiply_int8(Sums& sums, const Operand& left, const Operand& right) {
    using Integers = int __attribute__((vector_size(16)));
    Integers at = __builtin_bit_cast(Integers, sums.at[0]);
    UNROLL for (int k = 0; k < 2; ++k) at =
        __builtin_amdgcn_mfma_i32_16x16x16i8(right[k], left[k], at, 0, 0, 0);
    sums.at[0] = __builtin_bit_cast(Float4, at);
}

}  // namespace arch
