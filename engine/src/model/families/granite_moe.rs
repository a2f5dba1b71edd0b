//! Granite's mixtures of experts.

use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("GraniteMoeForCausalLM", "granitemoe", defaults, build);

fn defaults() -> Json {
    json!({ "num_local_experts": 8, "num_experts_per_tok": 2 })
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    let mut experts = Experts::new(
        config,
        ["num_local_experts", "num_experts_per_tok", "intermediate_size", "hidden_act"],
    )?;
    experts.routers = &["block_sparse_moe.router.layer", "block_sparse_moe.router"];
    experts.prefixes = &["block_sparse_moe."];
    super::granite::build_with(config, load, experts)
}
