//! `Linear` over quantised weights. Tiles change every 16 rows up to 128, and inputs are split from 512
//! to 4,096 on. A group as long as the row, or longer, is the files' "one group".

use super::{BIAS, CAPPED, DOWN, FULL, GATED, GEGLU, Kind, MODEL, RARE, Shape, Storage, add_stored};
use crate::conformance::Scale::{self, Card, Full, Tiny};
use crate::conformance::cases::{List, Mode};
use crate::conformance::data::Numbers;
use crate::conformance::schedule::{limits_for, one_sequence};
use crate::conformance::tolerance::typical;
use crate::conformance::trial::{Check, Trial, require, same_bits};
use crate::{Encoding, Packing, Precision, ProgramBuilder, Rows, Weights};

fn add_each(list: &mut List, scale: Scale, mode: Mode, bits: usize, cases: &[(usize, Kind, Shape)]) {
    for &(group, kind, shape) in cases {
        let storage = Storage(Encoding::Integer(Packing { bits, group }), Numbers::Exact);
        add_stored(list, scale, mode, storage, kind, shape);
    }
}

pub(super) fn add_self_test(list: &mut List, bits: usize) {
    let cases = [
        (128, FULL, [3, 40, 1032]),
        (32, GATED, [2, 19, 136]),
        (64, GATED, [20, 24, 200]),
        (128, BIAS, [35, 24, 1024]),
        (32, DOWN, [50, 24, 72]),
        (64, FULL, [115, 24, 72]),
        (160, GATED, [130, 40, 136]),
    ];
    add_each(list, Tiny, Mode::AsGiven, bits, &cases);
}

pub(super) fn add(list: &mut List) {
    for bits in [4, 8] {
        add_tiny(list, bits);
        add_larger(list, bits);
    }
}

fn add_tiny(list: &mut List, bits: usize) {
    add_self_test(list, bits);
    let tuned = [
        (32, MODEL, [1, 1, 1]),
        (96, BIAS, [1, 131, 203]),
        (96, DOWN, [16, 21, 4200]),
        (2112, GATED, [1, 25, 2100]),
        (32, BIAS, [29, 35, 2071]),
        (96, DOWN, [32, 40, 288]),
        (32, FULL, [33, 67, 45]),
        (96, GATED, [64, 19, 330]),
        (64, DOWN, [100, 70, 96]),
        (96, BIAS, [129, 131, 203]),
        (128, DOWN, [131, 24, 1040]),
    ];
    add_each(list, Tiny, Mode::AsGiven, bits, &tuned);
    add_each(list, Tiny, Mode::AsGiven, bits, &RARE.map(|kind| (32, kind, [5, 21, 72])));
    add_each(list, Tiny, Mode::AsGiven, bits, &[(64, GEGLU, [3, 21, 136]), (32, CAPPED, [35, 21, 72])]);
    let plain = [(96, BIAS, [1, 35, 203]), (32, GATED, [5, 19, 200]), (64, DOWN, [17, 24, 45])];
    add_each(list, Tiny, Mode::Plain, bits, &plain);
    add_each(list, Tiny, Mode::Invariant, bits, &[(96, GATED, [131, 11, 530])]);
    for rows in [2, 40] {
        let storage = Storage(Encoding::Integer(Packing { bits, group: 64 }), Numbers::Inexact);
        add_stored(list, Tiny, Mode::AsGiven, storage, FULL, [rows, 50, 300]);
    }
    let topic = format!("linear-int{bits}");
    list.add(Tiny, &topic, Mode::AsGiven, "random-weights", move |trial| random_weights(trial, bits));
}

fn add_larger(list: &mut List, bits: usize) {
    let groups = [32, 64, 96, 128, 2560];
    // Each kind meets each group in some kernel, and each kernel meets every kind and every group.
    for (turn, kind) in [MODEL, FULL, BIAS, GATED, DOWN].into_iter().enumerate() {
        let group = |index: usize| groups[(turn + index) % groups.len()];
        for (index, rows) in [1, 16, 17, 33, 65, 129, 257].into_iter().enumerate() {
            add_each(list, Full, Mode::AsGiven, bits, &[(group(index), kind, [rows, 133, 299])]);
        }
        for (index, rows) in [1, 24, 100, 200].into_iter().enumerate() {
            add_each(list, Full, Mode::AsGiven, bits, &[(group(index), kind, [rows, 96, 2560])]);
        }
        add_each(list, Full, Mode::Plain, bits, &[(group(0), kind, [33, 67, 203])]);
        add_each(list, Full, Mode::Invariant, bits, &[(group(0), kind, [140, 72, 2056])]);
    }
    add_each(list, Full, Mode::AsGiven, bits, &[(32, FULL, [2, 32_003, 64])]);

    // The layers of Llama-2-7B.
    let layers = [
        (128, BIAS, [1, 12_288, 4096]),
        (32, GATED, [1, 11_008, 4096]),
        (11_008, DOWN, [1, 4096, 11_008]),
        (128, DOWN, [32, 4096, 11_008]),
        (64, BIAS, [100, 12_288, 4096]),
        (128, GATED, [1000, 11_008, 4096]),
    ];
    add_each(list, Card, Mode::AsGiven, bits, &layers);
    add_each(list, Card, Mode::Invariant, bits, &[(128, DOWN, [300, 4096, 11_008])]);
}

/// Reads a random matrix through its product with the identity, and scales it to what should be a deviation of one.
pub(super) fn random_matrix(trial: &mut Trial<'_>, encoding: Encoding) -> Check<Vec<f32>> {
    const OUTPUTS: usize = 70;
    const INPUTS: usize = 104;
    let p = ProgramBuilder::new(trial.dtype);
    let input = p.input(Rows::Tokens, INPUTS, Precision::Model);
    let weight = p.encoded(OUTPUTS, INPUTS, encoding);
    let out = p.full_linear(input, weight);
    let program = p.finish()?;
    let identity: Vec<_> = (0..INPUTS * INPUTS).map(|index| f32::from(index % (INPUTS + 1) == 0)).collect();
    let mut matrices = vec![];
    for _ in 0..2 {
        trial.load(&program, Weights::Random, &limits_for(INPUTS))?;
        trial.write(input, &identity)?;
        trial.run(&one_sequence(&[0; INPUTS]))?;
        matrices.push(trial.read(out, INPUTS)?);
    }
    same_bits("random weights, made twice", OUTPUTS, &matrices[0], &matrices[1])?;
    Ok(matrices[0].iter().map(|value| value * (INPUTS as f32).sqrt()).collect())
}

fn random_weights(trial: &mut Trial<'_>, bits: usize) -> Check {
    let mut scaled = random_matrix(trial, Encoding::Integer(Packing { bits, group: 32 }))?;
    let deviation = typical(scaled.iter().copied());
    scaled.sort_by(f32::total_cmp);
    scaled.dedup();
    let (levels, negative) = (scaled.len(), scaled.iter().filter(|&&value| value < 0.0).count());
    // The deviation's bound is more than five standard errors wide.
    require((deviation - 1.0).abs() < 0.04 && levels == 1 << bits && 2 * negative == levels, || {
        format!(
            "scaled random weights have deviation {deviation} and {levels} levels, {negative} of them negative"
        )
    })
}
