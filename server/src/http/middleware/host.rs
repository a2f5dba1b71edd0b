//! `--allowed-hosts`. A web page can point its own name at this machine (DNS rebinding), and the browser
//! then lets it read the replies. Only the `Host` header gives it away.

use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::anyhow;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::HOST;
use axum::http::uri::Authority;
use axum::middleware::Next;
use axum::response::Response;

use super::list;
use crate::http::error::{ApiError, excerpt};

/// Domains that the public DNS never answers for. Docker's and Podman's names for the host end in `.internal`.
const LOCAL_DOMAINS: [&str; 5] = [".localhost", ".localdomain", ".local", ".internal", ".home.arpa"];

/// The names that are allowed besides local ones. One that starts with a dot stands for all that end so.
pub(super) struct Hosts(Vec<String>);

impl Hosts {
    /// `None` if any name will do. `listening` is the value of `--host`.
    pub(super) fn new(flag: &[String], listening: &str) -> anyhow::Result<Option<Self>> {
        let pattern = |text: &str| match text.strip_prefix("*.").or(text.strip_prefix('.')) {
            Some(domain) => Some(format!(".{}", name(domain)?)),
            None => name(text),
        };
        let names = list::parse(flag, pattern).map_err(|value| {
            anyhow!(
                "--allowed-hosts cannot take {value:?}\n  \
                 help: give names with no scheme or path, such as llm.example.com,*.example.org, or '*' for all"
            )
        })?;
        Ok(names.map(|names| Self(names.into_iter().chain(name(listening)).collect())))
    }

    fn admit(&self, name: &str) -> bool {
        let mut known = self.0.iter().map(String::as_str).chain(LOCAL_DOMAINS);
        !name.contains('.')
            || address(name).is_some()
            || known.any(|known| if known.starts_with('.') { name.ends_with(known) } else { name == known })
    }
}

/// The host of `host[:port]`, in lower case and with no final dot.
fn name(authority: &str) -> Option<String> {
    let authority = Authority::from_str(authority).ok().filter(|_| !authority.contains(['*', '@']))?;
    Some(authority.host().trim_end_matches('.').to_ascii_lowercase())
}

pub(super) fn address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

/// A request with no `Host`, or an empty one, is a load balancer's probe, never a browser's.
pub(super) async fn check(
    State(hosts): State<Arc<Hosts>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    for host in request.headers().get_all(HOST).iter().filter(|host| !host.is_empty()) {
        let host = String::from_utf8_lossy(host.as_bytes());
        if !name(&host).is_some_and(|name| hosts.admit(&name)) {
            let message = format!(
                "this server does not answer to the host {:?}; if a proxy or a tunnel gives it that name, \
                 add the name to --allowed-hosts",
                excerpt(&host)
            );
            return Err(ApiError::new(StatusCode::FORBIDDEN, message).code("host_not_allowed"));
        }
    }
    Ok(next.run(request).await)
}
