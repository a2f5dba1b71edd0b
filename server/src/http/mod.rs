//! The HTTP server. A request passes the `middleware`, an `api` translates it to the one `request` type on a
//! blocking thread, and `reply` submits it and streams the engine's updates back through the same API.

mod api;
mod body;
mod error;
mod metrics;
pub(crate) mod middleware;
mod model;
mod openapi;
mod profile;
mod reply;
mod request;
mod status;

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use utoipa_axum::router::OpenApiRouter;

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
    api::routes().merge(profile::routes()).merge(status::routes())
}

pub(crate) fn router(service: Arc<Service>, guards: &middleware::Guards) -> Router {
    let router = if guards.hides_description { routes().into() } else { openapi::with_description(routes()) };
    let router = router
        .fallback(unknown_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(axum::extract::DefaultBodyLimit::max(body::MAX_BYTES));
    guards
        .around(router)
        .layer(axum::middleware::from_fn(middleware::request_id::echo_and_log))
        .with_state(service)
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
