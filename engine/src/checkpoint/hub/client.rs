//! The hub's HTTP interface for one model. Files come by plain GET, so a mirror or a proxy sees them all.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use everyarch_backend_api::{Error, ErrorKind};
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderValue, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;

use super::hash::HashKind;
use super::retry::{Backoff, Failure, header};
use super::{is_word, settings};

const MAX_REDIRECTS: usize = 10;
/// A page lists 1,000 files.
const MAX_PAGES: usize = 100;
const MAX_PAGE_BYTES: u64 = 16 << 20;
/// A hub that has never answered is more likely a missing network or a mistyped folder than a hiccup.
const RETRIES_BEFORE_CONTACT: u32 = 2;

/// Whether a request that fails is worth waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patience {
    Retry,
    /// There is a way on without the answer.
    Once,
}

/// A file on the hub.
pub(super) struct Remote {
    pub(super) commit: String,
    /// Its name among the blobs, which is its hash wherever the hub gives one.
    pub(super) blob: String,
    pub(super) size: Option<u64>,
}

pub(super) enum Lookup {
    Found(Remote),
    /// `certain` unless the 404 may be a proxy's own.
    Absent {
        certain: bool,
    },
}

/// Each file's hash, by its path.
type Tree = BTreeMap<String, String>;

#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type", default)]
    kind: String,
    #[serde(default)]
    path: String,
    oid: String,
    lfs: Option<Box<TreeEntry>>,
}

#[derive(Debug)]
pub(super) struct Client {
    http: reqwest::blocking::Client,
    endpoint: Url,
    model: String,
    authorization: Option<HeaderValue>,
    lookup_timeout: Duration,
    has_answered: AtomicBool,
    /// The listing of the one commit that is in use, if the endpoint gives listings.
    tree: OnceLock<Option<Tree>>,
}

impl Client {
    pub(super) fn new(model: &str) -> Result<Self, Error> {
        // The blocking client's timeout is for each read, so it catches a stall and spares a long file.
        let stall = settings::timeout("HF_HUB_DOWNLOAD_TIMEOUT")?;
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("everyarch/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .timeout(stall)
            .connect_timeout(stall)
            .build()
            .map_err(|error| {
                Error::new(
                    ErrorKind::Weights,
                    format!("cannot set up downloads: {}", Failure::network(&error)),
                )
                .help("install the system's CA certificates, or name a file of them in SSL_CERT_FILE")
            })?;
        Ok(Self {
            http,
            endpoint: settings::endpoint()?,
            model: model.into(),
            authorization: settings::authorization()?,
            lookup_timeout: settings::timeout("HF_HUB_ETAG_TIMEOUT")?,
            has_answered: AtomicBool::new(false),
            tree: OnceLock::new(),
        })
    }

    fn url<'a>(&'a self, before: &[&'a str], after: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        let parts = before.iter().copied().chain(self.model.split('/')).chain(after);
        url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(parts);
        url
    }

    fn file_url(&self, revision: &str, file: &str) -> Url {
        self.url(&[], ["resolve", revision].into_iter().chain(file.split('/')))
    }

    /// Follows redirects up to the answer that `is_enough`. The token goes to the endpoint alone.
    fn send(
        &self,
        method: &Method,
        mut url: Url,
        prepare: impl Fn(RequestBuilder) -> RequestBuilder,
        mut is_enough: impl FnMut(&Response) -> bool,
    ) -> Result<Response, Failure> {
        for _ in 0..MAX_REDIRECTS {
            let mut request =
                self.http.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            // A password in the address takes the same header.
            if let Some(authorization) = &self.authorization
                && url.origin() == self.endpoint.origin()
                && url.username().is_empty()
            {
                request = request.header(AUTHORIZATION, authorization);
            }
            let response = prepare(request).send().map_err(|error| Failure::network(&error.without_url()))?;
            self.has_answered.store(true, Ordering::Relaxed);
            if is_enough(&response) || !response.status().is_redirection() {
                return Ok(response);
            }
            let next = header(response.headers(), "location").and_then(|location| url.join(location).ok());
            url = next
                .filter(|next| next.scheme().starts_with("http"))
                .ok_or_else(|| Failure::status(&response))?;
        }
        Err(Failure::Protocol(format!("the hub redirects more than {MAX_REDIRECTS} times")))
    }

    /// Calls `request`, with the time that it may take, until it succeeds or is given up.
    fn persist<T>(
        &self,
        what: &str,
        patience: Patience,
        request: impl Fn(Duration) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        if patience == Patience::Once {
            return request(self.lookup_timeout.min(settings::DEFAULT_TIMEOUT));
        }
        let mut backoff = Backoff::default();
        loop {
            match request(self.lookup_timeout) {
                Err(failure)
                    if backoff.failures < RETRIES_BEFORE_CONTACT
                        || self.has_answered.load(Ordering::Relaxed) =>
                {
                    backoff.wait(what, failure)?;
                }
                outcome => return outcome,
            }
        }
    }

    pub(super) fn look_up(&self, revision: &str, file: &str, patience: Patience) -> Result<Lookup, Failure> {
        self.persist(file, patience, |timeout| self.head(revision, file, timeout))
    }

    fn head(&self, revision: &str, file: &str, timeout: Duration) -> Result<Lookup, Failure> {
        let mut commit = (HashKind::of(revision) == Some(HashKind::Git)).then(|| revision.to_owned());
        // The hub describes a file in its redirect to the store. The store's own ETag is another hash.
        let is_linked = |response: &Response| response.headers().contains_key("x-linked-etag");
        let response = self.send(
            &Method::HEAD,
            self.file_url(revision, file),
            |request| request.timeout(timeout),
            |response| {
                commit =
                    commit.take().or_else(|| header(response.headers(), "x-repo-commit").map(Into::into));
                is_linked(response)
            },
        )?;
        let (status, field) = (response.status(), |name| header(response.headers(), name));
        let commit = commit.filter(|commit| is_word(commit));
        let tree = || self.tree.get_or_init(|| self.list(commit.as_ref()?, Patience::Once).ok()).as_ref();
        match (status, field("x-error-code")) {
            (StatusCode::NOT_FOUND, Some("EntryNotFound")) => return Ok(Lookup::Absent { certain: true }),
            (StatusCode::NOT_FOUND, None) => {
                return match tree() {
                    Some(tree) if tree.contains_key(file) => Err(Failure::status(&response)),
                    tree => Ok(Lookup::Absent { certain: tree.is_some() }),
                };
            }
            _ if status.is_success() || status.is_redirection() => {}
            _ => return Err(Failure::status(&response)),
        }
        let lacks =
            |name| Failure::Protocol(format!("the answer has no valid {name} header, so it is not a hub's"));
        let etag = field("x-linked-etag")
            .or(field("etag"))
            .unwrap_or_default()
            .trim_start_matches("W/")
            .trim_matches('"');
        // A mirror that follows the redirect itself may pass on the store's ETag, or make up its own.
        let is_hubs = is_linked(&response) || HashKind::of(etag) == Some(HashKind::Git);
        let listed = if is_hubs { None } else { tree().and_then(|tree| tree.get(file)) };
        let blob = listed.map(String::as_str).filter(|hash| HashKind::of(hash).is_some()).unwrap_or(etag);
        let size = field("x-linked-size").or(field("content-length").filter(|_| status.is_success()));
        Ok(Lookup::Found(Remote {
            commit: commit.ok_or_else(|| lacks("X-Repo-Commit"))?,
            blob: Some(blob).filter(|blob| is_word(blob)).ok_or_else(|| lacks("ETag"))?.into(),
            size: size.and_then(|size| size.parse().ok()).filter(|&size| size > 0),
        }))
    }

    /// Asks for a file from byte `offset` on. Each try starts at the hub, since the store's URLs expire.
    pub(super) fn get(&self, commit: &str, file: &str, offset: u64) -> Result<Response, Failure> {
        let range = |request: RequestBuilder| match offset {
            0 => request,
            _ => request.header(RANGE, format!("bytes={offset}-")),
        };
        self.send(&Method::GET, self.file_url(commit, file), range, |_| false)
    }

    pub(super) fn list(&self, commit: &str, patience: Patience) -> Result<Tree, Failure> {
        let mut url = self.url(&["api", "models"], ["tree", commit]);
        url.set_query(Some("recursive=true"));
        let mut tree = Tree::new();
        for _ in 0..MAX_PAGES {
            let (entries, next) =
                self.persist("the list of files", patience, |timeout| self.page(&url, timeout))?;
            let files = entries.into_iter().filter(|entry| entry.kind == "file");
            tree.extend(files.map(|entry| (entry.path, entry.lfs.map_or(entry.oid, |lfs| lfs.oid))));
            // A mirror leaves the hub's own address in the link, so only the cursor is taken from it.
            let Some(next) = next else { return Ok(tree) };
            url.set_query(next.query());
        }
        Err(Failure::Protocol(format!("the list of files has more than {MAX_PAGES} pages")))
    }

    fn page(&self, url: &Url, timeout: Duration) -> Result<(Vec<TreeEntry>, Option<Url>), Failure> {
        let response = self.send(&Method::GET, url.clone(), |request| request.timeout(timeout), |_| false)?;
        if !response.status().is_success() {
            return Err(Failure::status(&response));
        }
        let mut links = header(response.headers(), "link").unwrap_or_default().split(',');
        let next = links.find(|link| link.contains("rel=\"next\""));
        let next = next.and_then(|link| url.join(link.split(['<', '>']).nth(1)?).ok());
        let mut body = Vec::new();
        response.take(MAX_PAGE_BYTES).read_to_end(&mut body).map_err(|error| Failure::network(&error))?;
        let entries = serde_json::from_slice(&body)
            .map_err(|error| Failure::Protocol(format!("the answer is not a list of files: {error}")))?;
        Ok((entries, next))
    }
}
