// Attention's plain form. A warp takes one head of one row, a key at a time, for any sizes of key and value.

#include "attention_softmax.h"

template <class Format, class Cache>
struct PlainAttention {
    // The head's sums. A lane touches only its own elements of them.
    static constexpr Launch LAUNCH{arch::LANES, MAX_HEAD * sizeof(float)};
    using Arguments = AttentionArguments;

    template <class Visit>
    DEVICE static void for_each_element(const Pages& pages, Visit visit) {
        for (u32 element = arch::lane(); element < pages.size; element += arch::LANES) visit(element);
    }

    DEVICE static void run(const Arguments& a) {
        const Pages &keys = a.cache.keys, &values = a.cache.values;
        CacheRow row = static_cast<const CacheRow*>(a.items)[arch::block_x()];
        u32 kv_head = arch::block_y() / a.group, member = arch::block_y() % a.group;
        const u16* query = a.queries + query_offset(a, keys.size, arch::block_x(), kv_head, member);
        float* sums = shared<float>(0);
        for_each_element(values, [&](u32 element) { sums[element] = 0; });

        Softmax softmax;
        NO_UNROLL for (u32 key = first_key_of(a, row.position); key <= row.position; ++key) {
            u32 block = a.cache.block(row.table, key);
            auto read = [&](const Pages& pages, u32 element) {
                return Cache::element(pages.page<Cache>(block, kv_head), pages.size, key % BLOCK_TOKENS,
                                      element);
            };
            float product = 0;
            for_each_element(keys, [&](u32 element) {
                product = fma(Format::widen(query[element]), read(keys, element), product);
            });
            product = reduce_warp<Sum>(product);
            Softmax::Blend blend =
                softmax.absorb({(a.cap_scale != 0 ? capped(a, product) : product) * a.scale, 1});
            for_each_element(
                values, [&](u32 element) { sums[element] = blend.of(sums[element], read(values, element)); });
        }
        float share = softmax.share(a, arch::block_y());
        u16* out = a.out + query_offset(a, values.size, arch::block_x(), kv_head, member);
        for_each_element(values, [&](u32 element) { out[element] = narrow<Format>(sums[element] * share); });
    }
};

#define DEFINE(suffix, Format)                                                   \
    KERNEL(attention_plain_##suffix, PlainAttention<Format, ModelCache<Format>>) \
    KERNEL(attention_plain_int8_##suffix, PlainAttention<Format, Int8Cache<Format>>)
FOR_EACH_FORMAT(DEFINE)
