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
    const void* delta;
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
    // What a narrow `delta` is multiplied by.
    float delta_unscale;
    u32 unused;
};

template <class Format>
DEVICE HalfChunk pack_quad(Float4 x) {
    return HalfChunk{Format::pack(x[0], x[1]), Format::pack(x[2], x[3])};
}

template <class Format>
DEVICE Float4 widen_quad(HalfChunk x) {
    return Float4{Format::widen(x[0]), Format::widen(x[0] >> 16), Format::widen(x[1]),
                  Format::widen(x[1] >> 16)};
}

// A NARROW delta has 16-bit elements and not f32, and no branch.
template <class Format, bool NARROW>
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

    DEVICE static Float4 load_delta(const Arguments& a, u64 quad) {
        if (!NARROW) return static_cast<const Float4*>(a.delta)[quad];
        return widen_quad<Format>(static_cast<const HalfChunk*>(a.delta)[quad]) * a.delta_unscale;
    }

    // Reorders a row of `out` that the block has just stored, if that is asked for.
    DEVICE static void gather_row(const Arguments& a, u32 index) {
        if (!a.gather.order) return;
        arch::barrier();
        const u16* row = reinterpret_cast<const u16*>(a.out) + u64(index) * stride_of(a.width);
        for (u32 pair = arch::thread(); pair < a.gather.out_pairs; pair += LAUNCH.threads) {
            a.gather.make_pair(row, index, pair);
        }
    }

    DEVICE static void run_row(const Arguments& a, u32 index) {
        u64 row = u64(index) * (stride_of(a.width) / 4);
        const Branch& b = a.branch;
        float delta_scale = 0, squares = 0, scales[2] = {};
        if (!NARROW && b.value) {
            scales[0] = row_scale(a, b.delta_epsilon, [&](u32 i) { return load_delta(a, row + i); });
            scales[1] = row_scale(a, b.epsilon, [&](u32 i) { return b.value[row + i]; });
        }
        auto term = [&](u32 i) {
            Float4 x = load_delta(a, row + i);
            if (NARROW || !b.value) return x;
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
                out[row + i] = pack_quad<Format>(clear_padding(a, i, z));
            };
            store(a.out, a.gain ? y * a.gain[i] : y);
            if (!a.second.out) continue;
            store(a.second.out, y * a.second.gain[i]);
            if (a.third.out) store(a.third.out, y * a.third.gain[i]);
        }
        gather_row(a, index);
    }

    DEVICE static void run(const Arguments& a) { run_row(a, arch::block_x()); }
};
