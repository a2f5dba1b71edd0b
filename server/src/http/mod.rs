//! The HTTP API. A handler reads its body, checks it and tokenizes on a blocking thread, submits
//! the engine's requests, and turns their updates into its route's shape.

mod backlog;
mod body;
mod chat;
mod choice;
mod completions;
mod constraint;
mod error;
mod explain;
mod generate;
mod grammars;
pub(crate) mod guard;
mod logprobs;
mod messages;
mod metrics;
mod model;
mod openai;
mod openapi;
mod profile;
mod prompt;
mod reply;
mod request_id;
mod sampling;
mod splitter;
mod status;
mod submission;
mod thinking;
mod tokenize;
mod tools;
mod unsupported;
mod usage;

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::error::ApiError;
pub(crate) use self::model::Model;

/// What the handlers share. The port is open before there is a model.
#[derive(Default)]
pub(crate) struct Service {
    model: OnceLock<Arc<Model>>,
}

impl Service {
    /// Starts answering with `model`.
    pub(crate) fn open(&self, model: Model) -> &Model {
        self.model.get_or_init(|| Arc::new(model))
    }
}

/// Every route. Each handler's `utoipa::path` gives its method and path, and its part of `/openapi.json`.
fn routes() -> OpenApiRouter<Arc<Service>> {
    OpenApiRouter::default()
        .routes(routes!(completions::handle))
        .routes(routes!(chat::handle))
        .routes(routes!(generate::handle))
        .routes(routes!(tokenize::tokenize))
        .routes(routes!(tokenize::detokenize))
        .merge(profile::routes())
        .merge(status::routes())
}

pub(crate) fn router(service: Arc<Service>, guards: &guard::Guards) -> Router {
    let router = if guards.hides_description { routes().into() } else { openapi::with_description(routes()) };
    let router = router
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(axum::extract::DefaultBodyLimit::max(body::MAX_BYTES));
    guards.around(router).layer(axum::middleware::from_fn(request_id::echo_and_log)).with_state(service)
}

async fn unknown_route(uri: Uri) -> ApiError {
    let message = format!(
        "there is no route {}; OpenAI clients need a base URL that ends in /v1, where the routes are \
         /v1/chat/completions, /v1/completions and /v1/models",
        error::excerpt(uri.path())
    );
    ApiError::new(StatusCode::NOT_FOUND, message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let (path, method) = (error::excerpt(uri.path()), error::excerpt(method.as_str()));
    let message = format!("{path} does not take {method}; the Allow header lists what it takes");
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}

/// The model, if it is warm and its engine is well. Otherwise the answer is 503.
struct Ready(Arc<Model>);

impl FromRequestParts<Arc<Service>> for Ready {
    type Rejection = ApiError;

    async fn from_request_parts(_: &mut Parts, service: &Arc<Service>) -> Result<Self, ApiError> {
        let model = service.model.get().ok_or_else(|| ApiError::unavailable("the model is still loading"))?;
        match model.engine.failure() {
            Some(failure) => {
                Err(ApiError::unavailable(format!("the engine has stopped: {}", failure.message)))
            }
            None => Ok(Self(Arc::clone(model))),
        }
    }
}

/// Runs work that grows with a request's size where it holds up nobody's stream.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome
        .unwrap_or_else(|error| Err(ApiError::internal(format!("the request failed unexpectedly: {error}"))))
}

/// The same, but small work is done at once, since a change of thread would take longer.
async fn blocking_if<T: Send + 'static>(
    is_large: bool,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    if is_large { blocking(work).await } else { work() }
}
