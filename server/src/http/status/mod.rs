//! The routes that describe the server.

mod health;
mod prefix_cache;

use std::sync::Arc;

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use everyarch_engine::{EngineInfo, KvFormat};
use serde_json::{Value, json};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::error::ApiError;
use super::{Model, Ready, Service, metrics};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) fn routes() -> OpenApiRouter<Arc<Service>> {
    OpenApiRouter::default()
        .routes(routes!(models))
        .routes(routes!(model))
        .routes(routes!(version))
        .routes(routes!(server_info))
        .routes(routes!(get_server_info))
        .routes(routes!(model_info))
        .routes(routes!(get_model_info))
        .routes(routes!(health::health))
        .routes(routes!(health::health_generate))
        .routes(routes!(metrics::scrape))
        .routes(routes!(prefix_cache::reset_prefix_cache))
        .routes(routes!(prefix_cache::flush_cache))
        .routes(routes!(prefix_cache::flush_cache_by_get))
}

/// The server's version.
#[utoipa::path(get, path = "/version", responses((status = OK, description = "`version`", body = Object)))]
pub(super) async fn version() -> Json<Value> {
    Json(json!({"version": VERSION}))
}

/// The names that the model is served under.
#[utoipa::path(get, path = "/v1/models", responses((status = OK, description = "A card for each", body = Object)))]
pub(super) async fn models(Ready(model): Ready) -> Json<Value> {
    let cards: Vec<_> = model.names.iter().map(|name| card(&model, name)).collect();
    Json(json!({"object": "list", "data": cards}))
}

/// One of those names.
#[utoipa::path(
    get,
    path = "/v1/models/{*name}",
    params(("name" = String, Path)),
    responses((status = OK, description = "Its card", body = Object))
)]
pub(super) async fn model(
    Ready(model): Ready,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(name) = name.map_err(|rejection| ApiError::invalid("model", rejection.body_text()))?;
    Ok(Json(card(&model, model.resolve(Some(&name))?)))
}

fn card(model: &Model, name: &str) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "everyarch",
        "root": model.root,
        "max_model_len": model.engine.info().max_model_len,
    })
}

/// The model, as SGLang describes it.
#[utoipa::path(get, path = "/model_info", responses((status = OK, description = "The model", body = Object)))]
async fn model_info(Ready(model): Ready) -> Json<Value> {
    Json(json!({
        "model_path": model.root,
        "served_model_name": model.name(),
        "tokenizer_path": model.text.tokenizer_path,
        "is_generation": true,
        "has_image_understanding": false,
        "has_audio_understanding": false,
        "preferred_sampling_params": null,
        "weight_version": "default",
    }))
}

/// SGLang's older name for `/model_info`.
#[utoipa::path(get, path = "/get_model_info", responses((status = OK, description = "The model", body = Object)))]
async fn get_model_info(ready: Ready) -> Json<Value> {
    model_info(ready).await
}

/// SGLang's older name for `/server_info`.
#[utoipa::path(get, path = "/get_server_info", responses((status = OK, description = "The server", body = Object)))]
async fn get_server_info(ready: Ready) -> Json<Value> {
    server_info(ready).await
}

/// The device, the settings in force, the load, and what limits it.
#[utoipa::path(get, path = "/server_info", responses((status = OK, description = "The server", body = Object)))]
pub(super) async fn server_info(Ready(model): Ready) -> Json<Value> {
    let (info, stats) = (model.engine.info(), model.engine.stats());
    let options = &info.options;
    Json(json!({
        "version": VERSION,
        "model_path": model.root,
        "served_model_name": model.name(),
        "backend": info.device.backend,
        "kernels": model.kernels(),
        "device": info.device.name,
        "device_detail": info.device.detail,
        "tensor_parallel_size": info.ranks,
        "collectives": info.collectives,
        "dtype": info.dtype.to_string(),
        "quantization": info.quantization,
        "kv_cache_dtype": kv_cache_dtype(info),
        "vocab_size": info.vocabulary,
        "max_model_len": info.max_model_len,
        "max_num_seqs": info.max_num_seqs,
        "max_num_batched_tokens": info.max_batched_tokens,
        "max_total_tokens": info.max_total_tokens,
        // SGLang's name, which its benchmarks read.
        "max_total_num_tokens": info.max_total_tokens,
        "gpu_memory_utilization": options.memory_share,
        "itl_target_ms": options.itl_target.map(|target| target.as_secs_f64() * 1e3),
        "enable_prefix_caching": options.prefix_cache,
        "deterministic": options.batch_invariant,
        "enforce_eager": !options.graphs,
        "disable_custom_all_reduce": !options.custom_all_reduce,
        "max_queued_requests": options.max_queued,
        "step_timeout_s": options.step_timeout.as_secs_f64(),
        "memory": {
            "weight_bytes": info.weight_bytes.0,
            "kv_bytes": info.kv_bytes.0,
            "state_bytes": info.state_bytes.0,
            "scratch_bytes": info.scratch_bytes.0,
        },
        "load": {
            "running": stats.running,
            "waiting": stats.waiting,
            "kv_tokens": stats.kv_tokens,
            "idle_cached_tokens": stats.idle_cached_tokens,
        },
        "limit": model.monitor.bottleneck(&model.engine),
        "floors": model.monitor.floors(),
        "totals": {
            "steps": stats.steps,
            "prompt_tokens": stats.prompt_tokens,
            "cached_tokens": stats.prefix_hits,
            "generated_tokens": stats.generated_tokens,
            "preemptions": stats.preemptions,
        },
    }))
}

pub(super) fn kv_cache_dtype(info: &EngineInfo) -> String {
    match info.kv_format {
        KvFormat::Model => info.dtype.to_string(),
        KvFormat::Int8 => "int8".into(),
    }
}
