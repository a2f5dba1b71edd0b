// AddRmsNorm. A block takes one row of the f32 residual stream, four elements to a thread at a time, and
// reads its own sums back for the second pass. Bound by latency in decode, and by memory in prefill.
#pragma once

#include "columns.h"
#include "reduce.h"

// A second term, unless `value` is null. Each of the two has its own norm.
EXPORT struct Branch {
    const Float4* value;
    const Float4* delta_gain;
    const Float4* gain;
    float delta_epsilon;
    float epsilon;
};

// One more norm of the same stream with the same epsilon, unless `out` is null.
EXPORT struct Reader {
    const Float4* gain;
    HalfChunk* out;
};

EXPORT struct NormArguments {
    Float4* residual;
    // Each of these four is null if its step is left out.
    const Float4* delta;
    const Float4* delta_gain;
    const float* factor;
    const Float4* gain;
    HalfChunk* out;
    u32 width;
    float delta_epsilon;
    float epsilon;
    // A power of two, which keeps f16 from overflowing.
    float out_scale;
    // Of `out`, unless its order is null.
    Gather gather;
    Branch branch;
    Reader second;
    Reader third;
};

template <class Format>
struct AddRmsNorm {
    static constexpr Launch LAUNCH{512, REDUCE_BYTES};
    using Arguments = NormArguments;

    DEVICE static float add_squares(Float4 x, float squares) {
        UNROLL for (int j = 0; j < 4; ++j) squares = fma(x[j], x[j], squares);
        return squares;
    }

    // What normalises a row, from each thread's sum of squares.
    DEVICE static float norm_scale(const Arguments& a, float squares, float epsilon) {
        squares = reduce_block<Sum, LAUNCH.threads>(squares);
        return arch::rsqrt(fma(squares, arch::reciprocal(a.width), epsilon));
    }

    template <class Load>
    DEVICE static float row_scale(const Arguments& a, float epsilon, Load load) {
        float squares = 0;
        NO_UNROLL for (u32 i = arch::thread(); 4 * i < a.width; i += LAUNCH.threads) {
            squares = add_squares(load(i), squares);
        }
        return norm_scale(a, squares, epsilon);
    }

    // A NaN scale must not reach the padding, where it would outlive this request.
    DEVICE static Float4 clear_padding(const Arguments& a, u32 i, Float4 x) {
        UNROLL for (int j = 1; j < 4; ++j) x[j] = 4 * i + j < a.width ? x[j] : 0.0f;
        return x;
    }

    DEVICE static void run_row(const Arguments& a, u32 index) {
        u64 row = u64(index) * (stride_of(a.width) / 4);
        const Branch& b = a.branch;
        float delta_scale = 0, squares = 0, scales[2] = {};
        if (b.value) {
            scales[0] = row_scale(a, b.delta_epsilon, [&](u32 i) { return a.delta[row + i]; });
            scales[1] = row_scale(a, b.epsilon, [&](u32 i) { return b.value[row + i]; });
        }
        auto term = [&](u32 i) {
            Float4 x = a.delta[row + i];
            if (!b.value) return x;
            return clear_padding(a, i,
                                 x * scales[0] * b.delta_gain[i] + b.value[row + i] * scales[1] * b.gain[i]);
        };
        if (a.delta_gain) delta_scale = row_scale(a, a.delta_epsilon, term);
        float factor = a.factor ? *a.factor : 1.0f;
        for (u32 i = arch::thread(); 4 * i < a.width; i += LAUNCH.threads) {
            Float4 x = a.residual[row + i];
            if (a.delta) {
                Float4 delta = term(i);
                x += a.delta_gain ? clear_padding(a, i, delta * delta_scale * a.delta_gain[i]) : delta;
            }
            x *= factor;
            if (a.delta || a.factor) a.residual[row + i] = x;
            squares = add_squares(x, squares);
        }
        float scale = a.gain ? norm_scale(a, squares, a.epsilon) * a.out_scale : a.out_scale;
        for (u32 i = arch::thread(); 4 * i < a.width; i += LAUNCH.threads) {
            Float4 y = a.residual[row + i] * scale;
            auto store = [&](HalfChunk* out, Float4 z) {
                z = clear_padding(a, i, z);
                out[row + i] = HalfChunk{Format::pack(z[0], z[1]), Format::pack(z[2], z[3])};
            };
            store(a.out, a.gain ? y * a.gain[i] : y);
            if (!a.second.out) continue;
            store(a.second.out, y * a.second.gain[i]);
            if (a.third.out) store(a.third.out, y * a.third.gain[i]);
        }
        if (!a.gather.order) return;
        arch::barrier();
        for (u32 pair = arch::thread(); pair < a.gather.out_pairs; pair += LAUNCH.threads) {
            a.gather.make_pair(reinterpret_cast<const u16*>(a.out + row), index, pair);
        }
    }

    DEVICE static void run(const Arguments& a) { run_row(a, arch::block_x()); }
};
