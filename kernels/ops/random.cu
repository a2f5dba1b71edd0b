// The fills that make dummy weights, and inputs to time kernels on. Bound by memory.

#include "dense_layout.h"
#include "random.h"

EXPORT struct RandomCodesArguments {
    u32* out;
    u32 slab_words;
    u32 code_words;
    u32 seed;
    // Every group's scale and zero.
    u32 affine;
};

// A block fills one slab of a packed weight.
struct RandomCodes {
    static constexpr Launch LAUNCH{256};
    using Arguments = RandomCodesArguments;

    DEVICE static void run(const Arguments& a) {
        u32 key = mix(mix(a.seed) + arch::block_x());
        for (u32 i = arch::thread(); i < a.slab_words; i += LAUNCH.threads) {
            a.out[u64(arch::block_x()) * a.slab_words + i] =
                i < a.code_words ? noise(key, a.seed, i) : a.affine;
        }
    }
};

EXPORT struct RandomMatrixArguments {
    u32* out;
    u32 width;
    u32 seed;
    // Elements are uniform between plus and minus this.
    float bound;
    u32 unused;
};

// A block fills one row of a matrix that has slabs of SLAB rows, which the host learns from its launch.
template <class Format, u32 SLAB>
struct RandomMatrix {
    static constexpr Launch LAUNCH{256, 0, SLAB};
    using Arguments = RandomMatrixArguments;

    DEVICE static void run(const Arguments& a) {
        u32 pairs = stride_of(a.width) / 2;
        u32 key = mix(mix(a.seed) + arch::block_x());
        u32* row = a.out + 4 * dense_row_start<SLAB>(u64(arch::block_x()), pairs / 4);
        for (u32 i = arch::thread(); i < pairs; i += LAUNCH.threads) {
            u32 bits = noise(key, a.seed, i);
            auto element = [&](u32 column, u32 sixteen_bits) {
                return column < a.width ? (float(sixteen_bits) - 32767.5f) * (a.bound / 32768) : 0.0f;
            };
            row[i / 4 * 4 * SLAB + i % 4] =
                Format::pack(element(2 * i, bits & 0xffff), element(2 * i + 1, bits >> 16));
        }
    }
};

KERNEL(random_codes, RandomCodes)

#define DEFINE(suffix, Format)                              \
    KERNEL(random_matrix_##suffix, RandomMatrix<Format, 1>) \
    KERNEL(random_weights_##suffix, RandomMatrix<Format, arch::DENSE_SLAB_ROWS>)
FOR_EACH_FORMAT(DEFINE)
