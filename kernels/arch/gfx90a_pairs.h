// See pairs.h. Only f16 has arithmetic on pairs here.
#pragma once

#include "gfx90a.h"

namespace arch {

// The vector unit keeps them.
constexpr bool MULTIPLY_FLUSHES_SUBNORMALS = true;

DEVICE u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }

template <class Format>
DEVICE u32 scale_and_offset(u32 pair, u32 both) {
    using Pair = typename Format::Pair;
    Pair values = __builtin_bit_cast(Pair, pair), own = __builtin_bit_cast(Pair, both);
    return __builtin_bit_cast(u32,
                              __builtin_elementwise_fma(values, Pair{own[0], own[0]}, Pair{own[1], own[1]}));
}

template <class Format, int BITS>
DEVICE u32 small_floats(u32 word, int slot) {
    using Place = SmallFloat<Format, BITS>;
    using Shorts = short __attribute__((vector_size(4)));
    Shorts on_top = __builtin_bit_cast(Shorts, word << (16 - BITS - slot * BITS));
    return __builtin_bit_cast(u32, on_top >> (16 - BITS - Place::LOWEST_BIT)) & Place::MASK;
}

DEVICE void load_two_tiles_of_words(u32 first, int bits, u32 (*words)[LANE_ROWS][2]) {
    UNROLL for (int n = 0; n < 2; ++n) load_words(first + 16 * n * sizeof(Chunk), bits, words[n]);
}

}  // namespace arch
