//! A mixture of gated MLPs, of which each row goes through a few.

use super::linear::suffix;
use super::{Access, Check, Definition, moving, require, require_shape, require_vector};
use crate::reference::{Machine, dot};
use crate::{
    Activation, Cost, Encoding, Precision, Program, ProgramBuilder, Shape, Step, Value, WeightId, WeightKind,
    Work,
};

/// Gated MLPs of one shape, each `down(activation(gate(x)) * up(x))`. The product in between is
/// [wide](Precision::Wide).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mlps {
    /// A [stack](crate::Weight::matrices) in any encoding. Each matrix has its gate's rows and then up's.
    pub gate_up: WeightId,
    /// A stack of as many, in any encoding.
    pub down: WeightId,
    /// One term for each row of `gate_up`, and of `down`.
    pub biases: Option<[WeightId; 2]>,
}

/// A row takes the experts with the largest scores, the first of equals, and weighs them by a softmax.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// How many it takes.
    pub chosen: usize,
    /// Whether the softmax is over the chosen experts, or over all.
    pub renormalised: bool,
    /// A gain for each expert, which multiplies its weight.
    pub factors: Option<WeightId>,
}

/// All of [`Experts`] but its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mixture {
    /// The experts that rows choose from.
    pub routed: Mlps,
    /// How they choose.
    pub routing: Routing,
    /// One more, with no biases, that every row takes. Its weight is the sigmoid of the last score. Its width and
    /// encodings are its own.
    pub shared: Option<Mlps>,
    /// Applied to the gate.
    pub activation: Activation,
    /// If set, gpt-oss's form: `activation(min(gate, limit)) * (clamp(up, -limit, limit) + 1)`.
    pub limit: Option<f32>,
    /// A constant factor of the result.
    pub scale: f32,
}

/// Each row of `out` is the weighted sum of its experts' results. Scores that are not finite may give any result
/// in their own row, and harm no other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    /// At the model's precision.
    pub input: Value,
    /// The router's logits, at full precision: one for each expert, any shared one last.
    pub scores: Value,
    /// The weights and constants.
    pub mixture: Mixture,
    /// At full precision, and as wide as `input`.
    pub out: Value,
}

impl Mlps {
    /// How many there are.
    pub fn count(&self, program: &Program) -> usize {
        program.weight(self.down).matrices
    }

    /// The elements between an expert's two matmuls.
    pub fn width(&self, program: &Program) -> usize {
        program.weight(self.down).columns
    }

    fn check(&self, program: &Program, hidden: usize) -> Check {
        let (count, width) = (self.count(program), self.width(program));
        for (index, (id, rows, columns)) in
            [(self.gate_up, 2 * width, hidden), (self.down, hidden, width)].into_iter().enumerate()
        {
            let found = program.weight(id);
            let fits = [found.matrices, found.rows, found.columns] == [count, count * rows, columns];
            require(fits && found.encoding().is_some(), || {
                format!("expected {count} matrices of {rows} x {columns}, found {found:?}")
            })?;
            require(found.encoding() != Some(Encoding::W8A8), || "experts cannot be in W8A8".into())?;
            self.biases.map_or(Ok(()), |biases| {
                require_vector(program, biases[index], WeightKind::Bias, found.rows)
            })?;
        }
        Ok(())
    }

    /// The cost of `products` pairs of a row and an expert, among `touched` experts.
    fn cost(&self, program: &Program, products: f64, touched: f64) -> [f64; 2] {
        let weights = [self.gate_up, self.down].map(|id| program.weight(id));
        let bytes: usize = weights.iter().map(|weight| weight.stored_bytes(program.dtype())).sum();
        let elements: usize = weights.iter().map(|weight| weight.rows * weight.columns).sum();
        [touched * bytes as f64, 2.0 * products * elements as f64].map(|all| all / self.count(program) as f64)
    }
}

impl Routing {
    /// The most routed experts.
    pub const MAX_EXPERTS: usize = 512;
    /// The most that a row can take.
    pub const MAX_CHOSEN: usize = 16;

    /// A row's experts, best first, with their weights before any factors.
    pub(crate) fn choose(&self, scores: &[f32]) -> Vec<(usize, f64)> {
        let mut order: Vec<_> = (0..scores.len()).collect();
        // Adding zero makes the two zeros equal.
        order.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
        let share = |expert: usize| (f64::from(scores[expert]) - f64::from(scores[order[0]])).exp();
        let among = if self.renormalised { self.chosen } else { scores.len() };
        let total: f64 = order[..among].iter().map(|&expert| share(expert)).sum();
        order[..self.chosen].iter().map(|&expert| (expert, share(expert) / total)).collect()
    }
}

impl Experts {
    /// One row of the result. `weight_row` gives a row of any weight.
    pub(crate) fn row(
        &self,
        program: &Program,
        input: &[f32],
        scores: &[f32],
        weight_row: impl Fn(WeightId, usize) -> Vec<f32>,
    ) -> Vec<f32> {
        let Mixture { routed, routing, shared, activation, limit, scale } = self.mixture;
        let (scores, shared_score) = scores.split_at(routed.count(program));
        let factor = |expert: usize| routing.factors.map_or(1.0, |id| f64::from(weight_row(id, 0)[expert]));
        let chosen = routing
            .choose(scores)
            .into_iter()
            .map(|(expert, weight)| (routed, expert, weight * factor(expert)));
        let shared = shared.map(|mlp| (mlp, 0, Activation::Sigmoid.reference(f64::from(shared_score[0]))));
        let mut sums = vec![0.0; input.len()];
        for (mlps, expert, weight) in chosen.chain(shared) {
            let (width, biases) =
                (mlps.width(program), mlps.biases.map(|ids| ids.map(|id| weight_row(id, 0))));
            let unit = |matrix: usize, row: usize, x: &[f32]| {
                let bias = biases.as_ref().map_or(0.0, |biases| biases[matrix][row]);
                dot(x, &weight_row([mlps.gate_up, mlps.down][matrix], row)) + f64::from(bias)
            };
            let gated = (2 * expert * width..).take(width).map(|row| {
                let (gate, up) = (unit(0, row, input), unit(0, row + width, input));
                let clamped = |limit: f64| (gate.min(limit), up.clamp(-limit, limit) + 1.0);
                let (gate, up) = limit.map(f64::from).map_or((gate, up), clamped);
                (activation.reference(gate) * up) as f32
            });
            let gated: Vec<_> = gated.collect();
            for (row, sum) in (expert * input.len()..).zip(&mut sums) {
                *sum += weight * unit(1, row, &gated);
            }
        }
        sums.into_iter().map(|sum| (sum * f64::from(scale)) as f32).collect()
    }
}

impl Definition for Experts {
    fn operands(&self) -> Vec<(Value, Access)> {
        vec![(self.input, Access::Read), (self.scores, Access::Read), (self.out, Access::Write)]
    }

    fn weights(&self) -> Vec<WeightId> {
        let Mixture { routed, routing, shared, .. } = self.mixture;
        let own = |mlps: Mlps| [mlps.gate_up, mlps.down].into_iter().chain(mlps.biases.into_iter().flatten());
        [routed].into_iter().chain(shared).flat_map(own).chain(routing.factors).collect()
    }

    fn check(&self, program: &Program) -> Check {
        let Mixture { routed, routing: Routing { chosen, factors, .. }, shared, .. } = self.mixture;
        let (input, count) = (program.shape(self.input), routed.count(program));
        require(input.precision == Precision::Model, || "experts read the model's precision".into())?;
        require(
            count <= Routing::MAX_EXPERTS && (1..=count.min(Routing::MAX_CHOSEN)).contains(&chosen),
            || format!("no backend takes {chosen} of {count} experts"),
        )?;
        let width = count + usize::from(shared.is_some());
        require_shape(program, self.scores, Shape { width, precision: Precision::Full, ..input })?;
        require(shared.is_none_or(|mlp| mlp.count(program) == 1 && mlp.biases.is_none()), || {
            "a shared expert is one, with no biases".into()
        })?;
        [routed].iter().chain(&shared).try_for_each(|mlps| mlps.check(program, input.width))?;
        factors.map_or(Ok(()), |factors| require_vector(program, factors, WeightKind::Gain, count))
    }

    /// Exact for one row. More rows are taken to choose independently and evenly, which reads more experts than a
    /// real router does.
    fn cost(&self, program: &Program, work: &Work) -> Cost {
        let Mixture { routed, routing, shared, .. } = self.mixture;
        let (rows, count) = (work.rows(program.shape(self.out).rows) as f64, routed.count(program) as f64);
        let touched = count * (1.0 - (1.0 - routing.chosen as f64 / count).powf(rows));
        let [bytes, operations] = routed.cost(program, rows * routing.chosen as f64, touched);
        let shared = shared.map_or([0.0; 2], |mlp| mlp.cost(program, rows, 1.0));
        Cost {
            weight_bytes: bytes + shared[0],
            operations: operations + shared[1],
            ..moving(&self.operands(), program, work)
        }
    }

    fn detail(&self, program: &Program) -> Option<String> {
        let Mixture { routed, routing, .. } = self.mixture;
        let (count, width, hidden) =
            (routed.count(program), routed.width(program), program.shape(self.out).width);
        Some(format!(
            "{}/{count} {width}x{hidden}{}",
            routing.chosen,
            suffix(program.weight(routed.gate_up).encoding()?)
        ))
    }

    fn reference(&self, machine: &mut Machine, _: &Step) {
        let weight_row = |id, row| machine.weight_row(id, row).to_vec();
        let rows = machine.rows(self.input).zip(machine.rows(self.scores));
        let out = rows.flat_map(|(input, scores)| self.row(&machine.program, input, scores, weight_row));
        machine.set(self.out, out.collect());
    }
}

impl ProgramBuilder {
    /// Sends each row of `input` through the experts that its `scores` choose.
    pub fn experts(&self, input: Value, scores: Value, mixture: Mixture) -> Value {
        let out = self.value(Shape { precision: Precision::Full, ..self.shape(input) });
        self.push(Experts { input, scores, mixture, out });
        out
    }
}
