//! AMX: eight registers that each hold a matrix, and their products in bf16.
//!
//! Stable Rust has no intrinsics for these instructions, and the compiler never uses their registers.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _MM_HINT_T0, _mm_prefetch};
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable, cast_ref};

use super::{LANES, Lanes};

/// The rows of one register. Each is a vector.
const REGISTER_ROWS: usize = 16;

/// Proves that this process may use the instructions.
#[derive(Clone, Copy)]
pub(crate) struct Amx(());

/// Runs instructions with an [`Amx::pause`] after each.
macro_rules! spaced {
    ($($instruction:literal),+; $($operands:tt)*) => {
        asm!($($instruction, ".rept 8", "nop", ".endr",)* $($operands)* options(nostack, preserves_flags))
    };
}

/// The shapes of the registers, as `LDTILECFG` reads them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Shapes {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Shapes {
    /// Registers 0 and 1 hold each side's sums of the upper rows, and 2 and 3 those of any lower rows. 4 and 5 hold
    /// those rows' left operands, and 6 and 7 each side's right one.
    const fn new(rows: usize) -> Self {
        let lower = rows.saturating_sub(REGISTER_ROWS);
        let each =
            [rows - lower, rows - lower, lower, lower, rows - lower, lower, REGISTER_ROWS, REGISTER_ROWS];
        let (mut shapes, mut register) =
            (Self { palette: 1, reserved: [0; _], row_bytes: [0; _], rows: [0; _] }, 0);
        while register < each.len() {
            shapes.rows[register] = each[register] as u8;
            shapes.row_bytes[register] = if each[register] == 0 { 0 } else { size_of::<Lanes>() as u16 };
            register += 1;
        }
        shapes
    }
}

/// For each number of rows.
static SHAPES: [Shapes; Amx::ROWS + 1] = {
    let (mut shapes, mut rows) = ([Shapes::new(0); Amx::ROWS + 1], 1);
    while rows < shapes.len() {
        shapes[rows] = Shapes::new(rows);
        rows += 1;
    }
    shapes
};

/// Linux traps the instructions until a process asks for them, since they enlarge its signal frames.
fn ask_permission() -> bool {
    cfg_select! {
        target_os = "linux" => {
            const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
            const XFEATURE_XTILEDATA: libc::c_long = 18;
            // SAFETY: the call takes no pointer.
            unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
        }
        _ => false,
    }
}

impl Amx {
    /// The most rows of [`Sums`].
    pub(crate) const ROWS: usize = 2 * REGISTER_ROWS;
    /// The terms that they take at once.
    pub(crate) const TERMS: usize = 2 * REGISTER_ROWS;
    /// The instructions that this takes.
    pub(crate) const GAPS: usize = 8;

    /// Keeps two of the instructions apart. While the core's other hardware thread is busy, they take 1.6 times as
    /// long on Sapphire Rapids if they touch. Otherwise this costs nothing.
    #[inline(always)]
    pub(crate) fn pause() {
        // SAFETY: the instructions do nothing.
        unsafe { asm!(".rept 8", "nop", ".endr", options(nomem, nostack, preserves_flags)) }
    }

    /// Starts to bring a line into the first-level cache, which keeps instructions apart as well. Any address is
    /// allowed.
    #[inline(always)]
    pub(crate) fn prefetch(line: *const Lanes) {
        // SAFETY: every x86-64 processor has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) }
    }

    pub(crate) fn detect() -> Option<Self> {
        const BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
        static USABLE: LazyLock<bool> = LazyLock::new(|| {
            // A processor with AVX-512 has leaf 7.
            is_x86_feature_detected!("avx512f")
                && __cpuid_count(7, 0).edx & BF16_AND_TILE == BF16_AND_TILE
                && ask_permission()
        });
        USABLE.then_some(Self(()))
    }

    /// # Safety
    ///
    /// Something must carry out the instructions.
    pub(crate) unsafe fn assume() -> Self {
        Self(())
    }

    /// Starts on the rows of one side and then the other, from zero unless they `resume`.
    ///
    /// # Safety
    ///
    /// The thread must have no other [`Sums`].
    #[inline(always)]
    pub(crate) unsafe fn begin(self, sums: &mut [Lanes], resume: bool) -> Sums<'_> {
        let rows = sums.len() / 2;
        assert!((1..=Self::ROWS).contains(&rows));
        let (wanted, mut current) = (&SHAPES[rows], Shapes::zeroed());
        let ([one, other], lower) = ([sums.as_ptr(), sums[rows..].as_ptr()], rows > REGISTER_ROWS);
        // SAFETY: both pointers are to whole shapes, and `sums` has every row that those name.
        unsafe {
            // Loading shapes takes 140 ns, and storing them 10.
            asm!("sttilecfg [{}]", in(reg) &raw mut current, options(nostack, preserves_flags));
            if cast_ref::<_, [u64; 8]>(&current) != cast_ref::<_, [u64; 8]>(wanted) {
                asm!("ldtilecfg [{}]", in(reg) wanted, options(readonly, nostack, preserves_flags));
            }
            if resume {
                spaced!(
                    "tileloadd tmm0, [{0} + {2}]", "tileloadd tmm1, [{1} + {2}]";
                    in(reg) one, in(reg) other, in(reg) size_of::<Lanes>(),
                );
                if lower {
                    spaced!(
                        "tileloadd tmm2, [{0} + {2}]", "tileloadd tmm3, [{1} + {2}]";
                        in(reg) one.add(REGISTER_ROWS), in(reg) other.add(REGISTER_ROWS), in(reg) size_of::<Lanes>(),
                    );
                }
            } else {
                asm!("tilezero tmm0", "tilezero tmm1", options(nomem, nostack, preserves_flags));
                if lower {
                    asm!("tilezero tmm2", "tilezero tmm3", options(nomem, nostack, preserves_flags));
                }
            }
        }
        Sums(sums)
    }

    /// Multiplies for some microseconds with no loads, and returns the operations.
    pub(crate) fn burst(self) -> usize {
        const ROUNDS: usize = 1 << 10;
        // Zeros would be multiplied faster than a model's numbers on a busy core. These are between ½ and 1 in size.
        let pair = |index: usize| (index as u32).wrapping_mul(0x9e37_79b9) & 0x807f_807f | 0x3f00_3f00;
        let operand: [_; Self::ROWS * LANES] = std::array::from_fn(pair);
        let mut sums = [[0.0; LANES]; 2 * Self::ROWS];
        // SAFETY: these are the thread's only sums.
        let mut sums = unsafe { self.begin(&mut sums, false) };
        sums.add(&operand, [&operand, &operand[LANES..]], 1, |_| Self::pause());
        for _ in 0..ROUNDS {
            // SAFETY: `begin` gave every register a shape.
            unsafe {
                spaced!(
                    "tdpbf16ps tmm0, tmm4, tmm6", "tdpbf16ps tmm1, tmm4, tmm7",
                    "tdpbf16ps tmm2, tmm5, tmm6", "tdpbf16ps tmm3, tmm5, tmm7";
                );
            }
        }
        ROUNDS * 2 * Self::ROWS * Self::TERMS * 2 * LANES
    }
}

/// Sums in the registers, which go back to memory when this is dropped.
pub(crate) struct Sums<'a>(&'a mut [Lanes]);

impl Sums<'_> {
    /// Adds the products of [`Amx::TERMS`] terms. `left` has a vector of those for each row. Each side of `right`
    /// has a vector of pairs for every two, `stride` vectors apart.
    ///
    /// After each instruction it calls `gap` with the next of `0..`[`Amx::GAPS`], for other work or a [`Amx::pause`].
    #[inline(always)]
    pub(crate) fn add<L, R>(
        &mut self,
        left: &[L],
        right: [&[R]; 2],
        stride: usize,
        mut gap: impl FnMut(usize),
    ) {
        let (rows, stride) = (self.0.len() / 2, stride * size_of::<Lanes>());
        assert!(size_of_val(left) >= rows * size_of::<Lanes>());
        for side in right {
            assert!(size_of_val(side) >= (REGISTER_ROWS - 1) * stride + size_of::<Lanes>());
        }
        let (left, lower) = (left.as_ptr().cast::<Lanes>(), rows > REGISTER_ROWS);
        macro_rules! run {
            ($gap:literal, $needed:expr, $instruction:literal $(, $operand:expr)*) => {
                if $needed {
                    // SAFETY: `begin` set the shapes, and the operands hold them.
                    unsafe { asm!($instruction, $(in(reg) $operand,)* options(readonly, nostack, preserves_flags)) }
                }
                gap($gap);
            };
        }
        run!(0, true, "tileloadd tmm6, [{} + {}]", right[0].as_ptr(), stride);
        run!(1, true, "tileloadd tmm4, [{} + {}]", left, size_of::<Lanes>());
        run!(2, true, "tdpbf16ps tmm0, tmm4, tmm6");
        run!(3, true, "tileloadd tmm7, [{} + {}]", right[1].as_ptr(), stride);
        run!(4, true, "tdpbf16ps tmm1, tmm4, tmm7");
        run!(5, lower, "tileloadd tmm5, [{} + {}]", left.wrapping_add(REGISTER_ROWS), size_of::<Lanes>());
        run!(6, lower, "tdpbf16ps tmm2, tmm5, tmm6");
        run!(7, lower, "tdpbf16ps tmm3, tmm5, tmm7");
    }
}

impl Drop for Sums<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let rows = self.0.len() / 2;
        let (one, other) = self.0.split_at_mut(rows);
        let (one, other) = (one.as_mut_ptr(), other.as_mut_ptr());
        // SAFETY: `begin` gave the registers the rows of each side.
        unsafe {
            spaced!(
                "tilestored [{0} + {2}], tmm0", "tilestored [{1} + {2}], tmm1";
                in(reg) one, in(reg) other, in(reg) size_of::<Lanes>(),
            );
            if rows > REGISTER_ROWS {
                spaced!(
                    "tilestored [{0} + {2}], tmm2", "tilestored [{1} + {2}], tmm3";
                    in(reg) one.add(REGISTER_ROWS), in(reg) other.add(REGISTER_ROWS), in(reg) size_of::<Lanes>(),
                );
            }
        }
    }
}
