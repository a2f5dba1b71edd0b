//! What llama.cpp calls each of transformers' tensors.

use super::listing::Listing;

/// A module or a tensor, and its name in a file.
const OUTSIDE_LAYERS: [[&str; 2]; 6] = [
    ["model.embed_tokens", "token_embd"],
    ["model.norm", "output_norm"],
    ["lm_head", "output"],
    ["model.embed_tokens_per_layer", "per_layer_token_embd"],
    ["model.per_layer_model_projection", "per_layer_model_proj"],
    ["model.per_layer_projection_norm", "per_layer_proj_norm"],
];

/// The same inside a layer, without the name of a block of experts or an MLP. Of two entries for one module, the
/// first counts if the file has it.
const IN_LAYERS: &[[&str; 2]] = &[
    ["input_layernorm", "attn_norm"],
    ["post_attention_layernorm", "post_attention_norm"],
    ["post_attention_layernorm", "ffn_norm"],
    ["pre_feedforward_layernorm", "ffn_norm"],
    ["pre_feedforward_layernorm_2", "pre_ffw_norm_2"],
    ["post_feedforward_layernorm", "post_ffw_norm"],
    ["post_feedforward_layernorm_1", "post_ffw_norm_1"],
    ["post_feedforward_layernorm_2", "post_ffw_norm_2"],
    ["self_attn.q_proj", "attn_q"],
    ["self_attn.k_proj", "attn_k"],
    ["self_attn.v_proj", "attn_v"],
    ["self_attn.qkv_proj", "attn_qkv"],
    ["self_attn.o_proj", "attn_output"],
    ["self_attn.q_norm", "attn_q_norm"],
    ["self_attn.k_norm", "attn_k_norm"],
    ["self_attn.sinks", "attn_sinks.weight"],
    ["linear_attn.in_proj_qkv", "attn_qkv"],
    ["linear_attn.in_proj_z", "attn_gate"],
    ["linear_attn.in_proj_b", "ssm_beta"],
    ["linear_attn.in_proj_a", "ssm_alpha"],
    ["linear_attn.conv1d", "ssm_conv1d"],
    ["linear_attn.A_log", "ssm_a"],
    ["linear_attn.dt_bias", "ssm_dt.bias"],
    ["linear_attn.norm", "ssm_norm"],
    ["linear_attn.out_proj", "ssm_out"],
    ["gate_proj", "ffn_gate"],
    ["up_proj", "ffn_up"],
    ["gate_up_proj", "ffn_up"],
    ["down_proj", "ffn_down"],
    ["gate", "ffn_gate_inp"],
    ["router", "ffn_gate_inp"],
    ["router.layer", "ffn_gate_inp"],
    ["router.proj", "ffn_gate_inp"],
    ["router.scale", "ffn_gate_inp.scale"],
    ["router.per_expert_scale", "ffn_down_exps.scale"],
    ["experts.0.gate_proj", "ffn_gate_exps"],
    ["experts.0.up_proj", "ffn_up_exps"],
    ["experts.0.down_proj", "ffn_down_exps"],
    ["shared_expert_gate", "ffn_gate_inp_shexp"],
    ["shared_expert.gate_proj", "ffn_gate_shexp"],
    ["shared_expert.up_proj", "ffn_up_shexp"],
    ["shared_expert.down_proj", "ffn_down_shexp"],
    ["per_layer_input_gate", "inp_gate"],
    ["per_layer_projection", "proj"],
    ["post_per_layer_input_norm", "post_norm"],
    ["layer_scalar", "layer_output_scale.weight"],
];

/// Tensors that a file may have in place of several, whose rows they hold one after another.
pub(super) const FUSED: [(&str, &[&str]); 4] = [
    (".attn_qkv.", &[".attn_q.", ".attn_k.", ".attn_v."]),
    (".attn_qkv_gate.", &[".attn_qkv.", ".attn_gate."]),
    (".ssm_beta_alpha.", &[".ssm_beta.", ".ssm_alpha."]),
    (".ffn_gate_up_exps.", &[".ffn_gate_exps.", ".ffn_up_exps."]),
];

/// The name in `tensors` of transformers' tensor `name`, whether or not it is there.
pub(super) fn in_file(name: &str, tensors: &Listing) -> String {
    let ending = [".weight", ".bias"].into_iter().find(|ending| name.ends_with(ending)).unwrap_or_default();
    let module = &name[..name.len() - ending.len()];
    let (prefix, module, table) =
        match module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
            Some((layer, rest)) => {
                let inner = rest.trim_start_matches("mlp.").trim_start_matches("block_sparse_moe.");
                (format!("blk.{layer}."), inner, IN_LAYERS)
            }
            None => (String::new(), module, &OUTSIDE_LAYERS[..]),
        };
    let candidates =
        table.iter().filter(|[own, _]| *own == module).map(|[_, own]| format!("{prefix}{own}{ending}"));
    candidates
        .reduce(|first, second| if tensors.has(&first) { first } else { second })
        .unwrap_or_else(|| name.into())
}
