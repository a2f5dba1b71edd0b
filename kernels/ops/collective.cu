// AllReduce and AllGather, over flat buffers in 16-byte chunks. The kernels that use mailboxes only ever
// write across a link, since a read would wait for a round trip. They are bound by the link's latency in
// decode, and by its bandwidth in prefill. The rest prepare and finish messages that NCCL or the host
// carries.
//
// A sum travels as eight 16-bit values to a chunk. Each term is rounded, the rank's own too, the terms are
// added in f32 in rank order, and the sum is rounded. So its bits depend on neither the rank nor the kernel.

#include "collective_mailbox.h"
#include "norm.h"

constexpr int THREADS = 256;

// The f32 values of a sum.
EXPORT struct Terms {
    Float4* values;
    // What they are multiplied by on the wire, and its reciprocal: powers of two.
    float scale;
    float unscale;
};

// The same, to and from their format on the wire.
template <class Format>
struct WireTerms : Terms {
    DEVICE Chunk load(u32 chunk) const {
        Float4 a = values[2 * u64(chunk)] * scale, b = values[2 * u64(chunk) + 1] * scale;
        return Chunk{Format::pack(a[0], a[1]), Format::pack(a[2], a[3]), Format::pack(b[0], b[1]),
                     Format::pack(b[2], b[3])};
    }

    DEVICE static Float4 widen(u32 first, u32 second) {
        return Float4{Format::widen(first), Format::widen(first >> 16), Format::widen(second),
                      Format::widen(second >> 16)};
    }

    DEVICE void store(u32 chunk, Chunk wire) const {
        values[2 * u64(chunk)] = widen(wire[0], wire[1]) * unscale;
        values[2 * u64(chunk) + 1] = widen(wire[2], wire[3]) * unscale;
    }

    template <class Receive>
    DEVICE Chunk sum(const Mailboxes& mail, u32 chunk, Receive receive) const {
        // This many terms are asked for before the first is used, so that their latencies overlap.
        constexpr u32 BATCH = 4;
        Chunk mine = load(chunk);
        Float4 a{}, b{};
        NO_UNROLL for (u32 first = 0; first < mail.ranks; first += BATCH) {
            Chunk terms[BATCH] = {};
            UNROLL for (u32 j = 0; j < BATCH; ++j) {
                if (first + j < mail.ranks && first + j != mail.rank) terms[j] = receive(first + j);
            }
            UNROLL for (u32 j = 0; j < BATCH; ++j) {
                Chunk term = first + j == mail.rank ? mine : terms[j];
                a += widen(term[0], term[1]);
                b += widen(term[2], term[3]);
            }
        }
        return Chunk{Format::pack(a[0], a[1]), Format::pack(a[2], a[3]), Format::pack(b[0], b[1]),
                     Format::pack(b[2], b[3])};
    }
};

// The result of a gather, in which each rank has `width` columns.
EXPORT struct Columns {
    float* out;
    u32 width;
    u32 out_width;

    // `chunk` counts through the padded rows of one rank's part.
    DEVICE void store(u32 rank, u32 chunk, Chunk bits) const {
        u32 row_chunks = stride_of(width) / 4, column = 4 * (chunk % row_chunks),
            first = rank * width + column;
        float* to = out + u64(chunk / row_chunks) * stride_of(out_width) + first;
        if (first % 4 == 0 && column + 4 <= width && first + 4 <= out_width) {
            *reinterpret_cast<Chunk*>(to) = bits;
        } else {
            UNROLL for (u32 j = 0; j < 4; ++j) {
                if (column + j < width && first + j < out_width) to[j] = from_bits(bits[j]);
            }
        }
    }
};

// How a message is dealt to the blocks. In a round, each sends at most `span` chunks to each rank.
EXPORT struct Deal {
    u32 chunks;
    u32 span;
    u32 blocks;
    u32 unused;
};

EXPORT struct SumArguments {
    Mailboxes mail;
    Terms terms;
    Deal deal;
};

// Sums a span from `first` on, short of `end`, in one round: every rank sends all of its terms to every
// other.
template <int BLOCK, class Format>
DEVICE void push(Post& post, const SumArguments& a, u32 first, u32 end) {
    WireTerms<Format> terms{a.terms};
    u32 count = min(a.deal.span, end - first);
    for (u32 i = arch::thread(); i < count; i += BLOCK) post.broadcast(i, terms.load(first + i));
    post.exchange();
    for (u32 i = arch::thread(); i < count; i += BLOCK) {
        auto term = [&](u32 r) { return post.receive_broadcast(r, i); };
        terms.store(first + i, terms.sum(a.mail, first + i, term));
    }
}

// Sums a span for each rank in two rounds, which move the least data: each rank is sent the terms of one
// span, and broadcasts their sums.
template <int BLOCK, class Format>
DEVICE void scatter(Post& post, const SumArguments& a, u32 first, u32 end) {
    WireTerms<Format> terms{a.terms};
    auto for_each_chunk = [&](u32 owner, auto visit) {
        u32 start = first + owner * a.deal.span, stop = min(start + a.deal.span, end);
        for (u32 i = arch::thread(); start + i < stop; i += BLOCK) visit(i, start + i);
    };
    post.for_each_other([&](u32 r) {
        Chunk* outbox = post.outbox(r);
        for_each_chunk(r, [&](u32 i, u32 chunk) { outbox[i] = terms.load(chunk); });
    });
    post.exchange();
    for_each_chunk(a.mail.rank, [&](u32 i, u32 chunk) {
        Chunk sum = terms.sum(a.mail, chunk, [&](u32 r) { return post.receive(r, i); });
        post.broadcast(i, sum);
        terms.store(chunk, sum);
    });
    post.exchange();
    post.for_each_other([&](u32 r) {
        for_each_chunk(r, [&](u32 i, u32 chunk) { terms.store(chunk, post.receive_broadcast(r, i)); });
    });
}

template <class Format, bool ONE_SHOT>
struct AllReduce {
    static constexpr Launch LAUNCH{THREADS};
    using Arguments = SumArguments;

    DEVICE static u32 turn_chunks(const Arguments& a) { return (ONE_SHOT ? 1 : a.mail.ranks) * a.deal.span; }

    template <int BLOCK>
    DEVICE static void take_turn(Post& post, const Arguments& a, u32 first, u32 end) {
        ONE_SHOT ? push<BLOCK, Format>(post, a, first, end) : scatter<BLOCK, Format>(post, a, first, end);
    }

    DEVICE static void run(const Arguments& a) {
        Post post(a.mail);
        u32 turn = turn_chunks(a);
        for (u32 first = arch::block_x() * turn; first < a.deal.chunks; first += a.deal.blocks * turn) {
            take_turn<THREADS>(post, a, first, a.deal.chunks);
        }
    }
};

EXPORT struct SumNormArguments {
    SumArguments sum;
    NormArguments norm;
    // The values of a second sum of the same size, or null.
    Float4* second;
};

// One or two sums and the norm that adds them to the residual stream, with the same bits as each apart. A
// block takes whole rows.
template <class Format, bool ONE_SHOT>
struct AllReduceNorm {
    using Reduce = AllReduce<Format, ONE_SHOT>;
    static constexpr Launch LAUNCH{AddRmsNorm<Format>::LAUNCH.threads, REDUCE_BYTES + sizeof(NormArguments)};
    using Arguments = SumNormArguments;

    DEVICE static void run(const Arguments& a) {
        // The norm's arguments wait here, since gfx90a has too few scalar registers for them and the sum's.
        const NormArguments* norm = shared<NormArguments>(REDUCE_BYTES);
        if (arch::thread() == 0) {
            UNROLL for (u32 i = 0; i < sizeof(NormArguments) / sizeof(u64); ++i) {
                shared<u64>(REDUCE_BYTES)[i] = reinterpret_cast<const u64*>(&a.norm)[i];
            }
        }
        Post post(a.sum.mail);
        u32 row_chunks = stride_of(a.norm.width) / 8, rows = a.sum.deal.chunks / row_chunks;
        u32 first_row = rows * arch::block_x() / a.sum.deal.blocks;
        u32 end_row = rows * (arch::block_x() + 1) / a.sum.deal.blocks, end = end_row * row_chunks;
        SumArguments sum = a.sum;
        NO_UNROLL for (u32 left = a.second ? 2 : 1; left > 0; --left) {
            for (u32 first = first_row * row_chunks; first < end; first += Reduce::turn_chunks(sum)) {
                Reduce::template take_turn<LAUNCH.threads>(post, sum, first, end);
            }
            sum.terms.values = a.second;
        }
        arch::barrier();
        for (u32 row = first_row; row < end_row; ++row) AddRmsNorm<Format>::run_row(*norm, row);
    }
};

EXPORT struct GatherPushArguments {
    Mailboxes mail;
    const Chunk* input;
    Columns columns;
    Deal deal;
};

struct AllGatherPush {
    static constexpr Launch LAUNCH{THREADS};
    using Arguments = GatherPushArguments;

    DEVICE static void run(const Arguments& a) {
        Post post(a.mail);
        const Deal& deal = a.deal;
        for (u32 first = arch::block_x() * deal.span; first < deal.chunks; first += deal.blocks * deal.span) {
            u32 count = min(deal.span, deal.chunks - first);
            for (u32 i = arch::thread(); i < count; i += THREADS) {
                Chunk mine = a.input[first + i];
                post.broadcast(i, mine);
                a.columns.store(a.mail.rank, first + i, mine);
            }
            post.exchange();
            for (u32 i = arch::thread(); i < count; i += THREADS) {
                post.for_each_other(
                    [&](u32 r) { a.columns.store(r, first + i, post.receive_broadcast(r, i)); });
            }
        }
    }
};

EXPORT struct ConvertArguments {
    Terms terms;
    Chunk* wire;
    u32 first;
    u32 count;
};

// Moves `count` chunks of a sum, from `first` on, to the start of `wire` or back. A thread takes one.
template <class Format, bool TO_WIRE>
struct AllReduceConvert {
    static constexpr Launch LAUNCH{THREADS};
    using Arguments = ConvertArguments;

    DEVICE static void run(const Arguments& a) {
        u32 i = arch::block_x() * THREADS + arch::thread();
        if (i >= a.count) return;
        WireTerms<Format> terms{a.terms};
        if (TO_WIRE) {
            a.wire[i] = terms.load(a.first + i);
        } else {
            terms.store(a.first + i, a.wire[i]);
        }
    }
};

EXPORT struct PlaceArguments {
    Columns columns;
    const Chunk* wire;
    u32 first;
    u32 count;
};

// `wire` holds `count` chunks from each rank in turn, and the grid's second dimension is the rank.
struct AllGatherPlace {
    static constexpr Launch LAUNCH{THREADS};
    using Arguments = PlaceArguments;

    DEVICE static void run(const Arguments& a) {
        u32 i = arch::block_x() * THREADS + arch::thread(), rank = arch::block_y();
        if (i < a.count) a.columns.store(rank, a.first + i, a.wire[rank * a.count + i]);
    }
};

KERNEL(all_gather_push, AllGatherPush)
KERNEL(all_gather_place, AllGatherPlace)

#define DEFINE(suffix, Format)                                             \
    KERNEL(all_reduce_push_##suffix, AllReduce<Format, true>)              \
    KERNEL(all_reduce_scatter_##suffix, AllReduce<Format, false>)          \
    KERNEL(all_reduce_push_norm_##suffix, AllReduceNorm<Format, true>)     \
    KERNEL(all_reduce_scatter_norm_##suffix, AllReduceNorm<Format, false>) \
    KERNEL(all_reduce_pack_##suffix, AllReduceConvert<Format, true>)       \
    KERNEL(all_reduce_unpack_##suffix, AllReduceConvert<Format, false>)
FOR_EACH_FORMAT(DEFINE)
