// Linear for many rows, bound by arithmetic.
//
// A block owns a tile of Shape::ROWS x Shape::COLUMNS, and walks K 32 elements at a time through a ring of
// shared-memory stages. Operands are double-buffered in registers across the barrier, so the matrix unit
// always has half a step of work while the next half loads. Every output sums K in the same order, whatever
// the shape, which is what the batch-invariant setting relies on.
//
// Packed weights go through the stages as codes, and each warp unpacks its own in registers.
#pragma once

#include "linear_stages.h"

// A tile with a HEIGHT below its shape's is flexible: its height is `tile_rows`, a multiple of 16 that is up
// to this far below that. Its warps stand side by side, so each has every row, and all save alike by skipping
// some.
EXPORT constexpr u32 FLEXIBLE_ROWS = 32;

template <class Format, class Weights, class Shape, int HEIGHT = Shape::ROWS>
struct TiledLinear {
    static constexpr int WARPS = Shape::DOWN * Shape::ACROSS, THREADS = WARPS * arch::LANES;
    // A warp's tiles of 16 x 16.
    static constexpr int DOWN = HEIGHT / Shape::DOWN / 16, ACROSS = Shape::COLUMNS / Shape::ACROSS / 16;
    // A stage holds the input's rows and then the weight's.
    using Inputs = RowStage<Shape::ROWS, THREADS>;
    using Columns = WeightStage<Weights, Shape::COLUMNS, THREADS, ACROSS>;
    static constexpr int STAGE_BYTES = Inputs::BYTES + Columns::BYTES;
    // Stages of codes are shorter, so more of them fit the same room.
    static constexpr int ROOM = Shape::STAGES * (Shape::ROWS + Shape::COLUMNS) * Inputs::ROW_BYTES;
    static constexpr int STAGES = arch::COPIES_ARE_ASYNCHRONOUS ? ROOM / STAGE_BYTES : 2;
    static constexpr Launch LAUNCH{THREADS, STAGES* STAGE_BYTES, HEIGHT, Shape::COLUMNS, TUNED};
    using Arguments = LinearArguments;
    using Tiles = arch::Sums[DOWN][ACROSS];
    static_assert(ACROSS % 2 == 0, "a gate and its up must meet in one warp");

    struct Operands {
        arch::Operand left[DOWN], right[ACROSS];

        DEVICE void load(Columns& columns, u32 stage, int half) {
            UNROLL for (int m = 0; m < DOWN; ++m) left[m] = Inputs::left(stage, warp_row() + 16 * m, half);
            UNROLL for (int n = 0; n < ACROSS; ++n) {
                right[n] = columns.right(stage + Inputs::BYTES, warp_column(), n, half);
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
        Inputs inputs(a, row_of);
        Columns columns(a, weight_row_of);
        auto start_copy = [&](u32 step, u32 stage) {
            if (step < range.end) {
                inputs.start(a.input, step, stage);
                columns.start(a, step, stage + Inputs::BYTES);
            }
            arch::Copies<1>::commit();
        };
        auto finish_copy = [&](u32 step, u32 stage) {
            arch::Copies<1>::wait<STAGES - 2>();
            inputs.store(stage);
            columns.store(a, step, stage + Inputs::BYTES);
        };

        UNROLL for (int s = 0; s < STAGES - 1; ++s) start_copy(range.first + s, s * STAGE_BYTES);
        finish_copy(range.first, 0);
        arch::barrier();
        start_copy(range.first + STAGES - 1, (STAGES - 1) * STAGE_BYTES);

        Operands early, late;
        early.load(columns, 0, 0);
        u32 stage = 0;
        NO_UNROLL for (u32 step = range.first; step + 1 < range.end; ++step) {
            u32 next = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
            late.load(columns, stage, 1);
            early.multiply(sums, warp_rows);
            finish_copy(step + 1, next);
            // Past this, the next stage is whole, and every warp has this one in its registers.
            arch::barrier();
            early.load(columns, next, 0);
            start_copy(step + STAGES, stage);
            late.multiply(sums, warp_rows);
            stage = next;
        }
        late.load(columns, stage, 1);
        early.multiply(sums, warp_rows);
        late.multiply(sums, warp_rows);
        auto own_row_of = [&](u32 column) { return weight_row_of(warp_column() + column); };
        RowScales<ACROSS> scales;
        scales.template load<Weights>(a, own_row_of);
        scales.template apply<Weights>(sums);
        scale_integer_sums<Format>(
            a, sums, [&](int m, int r) { return row_of(warp_row() + 16 * m + arch::tile_row(r)); },
            own_row_of);
    }

    DEVICE static void run(const Arguments& a) {
        constexpr bool IS_FLEXIBLE = HEIGHT < Shape::ROWS;
        static_assert(!IS_FLEXIBLE || Shape::DOWN == 1);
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
