//! Runs a launch: its blocks, their warps, and the memory that they see.

mod asynchrony;
mod copies;
mod global;
mod launch;
mod mbarrier;
mod races;
mod registers;
mod shared;
mod tensor_map;
mod warp;

use everyarch_emulator_device::{Burst, Code, Counters, is_tracing};

pub(crate) use asynchrony::CHUNK;
pub(crate) use copies::{Copies, Transfer};
pub(crate) use global::{Access, Global};
pub(crate) use launch::Launch;
pub(crate) use races::Reader;
pub(crate) use registers::{MOST_ROWS, Register, Registers, Row, Value};
pub(crate) use shared::{SHARED_BASE, SHARED_WINDOW, Shared};
pub(crate) use tensor_map::{TensorMap, swizzled};

/// Where the parameter space lies in the generic one. Only a bulk copy can read it there.
pub(crate) const PARAMETER_WINDOW: u64 = 0x0e00_0000_0000_0000;

pub(crate) const ALL_LANES: u32 = u32::MAX;

/// Executes an instruction in the lanes of a mask, which is never empty. It needs AVX2, FMA and F16C.
pub(crate) type Handler = unsafe fn(&mut Machine, &Instruction, u32) -> Outcome;

pub(crate) type Outcome<T = ()> = Result<T, Box<Trap>>;

/// A rule that a thread broke.
pub(crate) struct Trap {
    lane: usize,
    code: Code,
    cause: String,
}

impl Trap {
    const MISALIGNED_ADDRESS: Code = Code(716);

    #[cold]
    pub(crate) fn new(lane: usize, code: Code, cause: impl Into<String>) -> Box<Self> {
        Box::new(Self { lane, code, cause: cause.into() })
    }

    /// For what a card would let pass, with an undefined result.
    #[cold]
    pub(crate) fn undefined(lane: usize, cause: impl Into<String>) -> Box<Self> {
        Self::new(lane, Code::LAUNCH_FAILED, cause)
    }

    #[cold]
    pub(crate) fn misaligned(lane: usize, space: &str, address: u64, size: usize) -> Box<Self> {
        let cause = format!("misaligned {space} access of {size} bytes at {address:#x}");
        Self::new(lane, Self::MISALIGNED_ADDRESS, cause)
    }
}

/// What the warp's scheduler must do about an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    Next,
    /// Lanes go to `offset`, or to `mode` if the guard fails.
    Branch,
    Exit,
    /// It waits for the lanes that its operand number `offset` names.
    Members,
    /// Like `Members`, but they may be at another instruction of this kind.
    WarpBarrier,
    /// It waits for all 32 lanes.
    WholeWarp,
    /// It waits for every thread of the block that has not exited.
    Barrier,
    /// Its lanes go on after all other work has had a chance.
    Sleep,
    /// Its lanes go on after the rest of their block has had a chance.
    Poll,
}

pub(crate) struct Instruction {
    pub(crate) run: Handler,
    pub(crate) flow: Flow,
    /// Whether the predicate is negated, and the predicate.
    pub(crate) guard: Option<(bool, Register)>,
    /// The results, then the sources.
    pub(crate) operands: [Register; 14],
    /// An address's displacement, unless the flow gives it another meaning.
    pub(crate) offset: i64,
    /// Whatever else the opcode's decoder tells its handler.
    pub(crate) mode: u32,
}

impl Instruction {
    pub(crate) fn new(run: Handler) -> Self {
        Self { run, flow: Flow::Next, guard: None, operands: Default::default(), offset: 0, mode: 0 }
    }
}

/// All that an instruction can see while one warp runs.
pub(crate) struct Machine<'a> {
    pub(crate) registers: Registers,
    pub(crate) launch: &'a Launch,
    pub(crate) block: [u32; 3],
    pub(crate) warp: usize,
    pub(crate) global: Global<'a>,
    pub(crate) shared: &'a mut Shared,
    /// The unfinished `cp.async` of each warp.
    pub(crate) copies: &'a mut [Copies],
    pub(crate) counters: Counters,
    /// By warp.
    bursts: Vec<Burst>,
    pub(crate) matrix_fault: Option<MatrixFault>,
}

impl Machine<'_> {
    /// Counts the running warp's read of global memory.
    #[inline]
    pub(crate) fn count_read(&mut self, addresses: &[u64; 32], mask: u32, size: usize) {
        self.counters.global_bytes_read += u64::from(mask.count_ones()) * size as u64;
        if is_tracing() {
            lanes(mask).for_each(|lane| self.bursts[self.warp].add(addresses[lane], size));
        }
    }

    pub(crate) fn count_matrix_instruction(&mut self) {
        self.counters.matrix_instructions += 1;
        self.bursts[self.warp].end(self.global.memory, &mut self.counters);
    }
}

/// What an injected fault makes of a matrix instruction's results.
#[derive(Clone, Copy)]
pub(crate) enum MatrixFault {
    Wrong,
    Nan,
}

/// The lanes in a mask, from the lowest.
#[inline(always)]
pub(crate) fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % 32);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

pub(crate) fn first_lane(mask: u32) -> usize {
    mask.trailing_zeros() as usize % 32
}

/// The lanes for which a test holds.
#[inline(always)]
pub(crate) fn mask_of(test: impl Fn(usize) -> bool) -> u32 {
    let mut mask = 0;
    for lane in 0..32 {
        mask |= u32::from(test(lane)) << lane;
    }
    mask
}
