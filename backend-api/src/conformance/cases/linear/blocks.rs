//! `Linear` over weights in blocks. Most rows end in a short block, and many in a short group.

use super::quantised::random_matrix;
use super::{BIAS, CAPPED, DOWN, FULL, GATED, GEGLU, Kind, MODEL, Shape, Storage, add_stored};
use crate::Encoding;
use crate::blocks::BlockFormat;
use crate::conformance::Scale::{self, Card, Full, Tiny};
use crate::conformance::cases::formats::{self, COMMON, FP8};
use crate::conformance::cases::{List, Mode};
use crate::conformance::data::Numbers;
use crate::conformance::tolerance::typical;
use crate::conformance::trial::require;

/// A decode, a batch and a prompt.
const BRIEF: [(Kind, Shape); 3] = [(FULL, [1, 40, 1064]), (GATED, [20, 19, 328]), (DOWN, [130, 24, 296])];
/// The other heights of a tile.
const TILES: [(Kind, Shape); 4] =
    [(GATED, [3, 19, 296]), (BIAS, [35, 24, 1024]), (DOWN, [50, 24, 72]), (FULL, [115, 24, 72])];

fn add_each(list: &mut List, scale: Scale, mode: Mode, format: BlockFormat, cases: &[(Kind, Shape)]) {
    for &(kind, shape) in cases {
        add_stored(list, scale, mode, Storage(Encoding::Blocks(format), Numbers::Exact), kind, shape);
    }
}

/// A decode at `scale`, and the other kernels at the larger scales.
fn add_numbers(list: &mut List, scale: Scale, format: BlockFormat, numbers: Numbers) {
    let storage = Storage(Encoding::Blocks(format), numbers);
    add_stored(list, scale, Mode::AsGiven, storage, FULL, [2, 35, 300]);
    add_stored(list, formats::scale_of(format), Mode::AsGiven, storage, FULL, [40, 19, 300]);
    add_stored(list, Full, Mode::AsGiven, storage, FULL, [140, 35, 300]);
    add_stored(list, Full, Mode::Plain, storage, FULL, [2, 35, 300]);
}

pub(super) fn add_self_test(list: &mut List, format: BlockFormat) {
    add_each(list, Tiny, Mode::AsGiven, format, &BRIEF);
    add_each(list, Tiny, Mode::AsGiven, format, &TILES);
}

pub(super) fn add(list: &mut List) {
    for format in formats::all() {
        let scale = formats::scale_of(format);
        add_each(list, Tiny, Mode::AsGiven, format, &BRIEF);
        add_each(list, scale, Mode::AsGiven, format, &TILES);
        add_each(list, scale, Mode::AsGiven, format, &[(MODEL, [1, 1, 1]), (BIAS, [5, 21, 4203])]);
        add_each(list, Tiny, Mode::Plain, format, &[(BIAS, [2, 19, 299])]);
        add_each(list, scale, Mode::Invariant, format, &[(GATED, [131, 5, 530])]);
        add_numbers(list, Tiny, format, Numbers::Inexact);
        let larger = [(GEGLU, [1, 133, 2560]), (CAPPED, [24, 70, 2560]), (BIAS, [257, 133, 544])];
        add_each(list, Full, Mode::AsGiven, format, &larger);
        let topic = format!("linear-{}", format.name());
        let detail = formats::variant(Encoding::Blocks(format)) + "random-weights";
        list.add(scale, &topic, Mode::AsGiven, &detail, move |trial| {
            let deviation = typical(random_matrix(trial, Encoding::Blocks(format))?.into_iter());
            // The bound is five standard errors wide for e4m3, whose values differ most.
            require((deviation - 1.0).abs() < 0.1, || {
                format!("scaled random weights have deviation {deviation}")
            })
        });
    }
    for format in COMMON.into_iter().chain([BlockFormat::fp8(BlockFormat::WHOLE_ROW), BlockFormat::Q8_0]) {
        add_numbers(list, Tiny, format, Numbers::Tiny);
    }
    for format in COMMON.into_iter().chain([BlockFormat::MXFP4, BlockFormat::Q8_0]) {
        add_numbers(list, Tiny, format, Numbers::Large);
    }
    for format in [FP8, BlockFormat::NVFP4] {
        add_numbers(list, Tiny, format, Numbers::Subnormal);
    }
    // The MLP of Qwen3-8B.
    for format in COMMON {
        let layers = [(GATED, [1, 12_288, 4096]), (DOWN, [32, 4096, 12_288]), (GATED, [1000, 12_288, 4096])];
        add_each(list, Card, Mode::AsGiven, format, &layers);
    }
}
