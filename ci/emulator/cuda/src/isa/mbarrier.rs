//! `mbarrier`, and the fences between ordinary and asynchronous accesses.

use super::access::{Place, SHARED, Targets};
use super::unknown_form;
use crate::machine::{Handler, Instruction, Machine, Outcome, Register, Trap, Value, lanes};
use crate::ptx::{Decoder, Operand, Parsed, Type};

pub(super) fn decode(d: &mut Decoder, operands: &[Operand]) -> Parsed<()> {
    d.needs(90, 80)?;
    d.is_asynchronous = true;
    d.require(&["shared", "shared::cta"])?;
    d.require(&["b64"])?;
    let operation = d.require(&["init", "arrive", "try_wait", "test_wait"])?;
    let (run, result, address, value): (Handler, _, _, _) = match (operation, operands) {
        ("init", [address, arrivals]) => (initialise, None, address, arrivals),
        ("arrive", [Operand::Name("_"), address]) => (arrive, None, address, &Operand::Integer(0)),
        ("arrive", [Operand::Name("_"), address, bytes]) if d.take("expect_tx") => {
            (arrive, None, address, bytes)
        }
        ("try_wait" | "test_wait", [result, address, parity]) if d.take("parity") => {
            (test, Some(d.result(result, Type::Pred)?), address, parity)
        }
        _ => return unknown_form(),
    };
    let (place, value) = (Place::new(d, address, SHARED, 8)?, d.source(value, Type::U32)?);
    place.apply_to(d.emit(run, result.as_slice(), &[place.base, value]));
    if let Some(is_over) = result {
        d.poll_unless(is_over);
    }
    Ok(())
}

pub(super) fn decode_proxy_fence(d: &mut Decoder) -> Parsed<()> {
    d.require(&["async"])?;
    d.take("shared::cta");
    emit_fence(d, true)
}

pub(super) fn decode_init_fence(d: &mut Decoder) -> Parsed<()> {
    d.require(&["release"])?;
    d.require(&["cluster"])?;
    emit_fence(d, false)
}

fn emit_fence(d: &mut Decoder, is_proxy: bool) -> Parsed<()> {
    let run: Handler = |machine, instruction, _| {
        machine.shared.asynchrony.fence(machine.warp, instruction.mode != 0);
        Ok(())
    };
    d.is_asynchronous = true;
    d.emit(run, &[], &[]).mode = is_proxy.into();
    d.needs(90, 80)
}

/// The offset of each lane's mbarrier.
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn locate(
    machine: &Machine,
    instruction: &Instruction,
    base: Register,
    mask: u32,
) -> Outcome<[u32; 32]> {
    machine.shared.locate(&Targets::new(machine, instruction, base, mask).addresses, mask, 8)
}

#[target_feature(enable = "avx2,fma,f16c")]
fn initialise(machine: &mut Machine, instruction: &Instruction, mask: u32) -> Outcome {
    let [base, arrivals, ..] = instruction.operands;
    let (offsets, arrivals) =
        (locate(machine, instruction, base, mask)?, machine.registers.cells::<u32>(arrivals));
    lanes(mask).try_for_each(|lane| {
        let made = machine.shared.asynchrony.initialise(machine.warp, offsets[lane], arrivals[lane]);
        made.map_err(|cause| Trap::undefined(lane, cause))
    })
}

#[target_feature(enable = "avx2,fma,f16c")]
fn arrive(machine: &mut Machine, instruction: &Instruction, mask: u32) -> Outcome {
    let [base, bytes, ..] = instruction.operands;
    let (offsets, bytes) = (locate(machine, instruction, base, mask)?, machine.registers.cells::<u32>(bytes));
    let (asynchrony, warp) = (&mut machine.shared.asynchrony, machine.warp);
    lanes(mask).try_for_each(|lane| {
        (asynchrony.find(warp, offsets[lane]))
            .and_then(|barrier| asynchrony.arrive(warp, barrier, bytes[lane]))
            .map_err(|cause| Trap::undefined(lane, cause))
    })
}

#[target_feature(enable = "avx2,fma,f16c")]
fn test(machine: &mut Machine, instruction: &Instruction, mask: u32) -> Outcome {
    let [result, base, parities, ..] = instruction.operands;
    let (offsets, parities) =
        (locate(machine, instruction, base, mask)?, machine.registers.cells::<u32>(parities));
    let (asynchrony, warp, mut answers) = (&mut machine.shared.asynchrony, machine.warp, [0; 32]);
    for lane in lanes(mask) {
        if parities[lane] > 1 {
            return Err(Trap::undefined(lane, format!("{} is not a parity", parities[lane])));
        }
        let barrier = asynchrony.find(warp, offsets[lane]).map_err(|cause| Trap::undefined(lane, cause))?;
        answers[lane] = asynchrony.test(warp, barrier, parities[lane]).to_cell();
    }
    machine.registers.set::<bool>(result, &answers, mask);
    Ok(())
}
