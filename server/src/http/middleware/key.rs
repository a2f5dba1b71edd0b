//! `--api-key`.

use std::sync::Arc;

use anyhow::ensure;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::http::error::ApiError;

/// What probes and scrapers read.
const OPEN_ROUTES: [&str; 2] = ["/health", "/metrics"];

/// The keys' digests. They are of one length, so the time of a comparison does not tell a key's.
pub(super) struct Keys(Vec<[u8; 32]>);

impl Keys {
    /// The flag's keys, or else the variable's. A variable that is empty was meant to hold one.
    pub(super) fn new(flag: &[String]) -> anyhow::Result<Option<Self>> {
        let variable = std::env::var_os("VLLM_API_KEY");
        let keys: Vec<_> = match flag {
            [] => variable.iter().map(|key| key.as_encoded_bytes()).collect(),
            _ => flag.iter().map(String::as_bytes).collect(),
        };
        ensure!(
            keys.iter().all(|key| !key.trim_ascii().is_empty()),
            "{} is blank\n  help: give it a secret; to serve without a key, leave --api-key out and unset VLLM_API_KEY",
            if flag.is_empty() { "VLLM_API_KEY" } else { "--api-key" }
        );
        Ok((!keys.is_empty()).then(|| Self(keys.into_iter().map(digest).collect())))
    }

    pub(super) fn admit(&self, authorization: &HeaderValue) -> bool {
        const SCHEME: &[u8] = b"bearer ";
        let Some((scheme, key)) = authorization.as_bytes().split_at_checked(SCHEME.len()) else {
            return false;
        };
        let given = digest(key);
        let known = self.0.iter().fold(Choice::from(0), |known, key| known | key[..].ct_eq(&given));
        scheme.eq_ignore_ascii_case(SCHEME) && known.into()
    }
}

/// A secret that was read from a file often ends in a newline, which no header can carry.
fn digest(key: &[u8]) -> [u8; 32] {
    Sha256::digest(key.trim_ascii()).into()
}

pub(super) async fn check(State(keys): State<Arc<Keys>>, request: Request, next: Next) -> Response {
    let is_open = request.method().is_safe() && OPEN_ROUTES.contains(&request.uri().path());
    let authorization = request.headers().get(AUTHORIZATION);
    if is_open || authorization.is_some_and(|value| keys.admit(value)) {
        return next.run(request).await;
    }
    let fault = if authorization.is_some() { "the API key is wrong" } else { "an API key is required" };
    let message = format!("{fault}; send the server's --api-key in the header Authorization: Bearer KEY");
    let error = ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key");
    ([(WWW_AUTHENTICATE, "Bearer")], error).into_response()
}
