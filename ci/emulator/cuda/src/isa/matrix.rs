//! `ldmatrix` and `mma`.
//!
//! With `g = lane / 4` and `t = lane % 4`, one register across a warp is an 8 x 8 matrix of 16-bit elements
//! in which a lane holds `(g, 2t)` and `(g, 2t + 1)`. So a register's bytes are that matrix, row by row.
//! - A: register `r` has rows `8 (r % 2) + g`, and columns `8 (r / 2) + 2t` and the next.
//! - B: register `r` has column `g`, and rows `8r + 2t` and the next. Its bytes are the transpose.
//! - C and D, in f32: register `r` has row `8 (r / 2) + g` and column `2t + r % 2`.
//!
//! With signed bytes, a register of A or B has four terms from `4t` on in place of two, and C and D are in s32.

use std::arch::x86_64::*;

use super::access::{Place, Targets, take_space};
use super::{elements, exactly, unknown_form};
use crate::machine::{
    ALL_LANES, Flow, Handler, Instruction, Machine, MatrixFault, Outcome, Reader, Trap, Value, first_lane,
};
use crate::ptx::{Decoder, Operand, Parsed, Type};

/// The eight rows of a register, seen as a matrix of 16-bit elements.
type Matrix = [__m128i; 8];

pub(super) fn decode_load(d: &mut Decoder, operands: &[Operand]) -> Parsed<()> {
    d.needs(75, 65)?;
    for modifier in ["sync", "aligned", "m8n8", "b16"] {
        d.require(&[modifier])?;
    }
    let (count, run): (usize, Handler) = match (d.require(&["x1", "x2", "x4"])?, d.take("trans")) {
        ("x1", false) => (1, load::<1, false>),
        ("x1", true) => (1, load::<1, true>),
        ("x2", false) => (2, load::<2, false>),
        ("x2", true) => (2, load::<2, true>),
        (_, false) => (4, load::<4, false>),
        (_, true) => (4, load::<4, true>),
    };
    let [results, address] = exactly(operands)?;
    let space = take_space(d);
    let place = Place::new(d, address, space, 16)?;
    let results =
        elements(results, count)?.iter().map(|r| d.result(r, Type::B32)).collect::<Parsed<Vec<_>>>()?;
    let statement = d.emit(run, &results, &[place.base]);
    statement.flow = Flow::WholeWarp;
    place.apply_to(statement);
    Ok(())
}

/// Lane `8j + r` points to row `r` of matrix `j`.
#[target_feature(enable = "avx2,fma,f16c")]
fn load<const N: usize, const TRANSPOSED: bool>(
    machine: &mut Machine,
    instruction: &Instruction,
    _: u32,
) -> Outcome {
    let pointing = ALL_LANES >> (32 - 8 * N);
    // Turing wants a valid address even from the lanes that it does not use.
    let checked = if machine.launch.sm <= 75 { ALL_LANES } else { pointing };
    let targets = Targets::new(machine, instruction, instruction.operands[N], checked);
    if targets.global != 0 {
        return Err(Trap::undefined(first_lane(targets.global), "ldmatrix reads only shared memory"));
    }
    let offsets = machine.shared.locate(&targets.addresses, checked, 16)?;
    machine.shared.read(machine.warp, Reader::Warp, &offsets, pointing, 16)?;
    let bytes = machine.shared.bytes().as_ptr();
    for (&result, offsets) in instruction.operands[..N].iter().zip(offsets.as_chunks::<8>().0) {
        let mut matrix = [_mm_setzero_si128(); 8];
        for (row, &offset) in matrix.iter_mut().zip(offsets) {
            // SAFETY: the access has been checked.
            *row = unsafe { _mm_loadu_si128(bytes.add(offset as usize).cast()) };
        }
        let matrix = if TRANSPOSED { transpose(matrix) } else { matrix };
        // SAFETY: both are 128 bytes of integers.
        let cells = unsafe { std::mem::transmute::<Matrix, [u32; 32]>(matrix) };
        machine.registers.set::<u32>(result, &cells, ALL_LANES);
    }
    Ok(())
}

pub(super) fn decode_multiply(d: &mut Decoder, operands: &[Operand]) -> Parsed<()> {
    d.require(&["sync"])?;
    d.require(&["aligned"])?;
    let shape = d.require(&["m16n8k8", "m16n8k16", "m8n8k16", "m16n8k32"])?;
    let layouts = [d.require(&["row", "col"])?, d.require(&["row", "col"])?];
    let [sum, left, right, addend] = [d.take_type()?, d.take_type()?, d.take_type()?, d.take_type()?];
    let sum_type = if left == Type::S8 { Type::S32 } else { Type::F32 };
    if layouts != ["row", "col"] || [sum, addend] != [sum_type; 2] || left != right {
        return unknown_form();
    }
    let (steps, run, (sm, version)): (usize, Handler, _) = match (shape, left) {
        ("m16n8k8", Type::F16) => (1, multiply::<1, false>, (75, 65)),
        ("m16n8k8", Type::Bf16) => (1, multiply::<1, true>, (80, 70)),
        ("m16n8k16", Type::F16) => (2, multiply::<2, false>, (80, 70)),
        ("m16n8k16", Type::Bf16) => (2, multiply::<2, true>, (80, 70)),
        ("m8n8k16", Type::S8) => (1, multiply_bytes::<1>, (75, 65)),
        ("m16n8k32", Type::S8) => (2, multiply_bytes::<2>, (80, 70)),
        _ => return unknown_form(),
    };
    d.needs(sm, version)?;
    let [results, a, b, c] = exactly(operands)?;
    let (mut sources, halves) = (Vec::new(), if shape == "m8n8k16" { 1 } else { 2 });
    for (vector, count, element) in
        [(c, 2 * halves, sum_type), (a, halves * steps, Type::B32), (b, steps, Type::B32)]
    {
        for operand in elements(vector, count)? {
            sources.push(d.source(operand, element)?);
        }
    }
    let results =
        elements(results, 2 * halves)?.iter().map(|r| d.result(r, sum_type)).collect::<Parsed<Vec<_>>>()?;
    d.emit(run, &results, &sources).flow = Flow::WholeWarp;
    Ok(())
}

/// D = A B + C, over `STEPS` times eight terms. They are added in order, each with one f32 rounding.
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn multiply<const STEPS: usize, const BF16: bool>(
    machine: &mut Machine,
    instruction: &Instruction,
    _: u32,
) -> Outcome {
    let (results, sources) = instruction.operands.split_at(4);
    let cells = |index: usize| machine.registers.cells::<u32>(sources[index]);
    // SAFETY: both are 128 bytes of integers.
    let matrix = |index: usize| unsafe { std::mem::transmute::<[u32; 32], Matrix>(*cells(index)) };
    let widen = |row: __m128i| match BF16 {
        true => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(row))),
        false => _mm256_cvtph_ps(row),
    };

    // Rows of B and of the sums keep their even columns in the low half and their odd ones in the high,
    // because those halves are what a quad holds of two registers of C.
    let mut b = [[_mm256_setzero_ps(); 8]; STEPS];
    let mut a = [[[[0.0_f32; 8]; 8]; 2]; STEPS];
    for step in 0..STEPS {
        let [c0, c1, c2, c3, c4, c5, c6, c7] = matrix(4 + 2 * STEPS + step);
        for (wide, row) in b[step].iter_mut().zip(transpose([c0, c2, c4, c6, c1, c3, c5, c7])) {
            *wide = widen(row);
        }
        for (half, rows) in a[step].iter_mut().enumerate() {
            for (wide, row) in rows.iter_mut().zip(matrix(4 + 2 * step + half)) {
                // SAFETY: the target is eight floats.
                unsafe { _mm256_storeu_ps(wide.as_mut_ptr(), widen(row)) };
            }
        }
    }
    // Left to itself, the compiler keeps A in registers and broadcasts with shuffles, which is slower.
    let a = std::hint::black_box(&a);

    let mut d = [[0_u32; 32]; 4];
    for (half, [even, odd]) in d.as_chunks_mut::<2>().0.iter_mut().enumerate() {
        let mut sums = [_mm256_setzero_ps(); 8];
        for (g, sum) in sums.iter_mut().enumerate() {
            let quad = |register: usize| cells(register)[4 * g..].as_ptr().cast();
            // SAFETY: each pointer is to four words.
            *sum = unsafe { _mm256_loadu2_m128(quad(2 * half + 1), quad(2 * half)) };
        }
        for step in 0..STEPS {
            for k in 0..8 {
                for (g, sum) in sums.iter_mut().enumerate() {
                    *sum = _mm256_fmadd_ps(_mm256_set1_ps(a[step][half][g][k]), b[step][k], *sum);
                }
            }
        }
        for (g, sum) in sums.into_iter().enumerate() {
            let nan = _mm256_castsi256_ps(_mm256_set1_epi32(f32::NAN.to_cell() as i32));
            let sum = _mm256_blendv_ps(sum, nan, _mm256_cmp_ps::<_CMP_UNORD_Q>(sum, sum));
            // SAFETY: each pointer is to four words.
            unsafe {
                _mm256_storeu2_m128(odd[4 * g..].as_mut_ptr().cast(), even[4 * g..].as_mut_ptr().cast(), sum)
            };
        }
    }

    if let Some(fault) = machine.matrix_fault {
        for (register, row) in d.iter_mut().enumerate() {
            corrupt(fault, row, cells(register));
        }
    }
    for (&result, row) in results.iter().zip(&d) {
        machine.registers.set::<u32>(result, row, ALL_LANES);
    }
    machine.count_matrix_instruction();
    Ok(())
}

/// D = A B + C in integers that wrap around, over `N` times eight rows and `N` times sixteen terms.
#[target_feature(enable = "avx2,fma,f16c")]
fn multiply_bytes<const N: usize>(machine: &mut Machine, instruction: &Instruction, _: u32) -> Outcome {
    let (results, sources) = instruction.operands.split_at(2 * N);
    let cells = |index: usize| *machine.registers.cells::<u32>(sources[index]);
    // SAFETY: both are 128 bytes of integers.
    let matrix = |index: usize| unsafe { std::mem::transmute::<[u32; 32], [[i8; 16]; 8]>(cells(index)) };
    let mut d = [[[0_u32; 32]; 2]; N];
    for (half, sums) in d.iter_mut().enumerate() {
        *sums = [cells(2 * half), cells(2 * half + 1)];
        for step in 0..N {
            let (a, b) = (matrix(2 * N + N * step + half), matrix(2 * N + N * N + step));
            for (g, row) in a.iter().enumerate() {
                for (column, terms) in b.iter().enumerate() {
                    let product: i32 =
                        row.iter().zip(terms).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum();
                    // An integer has no NaN, so either fault is a wrong number.
                    let product = if machine.matrix_fault.is_some() { 1 - product } else { product };
                    let sum = &mut sums[column % 2][4 * g + column / 2];
                    *sum = sum.wrapping_add_signed(product);
                }
            }
        }
    }
    for (&result, row) in results.iter().zip(d.as_flattened()) {
        machine.registers.set::<u32>(result, row, ALL_LANES);
    }
    machine.count_matrix_instruction();
    Ok(())
}

#[cold]
fn corrupt(fault: MatrixFault, sums: &mut [u32; 32], addends: &[u32; 32]) {
    for (sum, &addend) in sums.iter_mut().zip(addends) {
        let value = match fault {
            // C - A B + 1 is wrong for large and for small products, and stays finite.
            MatrixFault::Wrong => 2.0 * f32::from_cell(addend) - f32::from_cell(*sum) + 1.0,
            MatrixFault::Nan => f32::NAN,
        };
        *sum = value.to_cell();
    }
}

/// Three rounds of interleaving row `i` with row `i + 4` transpose an 8 x 8 matrix.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose(mut rows: Matrix) -> Matrix {
    for _ in 0..3 {
        let old = rows;
        for i in 0..4 {
            rows[2 * i] = _mm_unpacklo_epi16(old[i], old[i + 4]);
            rows[2 * i + 1] = _mm_unpackhi_epi16(old[i], old[i + 4]);
        }
    }
    rows
}
