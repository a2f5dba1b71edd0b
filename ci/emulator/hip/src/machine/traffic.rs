//! Puts the accesses that a wave's lanes have made one after another together again, to count their cost.

use everyarch_emulator_device::{AddressSpace, Burst, Counters, bank_conflicts, is_reporting, is_tracing};

use super::LANES;

/// One lane's access to shared memory.
struct Touch {
    site: usize,
    lane: usize,
    offset: u32,
    size: usize,
}

/// Finds the 16-byte loads that need a request of their own: all but those whose line the lane before, in the
/// same four, asked for from the same place in the code.
#[derive(Default)]
struct Coalescer {
    thread: usize,
    /// The sites and lines of that thread since the lanes last met, and of the one before it.
    own: Vec<(usize, usize)>,
    neighbours: Vec<(usize, usize)>,
}

impl Coalescer {
    fn starts_request(&mut self, thread: usize, address: usize, site: usize) -> bool {
        if thread != self.thread {
            std::mem::swap(&mut self.own, &mut self.neighbours);
            self.own.clear();
            if thread.abs_diff(self.thread) != 1 || thread / 4 != self.thread / 4 {
                self.neighbours.clear();
            }
            self.thread = thread;
        }
        self.own.push((site, address / 64));
        !self.neighbours.contains(&(site, address / 64))
    }

    fn clear(&mut self) {
        self.own.clear();
        self.neighbours.clear();
    }
}

pub(super) struct Traffic {
    pub(super) counters: Counters,
    /// By wave.
    bursts: Vec<Burst>,
    /// Of the running wave since its lanes last met, lane after lane.
    touches: Vec<Touch>,
    coalescer: Coalescer,
    /// Whether this workgroup has multiplied.
    is_busy: bool,
}

impl Traffic {
    pub(super) fn new(threads: usize) -> Self {
        let bursts = vec![Burst::default(); threads.div_ceil(LANES)];
        Self {
            counters: Counters::default(),
            bursts,
            touches: vec![],
            coalescer: Coalescer::default(),
            is_busy: false,
        }
    }

    pub(super) fn read_global(&mut self, thread: usize, address: usize, size: usize, site: usize) {
        if is_tracing() {
            self.bursts[thread / LANES].add(address as u64, size);
            if size == 16 && self.coalescer.starts_request(thread, address, site) {
                self.bursts[thread / LANES].add_line(address as u64);
            }
        }
    }

    pub(super) fn touch_shared(&mut self, thread: usize, offset: u32, size: usize, site: usize) {
        if is_reporting() {
            self.touches.push(Touch { site, lane: thread % LANES, offset, size });
        }
    }

    /// Every lane has run as far as it can. Their nth accesses from one place in the code are one instruction.
    pub(super) fn lanes_have_met(&mut self) {
        self.touches.sort_by_key(|touch| touch.site);
        for site in self.touches.chunk_by(|a, b| a.site == b.site) {
            let mut instructions: Vec<([u32; LANES], u64)> = vec![];
            for touches in site.chunk_by(|a, b| a.lane == b.lane) {
                instructions.resize(instructions.len().max(touches.len()), ([0; LANES], 0));
                for ((offsets, mask), touch) in instructions.iter_mut().zip(touches) {
                    (offsets[touch.lane], *mask) = (touch.offset, *mask | 1 << touch.lane);
                }
            }
            let size = site[0].size.next_power_of_two().min(16);
            let conflicts = instructions.iter().map(|(offsets, mask)| bank_conflicts(offsets, *mask, size));
            self.counters.bank_conflicts += conflicts.sum::<u64>();
        }
        self.touches.clear();
        self.coalescer.clear();
    }

    pub(super) fn multiply(&mut self, wave: usize, memory: &AddressSpace) {
        self.counters.matrix_instructions += 1;
        self.is_busy = true;
        self.bursts[wave].end(memory, &mut self.counters);
    }

    pub(super) fn end_workgroup(&mut self, memory: &AddressSpace) {
        self.counters.busy_blocks += u64::from(std::mem::take(&mut self.is_busy));
        self.bursts.iter_mut().for_each(|burst| burst.end(memory, &mut self.counters));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wave_takes_a_request_for_each_lane_when_adjacent_lanes_read_different_rows() {
        let requests = |address: fn(usize) -> usize| {
            let mut coalescer = Coalescer::default();
            (0..LANES).filter(|&lane| coalescer.starts_request(lane, address(lane), 1)).count()
        };
        assert_eq!(requests(|lane| lane % 16 * 8192 + lane / 16 * 16), 64);
        assert_eq!(requests(|lane| lane * 16), 16);
    }
}
