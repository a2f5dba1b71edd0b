//! The changes that could help, each planned like the deployment itself, and best first.

use everyarch_backend_api::{Backend, KvFormat, Program};
use everyarch_engine::cost::Card;
use everyarch_engine::{EngineOptions, Quantization};
use serde::Serialize;

use super::Describe;
use super::cards::find_link;
use super::deployment::{Deployment, Speeds};

/// The most cards in a host that advice counts on.
const MAX_CARDS: usize = 8;

/// How many times as fast each of [`Speeds`] is after a change.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Gains {
    pub(super) ttft: f64,
    pub(super) tpot: f64,
    pub(super) throughput: f64,
}

#[derive(Debug, Serialize)]
pub(super) struct Advice {
    pub(super) change: &'static str,
    pub(super) flags: String,
    pub(super) kv_tokens: usize,
    pub(super) concurrent_requests: usize,
    pub(super) predicted: Option<Speeds>,
    /// `None` if the model does not fit without the change.
    pub(super) gains: Option<Gains>,
    /// What advice is ordered by.
    #[serde(skip)]
    score: f64,
}

/// A deployment's speeds, and one number that grows with them. Under a load that is the inverse of a request's
/// time, because a server that keeps up with its arrivals cannot raise its throughput.
fn evaluate(deployment: &Deployment<'_>) -> Option<(Speeds, f64)> {
    match deployment.scenario.predicts {
        true => deployment
            .prediction()
            .ok()?
            .map(|prediction| (prediction.speeds(), prediction.mean_e2el_ms().recip())),
        false => deployment.speeds().map(|speeds| (speeds, speeds.output_throughput)),
    }
}

/// Only changes with which the model fits are given. More ranks are tried only for a card known by its `datasheet`.
pub(super) fn suggest(
    deployment: &Deployment<'_>,
    backend: &dyn Backend,
    datasheet: Option<&(Card, Describe)>,
) -> Vec<Advice> {
    let before = evaluate(deployment).map(|(speeds, _)| speeds);
    let try_out = |change, flags: String, backend: &dyn Backend, options: &EngineOptions, link| {
        let rates = |program: &Program| match options.quantization == deployment.options.quantization {
            true => Ok(deployment.floors.rates),
            false => deployment.floors.rates.for_other_weights(backend.info(), || backend.peaks_for(program)),
        };
        let changed =
            Deployment::new(deployment.scenario, deployment.arrivals, backend, options, rates, link).ok()?;
        changed.limits().ok()?;
        let (predicted, score) = evaluate(&changed).unzip();
        let gains = before.zip(predicted).map(|(before, after)| Gains {
            ttft: before.ttft_ms / after.ttft_ms,
            tpot: if after.tpot_ms > 0.0 { before.tpot_ms / after.tpot_ms } else { 1.0 },
            throughput: after.output_throughput / before.output_throughput,
        });
        let (kv_tokens, concurrent_requests) = (changed.kv_pool().tokens(), changed.concurrent_requests());
        Some(Advice {
            change,
            flags,
            kv_tokens,
            concurrent_requests,
            predicted,
            gains,
            score: score.unwrap_or(0.0),
        })
    };
    let with = |change, flags: &str, set: fn(&mut EngineOptions)| {
        let mut options = deployment.options.clone();
        set(&mut options);
        try_out(change, flags.into(), backend, &options, deployment.link.clone())
    };

    let more_ranks = |change: &'static str, other_flags: &str, options: &EngineOptions| -> Option<Advice> {
        let (card, describe) = datasheet?;
        (backend.ranks() + 1..=MAX_CARDS).find_map(|ranks| {
            let link = find_link(card, deployment.scenario.link, ranks).ok()?;
            let flags = format!("-tp {ranks}{other_flags}");
            try_out(change, flags, &*describe(card, ranks).ok()?, options, link)
        })
    };

    let mut advice: Vec<Advice> = more_ranks("more ranks", "", deployment.options).into_iter().collect();
    if deployment.options.max_total_tokens.is_some() {
        advice.extend(with("no cap on KV", "--max-total-tokens=-1", |options| {
            options.max_total_tokens = None;
        }));
    }
    if deployment.options.kv_format == KvFormat::Model {
        advice.extend(with("int8 KV", "--kv-cache-dtype int8", |options| options.kv_format = KvFormat::Int8));
    }
    if deployment.sizing.quantization.is_none() {
        advice.extend(with("8-bit weights", "--quantization int8", |options| {
            options.quantization = Some(Quantization::Int8);
        }));
    }
    if advice.is_empty() && deployment.limits().is_err() && deployment.sizing.quantization.is_none() {
        let mut options = deployment.options.clone();
        options.quantization = Some(Quantization::Int8);
        advice.extend(more_ranks("ranks, 8 bits", " -q int8", &options));
    }
    // It costs much more perplexity than the others, so it is a last resort.
    if advice.is_empty() && deployment.limits().is_err() {
        advice.extend(with("4-bit weights", "--quantization int4", |options| {
            options.quantization = Some(Quantization::Int4);
        }));
    }
    if deployment.floors.rates.int8_speedup > 1.0
        && deployment.options.quantization != Some(Quantization::W8A8)
    {
        advice.extend(with("W8A8", "--quantization w8a8", |options| {
            options.quantization = Some(Quantization::W8A8)
        }));
    }
    advice.sort_by(|a, b| b.score.total_cmp(&a.score));
    advice
}
