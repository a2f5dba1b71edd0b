//! The instruction set. Each opcode has a decoder, which runs when a module is loaded, and handlers that
//! it picks from. Meanings follow NVIDIA's "Parallel Thread Execution ISA".

#[macro_use]
mod lanewise;

mod access;
mod async_copy;
mod atomic;
mod bulk_copy;
mod collective;
mod compare;
mod control;
mod convert;
mod float;
mod halves;
mod integer;
mod matrix;
mod mbarrier;
mod moves;
mod wgmma;

pub(crate) use convert::{TRUNCATE, widen};
pub(crate) use integer::INVERT;
pub(crate) use lanewise::Op;
pub(crate) use moves::{special_register, wide_special_register};

use crate::machine::Handler;
use crate::ptx::{Decoder, Operand, Parsed, Type};

/// The handler of an instruction whose whole effect is its flow.
pub(crate) const NOTHING: Handler = |_, _, _| Ok(());

pub(crate) fn decode<'a>(d: &mut Decoder<'a>, opcode: &str, operands: &[Operand<'a>]) -> Parsed<()> {
    match opcode {
        "add" | "sub" | "mul" | "mad" | "fma" | "div" | "rem" | "abs" | "neg" | "min" | "max"
        | "copysign" | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" => {
            match d.take_type()? {
                element @ (Type::F32 | Type::F64) => float::decode(d, opcode, element, operands),
                element if element.is_float() => halves::decode(d, opcode, element, operands),
                element => integer::arithmetic(d, opcode, element, operands),
            }
        }
        "and" | "or" | "xor" | "not" | "shl" | "shr" | "shf" | "popc" | "clz" | "brev" | "bfe" | "bfi"
        | "prmt" | "lop3" => integer::bitwise(d, opcode, operands),
        "setp" => compare::set_predicate(d, operands),
        "selp" => compare::select(d, operands),
        "cvt" => convert::decode(d, operands),
        "mov" => moves::decode(d, operands),
        "cvta" => moves::convert_address(d, operands),
        "ld" => access::decode_load(d, operands),
        "st" => access::decode_store(d, operands),
        "atom" | "red" => atomic::decode(d, opcode, operands),
        "fence" if d.take("proxy") => mbarrier::decode_proxy_fence(d),
        "fence" if d.take("mbarrier_init") => mbarrier::decode_init_fence(d),
        "membar" | "fence" => atomic::fence(d, opcode),
        "mbarrier" => mbarrier::decode(d, operands),
        "wgmma" => wgmma::decode(d, operands),
        "cp" if d.take("bulk") => bulk_copy::decode(d, operands),
        "cp" => async_copy::decode(d, operands),
        "ldmatrix" => matrix::decode_load(d, operands),
        "mma" => matrix::decode_multiply(d, operands),
        "shfl" => collective::decode_shuffle(d, operands),
        "vote" => collective::decode_vote(d, operands),
        "bra" | "ret" | "exit" | "trap" | "bar" | "barrier" | "nanosleep" => {
            control::decode(d, opcode, operands)
        }
        _ => Err(format!("the emulator does not know the instruction `{opcode}`")),
    }
}

/// The operands, if there are this many.
fn exactly<'o, 'a, const N: usize>(operands: &'o [Operand<'a>]) -> Parsed<&'o [Operand<'a>; N]> {
    operands.try_into().map_err(|_| format!("expected {N} operands, found {}", operands.len()))
}

/// The elements of `{a, b, …}`, if there are this many. One element needs no braces.
fn elements<'o, 'a>(operand: &'o Operand<'a>, count: usize) -> Parsed<&'o [Operand<'a>]> {
    let elements = match operand {
        Operand::Vector(elements) => elements,
        single => std::slice::from_ref(single),
    };
    if elements.len() == count { Ok(elements) } else { Err(format!("expected a vector of {count}")) }
}

fn unknown_form<T>() -> Parsed<T> {
    Err("the emulator does not know this form of the instruction".to_owned())
}
