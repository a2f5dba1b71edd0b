// What every form of Attention shares: its arguments, and how two partial softmaxes become one.
#pragma once

#include "kv_cache.h"
#include "reduce.h"

EXPORT struct AttentionArguments {
    // AttentionWork or Row, as the kernel takes.
    const void* items;
    // How many. It is read on the device because a graph's grid is frozen: blocks stride over the list.
    const u32* item_count;
    const u32* tables;
    const u16* queries;
    const Chunk* keys;
    const Chunk* values;
    u16* out;
    // The workspace of split contexts: [part][query][KV head] of a head's sums, and of (peak, total).
    float* partial_sums;
    Float2* partial_scales;
    // For each part; and [part][KV head] of counters, which rest at zero.
    const AttentionMerge* merges;
    u32* counters;
    // Unless it is null, decode also does the GatherColumns that follows it. For every four columns of `out`,
    // this has their places in `regrouped` and then four places to clear, any of which may be NONE.
    const Chunk* places;
    u16* regrouped;
    u32 regrouped_stride;
    u32 unused;
    u32 item_stride;
    u32 kv_heads;
    // Query heads to a KV head.
    u32 group;
    u32 head_size;
    // log2(e) / sqrt(head_size): scores are kept in base 2.
    float scale;
    // How many keys a query sees, its own included: at most 2^31.
    u32 window;
};

// Where one of a sequence's query rows (see AttentionWork) starts in `queries` and in `out`.
DEVICE u64 query_offset(const AttentionArguments& a, u32 sequence_row, u32 kv_head, u32 query) {
    u32 stride = stride_of(a.kv_heads * a.group * a.head_size);
    return u64(sequence_row + query / a.group) * stride + (kv_head * a.group + query % a.group) * a.head_size;
}

// In the batch-invariant setting, a context is always summed in segments of this many keys, whether they
// are spread over blocks or not.
EXPORT constexpr u32 SEGMENT_KEYS = 512;

// The peak of no scores. It is finite so that the difference of two is not NaN.
constexpr float NO_PEAK = -1e30f;

// A softmax's denominator over some keys: the sum of exp2(score - peak).
struct Softmax {
    float peak = NO_PEAK;
    float total = 0;

    // The factors that bring two weighted sums to their common peak.
    struct Blend {
        float ours, theirs;

        DEVICE float of(float our_sum, float their_sum) const {
            return fma(our_sum, ours, their_sum * theirs);
        }
    };

    DEVICE Blend absorb(Softmax other) {
        float common = larger(peak, other.peak);
        Blend blend{arch::exp2(peak - common), arch::exp2(other.peak - common)};
        peak = common;
        total = blend.of(total, other.total);
        return blend;
    }
};
