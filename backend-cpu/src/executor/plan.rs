//! Lowers a program once, as it loads: adds up what its ops need, and settles what passes between them.

use everyarch_backend_api::{Op, Value};

use crate::ops::{self, Needs, Target};
use crate::weights::{MatrixId, WeightLayout};

/// An op, with all that was decided about it.
pub(super) struct Lowered {
    pub(super) op: Op,
    pub(super) result: Value,
    /// Its kernel's [variant](Needs::kernel), if the op has two forms.
    pub(super) kernel: Option<String>,
    /// The steps in which it has had rows.
    pub(super) launches: u64,
    /// Whether it gets its input in tiles, and whether it hands its result over in them.
    pub(super) reads_tiles: bool,
    pub(super) writes_tiles: bool,
    /// What waiting threads should prefetch once it has begun.
    pub(super) prefetch: Option<MatrixId>,
}

pub(super) struct Plan {
    pub(super) ops: Vec<Lowered>,
    pub(super) weights: WeightLayout,
    /// Vectors on each thread, and for all of them.
    pub(super) thread_scratch: usize,
    pub(super) workspace: usize,
}

impl Plan {
    pub(super) fn new(target: Target<'_>) -> Self {
        let program = target.program;
        let needs: Vec<_> = program.ops().iter().map(|op| ops::needs(op, target)).collect();
        let lower = |(index, (&op, own)): (usize, (&Op, &Needs))| Lowered {
            op,
            result: op.result(),
            kernel: own.kernel.clone(),
            launches: 0,
            reads_tiles: false,
            writes_tiles: false,
            prefetch: own.streams.and_then(|_| needs[index + 1..].iter().find_map(|later| later.streams)),
        };
        let mut ops: Vec<_> = program.ops().iter().zip(&needs).enumerate().map(lower).collect();

        for writer in (0..ops.len()).filter(|&writer| needs[writer].can_write_tiles) {
            let value = ops[writer].result;
            // Tiles take the place of the rows, so any second reader would find nonsense.
            if let Some(reader) = program.sole_reader(writer, value)
                && needs[reader].can_read_tiles == Some(value)
                && target.tiles.is_some_and(|tiles| tiles.fits(program.shape(value).width))
            {
                (ops[writer].writes_tiles, ops[reader].reads_tiles) = (true, true);
            }
        }

        let matrices = needs.iter().flat_map(|needs| needs.streams.iter().chain(&needs.looks_up).copied());
        let weights = WeightLayout::new(program, matrices);
        let thread_scratch =
            needs.iter().map(|needs| needs.thread_scratch).fold(weights.scratch(), usize::max);
        let workspace = needs.iter().map(|needs| needs.workspace).fold(0, usize::max);
        Self { ops, weights, thread_scratch, workspace }
    }
}

#[cfg(test)]
mod tests {
    use everyarch_backend_api::{Activation, DType, Form, Limits, ProgramBuilder, Rows};

    use super::*;
    use crate::matmul::handover::TileKind;

    /// The ops that write tiles and those that read them, when a norm is op 0 and `readers` adds the rest.
    fn handovers(readers: impl Fn(&ProgramBuilder, Value)) -> [Vec<usize>; 2] {
        let p = ProgramBuilder::new(DType::BF16);
        readers(&p, p.rms_norm(p.input_residual(Rows::Tokens, 64), p.gain(64), 1e-5));
        let limits = &Limits { tokens: 32, sequences: 1, outputs: 1, context: 32, blocks: 2 };
        let program = &p.finish().unwrap();
        let ops = Plan::new(Target { program, limits, form: Form::Tuned, tiles: Some(TileKind::Amx) }).ops;
        let those = |flag: fn(&Lowered) -> bool| (0..ops.len()).filter(|&op| flag(&ops[op])).collect();
        [those(|op| op.writes_tiles), those(|op| op.reads_tiles)]
    }

    #[test]
    fn tiles_go_only_to_a_sole_reader() {
        let product = |p: &ProgramBuilder, x| _ = p.linear(x, p.matrix(8, 64));
        assert_eq!(handovers(product), [[0], [1]]);
        assert_eq!(handovers(|p, x| (0..2).for_each(|_| product(p, x))), [[]; 2]);
        assert_eq!(handovers(|p, x| product(p, p.keep(x))), [[]; 2]);
        assert_eq!(handovers(|p, x| product(p, p.multiply(x, x, 0, Activation::Identity))), [[]; 2]);
    }
}
