//! Granite's dense models: Llama with four constant factors.

use crate::model::blocks::*;

pub(super) const FAMILY: Family =
    Family::new("GraniteForCausalLM", "granite", || json!({ "mlp_bias": false }), build);

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    build_with(config, load, Mlp::new(config, "hidden_act")?)
}

pub(super) fn build_with(config: &Config, load: &Loader<'_>, mlp: impl Block) -> Result<()> {
    let factor = |key| config.positive(key, Some(1.0));
    let attention =
        Attention { score_scale: Some(factor("attention_multiplier")?), ..Attention::new(config)? };
    let style = Style {
        embedding_scale: factor("embedding_multiplier")?,
        residual_scale: factor("residual_multiplier")?,
        logit_scale: factor("logits_scaling")?.recip(),
        ..Style::default()
    };
    super::llama::build_with(config, load, attention, mlp, style)
}
