//! Ministral 3, alone or as the text of Mistral 3: Mistral with queries that grow past the original context.

use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("Ministral3ForCausalLM", "ministral3", defaults, build);

fn defaults() -> Json {
    json!({
        "vocab_size": 131_072, "intermediate_size": 14_336, "num_hidden_layers": 34, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "rope_parameters": {
            "type": "yarn", "factor": 16, "original_max_position_embeddings": 16_384, "mscale": 1,
            "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
        },
    })
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    let rope = RopeOptions { query_growth: true, ..RopeOptions::default() };
    super::mistral::build_with(config, load, rope, false, Mlp::new(config, "hidden_act")?)
}
