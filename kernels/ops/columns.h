// GatherColumns, which runs by itself or at the end of a norm.
#pragma once

#include "kernel.h"
#include "step.h"

EXPORT struct Gather {
    // A pair of columns for each pair of `out`, padding included. NONE gives zero.
    const HalfChunk* order;
    u32* out;
    u32 out_pairs;
    u32 unused;

    // `from` is the input's row.
    DEVICE void make_pair(const u16* from, u32 row, u32 pair) const {
        auto element = [&](u32 column) { return column == NONE ? 0 : u32(from[column]); };
        HalfChunk columns = order[pair];
        out[u64(row) * out_pairs + pair] = element(columns[0]) | element(columns[1]) << 16;
    }
};
