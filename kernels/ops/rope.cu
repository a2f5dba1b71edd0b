// RopeStoreKv. A thread takes eight elements from the first half of a head and their partners in the second
// half, in 16-byte accesses if ALIGNED. A head's threads are adjacent lanes, which share its norm and its
// largest magnitude by shuffles. Bound by memory.

#include "kv_cache.h"
#include "reduce.h"

// The pairs that a thread takes.
EXPORT constexpr u32 ROPE_RUN = 8;

EXPORT struct RopeArguments {
    const CacheRow* rows;
    // [turn][pair] of (cosine, sine).
    const float* turns;
    const u16* qkv;
    // Null if heads have no norms.
    const float* query_gains;
    const float* key_gains;
    u16* queries;
    // It has no KV heads if `qkv` has only queries.
    CacheLayer cache;
    u32 heads;
    u32 qkv_stride;
    // The column of `qkv` where values start. It is the keys' own if they serve as values.
    u32 first_value;
    // The pairs that turn, filled up to a whole run with ones that turn by nothing.
    u32 turning_pairs;
    // A head has two to this power threads, of which the last few may have no elements.
    u32 lane_bits;
    float epsilon;
    u32 norms_values;
    u32 is_int8;
};

template <class Format, bool ALIGNED>
struct RopeStoreKv {
    static constexpr int RUN = ROPE_RUN;
    static constexpr Launch LAUNCH{128};
    using Arguments = RopeArguments;

    template <class T, int N>
    struct alignas(16) Run {
        T at[N];
    };

    // The first `count` of N elements, and then zeros.
    template <int N, class T>
    DEVICE static Run<T, N> load(const T* from, u32 count) {
        Run<T, N> run = {};
        if constexpr (ALIGNED) {
            if (count) run = *reinterpret_cast<const Run<T, N>*>(from);
        } else {
            UNROLL for (u32 i = 0; i < N; ++i) {
                if (i < count) run.at[i] = from[i];
            }
        }
        return run;
    }

    DEVICE static void store(u16* to, const float (&values)[RUN], u32 count) {
        if constexpr (ALIGNED) {
            Chunk pairs;
            UNROLL for (int i = 0; i < 4; ++i) pairs[i] = Format::pack(values[2 * i], values[2 * i + 1]);
            *reinterpret_cast<Chunk*>(to) = pairs;
        } else {
            UNROLL for (u32 i = 0; i < RUN; ++i) {
                if (i < count) to[i] = narrow<Format>(values[i]);
            }
        }
    }

    template <class Op, class T>
    DEVICE static T reduce_head(const Arguments& a, T value) {
        for (u32 bit = 0; bit < a.lane_bits; ++bit) value = Op::of(value, shuffle_xor(value, 1 << bit));
        return value;
    }

    // The head's largest magnitude over 127, rounded up. Compared as integers, a NaN is the largest.
    DEVICE static u16 int8_scale(const Arguments& a, const float (&x)[2][RUN]) {
        u32 largest = 0;
        UNROLL for (int i = 0; i < 2 * RUN; ++i) largest =
            max(largest, bits_of(x[i / RUN][i % RUN]) << 1 >> 1);
        float wanted = from_bits(reduce_head<Largest>(a, largest)) * (1.0f / 127);
        u16 scale = narrow<Format>(wanted);
        return scale + (Format::widen(scale) < wanted);
    }

    DEVICE static Chunk quantise(const float (&x)[2][RUN], u16 scale) {
        float inverse = arch::reciprocal(Format::widen(scale));
        Chunk codes = {};
        UNROLL for (int i = 0; i < 2 * RUN; ++i) {
            // Beside 2^23 a float counts in ones, so the sum rounds to the nearest code.
            u32 code = bits_of(fma(x[i / RUN][i % RUN], inverse, 0x1p23f + Int8Cache<Format>::ZERO)) & 0xff;
            codes[i / 4] |= code << Int8Cache<Format>::byte_of(i % 4) * 8;
        }
        return codes;
    }

    // `gains` are this thread's in the head's first half, or null for ones.
    DEVICE static void normalise(const Arguments& a, float (&x)[2][RUN], u32 size, const float* gains,
                                 u32 count) {
        float squares = 0;
        UNROLL for (int i = 0; i < 2 * RUN; ++i) squares =
            fma(x[i / RUN][i % RUN], x[i / RUN][i % RUN], squares);
        float scale = arch::rsqrt(fma(reduce_head<Sum>(a, squares), arch::reciprocal(size), a.epsilon));
        if (!gains && !a.norms_values) return;
        UNROLL for (int i = 0; i < 2 * RUN; ++i) x[i / RUN][i % RUN] *= scale;
        UNROLL for (int side = 0; side < 2 && gains; ++side) {
            auto run = load<RUN>(gains + side * (size / 2), count);
            UNROLL for (int i = 0; i < RUN; ++i) x[side][i] *= run.at[i];
        }
    }

    DEVICE static void rotate(float (&x)[2][RUN], const float* from) {
        auto turns = *reinterpret_cast<const Run<float, 2 * RUN>*>(from);
        UNROLL for (int i = 0; i < RUN; ++i) {
            float first = x[0][i], second = x[1][i], cos = turns.at[2 * i], sin = turns.at[2 * i + 1];
            x[0][i] = fma(first, cos, -second * sin);
            x[1][i] = fma(second, cos, first * sin);
        }
    }

    DEVICE static void run(const Arguments& a) {
        u32 index = arch::block_y() * LAUNCH.threads + arch::thread();
        u32 head = index >> a.lane_bits, pair = (index - (head << a.lane_bits)) * RUN;
        u32 kv_heads = a.cache.kv_heads;
        bool is_query = head < a.heads, is_value = head >= a.heads + kv_heads;
        u32 kv_head = head - a.heads - (is_value ? kv_heads : 0);
        Pages keys = a.cache.keys, values = a.cache.values;
        Pages pages{is_value ? values.first : keys.first, is_value ? values.block_chunks : keys.block_chunks,
                    is_value ? values.size : keys.size};
        u32 size = pages.size, half = size / 2;
        // Threads with no elements stay for the shuffles.
        u32 count = head < a.heads + 2 * kv_heads && pair < half ? min<u32>(half - pair, RUN) : 0;

        CacheRow row = a.rows[arch::block_x()];
        const u16* from = a.qkv + u64(arch::block_x()) * a.qkv_stride +
                          (is_value ? a.first_value + kv_head * size : head * size);
        float x[2][RUN];
        UNROLL for (int side = 0; side < 2; ++side) {
            auto run = load<RUN>(from + side * half + pair, count);
            UNROLL for (int i = 0; i < RUN; ++i) x[side][i] = Format::widen(run.at[i]);
        }
        // Asked for now, so that it comes while the turns do.
        u32 block = a.cache.block(row.table, row.position);

        if (a.query_gains) {
            normalise(a, x, size, is_value ? nullptr : (is_query ? a.query_gains : a.key_gains) + pair,
                      count);
        }
        if (!is_value && pair < a.turning_pairs)
            rotate(x, a.turns + 2 * (u64(row.turn) * a.turning_pairs + pair));
        UNROLL for (int i = 0; i < 2 * RUN; ++i) x[i / RUN][i % RUN] *= is_query ? row.query_scale : 1;
        u16 scale = a.is_int8 ? int8_scale(a, x) : 0;
        if (!count) return;

        u32 token = row.position % BLOCK_TOKENS;
        if (a.is_int8 && !is_query) {
            using Cache = Int8Cache<Format>;
            char* to = pages.page<Cache>(block, kv_head);
            *reinterpret_cast<Chunk*>(to + token * Cache::row_bytes(size) + 2 * pair) = quantise(x, scale);
            if (pair == 0) *reinterpret_cast<u16*>(to + Cache::scale_offset(size, token)) = scale;
            return;
        }
        u16* to = is_query
                      ? a.queries + u64(arch::block_x()) * stride_of(a.heads * size) + head * size
                      : reinterpret_cast<u16*>(pages.page<ModelCache<Format>>(block, kv_head)) + token * size;
        UNROLL for (int side = 0; side < 2; ++side) store(to + side * half + pair, x[side], count);
    }
};

#define DEFINE(suffix, Format)                                \
    KERNEL(rope_store_kv_##suffix, RopeStoreKv<Format, true>) \
    KERNEL(rope_store_kv_any_head_##suffix, RopeStoreKv<Format, false>)
FOR_EACH_FORMAT(DEFINE)
