// GroupRmsNorm. A block takes one run of one row, which may start at any column, so a thread takes single
// elements. Bound by latency in decode, and by memory in prefill.

#include "reduce.h"

EXPORT struct GroupNormArguments {
    // The first run of the first row.
    void* values;
    const float* gain;
    u32 stride;
    u32 groups;
    u32 run_width;
    float epsilon;
};

template <class Format, class Element>
struct GroupRmsNorm {
    static constexpr Launch LAUNCH{256, REDUCE_BYTES};
    using Arguments = GroupNormArguments;

    DEVICE static float load(float element) { return element; }
    DEVICE static float load(u16 element) { return Format::widen(element); }
    DEVICE static void store(float& element, float value) { element = value; }
    DEVICE static void store(u16& element, float value) { element = narrow<Format>(value); }

    DEVICE static void run(const Arguments& a) {
        u32 row = arch::block_x() / a.groups, group = arch::block_x() % a.groups;
        Element* run = static_cast<Element*>(a.values) + u64(row) * a.stride + group * a.run_width;
        float squares = 0;
        for (u32 i = arch::thread(); i < a.run_width; i += LAUNCH.threads) {
            squares = fma(load(run[i]), load(run[i]), squares);
        }
        squares = reduce_block<Sum, LAUNCH.threads>(squares);
        float scale = arch::rsqrt(fma(squares, arch::reciprocal(a.run_width), a.epsilon));
        for (u32 i = arch::thread(); i < a.run_width; i += LAUNCH.threads) {
            store(run[i], load(run[i]) * scale * a.gain[i]);
        }
    }
};

KERNEL(group_rms_norm_full, GroupRmsNorm<arch::F16, float>)

#define DEFINE(suffix, Format) KERNEL(group_rms_norm_##suffix, GroupRmsNorm<Format, u16>)
FOR_EACH_FORMAT(DEFINE)
