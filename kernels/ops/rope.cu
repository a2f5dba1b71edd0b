// RopeStoreKv. A thread takes eight elements from the first half of a head and their partners in the second
// half, in 16-byte accesses if ALIGNED. A head's threads are adjacent lanes, which share its norm and its
// largest magnitude by shuffles. Bound by memory.

#include "kv_cache.h"
#include "reduce.h"

EXPORT struct RopeArguments {
    const Row* rows;
    // [position][pair] of (cosine, sine).
    const float* turns;
    const u16* qkv;
    // Null if heads have no norms.
    const float* query_gains;
    const float* key_gains;
    u16* queries;
    char* keys;
    char* values;
    u32 heads;
    u32 kv_heads;
    u32 head_size;
    // A head has two to this power threads, of which the last few may have no elements.
    u32 lane_bits;
    float epsilon;
    u32 is_int8;
};

template <class Format, bool ALIGNED>
struct RopeStoreKv {
    static constexpr int RUN = 8;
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

    DEVICE static void run(const Arguments& a) {
        u32 half = a.head_size / 2, all_heads = a.heads + 2 * a.kv_heads;
        u32 index = arch::block_y() * LAUNCH.threads + arch::thread();
        u32 head = index >> a.lane_bits, pair = (index - (head << a.lane_bits)) * RUN;
        // Threads with no elements stay for the shuffles.
        u32 count = head < all_heads && pair < half ? min<u32>(half - pair, RUN) : 0;
        bool is_query = head < a.heads, is_value = head >= a.heads + a.kv_heads;

        Row row = a.rows[arch::block_x()];
        const u16* from =
            a.qkv + u64(arch::block_x()) * stride_of(all_heads * a.head_size) + head * a.head_size;
        float x[2][RUN];
        UNROLL for (int side = 0; side < 2; ++side) {
            auto run = load<RUN>(from + side * half + pair, count);
            UNROLL for (int i = 0; i < RUN; ++i) x[side][i] = Format::widen(run.at[i]);
        }

        if (a.query_gains) {
            float squares = 0;
            UNROLL for (int i = 0; i < 2 * RUN; ++i) squares =
                fma(x[i / RUN][i % RUN], x[i / RUN][i % RUN], squares);
            float scale =
                arch::rsqrt(fma(reduce_head<Sum>(a, squares), arch::reciprocal(a.head_size), a.epsilon));
            UNROLL for (int side = 0; side < 2 && !is_value; ++side) {
                auto gains = load<RUN>((is_query ? a.query_gains : a.key_gains) + side * half + pair, count);
                UNROLL for (int i = 0; i < RUN; ++i) x[side][i] = x[side][i] * scale * gains.at[i];
            }
        }
        if (!is_value) {
            auto turns = load<2 * RUN>(a.turns + 2 * (u64(row.position) * half + pair), 2 * count);
            UNROLL for (int i = 0; i < RUN; ++i) {
                float first = x[0][i], second = x[1][i], cos = turns.at[2 * i], sin = turns.at[2 * i + 1];
                x[0][i] = fma(first, cos, -second * sin);
                x[1][i] = fma(second, cos, first * sin);
            }
        }
        u16 scale = a.is_int8 ? int8_scale(a, x) : 0;
        if (!count) return;

        char* cache = is_value ? a.values : a.keys;
        u64 page = u64(row.block) * a.kv_heads + (head - a.heads - (is_value ? a.kv_heads : 0));
        u32 token = row.position % BLOCK_TOKENS;
        if (a.is_int8 && !is_query) {
            using Cache = Int8Cache<Format>;
            char* to = cache + page * Cache::page_bytes(a.head_size);
            *reinterpret_cast<Chunk*>(to + token * Cache::row_bytes(a.head_size) + 2 * pair) =
                quantise(x, scale);
            if (pair == 0) *reinterpret_cast<u16*>(to + Cache::scale_offset(a.head_size, token)) = scale;
            return;
        }
        u16* to = is_query ? a.queries + u64(arch::block_x()) * stride_of(a.heads * a.head_size) +
                                 head * a.head_size
                           : reinterpret_cast<u16*>(cache) + (page * BLOCK_TOKENS + token) * a.head_size;
        UNROLL for (int side = 0; side < 2; ++side) store(to + side * half + pair, x[side], count);
    }
};

#define DEFINE(suffix, Format)                                \
    KERNEL(rope_store_kv_##suffix, RopeStoreKv<Format, true>) \
    KERNEL(rope_store_kv_any_head_##suffix, RopeStoreKv<Format, false>)
FOR_EACH_FORMAT(DEFINE)
