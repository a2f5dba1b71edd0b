//! Llama 2 and 3, and the models that share their layout, such as Orca 2 and SmolLM2.

use crate::model::blocks::*;

pub(super) const FAMILY: Family =
    Family::new("LlamaForCausalLM", "llama", || json!({ "mlp_bias": false }), build);

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    build_with(config, load, Attention::new(config)?, Mlp::new(config, "hidden_act")?, Style::default())
}

pub(super) fn build_with(
    config: &Config,
    load: &Loader<'_>,
    attention: Attention<'_>,
    mlp: impl Block,
    style: Style,
) -> Result<()> {
    if config.get("use_sliding_window")? != Some(false) {
        config.refuse_set(&["sliding_window"], "if the model has a window, name it MistralForCausalLM")?;
    }
    let windows = config.windows(None, |_| false)?;
    let rope = config.rope()?;

    let decoder = Decoder::embed(load, style)?;
    for (layer, window) in decoder.layers().zip(windows) {
        layer.pre_norm(Attention { rope: Some(&rope), window, ..attention }, mlp)?;
    }
    decoder.head()
}
