//! A block's shared memory, with its bounds, alignment and race checks.

use everyarch_emulator_device::{Code, bank_conflicts, is_reporting};

use super::asynchrony::Asynchrony;
use super::races::Races;
use super::{CHUNK, Outcome, Reader, Trap, first_lane, lanes, mask_of};

/// The address of the first byte. It is not zero on every card, so it is not zero here.
pub(crate) const SHARED_BASE: u32 = 1024;
/// Where the shared space lies in the generic one: above every host address, and with low bits set, so
/// that cutting a generic pointer short does not give a shared one.
pub(crate) const SHARED_WINDOW: u64 = 0x0f00_0000_0100_0000;

/// Calls a method whose const parameter is the number of granules in an access.
macro_rules! per_granules {
    ($count:expr, $N:ident => $call:expr) => {
        per_granules!($count, $N => $call; 1 2 4 8 16)
    };
    ($count:expr, $N:ident => $call:expr; $($n:literal)*) => {
        match $count {
            $($n => {
                const $N: usize = $n;
                $call
            })*
            count => unreachable!("an access of {count} granules"),
        }
    };
}

/// Methods take offsets from `locate`, and a size that is a power of two up to 16.
#[derive(Default)]
pub(crate) struct Shared {
    bytes: Vec<u8>,
    size: u32,
    /// A granule is `1 << shift` bytes.
    shift: u32,
    pub(super) races: Races,
    pub(crate) asynchrony: Asynchrony,
    pub(super) bank_conflicts: u64,
}

impl Shared {
    pub(super) fn prepare(&mut self, size: u32, granule: usize) {
        self.bytes.resize(self.bytes.len().max(size as usize), 0);
        (self.size, self.shift, self.bank_conflicts) = (size, granule.ilog2(), 0);
        self.races.reserve(size as usize / granule);
    }

    /// `warps` is given for a kernel with asynchronous instructions.
    pub(super) fn begin_block(&mut self, warps: Option<usize>) {
        self.races.begin_block();
        self.asynchrony.begin_block(warps, self.size);
    }

    /// Checks bounds and alignment, and turns addresses into offsets.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    pub(crate) fn locate(&self, addresses: &[u64; 32], mask: u32, size: usize) -> Outcome<[u32; 32]> {
        let mut offsets = [0; 32];
        for lane in 0..32 {
            offsets[lane] = (addresses[lane] as u32).wrapping_sub(SHARED_BASE);
        }
        let (end, low_bits) = ((self.size + 1).saturating_sub(size as u32), size as u32 - 1);
        match mask & mask_of(|lane| (offsets[lane] >= end) | (offsets[lane] & low_bits != 0)) {
            0 => Ok(offsets),
            bad => Err(self.misplaced(first_lane(bad), offsets[first_lane(bad)], size)),
        }
    }

    #[cold]
    fn misplaced(&self, lane: usize, offset: u32, size: usize) -> Box<Trap> {
        if !offset.is_multiple_of(size as u32) {
            return Trap::misaligned(lane, "shared", offset.into(), size);
        }
        let place = format!("offset {} of the block's {} bytes", offset as i32, self.size);
        Trap::new(
            lane,
            Code::ILLEGAL_ADDRESS,
            format!("out-of-bounds shared access of {size} bytes at {place}"),
        )
    }

    #[inline(always)]
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    /// Checks and records reads. The caller then takes the bytes.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub(crate) fn read(
        &mut self,
        warp: usize,
        reader: Reader,
        offsets: &[u32; 32],
        mut mask: u32,
        size: usize,
    ) -> Outcome {
        self.count_conflicts(offsets, mask, size);
        if self.asynchrony.is_active() {
            for lane in lanes(mask) {
                let is_copied = self.asynchrony.load(warp, offsets[lane]);
                // No thread wrote those bytes, so no thread can race with this.
                mask &= !(u32::from(is_copied.map_err(|cause| hazard(lane, offsets[lane], cause))?) << lane);
            }
        }
        let (actor, shift) = (self.races.actor(warp), self.shift);
        per_granules!(size >> shift, N => for lane in lanes(mask) {
            let checked = self.races.read::<N>(actor.lane(lane, reader), (offsets[lane] >> shift) as usize);
            checked.map_err(|cause| hazard(lane, offsets[lane], cause))?;
        });
        Ok(())
    }

    /// Checks and makes writes. Each lane's bytes are the first `size` of its entry.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub(crate) fn write<const SIZE: usize>(
        &mut self,
        warp: usize,
        offsets: &[u32; 32],
        mask: u32,
        values: &[[u8; SIZE]; 32],
    ) -> Outcome {
        self.count_conflicts(offsets, mask, SIZE);
        self.check_stores(warp, offsets, mask)?;
        let (actor, shift) = (self.races.actor(warp), self.shift);
        per_granules!(SIZE >> shift, N => for lane in lanes(mask) {
            let offset = offsets[lane] as usize;
            let target = &mut self.bytes[offset..offset + SIZE];
            let actor = actor.lane(lane, Reader::Lane);
            let checked = self.races.write::<N>(actor, offset >> shift, || *target == values[lane]);
            checked.map_err(|cause| hazard(lane, offsets[lane], cause))?;
            target.copy_from_slice(&values[lane]);
        });
        Ok(())
    }

    /// Checks and records atomic updates. The caller then makes them.
    pub(crate) fn update(&mut self, warp: usize, offsets: &[u32; 32], mask: u32, size: usize) -> Outcome {
        self.check_stores(warp, offsets, mask)?;
        let actor = self.races.actor(warp);
        lanes(mask).try_for_each(|lane| {
            let first = (offsets[lane] >> self.shift) as usize;
            let checked =
                self.races.update(actor.lane(lane, Reader::Lane), first..first + (size >> self.shift));
            checked.map_err(|cause| hazard(lane, offsets[lane], cause))
        })
    }

    /// A `cp.async` can land at any time from now on, so it must be safe now, and nothing may use its
    /// bytes until it has been waited for.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub(crate) fn await_copy(&mut self, warp: usize, offsets: &[u32; 32], mask: u32, size: usize) -> Outcome {
        self.count_conflicts(offsets, mask, size);
        self.check_stores(warp, offsets, mask)?;
        let (actor, shift) = (self.races.actor(warp), self.shift);
        per_granules!(size >> shift, N => for lane in lanes(mask) {
            let first = (offsets[lane] >> shift) as usize;
            let checked = self.races.write::<N>(actor.lane(lane, Reader::Lane), first, || false);
            checked.map_err(|cause| hazard(lane, offsets[lane], cause))?;
            self.races.await_copy::<N>(first);
        });
        Ok(())
    }

    /// Makes a finished copy a write by the threads that waited for it.
    pub(super) fn land_copy(&mut self, warp: usize, offsets: &[u32; 32], mask: u32, size: usize) {
        let (actor, shift) = (self.races.actor(warp), self.shift);
        per_granules!(size >> shift, N => for lane in lanes(mask) {
            self.races.land_copy::<N>(actor.lane(lane, Reader::Lane), (offsets[lane] >> shift) as usize);
        });
    }

    /// Checks ordinary writes against asynchronous accesses.
    #[inline]
    fn check_stores(&mut self, warp: usize, offsets: &[u32; 32], mask: u32) -> Outcome {
        lanes(if self.asynchrony.is_active() { mask } else { 0 }).try_for_each(|lane| {
            self.asynchrony.store(warp, offsets[lane]).map_err(|cause| hazard(lane, offsets[lane], cause))
        })
    }

    /// Checks a bulk copy's write of the chunk at an address, and gives its bytes.
    pub(crate) fn copy_to(&mut self, warp: usize, address: u32, barrier: usize) -> Result<&mut [u8], String> {
        let offset = self.locate_chunk(address)?;
        self.asynchrony.copy(warp, offset, barrier).map_err(|cause| format!("{cause} (offset {offset})"))?;
        Ok(&mut self.bytes[offset as usize..][..CHUNK])
    }

    /// Checks a `wgmma`'s read of the chunk at an address, and gives its bytes.
    pub(crate) fn operand_at(&mut self, warp: usize, address: u32) -> Result<&[u8], String> {
        let offset = self.locate_chunk(address)?;
        self.asynchrony.multiply(warp, offset).map_err(|cause| format!("{cause} (offset {offset})"))?;
        Ok(&self.bytes[offset as usize..][..CHUNK])
    }

    fn locate_chunk(&self, address: u32) -> Result<u32, String> {
        let offset = address.wrapping_sub(SHARED_BASE);
        match offset as usize + CHUNK <= self.size as usize {
            true => Ok(offset),
            false => Err(self.misplaced(0, offset, CHUNK).cause),
        }
    }

    fn count_conflicts(&mut self, offsets: &[u32; 32], mask: u32, size: usize) {
        if is_reporting() {
            self.bank_conflicts += bank_conflicts(offsets, mask.into(), size);
        }
    }
}

#[cold]
fn hazard(lane: usize, offset: u32, cause: String) -> Box<Trap> {
    Trap::undefined(lane, format!("{cause} (offset {offset})"))
}
