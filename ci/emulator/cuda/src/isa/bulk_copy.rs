//! `cp.async.bulk.tensor`, from global to shared memory.
//!
//! A box arrives packed, with its contiguous dimension first, and is then swizzled. Elements outside the tensor are
//! zeros, and count towards the mbarrier's bytes. A block is a cluster of one.

use everyarch_emulator_device::Faults;

use super::access::{Place, SHARED};
use super::{mbarrier, unknown_form};
use crate::machine::{
    CHUNK, Instruction, Machine, Outcome, PARAMETER_WINDOW, TensorMap, Trap, lanes, swizzled,
};
use crate::ptx::{Decoder, Operand, Parsed, Type};

const RANKS: [&str; 5] = ["1d", "2d", "3d", "4d", "5d"];

pub(super) fn decode(d: &mut Decoder, operands: &[Operand]) -> Parsed<()> {
    d.needs(90, 80)?;
    d.is_asynchronous = true;
    for modifier in ["async", "tensor", "shared::cluster", "global", "mbarrier::complete_tx::bytes"] {
        d.require(&[modifier])?;
    }
    d.take("tile");
    let [Operand::Address(to, displacement), Operand::Tensor(map, coordinates), barrier] = operands else {
        return unknown_form();
    };
    let rank = coordinates.len();
    d.require(RANKS.get(rank.wrapping_sub(1)..rank).ok_or("a tensor has 1 to 5 dimensions")?)?;
    let barrier = Place::new(d, barrier, SHARED, 8)?;
    let mut sources =
        vec![barrier.base, d.source(to, Type::U32)?, d.constant(*displacement as u64, Type::U32)?];
    sources.extend([d.source(map, Type::U64)?, d.constant(rank as u64, Type::U32)?]);
    for coordinate in coordinates {
        sources.push(d.source(coordinate, Type::S32)?);
    }
    barrier.apply_to(d.emit(start, &[], &sources));
    Ok(())
}

#[target_feature(enable = "avx2,fma,f16c")]
fn start(machine: &mut Machine, instruction: &Instruction, mask: u32) -> Outcome {
    let [barrier, to, displacement, map, rank, coordinates @ ..] = instruction.operands;
    let barriers = mbarrier::locate(machine, instruction, barrier, mask)?;
    for lane in lanes(mask) {
        let word = |register| machine.registers.cells::<u32>(register)[lane];
        let (to, rank) = (word(to).wrapping_add(word(displacement)), word(rank));
        let corner: [i64; 5] = std::array::from_fn(|axis| {
            if axis < rank as usize { (word(coordinates[axis]) as i32).into() } else { 0 }
        });
        let map = read_map(machine, machine.registers.cells::<u64>(map)[lane], rank);
        let map = map.map_err(|cause| Trap::undefined(lane, cause))?;
        // A swizzled box must start where the pattern does.
        let alignment = 8 * map.span as usize;
        if !(to as usize).is_multiple_of(alignment) {
            return Err(Trap::misaligned(lane, "shared", to.into(), alignment));
        }
        if !Faults::get().is_ok_and(Faults::loses_copies) {
            copy_box(machine, lane, &map, corner, to, barriers[lane])?;
        }
    }
    Ok(())
}

/// A map in global memory would need fences that the emulator does not know.
fn read_map(machine: &Machine, address: u64, rank: u32) -> Result<TensorMap, String> {
    let offset = address.wrapping_sub(PARAMETER_WINDOW) as usize;
    let bytes =
        machine.launch.parameters.get(offset..).ok_or("the tensor map is not a kernel's parameter")?;
    if !offset.is_multiple_of(TensorMap::ALIGNMENT) {
        return Err("the tensor map is not aligned to 64 bytes".to_owned());
    }
    let map = TensorMap::decode(bytes).ok_or("the driver did not encode this tensor map")?;
    if map.rank == rank { Ok(map) } else { Err(format!("the tensor map has {} dimensions", map.rank)) }
}

fn copy_box(
    machine: &mut Machine,
    lane: usize,
    map: &TensorMap,
    corner: [i64; 5],
    to: u32,
    barrier: u32,
) -> Outcome {
    let (warp, hazard) = (machine.warp, |cause: String| Trap::undefined(lane, cause));
    let barrier = machine.shared.asynchrony.find(warp, barrier).map_err(hazard)?;
    let element = map.strides[0] as u32;
    let bytes = element * map.box_sides.iter().product::<u32>();
    for first in (0..bytes).step_by(CHUNK) {
        let (mut rest, mut from) = (first / element, map.address);
        let mut length = CHUNK;
        for (axis, start) in corner.into_iter().enumerate() {
            // One below zero becomes huge.
            let index = (start + i64::from(rest % map.box_sides[axis])) as u64;
            rest /= map.box_sides[axis];
            from = from.wrapping_add(index.wrapping_mul(map.strides[axis]));
            match map.sides[axis].saturating_sub(index) {
                0 => length = 0,
                left if axis == 0 => length = length.min(left as usize * element as usize),
                _ => {}
            }
        }
        if !from.is_multiple_of(CHUNK as u64) {
            return Err(Trap::misaligned(lane, "global", from, CHUNK));
        }
        let mut chunk = [0; CHUNK];
        if length > 0 {
            machine.global.check_prefix(lane, from, length, CHUNK)?;
            machine.count_read(&[from; 32], 1 << lane, length);
            // SAFETY: the access has been checked.
            chunk[..length].copy_from_slice(unsafe { std::slice::from_raw_parts(from as *const u8, length) });
        }
        let address = swizzled(to + first, map.span as u32);
        machine.shared.copy_to(warp, address, barrier).map_err(hazard)?.copy_from_slice(&chunk);
    }
    machine.shared.asynchrony.complete(warp, barrier, bytes).map_err(hazard)
}
