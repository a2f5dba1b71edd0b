//! What a warp's accesses would cost a card: sectors of global memory, and passes over shared memory.

use crate::{AddressSpace, Counters};

/// The least that a card fetches.
const SECTOR: u64 = 32;
/// The widest load.
const WIDE: usize = 16;

/// What a launch read from one allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reads {
    /// The allocation's size.
    pub size: u64,
    /// The [`Burst`]s that read from it.
    pub bursts: u64,
    /// The bytes of the sectors that each of them touched.
    pub fetched: u64,
    /// Those of them that it asked for.
    pub used: u64,
    /// Those that it asked for with 16-byte loads.
    pub wide: u64,
    /// The requests that [`Burst::add_line`] counted.
    pub lines: u64,
}

/// A warp's global reads since its last matrix instruction. They are in flight together, so a sector that
/// several of them touch is fetched once.
#[derive(Clone, Default)]
pub struct Burst {
    /// A sector's number, with a bit for each byte that was asked for, and for each that a wide load did.
    sectors: Vec<(u64, u32, u32)>,
    lines: Vec<u64>,
}

impl Burst {
    /// Adds one lane's read.
    pub fn add(&mut self, address: u64, size: usize) {
        let end = address + size as u64;
        for sector in address / SECTOR..end.div_ceil(SECTOR) {
            let start = sector * SECTOR;
            let used = ((1u64 << (end - start).min(SECTOR)) - (1 << address.saturating_sub(start))) as u32;
            let wide = if size >= WIDE { used } else { 0 };
            match self.sectors.last_mut() {
                Some(last) if last.0 == sector => *last = (sector, last.1 | used, last.2 | wide),
                _ => self.sectors.push((sector, used, wide)),
            }
        }
    }

    /// Adds a request for the line of an address that has been read, where a card's lanes do not all share one.
    pub fn add_line(&mut self, address: u64) {
        self.lines.push(address);
    }

    /// Counts its reads, and starts the next.
    pub fn end(&mut self, memory: &AddressSpace, counters: &mut Counters) {
        self.sectors.sort_unstable_by_key(|sector| sector.0);
        let mut rest = &self.sectors[..];
        while let Some(&(first, ..)) = rest.first() {
            let Ok(allocation) = memory.find(first * SECTOR, 1) else {
                // A constant of a kernel that was compiled for the host.
                rest = &rest[1..];
                continue;
            };
            let size = allocation.size() as u64;
            let inside;
            (inside, rest) =
                rest.split_at(rest.partition_point(|sector| sector.0 * SECTOR < allocation.address() + size));
            let reads = counters.reads.entry(allocation.address()).or_default();
            let addresses = allocation.address()..allocation.address() + size;
            let lines = self.lines.iter().filter(|line| addresses.contains(line)).count() as u64;
            *reads += Reads { size, bursts: 1, lines, ..count(inside) };
        }
        self.sectors.clear();
        self.lines.clear();
    }
}

fn count(sorted: &[(u64, u32, u32)]) -> Reads {
    let mut reads = Reads::default();
    for touches in sorted.chunk_by(|a, b| a.0 == b.0) {
        let (used, wide) = touches.iter().fold((0, 0), |all, touch| (all.0 | touch.1, all.1 | touch.2));
        reads.fetched += SECTOR;
        reads.used += u64::from(used.count_ones());
        reads.wide += u64::from(wide.count_ones());
    }
    reads
}

impl std::ops::AddAssign for Reads {
    fn add_assign(&mut self, other: Self) {
        self.size = other.size;
        self.bursts += other.bursts;
        self.fetched += other.fetched;
        self.used += other.used;
        self.wide += other.wide;
        self.lines += other.lines;
    }
}

/// The further passes that an access to shared memory takes, by the lanes in `mask`, of a power of two up to 16
/// bytes each.
///
/// The 32 banks of 4 bytes serve as many adjacent lanes at once as fill 128 bytes. Within such a group, each
/// further address in the busiest bank takes another pass.
pub fn bank_conflicts(offsets: &[u32], mask: u64, size: usize) -> u64 {
    let shift = size.max(4).ilog2();
    let group = 128_usize >> shift;
    let of_group = |(number, offsets): (usize, &[u32])| {
        let is_active = |&lane: &usize| mask >> (number * group + lane) & 1 != 0;
        let mut passes = [0_u8; 32];
        for lane in (0..offsets.len()).filter(is_active) {
            let unit = offsets[lane] >> shift;
            let bank = &mut passes[unit as usize & (group - 1)];
            let mut earlier = (0..lane).filter(is_active);
            *bank += u8::from(*bank == 0 || earlier.all(|other| offsets[other] >> shift != unit));
        }
        u64::from(passes.into_iter().fold(1, u8::max) - 1)
    };
    offsets.chunks(group).enumerate().map(of_group).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sector_is_fetched_whole_and_once_however_little_of_it_is_used() {
        let mut burst = Burst::default();
        for (address, size) in [(64, 16), (80, 16), (64, 16), (128, 4), (188, 8)] {
            burst.add(address, size);
        }
        let Reads { fetched, used, wide, .. } = count(&burst.sectors);
        assert_eq!((fetched, used, wide), (4 * 32, 32 + 4 + 8, 32));
    }

    #[test]
    fn eight_byte_reads_conflict_at_a_stride_of_sixteen_but_not_of_eight_or_zero() {
        let strided =
            |stride: u32| bank_conflicts(&Vec::from_iter((0..64).map(|lane| lane * stride)), u64::MAX, 8);
        assert_eq!([16, 8, 0].map(strided), [4, 0, 0]);
    }
}
