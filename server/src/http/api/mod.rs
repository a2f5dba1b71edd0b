//! The APIs that clients speak. Each translates its body to a [`GenerationRequest`](super::request::GenerationRequest),
//! and the pieces of the reply to its own JSON.

mod logprobs;
mod openai;
mod sglang;
pub(super) mod tokenize;

use std::sync::Arc;

use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Service;

pub(super) fn routes() -> OpenApiRouter<Arc<Service>> {
    OpenApiRouter::default()
        .routes(routes!(openai::completions::handle))
        .routes(routes!(openai::chat::handle))
        .routes(routes!(sglang::handle))
        .routes(routes!(tokenize::tokenize))
        .routes(routes!(tokenize::detokenize))
}
