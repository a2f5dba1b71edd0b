//! The faults that the suite must find.

use crate::ops::{Attention, Linear, RopeStoreKv};
use crate::sampling::Sampling;
use crate::{Activation, Choice, KvFormat, LAST_SAMPLED, NO_COLUMN, Op, Program, Step};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Bug {
    DropsBias,
    RoundsFullProducts,
    WideOverflows,
    LastColumnOfLargeTilesIsNan,
    ProductsDependOnTheBatch,
    IgnoresEpsilon,
    AttendsOneKeyShort,
    ReadsLayerZero,
    SortsBlockTables,
    AdvancesStatesInPlace,
    KeepsAStateAtPositionZero,
    ForgetsStatesInDecodes,
    SwapsRatesAndBiases,
    GatesBySilu,
    WeighsExpertsEqually,
    TakesTheLastOfEqualExperts,
    OpensTheSharedExpertsGate,
    AlwaysRenormalises,
    DropsExpertFactors,
    DropsExpertBiases,
    DropsTheClamp,
    DropsAttentionsGate,
    TopKKeepsOneMore,
    IgnoresTopP,
    IgnoresMinP,
    IgnoresMasks,
    ForgetsRestores,
    SeedsByRow,
    NanBecomesTokenZero,
    LastSampledIsZero,
    FallsBackToPlain,
    NeverReplays,
    LosesTheDevice,
    ZerosAreOneTooLarge,
    FlushesSubnormalCodes,
    KeepsScalesInF16,
    DropsTheFactorsSign,
    LastGroupTakesTheFirstsScale,
    GathersColumnZeroForNone,
    IgnoresHeadNorms,
    KeysTakeTheQueriesGains,
    IgnoresMagnitude,
    WindowIsOneShort,
    WindowIsOneLong,
    KeepsAnInt8CacheExactly,
    CacheTurnsNanToZero,
    LeavesOutARank,
    GathersBackwards,
    GathersRoundedValues,
    RanksRoundDifferently,
    SumsDependOnTheBatch,
    DropsEpilogueScale,
    GeluIsItsApproximation,
    DropsDeltaNorm,
    DropsResidualFactor,
    SkipsTheLastRun,
    MultipliesByTheFirstColumns,
    DropsValueNorm,
    IgnoresLongRope,
    IgnoresQueryGrowth,
    IgnoresScoreScale,
    IgnoresScoreCap,
    DropsSinks,
    ReadsPartZero,
    HeldDrawsAreCounted,
    KeepsLogitsByRow,
}

impl Bug {
    /// Changes what the device believes the program to be.
    pub(super) fn misread_program(self, program: &mut Program) {
        for group in &mut program.kv_groups {
            match self {
                Self::IgnoresMagnitude => group.rope.magnitude = 1.0,
                Self::WindowIsOneShort => group.window = group.window.map(|keys| keys.max(2) - 1),
                Self::WindowIsOneLong => group.window = group.window.map(|keys| keys + 1),
                Self::KeepsAnInt8CacheExactly => group.format = KvFormat::Model,
                Self::IgnoresLongRope => group.rope.long = None,
                Self::IgnoresQueryGrowth => group.rope.query_growth = None,
                Self::IgnoresScoreScale => group.score_scale = 1.0 / (group.key_size as f32).sqrt(),
                Self::IgnoresScoreCap => group.score_cap = None,
                _ => {}
            }
        }
        if self == Self::GathersColumnZeroForNone {
            program
                .orders
                .iter_mut()
                .flatten()
                .filter(|column| **column == NO_COLUMN)
                .for_each(|column| *column = 0);
        }
        for op in &mut program.ops {
            match (self, op) {
                (Self::DropsBias, Op::Linear(op)) => op.epilogue.bias = None,
                (Self::DropsEpilogueScale, Op::Linear(op)) => op.epilogue.scale = 1.0,
                (Self::GeluIsItsApproximation, Op::Linear(Linear { epilogue, .. }))
                    if epilogue.activation == Activation::Gelu =>
                {
                    epilogue.activation = Activation::QuickGelu
                }
                (Self::IgnoresEpsilon, Op::AddRmsNorm(op)) => {
                    op.norm.iter_mut().for_each(|norm| norm.epsilon = 1e-12)
                }
                (Self::DropsDeltaNorm, Op::AddRmsNorm(op)) => op.delta_norm = None,
                (Self::DropsResidualFactor, Op::AddRmsNorm(op)) => op.factor = None,
                (Self::SkipsTheLastRun, Op::GroupRmsNorm(op)) => op.groups -= 1,
                (Self::MultipliesByTheFirstColumns, Op::Multiply(op)) => op.first_column = 0,
                (Self::IgnoresHeadNorms, Op::RopeStoreKv(op)) => op.norms = None,
                (Self::KeysTakeTheQueriesGains, Op::RopeStoreKv(RopeStoreKv { norms: Some(norms), .. })) => {
                    norms.key = Some(norms.query)
                }
                (Self::DropsValueNorm, Op::RopeStoreKv(RopeStoreKv { norms: Some(norms), .. })) => {
                    norms.values = false
                }
                (Self::SwapsRatesAndBiases, Op::DeltaRule(op)) => {
                    std::mem::swap(&mut op.recurrence.log_rates, &mut op.recurrence.step_biases)
                }
                (Self::AlwaysRenormalises, Op::Experts(op)) => op.mixture.routing.renormalised = true,
                (Self::DropsExpertFactors, Op::Experts(op)) => op.mixture.routing.factors = None,
                (Self::DropsExpertBiases, Op::Experts(op)) => op.mixture.routed.biases = None,
                (Self::DropsTheClamp, Op::Experts(op)) => {
                    op.mixture.limit = op.mixture.limit.and(Some(f32::MAX))
                }
                (Self::DropsAttentionsGate, Op::Multiply(op)) => op.activation = Activation::Identity,
                (Self::GatesBySilu, Op::DeltaRule(op)) => op.recurrence.gate = Activation::Silu,
                (Self::ReadsLayerZero, Op::Attention(Attention { kv, .. })) => kv.layer = 0,
                (Self::DropsSinks, Op::Attention(op)) => op.sinks = None,
                _ => {}
            }
        }
    }

    /// Changes what it believes a step to be.
    pub(super) fn misread_step(self, step: &mut Step) {
        for (row, output) in step.outputs.iter_mut().enumerate() {
            let Choice::Draw(Sampling { top_k, top_p, min_p, seed, .. }) = &mut output.choice else {
                continue;
            };
            match self {
                Self::TopKKeepsOneMore if *top_k > 1 => *top_k = top_k.saturating_add(1),
                Self::IgnoresTopP => *top_p = 1.0,
                Self::IgnoresMinP => *min_p = 0.0,
                Self::SeedsByRow => *seed ^= row as u64,
                _ => {}
            }
        }
        match self {
            Self::ForgetsRestores => step.restores.clear(),
            Self::LastSampledIsZero => {
                step.tokens.iter_mut().filter(|token| **token == LAST_SAMPLED).for_each(|token| *token = 0);
            }
            _ => {}
        }
    }

    /// Changes a row of scores for `count` experts, and any shared one.
    pub(super) fn misread_scores(self, scores: &mut [f32], count: usize) {
        for (expert, score) in scores.iter_mut().enumerate() {
            *score = match (self, expert < count) {
                // A power of two keeps their order.
                (Self::WeighsExpertsEqually, true) => *score / 1024.0,
                (Self::TakesTheLastOfEqualExperts, true) => *score + expert as f32 * 1e-6,
                (Self::OpensTheSharedExpertsGate, false) => 50.0,
                _ => *score,
            };
        }
    }

    /// Changes the step that the delta rule sees, whose last table is that of the states.
    pub(super) fn misread_states(self, step: &mut Step) {
        let table = step.tables.last_mut().expect("a state has a table");
        for (sequence, entries) in step.sequences.iter_mut().zip(table.blocks.chunks_mut(2 * table.parts)) {
            match self {
                Self::AdvancesStatesInPlace if sequence.position > 0 => {
                    entries.copy_within(..table.parts, table.parts)
                }
                Self::KeepsAStateAtPositionZero => sequence.position += 1,
                Self::ForgetsStatesInDecodes if sequence.rows.len() == 1 => sequence.position = 0,
                _ => {}
            }
        }
    }

    /// Changes the step that attention sees.
    pub(super) fn misread_tables(self, step: &mut Step) {
        for table in &mut step.tables {
            match self {
                Self::SortsBlockTables => table.blocks.sort(),
                Self::ReadsPartZero => {
                    table.blocks.chunks_mut(table.parts).for_each(|entry| entry.fill(entry[0]))
                }
                // The entry before a window's first is somebody else's.
                Self::WindowIsOneLong | Self::AttendsOneKeyShort => {
                    table.blocks.splice(..0, vec![crate::BlockId(u32::MAX); table.parts]);
                    for span in &mut table.spans {
                        match span.first_entry {
                            0 => span.start += table.parts,
                            _ => span.first_entry -= 1,
                        }
                    }
                }
                _ => {}
            }
        }
        if self == Self::AttendsOneKeyShort {
            step.sequences.iter_mut().filter(|s| s.position > 64).for_each(|s| s.position -= 1);
        }
    }
}
