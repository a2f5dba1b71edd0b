//! `Linear`. Kernels or their tiles change every 16 rows up to 128, and split inputs of 512 and more.

mod blocks;
mod quantised;
mod w8a8;

use super::{Cases, List, Mode, formats, stride};
use crate::conformance::Scale::{self, Card, Full, Tiny};
use crate::conformance::data::{Format, Numbers, Random, Synthetic};
use crate::conformance::schedule::{limits_for, one_sequence};
use crate::conformance::tolerance::{MINIMA, TWO_PRODUCTS, Tolerance};
use crate::conformance::trial::{Check, Elements, Trial, same_bits, values};
use crate::ops::{Epilogue, Linear};
use crate::{Activation, Encoding, Form, Op, Precision, Program, ProgramBuilder, Rows, Value, Weights};

/// Multiplications that the reference spends on one case.
const BUDGET: usize = 200_000_000;

/// An epilogue, and whether it gets a bias.
#[derive(Clone, Copy, PartialEq)]
struct Finish(Epilogue, bool);

impl Finish {
    const NONE: Self = Self(Epilogue::NONE, false);
    const BIAS: Self = Self(Epilogue::NONE, true);
    const GATED: Self = Self(Epilogue::gated(Activation::Silu), false);

    /// The scale takes the sums well into the activation's tails.
    const fn activated(activation: Activation, gated: bool) -> Self {
        Self(Epilogue { bias: None, scale: 2.5, activation, gated }, true)
    }
}

/// A name, the input's precision, the epilogue and the output's precision.
#[derive(Clone, Copy)]
struct Kind(&'static str, Precision, Finish, Precision);

const MODEL: Kind = Kind("model", Precision::Model, Finish::NONE, Precision::Model);
const FULL: Kind = Kind("full", Precision::Model, Finish::NONE, Precision::Full);
const BIAS: Kind = Kind("bias", Precision::Model, Finish::BIAS, Precision::Model);
const GATED: Kind = Kind("gated", Precision::Model, Finish::GATED, Precision::Wide);
const DOWN: Kind = Kind("from-wide", Precision::Wide, Finish::NONE, Precision::Full);
const RARE: [Kind; 5] = [
    Kind("to-wide", Precision::Model, Finish::NONE, Precision::Wide),
    Kind("bias-full", Precision::Model, Finish::BIAS, Precision::Full),
    Kind("bias-wide", Precision::Wide, Finish::BIAS, Precision::Wide),
    Kind("gated-model", Precision::Model, Finish::GATED, Precision::Model),
    Kind("gated-from-wide", Precision::Wide, Finish::GATED, Precision::Full),
];

const GEGLU: Kind =
    Kind("gelu-tanh-gated", Precision::Model, Finish::activated(Activation::GeluTanh, true), Precision::Wide);
const CAPPED: Kind =
    Kind("soft-cap", Precision::Model, Finish::activated(Activation::SoftCap(3.0), false), Precision::Full);
const ACTIVATIONS: [(&str, &str, Activation); 8] = [
    ("scaled", "scaled-gated", Activation::Identity),
    ("silu", "silu-gated", Activation::Silu),
    ("gelu", "gelu-gated", Activation::Gelu),
    ("gelu-tanh", "gelu-tanh-gated", Activation::GeluTanh),
    ("quick-gelu", "quick-gelu-gated", Activation::QuickGelu),
    ("relu", "relu-gated", Activation::Relu),
    ("relu2", "relu2-gated", Activation::ReluSquared),
    ("sigmoid", "sigmoid-gated", Activation::Sigmoid),
];

/// Rows, outputs and inputs.
type Shape = [usize; 3];

/// How the weight is kept.
#[derive(Clone, Copy)]
struct Storage(Encoding, Numbers);

fn add_product(list: &mut List, scale: Scale, mode: Mode, kind: Kind, shape: Shape) {
    add_stored(list, scale, mode, Storage(Encoding::Dense, Numbers::Exact), kind, shape);
}

fn add_stored(list: &mut List, scale: Scale, mode: Mode, storage: Storage, kind: Kind, shape: Shape) {
    let [rows, outputs, inputs] = shape;
    let Storage(encoding, numbers) = storage;
    let topic = encoding.name().map_or("linear".into(), |name| format!("linear-{name}"));
    let prefix = numbers.prefix().to_owned() + &formats::variant(encoding);
    list.add(scale, &topic, mode, &format!("{prefix}{}-{rows}x{outputs}x{inputs}", kind.0), move |trial| {
        let product = Product::load(trial, storage, kind, shape)?;
        let all = product.check(trial)?;
        if mode == Mode::Invariant { product.check_parts(trial, &all) } else { Ok(()) }
    });
}

impl Cases for Linear {
    fn add(list: &mut List) {
        add_dense(list);
        add_activations(list);
        quantised::add(list);
        blocks::add(list);
        w8a8::add(list);
    }

    fn form_due(&self, _: &Program) -> Option<Form> {
        Some(Form::Tuned)
    }

    fn add_self_test(&self, list: &mut List, program: &Program, _: bool) {
        match program.weight(self.weight).encoding() {
            Some(Encoding::Integer(packing)) => quantised::add_self_test(list, packing.bits),
            Some(Encoding::Blocks(format)) => blocks::add_self_test(list, format),
            Some(Encoding::W8A8) => w8a8::add_self_test(list),
            Some(Encoding::Dense) | None => add_self_test(list),
        }
        // Every kernel of a backend shares one epilogue.
        match self.epilogue.activation {
            Activation::Identity | Activation::Silu => {}
            Activation::SoftCap(_) => add_product(list, Tiny, Mode::AsGiven, CAPPED, [2, 19, 72]),
            other => {
                let named = ACTIVATIONS.into_iter().filter(|known| known.2 == other);
                named.for_each(|known| {
                    add_product(list, Tiny, Mode::AsGiven, activated(known, true), [2, 19, 72])
                });
            }
        }
    }
}

fn activated(
    (plain_name, gated_name, activation): (&'static str, &'static str, Activation),
    gated: bool,
) -> Kind {
    let name = if gated { gated_name } else { plain_name };
    Kind(name, Precision::Model, Finish::activated(activation, gated), Precision::Full)
}

fn add_activations(list: &mut List) {
    for activation in ACTIVATIONS {
        add_product(list, Tiny, Mode::AsGiven, activated(activation, false), [3, 37, 40]);
        add_product(list, Tiny, Mode::AsGiven, activated(activation, true), [2, 19, 72]);
        add_product(list, Full, Mode::Plain, activated(activation, true), [3, 37, 40]);
    }
    for kind in [GEGLU, CAPPED] {
        add_product(list, Tiny, Mode::AsGiven, kind, [20, 21, 1032]);
        add_product(list, Tiny, Mode::AsGiven, kind, [130, 35, 40]);
        add_product(list, Tiny, Mode::Plain, kind, [2, 19, 45]);
        add_product(list, Full, Mode::Invariant, kind, [140, 72, 264]);
    }
}

fn add_self_test(list: &mut List) {
    for (kind, shape) in [
        (FULL, [3, 40, 1032]),
        (GATED, [2, 19, 136]),
        (GATED, [20, 24, 200]),
        (BIAS, [35, 24, 1024]),
        (DOWN, [50, 24, 72]),
        (FULL, [115, 24, 72]),
        (GATED, [130, 40, 136]),
    ] {
        add_product(list, Tiny, Mode::AsGiven, kind, shape);
    }
}

fn add_dense(list: &mut List) {
    add_self_test(list);
    for (kind, shape) in [
        (MODEL, [1, 1, 1]),
        (BIAS, [1, 131, 77]),
        (GATED, [1, 50, 1100]),
        (DOWN, [16, 64, 256]),
        (GATED, [17, 96, 200]),
        (BIAS, [29, 35, 1043]),
        (DOWN, [32, 72, 64]),
        (FULL, [33, 67, 45]),
        (GATED, [70, 37, 1056]),
        (DOWN, [128, 70, 96]),
        (BIAS, [129, 131, 203]),
        (DOWN, [150, 136, 1024]),
    ] {
        add_product(list, Tiny, Mode::AsGiven, kind, shape);
    }
    for kind in RARE {
        add_product(list, Tiny, Mode::AsGiven, kind, [5, 21, 72]);
    }
    for (kind, shape) in [(BIAS, [1, 131, 77]), (GATED, [17, 19, 200]), (DOWN, [35, 24, 45])] {
        add_product(list, Tiny, Mode::Plain, kind, shape);
    }
    add_product(list, Tiny, Mode::Invariant, FULL, [131, 40, 1064]);
    add_product(list, Tiny, Mode::Invariant, GATED, [131, 19, 77]);
    for (scale, mode, rows) in [
        (Tiny, Mode::AsGiven, 3),
        (Tiny, Mode::AsGiven, 40),
        (Tiny, Mode::Plain, 3),
        (Full, Mode::AsGiven, 140),
    ] {
        list.add(scale, "linear", mode, &format!("beyond-f16-{rows}"), move |trial| beyond_f16(trial, rows));
    }

    for kind in [MODEL, FULL, BIAS, GATED, DOWN] {
        for rows in [1, 2, 15, 16, 17, 32, 33, 64, 65, 128, 129, 257] {
            add_product(list, Full, Mode::AsGiven, kind, [rows, 133, 99]);
        }
        for rows in [1, 24, 100, 200] {
            add_product(list, Full, Mode::AsGiven, kind, [rows, 192, 2560]);
        }
        add_product(list, Full, Mode::Plain, kind, [33, 67, 203]);
        add_product(list, Full, Mode::Invariant, kind, [140, 72, 2056]);
    }
    for kind in RARE {
        for rows in [24, 50, 140] {
            add_product(list, Full, Mode::AsGiven, kind, [rows, 70, 1032]);
        }
    }
    add_product(list, Full, Mode::AsGiven, FULL, [2, 32_003, 64]);
    // More tiles than a GPU has multiprocessors, so that only the last ones are split, and not all alike.
    add_product(list, Full, Mode::AsGiven, FULL, [50, 12_090, 2048]);
    add_product(list, Full, Mode::AsGiven, GATED, [150, 4470, 520]);

    // The layers of Llama-2-7B, and an output head with Qwen's vocabulary.
    for rows in [1, 32, 100, 1000] {
        for (kind, outputs, inputs) in [(BIAS, 12_288, 4096), (GATED, 11_008, 4096), (DOWN, 4096, 11_008)] {
            add_product(list, Card, Mode::AsGiven, kind, [rows, outputs, inputs]);
        }
    }
    add_product(list, Card, Mode::AsGiven, FULL, [7, 152_064, 2048]);
    add_product(list, Card, Mode::Invariant, DOWN, [300, 4096, 11_008]);
}

/// A loaded program of one product, with its input and what that must give.
struct Product {
    shape: Shape,
    input: Value,
    out: Value,
    values: Vec<f32>,
    wanted: Elements,
    tolerance: Tolerance,
}

impl Product {
    fn load(
        trial: &mut Trial<'_>,
        Storage(encoding, numbers): Storage,
        Kind(_, from, finish, to): Kind,
        shape: Shape,
    ) -> Check<Self> {
        let [rows, outputs, inputs] = shape;
        let p = ProgramBuilder::new(trial.dtype);
        let weight_rows = if finish.0.gated { 2 * outputs } else { outputs };
        let epilogue = Epilogue { bias: finish.1.then(|| p.bias(weight_rows)), ..finish.0 };
        let weight = p.encoded(weight_rows, inputs, encoding);
        let input = p.input(Rows::Tokens, inputs, from);
        let out = p.linear_with(input, weight, epilogue, to);
        let program = p.finish()?;
        let weights = Synthetic::new(&program).with(numbers);
        let tolerance = match encoding {
            _ if numbers.are_exact() => Tolerance::stored(trial.dtype, to),
            Encoding::Blocks(format) if format.has_minima() => Tolerance::chained(trial.dtype, MINIMA),
            _ => Tolerance::chained(trial.dtype, TWO_PRODUCTS),
        };
        trial.load(&program, Weights::Stored(&weights), &limits_for(rows))?;

        let beyond_f16 = from == Precision::Wide && finish == Finish::NONE;
        // Tiny weights take large inputs, so that the tolerance's floor hides nothing.
        let size = if beyond_f16 {
            5e5
        } else if numbers == Numbers::Tiny {
            256.0
        } else {
            1.0
        };
        let values = Random::new(rows, inputs).values(rows * inputs, size, Format::new(trial.dtype, from));
        let stride = stride(rows * outputs * inputs, BUDGET).min((rows - 1) | 1);
        let wanted = Linear { input, weight, epilogue, out }.diagonals(
            &program,
            &values,
            |id, row| weights.row(id, row),
            stride,
        );
        Ok(Self { shape, input, out, values, wanted, tolerance })
    }

    fn check(&self, trial: &mut Trial<'_>) -> Check<Vec<f32>> {
        trial.write(self.input, &self.values)?;
        trial.run(&one_sequence(&vec![0; self.shape[0]]))?;
        trial.expect("the product", self.out, self.shape[0], &self.wanted, self.tolerance)
    }

    /// The last rows again, in steps of each size that has a kernel of its own.
    fn check_parts(&self, trial: &mut Trial<'_>, all: &[f32]) -> Check {
        let [rows, outputs, inputs] = self.shape;
        for part in [1, 7, 20, 40] {
            trial.write(self.input, &self.values[(rows - part) * inputs..])?;
            trial.run(&one_sequence(&vec![0; part]))?;
            let what = format!("in steps of {part} and of {rows} rows");
            same_bits(&what, outputs, &trial.read(self.out, part)?, &all[(rows - part) * outputs..])?;
        }
        Ok(())
    }
}

/// An MLP whose gated activation reaches almost a million.
fn beyond_f16(trial: &mut Trial<'_>, rows: usize) -> Check {
    const HIDDEN: usize = 72;
    const INNER: usize = 104;
    let p = ProgramBuilder::new(trial.dtype);
    let (gate_up, down) = (p.matrix(2 * INNER, HIDDEN), p.matrix(HIDDEN, INNER));
    let input = p.input(Rows::Tokens, HIDDEN, Precision::Model);
    let gated = p.keep(p.gated_linear(input, gate_up));
    let out = p.full_linear(gated, down);
    let program = p.finish()?;
    let weights = Synthetic::new(&program);
    trial.load(&program, Weights::Stored(&weights), &limits_for(rows))?;

    let &[Op::Linear(first), Op::Linear(second)] = program.ops() else { unreachable!("two products") };
    let product =
        |input: &[f32], op: Linear| op.diagonals(&program, input, |id, row| weights.row(id, row), 1);
    let format = Format::new(trial.dtype, Precision::Model);
    let input_of = |size| Random::new(rows, HIDDEN).values(rows * HIDDEN, size, format);
    // At such sizes the activation grows with the square of the input.
    let probe = values(&product(&input_of(100.0), first));
    let x = input_of(100.0 * (9.5e5 / probe.iter().fold(0.0, |peak, value| value.abs().max(peak))).sqrt());
    let wanted_gated = product(&x, first);
    let wanted = product(&values(&wanted_gated), second);

    trial.write(input, &x)?;
    trial.run(&one_sequence(&vec![0; rows]))?;
    trial.expect(
        "the activation",
        gated,
        rows,
        &wanted_gated,
        Tolerance::stored(trial.dtype, Precision::Wide),
    )?;
    trial.expect("the second product", out, rows, &wanted, Tolerance::chained(trial.dtype, TWO_PRODUCTS))?;
    Ok(())
}
