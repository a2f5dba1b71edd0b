// What every form of Attention shares: its arguments, and how two partial softmaxes become one.
#pragma once

#include "attention_work.h"
#include "kv_cache.h"
#include "reduce.h"

EXPORT struct AttentionArguments {
    // AttentionWork or CacheRow, as the kernel takes.
    const void* items;
    // How many. It is read on the device because a graph's grid is frozen: blocks stride over the list.
    const u32* item_count;
    CacheLayer cache;
    const u16* queries;
    // A score for each head, or null.
    const float* sinks;
    u16* out;
    // The workspace of split contexts: [part][query][KV head][slice] of sums, and of (peak, total).
    float* partial_sums;
    Float2* partial_scales;
    // For each part; and [part][KV head][slice] of counters, which rest at zero.
    const AttentionMerge* merges;
    u32* counters;
    // Unless it is null, decode also does the GatherColumns that follows it. For every four columns of `out`,
    // this has their places in `regrouped` and then four places to clear, any of which may be NONE.
    const Chunk* places;
    u16* regrouped;
    u32 regrouped_stride;
    u32 item_stride;
    // Query heads to a KV head.
    u32 group;
    // From the product of a query and a key, or from its tanh under a cap, to a score in base 2.
    float scale;
    // 2 * log2(e) times the factor from that product to the tanh's argument, or 0 if there is no cap.
    float cap_scale;
    // How many keys a query sees, its own included: at most NO_WINDOW.
    u32 window;
};

// The window of a layer that has none.
EXPORT constexpr u32 NO_WINDOW = 1u << 31;

// Which head one of a sequence's query rows is (see AttentionWork).
DEVICE u32 head_of(const AttentionArguments& a, u32 kv_head, u32 query) {
    return kv_head * a.group + query % a.group;
}

// Where such a row starts in `queries` or in `out`, whose heads have `size` elements.
DEVICE u64 query_offset(const AttentionArguments& a, u32 size, u32 sequence_row, u32 kv_head, u32 query) {
    u32 stride = stride_of(a.cache.kv_heads * a.group * size);
    return u64(sequence_row + query / a.group) * stride + head_of(a, kv_head, query) * size;
}

DEVICE u32 first_key_of(const AttentionArguments& a, u32 position) {
    return position + 1 - min(position + 1, a.window);
}

// The tanh of the cap. It is 1 or -1 where the power overflows or vanishes.
DEVICE float capped(const AttentionArguments& a, float product) {
    return fma(arch::reciprocal(arch::exp2(product * a.cap_scale) + 1), -2, 1);
}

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

    // What a whole context's weighted sum is multiplied by. A sink far above the peak makes it 0.
    DEVICE float share(const AttentionArguments& a, u32 head) const {
        return arch::reciprocal(a.sinks ? total + arch::exp2(fma(a.sinks[head], LOG2_E, -peak)) : total);
    }
};
