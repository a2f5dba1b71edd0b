//! The environment variables of vLLM and SGLang that change answers, or what a client may do.
//!
//! The others tune those servers' speed or logs. Images and clusters set many, so they get no note.

use std::env;

use anyhow::ensure;

const OFF: &[&str] = &["", "0", "false", "f", "no", "n", "off"];
const UNLIMITED: &[&str] = &["", "-1", "-1.0", "0"];
const FIXED_LIMITS: &str = "a request's limits are fixed; set lower ones at a proxy";
const NO_DEADLINES: &str = "requests have no deadline, but end when their client or a proxy gives up";

/// Each variable, the values that ask for nothing, and what to do in its place.
type Lacking = (&'static str, &'static [&'static str], &'static str);

const OF_A_SERVER: &[Lacking] = &[
    ("SGLANG_ADMIN_API_KEY", &[], "VLLM_API_KEY or --api-key guards every route alike"),
    ("SGLANG_MAX_NEW_TOKENS_LIMIT", UNLIMITED, "use --override-generation-config.max_new_tokens"),
    ("SGLANG_MAX_THINK_TOKENS", &["", "-1"], "clients set thinking_token_budget"),
    ("SGLANG_DEFAULT_THINKING", OFF, "use --default-chat-template-kwargs"),
    ("SGLANG_TOOL_STRICT_LEVEL", OFF, "clients hold calls to their schemas with tool_choice"),
    ("SGLANG_EXTERNAL_MODEL_PACKAGE", &[""], "no Python is run"),
    ("SGLANG_REQ_WAITING_TIMEOUT", UNLIMITED, NO_DEADLINES),
    ("SGLANG_REQ_RUNNING_TIMEOUT", UNLIMITED, NO_DEADLINES),
    ("VLLM_SKIP_MODEL_NAME_VALIDATION", OFF, "give the clients' names to --served-model-name"),
    ("VLLM_MODEL_REDIRECT_PATH", &[""], "give the model's folder, and its name to --served-model-name"),
    ("VLLM_HTTP_MAX_REQUEST_BODY_SIZE", &[""], FIXED_LIMITS),
    ("VLLM_MAX_N_SEQUENCES", &[""], FIXED_LIMITS),
    ("VLLM_MAX_COMPLETION_PROMPTS", &[""], FIXED_LIMITS),
    ("VLLM_MAX_STOP_STRINGS", &[""], FIXED_LIMITS),
    ("VLLM_MAX_STOP_TOKEN_IDS", &[""], FIXED_LIMITS),
    ("VLLM_MAX_TOKENIZE_TOKENS", &[""], FIXED_LIMITS),
];

/// The same name on Hugging Face's hub may be someone else's model.
const OTHER_HUB: &str = "download the model from ModelScope, and give its folder";
const OF_A_DOWNLOAD: &[Lacking] =
    &[("VLLM_USE_MODELSCOPE", OFF, OTHER_HUB), ("SGLANG_USE_MODELSCOPE", OFF, OTHER_HUB)];

/// Whether a variable that is a switch is on.
pub(crate) fn is_on(variable: &str) -> bool {
    is_other_than(variable, OFF)
}

fn is_other_than(variable: &str, values: &[&str]) -> bool {
    let value = env::var_os(variable).map(|value| value.to_string_lossy().trim().to_ascii_lowercase());
    value.is_some_and(|value| !values.contains(&value.as_str()))
}

/// Refuses those that ask for a server that behaves otherwise than ours.
pub(crate) fn check_for_serving() -> anyhow::Result<()> {
    refuse(OF_A_SERVER)
}

/// Refuses those that give a model's name another meaning.
pub(crate) fn check_for_downloading() -> anyhow::Result<()> {
    refuse(OF_A_DOWNLOAD)
}

/// Names each variable, and not its value, which may be a secret.
fn refuse(variables: &[Lacking]) -> anyhow::Result<()> {
    let set = variables.iter().filter(|(name, usual, _)| is_other_than(name, usual));
    let lines: Vec<_> = set.map(|(name, _, advice)| format!("{name} is not supported: {advice}")).collect();
    ensure!(lines.is_empty(), "{}\n  help: unset it in the server's environment", lines.join("\n  "));
    Ok(())
}
