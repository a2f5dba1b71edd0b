// The state of the value heads that are in one region of the pool. A head's page has its matrix as
// vectors along the key, [key / 4][value], so that neighbouring threads read neighbours. Then each
// channel has a vector of its last inputs, with the newest in `w`.

struct Args {
    rows: u32,
    // The band's, in the step.
    first_row: u32,
    shape: Shape,
}

struct Head {
    index: u32,
    page: Page,
}

var<immediate> args: Args;
@group(0) @binding(0) var<storage> rows: array<Row>;
@group(0) @binding(1) var<storage> heads: array<Head>;
@group(0) @binding(2) var<storage> input: array<f32>;

fn channels() -> u32 {
    return 2u * args.shape.key_size + args.shape.value_size;
}

// Whether the step's row before this row of the band is of the same sequence.
fn continues(row: u32) -> bool {
    let at = args.first_row + row;
    return at > 0u && rows[max(at, 1u) - 1u].sequence == rows[at].sequence;
}

fn state_place(head: Head, row: u32, entry: u32) -> Place {
    return page_place(head.page, table_origin(rows[args.first_row + row].sequence), entry);
}

// A vector of the state before `first`, which is a sequence's first row in the band. If it has rows
// in an earlier band, they have left the state in entry 1.
fn state_before(head: Head, first: u32, index: u32) -> vec4f {
    if rows[args.first_row + first].position == 0u {
        return vec4f();
    }
    return cache_load(past(state_place(head, first, u32(continues(first))), index));
}

fn inputs_index(channel: u32) -> u32 {
    return KEY_QUADS * args.shape.value_size + channel;
}

// A channel's inputs up to that of `row`. Tokens before the sequence's first are zero.
fn last_inputs(head: Head, row: u32, channel: u32) -> vec4f {
    var first = row;
    while first > 0u && row - first < 3u && continues(first) {
        first--;
    }
    var inputs = vec4f();
    if row - first < 3u {
        inputs = state_before(head, first, inputs_index(channel));
    }
    let column = column_of(head.index, channel);
    for (var at = first; at <= row; at++) {
        inputs = vec4f(inputs.yzw, input[at * args.shape.input_stride + column]);
    }
    return inputs;
}
