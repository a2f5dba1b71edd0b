//! Joins the ranks' columns.

use super::{Access, Check, Definition, moving, require};
use crate::reference::Machine;
use crate::{Cost, Precision, Program, ProgramBuilder, Residual, Shape, Step, Value, WeightId, Work};

/// Each row of `out` is every rank's row of `input`, in rank order, cut to `out`'s width.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AllGather {
    /// At full precision, and of the same width on every rank.
    pub input: Value,
    /// At full precision.
    pub out: Value,
}

/// Every rank's rows of `part` columns side by side, cut to `width`.
pub(crate) fn side_by_side(parts: &[Vec<f32>], part: usize, width: usize) -> Vec<f32> {
    let row = |row: usize| parts.iter().flat_map(move |values| &values[row * part..][..part]).take(width);
    (0..parts[0].len() / part).flat_map(row).copied().collect()
}

impl Definition for AllGather {
    fn operands(&self) -> Vec<(Value, Access)> {
        vec![(self.input, Access::Read), (self.out, Access::Write)]
    }

    fn contribution(&self) -> Option<Value> {
        Some(self.input)
    }

    fn check(&self, program: &Program) -> Check {
        let (input, width, ranks) =
            (program.shape(self.input), program.shape(self.out).width, program.rank.count);
        require(input.precision == Precision::Full, || "ranks gather only f32".into())?;
        require((input.width..=ranks * input.width).contains(&width), || {
            format!("{ranks} parts of {} columns do not make {width}", input.width)
        })
    }

    fn cost(&self, program: &Program, work: &Work) -> Cost {
        let link_bytes = (program.rank.count - 1) as f64 * program.bytes(self.input, work);
        Cost { link_bytes, ..moving(&self.operands(), program, work) }
    }

    fn detail(&self, program: &Program) -> Option<String> {
        Some(program.shape(self.out).width.to_string())
    }

    fn reference(&self, machine: &mut Machine, _: &Step) {
        let [part, width] = [self.input, self.out].map(|value| machine.program.shape(value).width);
        machine.set(self.out, side_by_side(&machine.contributions, part, width));
    }
}

impl ProgramBuilder {
    /// Every rank's columns of a full-precision value side by side, cut to `width`. With one rank it
    /// adds no op.
    pub fn all_gather(&self, input: Value, width: usize) -> Value {
        if self.program.borrow().rank.count == 1 && self.shape(input).width == width {
            return input;
        }
        let out = self.value(Shape { width, ..self.shape(input) });
        self.push(AllGather { input, out });
        out
    }

    /// Starts a residual stream from a table of which each rank holds some columns, times `scale`.
    pub fn embed_columns(&self, table: WeightId, scale: f32, width: usize) -> Residual {
        Residual(self.all_gather(self.scaled_embed(table, scale).0, width))
    }
}
