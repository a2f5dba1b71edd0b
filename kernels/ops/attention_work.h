// The work that the host plans for the tuned attention kernels, and uploads with each step.
#pragma once

#include "kernel.h"

// In the batch-invariant setting, a context is always summed in segments of this many keys, whether they
// are spread over blocks or not.
EXPORT constexpr u32 SEGMENT_KEYS = 512;

// Some query rows of one sequence and a range of its keys. Query rows count (token, head) pairs, the heads
// of one KV group innermost, so that a tile's rows share every key that it reads.
EXPORT struct alignas(16) AttentionWork {
    // The sequence's first token: its row in the step, and its position and table as in CacheRow.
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
