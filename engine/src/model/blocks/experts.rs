//! A mixture of experts. Every rank routes for itself, and holds some of each expert's width.

use everyarch_backend_api::ops::{Branch, Mixture, Mlps, Norm, Routing};
use everyarch_backend_api::{Activation, Precision, ProgramBuilder, Result, Value, WeightId};

use super::{Block, Config, Layer, Mlp};
use crate::checkpoint::{Fused, Part};

/// A router, and gated MLPs in any of the [`FILINGS`].
#[derive(Clone, Copy)]
pub(crate) struct Experts {
    count: usize,
    chosen: usize,
    width: usize,
    pub(crate) activation: Activation,
    /// The chosen experts' weights sum to one.
    pub(crate) renormalised: bool,
    /// See [`Mixture::limit`].
    pub(crate) limit: Option<f32>,
    /// The router and all three matrices have one.
    pub(crate) bias: bool,
    /// See [`Fused::transposed`].
    pub(crate) transposed: bool,
    /// The width of `mlp.shared_expert`, which every token takes, weighted by `mlp.shared_expert_gate`.
    pub(crate) shared_width: Option<usize>,
    /// The names that the router may have.
    pub(crate) routers: &'static [&'static str],
    /// What the experts' names may start with.
    pub(crate) prefixes: &'static [&'static str],
}

/// How a checkpoint names and stores experts.
#[derive(Clone, Copy)]
enum Filing {
    /// Two tensors: all gates and ups, and all downs.
    Fused([&'static str; 2]),
    /// Each expert's gate, up and down are modules of `experts.N`. Quantisers write these.
    Apart([&'static str; 3]),
}

const MLP: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

const FILINGS: [Filing; 4] = [
    Filing::Fused(["experts.gate_up_proj", "experts.down_proj"]),
    Filing::Fused(["input_linear.weight", "output_linear.weight"]),
    Filing::Apart(MLP),
    Filing::Apart(["w1", "w3", "w2"]),
];

impl Experts {
    /// From the keys that give their number, how many a token takes, their width and their activation.
    pub(crate) fn new(config: &Config, [count, chosen, width, activation]: [&str; 4]) -> Result<Self> {
        let count = config.size(count, None, Routing::MAX_EXPERTS)?;
        Ok(Self {
            count,
            chosen: config.size(chosen, None, count.min(Routing::MAX_CHOSEN))?,
            width: config.size(width, None, 1 << 20)?,
            activation: config.activation(activation)?,
            renormalised: true,
            limit: None,
            bias: false,
            transposed: false,
            shared_width: None,
            routers: &["mlp.gate"],
            prefixes: &["mlp."],
        })
    }

    /// One expert's gate, up and down.
    fn parts(&self, layer: &Layer<'_>, (prefix, filing): (&str, Filing), expert: usize) -> [Part; 3] {
        match filing {
            Filing::Apart(modules) => layer
                .mlp_parts(modules.map(|module| format!("{prefix}experts.{expert}.{module}")), self.width),
            Filing::Fused([both, down]) => {
                let mut parts =
                    layer.mlp_parts([both, both, down].map(|name| format!("{prefix}{name}")), self.width);
                for (part, half) in parts.iter_mut().zip([Some(0), Some(1), None]) {
                    part.fused =
                        Some(Fused { expert, experts: self.count, half, transposed: self.transposed });
                }
                parts
            }
        }
    }

    fn routed(&self, layer: &Layer<'_>) -> Result<Mlps> {
        let inventory = layer.load.inventory;
        // Any trace will do, so that a missing tensor is reported under the name that it should have.
        let is_used = |&place: &(&str, Filing)| {
            let parts = [0, self.count - 1].into_iter().flat_map(|expert| self.parts(layer, place, expert));
            parts.map(|part| part.module).any(|module| inventory.holds(&module))
        };
        let mut places = self.prefixes.iter().flat_map(|&prefix| FILINGS.map(|filing| (prefix, filing)));
        // A quantiser's settings name experts one by one.
        let usual = if inventory.has_tensors() { FILINGS[0] } else { Filing::Apart(MLP) };
        let place = places.find(is_used).unwrap_or((self.prefixes[0], usual));
        layer.load.mlps(self.count, |expert| self.parts(layer, place, expert), self.bias)
    }

    /// The logits for `input`, times `scale`. Any shared expert's comes last.
    fn scores(&self, layer: &Layer<'_>, input: Value, scale: f32) -> Value {
        let (load, hidden) = (layer.load, layer.load.config.shape.hidden_size);
        let router = self.routers.iter().find(|router| load.inventory.holds(&layer.name(router)));
        let mut parts =
            vec![Part::whole(layer.name(router.unwrap_or(&self.routers[0])), [self.count, hidden])];
        parts.extend(
            self.shared_width.map(|_| Part::whole(layer.name("mlp.shared_expert_gate"), [1, hidden])),
        );
        load.unrounded(parts, self.bias).times(scale).apply(&load.program, input, Precision::Full)
    }

    fn mix(
        &self,
        layer: &Layer<'_>,
        input: Value,
        scores: Value,
        factors: Option<WeightId>,
    ) -> Result<Value> {
        let (load, p) = (layer.load, &layer.load.program);
        let shared = |width| {
            load.mlps(
                1,
                |_| layer.mlp_parts(MLP.map(|module| format!("mlp.shared_expert.{module}")), width),
                false,
            )
        };
        let mixture = Mixture {
            routed: self.routed(layer)?,
            routing: Routing { chosen: self.chosen, renormalised: self.renormalised, factors },
            shared: self.shared_width.map(shared).transpose()?,
            activation: self.activation,
            limit: self.limit,
            scale: layer.decoder.style.residual_scale,
        };
        Ok(p.all_reduce(p.experts(input, scores, mixture)))
    }
}

impl Block for Experts {
    fn run(self, layer: &Layer<'_>, input: Value) -> Result<Value> {
        self.mix(layer, input, self.scores(layer, input, 1.0), None)
    }
}

impl Layer<'_> {
    fn mlp_parts(&self, [gate, up, down]: [String; 3], width: usize) -> [Part; 3] {
        let hidden = self.load.config.shape.hidden_size;
        [(gate, [width, hidden]), (up, [width, hidden]), (down, [hidden, width])]
            .map(|(module, shape)| Part::whole(self.name(&module), shape))
    }

    /// Gemma 4's layer with experts. They run beside the MLP, and each of the two has a norm before and after it.
    pub(crate) fn sandwich_norm_with_experts(
        &self,
        attention: impl Block,
        mlp: Mlp,
        experts: Experts,
    ) -> Result<()> {
        let (load, decoder, shape) = (self.load, self.decoder, &self.load.config.shape);
        let gains = |tensor, width| load.parameter(ProgramBuilder::gain, self.name(tensor), width, 0..width);
        self.add_normed(attention.run(self, self.norm("input_layernorm"))?, "post_attention_layernorm");

        // One after another, so that a backend can do the three in one pass.
        let for_mlp = self.norm("pre_feedforward_layernorm");
        let router_norm =
            Norm { gain: gains("router.scale", shape.hidden_size), epsilon: shape.rms_norm_eps };
        let for_router = decoder.read(Some(router_norm));
        let for_experts = self.norm("pre_feedforward_layernorm_2");

        let dense = mlp.term(self, for_mlp)?;
        let scores = experts.scores(self, for_router, (shape.hidden_size as f32).powf(-0.5));
        let value =
            experts.mix(self, for_experts, scores, Some(gains("router.per_expert_scale", experts.count)))?;
        // Straight after the experts' sum, so that a backend can do both in one launch.
        let dense = load.program.all_reduce(dense);

        let [first, second, both] = ["_1", "_2", ""]
            .map(|end| decoder.stream_norm(self.name(&format!("post_feedforward_layernorm{end}"))));
        let branch = Branch { value, norms: [first, second] };
        decoder.stream.update(|stream| load.program.add_branches(stream, dense, Some(branch), Some(both)));
        Ok(())
    }
}
