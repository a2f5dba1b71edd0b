//! `wgmma`, with f32 sums and both 16-bit operands in shared memory, K first.
//!
//! Warp `w` of a group has rows `16w` to `16w + 15` of D. In every four registers it holds eight columns of them,
//! laid out as `mma.m16n8k16` has them (CuTe's `CLayout_64xN`). So each warp loads fragments and runs that `mma`.
//!
//! A descriptor has, in units of 16 bytes, a start at bit 0, a leading offset at bit 16 and a stride at bit 32.
//! Bits 62 and 63 are the swizzle: none, 128, 64 or 32 bytes. Eight rows lie a swizzle's span apart, and the next
//! eight a stride further on. A row's second chunk follows its first, or with no swizzle is a leading offset away.

use everyarch_emulator_device::Faults;

use super::matrix::multiply;
use super::{NOTHING, elements, unknown_form};
use crate::machine::{ALL_LANES, CHUNK, Flow, Handler, Instruction, Machine, Outcome, Trap, swizzled};
use crate::ptx::{Decoder, Operand, Parsed, Slot, Type, Wgmma};

/// The bits of a descriptor that the emulator knows. The base offset is not among them.
const KNOWN_BITS: u64 = 3 << 62 | 0x3fff_3fff_3fff;
/// The `mode` of a load of A. That of a load of B is its first column.
const LEFT: u32 = u32::MAX;

pub(super) fn decode(d: &mut Decoder, operands: &[Operand]) -> Parsed<()> {
    d.needs_exactly(90, 80)?;
    d.require(&["sync"])?;
    d.require(&["aligned"])?;
    let (run, kind, mode): (Handler, _, _) =
        match (d.require(&["fence", "commit_group", "wait_group", "mma_async"])?, operands) {
            ("fence", []) => (NOTHING, Wgmma::Fence, 0),
            ("commit_group", []) => (commit, Wgmma::Commit, 0),
            ("wait_group", &[Operand::Integer(newest @ 0..8)]) => {
                (wait, Wgmma::Wait(newest as u8), newest as u32)
            }
            ("mma_async", _) => return decode_product(d, operands),
            _ => return unknown_form(),
        };
    join_group(d, &Operand::Integer(0))?;
    d.emit(run, &[], &[]).mode = mode;
    d.note_wgmma(kind);
    Ok(())
}

/// Requires the whole warp, and that the whole group has this operand here.
fn join_group(d: &mut Decoder, operand: &Operand) -> Parsed<Slot> {
    let run: Handler = |machine, instruction, _| {
        let cells = machine.registers.cells::<u64>(instruction.operands[0]);
        machine.shared.asynchrony.note(machine.warp, std::ptr::from_ref(instruction).addr(), cells[0]);
        match cells.iter().position(|&cell| cell != cells[0]) {
            Some(lane) => Err(Trap::undefined(lane, "the lanes of a warp have different descriptors")),
            None => Ok(()),
        }
    };
    let slot = d.source(operand, Type::B64)?;
    d.emit(run, &[], &[slot]).flow = Flow::WholeWarp;
    Ok(slot)
}

fn decode_product(d: &mut Decoder, operands: &[Operand]) -> Parsed<()> {
    let Some(columns) = (8..=256).step_by(8).find(|columns| d.take(&format!("m64n{columns}k16"))) else {
        return unknown_form();
    };
    let run: Handler = match [d.take_type()?, d.take_type()?, d.take_type()?] {
        [Type::F32, Type::F16, Type::F16] => multiply::<2, false>,
        [Type::F32, Type::Bf16, Type::Bf16] => multiply::<2, true>,
        _ => return unknown_form(),
    };
    // Neither operand is negated or transposed.
    use Operand::Integer;
    let [sums, left, right, keeps_sums, Integer(1), Integer(1), Integer(0), Integer(0)] = operands else {
        return unknown_form();
    };
    let sums = elements(sums, columns / 2)?
        .iter()
        .map(|sum| d.result(sum, Type::F32))
        .collect::<Parsed<Vec<_>>>()?;
    let (left, right) = (join_group(d, left)?, join_group(d, right)?);
    let keeps_sums =
        if matches!(keeps_sums, Integer(1)) { None } else { Some(d.source(keeps_sums, Type::Pred)?) };

    let [a0, a1, a2, a3, b0, b1] = [(); 6].map(|()| d.temporary(Type::B32));
    d.emit(load::<2>, &[a0, a1, a2, a3], &[left]).mode = LEFT;
    for (first, four) in (0..).step_by(8).zip(sums.chunks(4)) {
        d.emit(load::<1>, &[b0, b1], &[right]).mode = first;
        let addend = |&sum: &Slot| match keeps_sums {
            Some(keeps) => {
                d.compute(op!(|sum: u32, keeps: bool| -> u32 { if keeps { sum } else { 0 } }), &[sum, keeps])
            }
            None => sum,
        };
        let sources: Vec<_> = four.iter().map(addend).chain([a0, a1, a2, a3, b0, b1]).collect();
        d.emit(run, four, &sources);
    }
    d.note_wgmma(Wgmma::Product(sums));
    Ok(())
}

/// Loads both chunks of `EIGHTS` times eight rows, as `mma` wants them.
#[target_feature(enable = "avx2,fma,f16c")]
fn load<const EIGHTS: usize>(machine: &mut Machine, instruction: &Instruction, _: u32) -> Outcome {
    let descriptor = machine.registers.cells::<u64>(instruction.operands[2 * EIGHTS])[0];
    if descriptor & !KNOWN_BITS != 0 {
        return Err(Trap::undefined(
            0,
            format!("the emulator does not know the descriptor {descriptor:#018x}"),
        ));
    }
    let [start, leading, stride] = [0, 16, 32].map(|bit| ((descriptor >> bit) as u32 & 0x3fff) << 4);
    let span = [16, 128, 64, 32][(descriptor >> 62) as usize];
    let second = if span == 16 { leading } else { 16 };
    // Such a tile would need a base offset.
    if span > 16 && start % (8 * span) + 32 > span {
        return Err(Trap::undefined(
            0,
            format!("the tile at {start:#x} does not start where its swizzle does"),
        ));
    }
    let first_row = if instruction.mode == LEFT { 16 * (machine.warp as u32 % 4) } else { instruction.mode };
    for (index, &result) in instruction.operands[..2 * EIGHTS].iter().enumerate() {
        let corner =
            start + (first_row / 8 + (index % EIGHTS) as u32) * stride + (index / EIGHTS) as u32 * second;
        let mut cells = [0; 32];
        for (row, quad) in (0..).zip(cells.as_chunks_mut::<{ CHUNK / 4 }>().0) {
            let bytes = machine.shared.operand_at(machine.warp, swizzled(corner + row * span, span));
            let words = match bytes {
                Ok(bytes) => bytes.as_chunks().0,
                // A kernel that has given up on a lost copy multiplies whatever is there, as it may on a card.
                Err(_) if Faults::get().is_ok_and(Faults::loses_copies) => continue,
                Err(cause) => return Err(Trap::undefined(0, cause)),
            };
            *quad = std::array::from_fn(|word| u32::from_le_bytes(words[word]));
        }
        machine.registers.set::<u32>(result, &cells, ALL_LANES);
    }
    Ok(())
}

fn commit(machine: &mut Machine, _: &Instruction, _: u32) -> Outcome {
    machine.shared.asynchrony.commit_group(machine.warp);
    Ok(())
}

fn wait(machine: &mut Machine, instruction: &Instruction, _: u32) -> Outcome {
    machine.shared.asynchrony.wait_for_groups(machine.warp, instruction.mode);
    Ok(())
}
