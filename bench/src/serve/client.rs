//! Where the server is, and the calls to it that are not timed.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use everyarch_backend_api::Result;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{RequestBuilder, Response, Url, redirect};
use serde_json::Value;

use super::{Options, Secrets, invalid};
use crate::untrusted::printable;

/// How long a question about the server may take.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Below the 5 s after which uvicorn closes an idle connection, so that no request meets the close.
const IDLE_CONNECTION: Duration = Duration::from_secs(2);
const MAX_REPLY_BYTES: usize = 16 << 20;
const MAX_QUOTED_CHARACTERS: usize = 300;

/// A server, and the route to load.
pub struct Target {
    /// Such as `http://127.0.0.1:8000`, with or without `/v1`.
    pub base_url: String,
    /// A path that ends with `completions` or `chat/completions`.
    pub endpoint: String,
    /// Names and values to send with each request.
    pub headers: Vec<(String, String)>,
    /// Accepts any TLS certificate.
    pub insecure: bool,
}

impl Target {
    /// Whether the endpoint takes chats.
    pub fn is_chat(&self) -> bool {
        self.endpoint.trim_end_matches('/').ends_with("chat/completions")
    }

    /// The address of routes such as `/metrics`, and that of the endpoint.
    fn addresses(&self) -> (&str, String) {
        let (base, endpoint) = (self.base_url.trim_end_matches('/'), self.endpoint.trim_matches('/'));
        let root = base.strip_suffix("/v1").unwrap_or(base);
        (root, format!("{}/{endpoint}", if endpoint.starts_with("v1/") { root } else { base }))
    }

    /// The endpoint's address, without any name or password in it.
    pub(super) fn shown(&self) -> String {
        Url::parse(&self.addresses().1)
            .map_or(String::new(), |url| url.origin().ascii_serialization() + url.path())
    }
}

pub(super) struct Model {
    /// What requests call it.
    pub(super) name: String,
    /// Its folder or hub name, as the user gave it or else as the server does.
    pub(super) id: String,
    /// What the server loaded it from.
    pub(super) root: Option<String>,
}

#[derive(Clone)]
pub(super) struct Client {
    http: reqwest::Client,
    root: String,
    endpoint: Url,
    models: String,
    pub(super) secrets: Secrets,
}

impl Client {
    pub(super) fn new(target: &Target, secrets: Secrets) -> Result<Self> {
        let (root, address) = target.addresses();
        let endpoint = Url::parse(&address).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.ok_or_else(|| {
            // It cannot be parsed, so whatever stands before an `@` may be a password.
            let shown = target.base_url.rsplit('@').next().unwrap_or_default();
            invalid(format!("{:?} is not an HTTP address", secrets.hide(shown)))
                .help("give one such as --base-url http://127.0.0.1:8000, or use --host and --port")
        })?;
        let api = address.strip_suffix("chat/completions").or(address.strip_suffix("completions"));
        let api = api.ok_or_else(|| {
            invalid(format!("the endpoint {:?} is not one for completions", target.endpoint))
                .help("use --endpoint /v1/completions or /v1/chat/completions")
        })?;
        let mut headers = HeaderMap::new();
        for (name, value) in &target.headers {
            let (Ok(key), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) else {
                return Err(invalid(format!("the header {name:?} has a character that HTTP does not allow"))
                    .help("check --header and OPENAI_API_KEY for spaces in a name, and for line breaks"));
            };
            headers.insert(key, value);
        }
        // HTTP/2 would put every request on one connection, and queue those beyond its limit on streams.
        let mut builder = reqwest::Client::builder()
            .http1_only()
            .default_headers(headers)
            .redirect(redirect::Policy::none())
            .pool_idle_timeout(IDLE_CONNECTION)
            .tls_danger_accept_invalid_certs(target.insecure);
        if endpoint.scheme() == "http" {
            // A bare container has no certificates to load.
            builder = builder.tls_certs_only([]);
        }
        let host = endpoint.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
        {
            builder = builder.no_proxy();
        }
        let http =
            builder.build().map_err(|error| invalid(format!("cannot make a client: {}", cause(&error))))?;
        Ok(Self { http, root: root.into(), endpoint, models: format!("{api}models"), secrets })
    }

    pub(super) fn completion(&self) -> RequestBuilder {
        self.http.post(self.endpoint.clone())
    }

    /// The body of a route that not every server has.
    pub(super) async fn get(&self, route: &str) -> Option<String> {
        ask(self.http.get(format!("{}{route}", self.root)).timeout(TIMEOUT)).await.ok()
    }

    pub(super) async fn post(&self, route: &str, timeout: Duration) -> std::result::Result<String, String> {
        ask(self.http.post(format!("{}{route}", self.root)).timeout(timeout))
            .await
            .map_err(|why| self.secrets.hide(&why))
    }

    /// Waits for the server, and settles which of its models is meant.
    pub(super) async fn model(&self, options: &Options) -> Result<Model> {
        let start = Instant::now();
        let reply = loop {
            let reply = self.http.get(&self.models).timeout(TIMEOUT).send().await;
            let is_up = reply.as_ref().is_ok_and(|reply| !reply.status().is_server_error());
            if is_up || start.elapsed() >= options.ready_timeout {
                break reply;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        };
        let reply = reply.map_err(|error| {
            invalid(format!("cannot reach {}: {}", options.target.shown(), cause(&error))).help(
                "check --host and --port or --base-url; --ready-check-timeout-sec waits for a server to start",
            )
        })?;
        let listing = body(reply).await;
        let list: Value =
            listing.as_ref().ok().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let mut cards = list["data"].as_array().into_iter().flatten();
        let wanted = options.served_model_name.as_deref().or(options.model.as_deref());
        let card = cards.find(|card| wanted.is_none_or(|name| card["id"] == name)).unwrap_or(&Value::Null);
        let name = wanted.or(card["id"].as_str()).ok_or_else(|| {
            let why = listing.err().map_or("it lists none".into(), |why| self.secrets.hide(&why));
            invalid(format!("cannot learn the server's model: {why}"))
                .help("name it with --model; if the server wants a key, set OPENAI_API_KEY")
        })?;
        let root = card["root"].as_str();
        let id = printable(options.model.as_deref().or(root).unwrap_or(name));
        Ok(Model { name: name.into(), id, root: root.map(printable) })
    }
}

async fn ask(request: RequestBuilder) -> std::result::Result<String, String> {
    body(request.send().await.map_err(|error| cause(&error))?).await
}

/// The text of a reply, or else its status and the server's own message.
pub(super) async fn body(mut reply: Response) -> std::result::Result<String, String> {
    let mut bytes = vec![];
    while let Some(chunk) = reply.chunk().await.map_err(|error| cause(&error))? {
        bytes.extend(chunk);
        if bytes.len() > MAX_REPLY_BYTES {
            return Err(format!("HTTP {}, with more than {MAX_REPLY_BYTES} bytes", reply.status()));
        }
    }
    let text = String::from_utf8_lossy(&bytes);
    if reply.status().is_success() {
        return Ok(text.into());
    }
    Err(format!("HTTP {}: {}", reply.status(), error_message(&text)).trim_end_matches([':', ' ']).into())
}

/// The message in an error's body, in the shapes of OpenAI, vLLM, TGI and FastAPI, as one short line.
pub(super) fn error_message(body: &str) -> String {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    let places = [&json["error"]["message"], &json["error"], &json["message"], &json["detail"]];
    let message = places.into_iter().find_map(Value::as_str).unwrap_or(body);
    printable(message.trim()).chars().take(MAX_QUOTED_CHARACTERS).collect()
}

/// The innermost reason, such as "Connection refused". The outer ones only repeat the address.
pub(super) fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
