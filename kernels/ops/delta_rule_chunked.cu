// DeltaRule for prompts, DELTA_CHUNK tokens at a time, on the matrix units.
//
// Take a chunk's unit queries Q and keys K and its values V, a row for each token, and the state S before it.
// Let g[i] be the decay from the chunk's start through token i, and B[i][j] be beta[j] times the decay after
// j through i, or zero if j > i. With * for a product of elements, the tokens' errors E, their results O and
// the next state are
//
//     T = inverse(I + (K K' * B below the diagonal))        E = T (V - g K S')
//     P = Q K' * B                                          O = g Q S' + P E
//                                                           S = g[last] S + (B[last] E)' K
//
// The left column does not need the state, so `prepare` does it for all chunks at once. `scan` walks each
// sequence's chunks, and `norm` finishes. Operands are f16 in either format, since it has three more bits
// than bf16 and every card packs it quickly. They are scaled by powers of two to near the top of its range.
// Sums and the state are f32.

#include "delta_rule_prepare.h"
#include "delta_rule_scan.h"

// A block takes one value head of one chunk, and a warp a token at a time. Bound by memory.
template <class Format>
struct NormChunks {
    static constexpr u32 WARPS = 8, PASSES = DELTA_CHUNK / WARPS;
    static constexpr Launch LAUNCH{WARPS * arch::LANES};
    using Arguments = DeltaArguments;
    using Norm = GatedNorm<Format, true>;

    DEVICE static void run(const Arguments& a) {
        DeltaChunk chunk = a.chunks[arch::block_x()];
        u32 head = arch::block_y();
        typename Norm::Floats gain = Norm::load(a, a.gain), results[PASSES];
        typename Norm::Halves z[PASSES];
        UNROLL for (u32 i = 0; i < PASSES; ++i) {
            u32 row = chunk.row + min(i * WARPS + arch::warp(), chunk.tokens - 1);
            results[i] = Norm::load(a, a.workspace.values + record_of(a, row, head) * DELTA_HEAD);
            z[i] = Norm::load_z(a, row, head);
        }
        UNROLL for (u32 i = 0; i < PASSES; ++i) {
            u32 token = i * WARPS + arch::warp();
            if (token < chunk.tokens) Norm::store(a, chunk.row + token, head, results[i], gain, z[i]);
        }
    }
};

KERNEL(delta_rule_scan, ScanChunks)

#define DEFINE(suffix, Format)                                 \
    KERNEL(delta_rule_prepare_##suffix, PrepareChunks<Format>) \
    KERNEL(delta_rule_norm_##suffix, NormChunks<Format>)
FOR_EACH_FORMAT(DEFINE)
