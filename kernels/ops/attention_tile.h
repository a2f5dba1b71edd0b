// Paged attention with an online softmax, on the matrix units, for decode and prefill alike.
//
// A block takes one AttentionWork for one KV head. Shared memory holds one tile of keys and one of values:
// the values load while the scores are multiplied, and the next keys while the values are. Probabilities
// stay in registers. Decode has 16 rows and is bound by reading the cache; prefill is bound by arithmetic.
//
// A wide head's sums would not fit one warp's registers, so several warps each take a slice of its width.
// They add up their shares of the scores through shared memory, and then all work out the same softmax.
//
// Decode keeps an int8 cache's codes in shared memory, and unpacks them in registers with no scale: a key's
// scale goes on its score. A load takes two codes for each 16-bit element, and so gives two operands, whose
// elements are in another order than the head's. Prefill's warps share their keys, so they unpack them once,
// on the way in. Batch-invariant decode must round as prefill does.
#pragma once

#include "attention_merge.h"
#include "attention_pager.h"

template <class Format, class Cache, int HEAD, class Shape, bool SEGMENTED>
struct TiledAttention {
    static constexpr int SLICES = Shape::SLICES, WIDTH = HEAD / SLICES, KEYS = Shape::KEYS;
    static constexpr int THREADS = Shape::DOWN * SLICES * arch::LANES, LANE_ROWS = arch::LANE_ROWS;
    // A warp's tiles of 16: down its queries, across the keys, and along its slice.
    static constexpr int DOWN = Shape::ROWS / Shape::DOWN / 16, ACROSS = KEYS / 16, ALONG = WIDTH / 16;
    static constexpr bool IS_DECODE = Shape::ROWS == 16;
    static constexpr bool KEEPS_CODES = Cache::IS_PACKED && IS_DECODE && !SEGMENTED;
    // The operands that one load from a tile gives.
    static constexpr int PER_LOAD = KEEPS_CODES ? 2 : 1;
    // A value's scale goes on its probability, unless the format is f16, whose range would not hold that.
    static constexpr bool SCALES_VALUES = KEEPS_CODES && Format::PAIR_CODE_BITS >= 8;
    static constexpr int ROW_CHUNKS = HEAD / 8 / PER_LOAD;
    // One chunk of padding puts eight rows in a row on different banks.
    static constexpr int ROW_BYTES = (ROW_CHUNKS + 1) * sizeof(Chunk);
    static constexpr int TILE_BYTES = KEYS * (ROW_BYTES + (KEEPS_CODES ? sizeof(u16) : 0));
    // Cards that copy through registers have 64 KB, and decode needs a second block to load while the first
    // multiplies. The widest heads make room for it by putting keys and values in one tile, in turn.
    static constexpr bool ONE_TILE = IS_DECODE && !arch::COPIES_ARE_ASYNCHRONOUS && 4 * TILE_BYTES > 64 << 10;
    static constexpr int KEY_TILE = 0, VALUE_TILE = ONE_TILE ? 0 : TILE_BYTES;
    static constexpr int QUERY_TILE = VALUE_TILE + TILE_BYTES;
    // How many of a warp's tiles of queries are in shared memory.
    static constexpr int SHARED_QUERIES = DOWN * ALONG * Shape::SHARED_PERCENT / 100;
    static constexpr int QUERY_BYTES = SHARED_QUERIES * THREADS * sizeof(arch::Operand);
    static constexpr int SCORE_TILE = QUERY_TILE + QUERY_BYTES;
    static constexpr int SCORE_BYTES = SLICES > 1 ? SLICES* Shape::ROWS* KEYS * sizeof(float) : 0;
    static constexpr Launch LAUNCH{THREADS, SCORE_TILE + SCORE_BYTES, Shape::ROWS, KEYS, TUNED};
    using Arguments = AttentionArguments;
    using Parts = Merger<Format, HEAD, SLICES, Shape::ROWS, KEEPS_CODES>;
    using Outputs = arch::Sums[DOWN][ALONG];
    using Scores = arch::Sums[DOWN][ACROSS];
    using Softmaxes = Softmax[DOWN][LANE_ROWS];
    using Invariant = tiles::Attention<HEAD>::InvariantDecode;
    static_assert(!SEGMENTED ||
                      (KEYS == Invariant::KEYS && SLICES == Invariant::SLICES && SEGMENT_KEYS % KEYS == 0),
                  "decode and prefill must round alike");

    // The best key's probability is 2^12, not 1, or a long context's small ones would be f16 subnormals,
    // which lose digits on every card and are flushed on some. The factor cancels against the total.
    static constexpr float HEADROOM = 12;
    // The peak follows the scores only once they pass it by this much more, so rescaling the sums is rare.
    // 2^15 still fits f16.
    static constexpr float SLACK = 3;

    struct Padded {
        DEVICE static u32 offset(u32 row, u32 chunk) { return row * ROW_BYTES + chunk * sizeof(Chunk); }
    };

    using Paging = Pager<Format, Cache, Padded, HEAD, KEYS, THREADS, KEEPS_CODES>;

    // The element of the slice that is the `c`th of a lane's four in the `k`th operand along it. `c` is even.
    DEVICE static u32 element_of(int k, int c) {
        if constexpr (!KEEPS_CODES) return 16 * k + arch::tile_column(c);
        u32 byte = 2 * arch::tile_column(c);
        return byte / 8 % 2 * (WIDTH / 2) + byte / 16 * 8 + byte % 8 + (k / 2 * 16 + k % 2 * 2);
    }

    // One of a load's operands. `scales` are for its pairs, if it has values.
    DEVICE static arch::Operand unpack(arch::Operand loaded, int which, const u32* scales = nullptr) {
        if constexpr (KEEPS_CODES) {
            auto words = __builtin_bit_cast(typename Queries::Slot, loaded);
            UNROLL for (int i = 0; i < 2 * LANE_ROWS; ++i) {
                words[i] = centred_pair<Format>(words[i], which);
                if constexpr (SCALES_VALUES)
                    words[i] = scales ? Format::times(words[i], scales[i % 2]) : words[i];
            }
            __builtin_memcpy(&loaded, &words, sizeof(words));
        }
        return loaded;
    }

    // Multiplies each score by the scale of its key in a tile.
    DEVICE static void scale_columns(Scores& scores, u32 tile) {
        UNROLL for (int i = 0; i < 4 * ACROSS; ++i) {
            float scale = Format::widen(Paging::scale_pair(tile, i / 4, i / 2 % 2) >> i % 2 * 16);
            for_each_row([&](int m, int r) { scores[m][i / 4].at[r][i % 4] *= scale; });
        }
    }

    // A lane's share of the queries. In shared memory too, no other lane touches it.
    struct Queries {
        // A vector, so that shared memory is read in one access and not a word at a time.
        using Slot = u32 __attribute__((vector_size(sizeof(arch::Operand))));
        Slot held[DOWN * ALONG];

        DEVICE Slot& at(int m, int k) {
            int i = m * ALONG + k;
            return i < SHARED_QUERIES ? shared<Slot>(QUERY_TILE)[i * THREADS + arch::thread()] : held[i];
        }

        DEVICE arch::Operand get(int m, int k) {
            Slot slot = at(m, k);
            arch::Operand operand;
            __builtin_memcpy(&operand, &slot, sizeof(Slot));
            return operand;
        }

        DEVICE void set(int m, int k, arch::Operand operand) { at(m, k) = __builtin_bit_cast(Slot, operand); }
    };

    // Where 16 keys or values of this warp's slice start.
    DEVICE static u32 rows_of(u32 tile, int n) {
        return tile + Padded::offset(16 * n, Parts::slice() * (ROW_CHUNKS / SLICES));
    }

    DEVICE static void multiply_keys(Scores& scores, Queries& queries) {
        arch::Operand loaded[ACROSS];
        UNROLL for (int k = 0; k < ALONG; ++k) {
            arch::Operand left[DOWN];
            UNROLL for (int m = 0; m < DOWN; ++m) left[m] = queries.get(m, k);
            UNROLL for (int n = 0; n < ACROSS; ++n) {
                if (k % PER_LOAD == 0)
                    loaded[n] = arch::load_right<Padded>(rows_of(KEY_TILE, n), 2 * k / PER_LOAD);
                arch::Operand keys = unpack(loaded[n], k % PER_LOAD);
                UNROLL for (int m = 0; m < DOWN; ++m) Format::multiply(scores[m][n], left[m], keys);
            }
        }
        if constexpr (KEEPS_CODES) scale_columns(scores, KEY_TILE);
    }

    template <class Visit>
    DEVICE static void for_each_row(Visit visit) {
        UNROLL for (int m = 0; m < DOWN; ++m) { UNROLL for (int r = 0; r < LANE_ROWS; ++r) visit(m, r); }
    }

    // Visits each four scores of this lane, with their place in shared memory for the first slice. Each
    // further slice's are a warp later.
    template <class Visit>
    DEVICE static void for_each_share(Scores& scores, Visit visit) {
        Float4* first = shared<Float4>(SCORE_TILE) + (arch::thread() - Parts::slice() * arch::LANES);
        for_each_row([&](int m, int r) {
            UNROLL for (int n = 0; n < ACROSS; ++n) {
                visit(scores[m][n].at[r], first + ((m * LANE_ROWS + r) * ACROSS + n) * THREADS);
            }
        });
    }

    DEVICE static void publish_shares(Scores& scores) {
        for_each_share(scores, [](auto& four, Float4* shares) {
            shares[Parts::slice() * arch::LANES] = Float4{four[0], four[1], four[2], four[3]};
        });
    }

    // Every slice adds them in the same order, and so gets the same bits.
    DEVICE static void add_shares(Scores& scores) {
        for_each_share(scores, [](auto& four, const Float4* shares) {
            Float4 sum = shares[0];
            UNROLL for (int slice = 1; slice < SLICES; ++slice) sum += shares[slice * arch::LANES];
            UNROLL for (int i = 0; i < 4; ++i) four[i] = sum[i];
        });
    }

    DEVICE static void cap(const Arguments& a, Scores& scores) {
        for_each_row([&](int m, int r) {
            UNROLL for (int i = 0; i < 4 * ACROSS; ++i) {
                scores[m][i / 4].at[r][i % 4] = capped(a, scores[m][i / 4].at[r][i % 4]);
            }
        });
    }

    // Turns scores into probabilities, and brings what has been summed so far to any new peak. A lane's
    // total covers only its own columns until the end.
    DEVICE static void exponentiate(Scores& scores, Softmaxes& softmaxes, Outputs& outputs, float scale) {
        float shrinks[DOWN][LANE_ROWS];
        bool any_moved = false;
        for_each_row([&](int m, int r) {
            float best = -INFINITE;
            UNROLL for (int i = 0; i < 4 * ACROSS; ++i) best = larger(best, scores[m][i / 4].at[r][i % 4]);
            Softmax& softmax = softmaxes[m][r];
            float wanted = fma(reduce_quad<Largest>(best), scale, -HEADROOM);
            bool moves = wanted > softmax.peak + SLACK;
            any_moved |= moves;
            float peak = moves ? wanted : softmax.peak;
            shrinks[m][r] = arch::exp2(softmax.peak - peak);
            softmax = {peak, softmax.total * shrinks[m][r]};
            UNROLL for (int i = 0; i < 4 * ACROSS; ++i) {
                float probability = arch::exp2(fma(scores[m][i / 4].at[r][i % 4], scale, -peak));
                scores[m][i / 4].at[r][i % 4] = probability;
                softmax.total += probability;
            }
        });
        if (!any_moved) return;
        for_each_row([&](int m, int r) {
            UNROLL for (int i = 0; i < 4 * ALONG; ++i) outputs[m][i / 4].at[r][i % 4] *= shrinks[m][r];
        });
    }

    DEVICE static void multiply_values(Outputs& outputs, Scores& probabilities) {
        if constexpr (KEEPS_CODES && !SCALES_VALUES) scale_columns(probabilities, VALUE_TILE);
        UNROLL for (int k = 0; k < ACROSS; ++k) {
            arch::Operand left[DOWN];
            UNROLL for (int m = 0; m < DOWN; ++m) {
                u32 pairs[LANE_ROWS][2];
                UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
                    auto& p = probabilities[m][k].at[r];
                    pairs[r][0] = Format::pack(p[0], p[1]);
                    pairs[r][1] = Format::pack(p[2], p[3]);
                }
                left[m] = arch::left_from_pairs(pairs);
            }
            u32 scales[2] = {};
            UNROLL for (int c = 0; c < 2 && SCALES_VALUES; ++c) scales[c] =
                Paging::scale_pair(VALUE_TILE, k, c);
            arch::Operand loaded;
            UNROLL for (int n = 0; n < ALONG; ++n) {
                if (n % PER_LOAD == 0)
                    loaded = arch::load_right_transposed<Padded>(rows_of(VALUE_TILE, k), 2 * n / PER_LOAD);
                arch::Operand values = unpack(loaded, n % PER_LOAD, scales);
                UNROLL for (int m = 0; m < DOWN; ++m) Format::multiply(outputs[m][n], left[m], values);
            }
        }
    }

    // Which of the work's queries a warp's first row is, and a lane's. They may be past the end.
    DEVICE static u32 warp_query() { return arch::warp() / SLICES * (16 * DOWN); }
    DEVICE static u32 query_of(int m, int r) { return warp_query() + 16 * m + arch::tile_row(r); }

    DEVICE static void load_queries(const Arguments& a, const AttentionWork& work, Queries& queries) {
        UNROLL for (int m = 0; m < DOWN; ++m) {
            const u16* rows[LANE_ROWS];
            UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
                u32 query = work.first_query + min(query_of(m, r), work.queries - 1);
                rows[r] = a.queries + Parts::offset_of(a, work.row, query);
            }
            UNROLL for (int k = 0; k < ALONG; ++k) {
                u32 pairs[LANE_ROWS][2];
                UNROLL for (int i = 0; i < 2 * LANE_ROWS; ++i) {
                    pairs[i / 2][i % 2] =
                        *reinterpret_cast<const u32*>(rows[i / 2] + Parts::place(element_of(k, i % 2 * 2)));
                }
                queries.set(m, k, arch::left_from_pairs(pairs));
            }
        }
    }

    DEVICE static void store(const Arguments& a, const AttentionWork& work, const Softmaxes& softmaxes,
                             const Outputs& outputs) {
        for_each_row([&](int m, int r) {
            u32 query = query_of(m, r);
            if (query >= work.queries) return;
            Softmax softmax = softmaxes[m][r];
            auto for_each_pair = [&](auto visit) {
                UNROLL for (int i = 0; i < 4 * ALONG; i += 2) {
                    auto& sums = outputs[m][i / 4].at[r];
                    visit(element_of(i / 4, i % 4), sums[i % 4], sums[i % 4 + 1]);
                }
            };
            if ((SEGMENTED && !IS_DECODE) || work.part == NONE) {
                u16* out = a.out + Parts::offset_of(a, work.row, work.first_query + query);
                float share = softmax.share(a, head_of(a, arch::block_x(), work.first_query + query));
                for_each_pair([&](u32 element, float low, float high) {
                    *reinterpret_cast<u32*>(out + Parts::place(element)) =
                        Format::pack(low * share, high * share);
                });
            } else {
                u32 row = Parts::workspace_row(a, work.part, query);
                if (arch::quad() == 0) a.partial_scales[row] = Float2{softmax.peak, softmax.total};
                float* out = a.partial_sums + u64(row) * WIDTH;
                for_each_pair([&](u32 element, float low, float high) {
                    *reinterpret_cast<Float2*>(out + element) = Float2{low, high};
                });
            }
        });
    }

    DEVICE static void attend(const Arguments& a, const AttentionWork& work) {
        Paging pager(work.table, first_key_of(a, work.position), work.end_key - 1);
        auto blocks = pager.look_up(a.cache, work.first_key);
        pager.start(KEY_TILE, a.cache.keys, blocks, work.first_key);
        Queries queries;
        load_queries(a, work, queries);

        auto position_of = [&](u32 query) {
            return work.position + (work.first_query + min(query, work.queries - 1)) / a.group;
        };
        // Short of the window, every query of this warp sees the keys before the first bound, and none sees
        // any from the second on.
        u32 unmasked_end = position_of(warp_query()) + 1;
        u32 visible_end = warp_query() < work.queries ? position_of(warp_query() + 16 * DOWN - 1) + 1 : 0;

        Outputs outputs = {}, folded_outputs = {};
        Softmaxes softmaxes, folded;
        auto total_rows = [&] {
            for_each_row(
                [&](int m, int r) { softmaxes[m][r].total = reduce_quad<Sum>(softmaxes[m][r].total); });
        };
        NO_UNROLL for (u32 key = work.first_key; key < work.end_key; key += KEYS) {
            auto next_blocks = pager.look_up(a.cache, key + KEYS);
            bool is_last = key + KEYS >= work.end_key, is_visible = key < visible_end;
            if constexpr (ONE_TILE) arch::barrier();
            pager.finish(KEY_TILE);
            pager.start(VALUE_TILE, a.cache.values, blocks, key);
            Scores scores = {};
            if (is_visible) {
                multiply_keys(scores, queries);
                if constexpr (SLICES > 1) publish_shares(scores);
            }
            if constexpr (ONE_TILE) arch::barrier();
            pager.finish(VALUE_TILE);
            blocks = next_blocks;
            if (!is_last) pager.start(KEY_TILE, a.cache.keys, blocks, key + KEYS);

            if (is_visible) {
                if constexpr (SLICES > 1) add_shares(scores);
                if (a.cap_scale != 0) cap(a, scores);
                if (key + KEYS > unmasked_end || visible_end - key > a.window) {
                    for_each_row([&](int m, int r) {
                        u32 position = position_of(query_of(m, r));
                        UNROLL for (int i = 0; i < 4 * ACROSS; ++i) {
                            u32 column = key + 16 * (i / 4) + arch::tile_column(i % 4);
                            // A later key wraps around to a distance beyond any window.
                            if (position - column >= a.window) scores[m][i / 4].at[r][i % 4] = -INFINITE;
                        }
                    });
                }
                exponentiate(scores, softmaxes, outputs, a.scale);
                multiply_values(outputs, scores);
            }

            if (SEGMENTED && (is_last || (key + KEYS) % SEGMENT_KEYS == 0)) {
                total_rows();
                for_each_row([&](int m, int r) {
                    Softmax::Blend blend = folded[m][r].absorb(softmaxes[m][r]);
                    softmaxes[m][r] = {};
                    UNROLL for (int i = 0; i < 4 * ALONG; ++i) {
                        auto &sums = outputs[m][i / 4].at[r], &folded_sums = folded_outputs[m][i / 4].at[r];
                        folded_sums[i % 4] = blend.of(folded_sums[i % 4], sums[i % 4]);
                        sums[i % 4] = 0;
                    }
                });
            }
        }

        if constexpr (SEGMENTED) {
            store(a, work, folded, folded_outputs);
        } else {
            total_rows();
            store(a, work, softmaxes, outputs);
        }
    }

    DEVICE static void run(Arguments a) {
        // gfx90a has too few scalar registers for all the arguments, and these are used last.
        a.counters = arch::in_lane(a.counters);
        a.regrouped = arch::in_lane(a.regrouped);
        a.regrouped_stride = arch::in_lane(a.regrouped_stride);
        for_each_item(a, [&](const AttentionWork& work) INLINED {
            attend(a, work);
            if constexpr (IS_DECODE) Parts::finish(a, work);
        });
    }
};

#define ATTENTION_OVER(suffix, Format, Cache, HEAD)                                                         \
    KERNEL(attention_decode_##suffix,                                                                       \
           TiledAttention<Format, Cache<Format>, HEAD, tiles::Attention<HEAD>::Decode, false>)              \
    KERNEL(                                                                                                 \
        attention_decode_unmerged_##suffix,                                                                 \
        UnmergedDecode<TiledAttention<Format, Cache<Format>, HEAD, tiles::Attention<HEAD>::Decode, false>>) \
    KERNEL(attention_merge_##suffix,                                                                        \
           MergeParts<TiledAttention<Format, Cache<Format>, HEAD, tiles::Attention<HEAD>::Decode, false>>)  \
    KERNEL(attention_prefill_##suffix,                                                                      \
           TiledAttention<Format, Cache<Format>, HEAD, tiles::Attention<HEAD>::Prefill, false>)             \
    KERNEL(attention_merge_prefill_##suffix,                                                                \
           MergeParts<TiledAttention<Format, Cache<Format>, HEAD, tiles::Attention<HEAD>::Prefill, false>>) \
    KERNEL(attention_decode_invariant_##suffix,                                                             \
           TiledAttention<Format, Cache<Format>, HEAD, tiles::Attention<HEAD>::InvariantDecode, true>)      \
    KERNEL(attention_prefill_invariant_##suffix,                                                            \
           TiledAttention<Format, Cache<Format>, HEAD, tiles::Attention<HEAD>::InvariantPrefill, true>)

// The kernels for one size of head. Each size is a source of its own, so a model loads only its own.
#define ATTENTION_KERNELS(HEAD, suffix, Format)                  \
    ATTENTION_OVER(h##HEAD##_##suffix, Format, ModelCache, HEAD) \
    ATTENTION_OVER(h##HEAD##_int8_##suffix, Format, Int8Cache, HEAD)
