//! One workgroup at a time on one host thread. Each lane runs until it needs the rest of its wave, and each
//! wave until it needs the rest of the workgroup.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use corosensei::{Coroutine, CoroutineResult, Yielder};
use everyarch_emulator_device::{AddressSpace, Blocks, Code, Counters, signal};

use super::arena::{Arena, LaneStack};
use super::global::{Global, Refusal};
use super::shared::Shared;
use super::traffic::Traffic;
use super::wave::{self, MatrixFault, Meeting};
use super::{Access, Failure, LANES, Launch, Trap};
use crate::host::is_beside;

type Outcome<T = ()> = Result<T, Box<Trap>>;

/// A lane that waits for its wave.
#[derive(Clone, Copy)]
struct Arrival {
    meeting: Meeting,
    /// On the lane's stack, and of the type that the meeting takes.
    operands: *mut c_void,
    site: usize,
}

/// A lane's fiber. It yields whenever it arrives at a meeting, and for good if it breaks a rule.
struct Lane {
    fiber: Coroutine<(), Outcome<Arrival>, (), LaneStack>,
    /// The meeting that it waits at.
    arrival: Option<Arrival>,
}

/// Where a wave has stopped.
enum Halt {
    End,
    Barrier {
        thread: usize,
        site: usize,
    },
    /// Some lanes sleep, and the rest wait or have ended.
    Sleep,
}

impl Drop for Lane {
    fn drop(&mut self) {
        // SAFETY: neither a kernel nor a suspended callback has anything to drop.
        unsafe { self.fiber.force_reset() };
    }
}

/// What the builtins see, field for field as builtins.h declares it.
#[repr(C)]
struct Interface {
    thread: Cell<u32>,
    block: Cell<[u32; 3]>,
    shared: usize,
    access: extern "C" fn(&Workgroup, Access, usize, usize, usize, usize),
    release: extern "C" fn(&Workgroup),
    meet: extern "C" fn(&Workgroup, Meeting, *mut c_void, usize),
    refuse: unsafe extern "C" fn(&Workgroup, *const c_char, usize),
    publish: extern "C" fn(&Workgroup, usize, u32, usize),
    nanoseconds: extern "C" fn() -> u64,
}

#[derive(Clone)]
struct Thread {
    /// Valid while the thread's fiber lives.
    yielder: Cell<*const Yielder<(), Outcome<Arrival>>>,
    has_unreleased_stores: Cell<bool>,
}

/// The interface comes first, so that a pointer to it is a pointer to this.
#[repr(C)]
pub(super) struct Workgroup<'a> {
    interface: Interface,
    launch: &'a Launch,
    arena: &'a Arena,
    matrix_fault: Option<MatrixFault>,
    threads: Vec<Thread>,
    global: RefCell<Global<'a>>,
    shared: RefCell<Shared>,
    traffic: RefCell<Traffic>,
}

fn trap(code: Code, cause: String, thread: usize, site: usize) -> Box<Trap> {
    Box::new(Trap { code, cause, thread, site })
}

impl<'a> Workgroup<'a> {
    pub(super) fn new(
        launch: &'a Launch,
        memory: &'a AddressSpace,
        arena: &'a Arena,
        matrix_fault: Option<MatrixFault>,
    ) -> Self {
        let thread = Thread { yielder: Cell::new(ptr::null()), has_unreleased_stores: Cell::new(false) };
        Self {
            interface: Interface {
                thread: Cell::default(),
                block: Cell::default(),
                shared: arena.shared(),
                access,
                release,
                meet,
                refuse,
                publish,
                nanoseconds,
            },
            launch,
            arena,
            matrix_fault,
            threads: vec![thread; launch.shape.threads() as usize],
            global: RefCell::new(Global::new(memory)),
            shared: RefCell::new(Shared::new(launch.shape.shared_bytes as usize)),
            traffic: RefCell::new(Traffic::new(launch.shape.threads() as usize)),
        }
    }

    /// What all of its workgroups have done.
    pub(super) fn counters(&self) -> Counters {
        let global = self.global.borrow();
        Counters {
            global_bytes_read: global.bytes_read,
            global_bytes_written: global.bytes_written,
            ..self.traffic.borrow().counters.clone()
        }
    }

    pub(super) fn run(&self, block: [u32; 3], blocks: &mut Blocks) -> Result<(), Failure> {
        self.interface.block.set(block);
        self.shared.borrow_mut().reset();
        let mut lanes: Vec<_> = (0..self.threads.len()).map(|thread| self.start(thread)).collect();
        let mut waves: Vec<_> = lanes.chunks_mut(LANES).enumerate().collect();
        // A card promises no order among waves, so neighbouring workgroups take opposite ones.
        if (block[0] ^ block[1] ^ block[2]) % 2 == 1 {
            waves.reverse();
        }
        loop {
            // As on the card, a barrier does not wait for a wave that has ended.
            let (mut waiting, mut is_asleep) = (None, false);
            for (wave, lanes) in &mut waves {
                match self.run_wave(*wave, lanes).map_err(Failure::Trap)? {
                    Halt::End => {}
                    Halt::Barrier { thread, site } => waiting = Some((thread, site)),
                    Halt::Sleep => is_asleep = true,
                }
            }
            self.global.borrow_mut().undo_lost_stores();
            if is_asleep {
                blocks.pause().map_err(Failure::Elsewhere)?;
                continue;
            }
            let Some((thread, site)) = waiting else {
                self.traffic.borrow_mut().end_workgroup(self.global.borrow().memory);
                return Ok(());
            };
            self.tick(None, thread, site).map_err(Failure::Trap)?;
            waves.iter_mut().flat_map(|(_, lanes)| lanes.iter_mut()).for_each(|lane| lane.arrival = None);
        }
    }

    fn start(&self, thread: usize) -> Lane {
        self.threads[thread].has_unreleased_stores.set(false);
        let lane = move |yielder: &Yielder<_, _>, ()| {
            self.threads[thread].yielder.set(yielder);
            // SAFETY: the argument has the size that the kernel takes, and it touches no memory unchecked.
            unsafe { (self.launch.host.run)(ptr::from_ref(self).cast(), self.launch.argument.as_ptr()) }
        };
        // SAFETY: `run` drops every lane before it returns.
        let fiber = unsafe { Coroutine::with_stack_unchecked(self.arena.stack(thread), lane) };
        Lane { fiber, arrival: None }
    }

    /// Runs a wave until it cannot go on by itself.
    fn run_wave(&self, wave: usize, lanes: &mut [Lane]) -> Outcome<Halt> {
        loop {
            let mut operands = [ptr::null_mut(); LANES];
            let (mut leader, mut is_asleep): (Option<(usize, Arrival)>, _) = (None, false);
            for (index, lane) in lanes.iter_mut().enumerate().filter(|(_, lane)| !lane.fiber.done()) {
                let thread = wave * LANES + index;
                self.interface.thread.set(thread as u32);
                let arrival = match lane.arrival.take() {
                    Some(arrival) => arrival,
                    None => match lane.fiber.resume(()) {
                        CoroutineResult::Yield(arrival) => arrival?,
                        CoroutineResult::Return(()) => continue,
                    },
                };
                if arrival.meeting == Meeting::Sleep {
                    is_asleep = true;
                    continue;
                }
                lane.arrival = Some(arrival);
                let (first, Arrival { meeting, .. }) = *leader.get_or_insert((thread, arrival));
                if arrival.meeting != meeting {
                    let own = arrival.meeting;
                    let cause =
                        format!("divergent wave: this is a {own:?}, and thread {first} is at a {meeting:?}");
                    return Err(trap(Code::LAUNCH_FAILED, cause, thread, arrival.site));
                }
                operands[index] = arrival.operands;
            }
            self.traffic.borrow_mut().lanes_have_met();
            if is_asleep {
                return Ok(Halt::Sleep);
            }
            let Some((thread, Arrival { meeting, site, .. })) = leader else { return Ok(Halt::End) };
            match meeting {
                Meeting::Barrier => return Ok(Halt::Barrier { thread, site }),
                Meeting::Sleep => unreachable!("a sleeping lane leads no meeting"),
                Meeting::WaveBarrier => self.tick(Some(wave), thread, site)?,
                _ if operands.contains(&ptr::null_mut()) => {
                    let cause =
                        format!("divergent wave: a {meeting:?} needs all 64 lanes, and some have ended");
                    return Err(trap(Code::LAUNCH_FAILED, cause, thread, site));
                }
                // SAFETY: each lane is suspended, with operands of this type on its own stack.
                Meeting::Permute => wave::permute(operands.map(|lane| unsafe { &mut *lane.cast() })),
                Meeting::MultiplyF16 | Meeting::MultiplyBf16 | Meeting::MultiplyI8 => {
                    // SAFETY: as above.
                    let fragments = operands.map(|lane| unsafe { &mut *lane.cast() });
                    match meeting {
                        Meeting::MultiplyF16 => wave::multiply(fragments, wave::from_f16, self.matrix_fault),
                        Meeting::MultiplyI8 => wave::multiply_integers(fragments, self.matrix_fault),
                        _ => wave::multiply(fragments, wave::from_bf16, self.matrix_fault),
                    }
                    self.traffic.borrow_mut().multiply(wave, self.global.borrow().memory);
                }
            }
            lanes.iter_mut().for_each(|lane| lane.arrival = None);
        }
    }

    fn tick(&self, wave: Option<usize>, thread: usize, site: usize) -> Outcome {
        match self.shared.borrow_mut().barrier(wave) {
            true => Ok(()),
            false => {
                Err(trap(Code::LAUNCH_TIMEOUT, "it goes through barriers for ever".into(), thread, site))
            }
        }
    }

    fn thread(&self) -> usize {
        self.interface.thread.get() as usize
    }

    /// Goes from the running lane back to its wave.
    fn suspend(&self, why: Outcome<Arrival>) {
        // SAFETY: only the running lane gets here, and its yielder lives as long as it does.
        unsafe { &*self.threads[self.thread()].yielder.get() }.suspend(why);
    }

    /// Ends the running lane. It is never resumed, so the access that was refused never happens.
    #[cold]
    fn stop(&self, code: Code, cause: String, site: usize) {
        self.suspend(Err(trap(code, cause, self.thread(), site)));
    }
}

extern "C" fn access(
    group: &Workgroup,
    access: Access,
    address: usize,
    size: usize,
    alignment: usize,
    site: usize,
) {
    let thread = group.thread();
    if group.arena.private(thread).contains(&address) {
        return;
    }
    let is_shared = group.arena.is_near_shared(address);
    let offset = address.wrapping_sub(group.arena.shared()) as isize;
    // The card would split such an access and run at a fraction of its speed, and NVIDIA's would fault.
    if address & (alignment - 1) != 0 {
        let (space, at) = if is_shared { ("shared", offset as usize) } else { ("global", address) };
        let cause = format!("misaligned {space} {} of {size} bytes at {at:#x}", access.noun());
        return group.stop(Code::ILLEGAL_ADDRESS, cause, site);
    }
    if access != Access::Read {
        group.threads[thread].has_unreleased_stores.set(true);
    }
    match (access, is_shared) {
        (Access::Read | Access::Write, true) => {
            group.traffic.borrow_mut().touch_shared(thread, offset as u32, size, site)
        }
        (Access::Read, false) => group.traffic.borrow_mut().read_global(thread, address, size, site),
        _ => {}
    }
    let refusal = if is_shared {
        group.shared.borrow_mut().check(access, thread, offset, size).err()
    } else {
        match group.global.borrow_mut().check(access, address, size) {
            Ok(()) => None,
            Err(Refusal::OutOfBounds(_)) if access == Access::Read && is_beside(address, site) => None,
            Err(Refusal::OutOfBounds(cause)) => Some((Code::ILLEGAL_ADDRESS, cause)),
            Err(Refusal::Unwritten(cause)) => Some((Code::LAUNCH_FAILED, cause)),
        }
    };
    if let Some((code, cause)) = refusal {
        group.stop(code, cause, site);
    }
}

/// An atomic store, which another card may be waiting for.
extern "C" fn publish(group: &Workgroup, address: usize, value: u32, site: usize) {
    let memory = group.global.borrow().memory;
    if memory.is_cached_by_peer(address as u64) {
        let cause = "an atomic store to a peer's ordinary memory, which is coherent only between launches";
        return group.stop(Code::LAUNCH_FAILED, cause.into(), site);
    }
    access(group, Access::Write, address, size_of::<u32>(), align_of::<u32>(), site);
    if memory.delivers(address as u64) {
        // SAFETY: the access has been checked.
        unsafe { AtomicU32::from_ptr(address as *mut u32) }.store(value, Ordering::Release);
        signal();
    }
}

extern "C" fn nanoseconds() -> u64 {
    everyarch_emulator_device::nanoseconds()
}

extern "C" fn release(group: &Workgroup) {
    group.threads[group.thread()].has_unreleased_stores.set(false);
}

extern "C" fn meet(group: &Workgroup, meeting: Meeting, operands: *mut c_void, site: usize) {
    if meeting == Meeting::Barrier && group.threads[group.thread()].has_unreleased_stores.get() {
        let cause = "s_barrier does not wait for stores, and no release fence has come after this thread's";
        return group.stop(Code::LAUNCH_FAILED, cause.into(), site);
    }
    group.suspend(Ok(Arrival { meeting, operands, site }));
}

unsafe extern "C" fn refuse(group: &Workgroup, what: *const c_char, site: usize) {
    // SAFETY: the builtins pass a literal.
    let cause = format!("{} is not emulated", unsafe { CStr::from_ptr(what) }.to_string_lossy());
    group.stop(Code::NOT_SUPPORTED, cause, site);
}
