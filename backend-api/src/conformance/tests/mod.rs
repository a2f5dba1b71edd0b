//! The suite passes a correct device and fails each wrong one, and its reference is right.

mod bug;
mod device;
mod protocol;
mod reference;

use self::bug::Bug;
use self::device::Device;
use super::{Outcome, Scale, SelfTests, cases, cases_for, failures};
use crate::blocks::BlockFormat;
use crate::{
    Bytes, DType, Encoding, ErrorKind, KvFormat, KvGroup, Packing, Precision, Program, ProgramBuilder, Rope,
    Rows, Settings,
};

const ALL: &[DType] = &[DType::F16, DType::BF16, DType::F32];
const NONE: [&str; 0] = [];

#[test]
fn a_device_that_only_rounds_passes() {
    assert_eq!(failures(&Device::new(ALL, None), Scale::Tiny, None), NONE);
}

fn ranks(count: usize, dtypes: &'static [DType], bug: Option<Bug>) -> Device {
    let mut device = Device::new(dtypes, bug);
    device.ranks = count;
    device
}

#[test]
fn ranks_that_only_round_pass() {
    for count in [2, 8] {
        assert_eq!(failures(&ranks(count, ALL, None), Scale::Tiny, None), NONE);
    }
}

#[test]
#[ignore = "slow: run by ci/full"]
fn a_device_that_only_rounds_passes_the_full_scale() {
    assert_eq!(failures(&Device::new(ALL, None), Scale::Full, None), NONE);
    assert_eq!(failures(&ranks(3, ALL, None), Scale::Full, None), NONE);
}

#[test]
fn each_planted_bug_is_a_mismatch_in_the_cases_about_it() {
    for (bug, filter) in [
        (Bug::DropsBias, "/bias-"),
        (Bug::RoundsFullProducts, "/full-3x"),
        (Bug::LastColumnOfLargeTilesIsNan, "129x131"),
        (Bug::ProductsDependOnTheBatch, "invariant-full"),
        (Bug::ProductsDependOnTheBatch, "invariant-twins"),
        (Bug::IgnoresEpsilon, "norm/"),
        (Bug::AttendsOneKeyShort, "/long-"),
        (Bug::AttendsOneKeyShort, "replayed"),
        (Bug::ReadsLayerZero, "/layers-"),
        (Bug::ReadsLayerZero, "/tied"),
        (Bug::SortsBlockTables, "/mixed-"),
        (Bug::AdvancesStatesInPlace, "/forks-"),
        (Bug::AdvancesStatesInPlace, "/replayed-1k2v"),
        (Bug::KeepsAStateAtPositionZero, "/mixed-1k2v"),
        (Bug::ForgetsStatesInDecodes, "/brief-1k1v"),
        (Bug::SwapsRatesAndBiases, "/mixed-1k2v"),
        (Bug::WeighsExpertsEqually, "/brief-2of4"),
        (Bug::WeighsExpertsEqually, "/hybrid-"),
        (Bug::TakesTheLastOfEqualExperts, "/tied-3of70"),
        (Bug::OpensTheSharedExpertsGate, "/brief-2of4"),
        (Bug::OpensTheSharedExpertsGate, "/hybrid-"),
        (Bug::AlwaysRenormalises, "/among-all-"),
        (Bug::DropsExpertFactors, "/odd-3of5"),
        (Bug::DropsExpertBiases, "/brief-2of4"),
        (Bug::DropsTheClamp, "/brief-2of4"),
        (Bug::FallsBackToPlain, "/brief-2of4"),
        (Bug::DropsAttentionsGate, "/hybrid-"),
        (Bug::ForgetsStatesInDecodes, "/hybrid-"),
        (Bug::GatesBySilu, "/gates-apart-"),
        (Bug::FallsBackToPlain, "/brief-1k1v"),
        (Bug::NeverReplays, "/replayed-1k1v"),
        (Bug::TopKKeepsOneMore, "filters"),
        (Bug::IgnoresTopP, "filters"),
        (Bug::IgnoresMinP, "filters"),
        (Bug::IgnoresMasks, "/masks-"),
        (Bug::IgnoresMasks, "/masked"),
        (Bug::ForgetsRestores, "penalties"),
        (Bug::SeedsByRow, "seeds"),
        (Bug::NanBecomesTokenZero, "not-finite"),
        (Bug::LastSampledIsZero, "padded"),
        (Bug::FallsBackToPlain, "/gated-17x96x200"),
        (Bug::FallsBackToPlain, "/brief-"),
        (Bug::NeverReplays, "replayed-to-70"),
        (Bug::NeverReplays, "replayed-to-135"),
        (Bug::ZerosAreOneTooLarge, "int4/f16/g128-full,int4/bf16/g128-full"),
        (Bug::ZerosAreOneTooLarge, "int8/f16/g128-full,int8/bf16/g128-full"),
        (Bug::LastGroupTakesTheFirstsScale, "g96-bias-1x"),
        (Bug::LastGroupTakesTheFirstsScale, "linear-q4_k"),
        (Bug::LastGroupTakesTheFirstsScale, "experts-q5_1"),
        (Bug::FlushesSubnormalCodes, "/subnormal-b128-full"),
        (Bug::FlushesSubnormalCodes, "/subnormal-g16-row-full"),
        (Bug::FlushesSubnormalCodes, "embed-fp8"),
        (Bug::DropsTheFactorsSign, "embed-q6_k"),
        (Bug::DropsTheFactorsSign, "/q4_k-tied"),
        (Bug::GathersColumnZeroForNone, "columns/"),
        (Bug::GathersColumnZeroForNone, "act-order"),
        (Bug::IgnoresHeadNorms, "norms-and-window"),
        (Bug::KeysTakeTheQueriesGains, "normed-mixed-3q1kv128"),
        (Bug::IgnoresMagnitude, "normed-mixed-3q1kv22"),
        (Bug::WindowIsOneShort, "window-100-"),
        (Bug::WindowIsOneShort, "window-70-"),
        (Bug::WindowIsOneLong, "window-1-"),
        (Bug::WindowIsOneLong, "window-41-"),
        (Bug::CacheTurnsNanToZero, "not-finite-64"),
        (Bug::DropsEpilogueScale, "/scaled-3x"),
        (Bug::GeluIsItsApproximation, "/gelu-3x"),
        (Bug::DropsDeltaNorm, "/sandwich-"),
        (Bug::DropsResidualFactor, "/sandwich-"),
        (Bug::SkipsTheLastRun, "group-norm/"),
        (Bug::MultipliesByTheFirstColumns, "multiply/"),
        (Bug::DropsValueNorm, "keys-as-values"),
        (Bug::IgnoresLongRope, "long-rope"),
        (Bug::IgnoresQueryGrowth, "long-rope"),
        (Bug::IgnoresScoreScale, "shared-cache"),
        (Bug::IgnoresScoreCap, "cap-and-sinks"),
        (Bug::DropsSinks, "cap-and-sinks"),
        (Bug::ReadsPartZero, "two-caches"),
        (Bug::HeldDrawsAreCounted, "late-masks"),
        (Bug::KeepsLogitsByRow, "late-masks"),
    ] {
        for dtype in [DType::F16, DType::BF16] {
            let device = Device::new(ALL, Some(bug));
            let cases = cases(&[dtype], Scale::Tiny);
            let mut outcomes = cases
                .iter()
                .filter(|case| case.matches(filter))
                .map(|case| case.run(&device, Settings::default()));
            assert!(
                outcomes.any(|outcome| matches!(outcome, Outcome::Mismatch(_))),
                "{bug:?} {dtype} {filter}"
            );
        }
    }
}

#[test]
fn an_activation_that_overflows_f16_fails_alone_and_in_a_model() {
    let device = Device::new(&[DType::F16], Some(Bug::WideOverflows));
    let count = cases(&[DType::F16], Scale::Tiny).iter().filter(|case| case.matches("beyond-f16")).count();
    assert_eq!(failures(&device, Scale::Tiny, Some("beyond-f16")).len(), count);
}

#[test]
fn a_tiny_scale_must_keep_its_digits() {
    let device = Device::new(&[DType::F16], Some(Bug::KeepsScalesInF16));
    assert_eq!(failures(&device, Scale::Tiny, Some("fp8/f16/inexact-b128-full-40x")), NONE);
    assert_eq!(failures(&device, Scale::Tiny, Some("fp8/f16/tiny-b128-full-40x")).len(), 1);
}

#[test]
fn an_int8_cache_must_hold_the_nearest_multiples() {
    let device = Device::new(&[DType::F16], Some(Bug::KeepsAnInt8CacheExactly));
    assert_eq!(failures(&device, Scale::Tiny, Some("int8/f16/mixed-6q")).len(), 1);
}

#[test]
fn each_planted_bug_of_ranks_is_a_mismatch_in_the_cases_about_it() {
    for (bug, filter) in [
        (Bug::LeavesOutARank, "all-reduce/f16/replayed"),
        (Bug::LeavesOutARank, "sharded-int4"),
        (Bug::GathersBackwards, "all-gather/f16/replayed"),
        (Bug::GathersRoundedValues, "all-gather/f16/replayed"),
        (Bug::RanksRoundDifferently, "all-reduce/f16/replayed"),
        (Bug::SumsDependOnTheBatch, "invariant-parts"),
        (Bug::WideOverflows, "eager-beyond-f16"),
        (Bug::NeverReplays, "all-reduce/f16/replayed"),
    ] {
        let device = ranks(2, &[DType::F16], Some(bug));
        let case = cases_for(&device, Scale::Tiny).into_iter().find(|case| case.matches(filter)).unwrap();
        let outcome = case.run(&device, Settings::default());
        assert!(matches!(outcome, Outcome::Mismatch(_)), "{bug:?} {filter}: {outcome}");
    }
}

fn layer(encoding: Encoding, window: Option<usize>, format: KvFormat) -> Program {
    let p = ProgramBuilder::new(DType::F16);
    let cache = p.kv_group(KvGroup { window, format, ..KvGroup::new(1, 1, 1, Rope::new(vec![0.1; 64])) });
    let weight = p.encoded(384, 64, encoding);
    let qkv = p.linear(p.input(Rows::Tokens, 64, Precision::Model), weight);
    _ = p.attention(p.rope_and_cache(qkv, cache.layer(0)));
    p.finish().unwrap()
}

fn faulty_ops(program: &Program, bug: Option<Bug>) -> Vec<&'static str> {
    let mut device = Device::new(ALL, bug);
    device.spares_plain = true;
    let faults = SelfTests::default().faults(&device, program, false).unwrap();
    faults.iter().map(|fault| fault.op.name()).collect()
}

#[test]
fn the_self_test_names_the_op_at_fault() {
    let faulty = |bug| faulty_ops(&layer(Encoding::Dense, None, KvFormat::Model), bug);
    assert_eq!(faulty(None), NONE);
    assert_eq!(faulty(Some(Bug::LastColumnOfLargeTilesIsNan)), ["Linear"]);
    assert_eq!(faulty(Some(Bug::AttendsOneKeyShort)), ["Attention"]);
    assert_eq!(faulty(Some(Bug::LosesTheDevice)), ["Linear", "Attention"]);
}

#[test]
fn the_self_test_refuses_a_device_that_is_wrong_in_both_forms() {
    for (bug, words) in
        [(Bug::DropsBias, "Linear kernel disagrees with the CPU"), (Bug::LosesTheDevice, "cannot run")]
    {
        let (device, program) = (Device::new(ALL, Some(bug)), layer(Encoding::Dense, None, KvFormat::Model));
        let error = SelfTests::default().faults(&device, &program, false).unwrap_err().message;
        assert!(error.contains(words) && error.contains("plain form fails too"), "{error}");
    }
}

#[test]
fn the_self_test_tries_what_the_program_uses_and_no_more() {
    for (bug, program, op) in [
        (
            Bug::ZerosAreOneTooLarge,
            layer(Encoding::Integer(Packing { bits: 4, group: 32 }), None, KvFormat::Model),
            "Linear",
        ),
        (
            Bug::ZerosAreOneTooLarge,
            layer(Encoding::Integer(Packing { bits: 8, group: 64 }), None, KvFormat::Model),
            "Linear",
        ),
        (
            Bug::DropsTheFactorsSign,
            layer(Encoding::Blocks(BlockFormat::Q6_K), None, KvFormat::Model),
            "Linear",
        ),
        (Bug::WindowIsOneLong, layer(Encoding::Dense, Some(4096), KvFormat::Model), "Attention"),
        (Bug::KeepsAnInt8CacheExactly, layer(Encoding::Dense, None, KvFormat::Int8), "Attention"),
    ] {
        assert_eq!(faulty_ops(&program, None), NONE);
        assert_eq!(faulty_ops(&program, Some(bug)), [op], "{bug:?}");
        assert_eq!(faulty_ops(&layer(Encoding::Dense, None, KvFormat::Model), Some(bug)), NONE, "{bug:?}");
    }
}

#[test]
fn a_missing_format_is_skipped_and_a_lost_device_is_an_error() {
    let case = &cases(&[DType::BF16], Scale::Tiny)[0];
    let outcome = |dtypes, bug| case.run(&Device::new(dtypes, bug), Settings::default()).to_string();
    assert_eq!(outcome(&[DType::F16], None), "skipped: the device has no bfloat16");
    assert_eq!(outcome(ALL, Some(Bug::LosesTheDevice)), "error: the device is lost");
}

#[test]
fn a_case_that_is_skipped_for_lack_of_memory_is_no_success() {
    let mut device = Device::new(&[DType::F16], None);
    device.free = Bytes(999);
    let lines = failures(&device, Scale::Tiny, Some("embed/f16/1-"));
    assert!(matches!(&lines[..], [line] if line.contains("skipped: it needs")), "{lines:?}");

    let program = layer(Encoding::Dense, None, KvFormat::Model);
    let error = SelfTests::default().faults(&device, &program, false).unwrap_err();
    assert_eq!(error.kind, ErrorKind::OutOfMemory);
    assert!(error.message.contains("the Linear kernel cannot be tested"), "{error}");
}

#[test]
fn a_filter_that_matches_nothing_fails() {
    assert_eq!(failures(&Device::new(ALL, None), Scale::Tiny, Some("conv")), ["no case matches \"conv\""]);
}
