// Picks each row's experts and their weights, groups the rows by expert, and adds up their results.
//
// A row has a slot for each of its experts, best first, and a last one for any shared expert. A row and a
// slot are a pair, and a tile is some pairs of one expert.
#pragma once

#include "reduce.h"
#include "step.h"

EXPORT constexpr u32 MAX_EXPERTS = 512;
EXPORT constexpr u32 MAX_CHOSEN = 16;
// A pair's number is its row times this, plus its slot.
EXPORT constexpr u32 PAIRS_PER_ROW = 32;

EXPORT struct alignas(16) ExpertTile {
    u32 expert;
    // Its part of `Routing::pairs`, which is empty if the step needs fewer tiles than it might have.
    u32 first;
    u32 rows;
    u32 unused;
};

EXPORT struct Routing {
    const Float4* scores;
    // One for each expert, or null.
    const float* factors;
    // The step's rows without a graph's padding, or null if it has none.
    const u32* given_rows;
    // By pair.
    float* weights;
    // `rows` places for each expert's pairs. Their order varies, and changes no result.
    u32* pairs;
    ExpertTile* tiles;
    // The pairs of each of MAX_EXPERTS, and then the rows that have been routed. They rest at zero.
    u32* counts;
    u32 rows;
    // Of the step, before these.
    u32 rows_before;
    u32 experts;
    u32 chosen;
    u32 slots;
    u32 is_renormalised;
    // A factor of every weight.
    float scale;
    u32 tile_rows;
    u32 most_tiles;
    u32 unused;

    // The row that one chooses as. Padding imitates real rows, so that it needs no other expert.
    DEVICE u32 chooser(u32 row) const {
        return given_rows ? row % (max(*given_rows, rows_before + 1) - rows_before) : row;
    }

    // A pair's row in a buffer that has one for each.
    DEVICE u32 place(u32 pair) const { return pair / PAIRS_PER_ROW * slots + pair % PAIRS_PER_ROW; }
};

// One warp's choice for one row.
//
// Taking the largest score `chosen` times would be a chain of 80 shuffles before the first weight could be
// asked for. Instead each lane ranks its best score among the other lanes' best. The last of those that could
// be chosen bounds the candidates, which are about as many as are wanted, and are ranked in turn.
struct Chooser {
    static constexpr int VECTORS = MAX_EXPERTS / 4 / arch::LANES;

    // A key orders experts by score, and then the first before the rest.
    struct Shared {
        u64 best[arch::LANES];
        u64 candidates[MAX_CHOSEN * 4 * VECTORS];
        u64 ranked[MAX_CHOSEN];
        u32 counts[MAX_CHOSEN];
    };

    const Routing& a;
    const Float4* scores;
    Shared& memory;

    DEVICE Chooser(const Routing& a, u32 row)
        : a(a),
          scores(a.scores + u64(row) * (stride_of(a.experts + a.slots - a.chosen) / 4)),
          memory(shared<Shared>(0)[arch::warp()]) {}

    // Flips a float's bits so that they rise with its value.
    DEVICE static u32 ordered(u32 bits) { return bits >> 31 ? ~bits : bits | 1u << 31; }
    DEVICE static float score_of(u64 key) { return from_bits(key >> 63 ? key >> 32 & ~0u >> 1 : ~key >> 32); }

    DEVICE static u32 rank_among(const u64* keys, u32 count, u64 key) {
        u32 rank = 0;
        _Pragma("unroll 4") for (u32 i = 0; i < count; ++i) rank += keys[i] > key;
        return rank;
    }

    // Afterwards `expert` and `weigh` may be called. Any bits at all give distinct experts that exist.
    DEVICE void choose() const {
        u32 lane = arch::lane();
        Float4 own[VECTORS] = {};
        UNROLL for (int v = 0; v < VECTORS; ++v) {
            u32 vector = lane + v * arch::LANES;
            if (4 * vector < a.experts) own[v] = arch::load_published(scores + vector);
        }
        u64 keys[4 * VECTORS], best = 0;
        UNROLL for (int i = 0; i < 4 * VECTORS; ++i) {
            u32 expert = 4 * (lane + i / 4 * arch::LANES) + i % 4;
            // Adding zero makes the two zeros equal.
            u32 score = expert < a.experts ? ordered(bits_of(own[i / 4][i % 4] + 0.0f)) : 0;
            keys[i] = u64(score) << 32 | ~expert;
            best = max(best, keys[i]);
        }
        memory.best[lane] = best;
        arch::warp_barrier();
        u32 rank = rank_among(memory.best, arch::LANES, best);
        if (rank == a.chosen - 1) memory.ranked[rank] = best;
        arch::warp_barrier();

        // With few experts, some of those lanes have only padding, whose keys are below the last expert's.
        u64 least = max(memory.ranked[a.chosen - 1], u64(~(a.experts - 1)));
        u32 count = 0, place = 0, candidates = 0;
        UNROLL for (u64 key : keys) count += key >= least;
        if (rank < a.chosen) memory.counts[rank] = count;
        arch::warp_barrier();
        _Pragma("unroll 4") for (u32 i = 0; i < a.chosen; ++i) {
            candidates += memory.counts[i];
            if (i < rank) place = candidates;
        }
        UNROLL for (u64 key : keys) {
            if (key >= least) memory.candidates[place++] = key;
        }
        arch::warp_barrier();
        NO_UNROLL for (u32 i = lane; i < candidates; i += arch::LANES) {
            u64 key = memory.candidates[i];
            u32 slot = rank_among(memory.candidates, candidates, key);
            if (slot < a.chosen) memory.ranked[slot] = key;
        }
        arch::warp_barrier();
    }

    DEVICE u32 expert(u32 slot) const { return ~u32(memory.ranked[slot]); }

    // Stores the weights of a row's slots.
    DEVICE void weigh(u32 row) const {
        u32 lane = arch::lane();
        float largest = score_of(memory.ranked[0]);
        auto share = [&](float score) { return arch::exp2((score - largest) * LOG2_E); };
        auto score = [&](u32 index) {
            Float2 both = arch::load_published(reinterpret_cast<const Float2*>(scores) + index / 2);
            return index % 2 ? both[1] : both[0];
        };
        float own = lane < a.chosen ? share(score_of(memory.ranked[lane])) : 0.0f, total = own;
        if (!a.is_renormalised) {
            total = 0;
            NO_UNROLL for (u32 i = lane; i < a.experts; i += arch::LANES) total += share(score(i));
        }
        float weight = own * arch::reciprocal(reduce_warp<Sum>(total));
        if (lane >= a.slots) return;
        if (lane == a.chosen) {
            weight = arch::reciprocal(1.0f + arch::exp2(-LOG2_E * score(a.experts)));
        } else if (a.factors) {
            weight *= a.factors[expert(lane)];
        }
        a.weights[row * PAIRS_PER_ROW + lane] = weight * a.scale;
    }
};

// Cuts each expert's pairs into tiles. One warp does it.
DEVICE void list_tiles(const Routing& a) {
    u32 listed = 0;
    NO_UNROLL for (u32 start = 0; start < a.experts; start += 4 * arch::LANES) {
        u32 first = start + 4 * arch::lane(), tiles = 0, place = listed;
        Float4* counts = reinterpret_cast<Float4*>(a.counts + first);
        Float4 own = arch::load_published(counts);
        *counts = Float4{};
        UNROLL for (int i = 0; i < 4; ++i) tiles += (bits_of(own[i]) + a.tile_rows - 1) / a.tile_rows;
        UNROLL for (int mask = 1; mask < arch::LANES; mask *= 2) {
            u32 others = shuffle_xor(tiles, mask);
            place += arch::lane() & mask ? others : 0;
            tiles += others;
        }
        listed += tiles;
        UNROLL for (u32 i = 0; i < 4; ++i) {
            u32 count = bits_of(own[i]), expert = first + i;
            NO_UNROLL for (u32 done = 0; done < count; done += a.tile_rows) {
                a.tiles[place++] = {expert, expert * a.rows + done, min(a.tile_rows, count - done), 0};
            }
        }
    }
    NO_UNROLL for (u32 i = listed + arch::lane(); i < a.most_tiles; i += arch::LANES) a.tiles[i] = {};
}

// A warp routes a row by the scores of `chooser`. The last of all to finish lists the tiles.
DEVICE void route_row(const Routing& a, u32 row, u32 chooser) {
    Chooser choice(a, chooser);
    choice.choose();
    if (u32 slot = arch::lane(); slot < a.chosen) {
        u32 expert = choice.expert(slot);
        a.pairs[expert * a.rows + arch::atomic_add(&a.counts[expert], 1u)] = row * PAIRS_PER_ROW + slot;
    }
    choice.weigh(row);
    if (is_last_warp(&a.counts[MAX_EXPERTS], a.rows)) list_tiles(a);
}

// The weighted sum of each row's results, in the order of its slots.
EXPORT struct ExpertSum {
    // A row for each pair, as wide as `out`.
    const Float4* results;
    Float4* out;
    u32 columns;
    u32 unused;

    // Makes 4 * VECTORS columns of a row.
    template <int VECTORS>
    DEVICE void make(const Routing& routing, u32 row, u32 column) const {
        // The slots whose loads are in flight together.
        constexpr int BURST = 5;
        if (column >= columns) return;
        u32 stride = stride_of(columns) / 4;
        const Float4* from = results + (u64(row) * routing.slots * stride + column / 4);
        Float4 sums[VECTORS] = {};
        NO_UNROLL for (u32 first = 0; first < routing.slots; first += BURST) {
            Float4 terms[BURST][VECTORS] = {};
            float weights[BURST] = {};
            UNROLL for (int i = 0; i < BURST; ++i) {
                if (first + i >= routing.slots) continue;
                weights[i] = routing.weights[row * PAIRS_PER_ROW + first + i];
                UNROLL for (int v = 0; v < VECTORS; ++v) {
                    terms[i][v] = arch::load_published(from + (first + i) * stride + v);
                }
            }
            UNROLL for (int i = 0; i < BURST; ++i) {
                UNROLL for (int c = 0; c < 4 * VECTORS; ++c) {
                    sums[c / 4][c % 4] = fma(weights[i], terms[i][c / 4][c % 4], sums[c / 4][c % 4]);
                }
            }
        }
        // A weight that is not finite must not reach the padding.
        UNROLL for (int c = 0; c < 4 * VECTORS; ++c) {
            if (column + c >= columns) sums[c / 4][c % 4] = 0;
        }
        UNROLL for (int v = 0; v < VECTORS; ++v) out[u64(row) * stride + column / 4 + v] = sums[v];
    }
};
