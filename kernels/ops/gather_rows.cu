// GatherRows. A block takes one row, in chunks. Bound by launch time or by memory.

#include "step.h"

EXPORT struct GatherRowsArguments {
    const Output* outputs;
    const Chunk* input;
    Chunk* out;
    u32 row_chunks;
    u32 unused;
};

struct GatherRows {
    static constexpr Launch LAUNCH{256};
    using Arguments = GatherRowsArguments;

    DEVICE static void run(const Arguments& a) {
        const Chunk* from = a.input + u64(a.outputs[arch::block_x()].row) * a.row_chunks;
        Chunk* to = a.out + u64(arch::block_x()) * a.row_chunks;
        for (u32 i = arch::thread(); i < a.row_chunks; i += LAUNCH.threads) to[i] = from[i];
    }
};

KERNEL(gather_rows, GatherRows)
