// Experts over 16-bit weights, and the launches before and after the matmuls of any weights.

#include "experts_kernels.h"

// A warp routes a row. Bound by latency.
struct Route {
    static constexpr int WARPS = 4;
    static constexpr Launch LAUNCH{WARPS * arch::LANES, WARPS * sizeof(Chooser::Shared), WARPS};
    using Arguments = Routing;

    DEVICE static void run(const Arguments& a) {
        u32 row = arch::block_x() * WARPS + arch::warp();
        if (row < a.rows) route_row(a, row, a.chooser(row));
    }
};

EXPORT struct RouterArguments {
    // Its `counters` has one for each tile of rows.
    LinearArguments linear;
    Routing routing;
};

// The router's Linear as well. The grid is row tiles x column tiles, and the last block to finish a tile's
// scores routes its rows. No sum's order depends on the batch.
template <class Format>
struct Router {
    // A warp for each row.
    using Shape = StreamShape<16, 16, 16, 4>;
    using Linear = StreamingLinear<Format, DenseWeights, Shape>;
    static constexpr int IS_LAST =
        max<int>(Linear::LAUNCH.shared_bytes, Shape::WARPS * sizeof(Chooser::Shared));
    static constexpr Launch LAUNCH{Linear::LAUNCH.threads, IS_LAST + sizeof(u32), Shape::ROWS, Shape::COLUMNS,
                                   TUNED};
    using Arguments = RouterArguments;

    DEVICE static void run(const Arguments& arguments) {
        const auto& [a, routing] = arguments;
        u32 first_row = arch::block_x() * Shape::ROWS, first_column = arch::block_y() * Shape::COLUMNS;
        u32 warp = arch::warp(), inputs[arch::LANE_ROWS];
        auto out_row = [&](int, int r) { return first_row + arch::tile_row(r); };
        UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
            inputs[r] = out_row(0, r) < a.rows ? routing.chooser(out_row(0, r)) : NONE;
        }
        typename Linear::Tiles sums = {};
        Linear::multiply_part(
            a, [&](int, int r) { return inputs[r]; },
            [&](u32 column) { return weight_row(a, first_column + column); }, StepRange(a.steps), warp,
            Shape::WARPS, sums);
        // Only those that had a turn. With all 16, the assembler would load more sums at once than there are
        // registers.
        if (Linear::add_parts(sums, warp, (a.steps - 1) / Shape::DEPTH + 1)) {
            store_sums<Format>(a, sums, out_row, first_column);
            bool is_last = is_last_warp(&a.counters[arch::block_x()], (a.columns - 1) / Shape::COLUMNS + 1);
            if (arch::lane() == 0) *shared<u32>(IS_LAST) = is_last;
        }
        arch::barrier();
        u32 row = first_row + warp;
        if (*shared<u32>(IS_LAST) && row < a.rows) route_row(routing, row, row);
    }
};

// A block adds up part of one row. Bound by memory.
struct SumExperts {
    static constexpr Launch LAUNCH{128, 0, 1, 512};
    using Arguments = ExpertsArguments;

    DEVICE static void run(const Arguments& a) {
        a.sum.make<1>(a.routing, arch::block_x(), arch::block_y() * LAUNCH.columns + 4 * arch::thread());
    }
};

KERNEL(experts_route, Route)
KERNEL(experts_sum, SumExperts)

#define DEFINE(suffix, Format)                    \
    EXPERTS_KERNELS(suffix, Format, DenseWeights) \
    KERNEL(experts_router_##suffix, Router<Format>)
FOR_EACH_FORMAT(DEFINE)
