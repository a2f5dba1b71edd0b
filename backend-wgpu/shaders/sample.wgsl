// Sample, as backend-api's `sampling` module defines it, bound by passes over the logits.
//
// A workgroup answers one output, if its slot is in the part of the counts that this launch has. A
// thread owns every THREADS-th quad of tokens in every pass, so it reads back only its own writes.
// A greedy draw with no biases, mask or penalties takes one pass. top_k and top_p each find their deepest
// token by a radix search of four passes, over integer histograms, so no order of arrival can
// change a draw. Token ids travel through reductions as f32, which holds them exactly.
//
// Grid: (outputs).

struct Args {
    first_output: u32,
    vocabulary: u32,
    first_slot: u32,
    slots: u32,
}

// Mirrors src/ops/sample/records.rs, as does SampleResult.
struct SampleParams {
    slot: u32,
    // The token to score, or NONE to draw one.
    scored: u32,
    // How many alternatives, or NONE for no logprobs.
    logprobs: u32,
    first_bias: u32,
    biases: u32,
    // Where its mask starts, or NONE.
    mask: u32,
    has_penalties: u32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    temperature: f32,
    // The greatest depth that min_p keeps.
    deepest: f32,
    top_k: u32,
    top_p: f32,
    key: array<u32, 2>,
}

struct Candidate {
    token: u32,
    value: f32,
}

struct SampleResult {
    chosen: Candidate,
    largest: f32,
    // The sum of exp(logit - largest).
    total: f32,
    top: array<Candidate, 20>,
}

const NONE = 0xffffffffu;
// A count's top bit says that the token is in the prompt.
const GENERATED = 0x7fffffffu;
// Adjusted logits stay within this, so that LOWEST can mark a forbidden token.
const BOUND = 1e38f;
const BINS = 256u;
// A weight of one in the histograms.
const UNIT = 1073741824.0;

var<immediate> args: Args;
@group(0) @binding(0) var<storage> all_params: array<SampleParams>;
@group(0) @binding(1) var<storage> biases: array<vec2u>;
@group(0) @binding(2) var<storage> logits: array<vec4u>;
@group(0) @binding(3) var<storage, read_write> counts: array<vec4u>;
@group(0) @binding(4) var<storage, read_write> adjusted: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> last_tokens: array<u32>;
@group(0) @binding(6) var<storage, read_write> results: array<SampleResult>;
@group(0) @binding(7) var<storage> masks: array<u32>;

// 64-bit sums.
var<workgroup> bins_low: array<atomic<u32>, BINS>;
var<workgroup> bins_high: array<atomic<u32>, BINS>;
var<workgroup> bins: array<f32, BINS>;

var<private> params: SampleParams;
var<private> quads: u32;
// Where the output's row starts in `logits`, and its slot's in `counts` and `adjusted`.
var<private> row: u32;
var<private> slot_row: u32;

fn tokens_of(quad: u32) -> vec4u {
    return 4u * quad + vec4u(0u, 1u, 2u, 3u);
}

fn inside(quad: u32) -> vec4<bool> {
    return tokens_of(quad) < vec4u(args.vocabulary);
}

fn raw(quad: u32) -> vec4f {
    return bitcast<vec4f>(logits[row + quad]);
}

// Keeps the largest value. Tokens come in rising order, so the lowest wins among equals.
fn consider(so_far: Candidate, quad: u32, values: vec4f, allowed: vec4<bool>) -> Candidate {
    var best = so_far;
    for (var j = 0u; j < 4u; j++) {
        if allowed[j] && (values[j] > best.value || best.token == NONE) {
            best = Candidate(4u * quad + j, values[j]);
        }
    }
    return best;
}

fn group_best(thread: Thread, mine: Candidate) -> Candidate {
    let value = group_max(thread, vec4f(mine.value)).x;
    let holds = mine.token != NONE && mine.value == value;
    let negated = group_max(thread, vec4f(select(LOWEST, -f32(mine.token), holds))).x;
    return Candidate(select(NONE, u32(-negated), negated > LOWEST), value);
}

// The largest logit, with NONE for its token if any logit is not finite.
fn survey(thread: Thread) -> Candidate {
    var best = Candidate(NONE, LOWEST);
    var broken = false;
    for (var i = thread.index; i < quads; i += THREADS) {
        let bits = logits[row + i];
        broken = broken || any((bits & vec4u(0x7f800000u)) == vec4u(0x7f800000u));
        best = consider(best, i, bitcast<vec4f>(bits), inside(i));
    }
    best = group_best(thread, best);
    return Candidate(select(best.token, NONE, group_max(thread, vec4f(f32(broken))).x > 0.0), best.value);
}

fn report_logprobs(thread: Thread, output: u32, likeliest: Candidate) {
    var sums = vec4f();
    for (var i = thread.index; i < quads; i += THREADS) {
        sums += select(vec4f(), exp(max(raw(i) - likeliest.value, vec4f(-100.0))), inside(i));
    }
    let total = dot(group_sum(thread, sums), vec4f(1.0));
    if thread.index == 0u {
        results[output].largest = likeliest.value;
        results[output].total = total;
        results[output].top[0] = likeliest;
    }
    var last = likeliest;
    for (var rank = 1u; rank < params.logprobs; rank++) {
        var best = Candidate(NONE, LOWEST);
        for (var i = thread.index; i < quads; i += THREADS) {
            let x = raw(i);
            let tied = (x == vec4f(last.value)) & (tokens_of(i) > vec4u(last.token));
            best = consider(best, i, x, inside(i) & ((x < vec4f(last.value)) | tied));
        }
        last = group_best(thread, best);
        if thread.index == 0u {
            results[output].top[rank] = last;
        }
    }
}

// Fills `adjusted` with the logits after biases, mask and penalties, and gives the largest.
fn adjust(thread: Thread) -> Candidate {
    for (var i = thread.index; i < quads; i += THREADS) {
        adjusted[slot_row + i] = select(vec4f(LOWEST), clamp(raw(i), vec4f(-BOUND), vec4f(BOUND)), inside(i));
    }
    for (var b = 0u; b < params.biases; b++) {
        let bias = biases[params.first_bias + b];
        if bias.x / 4u % THREADS == thread.index {
            let at = slot_row + bias.x / 4u;
            let sum = clamp(adjusted[at][bias.x % 4u] + bitcast<f32>(bias.y), -BOUND, BOUND);
            adjusted[at][bias.x % 4u] = select(sum, LOWEST, bias.y == 0xff800000u);
        }
    }
    var best = Candidate(NONE, LOWEST);
    for (var i = thread.index; i < quads; i += THREADS) {
        var x = adjusted[slot_row + i];
        if params.mask != NONE {
            let bits = vec4u(masks[params.mask + i / 8u] >> (i % 8u * 4u)) & vec4u(1u, 2u, 4u, 8u);
            x = select(x, vec4f(LOWEST), bits == vec4u());
            adjusted[slot_row + i] = x;
        }
        let allowed = x > vec4f(LOWEST);
        if params.has_penalties != 0u {
            let count = counts[slot_row + i];
            let times = vec4f(count & vec4u(GENERATED));
            let repeated = select(x * params.repetition_penalty, x / params.repetition_penalty, x > vec4f());
            x = select(x, repeated, count != vec4u());
            x -= select(vec4f(), times * params.frequency_penalty + params.presence_penalty, times > vec4f());
            x = select(vec4f(LOWEST), clamp(x, vec4f(-BOUND), vec4f(BOUND)), allowed);
            adjusted[slot_row + i] = x;
        }
        best = consider(best, i, x, allowed);
    }
    return group_best(thread, best);
}

// The bits of each token's depth, which sort as the depths do, or NONE for a forbidden token.
fn depth_bits(quad: u32, largest: f32) -> vec4u {
    let x = adjusted[slot_row + quad];
    let bits = bitcast<vec4u>((largest - x) / params.temperature) & vec4u(0x7fffffffu);
    return select(vec4u(NONE), bits, x > vec4f(LOWEST));
}

// The depth at which the tokens down to `deepest` first number top_k or, by weight, hold top_p.
fn cut(thread: Thread, largest: f32, deepest: u32, by_weight: bool) -> u32 {
    var found = 0u;
    var wanted = f32(params.top_k);
    for (var level = 0u; level < 4u; level++) {
        let shift = 24u - 8u * level;
        let settled = ~(0xffffffffu >> (8u * level));
        for (var bin = thread.index; bin < BINS; bin += THREADS) {
            atomicStore(&bins_low[bin], 0u);
            atomicStore(&bins_high[bin], 0u);
        }
        workgroupBarrier();
        for (var i = thread.index; i < quads; i += THREADS) {
            let depths = depth_bits(i, largest);
            for (var j = 0u; j < 4u; j++) {
                if depths[j] <= deepest && (depths[j] & settled) == found {
                    let amount = select(1u, u32(exp(-bitcast<f32>(depths[j])) * UNIT + 0.5), by_weight);
                    let bin = (depths[j] >> shift) % BINS;
                    if amount != 0u && atomicAdd(&bins_low[bin], amount) > ~amount {
                        atomicAdd(&bins_high[bin], 1u);
                    }
                }
            }
        }
        workgroupBarrier();
        var share = 0.0;
        for (var bin = thread.index; bin < BINS; bin += THREADS) {
            bins[bin] = f32(atomicLoad(&bins_high[bin])) * 4294967296.0 + f32(atomicLoad(&bins_low[bin]));
            share += bins[bin];
        }
        let total = group_sum(thread, vec4f(share)).x;
        if by_weight && level == 0u {
            wanted = params.top_p * total;
        }
        // The first bin that reaches what is wanted or, if none does, the last that holds anything.
        var digit = 0u;
        var before = 0.0;
        var through = 0.0;
        for (var bin = 0u; bin < BINS && through < wanted; bin++) {
            if bins[bin] > 0.0 {
                digit = bin;
                before = through;
                through += bins[bin];
            }
        }
        found |= digit << shift;
        wanted -= before;
    }
    return found;
}

fn arrival(tokens: vec4u) -> vec4f {
    var noise: vec4u;
    for (var j = 0u; j < 4u; j++) {
        noise[j] = scramble(scramble(tokens[j] ^ params.key[0]) + params.key[1]);
    }
    let u = min((vec4f(noise) + 0.5) / 4294967296.0, vec4f(0.99999994));
    let series = u * (1.0 + u * (0.5 + u * (1.0 / 3.0 + u * (0.25 + u * (0.2 + u / 6.0)))));
    return select(-log(1.0 - u), series, u < vec4f(0.0625));
}

fn draw(thread: Thread, likeliest: Candidate) -> u32 {
    if params.temperature == 0.0 && params.biases == 0u && params.mask == NONE && params.has_penalties == 0u {
        return likeliest.token;
    }
    let heaviest = adjust(thread);
    if params.temperature == 0.0 || heaviest.token == NONE {
        return heaviest.token;
    }
    var deepest = bitcast<u32>(params.deepest);
    for (var rule = u32(params.top_k == 0u); rule < 1u + u32(params.top_p < 1.0); rule++) {
        deepest = cut(thread, heaviest.value, deepest, rule == 1u);
    }
    var best = Candidate(NONE, LOWEST);
    for (var i = thread.index; i < quads; i += THREADS) {
        let depths = depth_bits(i, heaviest.value);
        let kept = depths <= vec4u(deepest);
        if any(kept) {
            best = consider(best, i, -bitcast<vec4f>(depths) - log(arrival(tokens_of(i))), kept);
        }
    }
    return group_best(thread, best).token;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) group: vec3u) {
    let output = args.first_output + group.x;
    params = all_params[output];
    if params.slot - args.first_slot >= args.slots {
        return;
    }
    quads = 2u * ceil_div(args.vocabulary, 8u);
    row = group.x * quads;
    slot_row = (params.slot - args.first_slot) * quads;

    let likeliest = survey(thread);
    var token = NONE;
    if likeliest.token != NONE {
        if params.logprobs != NONE {
            report_logprobs(thread, output, likeliest);
        }
        token = params.scored;
        if token == NONE {
            token = draw(thread, likeliest);
        }
    }

    let valid = select(token, 0u, token == NONE);
    if valid / 4u % THREADS == thread.index {
        results[output].chosen = Candidate(token, raw(valid / 4u)[valid % 4u]);
        if params.scored == NONE {
            last_tokens[params.slot] = valid;
            if params.has_penalties != 0u && token != NONE {
                counts[slot_row + token / 4u][token % 4u] += 1u;
            }
        }
    }
}
