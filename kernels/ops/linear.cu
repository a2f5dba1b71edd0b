// Linear over 16-bit weights.

#include "linear_kernels.h"

// The epilogue of a product that a vendor's library has left in `partials`, row-major and with the gate's
// columns before up's. `columns` is a multiple of four, and a thread takes that many. Bound by memory.
template <class Format>
struct FinishLinear {
    static constexpr Launch LAUNCH{256, 0, 1, 1024};
    using Arguments = LinearArguments;

    DEVICE static void run(const Arguments& a) {
        u32 quad = arch::block_y() * LAUNCH.threads + arch::thread(), quads = a.columns / 4;
        if (quad >= quads) return;
        const Float4* sums = a.partials + u64(arch::block_x()) * (quads << a.gated) + quad;
        Float4 sum = sums[0], up = a.gated ? sums[quads] : sum, values;
        UNROLL for (int c = 0; c < 4; ++c) values[c] = apply_epilogue(a, sum[c], up[c], 4 * quad + c);
        u64 place = u64(arch::block_x()) * (stride_of(a.columns) / 4) + quad;
        if (a.out_is_f32) {
            static_cast<Float4*>(a.out)[place] = values;
        } else {
            static_cast<HalfChunk*>(a.out)[place] =
                HalfChunk{Format::pack(values[0], values[1]), Format::pack(values[2], values[3])};
        }
    }
};

#define DEFINE(suffix, Format)                   \
    LINEAR_KERNELS(suffix, Format, DenseWeights) \
    KERNEL(linear_finish_##suffix, FinishLinear<Format>)
FOR_EACH_FORMAT(DEFINE)
