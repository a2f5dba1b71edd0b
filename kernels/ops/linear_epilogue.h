// What every form of Linear shares: its arguments, the merge of a split K, and the epilogue.
#pragma once

#include "activation.h"
#include "reduce.h"

// Where a row of block_weights.h has its factors, and the scales of any integer codes.
EXPORT struct BlockLayout {
    u32 first_factor_word;
    // From one step's factors to the next's, and from the first half of a step to the second.
    u32 factor_step_bits;
    u32 factor_half_bits;
    // Integers with no factors name their scales instead, which costs no further read, and mask them to zero.
    // That is a factor of -128.
    u32 factor_mask;
    // The bits of a block's scales, over its steps.
    u32 scale_step_bits;
    // Both strides again, in words, times 2^31.
    u32 factor_step_words;
    u32 scale_step_words;
    // Without minima: 16, since two blocks share a word; the low half; and half of the codes' range. With
    // them: zero, all, and zero.
    u32 scale_shift_mask;
    u32 scale_mask;
    u32 code_zero;
};

// out[rows][columns] = epilogue(input[rows][depth] * transpose(weight))
EXPORT struct LinearArguments {
    const Chunk* input;
    // In a layout of linear_weights.h: `columns` rows, or if gated the gate's `columns` and then up's.
    const Chunk* weight;
    // One for each row of the weight, or null.
    const float* bias;
    void* out;
    // Where the blocks of a split K leave their sums and count themselves. Counters rest at zero.
    Float4* partials;
    u32* counters;
    u32 rows;
    u32 columns;
    // The padded depth, in steps of ROW_ALIGNMENT elements.
    u32 steps;
    // The grid is row tiles x column tiles x splits, or for the tiled kernels as `TilePart` says.
    u32 row_tiles;
    u32 splits;
    // The height of a flexible tile (see linear_tile.h).
    u32 tile_rows;
    u32 whole_tiles;
    u32 halved_tiles;
    // For linear_stream.h.
    u32 zero;
    u32 gated;
    u32 out_is_f32;
    // Each sum becomes sum * sum_scale + bias * bias_scale, and each result is multiplied by `out_scale`.
    // Beside the epilogue's own factor, they undo the input's scale and apply the output's, which keep f16
    // finite.
    float sum_scale;
    float bias_scale;
    float out_scale;
    // Whether `activation` applies.
    u32 is_activated;
    Activation activation;
    // For packed weights: the chunks in a slab, those of them that hold codes, and 2^31 over the steps in
    // a group, rounded up.
    u32 slab_chunks;
    u32 code_chunks;
    u32 groups_per_step;
    BlockLayout blocks;
};

constexpr u32 STEP_CHUNKS = ROW_ALIGNMENT / 8;

// The steps that this block sums.
struct StepRange {
    u32 first, end;

    DEVICE explicit StepRange(u32 steps) : first(0), end(steps) {}

    DEVICE StepRange(u32 steps, u32 part, u32 parts)
        : first(steps * part / parts), end(steps * (part + 1) / parts) {}

    DEVICE StepRange(const LinearArguments& a, u32 steps) : StepRange(steps, arch::block_z(), a.splits) {}
};

// The weight's row for a column of the tiled product. In a gated product, groups of 16 columns alternate
// between the gate and up, so that one lane holds both of a pair. Columns past the end repeat the last.
DEVICE u32 weight_row(const LinearArguments& a, u32 column) {
    if (!a.gated) return min(column, a.columns - 1);
    return min(column / 32 * 16 + column % 16, a.columns - 1) + (column & 16 ? a.columns : 0);
}

// A format whose sums are the bits of integers, until it has `scaled` them.
template <class Format>
concept SumsIntegers = requires { &Format::scaled; };

// Makes floats of such sums, and leaves others alone. `row_of(m, r)` is a lane's row of the input, and
// `weight_row_of` takes a column of the warp's tiles.
template <class Format, int DOWN, int ACROSS, class RowOf, class WeightRowOf>
DEVICE void scale_integer_sums(const LinearArguments& a, arch::Sums (&sums)[DOWN][ACROSS], RowOf row_of,
                               WeightRowOf weight_row_of) {
    if constexpr (SumsIntegers<Format>) {
        UNROLL for (int i = 0; i < 4 * ACROSS; ++i) {
            u32 weight_row = weight_row_of(i / 4 * 16 + arch::tile_column(i % 4));
            UNROLL for (int j = 0; j < DOWN * arch::LANE_ROWS; ++j) {
                int m = j / arch::LANE_ROWS, r = j % arch::LANE_ROWS;
                auto& row = sums[m][i / 4].at[r];
                row[i % 4] =
                    Format::scaled(a, bits_of(row[i % 4]), min(row_of(m, r), a.rows - 1), weight_row);
            }
        }
    }
}

// What is added to the scaled sums of a row of the weight. Minus zero changes no bit.
DEVICE float bias_of(const LinearArguments& a, u32 row) {
    return a.bias ? a.bias[row] * a.bias_scale : -0.0f;
}

// gpt-oss's bounds on a gate and its up, which come between the bias and the activation.
EXPORT struct Clamp {
    u32 is_set;
    float limit;

    DEVICE float of(float x, bool is_up) const {
        x = __builtin_fminf(x, limit);
        return is_up ? larger(x, -limit) + 1.0f : x;
    }
};

// One result. `up` counts only in a gated product.
DEVICE float apply_epilogue(const LinearArguments& a, float sum, float up, u32 column, Clamp clamp = {}) {
    auto biased = [&](float sum, bool is_up) {
        sum = fma(sum, a.sum_scale, bias_of(a, is_up ? a.columns + column : column));
        return clamp.is_set ? clamp.of(sum, is_up) : sum;
    };
    sum = biased(sum, false);
    if (a.is_activated) sum = a.activation.of(sum);
    if (a.gated) sum *= biased(up, true);
    return sum * a.out_scale;
}

// The same up to the activation, in place, for a lane's pair of columns from `c` on in the `n`th tiles
// across.
template <int DOWN, int ACROSS>
DEVICE void activate(const LinearArguments& a, arch::Sums (&sums)[DOWN][ACROSS], int n, int c,
                     u32 first_column, Clamp clamp) {
    auto for_each_sum = [&](auto change) {
        UNROLL for (int i = 0; i < 2 * DOWN * arch::LANE_ROWS; ++i) {
            auto& row = sums[i / 2 / arch::LANE_ROWS][n].at[i / 2 % arch::LANE_ROWS];
            row[c + i % 2] = change(row[c + i % 2], i % 2);
        }
    };
    float biases[2] = {-0.0f, -0.0f};
    if (a.bias) {
        u32 row = weight_row(a, first_column + 16 * n + arch::tile_column(c));
        UNROLL for (int side = 0; side < 2; ++side) biases[side] = bias_of(a, row + side);
    }
    for_each_sum([&](float sum, int side) { return fma(sum, a.sum_scale, biases[side]); });
    if (clamp.is_set) for_each_sum([&](float sum, int) { return clamp.of(sum, n % 2); });
    if (a.is_activated && !(a.gated && n % 2))
        for_each_sum([&](float sum, int) { return a.activation.of(sum); });
}

// A warp's part of a split K is number `index()` of the `count()` that lie in the workspace from `first()`
// on, and share a `counter()`. Here the grid's third dimension splits K, and `unit` numbers the warp among
// all that hold distinct outputs.
struct GridPart {
    const LinearArguments& a;
    u32 unit;

    DEVICE u32 index() const { return arch::block_z(); }
    DEVICE u32 count() const { return a.splits; }
    DEVICE u32 first() const { return unit * a.splits; }
    DEVICE u32 counter() const { return unit; }
};

// The same for the tiled kernels, whose blocks have WARPS. The grid has one dimension, in which tiles go down
// the rows and then across. The first `whole_tiles` have one block each, the next `halved_tiles` two, and the
// rest `splits`, so that ever shorter blocks fill the last wave.
template <int WARPS>
struct TilePart {
    u32 row_tile, column_tile, part, parts;
    // The parts of all the cut tiles before this one.
    u32 parts_before;

    DEVICE TilePart(const LinearArguments& a, u32 block) {
        u32 halves_end = a.whole_tiles + 2 * a.halved_tiles;
        bool is_early = block < halves_end;
        parts = block < a.whole_tiles ? 1 : is_early ? 2 : a.splits;
        u32 blocks_before = is_early ? min(block, a.whole_tiles) : halves_end;
        u32 tile = blocks_before - (is_early ? 0 : a.halved_tiles) + (block - blocks_before) / parts;
        row_tile = tile % a.row_tiles;
        column_tile = tile / a.row_tiles;
        part = (block - blocks_before) % parts;
        parts_before = block - part - a.whole_tiles;
    }

    DEVICE u32 index() const { return part; }
    DEVICE u32 count() const { return parts; }
    DEVICE u32 first() const { return parts_before * WARPS + arch::warp() * parts; }
    DEVICE u32 counter() const { return first(); }
};

// Leaves a warp's sums for the other blocks that share its tile. The last warp to arrive gets true, and the
// total, added in split order so that the result does not depend on who that is.
template <int DOWN, int ACROSS, class Part>
DEVICE bool merge_splits(const LinearArguments& a, arch::Sums (&sums)[DOWN][ACROSS], Part own,
                         u32 first_row) {
    constexpr int VECTORS = DOWN * ACROSS * arch::LANE_ROWS;
    auto for_each_vector = [&](int m, u32 split, auto visit) {
        Float4* part = a.partials + (own.first() + split) * (VECTORS * arch::LANES) + arch::lane();
        UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
            if (first_row + 16 * m + arch::tile_row(r) >= a.rows) continue;
            UNROLL for (int n = 0; n < ACROSS; ++n) {
                visit(sums[m][n].at[r], part + ((m * arch::LANE_ROWS + r) * ACROSS + n) * arch::LANES);
            }
        }
    };

    UNROLL for (int m = 0; m < DOWN; ++m) {
        for_each_vector(m, own.index(), [](auto& sum, Float4* part) {
            *part = Float4{sum[0], sum[1], sum[2], sum[3]};
            UNROLL for (int c = 0; c < 4; ++c) sum[c] = 0;
        });
    }
    if (!is_last_warp(&a.counters[own.counter()], own.count())) return false;
    UNROLL for (int m = 0; m < DOWN; ++m) {
        NO_UNROLL for (u32 split = 0; split < own.count(); ++split) {
            for_each_vector(m, split, [](auto& sum, Float4* part) {
                Float4 addend = arch::load_published(part);
                UNROLL for (int c = 0; c < 4; ++c) sum[c] += addend[c];
            });
        }
    }
    return true;
}

// Stores a warp's DOWN x ACROSS tiles of sums. `row_of(m, r)` is where a lane's row goes: nowhere, if that is
// `a.rows` or more.
template <class Format, int DOWN, int ACROSS, class RowOf>
DEVICE void store_sums(const LinearArguments& a, arch::Sums (&sums)[DOWN][ACROSS], RowOf row_of,
                       u32 first_column, Clamp clamp = {}) {
    u32 stride = stride_of(a.columns);
    UNROLL for (int n = 0; n < ACROSS; ++n) {
        if (a.gated && n % 2) continue;
        u32 tile = (first_column + 16 * n) >> a.gated;
        UNROLL for (int c = 0; c < 4; c += 2) {
            u32 column = tile + arch::tile_column(c);
            if (column >= a.columns) continue;
            activate(a, sums, n, c, first_column, clamp);
            if (a.gated && n % 2 == 0 && n + 1 < ACROSS) activate(a, sums, n + 1, c, first_column, clamp);
            UNROLL for (int m = 0; m < DOWN; ++m) {
                UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
                    u32 row = row_of(m, r);
                    if (row >= a.rows) continue;
                    auto &sum = sums[m][n].at[r], &up = sums[m][min(n | 1, ACROSS - 1)].at[r];
                    auto result = [&](int c) {
                        return (a.gated && n % 2 == 0 ? sum[c] * up[c] : sum[c]) * a.out_scale;
                    };
                    float low = result(c), high = column + 1 < a.columns ? result(c + 1) : 0.0f;
                    u64 pair = (u64(row) * stride + column) / 2;
                    if (a.out_is_f32) {
                        static_cast<Float2*>(a.out)[pair] = Float2{low, high};
                    } else {
                        static_cast<u32*>(a.out)[pair] = Format::pack(low, high);
                    }
                }
            }
        }
    }
}

// The same for adjacent rows, of which other blocks may have parts of K.
template <class Format, int DOWN, int ACROSS, class Part>
DEVICE void finish_part(const LinearArguments& a, arch::Sums (&sums)[DOWN][ACROSS], Part part, u32 first_row,
                        u32 first_column) {
    if (first_row >= a.rows) return;
    if (part.count() > 1 && !merge_splits(a, sums, part, first_row)) return;
    store_sums<Format>(
        a, sums, [&](int m, int r) { return first_row + 16 * m + arch::tile_row(r); }, first_column);
}

template <class Format, int DOWN, int ACROSS>
DEVICE void finish_linear(const LinearArguments& a, arch::Sums (&sums)[DOWN][ACROSS], u32 unit, u32 first_row,
                          u32 first_column) {
    finish_part<Format>(a, sums, GridPart{a, unit}, first_row, first_column);
}
