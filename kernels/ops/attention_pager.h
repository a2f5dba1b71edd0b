// Moves tiles of keys or values from the paged cache to shared memory, where they are always 16-bit.
//
// Keys outside the range that may be read repeat the nearest one within it. Before a window the table has no
// entries, past the end a block may hold anything, and a masked NaN would still poison the product.
#pragma once

#include "kv_cache.h"

// `Layout::offset(row, chunk)` places a chunk within a tile of KEYS rows.
template <class Format, class Cache, class Layout, int HEAD, int KEYS, int THREADS>
struct Pager {
    static constexpr int ROW_CHUNKS = Cache::row_bytes(HEAD) / sizeof(Chunk);
    static constexpr int PAGE_CHUNKS = Cache::page_bytes(HEAD) / sizeof(Chunk);
    // COLUMNS threads share a row. It is a power of two, so a row of 96 elements comes in three pieces.
    static constexpr int COLUMNS = ROW_CHUNKS & -ROW_CHUNKS, PIECES = ROW_CHUNKS / COLUMNS;
    static constexpr int KEYS_PER_PASS = min(THREADS / COLUMNS, KEYS), PASSES = KEYS / KEYS_PER_PASS;
    static constexpr int COPIES = PASSES * PIECES;
    // A thread's copies within this many keys come from one block.
    static constexpr int SPAN = max<int>(BLOCK_TOKENS, KEYS_PER_PASS);
    static_assert(KEYS % SPAN == 0 && THREADS % COLUMNS == 0);

    struct Blocks {
        u32 at[KEYS / SPAN];
    };

    u32 table, first_key, last_key;
    arch::Copies<COPIES> copies;
    // Packed rows wait here in place of `copies`.
    Chunk codes[COPIES];
    u16 scales[PASSES];

    DEVICE Pager(u32 table, u32 first_key, u32 last_key)
        : table(table), first_key(first_key), last_key(last_key) {}

    // Eight threads store together. If they span rows, those are COLUMNS apart, to be on other banks.
    DEVICE static u32 row() {
        constexpr int TOGETHER = max(8 / COLUMNS, 1);
        u32 index = arch::thread() / COLUMNS;
        return TOGETHER == 1 ? index : index / 8 * 8 + index % TOGETHER * COLUMNS + index % 8 / TOGETHER;
    }

    DEVICE static u32 column() { return arch::thread() % COLUMNS; }
    // A short tile has fewer rows than the block's threads could take.
    DEVICE static bool has_work() { return KEYS_PER_PASS * COLUMNS == THREADS || row() < KEYS; }
    DEVICE u32 key(u32 first) const { return min(max(first + row(), first_key), last_key); }

    DEVICE Blocks look_up(const CacheLayer& cache, u32 first) const {
        Blocks blocks;
        UNROLL for (int i = 0; i < KEYS / SPAN; ++i) blocks.at[i] = cache.block(table, key(first + i * SPAN));
        return blocks;
    }

    DEVICE static auto into(u32 tile) {
        u32 first = tile + Layout::offset(row(), column());
        return [=](int i) {
            u32 down = i / PIECES * KEYS_PER_PASS;
            return TilePlace{first + Layout::offset(down, i % PIECES * COLUMNS), down + row()};
        };
    }

    // The KV head is the first index of this block of threads.
    DEVICE void start(u32 tile, const Pages& pages, const Blocks& blocks, u32 first) {
        auto token = [&](int pass) { return key(first + pass * KEYS_PER_PASS) % BLOCK_TOKENS; };
        auto page = [&](int pass) {
            return blocks.at[pass * KEYS_PER_PASS / SPAN] * pages.block_chunks +
                   arch::block_x() * PAGE_CHUNKS;
        };
        auto from = [&](int i) {
            return pages.first + (page(i / PIECES) + column() + token(i / PIECES) * ROW_CHUNKS) +
                   i % PIECES * COLUMNS;
        };
        if constexpr (!Cache::IS_PACKED) {
            if (has_work()) copies.start(into(tile), from);
            copies.commit();
        } else if (has_work()) {
            UNROLL for (int pass = 0; pass < PASSES; ++pass) {
                UNROLL for (int i = pass * PIECES; i < (pass + 1) * PIECES; ++i) codes[i] =
                    arch::load_once(from(i));
                scales[pass] = reinterpret_cast<const u16*>(
                    pages.first + page(pass))[Cache::scale_offset(HEAD, token(pass)) / 2];
            }
        }
    }

    // On return the tile is whole, and every warp has finished with the other one.
    DEVICE void finish(u32 tile) {
        if constexpr (!Cache::IS_PACKED) {
            if (has_work()) copies.template finish<0>(into(tile));
        } else if (has_work()) {
            UNROLL for (int i = 0; i < 2 * COPIES; ++i) {
                TilePlace place = into(tile)(i / 2);
                place.offset += Layout::offset(0, i % 2 * ROW_CHUNKS);
                Affine affine = scales[i / 2 / PIECES] | Cache::ZERO << 16;
                arch::store_chunk(place, dequantise<Format>(piece_of<8>(codes[i / 2], i % 2), affine));
            }
        }
        arch::barrier();
    }
};
