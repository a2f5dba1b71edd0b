// Linear for many rows, bound by arithmetic.
//
// A block owns a tile of Shape::ROWS x Shape::COLUMNS, and walks K 32 elements at a time through a ring of
// shared-memory stages. Operands are double-buffered in registers across the barrier, so the matrix unit
// always has half a step of work while the next half loads. Every output sums K in the same order, whatever
// the shape, which is what the batch-invariant setting relies on.
//
// Packed weights wait a step in registers, and are unpacked on their way into a stage: once for the whole
// block, and outside the matrix loop, which is the dense one.
#pragma once

#include "linear_weights.h"

// Where warps stand side by side, each has every row of the tile, and all save alike by skipping some. Such a
// tile is flexible: its height is `tile_rows`, a multiple of 16 that is up to this far below its full HEIGHT.
EXPORT constexpr u32 FLEXIBLE_ROWS = 32;

template <class Format, class Weights, class Shape, int HEIGHT = Shape::ROWS>
struct TiledLinear {
    static constexpr int WARPS = Shape::DOWN * Shape::ACROSS, THREADS = WARPS * arch::LANES,
                         STAGES = Shape::STAGES;
    // A warp's tiles of 16 x 16.
    static constexpr int DOWN = HEIGHT / Shape::DOWN / 16, ACROSS = Shape::COLUMNS / Shape::ACROSS / 16;
    // A stage holds the input's rows and then the weight's, 64 bytes of each.
    static constexpr int ROW_BYTES = STEP_CHUNKS * sizeof(Chunk);
    static constexpr int STAGE_BYTES = (Shape::ROWS + Shape::COLUMNS) * ROW_BYTES;
    static constexpr int ROWS_PER_COPY = THREADS / STEP_CHUNKS;
    static constexpr int INPUT_COPIES = Shape::ROWS / ROWS_PER_COPY;
    static constexpr int WEIGHT_COPIES = Shape::COLUMNS / ROWS_PER_COPY,
                         COPIES = INPUT_COPIES + WEIGHT_COPIES;
    static constexpr bool IS_PACKED = Weights::PIECES > 1;
    static constexpr Launch LAUNCH{THREADS, STAGES* STAGE_BYTES, HEIGHT, Shape::COLUMNS, TUNED};
    using Arguments = LinearArguments;
    using Tiles = arch::Sums[DOWN][ACROSS];
    static_assert(ACROSS % 2 == 0, "a gate and its up must meet in one warp");
    static_assert(ROWS_PER_COPY % 16 == 0, "a thread's copies must be in the same row of their tiles");

    // Two rows span the banks once, so any eight rows in a row hold one chunk in eight different places.
    struct Swizzled {
        DEVICE static u32 offset(u32 row, u32 chunk) {
            return row * ROW_BYTES + (chunk ^ row / 2 % 4) * sizeof(Chunk);
        }
    };

    struct Operands {
        arch::Operand left[DOWN], right[ACROSS];

        DEVICE void load(u32 input_rows, u32 weight_rows, int half) {
            UNROLL for (int m = 0; m < DOWN; ++m) {
                left[m] = arch::load_left<Swizzled>(input_rows + 16 * m * ROW_BYTES, 2 * half);
            }
            UNROLL for (int n = 0; n < ACROSS; ++n) {
                right[n] = arch::load_right<Swizzled>(weight_rows + 16 * n * ROW_BYTES, 2 * half);
            }
        }

        DEVICE void multiply(Tiles& sums, u32 rows) const {
            UNROLL for (int m = 0; m < DOWN; ++m) {
                if (m > 0 && 16u * m >= rows) continue;

                UNROLL for (int n = 0; n < ACROSS; ++n) Format::multiply(sums[m][n], left[m], right[n]);
            }
        }
    };

    // Where a warp's sums start in the block's tile.
    DEVICE static u32 warp_row() { return arch::warp() / Shape::ACROSS * DOWN * 16; }
    DEVICE static u32 warp_column() { return arch::warp() % Shape::ACROSS * ACROSS * 16; }

    // `row_of` gives the input's row for each of the tile's, and `weight_row_of` the weight's for each
    // column. A warp multiplies only its first `warp_rows`, rounded up to 16.
    template <class RowOf, class WeightRowOf>
    DEVICE static void multiply(const Arguments& a, RowOf row_of, WeightRowOf weight_row_of, StepRange range,
                                Tiles& sums, u32 warp_rows = 16 * DOWN) {
        u32 copy_row = arch::thread() / STEP_CHUNKS, copy_chunk = arch::thread() % STEP_CHUNKS;
        u32 sources[COPIES];
        UNROLL for (int i = 0; i < INPUT_COPIES; ++i) {
            sources[i] = row_of(i * ROWS_PER_COPY + copy_row) * a.steps * STEP_CHUNKS + copy_chunk;
        }
        UNROLL for (int i = 0; i < WEIGHT_COPIES; ++i) {
            u32 row = weight_row_of(i * ROWS_PER_COPY + copy_row);
            sources[INPUT_COPIES + i] = Weights::row_start(a, row) + (IS_PACKED ? 0 : copy_chunk);
        }
        auto into = [&](u32 stage) {
            return [=](int i) {
                return TilePlace{
                    stage + Swizzled::offset(copy_row, copy_chunk) + i * ROWS_PER_COPY * ROW_BYTES, copy_row};
            };
        };
        arch::Copies<IS_PACKED ? INPUT_COPIES : COPIES> copies;
        auto start_copy = [&](u32 step, u32 stage) {
            if (step < range.end) {
                copies.start(into(stage), [&](int i) {
                    return (i < INPUT_COPIES ? a.input : a.weight) + (sources[i] + step * STEP_CHUNKS);
                });
            }
            copies.commit();
        };

        typename Weights::Piece pieces[WEIGHT_COPIES];
        auto load_packed = [&](u32 step) {
            if (!IS_PACKED || step >= range.end) return;
            UNROLL for (int i = 0; i < WEIGHT_COPIES; ++i) {
                pieces[i] =
                    Weights::load_piece(a, sources[INPUT_COPIES + i], step * STEP_CHUNKS + copy_chunk);
            }
        };
        auto finish_copy = [&](u32 stage) {
            UNROLL for (int i = 0; i < WEIGHT_COPIES && IS_PACKED; ++i) {
                arch::store_chunk(into(stage)(INPUT_COPIES + i), Weights::unpack(pieces[i]));
            }
            copies.template finish<STAGES - 2>(into(stage));
        };

        load_packed(range.first);
        UNROLL for (int s = 0; s < STAGES - 1; ++s) start_copy(range.first + s, s * STAGE_BYTES);
        finish_copy(0);
        load_packed(range.first + 1);
        arch::barrier();
        start_copy(range.first + STAGES - 1, (STAGES - 1) * STAGE_BYTES);

        u32 input_rows = warp_row() * ROW_BYTES, weight_rows = (Shape::ROWS + warp_column()) * ROW_BYTES;
        Operands early, late;
        early.load(input_rows, weight_rows, 0);
        u32 stage = 0;
        NO_UNROLL for (u32 step = range.first; step + 1 < range.end; ++step) {
            u32 next = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
            late.load(stage + input_rows, stage + weight_rows, 1);
            early.multiply(sums, warp_rows);
            finish_copy(next);
            load_packed(step + 2);
            // Past this, the next stage is whole, and every warp has this one in its registers.
            arch::barrier();
            early.load(next + input_rows, next + weight_rows, 0);
            start_copy(step + STAGES, stage);
            late.multiply(sums, warp_rows);
            stage = next;
        }
        late.load(stage + input_rows, stage + weight_rows, 1);
        early.multiply(sums, warp_rows);
        late.multiply(sums, warp_rows);
        scale_integer_sums<Format>(
            a, sums, [&](int m, int r) { return row_of(warp_row() + 16 * m + arch::tile_row(r)); },
            [&](u32 column) { return weight_row_of(warp_column() + column); });
    }

    DEVICE static void run(const Arguments& a) {
        constexpr bool IS_FLEXIBLE = Shape::DOWN == 1;
        // The bound tells the compiler which rows need no branch.
        u32 height = IS_FLEXIBLE ? max(a.tile_rows, HEIGHT - FLEXIBLE_ROWS) : HEIGHT;
        TilePart<WARPS> part(a, arch::block_x());
        u32 first_row = part.row_tile * height, first_column = part.column_tile * Shape::COLUMNS;
        auto end_row = [&] { return IS_FLEXIBLE ? min(a.rows, first_row + height) : a.rows; };
        Tiles sums = {};
        // Rows past the edge repeat the last one, and their sums are never stored.
        auto row_of = [&](u32 row) { return min(first_row + row, end_row() - 1); };
        auto weight_row_of = [&](u32 column) { return weight_row(a, first_column + column); };
        multiply(a, row_of, weight_row_of, StepRange(a.steps, part.index(), part.count()), sums,
                 height / Shape::DOWN);

        // The loop has no registers to keep these in. The compiler cannot tell that y is 0, so it works them
        // out again.
        part = TilePart<WARPS>(a, arch::block_x() + arch::block_y());
        first_row = part.row_tile * height, first_column = part.column_tile * Shape::COLUMNS;
        Arguments own = a;
        own.rows = end_row();
        finish_part<Format>(own, sums, part, first_row + warp_row(), first_column + warp_column());
    }
};
