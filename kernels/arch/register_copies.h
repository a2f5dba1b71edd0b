// `Copies` for cards with no asynchronous copy: a tile waits in registers while the one before it is
// multiplied. Only one tile can be under way, so pipelines built on this have two stages.
#pragma once

#include "types.h"

namespace arch {

DEVICE void store_chunk(TilePlace to, Chunk chunk);

constexpr bool COPIES_ARE_ASYNCHRONOUS = false;

template <int N, class T = Chunk>
struct Copies {
    T held[N];

    template <class To, class From>
    DEVICE void start(To, From from) {
        UNROLL for (int i = 0; i < N; ++i) held[i] = *from(i);
    }

    DEVICE static void commit() {}

    template <int PENDING>
    DEVICE static void wait() {
        static_assert(PENDING == 0, "registers hold one tile");
    }

    template <class To>
    DEVICE void store(To to) {
        UNROLL for (int i = 0; i < N; ++i) {
            if constexpr (sizeof(T) == sizeof(Chunk)) {
                store_chunk(to(i), held[i]);
            } else {
                *shared<T>(to(i).offset) = held[i];
            }
        }
    }

    template <int PENDING, class To>
    DEVICE void finish(To to) {
        wait<PENDING>();
        store(to);
    }
};

}  // namespace arch
