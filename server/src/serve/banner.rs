//! The few lines that start-up prints.

use std::io::Write;
use std::net::SocketAddr;
use std::time::Duration;

use everyarch_engine::{EngineInfo, KvFormat};

use crate::http::Model;

pub(super) struct Banner<'a> {
    pub(super) model: &'a Model,
    /// Why this device was taken.
    pub(super) reason: &'a str,
    pub(super) address: SocketAddr,
    pub(super) needs_key: bool,
    pub(super) took: Duration,
}

impl Banner<'_> {
    pub(super) fn print(&self) {
        let (model, info) = (self.model, self.model.engine.info());
        let device = &info.device;
        let mut formats = vec![info.dtype.to_string()];
        formats.extend(info.quantization.iter().map(|quantization| format!("{quantization} weights")));
        formats.extend((info.kv_format == KvFormat::Int8).then(|| "int8 KV cache".into()));
        let mut lines = vec![
            format!("model    {} ({})", model.name(), formats.join(", ")),
            format!(
                "device   {} ({}; {}), {} kernels",
                device.name,
                device.backend,
                device.detail,
                model.kernels()
            ),
            format!("why      {}", self.reason),
        ];
        if info.ranks > 1 {
            let route = info.collectives.as_ref().map(|route| format!(", collectives: {route}"));
            lines.push(format!("ranks    {}{}", info.ranks, route.unwrap_or_default()));
        }
        lines.extend([memory(info)].into_iter().chain(state(info)).chain([limits(info)]));
        if let Err(error) = model.tokenizer("prompt").and(model.template()) {
            lines.push(format!("note     {}", error.message()));
        }
        let reach = match (self.address.ip().is_loopback(), self.needs_key) {
            (true, false) => "--host 0.0.0.0 accepts other machines",
            (true, true) => "needs the API key; --host 0.0.0.0 accepts other machines",
            (false, true) => "needs the API key",
            (false, false) => "no API key is required; --api-key sets one",
        };
        lines.push(format!(
            "ready    http://{} after {:.1} s ({reach})",
            self.address,
            self.took.as_secs_f64()
        ));
        // A closed standard output is no reason not to serve.
        let _ = writeln!(std::io::stdout(), "{}", lines.join("\n"));
    }
}

fn memory(info: &EngineInfo) -> String {
    let each = if info.ranks > 1 { " on each rank" } else { "" };
    format!(
        "memory   {} weights, up to {} KV cache ({} tokens), {} scratch{each}",
        info.weight_bytes, info.kv_bytes, info.max_total_tokens, info.scratch_bytes
    )
}

/// Of a recurrent model.
fn state(info: &EngineInfo) -> Option<String> {
    let (pool, each) = (&info.kv_pool, if info.ranks > 1 { " on each rank" } else { "" });
    (pool.state_blocks() > 0).then(|| {
        format!(
            "state    {} for each request or snapshot{each}, as much as {} tokens of KV cache; {} fit",
            info.state_bytes,
            pool.state_tokens(),
            pool.requests(1)
        )
    })
}

fn limits(info: &EngineInfo) -> String {
    let full = info.kv_pool.requests(info.max_model_len).min(info.max_num_seqs);
    format!(
        "limits   {} tokens of context, {} concurrent requests ({full} at full context)",
        info.max_model_len, info.max_num_seqs
    )
}
