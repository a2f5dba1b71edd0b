// What the kernels of DeltaRule share.
//
// The workspace has a record of vectors for each row and value head: the query and the key, each
// padded with zeros to KEY_QUADS, the value, and last (decay, beta).

struct Shape {
    key_heads: u32,
    value_heads: u32,
    key_size: u32,
    value_size: u32,
    taps: u32,
    input_stride: u32,
}

fn record_quads() -> u32 {
    return 2u * KEY_QUADS + ceil_div(args.shape.value_size, 4u) + 1u;
}

fn record_of(row: u32, head: u32) -> u32 {
    return (row * args.shape.value_heads + head) * record_quads();
}

// The column of the input for one of a head's channels: its query, its key, then its value. The
// heads' `z` follow as more values.
fn column_of(head: u32, channel: u32) -> u32 {
    let shape = args.shape;
    let queries = shape.key_heads * shape.key_size;
    if channel < 2u * shape.key_size {
        let key_head = head / (shape.value_heads / shape.key_heads);
        return channel / shape.key_size * queries + key_head * shape.key_size + channel % shape.key_size;
    }
    return 2u * queries + head * shape.value_size + channel - 2u * shape.key_size;
}
