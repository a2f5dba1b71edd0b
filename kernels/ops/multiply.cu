// Multiply. A block takes part of one row, and a thread two elements. Bound by launch time or by memory.

#include "activation.h"

EXPORT struct MultiplyArguments {
    const u32* input;
    // From the first column that is used, which need not be even.
    const u16* factors;
    u32* out;
    u32 width;
    u32 factors_stride;
    Activation activation;
    u32 is_activated;
    u32 unused;
};

template <class Format>
struct Multiply {
    static constexpr Launch LAUNCH{256, 0, 1, 512};
    using Arguments = MultiplyArguments;

    DEVICE static void run(const Arguments& a) {
        u32 column = 2 * (arch::block_y() * LAUNCH.threads + arch::thread());
        if (column >= a.width) return;
        u64 row = arch::block_x(), place = (row * stride_of(a.width) + column) / 2;
        const u16* factors = a.factors + row * a.factors_stride + column;
        u32 pair = a.input[place];
        auto factor = [&](int i) {
            float x = Format::widen(factors[i]);
            return a.is_activated ? a.activation.of(x) : x;
        };
        float high = column + 1 < a.width ? Format::widen(pair >> 16) * factor(1) : 0.0f;
        a.out[place] = Format::pack(Format::widen(pair) * factor(0), high);
    }
};

#define DEFINE(suffix, Format) KERNEL(multiply_##suffix, Multiply<Format>)
FOR_EACH_FORMAT(DEFINE)
