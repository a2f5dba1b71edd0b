//! Strings layers together on a residual stream, between the embedding table and the logits.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;

use everyarch_backend_api::ops::Norm;
use everyarch_backend_api::{
    Activation, KvLayer, Precision, ProgramBuilder, Residual, Result, Rows, Value, WeightId,
};

use super::Loader;
use crate::checkpoint::{Part, Picks};

/// What holds for the whole of a model. The default is Llama's.
#[derive(Clone, Copy)]
pub(crate) struct Style {
    pub(crate) embedding_scale: f32,
    /// What is added to every norm's gains: 1 for norms that multiply by `1 + w`.
    pub(crate) gain_offset: f32,
    /// What the results of attention and the MLP are multiplied by.
    pub(crate) residual_scale: f32,
    pub(crate) logit_scale: f32,
    /// If set, each scaled logit becomes `cap * tanh(logit / cap)`.
    pub(crate) logit_cap: Option<f32>,
}

impl Default for Style {
    fn default() -> Self {
        Self {
            embedding_scale: 1.0,
            gain_offset: 0.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
        }
    }
}

/// A model from its embedding on.
pub(crate) struct Decoder<'a> {
    pub(super) load: &'a Loader<'a>,
    pub(super) style: Style,
    table: WeightId,
    pub(super) stream: Cell<Residual>,
    /// For each window, or none, the latest layer that has stored keys and values.
    pub(super) latest_kv: RefCell<HashMap<Option<usize>, KvLayer>>,
}

impl<'a> Decoder<'a> {
    /// Starts the stream from the step's tokens.
    pub(crate) fn embed(load: &'a Loader<'a>, style: Style) -> Result<Self> {
        let shape = &load.config.shape;
        let table = load.table(load.inventory.tables()[0], [shape.vocab_size, shape.hidden_size])?;
        let stream = load.program.embed_columns(table, style.embedding_scale, shape.hidden_size).into();
        Ok(Self { load, style, table, stream, latest_kv: RefCell::default() })
    }

    pub(crate) fn layers(&self) -> impl Iterator<Item = Layer<'_>> {
        (0..self.load.config.shape.num_hidden_layers).map(|index| Layer {
            index,
            decoder: self,
            load: self.load,
        })
    }

    /// Ends the model: the final norm, the logits, and sampling.
    pub(crate) fn head(&self) -> Result<()> {
        let (load, p, shape) = (self.load, &self.load.program, &self.load.config.shape);
        self.keep_only_outputs();
        let hidden = p.expose_hidden(self.read(Some(self.stream_norm("model.norm".into()))));
        let [embedding, head] = load.inventory.tables();
        // Ranks hold columns of the table but rows of the head, so only a whole model can share them.
        let head = match head == embedding && load.split.0.count == 1 {
            true => self.table.into(),
            false => load.head(head, [shape.vocab_size, shape.hidden_size])?,
        };
        let cap = self.style.logit_cap.map_or(Activation::Identity, Activation::SoftCap);
        let logits = head.times(self.style.logit_scale).activated(cap).apply(p, hidden, Precision::Full);
        p.sample(p.all_gather(logits, shape.vocab_size));
        Ok(())
    }

    /// A norm with some of a module's `width` gains.
    pub(super) fn norm(&self, module: String, width: usize, gains: Picks) -> Norm {
        let gain = self.load.gain(module, width, gains, self.style.gain_offset);
        Norm { gain, epsilon: self.load.config.shape.rms_norm_eps }
    }

    pub(super) fn stream_norm(&self, module: String) -> Norm {
        let width = self.load.config.shape.hidden_size;
        self.norm(module, width, Picks::Run(0..width))
    }

    pub(super) fn read(&self, norm: Option<Norm>) -> Value {
        // Only a norm keeps the stream within the range of f16.
        let precision = if norm.is_some() { Precision::Model } else { Precision::Wide };
        self.load.program.read_residual(self.stream.get(), norm, precision)
    }

    /// Drops the stream's rows whose logits nobody wants, once no row has to read another.
    pub(super) fn keep_only_outputs(&self) {
        if self.rows() == Rows::Tokens {
            self.stream.set(self.load.program.gather_residual(self.stream.get()));
        }
    }

    /// The rows of `value` that the stream still has.
    pub(super) fn live_rows(&self, value: Value) -> Value {
        let p = &self.load.program;
        if p.shape(value).rows == self.rows() { value } else { p.gather_rows(value) }
    }

    fn rows(&self) -> Rows {
        self.load.program.shape(self.stream.get().value()).rows
    }
}

/// The settings of a part of a layer, such as attention or an MLP.
pub(crate) trait Block: Copy {
    /// Its result for the stream, summed over the ranks.
    fn run(self, layer: &Layer<'_>, input: Value) -> Result<Value>;
}

/// One layer. Its methods name modules as they are named under `model.layers.N`.
pub(crate) struct Layer<'a> {
    pub(crate) index: usize,
    pub(super) decoder: &'a Decoder<'a>,
    pub(super) load: &'a Loader<'a>,
}

impl Layer<'_> {
    pub(super) fn name(&self, module: &str) -> String {
        format!("model.layers.{}.{module}", self.index)
    }

    /// The stream after an RMS norm.
    pub(crate) fn norm(&self, module: &str) -> Value {
        self.decoder.read(Some(self.decoder.stream_norm(self.name(module))))
    }

    /// The stream as it is.
    pub(crate) fn stream(&self) -> Value {
        self.decoder.read(None)
    }

    /// Adds a block's result to the stream.
    pub(crate) fn add(&self, result: Value) {
        self.decoder.stream.update(|stream| self.load.program.add(stream, result));
    }

    /// Adds a block's result to the stream, after an RMS norm of the result.
    pub(crate) fn add_normed(&self, result: Value, module: &str) {
        let norm = self.decoder.stream_norm(self.name(module));
        self.decoder.stream.update(|stream| self.load.program.add_normed(stream, result, Some(norm)));
    }

    /// Multiplies the stream by a tensor of one element.
    pub(crate) fn scale(&self, tensor: &str) {
        let factor = self.load.parameter(ProgramBuilder::gain, self.name(tensor), 1, 0..1);
        self.decoder.stream.update(|stream| self.load.program.scale_residual(stream, factor));
    }

    /// Ends a block in which tokens read each other. `heads` are the rank's `columns` of the module's `width`.
    pub(super) fn project_heads(
        &self,
        heads: Value,
        module: &str,
        (columns, width): (Range<usize>, usize),
        bias: bool,
    ) -> Result<Value> {
        let (load, p, shape) = (self.load, &self.load.program, &self.load.config.shape);
        if self.index + 1 == shape.num_hidden_layers {
            self.decoder.keep_only_outputs();
        }
        let heads = self.decoder.live_rows(heads);
        let out = Part::whole(self.name(module), [shape.hidden_size, width]);
        let out = load.projection(vec![out], columns, bias && load.split.adds_bias())?;
        Ok(p.all_reduce(out.times(self.decoder.style.residual_scale).apply(p, heads, Precision::Full)))
    }

    /// Llama's layer: a norm before each block.
    pub(crate) fn pre_norm(&self, attention: impl Block, mlp: impl Block) -> Result<()> {
        self.add(attention.run(self, self.norm("input_layernorm"))?);
        self.add(mlp.run(self, self.norm("post_attention_layernorm"))?);
        Ok(())
    }

    /// Gemma's layer: a norm before each block, and one after.
    pub(crate) fn sandwich_norm(&self, attention: impl Block, mlp: impl Block) -> Result<()> {
        self.add_normed(attention.run(self, self.norm("input_layernorm"))?, "post_attention_layernorm");
        self.add_normed(mlp.run(self, self.norm("pre_feedforward_layernorm"))?, "post_feedforward_layernorm");
        Ok(())
    }
}
