// See pairs.h.
#pragma once

#include "nvidia.h"

namespace arch {

constexpr bool MULTIPLY_FLUSHES_SUBNORMALS = false;

DEVICE u32 multiply_high(u32 a, u32 b) {
    asm("mul.hi.u32 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// The assembler takes each half where it lies, and makes no copies.
template <class Format>
DEVICE u32 scale_and_offset(u32 pair, u32 both) {
    u16 low, high;
    u32 scales, offsets;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(both));
    asm("mov.b32 %0, {%1, %1};" : "=r"(scales) : "h"(low));
    asm("mov.b32 %0, {%1, %1};" : "=r"(offsets) : "h"(high));
    if constexpr (__is_base_of(CommonF16, Format)) {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scales), "r"(offsets));
    } else {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scales), "r"(offsets));
    }
    return pair;
}

// No instruction shifts both halves with their signs, so each case has its own way round.
template <class Format, int BITS>
DEVICE u32 small_floats(u32 word, int slot) {
    using Place = SmallFloat<Format, BITS>;
    if constexpr (BITS == 8) {
        // Adding 8 to a selector gives the byte's sign.
        return pick_bytes(word, 0, slot, slot + 8, slot + 2, slot + 10) << Place::LOWEST_BIT & Place::MASK;
    } else {
        int bit = slot % 2 * 4;
        u32 codes = word >> slot / 2 * 8 & 0x000f000f << bit;
        // In f16, 184 - 7 * code keeps a code's low three bits, and has its sign three bits above them. Minus
        // zero becomes zero. In bf16 there is room for two copies of the code.
        if constexpr (Place::LOWEST_BIT == 9)
            return ((184u << 9) * 0x10001 - codes * (7 * 512 >> bit)) & Place::MASK;
        return codes * ((1 << 12 | 1 << Place::LOWEST_BIT) >> bit) & Place::MASK;
    }
}

DEVICE void load_two_tiles_of_words(u32 first, int, u32 (*words)[LANE_ROWS][2]) {
    Operand all = load_matrices(first + lane() * sizeof(Chunk));
    UNROLL for (int i = 0; i < 4; ++i) words[i / 2][i % 2][0] = words[i / 2][i % 2][1] = all.words[i];
}

}  // namespace arch
