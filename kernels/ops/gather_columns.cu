// GatherColumns by itself. A block takes part of one row. Bound by launch time or by memory.

#include "columns.h"

EXPORT struct GatherColumnsArguments {
    Gather gather;
    const u16* input;
    u32 input_stride;
    u32 unused;
};

// A thread makes two 16-bit elements.
struct GatherColumns {
    static constexpr Launch LAUNCH{256, 0, 1, 512};
    using Arguments = GatherColumnsArguments;

    DEVICE static void run(const Arguments& a) {
        u32 row = arch::block_x(), pair = arch::block_y() * LAUNCH.threads + arch::thread();
        if (pair < a.gather.out_pairs) a.gather.make_pair(a.input + u64(row) * a.input_stride, row, pair);
    }
};

KERNEL(gather_columns, GatherColumns)
