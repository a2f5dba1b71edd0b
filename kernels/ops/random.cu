// The fills that make dummy weights, and inputs to time kernels on. Bound by memory.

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

template <class Format>
struct RandomMatrix {
    static constexpr Launch LAUNCH{256};
    using Arguments = RandomMatrixArguments;

    DEVICE static void run(const Arguments& a) {
        u32 pairs = stride_of(a.width) / 2;
        u32 key = mix(mix(a.seed) + arch::block_x());
        for (u32 i = arch::thread(); i < pairs; i += LAUNCH.threads) {
            u32 bits = noise(key, a.seed, i);
            auto element = [&](u32 column, u32 sixteen_bits) {
                return column < a.width ? (float(sixteen_bits) - 32767.5f) * (a.bound / 32768) : 0.0f;
            };
            a.out[u64(arch::block_x()) * pairs + i] =
                Format::pack(element(2 * i, bits & 0xffff), element(2 * i + 1, bits >> 16));
        }
    }
};

KERNEL(random_codes, RandomCodes)

#define DEFINE(suffix, Format) KERNEL(random_matrix_##suffix, RandomMatrix<Format>)
FOR_EACH_FORMAT(DEFINE)
