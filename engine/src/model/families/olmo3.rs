//! OLMo 3: norms after the blocks instead of before, and three windowed layers to each full one. Only the full
//! layers' RoPE is scaled.

use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("Olmo3ForCausalLM", "olmo3", defaults, build);

const THETA: f32 = 500_000.0;

fn defaults() -> Json {
    json!({ "vocab_size": 50_304, "rms_norm_eps": 1e-5, "rope_theta": THETA, "sliding_window": 4096 })
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    let windows = config.windows(config.window()?, |layer| (layer + 1) % 4 != 0)?;
    let (ropes, mlp) = (config.layer_ropes(THETA)?, Mlp::new(config, "hidden_act")?);
    let base = Attention { qk_norm: Some(QkNorm::AcrossHeads), ..Attention::new(config)? };

    let decoder = Decoder::embed(load, Style::default())?;
    for (layer, window) in decoder.layers().zip(windows) {
        let attention = Attention { rope: Some(ropes.of(window)), window, ..base };
        layer.add_normed(attention.run(&layer, layer.stream())?, "post_attention_layernorm");
        layer.add_normed(mlp.run(&layer, layer.stream())?, "post_feedforward_layernorm");
    }
    decoder.head()
}
