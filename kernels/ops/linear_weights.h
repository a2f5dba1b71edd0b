// The layouts of Linear's weights. Each hands out a row eight 16-bit elements at a time: a piece.
//
// A unit is the 16 bytes of a row that a streaming lane loads at once, and holds PIECES pieces.
#pragma once

#include "codes.h"
#include "linear_epilogue.h"

// Row-major.
struct DenseWeights {
    static constexpr int PIECES = 1;
    using Unit = Chunk;
    using Piece = Chunk;

    // In chunks from the start of the weight.
    DEVICE static u32 row_start(const LinearArguments& a, u32 row) { return row * a.steps * STEP_CHUNKS; }

    DEVICE static Unit load_unit(const LinearArguments& a, u32 start, u32 first, int later) {
        return arch::load_once(a.weight + (start + first) + later);
    }

    DEVICE static Piece load_piece(const LinearArguments& a, u32 start, u32 piece) {
        return a.weight[start + piece];
    }

    DEVICE static Piece piece(Unit unit, int) { return unit; }
    DEVICE static Chunk unpack(Piece piece) { return piece; }
};

EXPORT constexpr u32 SLAB_ROWS = 16;

// Slabs of rows, so that a warp's loads are contiguous: [unit][row] of codes, and then [group][row] of
// `Affine`. Rows are padded to four units. backend-gpu/src/weights/packing.rs writes this.
template <class Format, int BITS>
struct PackedWeights {
    static constexpr int PIECES = 16 / BITS;

    struct Unit {
        Chunk codes;
        Affine affine;
    };

    struct Piece {
        Codes<BITS> codes;
        Affine affine;
    };

    DEVICE static u32 row_start(const LinearArguments& a, u32 row) {
        return row / SLAB_ROWS * a.slab_chunks + row % SLAB_ROWS;
    }

    DEVICE static Affine load_affine(const LinearArguments& a, u32 start, u32 step) {
        u32 group = u64(step) * a.groups_per_step >> 31, row = start % SLAB_ROWS;
        return reinterpret_cast<const Affine*>(a.weight +
                                               (start - row + a.code_chunks))[group * SLAB_ROWS + row];
    }

    DEVICE static Unit load_unit(const LinearArguments& a, u32 start, u32 first, int later) {
        return {arch::load_once(a.weight + (start + first * SLAB_ROWS) + later * SLAB_ROWS),
                load_affine(a, start, (first + later) * PIECES / STEP_CHUNKS)};
    }

    DEVICE static Piece load_piece(const LinearArguments& a, u32 start, u32 piece) {
        auto unit = reinterpret_cast<const Codes<BITS>*>(a.weight + (start + piece / PIECES * SLAB_ROWS));
        return {unit[piece % PIECES], load_affine(a, start, piece / STEP_CHUNKS)};
    }

    DEVICE static Piece piece(const Unit& unit, int index) {
        return {piece_of<BITS>(unit.codes, index), unit.affine};
    }

    DEVICE static Chunk unpack(const Piece& piece) { return dequantise<Format>(piece.codes, piece.affine); }
};
