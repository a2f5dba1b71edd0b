//! Small models, whole or sharded, driven as the engine drives them: two steps in flight, with decodes that read
//! their tokens on the device.

mod gemma;
mod hybrid;
mod llama;
mod traffic;

use self::gemma::Gemma;
use self::hybrid::{HYBRID, SMALL_STATES};
use self::llama::{
    ALIGNED, BEYOND_F16, FP8, INT4, INT8, K_QUANTS, LARGE, MEDIUM, MODERN, SHALLOW, SMALL, W8A8, WIDE_INT4,
};
use self::traffic::Traffic;
use super::{List, Mode};
use crate::conformance::Scale::{self, Card, Full, Tiny};
use crate::conformance::data::Synthetic;
use crate::conformance::ranks::ReferenceRanks;
use crate::conformance::sampler::{Sampler, masks_as_biases};
use crate::conformance::schedule::Schedule;
use crate::conformance::tolerance::{MODEL, Tolerance, typical};
use crate::conformance::trial::{Check, Trial, require, same_bits};
use crate::{DType, Encoding, KvFormat, Limits, Packing, Program, Rank, Sampled, Step, StepResult};

trait Model: Copy + Send + Sync + 'static {
    /// One rank's program and weights.
    fn build(self, dtype: DType, rank: Rank) -> Check<(Program, Synthetic)>;
}

const GEMMA: Gemma = Gemma([KvFormat::Model; 2]);

fn add_case(list: &mut List, scale: Scale, mode: Mode, name: &str, model: impl Model, traffic: Traffic) {
    list.add(scale, "model", mode, name, move |trial| run(trial, model, &traffic));
}

pub(super) fn add(list: &mut List) {
    use Mode::{AsGiven, Eager, Invariant, Plain};
    add_case(list, Tiny, AsGiven, "tied", SMALL, Traffic::mixed());
    add_case(list, Tiny, Eager, "beyond-f16", BEYOND_F16, Traffic::mixed());
    add_case(list, Tiny, AsGiven, "profiled", SHALLOW, Traffic { profiled: true, ..Traffic::mixed() });
    add_case(list, Tiny, AsGiven, "masked", SHALLOW, Traffic { masked: true, ..Traffic::mixed() });
    add_case(list, Tiny, AsGiven, "shared-blocks", SMALL, Traffic::shared());
    add_case(list, Tiny, AsGiven, "padded-batches", SHALLOW, Traffic::padded());
    add_case(list, Tiny, AsGiven, "replayed-to-70", SHALLOW, Traffic::replayed(70));
    add_case(list, Tiny, Plain, "untied", SHALLOW, Traffic::mixed());
    add_case(list, Tiny, Invariant, "twins-40", SMALL, Traffic::twins(40));
    add_case(list, Tiny, AsGiven, "norms-and-window", MODERN, Traffic::mixed());
    add_case(list, Tiny, AsGiven, "int4-act-order", INT4, Traffic::mixed());
    add_case(list, Tiny, AsGiven, "int8-padded-batches", INT8, Traffic::padded());
    add_case(list, Tiny, AsGiven, "w8a8-padded-batches", W8A8, Traffic::padded());
    add_case(list, Tiny, AsGiven, "q4_k-tied-q6_k", K_QUANTS, Traffic::mixed());
    add_case(list, Tiny, AsGiven, "fp8-tied-int8-padded-batches", FP8, Traffic::padded());
    add_case(list, Tiny, AsGiven, "two-caches", GEMMA, Traffic { twice: true, ..Traffic::mixed() });
    add_case(list, Tiny, AsGiven, "hybrid-padded-batches", HYBRID, Traffic::padded());

    add_case(list, Full, AsGiven, "medium", MEDIUM, Traffic::mixed());
    add_case(list, Full, AsGiven, "medium-padded-batches", MEDIUM, Traffic::padded());
    add_case(list, Full, AsGiven, "replayed-to-530", SHALLOW, Traffic::replayed(530));
    add_case(list, Full, Plain, "padded-batches", SMALL, Traffic::padded());
    add_case(list, Full, Invariant, "medium-twins-140", MEDIUM, Traffic::twins(140));
    add_case(list, Full, Invariant, "int4-twins-140", INT4, Traffic::twins(140));
    add_case(list, Full, Invariant, "int8-twins-140", INT8, Traffic::twins(140));
    add_case(list, Full, Invariant, "w8a8-twins-140", W8A8, Traffic::twins(140));
    add_case(list, Full, Invariant, "q4_k-twins-140", K_QUANTS, Traffic::twins(140));
    add_case(list, Full, Plain, "fp8", FP8, Traffic::mixed());
    add_case(list, Full, AsGiven, "wide-heads-act-order", WIDE_INT4, Traffic::replayed(70));
    add_case(list, Full, AsGiven, "int8-shared-blocks", INT8, Traffic::shared());
    add_case(list, Full, Plain, "int8", INT8, Traffic::mixed());
    add_case(list, Full, AsGiven, "two-caches-padded-batches", GEMMA, Traffic::padded());
    add_case(list, Full, AsGiven, "two-caches-replayed-to-70", GEMMA, Traffic::replayed(70));
    add_case(list, Full, Invariant, "two-caches-twins-140", GEMMA, Traffic::twins(140));
    add_case(list, Full, Plain, "two-caches", GEMMA, Traffic { twice: true, ..Traffic::mixed() });
    let half_int8 = Gemma([KvFormat::Model, KvFormat::Int8]);
    add_case(list, Full, AsGiven, "two-caches-int8", half_int8, Traffic { twice: true, ..Traffic::mixed() });
    add_case(list, Full, AsGiven, "hybrid", HYBRID, Traffic { twice: true, ..Traffic::mixed() });
    add_case(list, Full, AsGiven, "hybrid-replayed-to-70", HYBRID, Traffic::replayed(70));
    add_case(list, Full, Invariant, "hybrid-twins-100", HYBRID, Traffic::twins(100));
    add_case(list, Full, Plain, "hybrid", SMALL_STATES, Traffic::mixed());
    let int4 = SMALL_STATES.encoded(Encoding::Integer(Packing { bits: 4, group: 32 }));
    add_case(
        list,
        Full,
        AsGiven,
        "hybrid-int4-profiled",
        int4,
        Traffic { profiled: true, ..Traffic::padded() },
    );

    add_case(list, Card, AsGiven, "large", LARGE, Traffic::mixed());
    add_case(list, Card, AsGiven, "replayed-to-4096", SHALLOW, Traffic::replayed(4096));
    add_case(list, Card, Invariant, "twins-1100", SMALL, Traffic::twins(1100));
}

pub(super) fn add_sharded(list: &mut List) {
    use Mode::{AsGiven, Eager, Invariant, NoCustomSums};
    add_case(list, Tiny, AsGiven, "sharded-int4", INT4, Traffic::mixed());
    add_case(list, Tiny, AsGiven, "sharded-q4_k", K_QUANTS, Traffic::mixed());
    add_case(list, Tiny, AsGiven, "sharded-w8a8", W8A8, Traffic::mixed());
    add_case(list, Tiny, AsGiven, "sharded-padded-batches", SHALLOW, Traffic::padded());
    add_case(list, Tiny, Eager, "sharded-profiled", MODERN, Traffic { profiled: true, ..Traffic::mixed() });
    add_case(list, Tiny, AsGiven, "sharded-masked", SHALLOW, Traffic { masked: true, ..Traffic::shared() });
    add_case(list, Tiny, Invariant, "sharded-twins-40", SHALLOW, Traffic::twins(40));
    add_case(list, Tiny, Invariant, "sharded-aligned-twins-100", ALIGNED, Traffic::twins(100));
    for (scale, mode) in [(Tiny, AsGiven), (Full, NoCustomSums)] {
        add_case(list, scale, mode, "sharded-aligned", ALIGNED, Traffic::mixed());
        let profiled = Traffic { profiled: true, ..Traffic::mixed() };
        add_case(list, scale, mode, "sharded-aligned-profiled", ALIGNED, profiled);
    }
    add_case(list, Tiny, AsGiven, "sharded-two-caches", GEMMA, Traffic::mixed());
    add_case(list, Tiny, AsGiven, "sharded-hybrid-padded-batches", SMALL_STATES, Traffic::padded());
    add_case(list, Tiny, AsGiven, "sharded-hybrid-replayed-to-4", SMALL_STATES, Traffic::replayed(4));

    add_case(list, Full, AsGiven, "sharded-hybrid", HYBRID, Traffic::mixed());
    add_case(list, Full, AsGiven, "sharded-replayed-to-200", INT8, Traffic::replayed(200));
    add_case(list, Full, NoCustomSums, "sharded-padded-batches", SMALL, Traffic::padded());
    add_case(list, Full, AsGiven, "sharded-fp8", FP8, Traffic::mixed());
    add_case(list, Full, AsGiven, "sharded-medium", MEDIUM, Traffic::mixed());

    add_case(list, Card, AsGiven, "sharded-large", LARGE, Traffic::mixed());
    add_case(list, Card, Invariant, "sharded-twins-1100", SMALL, Traffic::twins(1100));
}

fn run(trial: &mut Trial<'_>, model: impl Model, traffic: &Traffic) -> Check {
    let count = trial.backend.ranks();
    let ranks: Vec<_> =
        (0..count).map(|index| model.build(trial.dtype, Rank { index, count })).collect::<Check<_>>()?;
    let program = &ranks[0].0;
    let vocabulary = program.vocabulary().expect("a model samples");
    let mut schedule = Schedule::new(&traffic.plan, program);
    if traffic.shared {
        schedule.share_first_blocks(2);
    }
    let again = traffic.twice.then(|| Schedule::shuffled(&traffic.plan, program, 1));
    let steps: Vec<_> = [&schedule]
        .into_iter()
        .chain(&again)
        .flat_map(|schedule| schedule.steps.iter().map(|parts| traffic.step(schedule, parts, vocabulary)))
        .collect();
    let outputs = steps.iter().map(|step| step.outputs.len()).max().unwrap_or(1);
    let limits = Limits { outputs, ..schedule.limits };
    trial.load_ranks(&ranks, &limits)?;
    let (mut reference, mut sampler) = (ReferenceRanks::new(&ranks)?, Sampler::new(limits.sequences));
    let has_int8 = program.kv_groups().iter().any(|group| group.format == KvFormat::Int8)
        || program.weights().any(|(_, weight)| weight.encoding() == Some(Encoding::W8A8));
    let tolerance = Tolerance::chained(trial.dtype, MODEL).and_int8(has_int8);

    let masks = |number: usize| traffic.masks(number, &steps[number], vocabulary);
    let mut twins = [vec![], vec![]];
    let mut judge = |trial: &mut Trial<'_>, number: usize, answers: &[Sampled]| -> Check {
        let step = &Step { tokens: sampler.tokens(&steps[number]), ..steps[number].clone() };
        let logits = reference.forward(step).get(program.logits().expect("a model samples"));
        let slack = tolerance.allowed(0.0, typical(logits.iter().copied()));
        let biased = masks_as_biases(step, &masks(number), vocabulary);
        let judged = sampler.judge(&biased, logits, answers, slack);
        trial.note(judged.map_err(|stop| stop.within(&format!("step {number}")))?);
        for (twin, logprobs) in twins.iter_mut().enumerate().filter(|_| traffic.twins) {
            let own =
                step.outputs.iter().zip(answers).filter(|(output, _)| output.slot == schedule.slot(twin));
            logprobs.extend(own.map(|(_, answer)| answer.logprob));
        }
        Ok(())
    };
    let first = if traffic.profiled { 2 } else { 0 };
    for (number, step) in steps[..first].iter().enumerate() {
        let mut result = StepResult { samples: vec![Sampled::default()], ..StepResult::default() };
        let times = trial.runner().profile(step, &mut result)?;
        let (answers, ops) = (result.samples, program.ops().len());
        let is_whole = times.len() == ops && answers.len() == step.outputs.len();
        require(is_whole && times.iter().any(|time| !time.is_zero()), || {
            format!("the profile of {ops} ops is {times:?}, with {} results", answers.len())
        })?;
        judge(trial, number, &answers)?;
    }
    trial.forward(&steps[first])?;
    trial.sample(&masks(first))?;
    for (number, step) in steps.iter().enumerate().skip(first) {
        let next = steps.get(number + 1);
        match next {
            Some(next) if traffic.masked => trial.forward(next)?,
            Some(next) => trial.start(next)?,
            None => {}
        }
        let answers = trial.finish(step)?;
        if traffic.masked && next.is_some() {
            trial.sample(&masks(number + 1))?;
        }
        judge(trial, number, &answers)?;
    }
    same_bits("a prompt's logprobs alone, and cut differently in company", 1, &twins[0], &twins[1])?;
    trial.expect_replays(steps.iter().filter(|step| step.tokens.len() == 1).count())
}
