//! One way to serve the model: a device, a split and the formats.

use everyarch_backend_api::{BLOCK_TOKENS, Backend, Error, ErrorKind, Limits, Program, Result};
use everyarch_engine::{EngineOptions, Sizing};
use serde::Serialize;

use super::Question;
use super::prediction::Prediction;
use super::roofline::Roofline;
use crate::amount::Amount;
use crate::datasheet::Link;
use crate::floors::Floors;
use crate::rates::Rates;
use crate::workloads::Arrival;

pub(super) struct Rig<'a> {
    pub(super) question: &'a Question<'a>,
    pub(super) arrivals: &'a [Arrival],
    pub(super) options: &'a EngineOptions,
    pub(super) sizing: Sizing,
    pub(super) floors: Floors,
    pub(super) link: Option<Link>,
    pub(super) roofline: Option<Roofline>,
}

/// The speeds by which rigs are compared.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Speeds {
    pub(super) ttft_ms: f64,
    pub(super) tpot_ms: f64,
    pub(super) output_throughput: f64,
}

impl<'a> Rig<'a> {
    pub(super) fn new(
        question: &'a Question<'a>,
        arrivals: &'a [Arrival],
        backend: &dyn Backend,
        options: &'a EngineOptions,
        rates: impl FnOnce(&Program) -> Result<Rates>,
        link: Option<Link>,
    ) -> Result<Self> {
        let sizing = Sizing::new(backend, question.checkpoint, options)?;
        let floors = Floors::new(&sizing.programs, rates(&sizing.programs[0])?);
        let roofline = Roofline::new(&floors, &sizing.programs[0], link.clone(), question.efficiencies);
        Ok(Self { question, arrivals, options, sizing, floors, link, roofline })
    }

    /// The engine's limits, or why it could not serve the longest request.
    pub(super) fn limits(&self) -> Result<Limits> {
        let (limits, longest) = (self.sizing.limits.clone()?, self.question.longest());
        if longest > limits.context {
            let message =
                format!("a request has {longest} tokens, but the KV pool holds {}", self.kv_tokens());
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        Ok(limits)
    }

    pub(super) fn kv_tokens(&self) -> usize {
        self.sizing.limits.as_ref().map_or(0, |limits| limits.blocks * BLOCK_TOKENS)
    }

    /// The mean prompt and reply.
    pub(super) fn lengths(&self) -> (f64, f64) {
        (self.question.load.input.mean(), self.question.load.output.mean())
    }

    /// How many requests of the mean size can all reach their ends together.
    pub(super) fn concurrent_requests(&self) -> usize {
        let (input, output) = self.lengths();
        let each = ((input + output) as usize).div_ceil(BLOCK_TOKENS);
        self.limits().map_or(0, |limits| (limits.blocks / each).min(limits.sequences))
    }

    /// A request's prompt by itself, and one of its later tokens.
    pub(super) fn alone(&self) -> [Amount; 2] {
        let (input, output) = self.lengths();
        let chunk = self.sizing.limits.as_ref().map_or(input, |limits| limits.tokens as f64);
        [Amount::prompt(input, chunk), Amount::decode(1.0, input + output / 2.0)]
    }

    /// The mean step while the pool stays full. Each of its outputs is a token of some reply.
    pub(super) fn full_step(&self) -> Option<Amount> {
        let limits = self.limits().ok()?;
        let sum = |term: fn(f64, f64) -> f64| -> f64 {
            self.arrivals
                .iter()
                .map(|arrival| term(arrival.input_len as f64, arrival.output_len as f64))
                .sum()
        };
        let (inputs, outputs) = (sum(|input, _| input), sum(|_, output| output));
        // A request with a long reply is in more steps.
        let context = sum(|input, output| output * (input + output / 2.0)) / outputs;
        let prompt = sum(|input, _| input * input) / inputs;
        let running = (self.kv_tokens() as f64 / context)
            .min(limits.sequences as f64)
            .min(limits.tokens as f64 / (1.0 + inputs / outputs));
        Some(Amount::decode(running, context).with_prompts(running * inputs / outputs, prompt))
    }

    /// At the assumed efficiencies.
    pub(super) fn speeds(&self) -> Option<Speeds> {
        let roofline = self.roofline.as_ref()?;
        self.speeds_by(|amount| roofline.time(amount))
    }

    /// For a request alone, and for the server with a full pool.
    pub(super) fn speeds_by(&self, seconds: impl Fn(Amount) -> f64) -> Option<Speeds> {
        let (full, [ttft_ms, tpot_ms]) =
            (self.full_step()?, self.alone().map(|amount| 1e3 * seconds(amount)));
        Some(Speeds { ttft_ms, tpot_ms, output_throughput: full.outputs / seconds(full) })
    }

    /// The load at the assumed efficiencies, if there is one to predict and it fits.
    pub(super) fn prediction(&self) -> Result<Option<Prediction>> {
        let (true, Ok(limits), Some(roofline)) = (self.question.predicts, self.limits(), &self.roofline)
        else {
            return Ok(None);
        };
        Prediction::new(
            &self.question.load,
            self.arrivals,
            &self.sizing.programs[0],
            limits,
            self.options,
            roofline,
        )
        .map(Some)
    }
}
