// Turns quantised codes into 16-bit pairs, in registers.
//
// A word has 16 / BITS slots, and a slot holds a pair: one code in the word's low half, and the other at the
// same place in its high half. A code becomes a float by standing in the mantissa of a power of two, since
// integer conversions run at a fraction of the speed on most cards.
#pragma once

#include "kernel.h"

// Times this, a 16-bit value is in both halves of a word.
constexpr u32 BOTH = 0x10001;

// A scale in the model's format in the low half, and a zero in the high half.
using Affine = u32;

// Unpacks the codes of one group. It MAY_LIFT where a register more is worth two shifts fewer for each word.
template <class Format, int BITS, bool MAY_LIFT = false, bool IN_PAIRS = BITS <= Format::PAIR_CODE_BITS>
struct Dequantiser {
    // A long mantissa takes every other code where it lies, over a base that is smaller to match.
    static constexpr int LIFTS = MAY_LIFT && 2 * BITS <= Format::PAIR_CODE_BITS ? 2 : 1;

    u32 zeros[LIFTS], scales;

    DEVICE static constexpr u32 bases(int lift) {
        return (Format::COUNTING_BASE - (lift << Format::PAIR_CODE_BITS)) * BOTH;
    }

    DEVICE static Dequantiser of(Affine affine) {
        Dequantiser group;
        group.scales = arch::pick_bytes(affine, 0, 0, 1, 0, 1);
        group.zeros[0] = arch::pick_bytes(affine, bases(0), 2, 5, 2, 5);
        if constexpr (LIFTS == 2)
            group.zeros[1] = (group.zeros[0] << BITS) + (bases(BITS) - (bases(0) << BITS));
        return group;
    }

    DEVICE static u32 raise(u32 word, int slot) {
        if constexpr (BITS == 8) return arch::pick_bytes(word, bases(0), slot, 5, slot + 2, 5);
        int lift = slot % LIFTS * BITS;
        return arch::and_or(word >> (slot * BITS - lift), (((1 << BITS) - 1) << lift) * BOTH, bases(lift));
    }

    // (code - zero) * scale, rounded once.
    DEVICE u32 pair(u32 word, int slot) const {
        return Format::times(Format::subtract(raise(word, slot), zeros[slot % LIFTS]), scales);
    }
};

// The same through f32, where the format has no arithmetic that holds a code. Only bf16 comes here.
template <class Format, int BITS, bool MAY_LIFT>
struct Dequantiser<Format, BITS, MAY_LIFT, false> {
    float factor, offset;

    DEVICE static Dequantiser of(Affine affine) {
        float factor = Format::widen(affine) * Format::PACKING_GAIN;
        return {factor, -arch::count_byte(affine, 2) * factor};
    }

    DEVICE u32 pair(u32 word, int slot) const {
        // One mask serves four codes, unless the compiler sees through it and masks each.
        if constexpr (BITS == 4) word = arch::in_lane(word >> slot % 2 * 4 & 0x0f0f0f0f);
        int byte = slot * BITS / 8;
        Float2 counts{arch::count_byte(word, byte), arch::count_byte(word, byte + 2)};
        Float2 values = __builtin_elementwise_fma(counts, Float2{factor, factor}, Float2{offset, offset});
        return Format::pack_finite(values[0], values[1]);
    }
};

// A pair of 8-bit codes less 128, which is exact in either format.
template <class Format>
DEVICE u32 centred_pair(u32 word, int slot) {
    if constexpr (Format::PAIR_CODE_BITS >= 8) {
        return Format::subtract(Dequantiser<Format, 8>::raise(word, slot),
                                (Format::COUNTING_BASE + 128) * BOTH);
    } else if constexpr (Format::PAIR_CODE_BITS == 7) {
        return Format::less_128(word >> 8 * slot);
    } else {
        Float2 counts{arch::count_byte(word, slot), arch::count_byte(word, slot + 2)};
        counts -= arch::count_byte(128, 0);
        return Format::pack_finite(counts[0], counts[1]);
    }
}
