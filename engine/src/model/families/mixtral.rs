//! Mixtral: Mistral with experts.

use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("MixtralForCausalLM", "mixtral", defaults, build);

fn defaults() -> Json {
    json!({
        "intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts": null, "num_experts_per_tok": 2,
    })
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    let count = config.alias_or("num_experts", "num_local_experts");
    let mut experts =
        Experts::new(config, [count, "num_experts_per_tok", "intermediate_size", "hidden_act"])?;
    experts.routers = &["block_sparse_moe.gate", "mlp.gate"];
    experts.prefixes = &["block_sparse_moe.", "mlp."];
    super::mistral::build_with(config, load, RopeOptions::default(), false, experts)
}
