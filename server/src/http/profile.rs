//! `/start_profile` and `/stop_profile`: a trace of steps and ops, written for Perfetto.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use axum::Json;
use axum::http::StatusCode;
use everyarch_backend_api::STEPS_IN_FLIGHT;
use everyarch_engine::cost::OpGroups;
use everyarch_engine::{Engine, Tracing};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::error::ApiError;
use super::{Ready, Service, blocking};

const FOLDER_VARIABLE: &str = "VLLM_TORCH_PROFILER_DIR";

/// The trace that is being recorded, if one is.
#[derive(Default)]
pub(super) struct Profiler(Mutex<Option<Tracing>>);

impl Profiler {
    fn replace(&self, tracing: Option<Tracing>) -> Option<Tracing> {
        std::mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), tracing)
    }
}

#[derive(Serialize, ToSchema)]
struct ProfileStarted {
    /// Recording ends by itself after this many steps.
    max_steps: usize,
}

#[derive(Serialize, ToSchema)]
struct ProfileWritten {
    /// The trace, on the server's machine.
    path: String,
    steps: usize,
    /// Whether recording had ended at `max_steps`.
    truncated: bool,
    ops: Vec<OpTime>,
}

/// The ops of one shape, summed over all steps.
#[derive(Serialize, ToSchema)]
struct OpTime {
    name: String,
    microseconds: f64,
}

pub(super) fn routes() -> OpenApiRouter<Arc<Service>> {
    OpenApiRouter::default().routes(routes!(start_profile)).routes(routes!(stop_profile))
}

/// Only the operator chooses where files go, so a request's own `output_dir` is ignored.
fn folder() -> Result<PathBuf, ApiError> {
    let chosen = std::env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty());
    let folder = chosen.map_or_else(std::env::temp_dir, PathBuf::from);
    let made = std::fs::create_dir_all(&folder).and_then(|()| std::path::absolute(&folder));
    made.map_err(|error| unwritable(&folder, &error))
}

fn unwritable(path: &std::path::Path, error: &std::io::Error) -> ApiError {
    let path = path.display();
    ApiError::internal(format!(
        "cannot write {path}: {error}; start the server with another {FOLDER_VARIABLE}"
    ))
}

/// Start recording steps and their ops, in place of any recording under way
#[utoipa::path(method(get, post), path = "/start_profile", responses((status = OK, description = "Recording", body = ProfileStarted)))]
async fn start_profile(Ready(model): Ready) -> Result<Json<ProfileStarted>, ApiError> {
    blocking(move || {
        folder()?;
        let max_steps = OpGroups::new(&model.engine.programs()[0]).max_steps();
        model.profiler.replace(Some(model.engine.trace(max_steps)));
        Ok(Json(ProfileStarted { max_steps }))
    })
    .await
}

/// Stop recording, and write a trace that Perfetto opens
#[utoipa::path(method(get, post), path = "/stop_profile", responses((status = OK, description = "Written", body = ProfileWritten)))]
async fn stop_profile(Ready(model): Ready) -> Result<Json<ProfileWritten>, ApiError> {
    let message = "no profile is being recorded; call /start_profile first";
    let tracing =
        model.profiler.replace(None).ok_or_else(|| ApiError::new(StatusCode::BAD_REQUEST, message))?;
    blocking(move || write(&model.engine, tracing).map(Json)).await
}

fn write(engine: &Engine, tracing: Tracing) -> Result<ProfileWritten, ApiError> {
    let (mut steps, groups) = (tracing.finish().steps, OpGroups::new(&engine.programs()[0]));
    let truncated = steps.len() == groups.max_steps();
    // These were in flight when recording began, so their ops were not timed.
    steps.drain(..steps.iter().take(STEPS_IN_FLIGHT).take_while(|step| step.ops.is_empty()).count());
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    let path = folder()?.join(format!("everyarch-{}-{now}.trace.json", std::process::id()));
    let mut trace = Vec::new();
    groups
        .write_trace(&steps, &engine.info().device.name, &mut trace)
        .and_then(|()| everyarch_atomic_file::write(&path, &trace))
        .map_err(|error| unwritable(&path, &error))?;
    tracing::info!("wrote a trace of {} steps to {}; ui.perfetto.dev opens it", steps.len(), path.display());
    let op = |((name, _), microseconds): ((&str, _), _)| OpTime { name: name.into(), microseconds };
    Ok(ProfileWritten {
        path: path.display().to_string(),
        steps: steps.len(),
        truncated,
        ops: groups.iter().zip(groups.microseconds(&steps)).map(op).collect(),
    })
}
