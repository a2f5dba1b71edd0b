//! Tensor maps, with the rules that the driver's manual gives for their arguments.

use std::ffi::c_void;

use everyarch_emulator_device::{Code, Error};

use super::context::current;
use super::device::compute_capability;
use super::{invalid_value, not_null};
use crate::machine::TensorMap;

/// By `CUtensorMapDataType`, short of those that change a value as they copy it.
const ELEMENT_BYTES: [u64; 10] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2];

driver_calls! {
    fn cuTensorMapEncodeTiled(
        out: *mut c_void,
        element: u32,
        rank: u32,
        address: u64,
        sides: *const u64,
        strides: *const u64,
        box_sides: *const u32,
        steps: *const u32,
        interleave: u32,
        swizzle: u32,
        promotion: u32,
        fill: u32,
    ) {
        if compute_capability(current()?.gpu().card) < 90 {
            return Err(Error::violation(Code::NOT_SUPPORTED, "tensor maps need sm_90"));
        }
        let require = |holds: bool, rule: &str| holds.then_some(()).ok_or_else(|| invalid_value(rule));
        let known = |holds: bool, what: &str| {
            holds.then_some(()).ok_or_else(|| Error::violation(Code::NOT_SUPPORTED, format!("the emulator lacks {what}")))
        };
        for pointer in [out.cast_const(), sides.cast(), strides.cast(), box_sides.cast(), steps.cast()] {
            not_null(pointer, "an argument")?;
        }
        require(out.addr().is_multiple_of(TensorMap::ALIGNMENT), "a tensor map must be aligned to 64 bytes")?;
        require((1..=5).contains(&rank), "a tensor has 1 to 5 dimensions")?;
        require(address != 0 && address.is_multiple_of(16), "a tensor must be aligned to 16 bytes")?;
        require(swizzle <= 3 && promotion <= 3, "there is no such swizzle or L2 promotion")?;
        known((element as usize) < ELEMENT_BYTES.len() && interleave == 0 && fill == 0, "this type, interleave or fill")?;

        let mut map = TensorMap::new(address, rank, 16 << swizzle);
        map.strides[0] = ELEMENT_BYTES[element as usize];
        for axis in 0..rank as usize {
            // SAFETY: the caller passes an entry for each dimension.
            let (side, box_side, step) = unsafe { (*sides.add(axis), *box_sides.add(axis), *steps.add(axis)) };
            require((1..=1 << 32).contains(&side), "a tensor's sides must be from 1 to 2^32")?;
            require((1..=256).contains(&box_side), "a box's sides must be from 1 to 256")?;
            known(step == 1, "element strides")?;
            (map.sides[axis], map.box_sides[axis]) = (side, box_side);
            if let Some(inner) = axis.checked_sub(1) {
                // SAFETY: and a stride for each but the first.
                let stride = unsafe { *strides.add(inner) };
                require(stride.is_multiple_of(16) && stride < 1 << 40, "a stride must be a multiple of 16 under 2^40")?;
                require(stride >= map.strides[inner].saturating_mul(map.sides[inner]), "a stride must span the dimension before it")?;
                map.strides[axis] = stride;
            }
        }
        let row_bytes = u64::from(map.box_sides[0]) * map.strides[0];
        require(row_bytes.is_multiple_of(16), "a box's rows must be a multiple of 16 bytes")?;
        require(swizzle == 0 || row_bytes <= map.span, "a box's rows must fit the swizzle's span")?;
        known(swizzle == 0 || row_bytes == map.span, "boxes that are narrower than their swizzle")?;
        // SAFETY: the caller passes room for a map, and it is aligned.
        unsafe { out.cast::<TensorMap>().write(map) };
        Ok(())
    }
}
