// Linear's kernels for one layout of weights: the two tuned algorithms in this architecture's shapes, and the
// plain form.
#pragma once

#include "linear_stream.h"
#include "linear_tile.h"

// The kernel for one of the architecture's tiles.
template <class Format, class Weights, class Shape>
using TileOf = TiledLinear<Format, Weights, typename Weights::template Tile<Shape>>;

// A warp makes one output, with no matrix instruction and no shared memory.
template <class Format, class Weights>
struct PlainLinear {
    static constexpr int WARPS = 8;
    static constexpr Launch LAUNCH{WARPS * arch::LANES, 0, 1, WARPS};
    using Arguments = LinearArguments;

    DEVICE static float dot(const Arguments& a, u32 row, u32 weight_row) {
        if constexpr (SumsIntegers<Format>) return Format::dot(a, row, weight_row);
        u32 chunks = a.steps * STEP_CHUNKS;
        float sum = 0;
        for (u32 i = arch::lane(); i * Weights::PIECES < chunks; i += arch::LANES) {
            auto unit = Weights::load_unit(a, Weights::row_start(a, weight_row), i, 0);
            UNROLL for (int p = 0; p < Weights::PIECES; ++p) {
                Chunk x = a.input[u64(row) * chunks + i * Weights::PIECES + p],
                      w = Weights::piece(a, unit, p);
                UNROLL for (int j = 0; j < 4; ++j) {
                    // Clang 19 crashes on the emulator's build of this if it sees where the pair came from.
                    u32 pair = arch::in_lane(w[j]);
                    sum = fma(Format::widen(x[j]), Format::widen(pair), sum);
                    sum = fma(Format::widen(x[j] >> 16), Format::widen(pair >> 16), sum);
                }
            }
        }
        if constexpr (HasRowScales<Weights>) sum *= Weights::row_scale(a, weight_row);
        return reduce_warp<Sum>(sum);
    }

    // Makes the block's columns of one row. The matrix comes after `rows_before` in its stack.
    DEVICE static void make(const Arguments& a, u32 input_row, u32 out_row, u32 rows_before, Clamp clamp) {
        u32 column = arch::block_y() * WARPS + arch::warp();
        if (column >= a.columns) return;
        float sum = dot(a, input_row, rows_before + column);
        float up = a.gated ? dot(a, input_row, rows_before + a.columns + column) : 0.0f;
        if (arch::lane() != 0) return;
        float value = apply_epilogue(a, sum, up, column, clamp);
        u64 index = u64(out_row) * stride_of(a.columns) + column;
        if (a.out_is_f32) {
            static_cast<float*>(a.out)[index] = value;
        } else {
            static_cast<u16*>(a.out)[index] = narrow<Format>(value);
        }
    }

    DEVICE static void run(const Arguments& a) { make(a, arch::block_x(), arch::block_x(), 0, {}); }
};

// Two more tiles in the large one's shared memory, of which the medium is flexible. With the architecture's
// own they give every height from 48 to 128 that is a multiple of 16.
template <class Format, class Weights>
using ShortTile = TileShape<48, Weights::PIECES == 4 ? tiles::SHORT_INT4_COLUMNS : tiles::TileLarge::COLUMNS,
                            1, 4, tiles::TileLarge::STAGES * 4 / 3>;
using MediumTile = TileShape<128, tiles::TileLarge::COLUMNS, 1, 4, tiles::TileLarge::STAGES>;

template <class Format, class Weights, class Shape = tiles::StreamTall>
using TallStream =
    StreamShape<Shape::ROWS, Shape::COLUMNS, IS_CROWDED<Weights> ? 6 : Shape::WARPS, Shape::DEPTH>;

// Block-scaled weights have only these, which keeps the binary small. No rule picks the huge tile.
#define BASIC_LINEAR_KERNELS(suffix, ...)                                                      \
    KERNEL(linear_stream_narrow_##suffix, StreamingLinear<__VA_ARGS__, tiles::StreamNarrow>)   \
    KERNEL(linear_stream_wide_##suffix, StreamingLinear<__VA_ARGS__, tiles::StreamWide>)       \
    KERNEL(linear_stream_tall_##suffix, StreamingLinear<__VA_ARGS__, TallStream<__VA_ARGS__>>) \
    KERNEL(linear_tile_small_##suffix, TileOf<__VA_ARGS__, tiles::TileSmall>)                  \
    KERNEL(linear_tile_short_##suffix, TiledLinear<__VA_ARGS__, ShortTile<__VA_ARGS__>>)       \
    KERNEL(linear_tile_medium_##suffix, TiledLinear<__VA_ARGS__, MediumTile, 112>)             \
    KERNEL(linear_tile_large_##suffix, TileOf<__VA_ARGS__, tiles::TileLarge>)                  \
    KERNEL(linear_plain_##suffix, PlainLinear<__VA_ARGS__>)

#define LINEAR_KERNELS(suffix, ...)           \
    BASIC_LINEAR_KERNELS(suffix, __VA_ARGS__) \
    KERNEL(linear_tile_huge_##suffix, TileOf<__VA_ARGS__, tiles::TileHuge>)
