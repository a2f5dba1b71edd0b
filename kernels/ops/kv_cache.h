// The layouts of the KV cache. A layer's keys and its values are each [block][KV head] of pages, and a page
// holds one head of a block's tokens. backend-gpu/src/storage.rs sizes them.
#pragma once

#include "codes.h"
#include "step.h"

EXPORT struct alignas(16) Row {
    u32 unused;
    u32 position;
    // Where its sequence's block table starts among the step's tables.
    u32 table;
    // The block that takes its key and value.
    u32 block;
};

// Some query rows of one sequence and a range of its keys. Query rows count (token, head) pairs, the heads
// of one KV group innermost, so that a tile's rows share every key that it reads.
EXPORT struct alignas(16) AttentionWork {
    // The sequence's first token: its row in the step and its position.
    u32 row;
    u32 position;
    u32 table;
    u32 first_query;
    u32 queries;
    u32 first_key;
    u32 end_key;
    // The part of the workspace to fill if the keys are only some of the context, or else NONE.
    u32 part;
};

// What becomes of one part of the workspace. It is among `parts` that follow each other from `first` on, and
// they are merged into another part, or if that is NONE into the result.
EXPORT struct alignas(16) AttentionMerge {
    u32 first;
    u32 parts;
    u32 into;
    u32 unused;
};

// [token][element], in the model's format.
template <class Format>
struct ModelCache {
    static constexpr bool IS_PACKED = false;

    DEVICE static constexpr u32 row_bytes(u32 head_size) { return 2 * head_size; }
    DEVICE static constexpr u32 page_bytes(u32 head_size) { return BLOCK_TOKENS * row_bytes(head_size); }

    DEVICE static float element(const char* page, u32 head_size, u32 token, u32 index) {
        return Format::widen(reinterpret_cast<const u16*>(page)[token * head_size + index]);
    }
};

// [token][chunk] of 8-bit codes, and then each token's scale in the model's format. A chunk holds eight
// elements of the head's first half and their partners in the second, which is what one thread rotates.
template <class Format>
struct Int8Cache {
    static constexpr bool IS_PACKED = true;
    static constexpr u32 ZERO = 128;

    DEVICE static constexpr u32 row_bytes(u32 head_size) { return (head_size + 15) / 16 * 16; }
    DEVICE static constexpr u32 page_bytes(u32 head_size) {
        return BLOCK_TOKENS * (row_bytes(head_size) + sizeof(u16));
    }

    DEVICE static constexpr u32 scale_offset(u32 head_size, u32 token) {
        return BLOCK_TOKENS * row_bytes(head_size) + token * sizeof(u16);
    }

    // The byte of a `Codes<8>` that holds one of its elements.
    DEVICE static constexpr u32 byte_of(u32 index) {
        return (index & 4) | (index & 1) << 1 | (index & 2) >> 1;
    }

    DEVICE static float element(const char* page, u32 head_size, u32 token, u32 index) {
        u32 side = index >= head_size / 2, pair = index - side * (head_size / 2);
        u32 byte = token * row_bytes(head_size) + pair / 8 * 16 + side * 8 + byte_of(pair % 8);
        u16 scale = *reinterpret_cast<const u16*>(page + scale_offset(head_size, token));
        return (float(u32(static_cast<unsigned char>(page[byte]))) - ZERO) * Format::widen(scale);
    }
};
