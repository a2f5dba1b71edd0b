// Sample, as backend-api/src/sampling.rs defines it. A block takes one row of logits and passes over it a
// few times, out of L2: once for a greedy draw. Top-k and top-p find their cut-off with three histograms of
// ten bits each, in integers, so there is no sort and the order of the atomics does not matter.

#include "random.h"
#include "reduce.h"
#include "step.h"

EXPORT constexpr u32 MAX_ALTERNATIVES = 20;

// In place of a mask that is late: the draw is not made, and its logits are kept for its slot.
EXPORT constexpr u32 HELD = ~1u;

// A token's count is twice its uses in the output, plus one if it is in the prompt.
constexpr u32 IN_PROMPT = 1, ONE_USE = 2;

EXPORT struct TokenValue {
    u32 token;
    float value;
};

EXPORT struct Sampled {
    // The token is NONE if the logits were not finite.
    TokenValue chosen;
    TokenValue alternatives[MAX_ALTERNATIVES];
    u32 stop_word;
};

template <int THREADS>
DEVICE void copy_logits(float* to, u32 to_row, const float* from, u32 from_row, u32 vocabulary) {
    u64 stride = stride_of(vocabulary);
    for (u32 first = 4 * arch::thread(); first < vocabulary; first += 4 * THREADS) {
        *reinterpret_cast<Float4*>(to + to_row * stride + first) =
            *reinterpret_cast<const Float4*>(from + from_row * stride + first);
    }
}

EXPORT struct SampleArguments {
    const Output* outputs;
    // An output has at most one for each thread.
    const TokenValue* biases;
    float* logits;
    // [slot][token]
    u32* counts;
    float* held_logits;
    u32* last_tokens;
    Sampled* results;
    // Null, or for each output NONE, HELD or where its mask starts in this same array.
    const u32* masks;
    // Null, or the stop word of collective_mailbox.h, which so needs no copy of its own to the host.
    const u32* stop;
    u32 vocabulary;
    u32 unused;
};

struct Sample {
    static constexpr int THREADS = 1024, DIGIT_BITS = 10;
    static constexpr int HISTOGRAM = REDUCE_BYTES, FOUND = HISTOGRAM + THREADS * sizeof(u64);
    static constexpr Launch LAUNCH{THREADS, FOUND + 2 * sizeof(u64)};
    using Arguments = SampleArguments;

    // Depths up to 32 become levels of 30 bits. Deeper tokens can never win the race.
    static constexpr float LEVELS_PER_DEPTH = 1 << 25;
    static constexpr u32 DEEPEST = (1u << 30) - 1;

    // Orders by value, and then by lowest token, as one integer.
    DEVICE static u64 rank(u32 token, float value) {
        u32 bits = bits_of(value + 0.0f);
        return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~token;
    }

    DEVICE static TokenValue unrank(u64 rank) {
        u32 bits = rank >> 32;
        return {~u32(rank), from_bits(bits >> 31 ? bits & ~(1u << 31) : ~bits)};
    }

    DEVICE static bool is_finite(float value) { return __builtin_fabsf(value) < INFINITE; }
    DEVICE static float exp(float x) { return arch::exp2(x * LOG2_E); }
    DEVICE static float ln(float x) { return arch::log2(x) * LN_2; }

    struct Logits {
        float* row;
        u32 vocabulary;
        // Null while there are no penalties to apply.
        const u32* counts;
        // A bit for each token, or null while all are allowed.
        const u32* allowed;
        float repetition, inverse_repetition, presence, frequency;

        template <class Visit>
        DEVICE void for_each(Visit visit) const {
            _Pragma("unroll 2") for (u32 first = 4 * arch::thread(); first < vocabulary;
                                     first += 4 * THREADS) {
                Float4 values = *reinterpret_cast<const Float4*>(row + first);
                if (counts) {
                    Chunk seen = *reinterpret_cast<const Chunk*>(counts + first);
                    UNROLL for (int i = 0; i < 4; ++i) {
                        if (seen[i]) values[i] *= values[i] > 0 ? inverse_repetition : repetition;
                        if (seen[i] >= ONE_USE) values[i] -= fma(seen[i] / ONE_USE, frequency, presence);
                    }
                }
                if (allowed) {
                    u32 bits = allowed[first / 32] >> first % 32;
                    UNROLL for (int i = 0; i < 4; ++i) values[i] = bits >> i & 1 ? values[i] : -INFINITE;
                }
                UNROLL for (int i = 0; i < 4; ++i) {
                    if (first + i < vocabulary) visit(first + i, values[i]);
                }
            }
        }

        // The best of this thread's tokens that rank below `bound`.
        DEVICE u64 own_best(u64 bound = ~0ull) const {
            u64 best = 0;
            for_each([&](u32 token, float value) {
                if (rank(token, value) < bound) best = max(best, rank(token, value));
            });
            return best;
        }
    };

    // The tokens that are still kept: those no deeper than a level.
    struct Candidates {
        const Logits& logits;
        float largest, inverse_temperature;
        u32 cut_off;

        DEVICE void keep_to(float depth) {
            if (depth < 32) cut_off = min(cut_off, u32(depth * LEVELS_PER_DEPTH));
        }

        template <class Visit>
        DEVICE void for_each(Visit visit) const {
            logits.for_each([&](u32 token, float value) {
                float depth = (largest - value) * inverse_temperature;
                if (!(depth < 32)) return;
                u32 level = u32(depth * LEVELS_PER_DEPTH);
                if (level <= cut_off) visit(token, depth, level);
            });
        }

        // Keeps the shallowest tokens until their weights add up to `wanted`, or all if they never do.
        template <class T, class Weigh>
        DEVICE void keep_until(T wanted, Weigh weigh) {
            T *histogram = shared<T>(HISTOGRAM), *found = shared<T>(FOUND);
            u32 prefix = 0;
            NO_UNROLL for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
                histogram[arch::thread()] = 0;
                arch::barrier();
                for_each([&](u32, float depth, u32 level) {
                    if (level >> shift >> DIGIT_BITS != prefix) return;
                    arch::atomic_add(&histogram[(level >> shift) % THREADS], T(weigh(depth)));
                });
                arch::barrier();
                T own = histogram[arch::thread()], before = sum_before<THREADS>(own);
                bool reaches = before + own >= wanted || arch::thread() == THREADS - 1;
                if (before < wanted && reaches) {
                    found[0] = arch::thread();
                    found[1] = wanted - before;
                }
                arch::barrier();
                prefix = prefix << DIGIT_BITS | u32(found[0]);
                wanted = found[1];
            }
            cut_off = min(cut_off, prefix);
        }
    };

    DEVICE static float arrival(u32 bits) {
        float u = min((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
        // The logarithm's absolute error would swamp the early arrivals, which decide the race.
        if (u < 0.0625f) return u * fma(u, fma(u, fma(u, fma(u, 0.2f, 0.25f), 1.0f / 3), 0.5f), 1);
        return -ln(1 - u);
    }

    DEVICE static u32 draw(const Output& output, const Logits& logits, float largest) {
        Candidates candidates{logits, largest, output.inverse_temperature, DEEPEST};
        candidates.keep_to(output.max_depth);
        if (output.top_k) candidates.keep_until(output.top_k, [](float) { return 1; });
        if (output.top_p < 1) {
            auto weigh = [](float depth) { return u64(exp(-depth) * 0x1p40f); };
            u64 total = 0;
            candidates.for_each([&](u32, float depth, u32) { total += weigh(depth); });
            total = reduce_block<Sum, THREADS>(total);
            // Together the tokens below this depth weigh less than what is cut, so they need no atomics.
            candidates.keep_to(ln(2 * logits.vocabulary) - ln(1 - output.top_p));
            candidates.keep_until(max(u64(float(total) * output.top_p), 1ull), weigh);
        }
        u64 best = 0;
        candidates.for_each([&](u32 token, float depth, u32) {
            best = max(best, rank(token, -depth - ln(arrival(noise(output.key[0], output.key[1], token)))));
        });
        return unrank(reduce_block<Largest, THREADS>(best)).token;
    }

    // Turns a logit into a logprob.
    struct Normaliser {
        float largest = 0, ln_total = 0;

        DEVICE float of(float logit) const { return logit - largest - ln_total; }
    };

    DEVICE static Normaliser report_alternatives(const Logits& logits, float largest, u64 own, u32 count,
                                                 Sampled& result) {
        float total = 0;
        logits.for_each([&](u32, float value) { total += exp(value - largest); });
        Normaliser normaliser{largest, larger(ln(reduce_block<Sum, THREADS>(total)), 0)};
        NO_UNROLL for (u32 i = 0; i < min(count, logits.vocabulary); ++i) {
            u64 winner = reduce_block<Largest, THREADS>(own);
            if (own == winner) {
                result.alternatives[i] = {unrank(winner).token, normaliser.of(unrank(winner).value)};
                own = logits.own_best(winner);
            }
        }
        return normaliser;
    }

    // The chosen token, or NONE. The logits are as they were on return.
    DEVICE static u32 choose(const Arguments& a, const Output& output, Logits logits, TokenValue best) {
        if (output.action == Action::Score) return output.scored_token;
        TokenValue unbiased{NONE, 0};
        if (arch::thread() < output.biases) {
            TokenValue bias = a.biases[output.first_bias + arch::thread()];
            unbiased = {bias.token, logits.row[bias.token]};
            logits.row[bias.token] = unbiased.value + bias.value;
        }
        if (output.action == Action::DrawWithPenalties) {
            logits.counts = a.counts + u64(output.slot) * stride_of(a.vocabulary);
        }
        if (a.masks && a.masks[arch::block_x()] != NONE) logits.allowed = a.masks + a.masks[arch::block_x()];
        if (output.biases || logits.counts || logits.allowed) {
            arch::barrier();
            best = unrank(reduce_block<Largest, THREADS>(logits.own_best()));
        }
        u32 token = !is_finite(best.value)            ? NONE
                    : output.inverse_temperature == 0 ? best.token
                                                      : draw(output, logits, best.value);
        if (unbiased.token != NONE) logits.row[unbiased.token] = unbiased.value;
        arch::barrier();
        return token;
    }

    DEVICE static void run(const Arguments& a) {
        Output output = a.outputs[arch::block_x()];
        if (output.action == Action::Skip) return;
        Sampled& result = a.results[arch::block_x()];
        if (arch::thread() == 0) result.stop_word = a.stop ? *a.stop : 0;
        if (a.masks && a.masks[arch::block_x()] == HELD) {
            if (arch::thread() == 0) result.chosen = {NONE, 0};
            return copy_logits<THREADS>(a.held_logits, output.slot, a.logits, arch::block_x(), a.vocabulary);
        }
        Logits logits{a.logits + u64(arch::block_x()) * stride_of(a.vocabulary),
                      a.vocabulary,
                      nullptr,
                      nullptr,
                      output.repetition_penalty,
                      arch::reciprocal(output.repetition_penalty),
                      output.presence_penalty,
                      output.frequency_penalty};

        // A logit that is not finite takes first place, where it is noticed.
        u64 own = 0;
        logits.for_each([&](u32 token, float value) {
            own = max(own, rank(token, is_finite(value) ? value : INFINITE));
        });
        TokenValue best = unrank(reduce_block<Largest, THREADS>(own));

        u32 token = NONE;
        Normaliser normaliser;
        if (is_finite(best.value)) {
            if (output.alternatives != NONE) {
                normaliser = report_alternatives(logits, best.value, own, output.alternatives, result);
                // The last winner may still be reading the logits that the biases will change.
                arch::barrier();
            }
            token = choose(a, output, logits, best);
        }

        if (arch::thread() != 0) return;
        bool has_logprob = token != NONE && output.alternatives != NONE;
        result.chosen = {token, has_logprob ? normaliser.of(logits.row[token]) : 0.0f};
        if (output.action != Action::Score) a.last_tokens[output.slot] = token == NONE ? 0 : token;
        if (output.action == Action::DrawWithPenalties && token != NONE) {
            a.counts[u64(output.slot) * stride_of(a.vocabulary) + token] += ONE_USE;
        }
    }
};

// Puts the logits that were kept for each output's slot back in its row, for a redraw.
struct RecallLogits {
    static constexpr Launch LAUNCH{Sample::THREADS};
    using Arguments = SampleArguments;

    DEVICE static void run(const Arguments& a) {
        u32 slot = a.outputs[arch::block_x()].slot;
        copy_logits<LAUNCH.threads>(a.logits, arch::block_x(), a.held_logits, slot, a.vocabulary);
    }
};

EXPORT struct CountTokensArguments {
    const u32* tokens;
    u32* counts;
    u32 length;
    u32 are_generated;
};

// Adds some of a request's history to its slot's counts, a token to a thread.
struct CountTokens {
    static constexpr Launch LAUNCH{256};
    using Arguments = CountTokensArguments;

    DEVICE static void run(const Arguments& a) {
        u32 i = arch::block_x() * LAUNCH.threads + arch::thread();
        if (i >= a.length) return;
        if (a.are_generated) {
            arch::atomic_add(&a.counts[a.tokens[i]], ONE_USE);
        } else {
            arch::atomic_or(&a.counts[a.tokens[i]], IN_PROMPT);
        }
    }
};

KERNEL(sample, Sample)
KERNEL(recall_logits, RecallLogits)
KERNEL(count_tokens, CountTokens)
