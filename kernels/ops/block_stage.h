// Block-scaled weights' part of a stage of Linear's tile: [unit][column] of codes, and [half][column] of
// `Group`.
//
// Many lanes multiply by one column, so the thread that copies it also makes its groups, and joins six-bit
// codes into bytes, between their arrival and the barrier.
#pragma once

#include "block_weights.h"
#include "linear_stages.h"

template <class Format, class Codes, int COLUMNS, int THREADS, int ACROSS>
struct WeightStage<BlockWeights<Format, Codes>, COLUMNS, THREADS, ACROSS> {
    using Weights = BlockWeights<Format, Codes>;
    using Group = typename Weights::Group;
    // The slots in a word of the stage, and a column's chunks.
    static constexpr int SLOTS = Weights::PIECES / Weights::CHUNKS, UNITS = STEP_CHUNKS / SLOTS;
    static constexpr int COPIES = (COLUMNS - 1) / THREADS + 1, WORDS = Weights::STREAMS;
    static constexpr int UNIT_BYTES = COLUMNS * sizeof(Chunk), GROUPS = UNITS * UNIT_BYTES;
    // Where asynchronous copies leave the factors and scales.
    static constexpr int LANDING = GROUPS + 2 * COLUMNS * sizeof(Group);
    static constexpr int BYTES =
        LANDING + (arch::COPIES_ARE_ASYNCHRONOUS ? WORDS * COLUMNS * sizeof(u32) : 0);

    // Joining is enough work that a thread with no column of its own takes half of another's.
    static constexpr bool SHARES =
        Weights::CHUNKS == 2 && THREADS == 2 * COLUMNS && !arch::COPIES_ARE_ASYNCHRONOUS;

    u32 sources[COPIES], streams[COPIES][WORDS];
    arch::Copies<UNITS> codes[COPIES];
    arch::Copies<WORDS, u32> words[COPIES];
    u32 zero;
    // Of the step that is being multiplied.
    u32 kept[ACROSS][arch::LANE_ROWS][2];

    DEVICE static u32 column_of(int copy) {
        return SHARES ? arch::thread() % COLUMNS : copy * THREADS + arch::thread();
    }

    template <class Visit>
    DEVICE static void for_each_copy(u32 stage, Visit visit) {
        UNROLL for (int i = 0; i < COPIES; ++i) {
            u32 column = column_of(i);
            if ((i + 1) * THREADS > COLUMNS && column >= COLUMNS) continue;
            visit(
                i, column,
                [=](int unit) {
                    return TilePlace{stage + column * u32(sizeof(Chunk)) + unit * UNIT_BYTES, column};
                },
                [=](int word) {
                    return TilePlace{stage + LANDING + (word * COLUMNS + column) * u32(sizeof(u32)), column};
                });
        }
    }

    // A lane's groups in one tile lie together.
    struct alignas(arch::LANE_ROWS * sizeof(Group)) LaneGroups {
        Group rows[arch::LANE_ROWS];
    };

    DEVICE static u32 place_of(u32 column) {
        constexpr u32 APART = 16 / arch::LANE_ROWS;
        return column / 16 * 16 + column % APART * arch::LANE_ROWS + column % 16 / APART;
    }

    // Adding the stage last leaves one instruction for each access, since the rest is the same in every step.
    template <class T>
    DEVICE static T* at(u32 index, u32 stage, int offset) {
        return reinterpret_cast<T*>(reinterpret_cast<char*>(shared<T>(0) + index) + stage + offset);
    }

    template <class T, int N>
    DEVICE static T arrived(const arch::Copies<N, T>& copies, const T* first, int index) {
        if constexpr (arch::COPIES_ARE_ASYNCHRONOUS) {
            return first[index * COLUMNS];
        } else {
            return copies.held[index];
        }
    }

    template <class RowOf>
    DEVICE WeightStage(const LinearArguments& a, RowOf row_of) : zero(a.blocks.code_zero) {
        UNROLL for (int i = 0; i < COPIES; ++i) {
            u32 start = Weights::row_start(a, row_of(min<u32>(column_of(i), COLUMNS - 1)));
            UNROLL for (int s = 0; s < WORDS; ++s) streams[i][s] = Weights::stream_start(a, start, s);
            sources[i] = Weights::code_start(start);
        }
    }

    DEVICE void start(const LinearArguments& a, u32 step, u32 stage) {
        for_each_copy(stage, [&](int i, u32, auto codes_to, auto words_to) {
            codes[i].start(codes_to, [&](int chunk) {
                return Weights::PIECES == 2
                           ? Weights::codes_of(a, sources[i], 2 * step, 0) + chunk * SLAB_ROWS
                           : Weights::codes_of(a, sources[i], step, chunk);
            });
            words[i].start(words_to, [&](int s) { return Weights::word_of(a, streams[i][s], s, {step}); });
        });
    }

    DEVICE void store(const LinearArguments& a, u32 step, u32 stage) {
        for_each_copy(stage, [&](int i, u32 column, auto codes_to, auto) {
            Chunk loaded[Weights::CHUNKS], *units = at<Chunk>(column, stage, 0);
            if constexpr (Weights::CHUNKS == 1) {
                codes[i].store(codes_to);
            } else {
                UNROLL for (int c = 0; c < 2; ++c) loaded[c] = arrived(codes[i], units, c);
            }
            const u32* landed = at<u32>(column, stage, LANDING);
            typename Weights::Words own{arrived(words[i], landed, 0), arrived(words[i], landed, WORDS - 1)};
            UNROLL for (int h = 0; h < (SHARES ? 1 : 2); ++h) {
                u32 half = SHARES ? arch::thread() / COLUMNS : h;
                if constexpr (Weights::CHUNKS == 2 && arch::COPIES_ARE_ASYNCHRONOUS) {
                    units[half * COLUMNS] = Weights::join(loaded, step, half);
                } else if constexpr (Weights::CHUNKS == 2) {
                    arch::store_chunk(codes_to(half), Weights::join(loaded, step, half));
                }
                at<Group>(place_of(column), stage, GROUPS)[half * COLUMNS] =
                    Weights::group(a, own, {0, step}, half);
            }
        });
    }

    DEVICE arch::Operand right(u32 stage, u32 warp_column, int n, int half) {
        u32 column = warp_column + 16 * n, pairs[arch::LANE_ROWS][2];
        int unit = 2 * half / SLOTS, slot = 2 * half % SLOTS;
        if (slot == 0 && n % 2 == 0) {
            arch::load_two_tiles_of_words(stage + unit * UNIT_BYTES + column * sizeof(Chunk), 16 / SLOTS,
                                          kept + n);
        }
        LaneGroups groups = *at<LaneGroups>(warp_column / arch::LANE_ROWS + arch::tile_row(0), stage,
                                            GROUPS + (half * COLUMNS + 16 * n) * sizeof(Group));
        UNROLL for (int r = 0; r < arch::LANE_ROWS; ++r) {
            UNROLL for (int c = 0; c < 2; ++c) {
                pairs[r][c] = groups.rows[r].pair(kept[n][r][c], slot + c * arch::PAIR_STRIDE / 8, zero);
            }
        }
        return arch::right_from_pairs(pairs);
    }
};
