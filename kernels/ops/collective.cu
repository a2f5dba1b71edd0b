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

// The values of a sum. They are stored in f32, or if NARROW as they travel.
EXPORT struct Terms {
    void* values;
    // What f32 values are multiplied by on the wire, and its reciprocal: powers of two.
    float scale;
    float unscale;
};

// Adds every rank's pairs of 16-bit terms. `receive` gives another rank's.
template <class Format, class Pairs, class Receive>
DEVICE Pairs add_ranks(const Mailboxes& mail, Pairs mine, Receive receive) {
    // This many ranks' terms are asked for before the first is used, so that their latencies overlap.
    constexpr u32 BATCH = 4, PAIRS = sizeof(Pairs) / sizeof(u32);
    float low[PAIRS] = {}, high[PAIRS] = {};
    NO_UNROLL for (u32 first = 0; first < mail.ranks; first += BATCH) {
        Pairs terms[BATCH] = {};
        UNROLL for (u32 j = 0; j < BATCH; ++j) {
            if (first + j < mail.ranks && first + j != mail.rank) terms[j] = receive(first + j);
        }
        UNROLL for (u32 j = 0; j < BATCH; ++j) {
            if (first + j >= mail.ranks) continue;
            UNROLL for (u32 p = 0; p < PAIRS; ++p) {
                u32 own = mine[p], other = terms[j][p], pair = first + j == mail.rank ? own : other;
                low[p] += Format::widen(pair);
                high[p] += Format::widen(pair >> 16);
            }
        }
    }
    UNROLL for (u32 p = 0; p < PAIRS; ++p) mine[p] = Format::pack(low[p], high[p]);
    return mine;
}

// A sum's values, to and from their format on the wire.
template <class Format, bool NARROW>
struct WireTerms : Terms {
    DEVICE HalfChunk load_quad(u64 quad) const {
        if (NARROW) return static_cast<HalfChunk*>(values)[quad];
        return pack_quad<Format>(static_cast<Float4*>(values)[quad] * scale);
    }
    DEVICE Float4 widen(u32 first, u32 second) const {
        return widen_quad<Format>(HalfChunk{first, second}) * unscale;
    }

    DEVICE Chunk load(u32 chunk) const {
        if (NARROW) return static_cast<Chunk*>(values)[chunk];
        HalfChunk a = load_quad(2 * u64(chunk)), b = load_quad(2 * u64(chunk) + 1);
        return Chunk{a[0], a[1], b[0], b[1]};
    }

    DEVICE void store(u32 chunk, Chunk wire) const {
        if (NARROW) {
            static_cast<Chunk*>(values)[chunk] = wire;
        } else {
            static_cast<Float4*>(values)[2 * u64(chunk)] = widen(wire[0], wire[1]);
            static_cast<Float4*>(values)[2 * u64(chunk) + 1] = widen(wire[2], wire[3]);
        }
    }

    template <class Receive>
    DEVICE Chunk sum(const Mailboxes& mail, u32 chunk, Receive receive) const {
        return add_ranks<Format>(mail, load(chunk), receive);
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
template <int BLOCK, class Format, bool NARROW>
DEVICE void push(Post& post, const SumArguments& a, u32 first, u32 end) {
    WireTerms<Format, NARROW> terms{a.terms};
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
template <int BLOCK, class Format, bool NARROW>
DEVICE void scatter(Post& post, const SumArguments& a, u32 first, u32 end) {
    WireTerms<Format, NARROW> terms{a.terms};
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

template <class Format, bool NARROW, bool ONE_SHOT>
struct AllReduce {
    static constexpr Launch LAUNCH{THREADS};
    using Arguments = SumArguments;

    DEVICE static u32 turn_chunks(const Arguments& a) { return (ONE_SHOT ? 1 : a.mail.ranks) * a.deal.span; }

    template <int BLOCK>
    DEVICE static void take_turn(Post& post, const Arguments& a, u32 first, u32 end) {
        ONE_SHOT ? push<BLOCK, Format, NARROW>(post, a, first, end)
                 : scatter<BLOCK, Format, NARROW>(post, a, first, end);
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
    // The values of a second sum of the same size, or null. Neither is then narrow.
    Float4* second;
};

// One or two sums and the norm that adds them to the residual stream, with the same bits as each apart. A
// block takes whole rows.
template <class Format, bool NARROW, bool ONE_SHOT>
struct AllReduceNorm {
    using Reduce = AllReduce<Format, NARROW, ONE_SHOT>;
    using Norm = AddRmsNorm<Format, NARROW>;
    static constexpr Launch LAUNCH{Norm::LAUNCH.threads, REDUCE_BYTES + sizeof(NormArguments)};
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
        NO_UNROLL for (u32 left = !NARROW && a.second ? 2 : 1; left > 0; --left) {
            for (u32 first = first_row * row_chunks; first < end; first += Reduce::turn_chunks(sum)) {
                Reduce::template take_turn<LAUNCH.threads>(post, sum, first, end);
            }
            sum.terms.values = a.second;
        }
        arch::barrier();
        for (u32 row = first_row; row < end_row; ++row) Norm::run_row(*norm, row);
    }
};

EXPORT constexpr u32 MAX_ROW_WIDTH = 8192;

// The one-round form again, with the same messages and bits, for a norm that has only a gain and any gather.
// A block takes one row, which has no padding and fits a slot. It asks for its terms, the stream and the
// gains at once and keeps them in registers, so after the exchange it waits for nothing but the other ranks'
// terms.
template <class Format, bool NARROW>
struct AllReduceRowNorm {
    using Norm = AddRmsNorm<Format, NARROW>;
    static constexpr Launch LAUNCH = Norm::LAUNCH;
    using Arguments = SumNormArguments;
    static constexpr u32 QUADS = MAX_ROW_WIDTH / 4 / LAUNCH.threads;

    struct Pairs {
        u32 words[2 * QUADS];

        DEVICE u32& operator[](u32 p) { return words[p]; }
        DEVICE void set(u32 j, HalfChunk quad) { words[2 * j] = quad[0], words[2 * j + 1] = quad[1]; }
    };

    DEVICE static void run(const Arguments& a) {
        Post post(a.sum.mail);
        WireTerms<Format, NARROW> terms{a.sum.terms};
        const NormArguments& n = a.norm;
        u32 quads = n.width / 4, row = arch::block_x() * quads;
        // A thread has the quads that the norm gives it, so that it adds the same squares.
        auto for_each_quad = [&](auto visit) {
            UNROLL for (u32 j = 0; j < QUADS; ++j) {
                if (u32 i = j * LAUNCH.threads + arch::thread(); i < quads) visit(j, i);
            }
        };
        // Past the end the last quad is loaded again, so that no branch comes between the loads.
        auto for_each_load = [&](auto visit) {
            UNROLL for (u32 j = 0; j < QUADS; ++j)
                visit(j, min(j * LAUNCH.threads + arch::thread(), quads - 1));
        };

        Float4 stream[QUADS], gains[QUADS];
        Pairs mine;
        for_each_load([&](u32 j, u32 i) { stream[j] = n.residual[row + i], gains[j] = n.gain[i]; });
        for_each_load([&](u32 j, u32 i) { mine.set(j, terms.load_quad(row + i)); });
        post.for_each_outbox([&](Chunk* outbox) {
            for_each_quad([&](u32 j, u32 i) {
                reinterpret_cast<HalfChunk*>(outbox)[i] = HalfChunk{mine[2 * j], mine[2 * j + 1]};
            });
        });
        post.exchange();

        Pairs sums = add_ranks<Format>(a.sum.mail, mine, [&](u32 r) {
            Pairs theirs{};
            for_each_quad([&](u32 j, u32 i) { theirs.set(j, post.receive_broadcast<HalfChunk>(r, i)); });
            return theirs;
        });
        float squares = 0;
        for_each_quad([&](u32 j, u32 i) {
            stream[j] += terms.widen(sums[2 * j], sums[2 * j + 1]);
            n.residual[row + i] = stream[j];
            squares = Norm::add_squares(stream[j], squares);
        });
        float scale = Norm::norm_scale(n, squares, n.epsilon) * n.out_scale;
        for_each_quad(
            [&](u32 j, u32 i) { n.out[row + i] = pack_quad<Format>(stream[j] * scale * gains[j]); });
        Norm::gather_row(n, arch::block_x());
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
        WireTerms<Format, false> terms{a.terms};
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

#define SUM_KERNELS(suffix, ...)                                                \
    KERNEL(all_reduce_push_##suffix, AllReduce<__VA_ARGS__, true>)              \
    KERNEL(all_reduce_scatter_##suffix, AllReduce<__VA_ARGS__, false>)          \
    KERNEL(all_reduce_push_norm_##suffix, AllReduceNorm<__VA_ARGS__, true>)     \
    KERNEL(all_reduce_scatter_norm_##suffix, AllReduceNorm<__VA_ARGS__, false>) \
    KERNEL(all_reduce_push_row_##suffix, AllReduceRowNorm<__VA_ARGS__>)

#define DEFINE(suffix, Format)                                       \
    SUM_KERNELS(suffix, Format, false)                               \
    SUM_KERNELS(narrow_##suffix, Format, true)                       \
    KERNEL(all_reduce_pack_##suffix, AllReduceConvert<Format, true>) \
    KERNEL(all_reduce_unpack_##suffix, AllReduceConvert<Format, false>)
FOR_EACH_FORMAT(DEFINE)
