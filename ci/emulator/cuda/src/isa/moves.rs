//! `mov`, `cvta` and the special registers.

use everyarch_emulator_device::nanoseconds;

use super::integer::join;
use super::{Op, TRUNCATE, exactly, unknown_form};
use crate::machine::{Handler, Instruction, Machine, Outcome, PARAMETER_WINDOW, SHARED_WINDOW};
use crate::ptx::{Decoder, Operand, Parsed, Slot, Type};

const SPECIAL: [&str; 13] = [
    "%tid.x",
    "%tid.y",
    "%tid.z",
    "%ntid.x",
    "%ntid.y",
    "%ntid.z",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
    "%laneid",
];

pub(super) fn copy(element: Type) -> &'static Op {
    static NARROW: Op = op!(|a: u32| -> u32 { a });
    static WIDE: Op = op!(|a: u64| -> u64 { a });
    if element.is_wide() { &WIDE } else { &NARROW }
}

pub(super) fn decode(d: &mut Decoder, operands: &[Operand]) -> Parsed<()> {
    let element = d.take_type()?;
    let (half, pack, halves) = match element {
        Type::B64 => (
            Type::B32,
            op!(|low: u32, high: u32| -> u64 { join(low, high) }),
            [TRUNCATE, op!(|a: u64| -> u32 { (a >> 32) as u32 })],
        ),
        _ => (
            Type::B16,
            op!(|low: u16, high: u16| -> u32 { u32::from(high) << 16 | u32::from(low) }),
            [*copy(Type::B32), op!(|a: u32| -> u32 { a >> 16 })],
        ),
    };
    let has_halves = |parts: &[Operand]| parts.len() == 2 && matches!(element, Type::B32 | Type::B64);
    match exactly(operands)? {
        [whole, Operand::Vector(parts)] if has_halves(parts) => {
            let parts = [d.source(&parts[0], half)?, d.source(&parts[1], half)?];
            let whole = d.result(whole, element)?;
            d.emit(pack.run, &[whole], &parts);
        }
        [Operand::Vector(parts), whole] if has_halves(parts) => {
            let whole = d.source(whole, element)?;
            for (part, op) in parts.iter().zip(halves) {
                let part = d.result(part, half)?;
                d.emit(op.run, &[part], &[whole]);
            }
        }
        _ => copy(element).retyped(element).bind(d, operands)?,
    }
    Ok(())
}

pub(super) fn convert_address(d: &mut Decoder, operands: &[Operand]) -> Parsed<()> {
    let op = match (d.take("to"), d.require(&["global", "shared", "shared::cta", "param"])?, d.take_type()?) {
        (_, "global", Type::U64) => *copy(Type::U64),
        (false, "param", Type::U64) => op!(|a: u64| -> u64 { PARAMETER_WINDOW.wrapping_add(a) }),
        (_, "param", _) => return unknown_form(),
        (false, _, Type::U64) => op!(|a: u64| -> u64 { SHARED_WINDOW + u64::from(a as u32) }),
        (true, _, Type::U64) => op!(|a: u64| -> u64 { a.wrapping_sub(SHARED_WINDOW) }),
        _ => return unknown_form(),
    };
    op.bind(d, operands)
}

/// Reads a special register into a temporary, if `name` is one.
pub(crate) fn special_register(d: &mut Decoder, name: &str) -> Option<Slot> {
    let index = SPECIAL.iter().position(|special| *special == name)?;
    let value = d.temporary(Type::U32);
    d.emit(read_special, &[value], &[]).mode = index as u32;
    Some(value)
}

/// The same for those of 64 bits.
pub(crate) fn wide_special_register(d: &mut Decoder, name: &str) -> Option<Slot> {
    let read_clock: Handler = |machine, instruction, mask| {
        machine.registers.set::<u64>(instruction.operands[0], &[nanoseconds(); 32], mask);
        Ok(())
    };
    (name == "%globaltimer").then(|| {
        let value = d.temporary(Type::U64);
        d.emit(read_clock, &[value], &[]);
        value
    })
}

#[target_feature(enable = "avx2,fma,f16c")]
fn read_special(machine: &mut Machine, instruction: &Instruction, mask: u32) -> Outcome {
    let (shape, axis) = (machine.launch.shape, instruction.mode as usize % 3);
    let [width, height, depth] = shape.block;
    let threads: [u32; 32] = std::array::from_fn(|lane| (32 * machine.warp + lane) as u32);
    let cells = match (instruction.mode / 3, axis) {
        (0, 0) if height * depth == 1 => threads,
        (0, _) => {
            threads.map(|thread| [thread % width, thread / width % height, thread / width / height][axis])
        }
        (1, _) => [shape.block[axis]; 32],
        (2, _) => [machine.block[axis]; 32],
        (3, _) => [shape.grid[axis]; 32],
        _ => threads.map(|thread| thread % 32),
    };
    machine.registers.set::<u32>(instruction.operands[0], &cells, mask);
    Ok(())
}
