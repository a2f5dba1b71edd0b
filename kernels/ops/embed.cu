// Embed. A block takes one row, four elements to a thread at a time. Bound by launch time or by memory.

#include "dense_layout.h"
#include "embed.h"

template <class Format>
struct Embed {
    static constexpr Launch LAUNCH{256};
    using Arguments = EmbedArguments;

    DEVICE static void run(const Arguments& a) {
        u32 quads = stride_of(a.width) / 4;
        const HalfChunk* row = a.table + 2 * dense_row_start(u64(a.token()), quads / 2);
        for (u32 i = arch::thread(); i < quads; i += LAUNCH.threads) {
            HalfChunk pairs = row[i / 2 * 2 * arch::DENSE_SLAB_ROWS + i % 2];
            a.out[u64(arch::block_x()) * quads + i] = widen_pairs<Format>(pairs[0], pairs[1]) * a.scale;
        }
    }
};

#define DEFINE(suffix, Format) KERNEL(embed_##suffix, Embed<Format>)
FOR_EACH_FORMAT(DEFINE)
