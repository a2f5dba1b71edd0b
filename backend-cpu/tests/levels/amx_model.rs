//! AMX in software, after the pseudocode of Intel's manual.
//!
//! A processor without AMX raises `SIGILL` at each of its instructions. The handler decodes the bytes that
//! the assembler made, and carries them out. Whatever the manual says would fault aborts the process.

use std::cell::{Cell, RefCell};
use std::sync::Once;
use std::{mem, ptr};

use libc::{c_int, c_void, siginfo_t, ucontext_t};

/// 16 rows of 16 words.
type Register = [[u32; 16]; 16];

struct Unit {
    config: [u8; 64],
    registers: [Register; 8],
}

thread_local! {
    static UNIT: RefCell<Unit> = const { RefCell::new(Unit { config: [0; 64], registers: [[[0; 16]; 16]; 8] }) };
    /// Products that this thread has carried out.
    pub(crate) static PRODUCTS: Cell<usize> = const { Cell::new(0) };
    /// Makes this thread's products lose their last term.
    pub(crate) static FAULTY: Cell<bool> = const { Cell::new(false) };
}

fn flush(value: f32) -> f32 {
    if value.is_subnormal() { 0f32.copysign(value) } else { value }
}

impl Unit {
    /// A register's rows, and the words in each.
    fn shape(&self, register: usize) -> (usize, usize) {
        let (rows, bytes) = (self.config[48 + register], self.config[16 + 2 * register]);
        assert!(self.config[0] == 1 && rows > 0 && bytes % 4 == 0, "tmm{register} is not configured");
        (rows.into(), usize::from(bytes) / 4)
    }

    fn configure(&mut self, config: [u8; 64]) {
        let zeros = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
        assert!(config[0] == 1 && zeros(&config[1..16]) && zeros(&config[32..48]) && zeros(&config[56..]));
        for (&bytes, &rows) in config[16..32].as_chunks().0.iter().zip(&config[48..]) {
            let bytes = u16::from_le_bytes(bytes);
            assert!(bytes <= 64 && rows <= 16 && (bytes == 0) == (rows == 0));
        }
        self.config = config;
        self.registers.as_flattened_mut().fill([0; 16]);
    }

    /// `TDPBF16PS`.
    fn multiply(&mut self, sums: usize, left: usize, right: usize) {
        let ((rows, columns), steps) = (self.shape(sums), self.shape(left).1);
        assert!(sums != left && sums != right && left != right);
        assert!(self.shape(left).0 == rows && self.shape(right) == (steps, columns));
        let term = |pair: u32, half: usize| flush(f32::from_bits(pair >> (16 * half) << 16));
        for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
            let [even, odd] = [0, 1].map(|half| {
                (0..steps - half * usize::from(FAULTY.get())).fold(0.0, |sum, step| {
                    let (a, b) = (self.registers[left][row][step], self.registers[right][step][column]);
                    // A product of two bf16 is exact, so this is a fused multiply-add.
                    flush(term(a, half) * term(b, half) + sum)
                })
            });
            let sum = &mut self.registers[sums][row][column];
            *sum = flush(flush(f32::from_bits(*sum)) + flush(even + odd)).to_bits();
        }
        PRODUCTS.set(PRODUCTS.get() + 1);
    }
}

/// An instruction with a VEX prefix of three bytes.
struct Instruction {
    opcode: u8,
    /// 0 for no implied prefix, then 66, F3 and F2.
    prefix: u8,
    /// The registers named by ModRM's `reg` and `r/m`, and by `vvvv`.
    registers: [usize; 3],
    /// Base plus displacement, and scaled index.
    memory: (usize, usize),
    len: usize,
}

impl Instruction {
    fn decode(byte: impl Fn(usize) -> u8, register: impl Fn(u8) -> usize) -> Self {
        assert!(byte(0) == 0xc4 && byte(1) & 0x1f == 2 && byte(2) & 0x84 == 0, "not an AMX instruction");
        let (high_index, high_base) = (!byte(1) >> 3 & 8, !byte(1) >> 2 & 8);
        let (mode, reg, rm) = (byte(4) >> 6, byte(4) >> 3 & 7, byte(4) & 7);
        let (mut base, mut stride, mut len) = (rm, 0, 5);
        if mode != 3 && rm == 4 {
            let index = byte(5) >> 3 & 7 | high_index;
            (base, stride, len) =
                (byte(5) & 7, if index == 4 { 0 } else { register(index) << (byte(5) >> 6) }, 6);
        }
        assert!(mode != 2 && (mode, base) != (0, 5), "32-bit displacements are not modelled");
        let displacement = if mode == 1 { byte(len).cast_signed() } else { 0 };
        Self {
            opcode: byte(3),
            prefix: byte(2) & 3,
            registers: [reg, rm, !byte(2) >> 3 & 15].map(usize::from),
            memory: (register(base | high_base).wrapping_add_signed(displacement.into()), stride),
            len: len + usize::from(mode == 1),
        }
    }

    /// # Safety
    ///
    /// The program must be allowed to touch the memory that the instruction names.
    unsafe fn execute(&self, unit: &mut Unit) {
        let ([first, second, third], (base, stride)) = (self.registers, self.memory);
        let row = |row: usize| ptr::with_exposed_provenance_mut::<u8>(base + row * stride);
        // SAFETY: as the caller vouches.
        unsafe {
            match (self.opcode, self.prefix) {
                (0x49, 0) => unit.configure(row(0).cast::<[u8; 64]>().read()),
                (0x49, 1) => row(0).cast::<[u8; 64]>().write(unit.config),
                (0x49, 3) => {
                    unit.shape(first);
                    unit.registers[first].fill([0; 16]);
                }
                (0x4b, 2 | 3) => {
                    let (rows, words) = unit.shape(first);
                    for (index, held) in unit.registers[first][..rows].iter_mut().enumerate() {
                        let (held, stored) = (held.as_mut_ptr().cast::<u8>(), row(index));
                        let (from, to) = if self.prefix == 3 { (stored, held) } else { (held, stored) };
                        to.copy_from(from, 4 * words);
                    }
                }
                (0x5c, 2) => unit.multiply(first, second, third),
                other => panic!("{other:x?} is not modelled"),
            }
        }
    }
}

extern "C" fn trap(_: c_int, _: *mut siginfo_t, context: *mut c_void) {
    use libc::{REG_R8, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI, REG_RSP};
    const FIRST_EIGHT: [c_int; 8] = [REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI];
    // SAFETY: the kernel passes the context of a thread that stopped at an instruction of its own.
    unsafe {
        let saved = &mut (*context.cast::<ucontext_t>()).uc_mcontext.gregs;
        let code = ptr::with_exposed_provenance::<u8>(saved[REG_RIP as usize] as usize);
        let register = |number: u8| {
            let place =
                FIRST_EIGHT.get(usize::from(number)).copied().unwrap_or(REG_R8 + c_int::from(number) - 8);
            saved[place as usize] as usize
        };
        let instruction = Instruction::decode(|index| code.add(index).read(), register);
        UNIT.with_borrow_mut(|unit| instruction.execute(unit));
        saved[REG_RIP as usize] += instruction.len as i64;
    }
}

/// From now on, every thread of the process has a unit of its own.
pub(crate) fn install() {
    static ONCE: Once = Once::new();
    // SAFETY: zeros are a valid action, and `trap` has the signature that `SA_SIGINFO` asks for.
    ONCE.call_once(|| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (trap as *const () as usize, libc::SA_SIGINFO);
        assert_eq!(libc::sigaction(libc::SIGILL, &action, ptr::null_mut()), 0);
    });
}
