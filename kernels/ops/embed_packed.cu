// Embed from a quantised table, which is laid out for Linear since it is often the output head too. A block
// takes one row, a unit to a thread at a time. Bound by launch time.

#include "block_weights.h"
#include "embed.h"

EXPORT struct PackedEmbedArguments {
    EmbedArguments embed;
    // Only the weight and its layout count.
    LinearArguments table;
};

template <class Format, class Weights>
struct PackedEmbed {
    static constexpr Launch LAUNCH{256};
    using Arguments = PackedEmbedArguments;

    DEVICE static void run(const Arguments& arguments) {
        const auto& [a, table] = arguments;
        u32 token = a.token(), quads = stride_of(a.width) / 4;
        float row_scale = 1;
        if constexpr (HasRowScales<Weights>) row_scale = Weights::row_scale(table, token);
        for (u32 i = arch::thread(); 2 * Weights::PIECES * i < quads; i += LAUNCH.threads) {
            auto unit = Weights::load_unit(table, Weights::row_start(table, token), i, 0);
            UNROLL for (int q = 0; q < 2 * Weights::PIECES; ++q) {
                Chunk pairs = Weights::piece(table, unit, q / 2);
                Float4 values =
                    widen_pairs<Format>(arch::in_lane(pairs[q % 2 * 2]), arch::in_lane(pairs[q % 2 * 2 + 1]));
                u32 quad = 2 * Weights::PIECES * i + q;
                // The table's padding need not be zero.
                UNROLL for (int c = 0; c < 4; ++c) {
                    values[c] = 4 * quad + c < a.width ? values[c] * row_scale * a.scale : 0.0f;
                }
                a.out[u64(arch::block_x()) * quads + quad] = values;
            }
        }
    }
};

#define DEFINE(suffix, Format)                                                 \
    KERNEL(embed_int4_##suffix, PackedEmbed<Format, PackedWeights<Format, 4>>) \
    KERNEL(embed_int8_##suffix, PackedEmbed<Format, PackedWeights<Format, 8>>)
FOR_EACH_FORMAT(DEFINE)

// These layouts are the same in either format, and f16 rounds them less.
KERNEL(embed_fp8, PackedEmbed<arch::F16, Fp8Weights<arch::F16>>)
KERNEL(embed_fp4, PackedEmbed<arch::F16, Fp4Weights<arch::F16>>)
KERNEL(embed_q4, PackedEmbed<arch::F16, IntegerBlocks<arch::F16, 4>>)
KERNEL(embed_q6, PackedEmbed<arch::F16, IntegerBlocks<arch::F16, 6>>)
KERNEL(embed_q8, PackedEmbed<arch::F16, IntegerBlocks<arch::F16, 8>>)
