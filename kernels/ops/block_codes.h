// Turns the codes of block-scaled weights into 16-bit pairs, in registers. Words and slots are as in codes.h.
//
// A `Group` unpacks 16 columns of a row. It is made from the row's factors and scales, each shifted down so
// that the group's come first. Scales are f16 in either format. The host has multiplied each row by a power
// of two that takes it to the top of f16's range, so no element that counts is subnormal there, and
// `ROW_FACTOR` times the row's f32 scale undoes that in the sums.
#pragma once

#include "../arch/pairs.h"
#include "codes.h"

// On gfx90a this is one instruction, unless the compiler makes a pair of two.
DEVICE float widen_times(u16 half, float factor) {
    return arch::in_lane(fma(arch::F16::widen(half), factor, 0));
}

// e4m3 codes with a scale, or e2m1 codes with a factor. A factor is an f16 without its sign and last 7 bits.
template <class Format, int BITS_>
struct FloatCodes {
    static constexpr int BITS = BITS_;
    static constexpr bool HAS_FACTORS = BITS == 4, HAS_SCALES = BITS == 8;
    static constexpr bool IS_F16 = __is_same(Format, arch::F16), IN_PAIRS = Format::PAIR_CODE_BITS > 0;
    // In f16, an e2m1 code is 2^-14 of its value, which the least factors cannot make normal.
    static constexpr bool LIFTS = BITS == 4 && IS_F16 && arch::MULTIPLY_FLUSHES_SUBNORMALS;
    // 2^112 in bf16, which is the difference between its exponent's bias and that of f16.
    static constexpr u32 REBIAS = 0x7780 * BOTH;
    static constexpr u32 LIFT = 0x6800 * BOTH;
    static constexpr float ROW_FACTOR = LIFTS ? 0x1p-11f : 1;

    struct Group {
        // A pair. Where the format has no arithmetic it is an f32, or an f16 if the products need no
        // rounding.
        u32 scale;

        DEVICE static Group of(u32 factors, u32 scales, u32) {
            u32 scale = HAS_SCALES ? scales : (factors & 0xff) << 7;
            if constexpr (HAS_FACTORS && IN_PAIRS) {
                u32 both = arch::pick_bytes(factors, 0, 0, 4, 0, 4) << (Format::PAIR_CODE_BITS - 3);
                return {IS_F16 ? both : Format::times(Format::times(both, REBIAS), REBIAS)};
            } else if constexpr (IS_F16) {
                return {arch::pick_bytes(scale, 0, 0, 1, 0, 1)};
            } else if constexpr (IN_PAIRS) {
                float wide = arch::F16::widen(scale) * 0x1p112f;
                return {Format::pack(wide, wide)};
            } else if constexpr (BITS == 4) {
                return {scale};
            } else {
                return {bits_of(widen_times(scale, Format::PACKING_GAIN))};
            }
        }

        DEVICE u32 pair(u32 word, int slot, u32) const {
            if constexpr (IN_PAIRS) {
                u32 values = arch::small_floats<Format, BITS>(word, slot);
                return Format::times(LIFTS ? Format::times(values, LIFT) : values, scale);
            } else {
                u32 values = arch::in_lane(arch::small_floats<arch::F16, BITS>(word, slot));
                float factor = BITS == 4 ? arch::F16::widen(scale) : from_bits(scale);
                return Format::pack_finite(widen_times(values, factor), widen_times(values >> 16, factor));
            }
        }
    };
};

// Integer codes, less a zero. A factor is a byte less 128, and its minimum
// factor is the next byte. A scale's minimum scale follows it too, negated.
template <class Format, int BITS_>
struct IntegerCodes {
    static constexpr int BITS = BITS_;
    static constexpr bool HAS_FACTORS = true, HAS_SCALES = true, IN_PAIRS = BITS <= Format::PAIR_CODE_BITS;
    static constexpr float ROW_FACTOR = 1;
    // Six bits come here as bytes.
    using Plain = Dequantiser<Format, BITS == 4 ? 4 : 8, false, IN_PAIRS>;

    // A scale and an offset: one pair, or two f32s where the format has no arithmetic that holds a code.
    struct alignas(IN_PAIRS ? 4 : 8) Group {
        u32 words[IN_PAIRS ? 1 : 2];

        DEVICE static Group of(u32 factors, u32 scales, u32 zero) {
            using F16 = arch::F16;
            u32 counts = arch::pick_bytes(factors, F16::COUNTING_BASE, 0, 5, 1, 5);
            u32 both = F16::times(F16::subtract(counts, (F16::COUNTING_BASE + 128) * BOTH), scales);
            if constexpr (__is_same(Format, F16)) {
                return {both};
            } else if constexpr (IN_PAIRS) {
                return {Format::pack(F16::widen(both), F16::widen(both >> 16))};
            } else {
                float scale = widen_times(both, Format::PACKING_GAIN);
                float offset = widen_times(both >> 16, Format::PACKING_GAIN);
                return {bits_of(scale), bits_of(fma(-arch::count_byte(zero, 0), scale, offset))};
            }
        }

        DEVICE u32 pair(u32 word, int slot, u32 zero) const {
            if constexpr (IN_PAIRS) {
                u32 zeros = Plain::bases(0) + zero * BOTH;
                return arch::scale_and_offset<Format>(Format::subtract(Plain::raise(word, slot), zeros),
                                                      words[0]);
            } else {
                return Plain{from_bits(words[0]), from_bits(words[1])}.pair(word, slot);
            }
        }
    };
};
