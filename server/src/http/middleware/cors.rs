//! Which web pages may call the server, in vLLM's flags. By default none may.

use std::str::FromStr;

use anyhow::{anyhow, ensure};
use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderName, HeaderValue, Method, Uri};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

#[derive(Default, clap::Args)]
#[group(id = "cors")]
pub(super) struct Args {
    /// Web pages that may call the server (CORS), as '["https://example.com"]' or '["*"]'
    #[arg(long, value_name = "LIST", help_heading = "HTTP")]
    allowed_origins: Vec<String>,

    #[arg(long, hide = true)]
    allowed_methods: Vec<String>,

    #[arg(long, hide = true)]
    allowed_headers: Vec<String>,

    #[arg(long, hide = true)]
    allow_credentials: bool,
}

impl Args {
    /// `None` if every page may call.
    pub(super) fn origins(&self) -> anyhow::Result<Option<Vec<HeaderValue>>> {
        match &self.allowed_origins[..] {
            [] => Ok(Some(Vec::new())),
            values => list("--allowed-origins", values, origin),
        }
    }

    pub(super) fn layer(&self) -> anyhow::Result<Option<CorsLayer>> {
        let methods = list("--allowed-methods", &self.allowed_methods, |name| {
            Method::from_str(&name.to_ascii_uppercase()).ok()
        })?;
        let headers =
            list("--allowed-headers", &self.allowed_headers, |name| HeaderName::from_str(name).ok())?;
        if self.allowed_origins.is_empty() {
            ensure!(
                !self.allow_credentials && self.allowed_methods.is_empty() && self.allowed_headers.is_empty(),
                "CORS is off until origins are named\n  \
                 help: add --allowed-origins '[\"https://example.com\"]', or '[\"*\"]' for every web page"
            );
            return Ok(None);
        }
        // Browsers take `*` literally beside credentials, and never let it stand for `Authorization`.
        let origins = match self.origins()? {
            Some(origins) => AllowOrigin::list(origins),
            None if self.allow_credentials => AllowOrigin::mirror_request(),
            None => AllowOrigin::any(),
        };
        let layer = CorsLayer::new()
            .allow_origin(origins)
            .allow_methods(methods.map_or_else(AllowMethods::mirror_request, AllowMethods::list))
            .allow_headers(headers.map_or_else(AllowHeaders::mirror_request, AllowHeaders::list))
            .allow_credentials(self.allow_credentials)
            .expose_headers([super::request_id::HEADER, RETRY_AFTER]);
        Ok(Some(layer))
    }
}

/// A flag's items, or `None` if it allows everything, as it does if it is left out.
fn list<T>(flag: &str, values: &[String], parse: fn(&str) -> Option<T>) -> anyhow::Result<Option<Vec<T>>> {
    if values.is_empty() {
        return Ok(None);
    }
    super::list::parse(values, parse).map_err(|value| {
        anyhow!(
            "{flag} cannot take {value:?}\n  help: give a list such as --allowed-origins \
             '[\"https://example.com\"]', --allowed-methods '[\"POST\"]' or --allowed-headers '[\"*\"]'"
        )
    })
}

/// An origin as a browser writes it: in lower case, with no path and no default port.
fn origin(text: &str) -> Option<HeaderValue> {
    // That of a page that was opened from a file.
    if text == "null" {
        return Some(HeaderValue::from_static("null"));
    }
    let uri = Uri::from_str(&text.to_ascii_lowercase()).ok().filter(|uri| uri.path() == "/")?;
    let (scheme, host) = (uri.scheme_str()?, uri.host().filter(|host| !host.contains('*'))?);
    let port = uri.port_u16().filter(|&port| !matches!((scheme, port), ("http", 80) | ("https", 443)));
    let port = port.map_or(String::new(), |port| format!(":{port}"));
    HeaderValue::try_from(format!("{scheme}://{host}{port}")).ok()
}
