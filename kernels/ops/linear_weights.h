// The layouts of Linear's weights, but for block_weights.h. Each hands out a row eight 16-bit elements at a
// time: a piece.
//
// A unit is the 16 bytes of a row that a streaming lane loads at once, and holds PIECES pieces.
#pragma once

#include "codes.h"
#include "dense_layout.h"
#include "linear_epilogue.h"

template <class Weights>
concept HasRowScales = requires { &Weights::row_scale; };

// The scales that a warp's ACROSS tiles of sums still lack, if the layout has one for each row of the weight.
// A lane holds only one for each tile, so they can be loaded long before they are needed.
template <int ACROSS>
struct RowScales {
    float own[ACROSS];

    DEVICE RowScales() { UNROLL for (int n = 0; n < ACROSS; ++n) own[n] = 1; }

    // `weight_row_of` takes a column of the tiles.
    template <class Weights, class WeightRowOf>
    DEVICE void load(const LinearArguments& a, WeightRowOf weight_row_of) {
        if constexpr (HasRowScales<Weights>) {
            UNROLL for (int n = 0; n < ACROSS; ++n) {
                own[n] = Weights::row_scale(a, weight_row_of(16 * n + arch::lane() % 16));
            }
        }
    }

    // The whole warp must come here.
    template <class Weights, int DOWN>
    DEVICE void apply(arch::Sums (&sums)[DOWN][ACROSS]) const {
        if constexpr (HasRowScales<Weights>) {
            UNROLL for (int i = 0; i < 4 * ACROSS; ++i) {
                u32 scale = arch::shuffle_xor(bits_of(own[i / 4]), arch::lane() ^ arch::tile_column(i % 4));
                UNROLL for (int j = 0; j < DOWN * arch::LANE_ROWS; ++j) {
                    sums[j / arch::LANE_ROWS][i / 4].at[j % arch::LANE_ROWS][i % 4] *= from_bits(scale);
                }
            }
        }
    }
};

struct DenseWeights {
    static constexpr int PIECES = 1;
    using Unit = Chunk;
    template <class Shape>
    using Tile = Shape;

    // In chunks from the start of the weight.
    DEVICE static u32 row_start(const LinearArguments& a, u32 row) {
        return dense_row_start(row, a.steps * STEP_CHUNKS);
    }

    DEVICE static Unit load_unit(const LinearArguments& a, u32 start, u32 first, int later) {
        return arch::load_once(a.weight + (start + first * arch::DENSE_SLAB_ROWS) +
                               later * arch::DENSE_SLAB_ROWS);
    }

    template <bool MAY_LIFT = false>
    DEVICE static Chunk piece(const LinearArguments&, Unit unit, int) {
        return unit;
    }

    DEVICE static void clear_if(Unit&, bool) {}
};

// Slabs of rows, so that a warp's loads are contiguous: [unit][row] of codes, and then [group][row] of
// `Affine`. Rows are padded to four units. A piece is one slot of each of a unit's four words, so that a
// word has what one lane of a tile multiplies. backend-gpu/src/weights/packing.rs writes this.
template <class Format, int BITS>
struct PackedWeights {
    static constexpr int PIECES = 16 / BITS;
    using Group = Dequantiser<Format, BITS>;

    // Warps that share columns each unpack them, so four stand side by side wherever each can hold its rows.
    template <class Shape, int WARPS = Shape::DOWN * Shape::ACROSS,
              int ACROSS = (Shape::ROWS * 4 / WARPS <= tiles::MOST_WARP_ROWS ? 4 : Shape::ACROSS),
              int COLUMNS = (Shape::COLUMNS > 32 * ACROSS ? Shape::COLUMNS : 32 * ACROSS)>
    using Tile = TileShape<Shape::ROWS, COLUMNS, WARPS / ACROSS, ACROSS,
                           Shape::STAGES*(Shape::ROWS + Shape::COLUMNS) / (Shape::ROWS + COLUMNS)>;

    struct Unit {
        Chunk codes;
        Affine affine;
    };

    DEVICE static u32 row_start(const LinearArguments& a, u32 row) {
        return row / SLAB_ROWS * a.slab_chunks + row % SLAB_ROWS;
    }

    DEVICE static const Affine* affine_of(const LinearArguments& a, u32 start, u32 step) {
        u32 group = u64(2 * step) * a.groups_per_step >> 32, row = start % SLAB_ROWS;
        return reinterpret_cast<const Affine*>(a.weight + (start - row + a.code_chunks)) +
               (group * SLAB_ROWS + row);
    }

    DEVICE static Unit load_unit(const LinearArguments& a, u32 start, u32 first, int later) {
        return {arch::load_once(a.weight + (start + first * SLAB_ROWS) + later * SLAB_ROWS),
                *affine_of(a, start, (first + later) * PIECES / STEP_CHUNKS)};
    }

    // A scale of zero makes every element zero.
    DEVICE static void clear_if(Unit& unit, bool is_padding) { unit.affine = is_padding ? 0 : unit.affine; }

    template <bool MAY_LIFT = false>
    DEVICE static Chunk piece(const LinearArguments&, const Unit& unit, int index) {
        auto group = Dequantiser<Format, BITS, MAY_LIFT>::of(unit.affine);
        Chunk pairs;
        UNROLL for (int i = 0; i < 4; ++i) pairs[i] = group.pair(unit.codes[i], index);
        return pairs;
    }
};
