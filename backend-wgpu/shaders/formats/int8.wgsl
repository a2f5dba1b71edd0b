// Eight signed bytes of an int8 KV cache. Kernels apply their scale.

alias Pack = vec2u;

fn unpack(p: Pack) -> Eight {
    return Eight(signed_bytes_of(p.x), signed_bytes_of(p.y));
}

fn pack_word(values: vec4f) -> u32 {
    let bytes = (bitcast<vec4u>(vec4i(round(values))) & vec4u(255u)) << vec4u(0u, 8u, 16u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

fn pack(e: Eight) -> Pack {
    return Pack(pack_word(e.low), pack_word(e.high));
}

// The scales of a token's key and value.
fn cache_scales(head: Place, position: u32) -> vec2f {
    return bitcast<vec2f>(cache_load(scales_place(head, position)));
}
