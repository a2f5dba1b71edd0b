//! A launch, and the running of its blocks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use everyarch_emulator_device::{
    AddressSpace, Blocks, Burst, Code, Counters, Error, Faults, Kernel, Result, Shape, lock, run_blocks,
};

use super::warp::{State, Warp};
use super::{ALL_LANES, Copies, Global, Machine, MatrixFault, Registers, Row, Shared, Trap, first_lane};
use crate::ptx::Entry;

/// What a register holds before it is written: a NaN, and no valid address or likely count.
const POISON: u32 = 0xffc0_ffc0;

/// A kernel with its arguments.
pub(crate) struct Launch {
    pub(crate) entry: Arc<Entry>,
    pub(crate) shape: Shape,
    pub(crate) parameters: Vec<u8>,
    /// The card's compute capability.
    pub(crate) sm: u32,
    pub(crate) is_unloaded: Arc<AtomicBool>,
}

/// The memory that one host thread runs blocks in. It is kept between launches and never cleared.
#[derive(Default)]
struct Workspace {
    rows: Vec<Row>,
    warps: Vec<Warp>,
    copies: Vec<Copies>,
    shared: Shared,
}

static IDLE: Mutex<Vec<Workspace>> = Mutex::new(Vec::new());

impl Kernel for Launch {
    fn name(&self) -> &str {
        &self.entry.name
    }

    fn run(&self, memory: &AddressSpace) -> Result<Counters> {
        if self.is_unloaded.load(Ordering::Relaxed) {
            let cause = format!("a graph runs kernel {}, whose module has been unloaded", self.name());
            return Err(Error::violation(Code::LAUNCH_FAILED, cause));
        }
        // Asked now and not when it was queued, because a graph outlasts a fault's switch.
        let faults = Faults::get()?;
        let fault = (faults.gives_nan_in(self.name()).then_some(MatrixFault::Nan))
            .or(faults.corrupts_matrix_results_of(self.name()).then_some(MatrixFault::Wrong));
        run_blocks(self.name(), self.shape.grid, memory, |blocks| {
            let mut workspace = lock(&IDLE).pop().unwrap_or_default();
            // After a failure the workspace is dropped, with whatever was under way in it.
            let counters = self.run_in(&mut workspace, memory, fault, blocks)?;
            lock(&IDLE).push(workspace);
            Ok(counters)
        })
    }
}

impl Launch {
    fn run_in(
        &self,
        workspace: &mut Workspace,
        memory: &AddressSpace,
        matrix_fault: Option<MatrixFault>,
        blocks: &mut Blocks,
    ) -> Result<Counters> {
        let Workspace { rows, warps, copies, shared } = workspace;
        let count = self.shape.threads().div_ceil(32) as usize;
        rows.resize(rows.len().max(count * self.entry.program().rows), Row([POISON; 32]));
        warps.resize_with(warps.len().max(count), Warp::default);
        copies.resize_with(copies.len().max(count), Copies::default);
        shared.prepare(self.entry.static_shared + self.shape.shared_bytes, self.entry.shared_granule);
        let mut machine = Machine {
            registers: self.registers_of(0, rows),
            launch: self,
            block: [0; 3],
            warp: 0,
            global: Global::new(memory),
            shared,
            copies: &mut copies[..count],
            counters: Counters::default(),
            bursts: vec![Burst::default(); count],
            matrix_fault,
        };
        while let Some(block) = blocks.next() {
            machine.block = block;
            let before = machine.counters.matrix_instructions;
            self.run_block(&mut machine, &mut warps[..count], rows, blocks)?;
            machine.counters.busy_blocks += u64::from(machine.counters.matrix_instructions > before);
            machine.bursts.iter_mut().for_each(|burst| burst.end(memory, &mut machine.counters));
        }
        machine.counters.bank_conflicts = machine.shared.bank_conflicts;
        Ok(machine.counters)
    }

    fn registers_of(&self, warp: usize, rows: &mut [Row]) -> Registers {
        let count = self.entry.program().rows;
        // SAFETY: the rows and the constants are this program's, and outlive the machine. They are
        // reached only through its one `Registers`.
        unsafe { Registers::new(rows[warp * count..][..count].as_mut_ptr(), self.entry.constants()) }
    }

    fn run_block(
        &self,
        machine: &mut Machine,
        warps: &mut [Warp],
        rows: &mut [Row],
        blocks: &mut Blocks,
    ) -> Result {
        let program = self.entry.program();
        machine.shared.begin_block(self.entry.is_asynchronous.then_some(warps.len()));
        for (index, warp) in warps.iter_mut().enumerate() {
            warp.start(!ALL_LANES.unbounded_shl(self.shape.threads() - 32 * index as u32));
            machine.registers = self.registers_of(index, rows);
            for &register in &program.undefined {
                machine.registers.set::<u32>(register, &[POISON; 32], ALL_LANES);
            }
        }
        loop {
            for (index, warp) in warps.iter_mut().enumerate().filter(|(_, warp)| warp.state == State::Ready) {
                (machine.warp, machine.registers) = (index, self.registers_of(index, rows));
                // SAFETY: `cuInit` has checked the host's features.
                let outcome = unsafe { warp.run(machine, &program.instructions) };
                outcome.map_err(|trap| self.describe(machine.block, index, warp.at, &trap))?;
            }
            if warps.iter().all(|warp| warp.state == State::Exited) {
                machine.copies.iter_mut().for_each(|copies| copies.abandon(machine.shared));
                return machine.shared.asynchrony.end_block().map_err(|(warp, cause)| {
                    self.describe(machine.block, warp, warps[warp].at, &Trap::undefined(0, cause))
                });
            }
            if warps.iter().all(|warp| warp.state != State::Ready) {
                match warps.iter().any(|warp| warp.state == State::Asleep) {
                    true => blocks.pause()?,
                    false => self.pass_barrier(machine, warps)?,
                }
            }
            warps.iter_mut().for_each(Warp::wake);
        }
    }

    /// Threads that have exited count as arrived, as they do on a card.
    fn pass_barrier(&self, machine: &mut Machine, warps: &mut [Warp]) -> Result {
        let mut first = None;
        for (index, warp) in warps.iter_mut().enumerate() {
            let State::AtBarrier(at) = warp.state else { continue };
            let (other, others_at) = *first.get_or_insert((index, at));
            if others_at != at {
                let line = self.entry.program().lines[others_at];
                let cause = format!("divergence: warp {other} waits at another barrier, on line {line}");
                return Err(self.describe(
                    machine.block,
                    index,
                    at,
                    &Trap::undefined(first_lane(warp.live), cause),
                ));
            }
            warp.state = State::Ready;
        }
        machine.shared.races.barrier();
        machine.shared.asynchrony.barrier();
        Ok(())
    }

    fn describe(&self, [x, y, z]: [u32; 3], warp: usize, at: usize, trap: &Trap) -> Error {
        let (thread, place) = (32 * warp + trap.lane, self.entry.quote(self.entry.program().lines[at]));
        let who = format!("kernel {}, block ({x}, {y}, {z}), thread {thread}", self.name());
        Error::violation(trap.code, format!("{who}, {place}: {}", trap.cause))
    }
}
