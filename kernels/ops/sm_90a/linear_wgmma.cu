// Linear over 16-bit weights for many rows on Hopper, bound by arithmetic.
//
// A block walks over tiles of Shape::ROWS x Shape::COLUMNS, a grid apart. One thread, the producer, has the
// copy engine fill a ring of stages, 64 elements of K in each. Groups of four warps multiply 64 rows each
// from there, a batch ahead of their waits. While they store a tile, the ring fills with the next one's
// start.
//
// A stage holds the input's rows, and then two boxes of the weight's: the gate's and up's, or else the tile's
// two halves. The copy engine pads every ragged edge with zeros.
//
// No wait is endless. A warp that gives one up runs on without waiting, frees no more stages and stores NaNs.
// A producer that gives one up ends, and the warps then give theirs up.

#include "../linear_epilogue.h"

// The elements of K in a stage.
EXPORT constexpr u32 BOX_DEPTH = 64;

// As the driver encodes it.
EXPORT struct TensorMap {
    u64 opaque[16];
};

// The grid is any number of blocks x 1 x splits.
EXPORT struct MappedLinearArguments {
    // With boxes of a tile's rows, and of half its columns.
    TensorMap input;
    TensorMap weight;
    LinearArguments linear;
    u32 tiles;
    // The depth, in stages.
    u32 steps;
};

template <class Format, class Shape, class Argument>
struct WarpgroupLinear {
    static constexpr int WARPS = Shape::DOWN * arch::GROUP_WARPS, ACROSS = Shape::COLUMNS / 16;
    static constexpr u32 STAGES = Shape::STAGES, ROW_BYTES = arch::SWIZZLE_BYTES, HALF = Shape::COLUMNS / 2;
    static constexpr u32 INPUT_BYTES = Shape::ROWS * ROW_BYTES;
    static constexpr u32 STAGE_BYTES = INPUT_BYTES + Shape::COLUMNS * ROW_BYTES;
    static constexpr u32 RING_BYTES = STAGES * (STAGE_BYTES + 2 * arch::PhaseBarrier::BYTES);
    static constexpr Launch LAUNCH{(WARPS + 1) * arch::LANES, RING_BYTES + arch::PATTERN_BYTES, Shape::ROWS,
                                   Shape::COLUMNS, TUNED};
    static_assert(Shape::ROWS == 16 * WARPS && 2 * BOX_DEPTH == ROW_BYTES);

    // The copy engine needs this alignment of a map.
    struct alignas(64) Arguments : MappedLinearArguments {};

    // A place in the ring. The barriers come after the stages.
    struct Stage {
        u32 ring = (arch::shared_address(0) + arch::PATTERN_BYTES - 1) & -arch::PATTERN_BYTES;
        u32 index = 0, parity = 0;

        DEVICE u32 address() const { return ring + index * STAGE_BYTES; }
        DEVICE arch::PhaseBarrier filled() const { return barrier(index); }
        DEVICE arch::PhaseBarrier freed() const { return barrier(STAGES + index); }

        DEVICE arch::PhaseBarrier barrier(u32 number) const {
            return {ring + STAGES * STAGE_BYTES + number * arch::PhaseBarrier::BYTES};
        }

        DEVICE void advance() {
            if (++index == STAGES) index = 0, parity ^= 1;
        }
    };

    // Tiles that run together are of all the rows and few columns, so that a weight comes from memory once.
    DEVICE static u32 first_row(const Arguments& a, u32 tile) {
        return tile % a.linear.row_tiles * Shape::ROWS;
    }

    DEVICE static u32 first_column(const Arguments& a, u32 tile) {
        return tile / a.linear.row_tiles * Shape::COLUMNS;
    }

    DEVICE static void produce(const Arguments& a, StepRange range) {
        u64 input = Argument::address() + __builtin_offsetof(MappedLinearArguments, input);
        u64 weight = Argument::address() + __builtin_offsetof(MappedLinearArguments, weight);
        Stage stage;
        u32 has_given_up = 0;
        NO_UNROLL for (u32 tile = arch::block_x(); tile < a.tiles; tile += arch::blocks_x()) {
            u32 row = first_row(a, tile), first = first_column(a, tile) >> a.linear.gated;
            u32 second = first + (a.linear.gated ? a.linear.columns : HALF);
            NO_UNROLL for (u32 step = range.first; step < range.end; ++step, stage.advance()) {
                stage.freed().wait(stage.parity ^ 1, has_given_up);
                if (has_given_up) return;
                u32 boxes = stage.address() + INPUT_BYTES, k = step * BOX_DEPTH;
                stage.filled().arrive_expecting(STAGE_BYTES);
                arch::copy_box(stage.address(), input, row, k, stage.filled());
                arch::copy_box(boxes, weight, first, k, stage.filled());
                arch::copy_box(boxes + HALF * ROW_BYTES, weight, second, k, stage.filled());
            }
        }
    }

    // The epilogue wants the gate's tiles and up's in turn.
    template <bool IS_GATED>
    DEVICE static void finish(const Arguments& a, const arch::Sums (&sums)[ACROSS], u32 tile, u32 warp) {
        arch::Sums ordered[1][ACROSS];
        UNROLL for (int n = 0; n < ACROSS; ++n) ordered[0][n] =
            sums[IS_GATED ? n % 2 * ACROSS / 2 + n / 2 : n];
        LinearArguments linear = a.linear;
        linear.gated = IS_GATED;
        finish_linear<Format>(linear, ordered, tile * WARPS + warp, first_row(a, tile) + 16 * warp,
                              first_column(a, tile));
    }

    DEVICE static void consume(const Arguments& a, StepRange range, u32 warp) {
        Stage stage;
        u32 has_given_up = 0, own_rows = warp / arch::GROUP_WARPS * 16 * arch::GROUP_WARPS * ROW_BYTES;
        auto free = [&](arch::PhaseBarrier freed, bool is_due) {
            if (is_due && arch::lane() == 0 && !has_given_up) freed.arrive();
        };
        NO_UNROLL for (u32 tile = arch::block_x(); tile < a.tiles; tile += arch::blocks_x()) {
            arch::Sums sums[ACROSS] = {};
            arch::pin(sums);
            arch::PhaseBarrier previous = stage.freed();
            u32 step = range.first;
            NO_UNROLL do {
                stage.filled().wait(stage.parity, has_given_up);
                arch::warp_barrier();
                u64 left = arch::tile_descriptor(stage.address() + own_rows);
                u64 right = arch::tile_descriptor(stage.address() + INPUT_BYTES);
                arch::begin_products();
                // A descriptor counts in chunks, and a product takes two of each row.
                UNROLL for (u32 chunk = 0; chunk < ROW_BYTES / sizeof(Chunk); chunk += 2) {
                    arch::start_product<Format>(sums, left + chunk, right + chunk);
                }
                arch::commit_products();
                arch::finish_products<1>();
                free(previous, step > range.first);
                previous = stage.freed();
                stage.advance();
            }
            while (++step < range.end);
            arch::warp_barrier();
            arch::finish_products<0>();
            arch::pin(sums);
            free(previous, true);

            UNROLL for (int i = 0; i < 8 * ACROSS; ++i) {
                float& sum = sums[i / 8].at[i / 4 % 2][i % 4];
                sum = has_given_up ? __builtin_nanf("") : sum;
            }
            a.linear.gated ? finish<true>(a, sums, tile, warp) : finish<false>(a, sums, tile, warp);
        }
    }

    DEVICE static void run(const Arguments& a) {
        if (arch::thread() == 0) {
            Stage stage;
            UNROLL for (u32 i = 0; i < STAGES; ++i, stage.advance()) {
                stage.filled().initialise(1);
                stage.freed().initialise(WARPS);
            }
            arch::PhaseBarrier::publish();
        }
        arch::barrier();
        // The host gives every split a step at least.
        StepRange range(a.linear, a.steps);
        u32 warp = arch::uniform_warp();
        if (warp < WARPS) {
            consume(a, range, warp);
        } else if (arch::lane() == 0) {
            produce(a, range);
        }
    }
};

#define WARPGROUP_KERNEL(name, Format, Shape) \
    ARGUMENT_OF(name##_argument, name)        \
    KERNEL(name, WarpgroupLinear<Format, Shape, name##_argument>)
#define DEFINE(suffix, Format)                                               \
    WARPGROUP_KERNEL(linear_wgmma_small_##suffix, Format, tiles::GroupSmall) \
    WARPGROUP_KERNEL(linear_wgmma_large_##suffix, Format, tiles::GroupLarge)
FOR_EACH_FORMAT(DEFINE)
