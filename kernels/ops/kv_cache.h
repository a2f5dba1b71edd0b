// The KV cache. In each of its blocks, a layer has a page of keys for every KV head, and elsewhere a page of
// values. A page holds one head of the block's tokens. backend-gpu/src/kv_cache.rs places them.
#pragma once

#include "codes.h"
#include "step.h"

// The threads that rotate a head take 16 elements each, and must be in one warp.
EXPORT constexpr u32 MAX_HEAD = 512;

// A row of the step, as one KV group sees it.
EXPORT struct alignas(16) CacheRow {
    u32 position;
    // Where entry 0 of its sequence's block table would be among the step's tables. A window's table starts
    // at a later entry, so this may have wrapped around.
    u32 table;
    // Its row in the table of turns.
    u32 turn;
    float query_scale;
};

// A layer's keys, or its values. The host keeps a region of the pool below 2^32 chunks.
EXPORT struct Pages {
    // Those of block 0.
    Chunk* first;
    u32 block_chunks;
    // Elements in a head.
    u32 size;

    template <class Cache>
    DEVICE char* page(u32 block, u32 kv_head) const {
        return reinterpret_cast<char*>(first + block * block_chunks) + kv_head * Cache::page_bytes(size);
    }
};

EXPORT struct CacheLayer {
    Pages keys;
    Pages values;
    // The step's tables, from this layer's part of their first entry on.
    const u32* tables;
    // Blocks in an entry.
    u32 parts;
    u32 kv_heads;

    DEVICE u32 block(u32 table, u32 position) const {
        return tables[table + position / BLOCK_TOKENS * parts];
    }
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

    // The byte of half a chunk that holds one of its eight elements. Each word has two adjacent pairs.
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
