// What Embed's kernels share.
#pragma once

#include "kernel.h"
#include "step.h"

EXPORT struct EmbedArguments {
    const u32* tokens;
    const u32* last_tokens;
    const HalfChunk* table;
    Float4* out;
    u32 width;
    float scale;

    // The block's.
    DEVICE u32 token() const {
        u32 token = tokens[arch::block_x()];
        return token & FROM_SLOT ? last_tokens[token & ~FROM_SLOT] : token;
    }
};

template <class Format>
DEVICE Float4 widen_pairs(u32 first, u32 second) {
    return Float4{Format::widen(first), Format::widen(first >> 16), Format::widen(second),
                  Format::widen(second >> 16)};
}
