//! Footprints, and tensors that pass 32 bits.

use std::ops::Range;

use everyarch_backend_api::{
    DType, Footprint, Limits, PlannedCards, Probe, ProgramBuilder, Result, Settings, SlotId, Step, WeightId,
    WeightReader, Weights,
};

use super::{Host, on};
use crate::rig;

fn assert_described_alike(host: &Host) {
    let (card, ranks) = (rig::card(host.cards[0]).unwrap(), host.cards.len());
    let describe = match card.key {
        "mi210" => everyarch_backend_rocm::describe,
        "2080ti" => everyarch_backend_sm75::describe,
        _ => everyarch_backend_cuda::describe,
    };
    let real = host.open();
    let memory = real.memory().unwrap().total;
    let cards =
        PlannedCards { name: card.key.into(), architecture: None, memory, multiprocessors: None, ranks };
    let described = describe(&cards).unwrap();
    let program = &host.programs(&rig::llama(4, 4096, 11_008, 32_000))[0];
    let limits = Limits { tokens: 2048, sequences: 256, outputs: 256, context: 4096, blocks: 1000 };
    let [real, described] = [real, described].map(|backend| {
        let Footprint { weights, scratch, block } =
            backend.footprint(program, &limits, Settings::default()).unwrap();
        (weights, scratch, block, backend.info().capabilities, backend.info().dtypes)
    });
    assert_eq!(described, real);
}

#[test]
fn a_described_turing_card_has_the_footprint_of_an_open_one() {
    on("2080ti", &[], assert_described_alike);
}

#[test]
fn a_described_amd_card_has_the_footprint_of_an_open_one() {
    on("mi210", &[], assert_described_alike);
}

#[test]
fn a_described_pair_has_the_footprint_of_an_open_one_with_nccl() {
    on("a100,a100", &[("EVERYARCH_EMULATOR_NCCL", "1")], assert_described_alike);
}

/// A table whose rows start with their own number over 1,024, and are otherwise zero.
struct Numbered;

impl WeightReader for Numbered {
    fn read(&self, _: WeightId, rows: Range<usize>, dtype: DType, out: &mut [u8]) -> Result<()> {
        out.fill(0);
        let row_bytes = out.len() / rows.len();
        for (row, out) in rows.zip(out.chunks_mut(row_bytes)) {
            dtype.encode(&[(row / 1024) as f32], &mut out[..dtype.size()]);
        }
        Ok(())
    }
}

#[test]
#[ignore = "takes over 4 GB of memory"]
fn a_token_past_four_gigabytes_of_its_table_is_embedded() {
    on("a100", &[], |host| {
        let (rows, width) = (263_168, 8192);
        let p = ProgramBuilder::new(DType::F16);
        let out = p.scaled_embed(p.matrix(rows, width), 0.5).value();
        let (program, limits) = (p.finish().unwrap(), rig::limits(1, 1, 1));
        let mut runner =
            host.open().prepare(&program, Weights::Stored(&Numbered), &limits, Settings::default()).unwrap();
        let mut step = Step::default();
        step.push_sequence(SlotId(0), 0, &[rows as u32 - 1], []);
        runner.profile(&step, &mut Default::default()).unwrap();
        assert_eq!(Probe(&mut runner).read(out, 1).unwrap()[..2], [128.0, 0.0]);
    });
}
