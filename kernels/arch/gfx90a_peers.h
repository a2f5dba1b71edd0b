// What gfx90a kernels on different cards need to signal each other through peer or host memory. That memory
// must be uncached, because ordinary allocations are coherent only between launches.
#pragma once

#include "types.h"

namespace arch {

// After it, a release by any thread of the block covers what all of them wrote and read before. A release
// waits only for its own wave's stores, so each wave waits for its own here.
DEVICE void barrier_before_release() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE void store_release(u32* at, u32 value) {
    __scoped_atomic_store_n(at, value, __ATOMIC_RELEASE, __MEMORY_SCOPE_SYSTEM);
}

DEVICE u32 load_acquire(const u32* at) {
    return __scoped_atomic_load_n(at, __ATOMIC_ACQUIRE, __MEMORY_SCOPE_SYSTEM);
}

// For what another card wrote before a release that this block has acquired, which has emptied L1.
DEVICE Chunk load_delivered(const Chunk* from) { return *from; }
DEVICE HalfChunk load_delivered(const HalfChunk* from) { return *from; }

// The counter runs at 25 MHz.
DEVICE u64 nanoseconds() { return 40 * __builtin_amdgcn_s_memrealtime(); }

DEVICE void pause() { __builtin_amdgcn_s_sleep(1); }

}  // namespace arch
