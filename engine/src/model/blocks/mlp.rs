//! The gated MLP. A rank holds some of its width.

use everyarch_backend_api::{Activation, Precision, Result, Value};

use super::{Block, Config, Layer};
use crate::checkpoint::{Part, Picks};
use crate::model::loader::GateUp;

/// `down_proj(activation(gate_proj(x)) * up_proj(x))`, under `mlp`.
#[derive(Clone, Copy)]
pub(crate) struct Mlp {
    pub(crate) width: usize,
    pub(crate) activation: Activation,
    /// All three matrices have one.
    pub(crate) bias: bool,
    /// Gate and up are one tensor, `gate_up_proj`.
    pub(crate) fused: bool,
}

impl Mlp {
    /// Llama's, with the activation that the config has under `key`.
    pub(crate) fn new(config: &Config, key: &str) -> Result<Self> {
        // A config has `mlp_bias` switched on only if its family's defaults name it.
        let (activation, bias) = (config.activation(key)?, config.flag("mlp_bias")?);
        Ok(Self { width: config.shape.intermediate_size, activation, bias, fused: false })
    }

    /// This rank's term of the result.
    pub(super) fn term(self, layer: &Layer<'_>, input: Value) -> Result<Value> {
        let Self { width, activation, bias, fused } = self;
        let (p, hidden) = (&layer.load.program, layer.load.config.shape.hidden_size);
        let part = |module, shape, rows| Part::matrix(layer.name(module), shape, rows);
        let gate_up = |rows: &Picks| match fused {
            true => {
                [0, width].map(|before| part("mlp.gate_up_proj", [2 * width, hidden], rows.after(before)))
            }
            false => {
                ["mlp.gate_proj", "mlp.up_proj"].map(|module| part(module, [width, hidden], rows.clone()))
            }
        };
        let down = part("mlp.down_proj", [hidden, width], Picks::Run(0..hidden));
        let (gate_up, down) = layer.load.mlp(gate_up, down, bias)?;

        let gated = match gate_up {
            GateUp::Stacked(mut both) => {
                both.epilogue.gated = true;
                both.activated(activation).apply(p, input, Precision::Wide)
            }
            GateUp::Apart([gate, up]) => {
                let gates = gate.activated(activation).apply(p, input, Precision::Wide);
                p.multiply(gates, up.apply(p, input, Precision::Model), 0, Activation::Identity)
            }
        };
        Ok(down.times(layer.decoder.style.residual_scale).apply(p, gated, Precision::Full))
    }
}

impl Block for Mlp {
    fn run(self, layer: &Layer<'_>, input: Value) -> Result<Value> {
        Ok(layer.load.program.all_reduce(self.term(layer, input)?))
    }
}
