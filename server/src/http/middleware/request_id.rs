//! `x-request-id`, and the log's line for each request.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, Method, Uri};
use axum::middleware::Next;
use axum::response::Response;

use crate::http::error::excerpt;

pub(crate) const HEADER: HeaderName = HeaderName::from_static("x-request-id");
/// A longer id is replaced by one of ours.
const MAX_BYTES: usize = 256;
/// The status that nginx logs for a request that got no answer.
const CLIENT_LEFT: u16 = 499;

/// 128 bits that differ from call to call, in hex. They name things and guard nothing.
pub(crate) fn unique() -> String {
    let keys = RandomState::new();
    format!("{:016x}{:016x}", keys.hash_one(0), keys.hash_one(1))
}

pub(crate) async fn echo_and_log(request: Request, next: Next) -> Response {
    let given = request.headers().get(HEADER).filter(|id| (1..=MAX_BYTES).contains(&id.len())).cloned();
    let mut entry = Entry {
        id: given.unwrap_or_else(|| HeaderValue::try_from(unique()).expect("hex digits suit a header")),
        method: request.method().clone(),
        uri: request.uri().clone(),
        started: Instant::now(),
        status: CLIENT_LEFT,
    };
    let mut response = next.run(request).await;
    entry.status = response.status().as_u16();
    response.headers_mut().insert(HEADER, entry.id.clone());
    response
}

/// Logged when it is dropped, as it also is if the client leaves before its answer.
struct Entry {
    id: HeaderValue,
    method: Method,
    uri: Uri,
    started: Instant,
    status: u16,
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Self { id, method, uri, started, status } = &*self;
        let (path, millis) = (excerpt(uri.path()), started.elapsed().as_millis());
        // What the caller wrote is quoted and escaped, so that it cannot pose as a line of ours.
        let line = format_args!("{} {path:?} {status} {millis} ms id={id:?}", excerpt(method.as_str()));
        // Probes would drown the rest.
        if method == Method::GET && (*status < 300 || path == "/health") {
            tracing::debug!("{line}");
        } else {
            tracing::info!("{line}");
        }
    }
}
