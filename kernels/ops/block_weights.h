// The layout of block-scaled weights: FP8, FP4 and GGUF's types. backend-gpu/src/weights/blocks.rs writes it.
//
// A slab of rows has [unit][row] of codes, as `PackedWeights` has, and then [word][row] of the rest: first a
// row's f32 scale, then its scales, then its factors. Those two are streams of bits, as dense as in the file,
// so the formats with one width of code differ only in their arguments.
//
// Six-bit codes are two chunks of bytes, taken apart. The low four bits of both make one chunk. The high two
// make a word each, and a chunk of those follows every two units.
//
// Rows are not padded to four units. A streaming lane may read up to BLOCKS_TAIL_BYTES past a slab, and
// clears what it finds there.
#pragma once

#include "block_codes.h"
#include "linear_weights.h"

EXPORT constexpr u32 BLOCKS_TAIL_BYTES = 1024;
EXPORT constexpr u32 FIRST_SCALE_WORD = 1;

template <class Format, class Codes>
struct BlockWeights {
    static constexpr int BITS = Codes::BITS, PIECES = BITS == 8 ? 2 : 4;
    // Those that a unit loads, and that its codes then fill.
    static constexpr int CHUNKS = BITS == 6 ? 2 : 1;
    static constexpr bool IS_INTEGER = Codes::HAS_FACTORS && Codes::HAS_SCALES;
    using Group = typename Codes::Group;
    template <class Shape>
    using Tile = typename PackedWeights<Format, 16 / PIECES>::template Tile<Shape>;

    // A step's number, as the first of a quad of streaming lanes and one lane's distance from that. A loop
    // need work out only the first.
    struct Step {
        u32 common, own = 0;
    };

    // The words that hold a step's factors and scales.
    struct Words {
        u32 factors, scales;
    };

    struct Unit {
        Chunk codes[CHUNKS];
        Words words;
        u32 index;
    };

    // In words from the start of the weight, as if the slab had nothing but words.
    DEVICE static u32 row_start(const LinearArguments& a, u32 row) {
        return row / SLAB_ROWS * (4 * a.slab_chunks) + row % SLAB_ROWS;
    }

    // Where one of a row's words is, after its codes.
    DEVICE static u32 word_start(const LinearArguments& a, u32 start, u32 word) {
        return start + 4 * a.code_chunks + word * SLAB_ROWS;
    }

    DEVICE static const u32* word_at(const LinearArguments& a, u32 index) {
        return reinterpret_cast<const u32*>(a.weight) + index;
    }

    DEVICE static float row_scale(const LinearArguments& a, u32 row) {
        return from_bits(*word_at(a, word_start(a, row_start(a, row), 0))) * Codes::ROW_FACTOR;
    }

    // The number of the word that holds a step's part of a stream. It is a sum of the same for the step's
    // parts.
    DEVICE static u32 word_number(u32 step, u32 stride) { return arch::multiply_high(2 * step, stride); }

    // FP8's blocks need not be a power of two.
    DEVICE static u32 fp8_block(const LinearArguments& a, Step step) {
        return arch::multiply_high(2 * (step.common + step.own), a.groups_per_step);
    }

    // A row has one stream or two, of which any factors are the first.
    static constexpr int STREAMS = Codes::HAS_FACTORS + Codes::HAS_SCALES;

    DEVICE static u32 stream_start(const LinearArguments& a, u32 start, int stream) {
        return word_start(a, start,
                          stream == 0 && Codes::HAS_FACTORS ? a.blocks.first_factor_word : FIRST_SCALE_WORD);
    }

    DEVICE static const u32* word_of(const LinearArguments& a, u32 first, int stream, Step step) {
        if (!Codes::HAS_FACTORS) return word_at(a, first + fp8_block(a, step) / 2 * SLAB_ROWS);
        u32 stride = stream == 0 ? a.blocks.factor_step_words : a.blocks.scale_step_words;
        // With several rows, a lane has no registers for a pointer into each.
        if (arch::LANE_ROWS > 1)
            return word_at(a, first + word_number(step.common + step.own, stride) * SLAB_ROWS);
        return word_at(a, first + word_number(step.own, stride) * SLAB_ROWS) +
               word_number(step.common, stride) * SLAB_ROWS;
    }

    // In chunks.
    DEVICE static u32 code_start(u32 start) {
        return start / SLAB_ROWS * (SLAB_ROWS / 4) + start % SLAB_ROWS;
    }

    // One of the chunks that a unit loads. `later` is even.
    DEVICE static const Chunk* codes_of(const LinearArguments& a, u32 first, u32 unit, int chunk,
                                        int later = 0) {
        u32 place = BITS != 6 ? unit : chunk ? unit / 2 * 3 : unit + unit / 2;
        return a.weight + (first + place * SLAB_ROWS) +
               (BITS == 6 ? later / 2 * 3 + 2 * chunk : later) * SLAB_ROWS;
    }

    // A chunk of a unit's codes, in four bits or in eight.
    DEVICE static Chunk join(const Chunk (&loaded)[CHUNKS], u32 unit, u32 chunk) {
        if constexpr (BITS != 6) {
            return loaded[0];
        } else {
            auto word = [&](int index) { return arch::in_lane(loaded[1][index]); };
            auto of_unit = [&](int first) { return chunk ? word(first + 1) : word(first); };
            u32 even = of_unit(0), odd = of_unit(2), high = unit % 2 ? odd : even;
            Chunk bytes;
            UNROLL for (int i = 0; i < 4; ++i) {
                u32 tops = (i < 2 ? high << (4 - 2 * i) : high >> (2 * i - 4)) & 0x30303030;
                bytes[i] = arch::in_lane(arch::and_or(loaded[0][i] >> 4 * chunk, 0x0f0f0f0f, tops));
            }
            return bytes;
        }
    }

    DEVICE static Group group(const LinearArguments& a, Words words, Step step, u32 half) {
        const BlockLayout& layout = a.blocks;
        // Four steps of factors are whole words.
        u32 factor_bit =
            (step.common % 4 + step.own) * layout.factor_step_bits + half * layout.factor_half_bits;
        u32 scale_bit = step.common * layout.scale_step_bits + step.own * layout.scale_step_bits;
        u32 scales =
            words.scales >> (IS_INTEGER ? scale_bit & layout.scale_shift_mask : fp8_block(a, step) % 2 * 16);
        u32 factors = IS_INTEGER ? words.factors & layout.factor_mask : words.factors;
        return Group::of(factors >> factor_bit % 32, IS_INTEGER ? scales & layout.scale_mask : scales,
                         layout.code_zero);
    }

    DEVICE static Step step_of(u32 unit) {
        constexpr u32 UNITS = STEP_CHUNKS / PIECES;
        return {unit / 4 * (4 / UNITS), unit % 4 / UNITS};
    }

    DEVICE static Unit load_unit(const LinearArguments& a, u32 start, u32 first, int later) {
        Unit unit = {.codes = {}, .words = {}, .index = first + later};
        UNROLL for (int c = 0; c < CHUNKS; ++c) unit.codes[c] =
            arch::load_once(codes_of(a, code_start(start), first, c, later));
        Step step = step_of(unit.index);
        auto load = [&](int stream) { return *word_of(a, stream_start(a, start, stream), stream, step); };
        if constexpr (Codes::HAS_FACTORS) unit.words.factors = load(0);
        if constexpr (Codes::HAS_SCALES) unit.words.scales = load(STREAMS - 1);
        return unit;
    }

    DEVICE static void clear_if(Unit& unit, bool is_padding) {
        u32& word = Codes::HAS_SCALES ? unit.words.scales : unit.words.factors;
        word = is_padding ? 0 : word;
    }

    template <bool MAY_LIFT = false>
    DEVICE static Chunk piece(const LinearArguments& a, const Unit& unit, int index) {
        constexpr int SLOTS = PIECES / CHUNKS;
        Group own = group(a, unit.words, step_of(unit.index), PIECES == 2 ? unit.index % 2 : index / 2);
        Chunk pairs = join(unit.codes, unit.index, index / SLOTS);
        UNROLL for (int i = 0; i < 4; ++i) pairs[i] = own.pair(pairs[i], index % SLOTS, a.blocks.code_zero);
        return pairs;
    }
};

template <class Format>
using Fp8Weights = BlockWeights<Format, FloatCodes<Format, 8>>;
template <class Format>
using Fp4Weights = BlockWeights<Format, FloatCodes<Format, 4>>;
template <class Format, int BITS>
using IntegerBlocks = BlockWeights<Format, IntegerCodes<Format, BITS>>;
