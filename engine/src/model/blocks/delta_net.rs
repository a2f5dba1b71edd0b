//! Gated DeltaNet: linear attention over a recurrent state. A rank holds some of the heads.

use std::ops::Range;

use everyarch_backend_api::ops::{Norm, Recurrence};
use everyarch_backend_api::{Activation, Precision, ProgramBuilder, Result, StateGroup, Value};

use super::{Block, Config, Layer};
use crate::checkpoint::{Part, Picks};

/// The modules under `linear_attn`.
#[derive(Clone, Copy)]
pub(crate) struct DeltaNet {
    /// Of one layer, over all ranks.
    shape: StateGroup,
}

impl DeltaNet {
    /// From the config's `linear_` keys.
    pub(crate) fn new(config: &Config) -> Result<Self> {
        const KEY_HEADS: &str = "linear_num_key_heads";
        let shape = StateGroup {
            layers: 1,
            key_heads: config.size(KEY_HEADS, None, 1 << 10)?,
            value_heads: config.size("linear_num_value_heads", None, 1 << 10)?,
            key_size: config.size("linear_key_head_dim", None, StateGroup::MAX_HEAD_SIZE)?,
            value_size: config.size("linear_value_head_dim", None, StateGroup::MAX_HEAD_SIZE)?,
            taps: config.size("linear_conv_kernel_dim", None, StateGroup::MAX_TAPS)?,
        };
        if !shape.value_heads.is_multiple_of(shape.key_heads) {
            return Err(
                config.invalid(KEY_HEADS, format!("a divisor of the {} value heads", shape.value_heads))
            );
        }
        for key in ["hidden_act", "output_gate_type"] {
            if config.activation(key)? != Activation::Silu {
                return Err(config.unsupported(key).help("use a model whose linear attention has silu"));
            }
        }
        Ok(Self { shape })
    }

    /// The channels of some heads: their queries, then their keys, then their values.
    fn channels(&self, keys: &Range<usize>, values: &Range<usize>) -> Picks {
        let StateGroup { key_size, value_size, .. } = self.shape;
        let widths = [keys.len() * key_size, keys.len() * key_size, values.len() * value_size];
        let runs = self.shape.head_channels(values.start).into_iter().zip(widths);
        Picks::listed(runs.flat_map(|(first, width)| first as u32..(first + width) as u32).collect())
    }
}

impl Block for DeltaNet {
    fn run(self, layer: &Layer<'_>, input: Value) -> Result<Value> {
        let (load, p, hidden) = (layer.load, &layer.load.program, layer.load.config.shape.hidden_size);
        let StateGroup { key_heads, value_heads, value_size, taps, .. } = self.shape;
        let (keys, values) = (load.split.heads(key_heads), load.split.heads(value_heads));
        let (channels, width) = (self.channels(&keys, &values), value_heads * value_size);
        let columns = values.start * value_size..values.end * value_size;

        let name = |module: &str| layer.name(&format!("linear_attn.{module}"));
        let mut parts = vec![
            Part::matrix(name("in_proj_qkv"), [self.shape.channels(), hidden], channels.clone()),
            Part::matrix(name("in_proj_z"), [width, hidden], Picks::Run(columns.clone())),
            Part::matrix(name("in_proj_b"), [value_heads, hidden], Picks::Run(values.clone())),
            Part::matrix(name("in_proj_a"), [value_heads, hidden], Picks::Run(values.clone())),
        ];
        // An error in the decay compounds over a sequence, so b and a are never rounded with the rest.
        let apart = (!load.can_stack_exactly(&parts)?).then(|| parts.split_off(2));
        let projected = load.projection(parts, 0..hidden, false)?.apply(p, input, Precision::Model);
        let gates =
            apart.map_or(projected, |parts| load.unrounded(parts, false).apply(p, input, Precision::Model));

        let per_head =
            |tensor| load.parameter(ProgramBuilder::bias, name(tensor), value_heads, values.clone());
        let recurrence = Recurrence {
            layer: p.state_layer(StateGroup {
                key_heads: keys.len(),
                value_heads: values.len(),
                ..self.shape
            }),
            convolution: load.convolution(name("conv1d"), [self.shape.channels(), taps], channels),
            log_rates: per_head("A_log"),
            step_biases: per_head("dt_bias"),
            // Unlike the model's other norms, this one multiplies by its gains as they are.
            norm: Norm {
                gain: load.gain(name("norm"), value_size, Picks::Run(0..value_size), 0.0),
                epsilon: load.config.shape.rms_norm_eps,
            },
            gate: Activation::Silu,
        };
        let heads = p.delta_rule(projected, gates, recurrence);
        layer.project_heads(heads, "linear_attn.out_proj", (columns, width), false)
    }
}
