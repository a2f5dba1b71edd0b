//! Qwen3's dense models: a norm on each query and key head.

use super::qwen2;
use crate::model::blocks::*;

pub(super) const FAMILY: Family = Family::new("Qwen3ForCausalLM", "qwen3", defaults, build);

fn defaults() -> Json {
    let mut defaults = qwen2::defaults();
    defaults["head_dim"] = json!(128);
    defaults
}

fn build(config: &Config, load: &Loader<'_>) -> Result<()> {
    qwen2::build_with(config, load, Attention { qk_norm: Some(QkNorm::PerHead), ..Attention::new(config)? })
}
