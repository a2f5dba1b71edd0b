// What DeltaRule's kernels share: their work, the layout of a state, the gates and the gated norm.
//
// A value head's state is its f32 matrix as [key / 16][value][key % 16], with the keys padded by zeros to a
// multiple of 16. So each 16 x 16 tile is contiguous, and four threads to a value read the whole in order.
// After it comes a `Window` for each element of the query, the key and the value.
// backend-gpu/src/ops/delta_rule places the heads.
#pragma once

#include "activation.h"
#include "reduce.h"
#include "step.h"

// The largest query, key or value. The tuned kernels take no other size.
EXPORT constexpr u32 DELTA_HEAD = 128;
EXPORT constexpr u32 DELTA_TAPS = 4;
// Tokens in a chunk of a prompt.
EXPORT constexpr u32 DELTA_CHUNK = 32;

constexpr float LENGTH_EPSILON = 1e-6f;

// A channel's last four inputs in the model's format, the newest in the top bits.
using Window = u64;

// One value head of one layer.
EXPORT struct DeltaHead {
    // Bytes from `DeltaArguments::pool` to its state in block 0. That may be in another region, so it may
    // wrap around.
    u64 offset;
    u64 block_bytes;
    // Which block of an entry holds it.
    u32 part;
    u32 key_head;
};

// One sequence of the step.
EXPORT struct alignas(16) DeltaWork {
    u32 row;
    // Zero for a graph's blocks that have no sequence.
    u32 tokens;
    // Where its two entries are among the step's tables. NONE starts from zero, or keeps nothing.
    u32 from;
    u32 to;
};

// Up to DELTA_CHUNK tokens of a sequence.
EXPORT struct alignas(16) DeltaChunk {
    u32 row;
    u32 tokens;
    // The sequence's tokens before it in this step.
    u32 earlier;
    // As in DeltaWork.
    u32 from;
};

// What one kernel of the chunked form leaves for the next, by row and then by head.
EXPORT struct DeltaWorkspace {
    // Each key head's query and then its key, at unit length.
    Chunk* units;
    // Each value head's rows of the chunk's matrices T and P.
    u16* mixes;
    // Its decay since the start of the chunk, and the share of its error that is in the state at the end.
    Float2* factors;
    // Its value, and later its result before the norm.
    float* values;
};

EXPORT struct DeltaArguments {
    const u16* input;
    // From the first head's b on.
    const u16* gates;
    u16* out;
    const float* convolution;
    const float* log_rates;
    const float* step_biases;
    const float* gain;
    char* pool;
    const DeltaHead* heads;
    const u32* tables;
    const DeltaWork* work;
    const DeltaChunk* chunks;
    DeltaWorkspace workspace;
    Activation gate;
    u32 input_stride;
    u32 gates_stride;
    u32 key_heads;
    u32 value_heads;
    u32 key_size;
    u32 value_size;
    u32 taps;
    float epsilon;

    // A region may pass 2^32 chunks, so this is in 64 bits.
    DEVICE char* state(const DeltaHead& head, u32 entry) const {
        return pool + (head.offset + tables[entry + head.part] * head.block_bytes);
    }
};

// N elements that are moved in one access.
template <class T, int N>
struct alignas(N * sizeof(T)) Run {
    T at[N];
};

// The sizes of a head, which are constants if it is WHOLE. A `kind` is 0 for the query, 1 for the key, 2 for
// the value and 3 for z.
template <bool WHOLE>
struct DeltaShape {
    const DeltaArguments& a;

    DEVICE u32 keys() const { return WHOLE ? DELTA_HEAD : a.key_size; }
    DEVICE u32 values() const { return WHOLE ? DELTA_HEAD : a.value_size; }
    DEVICE u32 key_tiles() const { return (keys() + 15) / 16; }

    DEVICE u32 first_column(u32 kind, u32 key_head, u32 head) const {
        return kind < 2 ? (kind * a.key_heads + key_head) * keys()
                        : 2 * a.key_heads * keys() + ((kind - 2) * a.value_heads + head) * values();
    }

    DEVICE Window* windows(char* state, u32 kind) const {
        return reinterpret_cast<Window*>(state + key_tiles() * values() * 16 * sizeof(float)) + kind * keys();
    }

    // Oldest first. A shorter convolution starts with zeros.
    DEVICE Float4 taps(u32 channel) const {
        if (a.taps == DELTA_TAPS) return reinterpret_cast<const Float4*>(a.convolution)[channel];
        Float4 taps = {};
        NO_UNROLL for (u32 i = 0; i < a.taps; ++i) {
            taps = Float4{taps[1], taps[2], taps[3], a.convolution[channel * a.taps + i]};
        }
        return taps;
    }
};

DEVICE float sigmoid(float x) { return arch::reciprocal(1.0f + arch::exp2(-LOG2_E * x)); }

// SiLU of the convolution of `input(0)`, the oldest, to `input(3)`.
template <class Format, class Input>
DEVICE float convolve(Float4 taps, Input input) {
    float sum = 0;
    UNROLL for (u32 i = 0; i < DELTA_TAPS; ++i) sum = fma(taps[i], Format::widen(input(i)), sum);
    return sum * sigmoid(sum);
}

// One head's gates.
template <class Format>
struct DeltaGates {
    float log_rate, step_bias;
    u16 raw[2];

    DEVICE void load_head(const DeltaArguments& a, u32 head) {
        log_rate = a.log_rates[head];
        step_bias = a.step_biases[head];
    }

    DEVICE void load_token(const DeltaArguments& a, u32 row, u32 head) {
        UNROLL for (int i = 0; i < 2; ++i) raw[i] =
            a.gates[u64(row) * a.gates_stride + (i * a.value_heads + head)];
    }

    // The token's decay, and its beta.
    DEVICE Float2 get() const {
        float step = Format::widen(raw[1]) + step_bias, e = arch::exp2(-LOG2_E * __builtin_fabsf(step));
        // log2(1 + e) would lose the digits of a small e, and those set how long a slow head remembers.
        float tail = e < 0x1p-5f ? LOG2_E * e * fma(e, fma(e, 1.0f / 3, -0.5f), 1.0f) : arch::log2(1.0f + e);
        float softplus = fma(larger(step, 0.0f), LOG2_E, tail);
        return Float2{arch::exp2(-arch::exp2(LOG2_E * log_rate) * softplus), sigmoid(Format::widen(raw[0]))};
    }
};

// norm(result) * gate(z) of one head and token, by one warp.
template <class Format, bool WHOLE>
struct GatedNorm {
    static constexpr int N = DELTA_HEAD / arch::LANES;
    using Floats = Run<float, N>;
    using Halves = Run<u16, N>;

    // This lane's share of a head.
    template <class T>
    DEVICE static Run<T, N> load(const DeltaArguments& a, const T* head) {
        if constexpr (WHOLE) return reinterpret_cast<const Run<T, N>*>(head)[arch::lane()];
        Run<T, N> run;
        UNROLL for (int i = 0; i < N; ++i) run.at[i] = head[min(N * arch::lane() + i, a.value_size - 1)];
        return run;
    }

    DEVICE static Halves load_z(const DeltaArguments& a, u32 row, u32 head) {
        return load(a, a.input + u64(row) * a.input_stride + DeltaShape<WHOLE>{a}.first_column(3, 0, head));
    }

    // Results past the head's end must be zero.
    DEVICE static void store(const DeltaArguments& a, u32 row, u32 head, Floats results, Floats gain,
                             Halves z) {
        u32 size = DeltaShape<WHOLE>{a}.values();
        float squares = 0;
        UNROLL for (int i = 0; i < N; ++i) squares = fma(results.at[i], results.at[i], squares);
        float scale = arch::rsqrt(fma(reduce_warp<Sum>(squares), arch::reciprocal(size), a.epsilon));
        auto gated = [&](int i) {
            return results.at[i] * scale * gain.at[i] * a.gate.of(Format::widen(z.at[i]));
        };
        u16* out = a.out + u64(row) * stride_of(a.value_heads * size) + head * size + N * arch::lane();
        if constexpr (WHOLE) {
            Run<u32, N / 2> pairs;
            UNROLL for (int i = 0; i < N; i += 2) pairs.at[i / 2] = Format::pack(gated(i), gated(i + 1));
            *reinterpret_cast<Run<u32, N / 2>*>(out) = pairs;
        } else {
            UNROLL for (int i = 0; i < N; ++i) {
                if (N * arch::lane() + i < size) out[i] = narrow<Format>(gated(i));
            }
        }
    }
};
