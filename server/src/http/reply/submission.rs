//! From a request's prompts and settings to choices that the engine runs.

use std::sync::Arc;

use everyarch_engine::RequestError;

use super::choice::Choice;
use crate::http::error::ApiError;
use crate::http::request::Job;
use crate::http::request::sampling::Settings;
use crate::http::{Model, blocking_if};

/// More tokens than this, over all choices, are copied and hashed off the async threads.
const LARGE_SUBMISSION: usize = 4096;

/// Submits every job's choices, or none if any is refused. There is at least one job.
pub(crate) async fn submit(model: Arc<Model>, mut jobs: Vec<Job>) -> Result<Vec<Choice>, ApiError> {
    for Job { settings, .. } in &mut jobs {
        if let Some(structure) = settings.structure.take() {
            settings.request.grammar = Some(structure.grammar(&model, settings.thinking).await?);
        }
    }
    let tokens: usize = jobs.iter().map(|job| job.prompt.tokens.len() * job.settings.n).sum();
    blocking_if(tokens > LARGE_SUBMISSION, move || {
        let context = model.engine.info().max_model_len;
        let requests = jobs.iter().flat_map(|job| job.settings.requests(&job.prompt.tokens, context));
        let generations = model.engine.submit_all(requests);
        let mut generations = generations.map_err(|error| refusal(error, &jobs[0].settings))?.into_iter();
        let mut choices = Vec::new();
        for Job { prompt, settings } in jobs {
            let prompt = Arc::new(prompt);
            for generation in generations.by_ref().take(settings.n) {
                choices.push(Choice::new(choices.len(), generation, &prompt, &model, &settings));
            }
        }
        Ok(choices)
    })
    .await
}

/// The engine's refusal, in the names that the request used.
fn refusal(error: RequestError, settings: &Settings) -> ApiError {
    if let Some(wait) = error.retry_after {
        return ApiError::busy(error.message, wait);
    }
    let param = settings.name_of(error.field);
    let message = match error.field {
        "prompt" => error.message,
        field => error.message.replace(field, param),
    };
    let overflows = message.contains("maximum context length");
    let error = ApiError::invalid(param, message);
    if overflows { error.code("context_length_exceeded") } else { error }
}
