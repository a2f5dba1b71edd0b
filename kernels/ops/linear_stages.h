// One operand's part of a stage of Linear's tile: how a step of it gets to shared memory, and from there to
// the matrix unit.
//
// `start` asks for a step. Once it has arrived, `store` puts it in the stage on cards whose copies pass
// through registers. `right` is called for a step's first half before its second.
#pragma once

#include "linear_weights.h"

// 16-bit rows, 64 bytes of each, from a matrix with slabs of SLAB rows.
template <int ROWS, int THREADS, int SLAB = 1>
struct RowStage {
    static constexpr int ROW_BYTES = STEP_CHUNKS * sizeof(Chunk), BYTES = ROWS * ROW_BYTES;
    static constexpr int ROWS_PER_COPY = THREADS / STEP_CHUNKS, COPIES = (ROWS - 1) / ROWS_PER_COPY + 1;
    static_assert(ROWS_PER_COPY % 16 == 0, "a thread's copies must be in the same row of their tiles");

    // Two rows span the banks once, so any eight rows in a row hold one chunk in eight different places.
    struct Swizzled {
        DEVICE static u32 offset(u32 row, u32 chunk) {
            return row * ROW_BYTES + (chunk ^ row / 2 % 4) * sizeof(Chunk);
        }
    };

    u32 sources[COPIES];
    arch::Copies<1> copies[COPIES];

    // Adjacent threads take adjacent chunks of the source.
    DEVICE static u32 row() { return arch::thread() / (STEP_CHUNKS * SLAB) * SLAB + arch::thread() % SLAB; }
    DEVICE static u32 chunk() { return arch::thread() / SLAB % STEP_CHUNKS; }

    // The last copy may have fewer rows than the block could take.
    template <class Visit>
    DEVICE static void for_each_copy(u32 stage, Visit visit) {
        UNROLL for (int i = 0; i < COPIES; ++i) {
            TilePlace place{stage + Swizzled::offset(row(), chunk()) + i * ROWS_PER_COPY * ROW_BYTES, row()};
            if ((i + 1) * ROWS_PER_COPY <= ROWS || row() < ROWS % ROWS_PER_COPY)
                visit(i, [=](int) { return place; });
        }
    }

    // `start_of` gives the first chunk of each of the tile's rows.
    template <class StartOf>
    DEVICE explicit RowStage(StartOf start_of) {
        UNROLL for (int i = 0; i < COPIES; ++i) {
            u32 own = i * ROWS_PER_COPY + row();
            if ((i + 1) * ROWS_PER_COPY > ROWS) own = min<u32>(own, ROWS - 1);
            sources[i] = start_of(own) + chunk() * SLAB;
        }
    }

    // `row_of` gives the matrix's row for each of the tile's.
    template <class RowOf>
    DEVICE RowStage(const LinearArguments& a, RowOf row_of)
        : RowStage([&](u32 row) { return dense_row_start<SLAB>(row_of(row), a.steps * STEP_CHUNKS); }) {}

    DEVICE void start(const Chunk* matrix, u32 step, u32 stage) {
        for_each_copy(stage, [&](int i, auto to) {
            copies[i].start(to, [&](int) { return matrix + (sources[i] + step * (STEP_CHUNKS * SLAB)); });
        });
    }

    DEVICE void store(u32 stage) {
        for_each_copy(stage, [&](int i, auto to) { copies[i].store(to); });
    }

    DEVICE static arch::Operand left(u32 stage, u32 first_row, int half) {
        return arch::load_left<Swizzled>(stage + first_row * ROW_BYTES, 2 * half);
    }
};

// Codes stay packed: [unit][column] of them, and then each column's `Affine`. A thread copies whole columns,
// and a warp unpacks its own ACROSS tiles in registers.
template <class Weights, int COLUMNS, int THREADS, int ACROSS>
struct WeightStage {
    static constexpr int PIECES = Weights::PIECES, UNITS = STEP_CHUNKS / PIECES,
                         COPIES = (COLUMNS - 1) / THREADS + 1;
    static constexpr int UNIT_BYTES = COLUMNS * sizeof(Chunk), AFFINES = UNITS * UNIT_BYTES;
    static constexpr int BYTES = AFFINES + COLUMNS * sizeof(Affine);

    u32 sources[COPIES];
    arch::Copies<UNITS> codes[COPIES];
    arch::Copies<1, Affine> affines[COPIES];
    // Of the step that is being multiplied. A wide warp, or one of the huge tile, has no registers to keep
    // them for its second half.
    static constexpr bool KEEPS = ACROSS * arch::LANE_ROWS <= 4 && THREADS <= 4 * arch::LANES;
    typename Weights::Group groups[ACROSS][arch::LANE_ROWS];
    u32 words[ACROSS][arch::LANE_ROWS][2];

    template <class Visit>
    DEVICE static void for_each_copy(u32 stage, Visit visit) {
        UNROLL for (int i = 0; i < COPIES; ++i) {
            u32 column = i * THREADS + arch::thread();
            if ((i + 1) * THREADS > COLUMNS && column >= COLUMNS) continue;
            visit(
                i,
                [=](int unit) {
                    return TilePlace{stage + unit * UNIT_BYTES + column * u32(sizeof(Chunk)), column};
                },
                [=](int) { return TilePlace{stage + AFFINES + column * u32(sizeof(Affine)), column}; });
        }
    }

    template <class RowOf>
    DEVICE WeightStage(const LinearArguments& a, RowOf row_of) {
        UNROLL for (int i = 0; i < COPIES; ++i) {
            sources[i] = Weights::row_start(a, row_of(min<u32>(i * THREADS + arch::thread(), COLUMNS - 1)));
        }
    }

    DEVICE void start(const LinearArguments& a, u32 step, u32 stage) {
        for_each_copy(stage, [&](int i, auto codes_to, auto affine_to) {
            // A whole pointer saves two instructions a step, for a register that the huge tile lacks.
            const Chunk* from = THREADS <= COLUMNS ? a.weight + sources[i] + u64(step) * (UNITS * SLAB_ROWS)
                                                   : a.weight + (sources[i] + step * (UNITS * SLAB_ROWS));
            codes[i].start(codes_to, [&](int unit) { return from + unit * SLAB_ROWS; });
            affines[i].start(affine_to, [&](int) { return Weights::affine_of(a, sources[i], step); });
        });
    }

    DEVICE void store(const LinearArguments&, u32, u32 stage) {
        for_each_copy(stage, [&](int i, auto codes_to, auto affine_to) {
            codes[i].store(codes_to);
            affines[i].store(affine_to);
        });
    }

    DEVICE arch::Operand right(u32 stage, u32 warp_column, int n, int half) {
        u32 column = warp_column + 16 * n, pairs[arch::LANE_ROWS][2];
        int unit = 2 * half / PIECES, slot = 2 * half % PIECES;
        if (slot == 0 || !KEEPS)
            arch::load_words(stage + unit * UNIT_BYTES + column * sizeof(Chunk), 16 / PIECES, words[n]);
        UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
            if (half == 0 || !KEEPS)
                groups[n][r] =
                    Weights::Group::of(shared<Affine>(stage + AFFINES)[column + arch::tile_row(r)]);
            UNROLL for (int c = 0; c < 2; ++c) {
                pairs[r][c] = groups[n][r].pair(words[n][r][c], slot + c * arch::PAIR_STRIDE / 8);
            }
        }
        return arch::right_from_pairs(pairs);
    }
};

template <class Weights, int COLUMNS, int THREADS, int ACROSS>
    requires(Weights::PIECES == 1)
struct WeightStage<Weights, COLUMNS, THREADS, ACROSS> : RowStage<COLUMNS, THREADS, arch::DENSE_SLAB_ROWS> {
    using Rows = RowStage<COLUMNS, THREADS, arch::DENSE_SLAB_ROWS>;

    template <class RowOf>
    DEVICE WeightStage(const LinearArguments& a, RowOf row_of)
        : Rows([&](u32 row) { return Weights::row_start(a, row_of(row)); }) {}

    DEVICE void start(const LinearArguments& a, u32 step, u32 stage) { Rows::start(a.weight, step, stage); }
    DEVICE void store(const LinearArguments&, u32, u32 stage) { Rows::store(stage); }

    DEVICE static arch::Operand right(u32 stage, u32 warp_column, int n, int half) {
        return arch::load_right<typename Rows::Swizzled>(stage + (warp_column + 16 * n) * Rows::ROW_BYTES,
                                                         2 * half);
    }
};
