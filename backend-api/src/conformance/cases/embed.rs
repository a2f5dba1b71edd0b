//! `Embed`.

use super::{Cases, List, Mode};
use crate::conformance::Scale::{Card, Full, Tiny};
use crate::conformance::data::{Random, Synthetic};
use crate::conformance::schedule::{limits_for, one_sequence};
use crate::conformance::tolerance::Tolerance;
use crate::conformance::trial::{Check, Trial, every};
use crate::ops::Embed;
use crate::{ProgramBuilder, Weights};

impl Cases for Embed {
    fn add(list: &mut List) {
        for (scale, rows, tokens, width) in
            [(Tiny, 1, 3, 5), (Tiny, 19, 131, 100), (Full, 70, 1003, 576), (Card, 300, 152_064, 1024)]
        {
            let name = format!("{rows}-of-{tokens}x{width}");
            list.add(scale, "embed", Mode::AsGiven, &name, move |trial| {
                embed(trial, rows, [tokens, width], 1.0)
            });
        }
        list.add(Tiny, "embed", Mode::AsGiven, "scaled", |trial| embed(trial, 7, [31, 100], 73.3));
    }
}

fn embed(trial: &mut Trial<'_>, rows: usize, [vocabulary, width]: [usize; 2], scale: f32) -> Check {
    let p = ProgramBuilder::new(trial.dtype);
    let table = p.matrix(vocabulary, width);
    let out = p.scaled_embed(table, scale).value();
    let program = p.finish()?;
    let weights = Synthetic::new(&program);
    trial.load(&program, Weights::Stored(&weights), &limits_for(rows))?;

    let mut random = Random::new(rows, width);
    let mut tokens: Vec<_> = (0..rows).map(|_| random.below(vocabulary) as u32).collect();
    tokens[0] = 0;
    tokens[rows - 1] = vocabulary as u32 - 1;
    trial.run(&one_sequence(&tokens))?;
    let wanted =
        every(tokens.iter().flat_map(|&token| weights.row(table, token as usize)).map(|x| x * scale));
    trial.expect("the embedding", out, rows, &wanted, Tolerance::EXACT).map(drop)
}
