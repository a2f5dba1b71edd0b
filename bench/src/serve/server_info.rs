//! What the server says of itself around a run. It need say nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use everyarch_backend_api::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::client::Client;
use super::invalid;
use super::metrics::{Latency, Metrics};
use super::traffic::Traffic;
use crate::untrusted::printable;

/// Parts of `/server_info` that change as it runs.
const VOLATILE: [&str; 6] = ["load", "totals", "limit", "floors", "internal_states", "uptime_seconds"];
const POLL: Duration = Duration::from_millis(500);
/// A peer may take minutes to write its trace.
const PROFILE_TIMEOUT: Duration = Duration::from_secs(600);

/// The server's own account.
#[derive(Default)]
pub(super) struct ServerInfo {
    pub(super) settings: Map<String, Value>,
    formula: FloorFormula,
    /// The limit that it named most often, in its own words.
    pub(super) limit: Option<Bottleneck>,
    /// The share of prompt tokens that its prefix cache served, by its `/metrics`.
    pub(super) cached_share: Option<f64>,
    /// The reply to `/stop_profile`.
    pub(super) profile: Option<Value>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Bottleneck {
    kind: String,
    message: String,
}

impl Bottleneck {
    pub(super) fn sentence(&self) -> String {
        let name = printable(&self.kind).replace("kv", "KV").replace('_', " ");
        format!("The server's bottleneck for most of the run ({name}): {}.", self.message)
    }
}

/// What the hardware needs for one request that runs alone.
#[derive(Default, Deserialize)]
struct FloorFormula {
    source: Option<String>,
    token_ms: Option<f64>,
    token_ms_per_context_token: Option<f64>,
    prompt_ms_per_token: Option<f64>,
    prompt_ms_per_token_squared: Option<f64>,
    sliding_window: Option<f64>,
    token_ms_per_window_token: Option<f64>,
    prompt_ms_per_window_token_squared: Option<f64>,
}

/// The mean over a run's requests of the least that each could take alone.
#[derive(Serialize)]
pub(super) struct Floors {
    source: Option<String>,
    ttft_ms: Option<f64>,
    tpot_ms: Option<f64>,
}

impl Floors {
    pub(super) fn of(&self, latency: Latency) -> Option<f64> {
        match latency {
            Latency::Ttft => self.ttft_ms,
            Latency::Tpot => self.tpot_ms,
            Latency::Itl | Latency::E2el => None,
        }
    }

    /// What they are, if there are any.
    pub(super) fn note(&self, metrics: &Metrics) -> Option<String> {
        let source = self.source.as_ref().filter(|_| self.ttft_ms.or(self.tpot_ms).is_some())?;
        let is_beaten = |latency| {
            self.of(latency).zip(metrics.samples(latency)).is_some_and(|(floor, times)| times.mean() < floor)
        };
        let doubt = if Latency::ALL.into_iter().any(is_beaten) {
            " This run beat one, so those rates are too low (the device may have been busy), or a cache helped."
        } else {
            ""
        };
        Some(format!(
            "A floor is the least mean time that these requests could take at batch size 1, at the device's {source} rates.{doubt}"
        ))
    }
}

impl ServerInfo {
    pub(super) fn floors(&self, traffic: &Traffic) -> Floors {
        let (formula, count) = (&self.formula, traffic.done().count());
        let mean = |floor: &dyn Fn(f64, f64) -> Option<f64>| {
            let floors =
                traffic.done().map(|done| floor(done.input_tokens() as f64, done.output_tokens() as f64));
            floors.sum::<Option<f64>>().filter(|_| count > 0).map(|sum| sum / count as f64)
        };
        let window = formula.sliding_window.unwrap_or(0.0);
        Floors {
            source: formula.source.as_deref().map(printable),
            ttft_ms: mean(&|n, _| {
                let in_window = n * n - (n - window).max(0.0).powi(2);
                let windowed = formula.prompt_ms_per_window_token_squared.unwrap_or(0.0) * in_window;
                Some(
                    formula.prompt_ms_per_token? * n
                        + formula.prompt_ms_per_token_squared? * n * n
                        + windowed,
                )
            }),
            tpot_ms: mean(&|n, out| {
                let context = n + out / 2.0;
                let windowed = formula.token_ms_per_window_token.unwrap_or(0.0) * context.min(window);
                Some(formula.token_ms? + formula.token_ms_per_context_token? * context + windowed)
            }),
        }
    }
}

pub(super) struct Observer {
    client: Client,
    server: ServerInfo,
    cache_before: Option<[f64; 2]>,
    profile: bool,
    polling: Option<JoinHandle<()>>,
    limits: mpsc::UnboundedReceiver<Bottleneck>,
}

impl Observer {
    pub(super) async fn start(client: Client, profile: bool) -> Result<Self> {
        let mut settings = object(&client, "/server_info").await;
        if !settings.contains_key("version") {
            settings.extend(object(&client, "/version").await);
        }
        let formula = settings
            .get("floors")
            .and_then(|floors| FloorFormula::deserialize(floors).ok())
            .unwrap_or_default();
        let names_its_limit = settings.contains_key("limit");
        settings.retain(|name, _| !VOLATILE.contains(&name.as_str()));
        // SGLang lists its API key among its settings.
        client.secrets.remove_from(&mut settings);
        let cache_before = cache_counters(&client).await;
        if profile {
            client.post("/start_profile", PROFILE_TIMEOUT).await.map_err(|cause| {
                invalid(format!("the server did not start a profile: {cause}"))
                    .help("turn its profiler on, or leave --profile out")
            })?;
        }
        let (sender, limits) = mpsc::unbounded_channel();
        // A peer would only be disturbed.
        let polling = names_its_limit.then(|| tokio::spawn(poll(client.clone(), sender)));
        let server = ServerInfo { settings, formula, ..ServerInfo::default() };
        Ok(Self { client, server, cache_before, profile, polling, limits })
    }

    /// Another Ctrl-C gives up on a server that does not answer.
    pub(super) async fn finish(mut self) -> ServerInfo {
        self.polling.iter().for_each(JoinHandle::abort);
        let mut by_kind = BTreeMap::<_, Vec<_>>::new();
        while let Ok(limit) = self.limits.try_recv() {
            by_kind.entry(limit.kind.clone()).or_default().push(limit);
        }
        self.server.limit =
            by_kind.into_values().max_by_key(Vec::len).map(|mut seen| seen.swap_remove(seen.len() / 2));
        tokio::select! {
            () = self.ask_again() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        self.server
    }

    async fn ask_again(&mut self) {
        if self.profile {
            match self.client.post("/stop_profile", PROFILE_TIMEOUT).await {
                Ok(reply) => self.server.profile = serde_json::from_str(&reply).ok(),
                Err(cause) => tracing::warn!("the server did not stop its profile: {cause}"),
            }
        }
        if let Some([hits, queries]) = self.cache_before {
            let after = cache_counters(&self.client).await.filter(|after| after[1] > queries);
            self.server.cached_share = after.map(|after| (after[0] - hits) / (after[1] - queries));
        }
    }
}

async fn object(client: &Client, route: &str) -> Map<String, Value> {
    client.get(route).await.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
}

async fn poll(client: Client, limits: mpsc::UnboundedSender<Bottleneck>) {
    loop {
        tokio::time::sleep(POLL).await;
        let limit = object(&client, "/server_info").await.remove("limit").map(Bottleneck::deserialize);
        if let Some(Bottleneck { kind, message }) =
            limit.and_then(|limit| limit.ok()).filter(|l| l.kind != "idle")
        {
            let _ = limits.send(Bottleneck { kind, message: printable(&message) });
        }
    }
}

/// Tokens that the prefix cache served, and that it was asked for, summed over all labels.
async fn cache_counters(client: &Client) -> Option<[f64; 2]> {
    let metrics = client.get("/metrics").await?;
    let total = |name: &str| {
        let series =
            metrics.lines().filter_map(|line| line.strip_prefix(name)).filter(|s| s.starts_with(['{', ' ']));
        let value = |series: &str| series.rsplit('}').next()?.split_whitespace().next()?.parse::<f64>().ok();
        series.filter_map(value).reduce(|sum, value| sum + value)
    };
    Some([total("vllm:prefix_cache_hits_total")?, total("vllm:prefix_cache_queries_total")?])
}
