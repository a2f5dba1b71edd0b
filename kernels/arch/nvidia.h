// What Turing and every later NVIDIA card have in common: 32 lanes, ldmatrix, and the layout of mma's
// fragments.
#pragma once

#include "types.h"

#define LAUNCH_BOUNDS(threads, blocks) __attribute__((launch_bounds(threads, blocks)))

namespace arch {

constexpr int LANES = 32;

DEVICE u32 thread() { return __nvvm_read_ptx_sreg_tid_x(); }
DEVICE u32 lane() { return thread() % LANES; }
DEVICE u32 warp() { return thread() / LANES; }
DEVICE u32 block_x() { return __nvvm_read_ptx_sreg_ctaid_x(); }
DEVICE u32 block_y() { return __nvvm_read_ptx_sreg_ctaid_y(); }
DEVICE u32 block_z() { return __nvvm_read_ptx_sreg_ctaid_z(); }

DEVICE void barrier() { __syncthreads(); }
DEVICE void warp_barrier() { __nvvm_bar_warp_sync(~0u); }
DEVICE void device_fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
DEVICE u32 shuffle_xor(u32 value, int mask) { return __nvvm_shfl_sync_bfly_i32(~0u, value, mask, 31); }

DEVICE u32 atomic_add(u32* at, u32 value) { return __nvvm_atom_add_gen_i((int*)at, value); }
DEVICE u64 atomic_add(u64* at, u64 value) { return __nvvm_atom_add_gen_ll((long long*)at, value); }
DEVICE void atomic_or(u32* at, u32 value) { __nvvm_atom_or_gen_i((int*)at, value); }

// (value & mask) | bits. The assembler would make two instructions of it when both are constants.
DEVICE u32 and_or(u32 value, u32 mask, u32 bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
    return value;
}

template <class T>
DEVICE T in_lane(T value) {
    return value;
}

// Four of the eight bytes of two words, of which `low` has the first four.
DEVICE u32 pick_bytes(u32 low, u32 high, int first, int second, int third, int fourth) {
    return __nvvm_prmt(low, high, first | second << 4 | third << 8 | fourth << 12);
}

// A constant plus one byte of a word. Here the byte stands in the mantissa of 2^15.
DEVICE float count_byte(u32 word, int byte) { return from_bits(pick_bytes(word, 0x47000000, 4, byte, 6, 7)); }

DEVICE float exp2(float x) { return __nvvm_ex2_approx_ftz_f(x); }
DEVICE float log2(float x) { return __nvvm_lg2_approx_ftz_f(x); }
DEVICE float rsqrt(float x) { return __nvvm_rsqrt_approx_ftz_f(x); }
DEVICE float reciprocal(float x) { return __nvvm_rcp_approx_ftz_f(x); }

// 16-bit weights are row-major: a quad of adjacent lanes reads one row, and cuBLAS takes them as they are.
constexpr u32 DENSE_SLAB_ROWS = 1;

// For bytes that are read once: they stay out of L1, and L2 fetches their whole line. It is volatile
// so that the compiler does not move it down to its use.
DEVICE Chunk load_once(const Chunk* from) {
    u32 x, y, z, w;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                 : "l"(from));
    return Chunk{x, y, z, w};
}

// For what another block of this launch wrote before its fence. L1 is not coherent, so this skips it.
DEVICE Float4 load_published(const Float4* from) {
    float x, y, z, w;
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x), "=f"(y), "=f"(z), "=f"(w)
                 : "l"(from)
                 : "memory");
    return Float4{x, y, z, w};
}

DEVICE Float2 load_published(const Float2* from) {
    float x, y;
    asm volatile("ld.global.cg.v2.f32 {%0, %1}, [%2];" : "=f"(x), "=f"(y) : "l"(from) : "memory");
    return Float2{x, y};
}

// Of a 16 x 16 tile, a lane holds LANE_ROWS rows of four columns: two adjacent pairs.
constexpr int LANE_ROWS = 2;
// The four lanes that share a row differ in this bit and the next.
constexpr int QUAD_STRIDE = 1;
// The columns from a lane's first pair to its second.
constexpr int PAIR_STRIDE = 8;
DEVICE u32 quad() { return lane() % 4; }
DEVICE u32 tile_row(int r) { return lane() / 4 + 8 * r; }
DEVICE u32 tile_column(int c) { return 2 * quad() + c % 2 + 8 * (c / 2); }

struct Sums {
    float at[LANE_ROWS][4];
};

struct Operand {
    u32 words[4];
};

// The left operand, from each lane's pairs of elements in the layout of `Sums`.
DEVICE Operand left_from_pairs(const u32 (&pairs)[LANE_ROWS][2]) {
    return {{pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]}};
}

DEVICE Operand right_from_pairs(const u32 (&pairs)[LANE_ROWS][2]) {
    return {{pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]}};
}

DEVICE u32 shared_address(u32 offset) {
    return u32(u64((__attribute__((address_space(3))) char*)shared_memory)) + offset;
}

DEVICE void store_chunk(TilePlace to, Chunk chunk) { *shared<Chunk>(to.offset) = chunk; }

// From 16 adjacent chunks, one for each row, the word that holds each of a lane's pairs, if a row's pairs are
// dealt to the four words in turn. The first pair is always in the first turn, so no word needs a shift.
DEVICE void load_words(u32 tile, int, u32 (&words)[LANE_ROWS][2]) {
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) words[r][0] = words[r][1] = shared<u32>(tile)[32 * r + lane()];
}

DEVICE Operand load_matrices(u32 offset) {
    Operand o;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(o.words[0]), "=r"(o.words[1]), "=r"(o.words[2]), "=r"(o.words[3])
                 : "r"(shared_address(offset))
                 : "memory");
    return o;
}

// Each load takes 16 rows that start at `tile`, and two chunks of each from `chunk` on.
template <class Layout>
DEVICE Operand load_left(u32 tile, int chunk) {
    return load_matrices(tile + Layout::offset(lane() % 16, chunk + lane() / 16));
}

// The matrices come in the order that leaves each mma's two registers adjacent.
template <class Layout>
DEVICE Operand load_right(u32 tile, int chunk) {
    return load_matrices(tile + Layout::offset(lane() % 8 + lane() / 16 * 8, chunk + lane() / 8 % 2));
}

// A right operand whose rows in memory run along the sum.
template <class Layout>
DEVICE Operand load_right_transposed(u32 tile, int chunk) {
    Operand o;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(o.words[0]), "=r"(o.words[1]), "=r"(o.words[2]), "=r"(o.words[3])
                 : "r"(shared_address(tile + Layout::offset(lane() % 16, chunk + lane() / 16)))
                 : "memory");
    return o;
}

// All of f16 that does not differ between generations.
struct CommonF16 : PairArithmetic<10, 15> {
    DEVICE static float widen(u16 bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }

    DEVICE static u32 subtract(u32 pair, u32 other) {
        asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
        return pair;
    }

    DEVICE static u32 times(u32 pair, u32 other) {
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
        return pair;
    }
};

}  // namespace arch
