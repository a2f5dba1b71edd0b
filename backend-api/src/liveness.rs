//! Finds each value's readers, and lets values whose lives do not overlap share a buffer.

use crate::ops::Access;
use crate::{BufferId, Program};

pub(crate) fn assign_buffers(program: &mut Program) {
    let Program { ops, values, buffers, .. } = program;
    let mut is_input = vec![true; values.len()];
    for (index, op) in ops.iter().enumerate() {
        for (value, access) in op.operands() {
            match access {
                Access::Write => is_input[value.0] = false,
                Access::Read | Access::Update if values[value.0].readers.last() == Some(&index) => {}
                Access::Read | Access::Update => values[value.0].readers.push(index),
            }
        }
    }

    // The caller writes the inputs before the first op runs.
    for (value, _) in values.iter_mut().zip(is_input).filter(|&(_, is_input)| is_input) {
        value.buffer = BufferId(buffers.len());
        buffers.push(value.shape);
    }
    let mut free = Vec::<BufferId>::new();
    for (index, op) in ops.iter().enumerate() {
        let operands = op.operands();
        for (value, _) in operands.iter().filter(|(_, access)| *access == Access::Write) {
            let value = &mut values[value.0];
            value.buffer = match free.iter().position(|buffer| buffers[buffer.0] == value.shape) {
                Some(place) => free.swap_remove(place),
                None => {
                    buffers.push(value.shape);
                    BufferId(buffers.len() - 1)
                }
            };
        }
        // A value that is never read, or was last changed in place, is a result.
        for (value, _) in operands.iter().filter(|(_, access)| *access == Access::Read) {
            let value = &values[value.0];
            if value.readers.last() == Some(&index) && !value.is_kept && !free.contains(&value.buffer) {
                free.push(value.buffer);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Precision, ProgramBuilder, Rows};

    #[test]
    fn a_value_keeps_its_buffer_until_its_last_reader() {
        let p = ProgramBuilder::new(DType::F16);
        let square = |input| p.linear(input, p.matrix(8, 8));
        let shared = square(p.input(Rows::Tokens, 8, Precision::Model));
        let first = square(shared);
        let second = square(first);
        let late = square(shared);
        let last = square(late);
        let program = p.finish().unwrap();

        assert!([first, second, late].iter().all(|&other| program.buffer(other) != program.buffer(shared)));
        assert_eq!(program.buffer(last), program.buffer(shared));
        assert_eq!((program.sole_reader(0, shared), program.sole_reader(1, first)), (None, Some(2)));
    }

    #[test]
    fn a_kept_value_has_no_sole_reader_and_is_never_overwritten() {
        let p = ProgramBuilder::new(DType::F16);
        let square = |input| p.linear(input, p.matrix(8, 8));
        let kept = p.keep(square(p.input(Rows::Tokens, 8, Precision::Model)));
        let later = [square(kept)].map(|first| [first, square(first), square(first)]).concat();
        let program = p.finish().unwrap();

        assert_eq!(program.sole_reader(0, kept), None);
        assert!(later.iter().all(|&other| program.buffer(other) != program.buffer(kept)));
    }
}
