//! SmolLM3: Llama with no RoPE in every fourth layer.

use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("SmolLM3ForCausalLM", "smollm3", defaults, build);

fn defaults() -> Json {
    json!({
        "vocab_size": 128_256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
        "num_key_value_heads": 4, "max_position_embeddings": 32_768, "rope_theta": 2e6,
        "tie_word_embeddings": true, "mlp_bias": false, "no_rope_layers": null,
    })
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    let layers = config.shape.num_hidden_layers;
    // Despite its name, the list has a 1 for each layer that has RoPE.
    let turns: Vec<bool> = match config.get::<Vec<u8>>("no_rope_layers")? {
        Some(list) if list.len() >= layers => list.iter().map(|&turns| turns != 0).collect(),
        Some(_) => {
            return Err(config.invalid("no_rope_layers", format!("a list of {layers}, one for each layer")));
        }
        None => {
            let interval = config.size("no_rope_layer_interval", Some(4), 1 << 20)?;
            (1..=layers).map(|number| number % interval != 0).collect()
        }
    };
    let window = config.window()?;
    let slides = config.flag("use_sliding_window")? && window.is_some();
    let windows = config.windows(window, |layer| slides && !turns[layer])?;
    let (rope, attention, mlp) = (config.rope()?, Attention::new(config)?, Mlp::new(config, "hidden_act")?);

    let decoder = Decoder::embed(load, Style::default())?;
    for (layer, window) in decoder.layers().zip(windows) {
        layer.pre_norm(Attention { rope: turns[layer.index].then_some(&rope), window, ..attention }, mlp)?;
    }
    decoder.head()
}
