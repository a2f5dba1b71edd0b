// DeltaRule, a token at a time and all in f32: convolution, normalising, rule and gated norm in one launch.
//
// A block takes one value head of one sequence. It asks for the whole matrix at once, keeps it in registers,
// four threads to a value, and stores it after the last token. Decode is bound by those 64 KB each way. A
// head is not split over blocks, since they would have to meet for the norm, and that costs more than the
// head's whole transfer.
//
// A token's bits do not depend on the step that it came in, so this also serves the batch-invariant setting.

#include "delta_rule.h"

template <class Format, bool WHOLE>
struct RecurrentDeltaRule {
    static constexpr u32 THREADS = 4 * DELTA_HEAD, WARPS = THREADS / arch::LANES, KEY_TILES = DELTA_HEAD / 16;
    // Shared memory has the token's query, key, value and result, then each warp's sum of squares, then the
    // gates.
    static constexpr u32 VECTOR = DELTA_HEAD * sizeof(float), QUERY = 0, KEY = VECTOR, VALUE = 2 * VECTOR;
    static constexpr u32 RESULT = 3 * VECTOR, SQUARES = 4 * VECTOR, GATES = SQUARES + WARPS * sizeof(float);
    static constexpr Launch LAUNCH{THREADS, GATES + sizeof(Float2)};
    using Arguments = DeltaArguments;
    using Norm = GatedNorm<Format, WHOLE>;
    using Row = Float4[KEY_TILES];

    // This thread's four elements of a tile of the query or the key.
    DEVICE static Float4 four_of(u32 vector, int tile) {
        return shared<Float4>(vector)[4 * tile + arch::thread() % 4];
    }

    DEVICE static float dot(const Row& row, u32 vector) {
        Float4 sums = {};
        UNROLL for (u32 i = 0; i < KEY_TILES; ++i) sums =
            __builtin_elementwise_fma(row[i], four_of(vector, i), sums);
        return reduce_lanes<Sum, 1, 4>((sums[0] + sums[2]) + (sums[1] + sums[3]));
    }

    DEVICE static float squared_length(int kind) {
        float sum = LENGTH_EPSILON;
        UNROLL for (float squares : shared<Run<float, WARPS / 4>>(SQUARES)[kind].at) sum += squares;
        return sum;
    }

    // Takes a value's row through the token in shared memory, and leaves its result there.
    DEVICE static void advance(Row& row, float key_size) {
        Float2 gates = *shared<Float2>(GATES);
        float decay = gates[0], to_unit = arch::rsqrt(squared_length(1));
        float error = fma(-decay * to_unit, dot(row, KEY), shared<float>(VALUE)[arch::thread() / 4]);
        Float4 change = Float4{1, 1, 1, 1} * (gates[1] * error * to_unit);
        UNROLL for (u32 i = 0; i < KEY_TILES; ++i) {
            row[i] = __builtin_elementwise_fma(change, four_of(KEY, i), row[i] * decay);
        }
        float result = dot(row, QUERY) * arch::rsqrt(squared_length(0) * key_size);
        if (arch::thread() % 4 == 0) shared<float>(RESULT)[arch::thread() / 4] = result;
    }

    DEVICE static void run(const Arguments& a) {
        u32 head = arch::block_y(), thread = arch::thread();
        DeltaWork work = a.work[arch::block_x()];
        DeltaHead place = a.heads[head];
        if (work.tokens == 0) return;
        DeltaShape<WHOLE> shape{a};
        auto for_each_four = [&](char* state, auto visit) {
            UNROLL for (u32 i = 0; i < KEY_TILES; ++i) {
                if (WHOLE || (i < shape.key_tiles() && thread < 4 * shape.values())) {
                    visit(i, reinterpret_cast<Float4*>(state)[i * 4 * shape.values() + thread]);
                }
            }
        };
        // Looked up now, so that the stores do not wait for the table.
        char* to = work.to == NONE ? nullptr : a.state(place, work.to);

        // Three quarters of the threads each convolve a channel. Of the rest, one warp has the gates and one
        // the norm.
        u32 kind = arch::warp() / (WARPS / 4), element = thread % DELTA_HEAD;
        bool has_channel = kind < 3 && (WHOLE || element < (kind < 2 ? shape.keys() : shape.values()));
        bool has_gates = arch::warp() == WARPS - 2, has_norm = arch::warp() == WARPS - 1;
        u32 channel = shape.first_column(kind, place.key_head, head) + element;
        Float4 taps = {};
        u16 input = 0;
        DeltaGates<Format> gates = {};
        typename Norm::Floats gain = {};
        auto load_token = [&](u32 row) {
            if (has_channel) input = a.input[u64(row) * a.input_stride + channel];
            if (has_gates) gates.load_token(a, row, head);
        };
        if (has_channel) taps = shape.taps(channel);
        if (has_gates) gates.load_head(a, head);
        if (has_norm) gain = Norm::load(a, a.gain);
        load_token(work.row);

        Window window = 0;
        Row matrix = {};
        if (work.from != NONE) {
            char* from = a.state(place, work.from);
            if (has_channel) window = shape.windows(from, kind)[element];
            for_each_four(from, [&](int i, const Float4& four) { matrix[i] = four; });
        }

        u32 row = work.row, end = work.row + work.tokens;
        NO_UNROLL do {
            typename Norm::Halves z = {};
            if (kind < 3) {
                window = window >> 16 | Window(input) << 48;
                float x = convolve<Format>(taps, [&](int i) { return u16(window >> 16 * i); });
                shared<float>(QUERY)[thread] = x;
                float squares = reduce_warp<Sum>(x * x);
                if (arch::lane() == 0) shared<float>(SQUARES)[arch::warp()] = squares;
            } else if (has_gates) {
                if (arch::lane() == 0) *shared<Float2>(GATES) = gates.get();
            } else if (has_norm) {
                z = Norm::load_z(a, row, head);
            }
            if (row + 1 < end) load_token(row + 1);
            arch::barrier();
            advance(matrix, shape.keys());
            arch::barrier();
            if (has_norm)
                Norm::store(a, row, head, shared<typename Norm::Floats>(RESULT)[arch::lane()], gain, z);
        }
        while (++row < end);

        if (work.to == NONE) return;
        for_each_four(to, [&](int i, Float4& four) { four = matrix[i]; });
        if (has_channel) shape.windows(to, kind)[element] = window;
    }
};

#define DEFINE(suffix, Format)                                              \
    KERNEL(delta_rule_recurrent_##suffix, RecurrentDeltaRule<Format, true>) \
    KERNEL(delta_rule_plain_##suffix, RecurrentDeltaRule<Format, false>)
FOR_EACH_FORMAT(DEFINE)
