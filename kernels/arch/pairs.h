// What unpacks block-scaled weights into pairs of 16-bit floats, for the architecture at hand.
//
// `scale_and_offset<Format>(pair, both)` multiplies by the low half of `both`, adds the high, and rounds
// once. `small_floats<Format, BITS>(word, slot)` takes a slot of e4m3 or e2m1 codes (see ops/codes.h), and
// moves each one's sign to the format's, and the rest to the bottom of its exponent and the top of its
// mantissa. That is the code's value, subnormal or not, times a power of two. `load_two_tiles_of_words` is
// `load_words` for 32 adjacent chunks. `multiply_high` is the top word of a product, in one instruction.
#pragma once

#include "types.h"

// Where a code of BITS then lies in each half.
template <class Format, int BITS>
struct SmallFloat {
    static constexpr int LOWEST_BIT = Format::PAIR_CODE_BITS - (BITS == 8 ? 3 : 1);
    static constexpr u32 MASK = (0x8000 | ((1 << (BITS - 1)) - 1) << LOWEST_BIT) * 0x10001u;
};

#ifdef __NVPTX__
#include "nvidia_pairs.h"
#else
#include "gfx90a_pairs.h"
#endif
