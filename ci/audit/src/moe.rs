//! A layer of experts by itself.

use anyhow::Result;
use everyarch_backend_api::ops::{Experts, Mixture, Mlps, Routing};
use everyarch_backend_api::{Activation, DType, Encoding, Precision, Program, ProgramBuilder, Rows};

/// The shared expert is as wide as the others.
#[derive(Clone, Copy)]
pub(crate) struct Moe {
    pub(crate) chosen: usize,
    pub(crate) count: usize,
    pub(crate) width: usize,
    pub(crate) hidden: usize,
    pub(crate) routed: Encoding,
    pub(crate) shared: Encoding,
}

impl Moe {
    pub(crate) fn program(self, dtype: DType) -> Result<(Program, Experts)> {
        let (p, Self { chosen, count, width, hidden, .. }) = (ProgramBuilder::new(dtype), self);
        let mlps = |count, encoding| Mlps {
            gate_up: p.stacked(count, 2 * width, hidden, encoding),
            down: p.stacked(count, hidden, width, encoding),
            biases: None,
        };
        let mixture = Mixture {
            routed: mlps(count, self.routed),
            routing: Routing { chosen, renormalised: true, factors: None },
            shared: Some(mlps(1, self.shared)),
            activation: Activation::Silu,
            limit: None,
            scale: 1.0,
        };
        let input = p.input(Rows::Tokens, hidden, Precision::Model);
        let scores = p.input(Rows::Tokens, count + 1, Precision::Full);
        let out = p.experts(input, scores, mixture);
        Ok((p.finish()?, Experts { input, scores, mixture, out }))
    }

    /// A row of scores that chooses the experts from `first` on.
    pub(crate) fn scores(self, first: usize) -> Vec<f32> {
        (0..=self.count).map(|expert| f32::from((first..first + self.chosen).contains(&expert))).collect()
    }
}
