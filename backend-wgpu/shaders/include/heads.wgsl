// The heads in a row that RopeStoreKv reads. They are numbered through: queries, keys, then values.

struct Heads {
    queries: u32,
    // Keys, and as many values. There may be none.
    keys: u32,
    key_size: u32,
    value_size: u32,
    // Where the values start, which may be where the keys do.
    first_value: u32,
    stride: u32,
}

fn is_value(heads: Heads, head: u32) -> bool {
    return head >= heads.queries + heads.keys;
}

fn head_size(heads: Heads, head: u32) -> u32 {
    return select(heads.key_size, heads.value_size, is_value(heads, head));
}

fn head_start(heads: Heads, row: u32, head: u32) -> u32 {
    let value = heads.first_value + (head - heads.queries - heads.keys) * heads.value_size;
    return row * heads.stride + select(head * heads.key_size, value, is_value(heads, head));
}
