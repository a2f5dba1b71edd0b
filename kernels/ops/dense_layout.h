// Where the rows of a 16-bit weight are. They lie in slabs of [chunk][row], which with one row to a slab is
// row-major. backend-gpu/src/weights/stored.rs writes this.
#pragma once

#include "kernel.h"

// Every weight has room for a multiple of this many rows, and a quantised one has slabs of them.
EXPORT constexpr u32 SLAB_ROWS = 16;
static_assert(SLAB_ROWS % arch::DENSE_SLAB_ROWS == 0);

// The first chunk of a row. Each further one is ROWS later.
template <u32 ROWS = arch::DENSE_SLAB_ROWS, class Index>
DEVICE Index dense_row_start(Index row, u32 row_chunks) {
    return row / ROWS * ROWS * row_chunks + row % ROWS;
}
