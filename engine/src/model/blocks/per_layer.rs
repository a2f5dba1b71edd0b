//! Per-layer embeddings: each token has a small vector for every layer, which gates one more block there.

use everyarch_backend_api::{Activation, Precision, Result, Value};

use super::{Decoder, Layer};
use crate::checkpoint::Picks;

/// The vectors of all layers, side by side. Every rank has them whole, and runs the whole of the small block.
#[derive(Clone, Copy)]
pub(crate) struct PerLayerInputs {
    values: Value,
    width: usize,
}

impl Decoder<'_> {
    /// Vectors of `width`: the sum of a second table's row and a normed projection of the embedding.
    pub(crate) fn per_layer_inputs(&self, width: usize) -> Result<PerLayerInputs> {
        let (load, p, shape) = (self.load, &self.load.program, &self.load.config.shape);
        let (layers, hidden) = (shape.num_hidden_layers, shape.hidden_size);
        let table = load.table("model.embed_tokens_per_layer", [shape.vocab_size, layers * width])?;
        let projection = load.whole("model.per_layer_model_projection".into(), [layers * width, hidden])?;
        let norm = self.norm("model.per_layer_projection_norm".into(), width, Picks::Run(0..width));

        let embedded = p.embed_columns(table, (width as f32).sqrt(), layers * width);
        let projected =
            projection.times((hidden as f32).powf(-0.5)).apply(p, self.read(None), Precision::Full);
        let sum = p.add(embedded, p.group_rms_norm(projected, 0, layers, norm));
        Ok(PerLayerInputs { values: p.read_residual(sum, None, Precision::Model), width })
    }
}

impl Layer<'_> {
    /// `per_layer_projection(activation(per_layer_input_gate(input)) * own vector / sqrt(2))`.
    pub(crate) fn per_layer_gate(
        &self,
        inputs: PerLayerInputs,
        activation: Activation,
        input: Value,
    ) -> Result<Value> {
        let (p, hidden, width) = (&self.load.program, self.load.config.shape.hidden_size, inputs.width);
        let gate = self.load.whole(self.name("per_layer_input_gate"), [width, hidden])?;
        let projection = self.load.whole(self.name("per_layer_projection"), [hidden, width])?;

        let gates = gate.activated(activation).apply(p, input, Precision::Wide);
        let gated = p.multiply(
            gates,
            self.decoder.live_rows(inputs.values),
            self.index * width,
            Activation::Identity,
        );
        Ok(projection.times(std::f32::consts::FRAC_1_SQRT_2).apply(p, gated, Precision::Full))
    }
}
