// Paged attention with an online softmax, on the matrix units, for decode and prefill alike.
//
// A block takes one AttentionWork for one KV head. Shared memory holds one tile of keys and one of values:
// the values load while the scores are multiplied, and the next keys while the values are. Probabilities
// stay in registers. Decode is one warp and is bound by reading the cache; prefill is bound by arithmetic.
#pragma once

#include "attention_merge.h"
#include "attention_pager.h"

template <class Format, class Cache, int HEAD, class Shape, bool SEGMENTED>
struct TiledAttention {
    static constexpr int THREADS = Shape::WARPS * arch::LANES, KEYS = Shape::KEYS,
                         LANE_ROWS = arch::LANE_ROWS;
    // A warp's tiles of 16: down its queries, across the keys, and along a head.
    static constexpr int DOWN = Shape::ROWS / Shape::WARPS / 16, ACROSS = KEYS / 16, ALONG = HEAD / 16;
    static constexpr int ROW_CHUNKS = HEAD / 8;
    // One chunk of padding puts eight rows in a row on different banks.
    static constexpr int ROW_BYTES = (ROW_CHUNKS + 1) * sizeof(Chunk);
    static constexpr int KEY_TILE = 0, VALUE_TILE = KEYS * ROW_BYTES, QUERY_TILE = 2 * KEYS * ROW_BYTES;
    static constexpr int QUERY_BYTES = Shape::QUERIES_IN_SHARED ? Shape::ROWS * HEAD * sizeof(u16) : 0;
    static constexpr Launch LAUNCH{THREADS, QUERY_TILE + QUERY_BYTES, Shape::ROWS, KEYS, TUNED};
    static constexpr bool IS_DECODE = Shape::WARPS == 1;
    using Arguments = AttentionArguments;
    using Parts = Merger<Format, HEAD, Shape::ROWS>;
    using Outputs = arch::Sums[DOWN][ALONG];
    using Scores = arch::Sums[DOWN][ACROSS];
    using Softmaxes = Softmax[DOWN][LANE_ROWS];
    static_assert(!SEGMENTED || (KEYS == tiles::InvariantDecode::KEYS && SEGMENT_KEYS % KEYS == 0),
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

    // A lane's share of the queries. In shared memory too, no other lane touches it.
    struct Queries {
        // A vector, so that shared memory is read in one access and not a word at a time.
        using Slot = u32 __attribute__((vector_size(sizeof(arch::Operand))));
        Slot held[Shape::QUERIES_IN_SHARED ? 1 : DOWN * ALONG];

        DEVICE Slot& at(int m, int k) {
            int i = m * ALONG + k;
            if constexpr (Shape::QUERIES_IN_SHARED) {
                return shared<Slot>(QUERY_TILE)[i * THREADS + arch::thread()];
            } else {
                return held[i];
            }
        }

        DEVICE arch::Operand get(int m, int k) {
            Slot slot = at(m, k);
            arch::Operand operand;
            __builtin_memcpy(&operand, &slot, sizeof(Slot));
            return operand;
        }

        DEVICE void set(int m, int k, arch::Operand operand) { at(m, k) = __builtin_bit_cast(Slot, operand); }
    };

    DEVICE static void multiply_keys(Scores& scores, Queries& queries) {
        UNROLL for (int k = 0; k < ALONG; ++k) {
            arch::Operand left[DOWN];
            UNROLL for (int m = 0; m < DOWN; ++m) left[m] = queries.get(m, k);
            UNROLL for (int n = 0; n < ACROSS; ++n) {
                arch::Operand keys = arch::load_right<Padded>(KEY_TILE + 16 * n * ROW_BYTES, 2 * k);
                UNROLL for (int m = 0; m < DOWN; ++m) Format::multiply(scores[m][n], left[m], keys);
            }
        }
    }

    template <class Visit>
    DEVICE static void for_each_row(Visit visit) {
        UNROLL for (int m = 0; m < DOWN; ++m) { UNROLL for (int r = 0; r < LANE_ROWS; ++r) visit(m, r); }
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

    DEVICE static void multiply_values(Outputs& outputs, const Scores& probabilities) {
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
            UNROLL for (int n = 0; n < ALONG; ++n) {
                arch::Operand values =
                    arch::load_right_transposed<Padded>(VALUE_TILE + 16 * k * ROW_BYTES, 2 * n);
                UNROLL for (int m = 0; m < DOWN; ++m) Format::multiply(outputs[m][n], left[m], values);
            }
        }
    }

    // Which of the work's queries a lane's row is. It may be past the end.
    DEVICE static u32 query_of(int m, int r) { return 16 * (arch::warp() * DOWN + m) + arch::tile_row(r); }

    DEVICE static void load_queries(const Arguments& a, const AttentionWork& work, Queries& queries) {
        UNROLL for (int m = 0; m < DOWN; ++m) {
            const u16* rows[LANE_ROWS];
            UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
                u32 query = work.first_query + min(query_of(m, r), work.queries - 1);
                rows[r] = a.queries + query_offset(a, work.row, arch::block_x(), query);
            }
            UNROLL for (int k = 0; k < ALONG; ++k) {
                u32 pairs[LANE_ROWS][2];
                UNROLL for (int i = 0; i < 2 * LANE_ROWS; ++i) {
                    pairs[i / 2][i % 2] =
                        *reinterpret_cast<const u32*>(rows[i / 2] + 16 * k + arch::tile_column(i % 2 * 2));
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
                    visit(16 * (i / 4) + arch::tile_column(i % 4), sums[i % 4], sums[i % 4 + 1]);
                }
            };
            if (!IS_DECODE || work.part == NONE) {
                u16* out = a.out + query_offset(a, work.row, arch::block_x(), work.first_query + query);
                float share = arch::reciprocal(softmax.total);
                for_each_pair([&](u32 element, float low, float high) {
                    *reinterpret_cast<u32*>(out + element) = Format::pack(low * share, high * share);
                });
            } else {
                u32 row = Parts::workspace_row(a, work.part, query);
                if (arch::quad() == 0) a.partial_scales[row] = Float2{softmax.peak, softmax.total};
                float* out = a.partial_sums + u64(row) * HEAD;
                for_each_pair([&](u32 element, float low, float high) {
                    *reinterpret_cast<Float2*>(out + element) = Float2{low, high};
                });
            }
        });
    }

    DEVICE static void attend(const Arguments& a, const AttentionWork& work) {
        Pager<Format, Cache, Padded, HEAD, KEYS, THREADS> pager(a.tables + work.table, work.end_key - 1,
                                                                a.kv_heads, arch::block_x());
        auto pages = pager.look_up(work.first_key);
        pager.start(KEY_TILE, a.keys, pages, work.first_key);
        Queries queries;
        load_queries(a, work, queries);

        auto position_of = [&](u32 query) {
            return work.position + (work.first_query + min(query, work.queries - 1)) / a.group;
        };
        u32 warp_query = 16 * DOWN * arch::warp();
        // Short of the window, every query of this warp sees the keys before the first bound, and none sees
        // any from the second on.
        u32 unmasked_end = position_of(warp_query) + 1;
        u32 visible_end = warp_query < work.queries ? position_of(warp_query + 16 * DOWN - 1) + 1 : 0;

        Outputs outputs = {}, folded_outputs = {};
        Softmaxes softmaxes, folded;
        auto total_rows = [&] {
            for_each_row(
                [&](int m, int r) { softmaxes[m][r].total = reduce_quad<Sum>(softmaxes[m][r].total); });
        };
        NO_UNROLL for (u32 key = work.first_key; key < work.end_key; key += KEYS) {
            auto next_pages = pager.look_up(key + KEYS);
            bool is_last = key + KEYS >= work.end_key, is_visible = key < visible_end;
            pager.finish(KEY_TILE);
            pager.start(VALUE_TILE, a.values, pages, key);
            Scores scores = {};
            if (is_visible) multiply_keys(scores, queries);
            pager.finish(VALUE_TILE);
            pages = next_pages;
            if (!is_last) pager.start(KEY_TILE, a.keys, pages, key + KEYS);

            if (is_visible) {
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

    DEVICE static void run(const Arguments& a) {
        NO_UNROLL for (u32 item = arch::block_y(); item < *a.item_count; item += a.item_stride) {
            AttentionWork work = static_cast<const AttentionWork*>(a.items)[item];
            attend(a, work);
            if constexpr (IS_DECODE) Parts::finish(a, work);
        }
    }
};
