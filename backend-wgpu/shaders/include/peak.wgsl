// The largest magnitude among a workgroup's values, which sets the scale of 8-bit codes. Magnitudes are compared
// as integers, where a NaN is the largest, so a value that is not finite spoils the scale.

// The bits of 2^-100. No peak is smaller, so that 127 over it is finite.
const LEAST_PEAK = 27u << 23u;

var<workgroup> peak_bits: atomic<u32>;

fn magnitude_of(e: Eight) -> u32 {
    let four = max(bitcast<vec4u>(e.low) & vec4u(0x7fffffffu), bitcast<vec4u>(e.high) & vec4u(0x7fffffffu));
    return max(max(four.x, four.y), max(four.z, four.w));
}

// Every thread must call.
fn group_peak(index: u32, magnitude: u32) -> f32 {
    // The last peak may still have readers.
    workgroupBarrier();
    if index == 0u {
        atomicStore(&peak_bits, LEAST_PEAK);
    }
    workgroupBarrier();
    atomicMax(&peak_bits, magnitude);
    workgroupBarrier();
    return bitcast<f32>(atomicLoad(&peak_bits));
}
