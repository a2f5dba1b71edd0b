//! `AddRmsNorm`.

use super::{Cases, List, Mode};
use crate::conformance::Scale::{Card, Full, Tiny};
use crate::conformance::data::{Format, Random};
use crate::conformance::tolerance::Tolerance;
use crate::conformance::trial::{Check, Trial};
use crate::ops::{AddRmsNorm, Norm};
use crate::{Precision, ProgramBuilder, Rows};

impl Cases for AddRmsNorm {
    fn add(list: &mut List) {
        for (scale, rows, width) in
            [(Tiny, 1, 7), (Tiny, 5, 200), (Tiny, 3, 4099), (Full, 70, 960), (Card, 999, 8192)]
        {
            for (name, parts) in [
                ("alone", ALONE),
                ("added", ADDED),
                ("sandwich", Parts { delta_norm: true, factor: true, ..ADDED }),
                ("wide-stream", Parts { delta_norm: true, norm: false, out: Precision::Wide, ..ADDED }),
                ("scaled-stream", Parts { factor: true, norm: false, ..ALONE }),
            ] {
                let name = format!("{name}-{rows}x{width}");
                list.add(scale, "norm", Mode::AsGiven, &name, move |trial| norm(trial, rows, width, parts));
            }
        }
    }
}

/// Which of the op's parts are there.
#[derive(Clone, Copy)]
struct Parts {
    delta: bool,
    delta_norm: bool,
    factor: bool,
    norm: bool,
    out: Precision,
}

const ALONE: Parts =
    Parts { delta: false, delta_norm: false, factor: false, norm: true, out: Precision::Model };
const ADDED: Parts = Parts { delta: true, ..ALONE };

fn norm(trial: &mut Trial<'_>, rows: usize, width: usize, parts: Parts) -> Check {
    let p = ProgramBuilder::new(trial.dtype);
    let norm = |is_there: bool| is_there.then(|| Norm { gain: p.gain(width), epsilon: 1e-5 });
    let mut residual = p.input_residual(Rows::Tokens, width);
    let mut inputs = vec![p.keep(residual.value())];
    if parts.delta {
        inputs.push(p.input(Rows::Tokens, width, Precision::Full));
        residual = p.add_normed(residual, inputs[1], norm(parts.delta_norm));
    }
    if parts.factor {
        residual = p.scale_residual(residual, p.gain(1));
    }
    let out = p.read_residual(residual, norm(parts.norm), parts.out);

    // Rows where epsilon decides, and rows of zeros. Rows far beyond f16's range go only where they fit, and
    // not beside a normed delta, which they would hide.
    let huge = if parts.norm || parts.out == Precision::Wide { 3e5 } else { 1.0 };
    let mut random = Random::new(rows, width);
    let input = |(index, value)| {
        let is_hiding = parts.delta_norm && index == 0 && parts.norm;
        let sizes = [1.0, if is_hiding || (rows < 4 && !parts.norm) { 2.0 } else { huge }, 1e-3, 0.0];
        (value, (0..rows).flat_map(|row| random.values(width, sizes[row % 4], Format::FULL)).collect())
    };
    let inputs: Vec<_> = inputs.into_iter().enumerate().map(input).collect();
    let stream = match parts.delta_norm {
        true => Tolerance::stored(trial.dtype, Precision::Full),
        false => Tolerance::EXACT,
    };
    let results = [
        ("the residual", residual.value(), stream),
        ("the norm", out, Tolerance::stored(trial.dtype, parts.out)),
    ];
    trial.compare(&p.finish()?, rows, &inputs, &results)
}
