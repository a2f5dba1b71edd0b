//! `Experts`. The scores are an input, so a device must choose exactly the reference's experts. A shape is
//! named as chosen of all experts, then width x hidden size, then the rows of each step.

mod layer;

use self::layer::{Layer, Scores, random_weights};
use super::{Cases, List, Mode, formats};
use crate::blocks::BlockFormat;
use crate::conformance::Scale::{self, Card, Full, Tiny};
use crate::ops::Experts;
use crate::{Activation, Encoding, Form, Packing, Program, Rows};

const DENSE: Encoding = Encoding::Dense;

const fn integer(bits: usize, group: usize) -> Encoding {
    Encoding::Integer(Packing { bits, group })
}

/// The encoding with the fewest bits among `layer`'s weights.
fn narrowest(layer: &Layer) -> Encoding {
    let bits = |encoding: &Encoding| match encoding {
        Encoding::Dense | Encoding::W8A8 => 16,
        Encoding::Integer(packing) => packing.bits,
        Encoding::Blocks(format) => format.codes.bits(),
    };
    layer.encodings().min_by_key(bits).unwrap_or(DENSE)
}

fn topic(layer: &Layer) -> String {
    narrowest(layer).name().map_or("experts".into(), |name| format!("experts-{name}"))
}

/// One load, and a step of each number of `rows`, so that each finds what the one before left.
fn add_case(list: &mut List, scale: Scale, mode: Mode, name: &str, layer: Layer, rows: &[usize]) {
    let Layer { chosen, count, width, hidden, .. } = layer;
    let steps: Vec<_> = rows.iter().map(usize::to_string).collect();
    let variant = match narrowest(&layer) {
        blocks @ Encoding::Blocks(_) => formats::variant(blocks),
        _ => String::new(),
    };
    let name = format!("{variant}{name}-{chosen}of{count}-{width}x{hidden}-rows-{}", steps.join("-"));
    let rows = rows.to_vec();
    list.add(scale, &topic(&layer), mode, &name, move |trial| {
        layer.check(trial, &rows, mode == Mode::Invariant)
    });
}

impl Cases for Experts {
    fn add(list: &mut List) {
        for encoding in [DENSE, integer(4, 32), integer(8, 32)] {
            add_kernels(list, encoding);
            add_larger(list, encoding);
        }
        formats::all().for_each(|format| add_blocks(list, format));
        add_routing(list);
        add_brief_router(list);
        add_mixed_encodings(list);
        add_models(list);
    }

    fn form_due(&self, _: &Program) -> Option<Form> {
        Some(Form::Tuned)
    }

    fn add_self_test(&self, list: &mut List, program: &Program, _: bool) {
        add_brief_router(list);
        let mut encodings = vec![];
        for mlps in [self.mixture.routed].into_iter().chain(self.mixture.shared) {
            for encoding in
                [mlps.gate_up, mlps.down].into_iter().filter_map(|id| program.weight(id).encoding())
            {
                let encoding = match encoding {
                    Encoding::Dense | Encoding::Blocks(_) | Encoding::W8A8 => encoding,
                    Encoding::Integer(packing) => integer(packing.bits, 32),
                };
                if !encodings.contains(&encoding) {
                    encodings.push(encoding);
                    add_self_test(list, Tiny, encoding);
                }
            }
        }
    }
}

fn add_self_test(list: &mut List, scale: Scale, encoding: Encoding) {
    let layer = Layer::new(2, 4, 40, 72).encoded(encoding);
    add_case(list, scale, Mode::AsGiven, "brief", layer.clamped().shared(24, encoding), &[1, 5, 11, 70, 258]);
}

fn add_brief_router(list: &mut List) {
    add_case(
        list,
        Tiny,
        Mode::AsGiven,
        "brief-router",
        Layer::new(2, 19, 8, 136).scored(Scores::Router),
        &[21],
    );
}

fn add_kernels(list: &mut List, encoding: Encoding) {
    use Mode::{AsGiven, Invariant, Plain};
    let layer = |chosen, count, width, hidden| Layer::new(chosen, count, width, hidden).encoded(encoding);
    add_self_test(list, Tiny, encoding);
    add_case(list, Tiny, AsGiven, "least", layer(1, 1, 1, 1), &[1, 2]);
    add_case(list, Tiny, AsGiven, "aligned", layer(2, 8, 64, 128), &[17, 1, 4]);
    add_case(list, Tiny, AsGiven, "odd", layer(3, 5, 19, 45).with_factors(), &[1, 33, 3]);
    add_case(list, Tiny, AsGiven, "long-inputs", layer(1, 2, 9, 1100), &[1, 20]);
    add_case(list, Tiny, AsGiven, "long-products", layer(1, 2, 1043, 12), &[1, 20]);
    add_case(list, Tiny, AsGiven, "crowded", layer(1, 3, 24, 40).scored(Scores::Crowded), &[130, 16]);
    let everything = layer(2, 5, 19, 45).clamped().with_factors().shared(35, encoding);
    add_case(list, Tiny, Plain, "everything", everything, &[1, 18]);
    add_case(list, Tiny, Invariant, "everything", everything, &[70]);
    let wide = Layer { size: 250.0, ..layer(2, 3, 40, 72).shared(24, encoding) };
    add_case(list, Tiny, AsGiven, "wide", wide, &[2, 20]);
    add_case(list, Full, Plain, "wide", wide, &[3]);
    let random = Layer { activation: Activation::Identity, ..layer(1, 4, 64, 72) };
    list.add(Tiny, &topic(&random), AsGiven, "random-weights", move |trial| random_weights(trial, random));
}

fn add_blocks(list: &mut List, format: BlockFormat) {
    use Mode::{AsGiven, Invariant, Plain};
    let encoding = Encoding::Blocks(format);
    let scale = if format == BlockFormat::MXFP4 { Tiny } else { formats::scale_of(format) };
    let layer = |chosen, count, width, hidden| Layer::new(chosen, count, width, hidden).encoded(encoding);
    add_self_test(list, scale, encoding);
    add_case(list, Tiny, AsGiven, "long-inputs", layer(1, 2, 9, 299), &[1, 20]);
    add_case(list, scale, AsGiven, "long-products", layer(1, 2, 299, 12), &[1, 20]);
    let everything = layer(2, 5, 19, 45).clamped().with_factors().shared(35, encoding);
    add_case(list, scale, Plain, "everything", everything, &[1, 18]);
    add_case(list, Full, Invariant, "everything", everything, &[70]);
    add_case(list, Full, AsGiven, "wide", Layer { size: 250.0, ..layer(2, 3, 40, 72) }, &[2, 20]);
    add_case(list, Full, AsGiven, "aligned", layer(2, 4, 256, 512), &[1, 8, 70]);
}

fn add_routing(list: &mut List) {
    let small = |chosen, count| Layer::new(chosen, count, 16, 24);
    let among_all = |layer| Layer { renormalised: false, ..layer };
    for (name, layer, rows) in [
        ("among-all", among_all(small(3, 37)), [1, 9]),
        ("every-expert", small(4, 4).shared(8, DENSE), [1, 20]),
        ("tied", small(3, 70).scored(Scores::Tied), [1, 12]),
        ("close", small(2, 40).scored(Scores::Close), [1, 12]),
        ("most", Layer::new(16, 512, 8, 16).shared(8, DENSE), [1, 3]),
        ("not-finite", small(2, 6).shared(8, DENSE).scored(Scores::NotFinite), [2, 40]),
        ("outputs", Layer { rows: Rows::Outputs, ..small(2, 4) }, [0, 5]),
    ] {
        add_case(list, Tiny, Mode::AsGiven, name, layer, &rows);
        add_case(list, Full, Mode::Plain, name, layer, &rows);
        add_case(list, Full, Mode::AsGiven, name, layer, &[300, rows[0], 65]);
    }
    let tied = among_all(Layer::new(16, 512, 8, 16)).with_factors().scored(Scores::Tied);
    add_case(list, Full, Mode::AsGiven, "tied", tied, &[1, 40]);
    let router = Layer::new(8, 256, 8, 2100).shared(8, DENSE).scored(Scores::Router);
    add_case(list, Full, Mode::AsGiven, "router", router, &[9, 1, 40]);
    add_case(list, Tiny, Mode::Invariant, "router", small(2, 6).scored(Scores::Router), &[45]);
    add_case(list, Card, Mode::AsGiven, "bands", Layer::new(8, 16, 8, 8192).scored(Scores::Router), &[2100]);
    add_case(list, Full, Mode::AsGiven, "many-rows", small(8, 32), &[2100]);
}

fn add_mixed_encodings(list: &mut List) {
    let layer = Layer::new(2, 4, 72, 104);
    let [fp8, nvfp4, q4_k, q6_k] = formats::COMMON.map(Encoding::Blocks);
    let q8_0 = Encoding::Blocks(BlockFormat::Q8_0);
    for (name, layer) in [
        ("dense-shared", layer.encoded(integer(4, 64)).shared(40, DENSE)),
        ("dense-shared", layer.encoded(integer(8, 96)).shared(136, DENSE)),
        ("packed-shared", layer.shared(40, integer(8, 32))),
        ("dense-down", Layer { gate_up: integer(4, 128), ..layer }),
        ("int8-down", Layer { gate_up: integer(4, 96), down: integer(8, 32), ..layer }),
        ("q6_k-down", Layer { gate_up: q4_k, down: q6_k, ..layer }.shared(40, q8_0)),
        ("fp8-shared", layer.encoded(nvfp4).shared(40, fp8)),
        ("dense-shared", layer.encoded(fp8).shared(40, DENSE)),
    ] {
        add_case(list, Tiny, Mode::AsGiven, name, layer, &[1, 19]);
        add_case(list, Full, Mode::Invariant, name, layer, &[140]);
    }
}

fn add_larger(list: &mut List, encoding: Encoding) {
    use Mode::{AsGiven, Invariant};
    let layer = |chosen, count, width, hidden| Layer::new(chosen, count, width, hidden).encoded(encoding);
    // Every row is on the same experts, so these are the rows of a tile too.
    let edges = [1, 2, 8, 9, 15, 16, 17, 32, 33, 64, 65, 128, 129, 257];
    add_case(list, Full, AsGiven, "crowded", layer(2, 5, 35, 67).scored(Scores::Crowded), &edges);
    add_case(list, Full, AsGiven, "odd", layer(3, 7, 133, 99).clamped(), &[1, 7, 40, 300]);
    add_case(list, Full, AsGiven, "aligned", layer(4, 16, 128, 256).shared(256, encoding), &[1, 8, 24, 200]);
    add_case(list, Full, AsGiven, "long-inputs", layer(2, 4, 40, 2560).with_factors(), &[1, 6, 50]);
    add_case(list, Full, AsGiven, "long-products", layer(2, 3, 4200, 40).clamped(), &[1, 6, 50]);
    add_case(list, Full, Invariant, "long-inputs", layer(2, 4, 24, 2056).shared(40, encoding), &[140]);
    add_case(list, Full, Invariant, "long-products", layer(3, 6, 1064, 24), &[300]);
}

fn add_models(list: &mut List) {
    let qwen = Layer::new(8, 256, 512, 2048);
    let gpt_oss = Layer::new(4, 32, 2880, 2880).clamped();
    let (mixtral, granite) = (Layer::new(2, 8, 14_336, 4096), Layer::new(8, 32, 512, 1024));
    for (name, layer) in [
        ("qwen3.6-35b", qwen.shared(512, DENSE)),
        ("qwen3.6-35b", qwen.encoded(integer(4, 128)).shared(512, DENSE)),
        ("qwen3.6-35b", qwen.encoded(Encoding::Blocks(formats::FP8)).shared(512, DENSE)),
        ("gpt-oss-20b", gpt_oss),
        ("gpt-oss-20b", gpt_oss.encoded(Encoding::Blocks(BlockFormat::MXFP4))),
        ("gpt-oss-120b", Layer { count: 128, ..gpt_oss.encoded(integer(4, 32)) }),
        ("gemma-4-26b", Layer::new(8, 128, 704, 2816).with_factors()),
        ("mixtral", mixtral),
        ("mixtral", mixtral.encoded(integer(4, 128))),
        ("granite-1b", granite),
        ("granite-1b", granite.encoded(integer(8, 128))),
    ] {
        add_case(list, Card, Mode::AsGiven, name, layer, &[1, 4, 32, 1000]);
    }
    add_case(list, Card, Mode::Invariant, "qwen3.6-35b", qwen.shared(512, DENSE), &[300]);
}
