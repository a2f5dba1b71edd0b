// Linear for few rows, bound by reading the weights.
//
// A block owns Shape::COLUMNS rows of the weight, and its warps take turns along K. Weights never touch
// shared memory: a lane loads 16 bytes of one row, unpacks them if they are codes, and hands them to the
// matrix unit. That permutes K within a step, which here is the four units of a quad, and the input is
// loaded the same way, so the sum is unchanged.
#pragma once

#include "linear_weights.h"

// Whether a warp with 32 columns needs more registers than two blocks of eight warps leave it.
template <class Weights>
constexpr bool IS_CROWDED = arch::LANE_ROWS * sizeof(typename Weights::Unit) > 64;

template <class Format, class Weights, class Shape>
struct StreamingLinear {
    static constexpr int DOWN = Shape::ROWS / 16, ACROSS = Shape::COLUMNS / 16, PIECES = Weights::PIECES;
    // A packed step needs several times the registers for its input.
    static constexpr int DEPTH = PIECES == 1 ? Shape::DEPTH : Shape::DEPTH / 2;
    static constexpr int WARP_SUMS_BYTES = Shape::ROWS * Shape::COLUMNS * sizeof(float);
    static constexpr Launch LAUNCH{Shape::WARPS * arch::LANES, (Shape::WARPS - 1) * WARP_SUMS_BYTES,
                                   Shape::ROWS, Shape::COLUMNS, TUNED};
    // One block loads while the other multiplies.
    static constexpr int RESIDENT_BLOCKS = 2;
    using Arguments = LinearArguments;
    using Tiles = arch::Sums[DOWN][ACROSS];

    // A piece of each of a lane's rows in one 16-row tile.
    struct Loaded {
        Chunk rows[arch::LANE_ROWS];

        DEVICE void half(int h, u32 (&pairs)[arch::LANE_ROWS][2]) const {
            UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
                pairs[r][0] = rows[r][2 * h];
                pairs[r][1] = rows[r][2 * h + 1];
            }
        }
    };

    DEVICE static void multiply(arch::Sums& sums, const Loaded& input, const Loaded& weight) {
        UNROLL for (int h = 0; h < 2; ++h) {
            u32 left[arch::LANE_ROWS][2], right[arch::LANE_ROWS][2];
            input.half(h, left);
            weight.half(h, right);
            Format::multiply(sums, arch::left_from_pairs(left), arch::right_from_pairs(right));
        }
    }

    // Rows that do not exist are never loaded, so they are cleared once and not in every turn. Where that
    // would take more registers than there are, they repeat the first row.
    static constexpr bool REPEATS = arch::LANE_ROWS > 1 && PIECES == 4 && HasRowScales<Weights>;
    using Inputs = Loaded[DEPTH * PIECES][DOWN];

    // Issues the loads of STEPS steps before it uses any, so that all are in flight together.
    template <int STEPS, class RowOf, class WeightRowOf>
    DEVICE static void multiply_steps(const Arguments& a, RowOf row_of, WeightRowOf weight_row_of, u32 step,
                                      Inputs& inputs, Tiles& sums) {
        u32 row_chunks = a.steps * STEP_CHUNKS, unit = step * STEP_CHUNKS + arch::quad();
        typename Weights::Unit weights[STEPS][ACROSS][arch::LANE_ROWS];
        UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
            UNROLL for (int n = 0; n < ACROSS; ++n) {
                u32 row = weight_row_of(16 * n + arch::tile_row(r));
                UNROLL for (int s = 0; s < STEPS; ++s) {
                    weights[s][n][r] =
                        Weights::load_unit(a, Weights::row_start(a, row), unit, s * STEP_CHUNKS);
                }
            }
        }
        // Packed rows are padded further than the input's. There, the input repeats and the weights are zero.
        // Only a turn of one step goes there.
        constexpr bool MAY_PAD = PIECES > 1 && STEPS == 1;
        auto first_piece = [&](int s) { return (unit + s * STEP_CHUNKS) * PIECES; };
        UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
            UNROLL for (int m = 0; m < DOWN; ++m) {
                // A tall tile is mostly full, so its spare rows may as well repeat the last.
                u32 row = DOWN > 1 ? min(row_of(m, r), a.rows - 1) : row_of(m, r);
                if (DOWN == 1 && row >= a.rows) {
                    if (!REPEATS) continue;
                    row = 0;
                }
                const Chunk* from = a.input + row * row_chunks;
                UNROLL for (int s = 0; s < STEPS; ++s) {
                    const Chunk* first = MAY_PAD ? from + min(first_piece(s), row_chunks - PIECES)
                                                 : from + unit * PIECES + s * STEP_CHUNKS * PIECES;
                    UNROLL for (int p = 0; p < PIECES; ++p) inputs[s * PIECES + p][m].rows[r] = first[p];
                }
            }
        }
        UNROLL for (int i = 0; i < STEPS * PIECES; ++i) {
            Loaded input[DOWN];
            UNROLL for (int m = 0; m < DOWN; ++m) {
                input[m] = inputs[i][m];
                // An operand that mixes a lane's rows must be copied together. The assembler would do that
                // again for each use, unless the copy seems to compute something.
                if constexpr (arch::LANE_ROWS > 1 && HasRowScales<Weights>) {
                    UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) input[m].rows[r] += a.zero;
                }
            }
            UNROLL for (int n = 0; n < ACROSS; ++n) {
                Loaded weight;
                UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
                    auto& own = weights[i / PIECES][n][r];
                    if (MAY_PAD && i % PIECES == 0)
                        Weights::clear_if(own, first_piece(i / PIECES) >= row_chunks);
                    weight.rows[r] = Weights::template piece < DOWN == 1 > (a, own, i % PIECES);
                }
                UNROLL for (int m = 0; m < DOWN; ++m) multiply(sums[m][n], input[m], weight);
            }
        }
    }

    // Calls `visit` with each of a lane's rows of sums, and its place among those that `warp` hands over.
    template <class Visit>
    DEVICE static void for_each_handed(Tiles& sums, u32 warp, Visit visit) {
        Float4* place = shared<Float4>((warp - 1) * WARP_SUMS_BYTES) + arch::lane();
        UNROLL for (int i = 0; i < DOWN * ACROSS * arch::LANE_ROWS; ++i) {
            int tile = i / arch::LANE_ROWS;
            visit(sums[tile / ACROSS][tile % ACROSS].at[i % arch::LANE_ROWS], place[i * arch::LANES]);
        }
    }

    DEVICE static u32 steps(const Arguments& a) { return (a.steps + PIECES - 1) / PIECES; }

    // Sums one warp's turns, where `parts` adjacent warps share a tile. `row_of(m, r)` is a lane's row of the
    // input: zeros, if that is `a.rows` or more. `weight_row_of` takes a column of the tile.
    template <class RowOf, class WeightRowOf>
    DEVICE static void multiply_part(const Arguments& a, RowOf row_of, WeightRowOf weight_row_of,
                                     StepRange range, u32 part, u32 parts, Tiles& sums) {
        u32 step = range.first + part * DEPTH;
        Inputs inputs = {};
        u32 end = DEPTH > 1 ? min(range.end, a.steps / PIECES) : range.end;
        NO_UNROLL for (; step + DEPTH <= end; step += parts * DEPTH) {
            multiply_steps<DEPTH>(a, row_of, weight_row_of, step, inputs, sums);
        }
        if constexpr (DEPTH > 1) {
            NO_UNROLL for (; step < range.end; ++step)
                multiply_steps<1>(a, row_of, weight_row_of, step, inputs, sums);
        }
        scale_integer_sums<Format>(a, sums, row_of, weight_row_of);
    }

    // The warp with the first part gets true, and the total. The whole block must come here.
    DEVICE static bool add_parts(Tiles& sums, u32 part, u32 parts) {
        if (part > 0) {
            for_each_handed(sums, arch::warp(),
                            [](auto& sum, Float4& place) { place = Float4{sum[0], sum[1], sum[2], sum[3]}; });
        }
        arch::barrier();
        if (part > 0) return false;
        UNROLL for (u32 other = 1; other < Shape::WARPS; ++other) {
            if (other >= parts) break;
            for_each_handed(sums, arch::warp() - part + other, [](auto& sum, Float4 addend) {
                UNROLL for (int c = 0; c < 4; ++c) sum[c] += addend[c];
            });
        }
        return true;
    }

    DEVICE static void run(const Arguments& a) {
        u32 warp = arch::warp();
        Tiles sums = {};
        auto row_of = [](int m, int r) { return 16 * m + arch::tile_row(r); };
        auto weight_row_of = [&](u32 column) {
            return weight_row(a, arch::block_y() * Shape::COLUMNS + column);
        };
        RowScales<ACROSS> scales;
        if (warp == 0) scales.template load<Weights>(a, weight_row_of);
        multiply_part(a, row_of, weight_row_of, StepRange(a, steps(a)), warp, Shape::WARPS, sums);
        if (!add_parts(sums, warp, Shape::WARPS)) return;
        scales.template apply<Weights>(sums);
        finish_linear<Format>(a, sums, arch::block_y(), 0, arch::block_y() * Shape::COLUMNS);
    }
};
