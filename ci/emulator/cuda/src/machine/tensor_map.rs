//! A tensor map. Its 128 bytes are opaque to programs, so the encoding is the emulator's own.

const MAGIC: u64 = u64::from_le_bytes(*b"tensormp");

/// Dimensions start with the contiguous one. Those past the rank have one element.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct TensorMap {
    magic: u64,
    pub(crate) address: u64,
    pub(crate) sides: [u64; 5],
    /// In bytes, so the first is an element's size.
    pub(crate) strides: [u64; 5],
    pub(crate) box_sides: [u32; 5],
    pub(crate) rank: u32,
    /// The bytes within which chunks change places. 16 is no swizzle.
    pub(crate) span: u64,
}

impl TensorMap {
    pub(crate) const ALIGNMENT: usize = 64;

    pub(crate) fn new(address: u64, rank: u32, span: u64) -> Self {
        Self { magic: MAGIC, address, sides: [1; 5], strides: [0; 5], box_sides: [1; 5], rank, span }
    }

    /// The map at the start of some bytes, if the driver encoded one there.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        // SAFETY: it is 128 bytes of integers.
        let map = unsafe { std::mem::transmute::<[u8; 128], Self>(*bytes.first_chunk()?) };
        (map.magic == MAGIC).then_some(map)
    }
}

/// Where the bytes for a shared address lie under a swizzle. The bits that number a chunk within `span` are XORed
/// with those from bit 7 up: CuTe's `Swizzle<B, 4, 3>`, applied to the address itself.
pub(crate) fn swizzled(address: u32, span: u32) -> u32 {
    address ^ ((address >> 3) & (span - 16))
}
