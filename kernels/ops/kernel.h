// How an op declares a kernel.
#pragma once

#include "../arch/types.h"

// Marks a struct, an `enum class` or a u32 constant that the host's code gets too, under the same name in
// `abi`. kernels/src/abi.rs reads them, and wants a field on each line, no padding and no template.
#define EXPORT

// What the host needs to launch a kernel. It is copied into the image's manifest at compile time, so no
// tile size is written twice.
struct Launch {
    int threads;
    int shared_bytes = 0;
    // The part of the output that one block covers, where the kernel is tiled.
    int rows = 0;
    int columns = 0;
    // TUNED if it uses matrix instructions, which no other kernel may.
    int form = 0;
};

constexpr int TUNED = 1;

// The blocks whose registers must fit a multiprocessor together.
template <class Algorithm>
constexpr int RESIDENT = 1;
template <class Algorithm>
    requires(Algorithm::RESIDENT_BLOCKS > 0)
constexpr int RESIDENT<Algorithm> = Algorithm::RESIDENT_BLOCKS;

// Defines the kernel `name`, which calls `Algorithm::run` with its one argument, an `Algorithm::Arguments`.
#ifdef DESCRIBE_LAUNCHES
#define KERNEL(name, ...) \
    extern "C" __attribute__((device, used)) const Launch launch_##name = __VA_ARGS__::LAUNCH;
#else
#define KERNEL(name, ...)                                                            \
    extern "C" __attribute__((global)) LAUNCH_BOUNDS(                                \
        (__VA_ARGS__::LAUNCH.threads),                                               \
        (RESIDENT<__VA_ARGS__>)) void name(const __VA_ARGS__::Arguments arguments) { \
        __VA_ARGS__::run(arguments);                                                 \
    }
#endif

// For a lambda that holds a whole main loop.
#define INLINED __attribute__((always_inline))

// Rows of buffers and weights are padded with zeros to a multiple of this, so that loads are aligned and
// a product's inner loop has no ragged end. Kernels must leave the padding zero.
EXPORT constexpr u32 ROW_ALIGNMENT = 32;

DEVICE u32 stride_of(u32 width) { return (width + ROW_ALIGNMENT - 1) / ROW_ALIGNMENT * ROW_ALIGNMENT; }

constexpr float LOG2_E = 1.44269504f;
constexpr float LN_2 = 0.693147181f;
constexpr float INFINITE = __builtin_inff();

// The sources are compiled without contraction, and fuse by hand, so that two kernels that must agree to
// the bit round alike.
DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float larger(float a, float b) { return __builtin_fmaxf(a, b); }

template <class Format>
DEVICE u16 narrow(float value) {
    return u16(Format::pack(value, 0.0f));
}
