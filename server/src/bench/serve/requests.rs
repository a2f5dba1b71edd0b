//! The flags that say where requests go, and what they ask for.

use std::ffi::OsStr;

use anyhow::ensure;
use clap::builder::TypedValueParser;
use clap::error::ErrorKind;
use everyarch_bench::serve::{Dataset, Target};
use serde_json::{Map, Value, json};

use super::pair;
use crate::flags::values::object;

const COMPLETIONS: &str = "/v1/completions";
const CHAT: &str = "/v1/chat/completions";
/// The peers' names too. All send completions, but for those that end with "chat".
const BACKENDS: [&str; 11] = [
    "openai",
    "openai-chat",
    "vllm",
    "vllm-chat",
    "sglang",
    "sglang-oai",
    "sglang-oai-chat",
    "lmdeploy",
    "lmdeploy-chat",
    "llama.cpp",
    "everyarch",
];

/// Parses a value that may hold a key. clap would quote it in the error, and so in a job's log.
#[derive(Clone)]
struct Unquoted<T>(fn(&str) -> Result<T, String>);

impl<T: Clone + Send + Sync + 'static> TypedValueParser for Unquoted<T> {
    type Value = T;

    fn parse_ref(&self, _: &clap::Command, flag: Option<&clap::Arg>, text: &OsStr) -> Result<T, clap::Error> {
        let name = flag.and_then(clap::Arg::get_long).unwrap_or_default();
        let parsed = text.to_str().ok_or_else(|| "give it in UTF-8".into()).and_then(self.0);
        parsed.map_err(|why| clap::Error::raw(ErrorKind::ValueValidation, format!("--{name}: {why}\n")))
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub(super) struct TargetArgs {
    /// The API to call: those that end in "chat" send chat completions
    #[arg(long, default_value = "openai", ignore_case = true, value_parser = BACKENDS)]
    pub(super) backend: String,

    /// The server's address, in place of --host and --port
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,

    /// The server's host
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// The server's port
    #[arg(long, default_value_t = 8000)]
    port: u16,

    /// The API path [default: /v1/completions, or /v1/chat/completions for openai-chat]
    #[arg(long, value_name = "PATH")]
    endpoint: Option<String>,

    /// A key to send as a bearer token
    #[arg(long, value_name = "KEY", env = "OPENAI_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// More headers for each request
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., value_parser = Unquoted(|text| Ok(pair(text)?)))]
    header: Vec<(String, String)>,

    /// Send this and each request's number as its x-request-id
    #[arg(long, value_name = "TEXT")]
    pub(super) request_id_prefix: Option<String>,

    /// Accept any TLS certificate
    #[arg(long)]
    insecure: bool,
}

impl TargetArgs {
    pub(super) fn target(&self) -> anyhow::Result<Target> {
        let wants_chat = self.backend.to_lowercase().ends_with("chat");
        let endpoint = self.endpoint.as_deref().unwrap_or(if wants_chat { CHAT } else { COMPLETIONS });
        let Self { host, port, .. } = self;
        let is_bare_ipv6 = host.parse::<std::net::Ipv6Addr>().is_ok();
        let address =
            if is_bare_ipv6 { format!("http://[{host}]:{port}") } else { format!("http://{host}:{port}") };
        let key = self.api_key.iter().filter(|key| !key.is_empty());
        let key = key.map(|key| ("authorization".into(), format!("Bearer {}", key.trim())));
        ensure!(
            self.base_url.is_some() || !host.contains('/'),
            "--host takes a name alone, not {host:?}\n  help: give an address with --base-url"
        );
        let target = Target {
            base_url: self.base_url.clone().unwrap_or(address),
            endpoint: endpoint.into(),
            headers: key.chain(self.header.iter().cloned()).collect(),
            insecure: self.insecure,
        };
        ensure!(
            target.is_chat() || !wants_chat,
            "--backend openai-chat sends chats, which {endpoint:?} does not take\n  help: use --endpoint {CHAT}"
        );
        Ok(target)
    }
}

/// The server checks these, and applies its own defaults to those that are left out.
#[derive(clap::Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub(super) struct SamplingArgs {
    /// Generate every token that is asked for. Random prompts always do
    #[arg(long)]
    ignore_eos: bool,

    /// 0 is greedy
    #[arg(long, value_name = "NUMBER", value_parser = finite)]
    temperature: Option<f64>,

    /// Sample from the likeliest tokens that make up this probability
    #[arg(long, value_name = "SHARE", value_parser = finite)]
    top_p: Option<f64>,

    /// Sample from this many of the likeliest tokens
    #[arg(long, value_name = "COUNT")]
    top_k: Option<i64>,

    /// Leave out tokens less likely than this fraction of the best
    #[arg(long, value_name = "SHARE", value_parser = finite)]
    min_p: Option<f64>,

    /// Penalise a token by how often it has been generated
    #[arg(long, value_name = "NUMBER", value_parser = finite)]
    frequency_penalty: Option<f64>,

    /// Penalise a token that has been generated
    #[arg(long, value_name = "NUMBER", value_parser = finite)]
    presence_penalty: Option<f64>,

    /// Penalise a token that is in the prompt or the output
    #[arg(long, value_name = "NUMBER", value_parser = finite)]
    repetition_penalty: Option<f64>,

    /// Ask for this many logprobs with each token of a completion
    #[arg(long, value_name = "COUNT")]
    logprobs: Option<u8>,

    /// A JSON object of more fields for each request
    #[arg(long, alias = "extra-request-body", value_name = "JSON", value_parser = Unquoted(object))]
    extra_body: Option<Map<String, Value>>,
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("give a number, such as 0.7")
}

impl SamplingArgs {
    pub(super) fn body(&self, dataset: &Dataset, target: &Target) -> Map<String, Value> {
        let ignores_eos = self.ignore_eos || matches!(dataset, Dataset::Random { .. });
        let fields = [
            ("ignore_eos", json!(ignores_eos.then_some(true))),
            ("temperature", json!(self.temperature)),
            ("top_p", json!(self.top_p)),
            ("top_k", json!(self.top_k)),
            ("min_p", json!(self.min_p)),
            ("frequency_penalty", json!(self.frequency_penalty)),
            ("presence_penalty", json!(self.presence_penalty)),
            ("repetition_penalty", json!(self.repetition_penalty)),
            ("logprobs", json!(self.logprobs.filter(|_| !target.is_chat()))),
        ];
        let given = fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name.into(), value));
        given.chain(self.extra_body.clone().unwrap_or_default()).collect()
    }
}
