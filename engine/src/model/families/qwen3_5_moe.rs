//! Qwen3.5 and its successors with experts, of which one is shared by all tokens.

use super::qwen3_5;
use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", defaults, build)
    .nested_in("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe");

fn defaults() -> Json {
    let mut defaults = qwen3_5::defaults();
    defaults["hidden_size"] = json!(2048);
    defaults["num_hidden_layers"] = json!(40);
    defaults["num_key_value_heads"] = json!(2);
    defaults["num_experts"] = json!(256);
    defaults["num_experts_per_tok"] = json!(8);
    defaults["moe_intermediate_size"] = json!(512);
    defaults
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    let mut experts =
        Experts::new(config, ["num_experts", "num_experts_per_tok", "moe_intermediate_size", "hidden_act"])?;
    experts.shared_width = Some(config.size("shared_expert_intermediate_size", Some(512), 1 << 20)?);
    qwen3_5::build_with(config, load, experts)
}
