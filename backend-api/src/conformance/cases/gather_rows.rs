//! `GatherRows`.

use super::{Cases, List, Mode};
use crate::conformance::Scale::{Full, Tiny};
use crate::conformance::data::{Format, Random, Synthetic};
use crate::conformance::schedule::{limits_for, one_sequence};
use crate::conformance::tolerance::Tolerance;
use crate::conformance::trial::{Check, Trial, every};
use crate::ops::GatherRows;
use crate::{Choice, Precision, ProgramBuilder, Rows, Weights};

impl Cases for GatherRows {
    fn add(list: &mut List) {
        for (scale, width) in [(Tiny, 37), (Full, 1), (Full, 2056)] {
            for (name, precision) in [("full", Precision::Full), ("model", Precision::Model)] {
                let name = format!("{name}-{width}");
                list.add(scale, "gather", Mode::AsGiven, &name, move |trial| gather(trial, width, precision));
            }
        }
    }
}

fn gather(trial: &mut Trial<'_>, width: usize, precision: Precision) -> Check {
    const ROWS: usize = 21;
    let p = ProgramBuilder::new(trial.dtype);
    let input = p.input(Rows::Tokens, width, precision);
    let out = p.gather_rows(input);
    let program = p.finish()?;
    trial.load(&program, Weights::Stored(&Synthetic::new(&program)), &limits_for(ROWS))?;

    let mut random = Random::new(ROWS, width);
    for chosen in [vec![20], vec![], vec![0, 3, 4, 17], (0..ROWS).collect()] {
        let values = random.values(ROWS * width, 1.0, Format::new(trial.dtype, precision));
        let mut step = one_sequence(&[0; ROWS]);
        chosen.iter().for_each(|&row| step.push_output(row, Choice::Score(0), None, &[]));
        trial.write(input, &values)?;
        trial.run(&step)?;
        let wanted = every(chosen.iter().flat_map(|row| &values[row * width..][..width]).copied());
        trial.expect("the gathered rows", out, chosen.len(), &wanted, Tolerance::EXACT)?;
    }
    Ok(())
}
