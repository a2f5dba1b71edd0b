// What a decode warp does once it has stored its sums. The last to finish a part of a split context merges
// the parts, so that no other launch is needed. The one that has a final result may then regroup its columns.
//
// On some cards the fence and the counter cost more than a launch, so `MergeParts` can do the merging
// instead.
#pragma once

#include "attention_softmax.h"

template <class Visit>
DEVICE void for_each_item(const AttentionArguments& a, Visit visit) {
    u32 items = *a.item_count;
    NO_UNROLL for (u32 item = arch::block_y(); item < items; item += a.item_stride) {
        AttentionWork work = static_cast<const AttentionWork*>(a.items)[item];
        visit(work);
    }
}

// A part has room for QUERIES queries. Each warp of a block looks after its own slice of the head. A slice of
// an int8 cache's codes is IN_HALVES: it has as much of the head's first half as of its second.
template <class Format, int HEAD, int SLICES, int QUERIES, bool IN_HALVES>
struct Merger {
    // A lane takes eight elements of a query, and asks for this many parts before it uses the first.
    static constexpr int WIDTH = HEAD / SLICES, RUNS = WIDTH / 8, BATCH = 8;

    DEVICE static u32 slice() { return SLICES > 1 ? arch::warp() % SLICES : 0; }

    DEVICE static u32 own_index(const AttentionArguments& a, u32 outer) {
        return (outer * a.cache.kv_heads + arch::block_x()) * SLICES + slice();
    }

    DEVICE static u64 offset_of(const AttentionArguments& a, u32 sequence_row, u32 query) {
        return query_offset(a, HEAD, sequence_row, arch::block_x(), query) + slice_start();
    }

    DEVICE static u32 slice_start() { return slice() * (IN_HALVES ? WIDTH / 2 : WIDTH); }

    // How far an element of the slice is from its start.
    DEVICE static u32 place(u32 element) {
        return element + (IN_HALVES && element >= WIDTH / 2 ? (HEAD - WIDTH) / 2 : 0);
    }

    DEVICE static u32 workspace_row(const AttentionArguments& a, u32 part, u32 query) {
        return own_index(a, part * QUERIES + query);
    }

    DEVICE static Float4* sums_of(const AttentionArguments& a, u32 row, u32 run) {
        return reinterpret_cast<Float4*>(a.partial_sums) + (row * RUNS + run) * 2;
    }

    // Parts are folded in order, so the result does not depend on who does it. `query` counts from
    // `first_query`.
    DEVICE static void fold(const AttentionArguments& a, const AttentionMerge& merge, u32 sequence_row,
                            u32 query, u32 run, u32 first_query = 0) {
        Softmax softmax;
        float sums[8] = {};
        u32 first = 0;
        NO_UNROLL do {
            u32 last = merge.parts - 1 - first;
            Float2 scales[BATCH];
            Float4 addends[BATCH][2];
            UNROLL for (u32 j = 0; j < BATCH; ++j) {
                u32 row = workspace_row(a, merge.first + first + min(j, last), query);
                scales[j] = arch::load_published(a.partial_scales + row);
                UNROLL for (int h = 0; h < 2; ++h) {
                    addends[j][h] = arch::load_published(sums_of(a, row, run) + h);
                }
            }
            UNROLL for (u32 j = 0; j < BATCH; ++j) {
                // Past the end the last part comes again, with no weight. A branch would draw the loads in
                // after it, and selections take more scalar registers than gfx90a has left.
                float peak = fma(j - min(j, last), NO_PEAK, scales[j][0]);
                Softmax::Blend blend = softmax.absorb({peak, scales[j][1]});
                UNROLL for (int i = 0; i < 8; ++i) sums[i] = blend.of(sums[i], addends[j][i / 4][i % 4]);
            }
            first += BATCH;
        }
        while (first < merge.parts);

        if (merge.into != NONE) {
            u32 row = workspace_row(a, merge.into, query);
            if (run == 0) a.partial_scales[row] = Float2{softmax.peak, softmax.total};
            sums_of(a, row, run)[0] = Float4{sums[0], sums[1], sums[2], sums[3]};
            sums_of(a, row, run)[1] = Float4{sums[4], sums[5], sums[6], sums[7]};
            return;
        }
        float share = softmax.share(a, head_of(a, arch::block_x(), first_query + query));
        Chunk pairs;
        UNROLL for (int i = 0; i < 4; ++i) pairs[i] =
            Format::pack(sums[2 * i] * share, sums[2 * i + 1] * share);
        *reinterpret_cast<Chunk*>(a.out + offset_of(a, sequence_row, first_query + query) + place(8 * run)) =
            pairs;
    }

    // For the `index`th four elements of the work's results in this slice.
    DEVICE static void regroup(const AttentionArguments& a, const AttentionWork& work, u32 index) {
        u32 query = index / (WIDTH / 4), element = place(index % (WIDTH / 4) * 4);
        u32 column = head_of(a, arch::block_x(), query) * HEAD + slice_start() + element;
        const u16* from = a.out + offset_of(a, work.row, query) + element;
        HalfChunk pairs = *reinterpret_cast<const HalfChunk*>(from);
        Chunk places = a.places[column / 2], holes = a.places[column / 2 + 1];
        u16* to = a.regrouped + u64(work.row + query / a.group) * a.regrouped_stride;
        UNROLL for (int j = 0; j < 4; ++j) {
            if (places[j] != NONE) to[places[j]] = u16(pairs[j / 2] >> j % 2 * 16);
            if (holes[j] != NONE) to[holes[j]] = 0;
        }
    }

    DEVICE static void finish(const AttentionArguments& a, const AttentionWork& work) {
        NO_UNROLL for (u32 part = work.part; part != NONE;) {
            AttentionMerge merge = a.merges[part];
            if (!is_last_warp(&a.counters[own_index(a, merge.first)], merge.parts)) return;
            NO_UNROLL for (u32 i = arch::lane(); i < work.queries * RUNS; i += arch::LANES) {
                fold(a, merge, work.row, i / RUNS, i % RUNS);
            }
            part = merge.into;
        }
        if (!a.places) return;
        arch::warp_barrier();
        NO_UNROLL for (u32 i = arch::lane(); i < work.queries * (WIDTH / 4); i += arch::LANES)
            regroup(a, work, i);
    }
};

// Decode with none of that, which makes it shorter.
template <class Decode>
struct UnmergedDecode : Decode {
    DEVICE static void run(const AttentionArguments& a) {
        for_each_item(a, [&](const AttentionWork& work) INLINED { Decode::attend(a, work); });
    }
};

// What the kernel `Attend` left undone, on the same grid, for merges of one level. A prefill tile always
// needs this, since it has too many queries for its last warp to merge. The blocks of a context's parts take
// turns through its results. Bound by latency.
template <class Attend>
struct MergeParts {
    static constexpr Launch LAUNCH{Attend::THREADS};
    // A block's lanes for one slice.
    static constexpr int LANES = Attend::THREADS / Attend::SLICES;
    using Arguments = AttentionArguments;
    using Parts = typename Attend::Parts;

    DEVICE static void run(const Arguments& a) {
        for_each_item(a, [&](const AttentionWork& work) INLINED {
            if (work.part == NONE && !a.places) return;
            AttentionMerge merge = work.part == NONE ? AttentionMerge{NONE, 1, NONE, 0} : a.merges[work.part];
            u32 first = (work.part - merge.first) * LANES + arch::warp() / Attend::SLICES * arch::LANES +
                        arch::lane();
            NO_UNROLL for (u32 i = first; i < work.queries * Parts::RUNS; i += merge.parts * LANES) {
                if (work.part != NONE)
                    Parts::fold(a, merge, work.row, i / Parts::RUNS, i % Parts::RUNS, work.first_query);
                NO_UNROLL for (u32 half = 0; half < 2 && a.places; ++half)
                    Parts::regroup(a, work, 2 * i + half);
            }
        });
    }
};
