//! One layer of experts: its program, its inputs, and the comparison with the reference.

use crate::conformance::cases::stride;
use crate::conformance::data::{Format, Random, Synthetic};
use crate::conformance::schedule::{limits_for, one_sequence};
use crate::conformance::tolerance::{ARITHMETIC, TWO_PRODUCTS, Tolerance, typical};
use crate::conformance::trial::{Check, Elements, Trial, require, same_bits};
use crate::ops::{Experts, Mixture, Mlps, Routing};
use crate::reference::{Machine, dot};
use crate::{Activation, Choice, DType, Encoding, Op, Precision, Program, ProgramBuilder, Rows, Weights};

/// Multiplications that the reference spends on one step, if that is at least three rows.
const BUDGET: usize = 200_000_000;
/// The most elements of weights that the host holds. More are made again for each row.
const HELD: usize = 16 << 20;

/// What the router says.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scores {
    /// Any experts. Some rows are far enough from zero to overflow `exp`.
    Spread,
    /// Every row takes the last experts, and the others have no rows.
    Crowded,
    /// A few values, both zeros among them.
    Tied,
    /// They differ only in their last bits.
    Close,
    /// Every other row has NaNs or infinities.
    NotFinite,
    /// They are made by a `Linear`, which a device may do in the same launch.
    Router,
}

#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub(super) chosen: usize,
    pub(super) count: usize,
    pub(super) width: usize,
    pub(super) hidden: usize,
    pub(super) gate_up: Encoding,
    pub(super) down: Encoding,
    /// Its width and encoding.
    pub(super) shared: Option<(usize, Encoding)>,
    pub(super) activation: Activation,
    /// Biases come with it.
    pub(super) limit: Option<f32>,
    /// A constant scale comes with them.
    pub(super) factors: bool,
    pub(super) renormalised: bool,
    pub(super) rows: Rows,
    pub(super) scores: Scores,
    /// The deviation of the input, and so of gate and up. At 250 a tenth of their products pass 65,504.
    pub(super) size: f32,
}

impl Layer {
    pub(super) fn new(chosen: usize, count: usize, width: usize, hidden: usize) -> Self {
        Self {
            chosen,
            count,
            width,
            hidden,
            gate_up: Encoding::Dense,
            down: Encoding::Dense,
            shared: None,
            activation: Activation::Silu,
            limit: None,
            factors: false,
            renormalised: true,
            rows: Rows::Tokens,
            scores: Scores::Spread,
            size: 3.0,
        }
    }

    pub(super) fn encoded(self, encoding: Encoding) -> Self {
        Self { gate_up: encoding, down: encoding, ..self }
    }

    pub(super) fn shared(self, width: usize, encoding: Encoding) -> Self {
        Self { shared: Some((width, encoding)), ..self }
    }

    /// As gpt-oss, with a limit that a fifth of up's values pass.
    pub(super) fn clamped(self) -> Self {
        Self { activation: Activation::QuickGelu, limit: Some(4.0), ..self }
    }

    /// As Gemma 4.
    pub(super) fn with_factors(self) -> Self {
        Self { activation: Activation::GeluTanh, factors: true, ..self }
    }

    pub(super) fn scored(self, scores: Scores) -> Self {
        Self { scores, ..self }
    }

    pub(super) fn encodings(&self) -> impl Iterator<Item = Encoding> {
        [self.gate_up, self.down].into_iter().chain(self.shared.map(|shared| shared.1))
    }

    fn score_width(&self) -> usize {
        self.count + usize::from(self.shared.is_some())
    }

    fn program(&self, dtype: DType) -> Check<(Program, Experts)> {
        let Self { chosen, count, width, hidden, activation, limit, renormalised, .. } = *self;
        let p = ProgramBuilder::new(dtype);
        let mlps = |count, width, [gate_up, down]: [Encoding; 2]| Mlps {
            gate_up: p.stacked(count, 2 * width, hidden, gate_up),
            down: p.stacked(count, hidden, width, down),
            biases: None,
        };
        let biases = limit.map(|_| [2 * width, hidden].map(|rows| p.bias(count * rows)));
        let mixture = Mixture {
            routed: Mlps { biases, ..mlps(count, width, [self.gate_up, self.down]) },
            routing: Routing { chosen, renormalised, factors: self.factors.then(|| p.gain(count)) },
            shared: self.shared.map(|(width, encoding)| mlps(1, width, [encoding; 2])),
            activation,
            limit,
            scale: if self.factors { 2.5 } else { 1.0 },
        };
        let input = p.input(self.rows, hidden, Precision::Model);
        let scores = match self.scores {
            Scores::Router => p.full_linear(input, p.matrix(self.score_width(), hidden)),
            _ => p.input(self.rows, self.score_width(), Precision::Full),
        };
        let out = p.experts(input, scores, mixture);
        Ok((p.finish()?, Experts { input, scores, mixture, out }))
    }

    fn row_of_scores(&self, row: usize, random: &mut Random) -> Vec<f32> {
        let score = |expert: usize| match self.scores {
            Scores::Spread | Scores::NotFinite | Scores::Router => {
                1.5 * random.value() + [0.0, 100.0, -120.0][row % 3]
            }
            Scores::Crowded => random.value() - if expert + self.chosen < self.count { 4.0 } else { 0.0 },
            Scores::Tied if row % 4 == 3 => 0.5,
            Scores::Tied => [0.0, -0.0, -1.0, -2.5][random.below(4)],
            Scores::Close => f32::from_bits([1f32, -1.0][row % 2].to_bits() + random.below(64) as u32),
        };
        let mut scores: Vec<_> = (0..self.count).map(score).collect();
        scores.extend(self.shared.map(|_| if row % 7 == 6 { 100.0 } else { 2.0 } * random.value()));
        if self.scores == Scores::NotFinite && row.is_multiple_of(2) {
            let bad = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -f32::NAN][row / 2 % 4];
            let width = scores.len();
            if (row / 8).is_multiple_of(2) { scores.fill(bad) } else { scores[random.below(width)] = bad }
        }
        scores
    }

    /// The router's scores for a row. If rounding could change its choice they are NaN, so that it is not compared.
    fn routed_scores(&self, router: &[Vec<f32>], input: &[f32]) -> Vec<f32> {
        let scores: Vec<_> = router.iter().map(|weights| dot(input, weights) as f32).collect();
        let mut sorted = scores[..self.count].to_vec();
        sorted.sort_by(|a, b| b.total_cmp(a));
        let is_clear = sorted[self.chosen - 1] - sorted[self.chosen] > ARITHMETIC * self.size;
        if is_clear { scores } else { vec![f32::NAN; scores.len()] }
    }

    /// Runs a step whose rows are those of `inputs` and `scores`, and reads the result.
    fn run(&self, trial: &mut Trial<'_>, op: &Experts, inputs: &[f32], scores: &[f32]) -> Check<Vec<f32>> {
        let rows = inputs.len() / self.hidden;
        let mut step = one_sequence(&vec![0; rows + self.spare_tokens()]);
        if self.rows == Rows::Outputs {
            (0..rows).for_each(|row| step.push_output(row, Choice::Score(0), None, &[]));
        }
        trial.write(op.input, inputs)?;
        if self.scores != Scores::Router {
            trial.write(op.scores, scores)?;
        }
        trial.run(&step)?;
        trial.read(op.out, rows)
    }

    /// Tokens of a step that are no row of the layer.
    fn spare_tokens(&self) -> usize {
        if self.rows == Rows::Outputs { 3 } else { 0 }
    }

    /// Compares a step of each number of rows. If `invariant`, its last rows then run again in smaller steps.
    pub(super) fn check(&self, trial: &mut Trial<'_>, steps: &[usize], invariant: bool) -> Check {
        let (program, op) = self.program(trial.dtype)?;
        let weights = Synthetic::new(&program);
        let most = steps.iter().max().expect("a case has a step");
        trial.load(&program, Weights::Stored(&weights), &limits_for(most + self.spare_tokens()))?;
        let (hidden, score_width) = (self.hidden, self.score_width());
        let per_expert = 3 * self.width * hidden;
        let held = (self.count * per_expert <= HELD).then(|| Machine::new(&program, &weights)).transpose()?;
        let weight_row = |id, row| {
            held.as_ref().map_or_else(|| weights.row(id, row), |held| held.weight_row(id, row).to_vec())
        };
        let tolerance = Tolerance::chained(trial.dtype, TWO_PRODUCTS);

        for &rows in steps {
            let mut random = Random::new(rows, hidden);
            let inputs = random.values(rows * hidden, self.size, Format::new(trial.dtype, Precision::Model));
            let scores: Vec<_> = match program.ops()[0] {
                Op::Linear(router) => {
                    let router: Vec<_> =
                        (0..score_width).map(|row| weights.row(router.weight, row)).collect();
                    inputs.chunks(hidden).flat_map(|input| self.routed_scores(&router, input)).collect()
                }
                _ => (0..rows).flat_map(|row| self.row_of_scores(row, &mut random)).collect(),
            };
            let got = self.run(trial, &op, &inputs, &scores)?;
            let what = format!("the result for {rows} rows");
            let stride = stride(rows * self.chosen * per_expert, BUDGET).min((rows / 3) | 1);
            for (row, (input, scores)) in inputs.chunks(hidden).zip(scores.chunks(score_width)).enumerate() {
                if scores.iter().any(|score| !score.is_finite()) {
                    continue;
                }
                let finite = got[row * hidden..][..hidden].iter().all(|value| value.is_finite());
                require(finite, || format!("{what}: row {row} is not finite"))?;
                // Each row is held to its own typical size, which depends on its routing weights.
                if (rows - 1 - row).is_multiple_of(stride) {
                    let wanted: Elements =
                        (row * hidden..).zip(op.row(&program, input, scores, weight_row)).collect();
                    trial.expect_among(&what, &got, hidden, &wanted, tolerance)?;
                }
            }
            for part in [1, 7, 20, 40].into_iter().filter(|_| invariant) {
                let first = rows - part;
                let again =
                    self.run(trial, &op, &inputs[first * hidden..], &scores[first * score_width..])?;
                same_bits(
                    &format!("in steps of {part} and of {rows} rows"),
                    hidden,
                    &again,
                    &got[first * hidden..],
                )?;
            }
        }
        Ok(())
    }
}

/// Sends one input to each expert of a layer that takes one and has no activation, so that results have the
/// input's size.
pub(super) fn random_weights(trial: &mut Trial<'_>, layer: Layer) -> Check {
    let (Layer { count, hidden, .. }, (program, op)) = (layer, layer.program(trial.dtype)?);
    let inputs = Random::new(count, hidden).values(hidden, 1.0, Format::new(trial.dtype, Precision::Model));
    let scores: Vec<_> = (0..count * count).map(|index| f32::from(index % (count + 1) == 0)).collect();
    let mut results = vec![];
    for _ in 0..2 {
        trial.load(&program, Weights::Random, &limits_for(count))?;
        results.push(layer.run(trial, &op, &inputs.repeat(count), &scores)?);
    }
    same_bits("random weights, made twice", hidden, &results[0], &results[1])?;
    let rows: Vec<_> = results[0].chunks(hidden).collect();
    require(rows.windows(2).all(|pair| pair[0] != pair[1]), || "two random experts are the same".into())?;
    let size = typical(results[0].iter().copied()) / typical(inputs.iter().copied()).powi(2);
    // The standard error is about 0.1.
    require((0.5..1.5).contains(&size), || format!("random experts give results of size {size}, not about 1"))
}
