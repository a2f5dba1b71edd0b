// The part of the chunked delta rule that goes from one chunk to the next. delta_rule_chunked.cu has the
// algebra.
//
// Values do not mix, so a warp takes 16 of one head's through a whole sequence, with their 16 x 128 of the
// state in its sums. Every product is transposed, which makes one's result the next one's left operand, and
// nothing passes between warps. A block has a warp for each matrix unit of a multiprocessor, and they share
// the chunk's Q, K, T and P, which load while the chunk before is multiplied. Bound by one warp's 54 products
// for each chunk.
#pragma once

#include "delta_rule_prepare.h"

struct ScanChunks {
    static constexpr u32 WARPS = 4, THREADS = WARPS * arch::LANES, VALUES = 16 * WARPS;
    static constexpr u32 LANE_ROWS = arch::LANE_ROWS, KEY_TILES = DELTA_HEAD / 16, TILES = DELTA_CHUNK / 16;
    // A token's row of T and then of P.
    using MixRows = PaddedRows<2 * DELTA_CHUNK / 8>;
    // Cards that copy through registers hold the next chunk there, which leaves room for a second block.
    static constexpr u32 STAGES = arch::COPIES_ARE_ASYNCHRONOUS ? 2 : 1;
    // Within a stage.
    static constexpr u32 MIXES = UnitRows::BYTES, FACTORS = MIXES + MixRows::BYTES;
    static constexpr u32 STAGE = FACTORS + DELTA_CHUNK * sizeof(Float2);
    static constexpr Launch LAUNCH{THREADS, STAGES* STAGE, DELTA_CHUNK, VALUES, TUNED};
    using Arguments = DeltaArguments;
    using Matrix = arch::Sums[KEY_TILES];
    using Tokens = arch::Sums[TILES];
    using ByValue = Run<float, LANE_ROWS>;

    // For an index within one chunk. Its bytes fit 32 bits, which spares each access the arithmetic of 64.
    template <class T>
    DEVICE static T* plus(T* first, u32 index) {
        return (T*)((char*)first + index * u32(sizeof(T)));
    }

    // One of a chunk's two tiles, on its way to shared memory.
    template <class Layout>
    struct Tile {
        static constexpr u32 DOWN = THREADS / Layout::ROW_CHUNKS;
        arch::Copies<DELTA_CHUNK / DOWN> copies;

        DEVICE static u32 token(int i) { return i * DOWN + arch::thread() / Layout::ROW_CHUNKS; }
        DEVICE static u32 column() { return arch::thread() % Layout::ROW_CHUNKS; }

        DEVICE static auto into(u32 tile) {
            return [=](int i) { return TilePlace{tile + Layout::offset(token(i), column()), token(i)}; };
        }

        // Tokens past `last` repeat it. `heads` rows of `first` belong to each token.
        DEVICE void start(u32 tile, const Chunk* first, u32 heads, u32 last) {
            auto from = [&](int i) {
                return plus(first, min(token(i), last) * heads * Layout::ROW_CHUNKS + column());
            };
            copies.start(into(tile), from);
            copies.commit();
        }

        DEVICE void finish(u32 tile) { copies.template finish<0>(into(tile)); }
    };

    // The first of this lane's values. Its rows of a tile stand for adjacent ones, so that they move in one
    // access.
    DEVICE static u32 value() {
        return arch::block_z() * VALUES + 16 * arch::warp() + LANE_ROWS * arch::tile_row(0);
    }

    DEVICE static u32 token_of(u32 tile, u32 column) { return 16 * tile + arch::tile_column(column); }

    // Visits this lane's tokens of a chunk, with their tile and their column in it.
    template <class Visit>
    DEVICE static void for_each_token(Visit visit) {
        UNROLL for (u32 i = 0; i < 4 * TILES; ++i) visit(token_of(i / 4, i % 4), i / 4, i % 4);
    }

    // Visits this lane's pairs of keys in a stored state, with their tile, row and first column.
    template <class Visit>
    DEVICE static void for_each_pair(char* state, Visit visit) {
        UNROLL for (u32 i = 0; i < KEY_TILES * LANE_ROWS * 2; ++i) {
            u32 k = i / 2 / LANE_ROWS, r = i / 2 % LANE_ROWS, c = i % 2 * 2;
            visit(reinterpret_cast<Float2*>(
                      state)[(k * DELTA_HEAD + value() + r) * 8 + arch::tile_column(c) / 2],
                  k, r, c);
        }
    }

    // The left operand whose elements are `element(row, column)`.
    template <class Element>
    DEVICE static arch::Operand operand(Element element) {
        u32 pairs[LANE_ROWS][2];
        UNROLL for (u32 i = 0; i < 2 * LANE_ROWS; ++i) {
            pairs[i / 2][i % 2] = arch::F16::pack(element(i / 2, i % 2 * 2), element(i / 2, i % 2 * 2 + 1));
        }
        return arch::left_from_pairs(pairs);
    }

    // sums += left * transpose(T or P), whose tiles above the diagonal are zero.
    DEVICE static void mix(Tokens& sums, const arch::Operand (&left)[TILES], u32 tile) {
        UNROLL for (u32 n = 0; n < TILES; ++n) {
            UNROLL for (u32 k = 0; k <= n; ++k) {
                arch::F16::multiply(sums[n], left[k],
                                    arch::load_right<MixRows>(tile + MixRows::offset(16 * n, 0), 2 * k));
            }
        }
    }

    // The power of two that brings a value's largest element, in the state or in the chunk, to between 2^9
    // and 2^10. An error is at most 1 + sqrt(128) + 32 times that, so it fits f16 however large or small the
    // values are.
    DEVICE static float scale_for(const Matrix& matrix, float unit, const Tokens& values, u32 r) {
        float held[4] = {};
        UNROLL for (u32 i = 0; i < 4 * KEY_TILES; ++i) {
            held[i / 8] = larger(held[i / 8], __builtin_fabsf(matrix[i / 4].at[r][i % 4]));
        }
        float largest = larger(larger(larger(held[0], held[1]), larger(held[2], held[3])) * unit, 0x1p-40f);
        for_each_token(
            [&](u32, u32 n, u32 c) { largest = larger(largest, __builtin_fabsf(values[n].at[r][c])); });
        return from_bits((2 * 127 + 9 - (bits_of(reduce_quad<Largest>(largest)) >> 23)) << 23);
    }

    DEVICE static float inverse_power(float power) { return from_bits((2 * 127 << 23) - bits_of(power)); }

    // A sequence here has at least DELTA_TAPS tokens, so its last rows are all that its windows hold.
    DEVICE static void store_windows(const Arguments& a, const DeltaHead& place, char* state, u32 end) {
        DeltaShape<true> shape{a};
        u32 first = arch::block_z() * THREADS + arch::thread();
        NO_UNROLL for (u32 i = first; i < 3 * DELTA_HEAD; i += DELTA_HEAD / VALUES * THREADS) {
            u32 channel =
                shape.first_column(i / DELTA_HEAD, place.key_head, arch::block_y()) + i % DELTA_HEAD;
            Window window = 0;
            UNROLL for (u32 tap = 0; tap < DELTA_TAPS; ++tap) {
                window |= Window(a.input[u64(end - DELTA_TAPS + tap) * a.input_stride + channel]) << 16 * tap;
            }
            shape.windows(state, 0)[i] = window;
        }
    }

    DEVICE static void run(const Arguments& a) {
        DeltaWork work = a.work[arch::block_x()];
        u32 head = arch::block_y(), end = work.row + work.tokens;
        DeltaHead place = a.heads[head];
        auto last_of = [&](u32 row) { return min(end - row, DELTA_CHUNK) - 1; };

        Tile<UnitRows> units;
        Tile<MixRows> mixes;
        Float2 factors = {};
        auto start_tiles = [&](u32 stage, u32 row) {
            units.start(stage, units_of(a, row, place.key_head), a.key_heads, last_of(row));
            const Chunk* first =
                reinterpret_cast<Chunk*>(a.workspace.mixes) + record_of(a, row, head) * MixRows::ROW_CHUNKS;
            mixes.start(stage + MIXES, first, a.value_heads, last_of(row));
            if (arch::thread() < DELTA_CHUNK) {
                factors = a.workspace.factors[record_of(a, row + min(arch::thread(), last_of(row)), head)];
            }
        };
        auto values_of = [&](u32 row, u32 token) {
            float* first = a.workspace.values + record_of(a, row, head) * DELTA_HEAD;
            return reinterpret_cast<ByValue*>(plus(first, token * a.value_heads * DELTA_HEAD + value()));
        };
        Tokens values;
        auto load_values = [&](u32 row) {
            for_each_token([&](u32 token, u32 n, u32 c) {
                ByValue loaded = *values_of(row, min(token, last_of(row)));
                UNROLL for (u32 r = 0; r < LANE_ROWS; ++r) values[n].at[r][c] = loaded.at[r];
            });
        };
        start_tiles(0, work.row);
        load_values(work.row);

        // The state is `matrix` times each value's `unit`, a power of two.
        Matrix matrix = {};
        float unit[LANE_ROWS];
        UNROLL for (float& one : unit) one = 1;
        if (work.from != NONE) {
            for_each_pair(a.state(place, work.from), [&](Float2 pair, u32 k, u32 r, u32 c) {
                matrix[k].at[r][c] = pair[0];
                matrix[k].at[r][c + 1] = pair[1];
            });
        }

        u32 stage = 0;
        NO_UNROLL for (u32 row = work.row; row < end; row += DELTA_CHUNK) {
            u32 last = last_of(row), next_stage = (STAGES - 1) * STAGE - stage;
            bool has_next = row + DELTA_CHUNK < end;
            if constexpr (STAGES == 1) arch::barrier();
            units.finish(stage);
            mixes.finish(stage + MIXES);
            if (arch::thread() < DELTA_CHUNK) {
                // The repeats of the last token must not reach the state.
                shared<float>(stage + FACTORS)[arch::thread()] = factors[0];
                shared<float>(stage + FACTORS)[DELTA_CHUNK + arch::thread()] =
                    arch::thread() <= last ? factors[1] / ONE : 0.0f;
            }
            arch::barrier();
            const float *decays = shared<float>(stage + FACTORS), *shares = decays + DELTA_CHUNK;
            if (has_next) start_tiles(next_stage, row + DELTA_CHUNK);

            float scale[LANE_ROWS];
            UNROLL for (u32 r = 0; r < LANE_ROWS; ++r) {
                scale[r] = scale_for(matrix, unit[r], values, r);
                UNROLL for (u32 i = 0; i < 4 * KEY_TILES; ++i) matrix[i / 4].at[r][i % 4] *=
                    scale[r] * unit[r];
                unit[r] = inverse_power(scale[r] * ONE);
            }
            Tokens recalled = {}, results = {}, errors = {};
            UNROLL for (u32 k = 0; k < KEY_TILES; ++k) {
                arch::Operand left = operand([&](u32 r, u32 c) { return matrix[k].at[r][c]; });
                UNROLL for (u32 n = 0; n < TILES; ++n) {
                    u32 tile = stage + UnitRows::offset(16 * n, 0);
                    arch::F16::multiply(recalled[n], left,
                                        arch::load_right<UnitRows>(tile, HEAD_CHUNKS + 2 * k));
                    arch::F16::multiply(results[n], left, arch::load_right<UnitRows>(tile, 2 * k));
                }
            }

            arch::Operand left[TILES];
            UNROLL for (u32 n = 0; n < TILES; ++n) {
                left[n] = operand([&](u32 r, u32 c) {
                    return fma(decays[token_of(n, c)] * (-1 / ONE), recalled[n].at[r][c],
                               values[n].at[r][c] * scale[r]);
                });
            }
            if (has_next) load_values(row + DELTA_CHUNK);
            mix(errors, left, stage + MIXES);

            UNROLL for (u32 n = 0; n < TILES; ++n) {
                left[n] = operand([&](u32 r, u32 c) { return errors[n].at[r][c] * (1 / ONE); });
                UNROLL for (u32 i = 0; i < 4 * LANE_ROWS; ++i) results[n].at[i / 4][i % 4] *=
                    decays[token_of(n, i % 4)];
            }
            mix(results, left, stage + MIXES + MixRows::offset(0, DELTA_CHUNK / 8));
            for_each_token([&](u32 token, u32 n, u32 c) {
                constexpr float QUERY_SCALE = 0.0883883476f;  // 1 / sqrt(DELTA_HEAD)
                ByValue result;
                UNROLL for (u32 r = 0; r < LANE_ROWS; ++r) result.at[r] =
                    results[n].at[r][c] * (unit[r] * QUERY_SCALE);
                if (token <= last) *values_of(row, token) = result;
            });

            UNROLL for (u32 n = 0; n < TILES; ++n) {
                left[n] = operand([&](u32 r, u32 c) { return errors[n].at[r][c] * shares[token_of(n, c)]; });
            }
            UNROLL for (u32 k = 0; k < KEY_TILES; ++k) {
                UNROLL for (u32 i = 0; i < 4 * LANE_ROWS; ++i) matrix[k].at[i / 4][i % 4] *=
                    decays[DELTA_CHUNK - 1] * ONE;
                UNROLL for (u32 n = 0; n < TILES; ++n) {
                    u32 tile = stage + UnitRows::offset(16 * n, HEAD_CHUNKS);
                    arch::F16::multiply(matrix[k], left[n],
                                        arch::load_right_transposed<UnitRows>(tile, 2 * k));
                }
            }
            stage = next_stage;
        }

        char* to = a.state(place, work.to);
        for_each_pair(to, [&](Float2& pair, u32 k, u32 r, u32 c) {
            pair = Float2{matrix[k].at[r][c], matrix[k].at[r][c + 1]} * unit[r];
        });
        store_windows(a, place, to, end);
    }
};
