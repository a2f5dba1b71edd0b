//! Gemma 4's unified models, whose text is Gemma 4's with no per-layer embeddings.

use super::gemma4;
use crate::model::blocks::*;

pub(super) const FAMILY: Family =
    Family::new("Gemma4UnifiedForCausalLM", "gemma4_unified_text", defaults, gemma4::build)
        .nested_in("Gemma4UnifiedForConditionalGeneration", "gemma4_unified")
        .overflowing_f16();

fn defaults() -> Json {
    let mut defaults = gemma4::dense_defaults();
    defaults["max_position_embeddings"] = json!(262_144);
    defaults["sliding_window"] = json!(1024);
    defaults["hidden_size_per_layer_input"] = json!(0);
    defaults
}
