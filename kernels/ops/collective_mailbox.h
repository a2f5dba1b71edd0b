// How blocks on different ranks hand each other chunks. Every rank has a mailbox that the others can write:
// in its own card's memory, or in the host's. Every rank launches the same grid, and a block deals only with
// the blocks of its own number, in rounds: write, `exchange`, read.
//
// A mailbox starts with a flag for each block and sender, which holds the last round that the sender has
// written. Then come the slots, by block, parity of the round, and sender. Two parities are enough: a rank
// writes round n + 2 only after the others' flags of n + 1, which they set once they have read round n.
#pragma once

#include "../arch/peers.h"
#include "kernel.h"

EXPORT constexpr u32 MAX_BLOCKS = 64;
// A block's flags have a cache line to themselves, which has room for 32 ranks.
EXPORT constexpr u32 FLAG_STRIDE = 32;
constexpr u32 FLAG_CHUNKS = MAX_BLOCKS * FLAG_STRIDE / 4;

EXPORT struct Mailboxes {
    // Every rank's mailbox.
    Chunk* const* boxes;
    Chunk* own;
    // Where broadcasts are read: `own`, or on the host one mailbox for all, so that one copy serves them all.
    Chunk* board;
    // How many rounds each of this rank's blocks has had. It is not an argument, so that graphs can replay.
    u32* rounds;
    // Zero until a wait is given up, and then no later one lasts. A block that has waited too long sets it to
    // one more than the rank that it waited for, and the host sets it when another rank has failed.
    u32* stop;
    u64 patience_ns;
    u32 rank;
    u32 ranks;
    u32 slot_chunks;
    u32 on_host;
};

class Post {
  public:
    DEVICE explicit Post(const Mailboxes& mail)
        : mail(mail),
          partner(mail.boxes[min(arch::thread(), mail.ranks - 1)]),
          round(mail.rounds[arch::block_x()]) {}

    // Each rank starts with its successor, so that no one link is wanted by all at once.
    template <class Visit>
    DEVICE void for_each_other(Visit visit) const {
        NO_UNROLL for (u32 r = mail.rank + 1; r < mail.rank + mail.ranks; ++r)
            visit(r < mail.ranks ? r : r - mail.ranks);
    }

    // This round's slot for what one rank is sent.
    DEVICE Chunk* outbox(u32 to) const { return mail.boxes[to] + slot(round + 1, mail.rank); }

    // This round's slots for what all ranks are sent.
    template <class Visit>
    DEVICE void for_each_outbox(Visit visit) const {
        if (mail.on_host) {
            visit(mail.board + slot(round + 1, mail.rank));
        } else {
            for_each_other([&](u32 r) { visit(outbox(r)); });
        }
    }

    DEVICE void broadcast(u32 i, Chunk chunk) const {
        for_each_outbox([&](Chunk* outbox) { outbox[i] = chunk; });
    }

    // Ends this block's writes of a round, and waits for those of the other ranks: a thread for each.
    DEVICE void exchange() {
        ++round;
        arch::barrier_before_release();
        u32 other = arch::thread(), flags = arch::block_x() * FLAG_STRIDE;
        if (other == mail.rank) {
            mail.rounds[arch::block_x()] = round;
        } else if (other < mail.ranks) {
            arch::store_release(reinterpret_cast<u32*>(partner) + flags + mail.rank, round);
            await(reinterpret_cast<u32*>(mail.own) + flags + other, other);
        }
        arch::barrier();
    }

    DEVICE Chunk receive(u32 from, u32 i) const {
        return arch::load_delivered(mail.own + slot(round, from) + i);
    }

    template <class Unit = Chunk>
    DEVICE Unit receive_broadcast(u32 from, u32 i) const {
        return arch::load_delivered(reinterpret_cast<const Unit*>(mail.board + slot(round, from)) + i);
    }

  private:
    DEVICE u32 slot(u32 of_round, u32 sender) const {
        return FLAG_CHUNKS + ((2 * arch::block_x() + of_round % 2) * mail.ranks + sender) * mail.slot_chunks;
    }

    // After a wait that was given up the launch goes on with stale chunks, and the host discards its step.
    DEVICE void await(const u32* flag, u32 sender) const {
        constexpr u32 EAGER_POLLS = 32;
        u64 start = 0;
        // Rounds wrap around, and the clock may be set back, so both differences are signed.
        NO_UNROLL for (u32 polls = 1; int(arch::load_acquire(flag) - round) < 0; ++polls) {
            if (polls % EAGER_POLLS != 0) continue;
            if (arch::load_acquire(mail.stop) != 0) return;
            u64 now = arch::nanoseconds();
            if (start == 0) start = now;
            if ((long long)(now - start) > (long long)mail.patience_ns) {
                return arch::store_release(mail.stop, 1 + sender);
            }
            arch::pause();
        }
    }

    const Mailboxes& mail;
    // The mailbox of the rank that has this thread's number.
    Chunk* partner;
    u32 round;
};
