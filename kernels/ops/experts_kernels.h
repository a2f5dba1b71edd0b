// Either matmul of Experts, for one layout of weights: Linear's algorithms, on the rows of one tile of pairs.
//
// The first matmul gathers rows of the input, and leaves a 16-bit row for each pair. The second makes f32
// results of those, which `ExpertSum` adds up. The grid is tiles of a group x columns x groups, so that the
// blocks that run together share both rows and weights in L2. Any shared expert's tiles come first, and need
// no list.
#pragma once

#include "experts_routing.h"
#include "linear_kernels.h"

EXPORT struct ExpertsArguments {
    // For the first expert of the stack.
    LinearArguments routed;
    // Only its buffers, its weight and their sizes count.
    LinearArguments shared;
    Routing routing;
    ExpertSum sum;
    // For each row and 32 columns, the slots whose results are stored. They rest at zero.
    u32* finished;
    Clamp clamp;
    // The tiles of this launch.
    u32 first_tile;
    u32 end_tile;
    u32 group_tiles;
    u32 shared_tiles;
    // Whether the shared expert is dense, whatever the others are.
    u32 is_shared_dense;
    // For the streaming kernel: log2 of the warps that share their columns and split K, and whether it
    // routes.
    u32 parts_log2;
    u32 routes;
    u32 unused;
};

// A block's tile, and its expert's matrix.
template <int ROWS>
struct ExpertWork {
    // The large tile has no registers left for a choice of weights. A shared expert then has launches of its
    // own, as `routed`.
    static constexpr bool MIXES = ROWS < tiles::TileLarge::ROWS;

    const ExpertsArguments& a;
    u32 index;
    bool is_shared;
    ExpertTile tile = {};

    DEVICE explicit ExpertWork(const ExpertsArguments& a)
        : a(a),
          index(a.first_tile + arch::block_z() * a.group_tiles + arch::block_x()),
          is_shared(index < a.shared_tiles) {}

    // It takes values, since a choice of addresses would move all arguments to local memory.
    template <class T>
    DEVICE T own(T routed, T shared) const {
        return MIXES && is_shared ? shared : routed;
    }

    DEVICE u32 columns() const { return own(a.routed.columns, a.shared.columns); }
    DEVICE bool has_column(u32 column) const { return column >> a.routed.gated < columns(); }
    // In the stack, before the expert's.
    DEVICE u32 rows_before() const { return tile.expert * (columns() << a.routed.gated); }

    // Made where it is used, so that it holds no registers in between.
    DEVICE LinearArguments linear() const {
        LinearArguments l = a.routed;
        l.input = own(l.input, a.shared.input);
        l.weight = own(l.weight, a.shared.weight);
        l.bias = l.bias && !is_shared ? l.bias + rows_before() : nullptr;
        l.out = own(l.out, a.shared.out);
        // Only rows that are NONE are left out.
        l.rows = NONE;
        l.columns = columns();
        l.steps = own(l.steps, a.shared.steps);
        l.slab_chunks = own(l.slab_chunks, a.shared.slab_chunks);
        l.code_chunks = own(l.code_chunks, a.shared.code_chunks);
        l.groups_per_step = own(l.groups_per_step, a.shared.groups_per_step);
        l.blocks.first_factor_word = own(l.blocks.first_factor_word, a.shared.blocks.first_factor_word);
        return l;
    }

    // Gives the stack's row for each column of a tile.
    DEVICE auto weight_rows(u32 first_column) const {
        return [=, this](u32 column) { return rows_before() + weight_row(linear(), first_column + column); };
    }

    // Gives false if the tile is empty.
    DEVICE bool read_tile() {
        if (is_shared) {
            tile = {0, index * ROWS, min(u32(ROWS), a.routing.rows - index * ROWS), 0};
        } else {
            tile = a.routing.tiles[index - a.shared_tiles];
        }
        return tile.rows > 0;
    }

    DEVICE u32 pair(u32 row) const {
        if (row >= tile.rows) return NONE;
        return is_shared ? (tile.first + row) * PAIRS_PER_ROW + a.routing.chosen
                         : a.routing.pairs[tile.first + row];
    }

    // Between its matmuls, the shared expert has a buffer of its own, with no slots.
    DEVICE u32 row_of(u32 pair, bool has_slots) const {
        return pair == NONE ? NONE : has_slots ? a.routing.place(pair) : pair / PAIRS_PER_ROW;
    }

    DEVICE u32 input_row(u32 pair) const { return row_of(pair, !a.routed.gated && !is_shared); }
    DEVICE u32 out_row(u32 pair) const { return row_of(pair, !a.routed.gated || !is_shared); }

    // Calls `run` with the layout of the block's weights.
    template <class Weights, class Run>
    DEVICE void with_layout(Run run) const {
        if constexpr (MIXES && Weights::PIECES > 1) {
            if (is_shared && a.is_shared_dense) return run(DenseWeights{});
        }
        run(Weights{});
    }
};

// For few rows to an expert, bound by reading the weights. A warp has 16 rows x 32 columns, and part of K.
//
// Where the whole step has no more rows than a block has warps, each block of the first matmul routes them
// all, which is quicker than a launch. There is then a tile for each row and chosen slot, of which an
// expert's first does its work. In the second matmul, the warp that stores a row's last result adds them up.
template <class Format, class Weights>
struct StreamingExperts {
    using Shape = tiles::StreamWide;
    using Linear = StreamingLinear<Format, Weights, Shape>;
    using Work = ExpertWork<Shape::ROWS>;
    using Pairs = u32[arch::LANE_ROWS];
    // Past all that a warp uses to choose or to hand its sums over: each row's experts, with an odd stride.
    static constexpr int CHOICES =
        max<int>(Linear::LAUNCH.shared_bytes, Shape::WARPS * sizeof(Chooser::Shared));
    static constexpr int CHOICE_STRIDE = MAX_CHOSEN + 1;
    static constexpr Launch LAUNCH{Linear::LAUNCH.threads,
                                   CHOICES + Shape::WARPS* CHOICE_STRIDE * sizeof(u32), Shape::ROWS,
                                   Shape::COLUMNS, TUNED};
    static constexpr int RESIDENT_BLOCKS = IS_CROWDED<Weights> ? 1 : Linear::RESIDENT_BLOCKS;
    using Arguments = ExpertsArguments;
    static_assert(Shape::ROWS == 16 && Shape::COLUMNS == ROW_ALIGNMENT);

    // Gives false if another tile has the expert. It also lists the tile for the second matmul.
    DEVICE static bool route(const Routing& a, Work& work, Pairs& pairs) {
        u32 tile = work.index - work.a.shared_tiles, *choices = shared<u32>(CHOICES);
        if (u32 row = arch::warp(); row < a.rows) {
            Chooser choice(a, a.chooser(row));
            choice.choose();
            if (arch::lane() < a.chosen)
                choices[row * CHOICE_STRIDE + arch::lane()] = choice.expert(arch::lane());
            if (tile == 0 && arch::block_y() == 0) choice.weigh(row);
        }
        arch::barrier();

        u32 own_row = tile / a.chosen, expert = choices[own_row * CHOICE_STRIDE + tile % a.chosen],
            earlier = 0;
        bool lists = arch::block_y() == 0 && arch::warp() == 0 && arch::quad() == 0;
        UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
            u32 row = arch::tile_row(r);
            pairs[r] = NONE;
            _Pragma("unroll 4") for (u32 slot = 0; slot < (row < a.rows ? a.chosen : 0); ++slot) {
                if (choices[row * CHOICE_STRIDE + slot] == expert) pairs[r] = row * PAIRS_PER_ROW + slot;
            }
            earlier |= pairs[r] < own_row * PAIRS_PER_ROW;
        }
        bool is_first = own_row == 0 || reduce_warp<Largest>(earlier) == 0;
        if (lists && arch::lane() == 0) a.tiles[tile] = {expert, expert * a.rows, is_first ? a.rows : 0, 0};
        UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
            u32 row = arch::tile_row(r);
            if (lists && is_first && row < a.rows) a.pairs[expert * a.rows + row] = pairs[r];
        }
        work.tile.expert = expert;
        return is_first;
    }

    // As `is_last_warp`, with a counter for each row.
    DEVICE static void sum_finished_rows(const Arguments& a, const Pairs& pairs, u32 first_column) {
        auto counter = [&](int r) {
            return a.finished +
                   (pairs[r] / PAIRS_PER_ROW * stride_of(a.sum.columns) + first_column) / Shape::COLUMNS;
        };
        arch::device_fence();
        arch::warp_barrier();
        u32 counts[arch::LANE_ROWS];
        UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
            counts[r] = pairs[r] != NONE && arch::quad() == 0 ? arch::atomic_add(counter(r), 1u) + 1 : 0;
        }
        u32 last = 0;
        UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
            if (counts[r] != a.routing.slots) continue;
            last |= 1 << r;
            *counter(r) = 0;
        }
        last = reduce_lanes<Sum, arch::QUAD_STRIDE, 4 * arch::QUAD_STRIDE>(last);
        if (reduce_warp<Largest>(last) == 0) return;
        arch::device_fence();
        arch::warp_barrier();
        NO_UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
            u32 row = (r == 0 ? pairs[0] : pairs[arch::LANE_ROWS - 1]) / PAIRS_PER_ROW;
            if (last >> r & 1) a.sum.make<2>(a.routing, row, first_column + 8 * arch::quad());
        }
    }

    DEVICE static void run(const Arguments& a) {
        Work work(a);
        u32 parts = 1 << a.parts_log2, part = arch::warp() % parts;
        u32 first_of_block = (arch::block_y() * Shape::WARPS >> a.parts_log2) * Shape::COLUMNS;
        u32 first_column = first_of_block + (arch::warp() >> a.parts_log2) * Shape::COLUMNS;
        if (work.index >= a.end_tile || !work.has_column(first_of_block)) return;
        Pairs pairs;
        if (a.routes && !work.is_shared) {
            if (!route(a.routing, work, pairs)) return;
        } else {
            if (!work.read_tile()) return;
            UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) pairs[r] = work.pair(arch::tile_row(r));
        }

        typename Linear::Tiles sums = {};
        bool is_inside = work.has_column(first_column);
        RowScales<Linear::ACROSS> scales;
        work.template with_layout<Weights>([&]<class Layout>(Layout) INLINED {
            using Own = StreamingLinear<Format, Layout, Shape>;
            if (part == 0 && is_inside)
                scales.template load<Layout>(work.linear(), work.weight_rows(first_column));
            Own::multiply_part(
                work.linear(), [&](int, int r) { return work.input_row(pairs[r]); },
                work.weight_rows(first_column), StepRange(is_inside ? Own::steps(work.linear()) : 0), part,
                parts, sums);
        });
        if (!Linear::add_parts(sums, part, parts) || !is_inside) return;
        scales.template apply<Weights>(sums);
        store_sums<Format>(
            work.linear(), sums, [&](int, int r) { return work.out_row(pairs[r]); }, first_column, a.clamp);
        if (!a.routed.gated) sum_finished_rows(a, pairs, first_column);
    }
};

// For many rows to an expert, bound by arithmetic. Every shape gives the same bits, whatever the batch.
template <class Format, class Weights, class Shape>
struct TiledExperts {
    using Linear = TileOf<Format, Weights, Shape>;
    // With room for a dense shared expert.
    static constexpr Launch LAUNCH = TiledLinear<Format, DenseWeights, Shape>::LAUNCH;
    static_assert(Linear::LAUNCH.shared_bytes <= LAUNCH.shared_bytes);
    using Arguments = ExpertsArguments;

    DEVICE static void run(const Arguments& a) {
        ExpertWork<Shape::ROWS> work(a);
        u32 first_column = arch::block_y() * Shape::COLUMNS;
        if (work.index >= a.end_tile || !work.has_column(first_column) || !work.read_tile()) return;
        typename Linear::Tiles sums = {};
        auto row_of = [&](u32 row) { return work.input_row(work.pair(min(row, work.tile.rows - 1))); };
        work.template with_layout<Weights>([&]<class Layout>(Layout) INLINED {
            TileOf<Format, Layout, Shape>::multiply(work.linear(), row_of, work.weight_rows(first_column),
                                                    StepRange(work.linear().steps), sums,
                                                    Shape::DOWN == 1 ? work.tile.rows : Shape::ROWS);
        });
        if (Linear::warp_row() >= work.tile.rows) return;
        u32 rows[Linear::DOWN][arch::LANE_ROWS];
        UNROLL for (int m = 0; m < Linear::DOWN; ++m) {
            UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
                rows[m][r] = work.out_row(work.pair(Linear::warp_row() + 16 * m + arch::tile_row(r)));
            }
        }
        store_sums<Format>(
            work.linear(), sums, [&](int m, int r) { return rows[m][r]; },
            first_column + Linear::warp_column(), a.clamp);
    }
};

// A tile is one pair.
template <class Format, class Weights>
struct PlainExperts {
    static constexpr Launch LAUNCH = PlainLinear<Format, Weights>::LAUNCH;
    using Arguments = ExpertsArguments;

    DEVICE static void run(const Arguments& a) {
        ExpertWork<1> work(a);
        if (work.index >= a.end_tile || !work.read_tile()) return;
        u32 pair = work.pair(0);
        work.template with_layout<Weights>([&]<class Layout>(Layout) INLINED {
            PlainLinear<Format, Layout>::make(work.linear(), work.input_row(pair), work.out_row(pair),
                                              work.rows_before(), a.clamp);
        });
    }
};

// Half of Linear's large tile, in as much shared memory. A prompt of 2,048 tokens brings 64 rows to each of
// 256 experts on average, so most tiles are part full. Every warp has all the rows, so that all skip the
// empty ones.
using ExpertsSmallTile =
    TileShape<tiles::TileLarge::ROWS / 2, tiles::TileLarge::COLUMNS, 1, 4, tiles::TileLarge::STAGES * 4 / 3>;

#define EXPERTS_KERNELS(suffix, ...)                                                 \
    KERNEL(experts_stream_##suffix, StreamingExperts<__VA_ARGS__>)                   \
    KERNEL(experts_tile_small_##suffix, TiledExperts<__VA_ARGS__, ExpertsSmallTile>) \
    KERNEL(experts_tile_large_##suffix, TiledExperts<__VA_ARGS__, tiles::TileLarge>) \
    KERNEL(experts_plain_##suffix, PlainExperts<__VA_ARGS__>)
