//! `Embed`.

use super::{Cases, List, Mode, formats};
use crate::blocks::BlockFormat;
use crate::conformance::Scale::{Card, Full, Tiny};
use crate::conformance::data::{Numbers, Random, Synthetic};
use crate::conformance::schedule::{limits_for, one_sequence};
use crate::conformance::tolerance::Tolerance;
use crate::conformance::trial::{Check, Trial, every};
use crate::ops::Embed;
use crate::{Encoding, Packing, Precision, ProgramBuilder, Weights};

const DENSE: (Encoding, Numbers) = (Encoding::Dense, Numbers::Exact);

impl Cases for Embed {
    fn add(list: &mut List) {
        for (scale, rows, tokens, width) in
            [(Tiny, 1, 3, 5), (Tiny, 19, 131, 100), (Full, 70, 1003, 576), (Card, 300, 152_064, 1024)]
        {
            let name = format!("{rows}-of-{tokens}x{width}");
            list.add(scale, "embed", Mode::AsGiven, &name, move |trial| {
                embed(trial, DENSE, rows, [tokens, width], 1.0)
            });
        }
        list.add(Tiny, "embed", Mode::AsGiven, "scaled", |trial| embed(trial, DENSE, 7, [31, 100], 73.3));

        let integers =
            [(4, 32), (4, 96), (8, 64)].map(|(bits, group)| Encoding::Integer(Packing { bits, group }));
        let exact = integers
            .into_iter()
            .chain(formats::all().map(Encoding::Blocks))
            .map(|table| (table, Numbers::Exact));
        let subnormal =
            [formats::FP8, BlockFormat::NVFP4].map(|format| (Encoding::Blocks(format), Numbers::Subnormal));
        for table @ (encoding, numbers) in exact.chain(subnormal) {
            let topic = format!("embed-{}", encoding.name().unwrap_or_default());
            let prefix = numbers.prefix().to_owned() + &formats::variant(encoding);
            for (scale, rows, tokens, width, factor) in [(Tiny, 7, 70, 299, 1.0), (Full, 70, 1003, 576, 73.3)]
            {
                let name = format!("{prefix}{rows}-of-{tokens}x{width}");
                list.add(scale, &topic, Mode::AsGiven, &name, move |trial| {
                    embed(trial, table, rows, [tokens, width], factor)
                });
            }
        }
    }
}

fn embed(
    trial: &mut Trial<'_>,
    (encoding, numbers): (Encoding, Numbers),
    rows: usize,
    [vocabulary, width]: [usize; 2],
    scale: f32,
) -> Check {
    let p = ProgramBuilder::new(trial.dtype);
    let table = p.encoded(vocabulary, width, encoding);
    let out = p.scaled_embed(table, scale).value();
    let program = p.finish()?;
    let weights = Synthetic::new(&program).with(numbers);
    trial.load(&program, Weights::Stored(&weights), &limits_for(rows))?;

    let mut random = Random::new(rows, width);
    let mut tokens: Vec<_> = (0..rows).map(|_| random.below(vocabulary) as u32).collect();
    tokens[0] = 0;
    tokens[rows - 1] = vocabulary as u32 - 1;
    trial.run(&one_sequence(&tokens))?;
    let wanted =
        every(tokens.iter().flat_map(|&token| weights.row(table, token as usize)).map(|x| x * scale));
    // A backend may multiply a quantised table's own scale by `scale` first.
    let is_exact = encoding == Encoding::Dense || scale == 1.0;
    let tolerance = if is_exact { Tolerance::EXACT } else { Tolerance::stored(trial.dtype, Precision::Full) };
    trial.expect("the embedding", out, rows, &wanted, tolerance).map(drop)
}
