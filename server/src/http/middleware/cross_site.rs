//! Refuses what web pages of other sites send. CORS only keeps a page from reading the reply: a form, an
//! image or a `text/plain` POST is sent with no preflight, and would be carried out.

use std::str::FromStr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{ACCEPT_LANGUAGE, AUTHORIZATION, HOST, ORIGIN, USER_AGENT};
use axum::http::{HeaderValue, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::Response;

use super::host;
use super::key::Keys;
use crate::http::error::{ApiError, excerpt};

/// SGLang's routes that change something even on a `GET`.
const ACTING_ROUTES: [&str; 3] = ["/flush_cache", "/start_profile", "/stop_profile"];

pub(super) struct Sites {
    /// Those of `--allowed-origins`.
    pub(super) origins: Vec<HeaderValue>,
    pub(super) keys: Option<Arc<Keys>>,
}

impl Sites {
    fn admit(&self, request: &Request) -> bool {
        let headers = request.headers();
        let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        // Browsers never add a key by themselves. So this is a client that has one, as behind a gateway
        // that answers preflights itself.
        if self.keys.as_ref().zip(headers.get(AUTHORIZATION)).is_some_and(|(keys, given)| keys.admit(given)) {
            return true;
        }
        let is_acting_get = request.method().is_safe() && ACTING_ROUTES.contains(&request.uri().path());
        match (text(ORIGIN.as_str()), text("sec-fetch-site")) {
            (_, Some("same-origin" | "none")) => true,
            (Some(origin), _) if self.origins.iter().any(|allowed| allowed == origin) => true,
            // Some apps send what a sandboxed frame does, but a frame needs a preflight to add this header.
            (Some("null"), _) => {
                text(AUTHORIZATION.as_str()).is_some_and(|value| value.starts_with("Bearer"))
            }
            (Some(origin), site) => {
                // Over plain HTTP, browsers send `Sec-Fetch-*` only to loopback.
                let is_own =
                    origin.split_once("://").is_some_and(|(_, own)| Some(own) == text(HOST.as_str()));
                is_on_this_machine(origin) || (is_own && site.is_none())
            }
            // In this mode a page always sends its origin. Electron's apps may not.
            (None, Some(_)) => text("sec-fetch-mode") == Some("cors") && !is_acting_get,
            (None, None) => {
                // PowerShell calls itself Mozilla too, but has no language.
                let is_browser = text(USER_AGENT.as_str()).is_some_and(|agent| agent.starts_with("Mozilla/"))
                    && headers.contains_key(ACCEPT_LANGUAGE);
                !(is_browser && is_acting_get)
            }
        }
    }
}

/// Whether an origin is an app's or an extension's own scheme, or a page that is served from loopback,
/// as Tauri's are on Windows.
fn is_on_this_machine(origin: &str) -> bool {
    let origin = origin.to_ascii_lowercase();
    let Some((scheme, _)) = origin.split_once("://") else { return false };
    let is_loopback = |host: &str| {
        host.rsplit('.').next() == Some("localhost") || host::address(host).is_some_and(|ip| ip.is_loopback())
    };
    !matches!(scheme, "http" | "https")
        || Uri::from_str(&origin).is_ok_and(|uri| uri.host().is_some_and(is_loopback))
}

pub(super) async fn check(
    State(sites): State<Arc<Sites>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if sites.admit(&request) {
        return Ok(next.run(request).await);
    }
    let page = match request.headers().get(ORIGIN) {
        Some(origin) => format!("the web page at {:?}", excerpt(&String::from_utf8_lossy(origin.as_bytes()))),
        None => "a link or an image of a web page".into(),
    };
    let message =
        format!("{page} may not call this server; pages that --allowed-origins names may fetch from it");
    Err(ApiError::new(StatusCode::FORBIDDEN, message).code("origin_not_allowed"))
}
