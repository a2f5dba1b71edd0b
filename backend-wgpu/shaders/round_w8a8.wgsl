// Rotates and rounds the input of a W8A8 matmul, as backend-api/src/w8a8.rs defines, and stores each code times
// the row's scale. A workgroup takes one row. A thread holds one pair of columns from each of four blocks.
//
// The codes must be exactly the host's. So every sum passes through workgroup memory, where no compiler can
// reorder it, and the one division is done in integers.
//
// Grid: (rows).

struct Args {
    // Pairs of columns in a row of the input, and of the output.
    input_pairs: u32,
    pairs: u32,
    scale_per_peak: f32,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage> input: array<vec2f>;
@group(0) @binding(1) var<storage, read_write> out: array<vec2f>;

var<workgroup> stage: array<vec4f, 2u * THREADS>;

// The Rudin-Shapiro sequence.
fn sign_of(column: u32) -> f32 {
    return select(1.0, -1.0, countOneBits(column & (column >> 1u)) % 2u == 1u);
}

// 127 over a normal float, rounded to nearest. Vulkan's own quotient may be 2.5 places off. There is never a tie.
fn top_over(peak: f32) -> f32 {
    let bits = bitcast<u32>(peak);
    let divisor = (bits & 0x7fffffu) | 0x800000u;
    let doubled = u32((127u << 17u) < divisor);
    var rest = 127u << (17u + doubled);
    var quotient = 0u;
    for (var i = 0u; i < 25u; i++) {
        let digit = u32(rest >= divisor);
        quotient = 2u * quotient + digit;
        rest = 2u * (rest - digit * divisor);
    }
    return bitcast<f32>(((259u - (bits >> 23u) - doubled) << 23u) + (quotient + 1u) / 2u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3u) {
    let origin = index / 64u * 128u;
    let own = index % 64u;
    var largest = 0u;
    for (var first = 0u; first < args.pairs; first += 4u * THREADS) {
        let pairs = first + vec4u(0u, 1u, 2u, 3u) * THREADS + index;
        var low = vec4f();
        var high = vec4f();
        for (var j = 0u; j < 4u; j++) {
            if pairs[j] < args.input_pairs {
                let pair = input[group.x * args.input_pairs + pairs[j]];
                low[j] = pair.x * sign_of(2u * own);
                high[j] = pair.y * sign_of(2u * own + 1u);
            }
        }
        for (var turn = 0u; turn < 7u; turn++) {
            workgroupBarrier();
            stage[origin + own] = low + high;
            stage[origin + own + 64u] = low - high;
            workgroupBarrier();
            low = stage[origin + 2u * own];
            high = stage[origin + 2u * own + 1u];
        }
        largest = max(largest, magnitude_of(Eight(low, high)));
        for (var j = 0u; j < 4u; j++) {
            if pairs[j] < args.pairs {
                out[group.x * args.pairs + pairs[j]] = vec2f(low[j], high[j]);
            }
        }
    }
    let peak = group_peak(index, largest);
    let inverse = top_over(peak);
    // A thread reads only what it wrote.
    for (var pair = index; pair < args.pairs; pair += THREADS) {
        let at = group.x * args.pairs + pair;
        out[at] = round(out[at] * inverse) * (peak * args.scale_per_peak);
    }
}
