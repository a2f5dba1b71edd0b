// What NVIDIA kernels on different cards need to signal each other through peer or host memory.
#pragma once

#include "types.h"

namespace arch {

// After it, a release by any thread of the block covers what all of them wrote and read before.
DEVICE void barrier_before_release() { __syncthreads(); }

DEVICE void store_release(u32* at, u32 value) {
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}

DEVICE u32 load_acquire(const u32* at) {
    u32 value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
    return value;
}

// For what another card wrote before a release that this block has acquired. It skips L1.
DEVICE Chunk load_delivered(const Chunk* from) {
    u32 x, y, z, w;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                 : "l"(from)
                 : "memory");
    return Chunk{x, y, z, w};
}

DEVICE HalfChunk load_delivered(const HalfChunk* from) {
    u32 x, y;
    asm volatile("ld.volatile.global.v2.u32 {%0, %1}, [%2];" : "=r"(x), "=r"(y) : "l"(from) : "memory");
    return HalfChunk{x, y};
}

DEVICE u64 nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

DEVICE void pause() { asm volatile("nanosleep.u32 64;"); }

}  // namespace arch
