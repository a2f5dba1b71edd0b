// What Hopper alone has: the tensor copy engine (TMA), the barriers that count its bytes, and wgmma, with
// which four warps multiply straight from shared memory. Only the sources of ops/sm_90a/ are built over it.
//
// Every place in shared memory here is an address, as `shared_address` gives.
#pragma once

#include "sm_80.h"

// Defines `Name::address()`: the generic address of `kernel`'s argument, from which the copy engine reads
// tensor maps. clang 19 has no __grid_constant__, and `&arguments` would be that of a copy on the stack.
#define ARGUMENT_OF(Name, kernel)                                                               \
    struct Name {                                                                               \
        DEVICE static u64 address() {                                                           \
            u64 at;                                                                             \
            asm volatile("mov.b64 %0, " #kernel "_param_0; cvta.param.u64 %0, %0;" : "=l"(at)); \
            return at;                                                                          \
        }                                                                                       \
    };

namespace arch {

constexpr int GROUP_WARPS = 4;
// A tile's rows have this many bytes, and are swizzled in a pattern that repeats after eight of them. Tiles
// start where the pattern does.
constexpr u32 SWIZZLE_BYTES = 128, PATTERN_BYTES = 8 * SWIZZLE_BYTES;

DEVICE u32 blocks_x() { return __nvvm_read_ptx_sreg_nctaid_x(); }
// The shuffle tells the assembler that all lanes agree, so that what follows from it stays in uniform
// registers.
DEVICE u32 uniform_warp() { return __nvvm_shfl_sync_idx_i32(~0u, warp(), 0, 31); }

// An mbarrier. A phase ends once all its arrivals have come, and all the bytes that they announced.
struct PhaseBarrier {
    static constexpr u32 BYTES = 8;
    // In nanoseconds. A longer gap between two polls is time that the card gave to another process.
    static constexpr u32 PATIENCE = 2'000'000'000, LONGEST_GAP = 10'000'000;

    u32 address;

    DEVICE void initialise(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address), "r"(arrivals) : "memory");
    }

    // Shows this thread's new barriers to the copy engine. Other threads also need a `barrier()`.
    DEVICE static void publish() {
        asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
    }

    DEVICE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address) : "memory");
    }

    DEVICE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :
                     : "r"(address), "r"(bytes)
                     : "memory");
    }

    // Waits for the end of the phase of this parity. A new barrier counts as having just ended an odd one.
    // After PATIENCE it sets `has_given_up`, and with that set it does not wait. A trap would kill the whole
    // context.
    //
    // The loop is in PTX so that the compiler cannot copy the code after it into its two exits, which would
    // part the warps of a group. Each poll counts for something, in case the clock stands still.
    DEVICE void wait(u32 parity, u32& has_given_up) const {
        asm volatile("{\n"
                     ".reg .pred p; .reg .b64 clock; .reg .b32 then, now, waited;\n"
                     "setp.ne.u32 p, %0, 0; @p bra DONE%=;\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; @p bra DONE%=;\n"
                     "mov.u64 clock, %%globaltimer; cvt.u32.u64 then, clock; mov.u32 waited, 0;\n"
                     "POLL%=:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; @p bra DONE%=;\n"
                     "mov.u64 clock, %%globaltimer; cvt.u32.u64 now, clock;\n"
                     "sub.u32 then, now, then; min.u32 then, then, %4; max.u32 then, then, 16;\n"
                     "add.u32 waited, waited, then; mov.u32 then, now;\n"
                     "setp.lt.u32 p, waited, %3; @p bra POLL%=;\n"
                     "mov.u32 %0, 1;\n"
                     "DONE%=:\n"
                     "}"
                     : "+r"(has_given_up)
                     : "r"(address), "r"(parity), "n"(PATIENCE), "n"(LONGEST_GAP)
                     : "memory");
    }
};

// Copies the box of a matrix that starts at an element. What is outside the matrix arrives as zeros, and
// counts towards `arrival` like the rest.
DEVICE void copy_box(u32 to, u64 map, u32 row, u32 column, PhaseBarrier arrival) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 :
                 : "r"(to), "l"(map), "r"(column), "r"(row), "r"(arrival.address)
                 : "memory");
}

// Describes 16 elements of each of a tile's rows, given where the first row's would be with no swizzle.
DEVICE u64 tile_descriptor(u32 address) {
    constexpr u64 SWIZZLE_128 = 1, UNUSED_STRIDE = 1;
    return SWIZZLE_128 << 62 | u64(PATTERN_BYTES >> 4) << 32 | UNUSED_STRIDE << 16 | (address & 0x3ffff) >> 4;
}

// A batch of products lies between these two. Nothing else may touch its sums until it has been waited for.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Completes all but the last PENDING batches.
template <int PENDING>
DEVICE void finish_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

#define TILE_NAMES(n) \
    "%[a" #n "], %[b" #n "], %[c" #n "], %[d" #n "], %[e" #n "], %[f" #n "], %[g" #n "], %[h" #n "]"
#define TILE_SUMS(n)                                                                                 \
    [a##n] "+f"(sums[n].at[0][0]), [b##n] "+f"(sums[n].at[0][1]), [c##n] "+f"(sums[n].at[1][0]),     \
        [d##n] "+f"(sums[n].at[1][1]), [e##n] "+f"(sums[n].at[0][2]), [f##n] "+f"(sums[n].at[0][3]), \
        [g##n] "+f"(sums[n].at[1][2]), [h##n] "+f"(sums[n].at[1][3])
#define NEXT_NAMES(n) ", " TILE_NAMES(n)
#define NEXT_SUMS(n) , TILE_SUMS(n)
#define UP_TO_128(next) next(1) next(2) next(3) next(4) next(5) next(6) next(7)
#define UP_TO_256(next) UP_TO_128(next) next(8) next(9) next(10) next(11) next(12) next(13) next(14) next(15)
#define WGMMA(columns, type)                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" TILE_NAMES(0) \
                     UP_TO_##columns(NEXT_NAMES) "}, %[left], %[right], 1, 1, 1, 0, 0;"                   \
                 : TILE_SUMS(0) UP_TO_##columns(NEXT_SUMS)                                                \
                 : [left] "l"(left), [right] "l"(right)                                                   \
                 : "memory")

// Starts sums += left * transpose(right), for 64 rows of `left`. Each warp of the group has 16 of them.
template <class Format, int ACROSS>
DEVICE void start_product(Sums (&sums)[ACROSS], u64 left, u64 right) {
    static_assert(ACROSS == 8 || ACROSS == 16);
    if constexpr (ACROSS == 8) {
        if constexpr (__is_same(Format, F16)) WGMMA(128, "f16");
        if constexpr (__is_same(Format, BF16)) WGMMA(128, "bf16");
    } else {
        if constexpr (__is_same(Format, F16)) WGMMA(256, "f16");
        if constexpr (__is_same(Format, BF16)) WGMMA(256, "bf16");
    }
}

// The compiler does not know that products go on after they start. It moves no use of the sums across this.
template <int ACROSS>
DEVICE void pin(Sums (&sums)[ACROSS]) {
    UNROLL for (int n = 0; n < ACROSS; ++n) asm volatile("" : TILE_SUMS(n) : : "memory");
}

#undef WGMMA
#undef UP_TO_256
#undef UP_TO_128
#undef NEXT_SUMS
#undef NEXT_NAMES
#undef TILE_SUMS
#undef TILE_NAMES

}  // namespace arch

// Each takes 192 KB, and has a multiprocessor to itself. DOWN counts groups of warps.
namespace tiles {
using GroupSmall = TileShape<128, 128, 2, 1, 6>;
using GroupLarge = TileShape<128, 256, 2, 1, 4>;
}  // namespace tiles
