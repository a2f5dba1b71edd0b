// Moves tiles of keys or values from the paged cache to shared memory. Codes become 16-bit on the way, unless
// it KEEPS_CODES: they are then copied as they are, and their scales follow the tile.
//
// Keys outside the range that may be read repeat the nearest one within it. Before a window the table has no
// entries, past the end a block may hold anything, and a masked NaN would still poison the product.
#pragma once

#include "kv_cache.h"

// `Layout::offset(row, chunk)` places a chunk within a tile of KEYS rows.
template <class Format, class Cache, class Layout, int HEAD, int KEYS, int THREADS, bool KEEPS_CODES>
struct Pager {
    static constexpr bool UNPACKS = Cache::IS_PACKED && !KEEPS_CODES;
    static constexpr int ROW_CHUNKS = Cache::row_bytes(HEAD) / sizeof(Chunk);
    static constexpr int PAGE_CHUNKS = Cache::page_bytes(HEAD) / sizeof(Chunk);
    // COLUMNS threads share a row. It is a power of two, so a row of 96 elements comes in three pieces.
    static constexpr int COLUMNS = ROW_CHUNKS & -ROW_CHUNKS, PIECES = ROW_CHUNKS / COLUMNS;
    static constexpr int KEYS_PER_PASS = min(THREADS / COLUMNS, KEYS), PASSES = KEYS / KEYS_PER_PASS;
    static constexpr int COPIES = PASSES * PIECES;
    // A thread's copies within this many keys come from one block.
    static constexpr int SPAN = max<int>(BLOCK_TOKENS, KEYS_PER_PASS);
    static_assert(KEYS % SPAN == 0 && THREADS % COLUMNS == 0);
    static_assert(!Cache::IS_PACKED || PASSES <= COLUMNS,
                  "each of a row's threads brings the scale of one pass");

    struct Blocks {
        u32 at[KEYS / SPAN];
    };

    u32 table, first_key, last_key;
    arch::Copies<COPIES> copies;
    // Rows to unpack wait here in place of `copies`.
    Chunk codes[COPIES];
    u32 scale;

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
        auto page_of = [&](u32 block) { return block * pages.block_chunks + arch::block_x() * PAGE_CHUNKS; };
        auto page = [&](int pass) { return page_of(blocks.at[pass * KEYS_PER_PASS / SPAN]); };
        auto from = [&](int i) {
            return pages.first + (page(i / PIECES) + column() + token(i / PIECES) * ROW_CHUNKS) +
                   i % PIECES * COLUMNS;
        };
        if constexpr (!UNPACKS) {
            if (has_work()) copies.start(into(tile), from);
            copies.commit();
        } else if (has_work()) {
            UNROLL for (int i = 0; i < COPIES; ++i) codes[i] = arch::load_once(from(i));
        }
        if (Cache::IS_PACKED && has_work()) {
            u32 pass = column() % PASSES, block = blocks.at[0];
            UNROLL for (u32 i = 1; i < KEYS / SPAN; ++i) {
                block = pass * KEYS_PER_PASS / SPAN == i ? blocks.at[i] : block;
            }
            auto halves = reinterpret_cast<const u16*>(pages.first + page_of(block));
            scale = halves[Int8Cache<Format>::scale_offset(HEAD, token(pass)) / 2];
        }
    }

    // The scales of a lane's `c`th pair of keys in the `n`th 16 of a tile of codes.
    DEVICE static u32 scale_pair(u32 tile, int n, int c) {
        return shared<u32>(tile + Layout::offset(KEYS, 0))[8 * n + arch::tile_column(2 * c) / 2];
    }

    // On return the tile is whole, and every warp has finished with the other one.
    DEVICE void finish(u32 tile) {
        if constexpr (!UNPACKS) {
            if (has_work()) copies.template finish<0>(into(tile));
            if (KEEPS_CODES && has_work() && column() < PASSES) {
                shared<u16>(tile + Layout::offset(KEYS, 0))[column() * KEYS_PER_PASS + row()] = scale;
            }
        } else if (has_work()) {
            u32 scales[PASSES];
            UNROLL for (int pass = 0; pass < PASSES; ++pass) {
                scales[pass] = PASSES == 1 ? scale : arch::shuffle_xor(scale, column() % PASSES ^ pass);
            }
            UNROLL for (int i = 0; i < 2 * COPIES; ++i) {
                TilePlace place = into(tile)(i / 2);
                place.offset += Layout::offset(0, i % 2 * ROW_CHUNKS);
                auto group = Dequantiser<Format, 8>::of(scales[i / 2 / PIECES] | Cache::ZERO << 16);
                Chunk pairs;
                UNROLL for (int j = 0; j < 4; ++j) pairs[j] =
                    group.pair(codes[i / 2][i % 2 * 2 + j / 2], j % 2);
                arch::store_chunk(place, pairs);
            }
        }
        arch::barrier();
    }
};
