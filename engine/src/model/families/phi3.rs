//! Phi-3, 3.5 and 4: Mistral with fused tensors, and with partial RoPE and LongRoPE in some.

use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("Phi3ForCausalLM", "phi3", defaults, build);

fn defaults() -> Json {
    json!({
        "vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    })
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    let rope = RopeOptions { partial: true, longrope_names: &["su", "yarn"], ..RopeOptions::default() };
    let fused = true;
    super::mistral::build_with(config, load, rope, fused, Mlp { fused, ..Mlp::new(config, "hidden_act")? })
}
