//! `AddRmsNorm`.

use super::{Cases, List, Mode};
use crate::conformance::Scale::{Card, Full, Tiny};
use crate::conformance::data::{Format, Random};
use crate::conformance::tolerance::Tolerance;
use crate::conformance::trial::{Check, Trial};
use crate::ops::{AddRmsNorm, Branch, Norm};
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
                ("branches", Parts { branch: true, delta_norm: true, ..ADDED }),
                ("four-readers", Parts { readers: 4, ..ADDED }),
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
    branch: bool,
    delta_norm: bool,
    factor: bool,
    norm: bool,
    out: Precision,
    /// Norms in a row, of which a backend may fuse some.
    readers: usize,
}

const ALONE: Parts = Parts {
    delta: false,
    branch: false,
    readers: 1,
    delta_norm: false,
    factor: false,
    norm: true,
    out: Precision::Model,
};
const ADDED: Parts = Parts { delta: true, ..ALONE };

fn norm(trial: &mut Trial<'_>, rows: usize, width: usize, parts: Parts) -> Check {
    let p = ProgramBuilder::new(trial.dtype);
    let norm = |is_there: bool| is_there.then(|| Norm { gain: p.gain(width), epsilon: 1e-5 });
    let mut residual = p.input_residual(Rows::Tokens, width);
    let mut inputs = vec![p.keep(residual.value())];
    if parts.delta {
        inputs.push(p.input(Rows::Tokens, width, Precision::Full));
        let norms = norm(parts.branch).zip(norm(parts.branch)).map(<[Norm; 2]>::from);
        let branch =
            norms.map(|norms| Branch { value: p.input(Rows::Tokens, width, Precision::Full), norms });
        inputs.extend(branch.map(|branch| branch.value));
        residual = p.add_branches(residual, inputs[1], branch, norm(parts.delta_norm));
    }
    if parts.factor {
        residual = p.scale_residual(residual, p.gain(1));
    }
    let outs: Vec<_> =
        (0..parts.readers).map(|_| p.read_residual(residual, norm(parts.norm), parts.out)).collect();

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
    let norms = outs.into_iter().map(|out| ("the norm", out, Tolerance::stored(trial.dtype, parts.out)));
    let results: Vec<_> = [("the residual", residual.value(), stream)].into_iter().chain(norms).collect();
    trial.compare(&p.finish()?, rows, &inputs, &results)
}
