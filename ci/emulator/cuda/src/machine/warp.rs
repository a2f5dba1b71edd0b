//! A warp's scheduler. Lanes that branch apart become paths; the path furthest back runs first, and paths
//! that meet become one. An instruction that needs other lanes makes its path wait for them.

use everyarch_emulator_device::Code;

use super::{ALL_LANES, Flow, Instruction, Machine, Outcome, Trap, first_lane, lanes, mask_of};

/// After this many turns of its loops, a warp lets the others run, in case it is waiting for one.
const LAPS_PER_TURN: u32 = 1 << 12;
/// No kernel that ends needs this many.
const MOST_LAPS: u32 = 1 << 24;

#[derive(Clone, Copy)]
struct Path {
    at: usize,
    lanes: u32,
    is_waiting: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum State {
    #[default]
    Ready,
    /// Some lanes sleep, and the rest wait or have exited.
    Asleep,
    AtBarrier(usize),
    Exited,
}

#[derive(Default)]
pub(super) struct Warp {
    pub(super) state: State,
    /// The instruction that ran last, for a trap's message.
    pub(super) at: usize,
    /// The lanes that have not exited.
    pub(super) live: u32,
    /// All of them, but for the path that is running.
    paths: Vec<Path>,
    /// Those that have slept since the warp was last woken.
    sleepers: Vec<Path>,
    /// Whether one of them only waits for its own block, so that the warp stays ready.
    is_polling: bool,
    laps: u32,
}

impl Warp {
    pub(super) fn start(&mut self, live: u32) {
        (self.state, self.live, self.laps) = (State::Ready, live, 0);
        self.paths.clear();
        self.park(0, live);
    }

    pub(super) fn wake(&mut self) {
        self.is_polling = false;
        while let Some(path) = self.sleepers.pop() {
            self.state = State::Ready;
            self.park(path.at, path.lanes);
        }
    }

    /// Runs until the warp exits, reaches a barrier, sleeps or has had its turn.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub(super) fn run(&mut self, machine: &mut Machine, code: &[Instruction]) -> Outcome {
        let last_lap = self.laps + LAPS_PER_TURN;
        while self.state == State::Ready && self.laps < last_lap {
            let runnable = (0..self.paths.len()).filter(|&index| !self.paths[index].is_waiting);
            match runnable.min_by_key(|&index| self.paths[index].at) {
                Some(index) => {
                    let path = self.paths.swap_remove(index);
                    self.follow(path, machine, code, last_lap)?;
                }
                None if self.is_polling => break,
                None if !self.sleepers.is_empty() => self.state = State::Asleep,
                None if self.paths.is_empty() => self.state = State::Exited,
                None => self.release_warp_barriers(machine, code)?,
            }
        }
        if self.laps > MOST_LAPS {
            let cause = format!("still looping after {MOST_LAPS} turns, so it is taken to hang");
            return Err(Trap::new(first_lane(self.live), Code::LAUNCH_TIMEOUT, cause));
        }
        Ok(())
    }

    /// Runs one path until another may deserve to run instead.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn follow(&mut self, path: Path, machine: &mut Machine, code: &[Instruction], last_lap: u32) -> Outcome {
        let Path { mut at, lanes: mut active, .. } = path;
        loop {
            let instruction = &code[at];
            self.at = at;
            let mask = match instruction.guard {
                None => active,
                Some((false, predicate)) => active & machine.registers.lanes_where(predicate),
                Some((true, predicate)) => active & !machine.registers.lanes_where(predicate),
            };
            if instruction.flow == Flow::Branch {
                let (taken, not_taken) = (instruction.offset as usize, instruction.mode as usize);
                let target = if mask == 0 { not_taken } else { taken };
                self.laps += u32::from(target <= at);
                let is_split = mask != 0 && mask != active;
                if is_split || self.laps >= last_lap || self.paths.iter().any(|other| other.at <= target) {
                    self.park(taken, mask);
                    self.park(not_taken, active & !mask);
                    return Ok(());
                }
                at = target;
                continue;
            }
            if mask != 0 {
                if instruction.flow != Flow::Next {
                    self.park(at + 1, active & !mask);
                    active = mask;
                    if !self.arrive(at, mask, machine, instruction)? {
                        return Ok(());
                    }
                }
                // SAFETY: this function has the features that handlers need.
                unsafe { (instruction.run)(machine, instruction, mask)? };
            }
            at += 1;
        }
    }

    /// Brings lanes to an instruction that exits or waits. Returns whether they go on to execute it.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn arrive(
        &mut self,
        at: usize,
        mask: u32,
        machine: &mut Machine,
        instruction: &Instruction,
    ) -> Outcome<bool> {
        if instruction.flow == Flow::Exit {
            self.live &= !mask;
            self.paths.iter_mut().for_each(|path| path.is_waiting = false);
            return Ok(false);
        }
        if matches!(instruction.flow, Flow::Sleep | Flow::Poll) {
            self.is_polling |= instruction.flow == Flow::Poll;
            self.sleepers.push(Path { at: at + 1, lanes: mask, is_waiting: false });
            return Ok(false);
        }
        if self.needed(mask, machine, instruction)? & !mask != 0 {
            match self.paths.iter().any(|other| other.at == at) {
                true => self.park(at, mask),
                false => self.paths.push(Path { at, lanes: mask, is_waiting: true }),
            }
            return Ok(false);
        }
        match instruction.flow {
            Flow::WarpBarrier => self.meet(mask, machine, instruction),
            Flow::Barrier => {
                self.state = State::AtBarrier(at);
                self.park(at + 1, mask);
            }
            _ => {}
        }
        Ok(instruction.flow != Flow::Barrier)
    }

    /// The lanes that those in `mask` wait for.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn needed(&self, mask: u32, machine: &Machine, instruction: &Instruction) -> Outcome<u32> {
        match instruction.flow {
            Flow::WholeWarp => Ok(ALL_LANES),
            Flow::Members | Flow::WarpBarrier => {
                let members = members(machine, instruction);
                if members.iter().fold(ALL_LANES, |common, named| common & named) == ALL_LANES {
                    return Ok(self.live);
                }
                match mask & mask_of(|lane| members[lane] & (1 << lane) == 0) {
                    0 => Ok(lanes(mask).fold(0, |all, lane| all | members[lane]) & self.live),
                    left_out => {
                        Err(Trap::undefined(first_lane(left_out), "the lane is not in its member mask"))
                    }
                }
            }
            _ => Ok(self.live),
        }
    }

    /// Orders the memory accesses of the lanes at a `bar.warp.sync`, group by group.
    fn meet(&self, mut mask: u32, machine: &mut Machine, instruction: &Instruction) {
        while mask != 0 {
            let group = members(machine, instruction)[first_lane(mask)] & self.live;
            machine
                .shared
                .races
                .warp_barrier(machine.warp, if group == self.live { ALL_LANES } else { group });
            mask &= !group;
        }
    }

    /// Every path is waiting. Only lanes at different `bar.warp.sync`s can still be waiting for each other.
    #[cold]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn release_warp_barriers(&mut self, machine: &mut Machine, code: &[Instruction]) -> Outcome {
        let mut waits = Vec::new();
        for path in &self.paths {
            waits.push((*path, self.needed(path.lanes, machine, &code[path.at])?));
        }
        for &(path, needed) in &waits {
            let is_partner =
                |&&(other, its): &&(Path, u32)| its == needed && code[other.at].flow == Flow::WarpBarrier;
            if waits.iter().filter(is_partner).fold(0, |all, (other, _)| all | other.lanes) == needed {
                self.meet(path.lanes, machine, &code[path.at]);
                self.paths.retain(|other| other.lanes & needed == 0);
                waits.iter().filter(is_partner).for_each(|(other, _)| self.park(other.at + 1, other.lanes));
                return Ok(());
            }
        }
        let (path, needed) = waits[0];
        self.at = path.at;
        let missing = needed & !path.lanes;
        let fate = if missing & self.live == 0 { "have exited" } else { "wait at another instruction" };
        let cause = format!(
            "divergence: lanes {:#010x} wait here for lanes {missing:#010x}, which {fate}",
            path.lanes
        );
        Err(Trap::undefined(first_lane(path.lanes), cause))
    }

    /// Leaves lanes to run later, with any others that are at the same place.
    #[inline]
    fn park(&mut self, at: usize, lanes: u32) {
        if lanes == 0 {
            return;
        }
        match self.paths.iter_mut().find(|other| other.at == at) {
            Some(other) => *other = Path { at, lanes: other.lanes | lanes, is_waiting: false },
            None => self.paths.push(Path { at, lanes, is_waiting: false }),
        }
    }
}

#[inline(always)]
fn members<'a>(machine: &'a Machine, instruction: &Instruction) -> &'a [u32; 32] {
    machine.registers.cells::<u32>(instruction.operands[instruction.offset as usize])
}
