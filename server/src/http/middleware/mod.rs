//! What a request must pass before it reaches its route.

mod cors;
mod cross_site;
mod host;
mod intake;
mod key;
mod list;
pub(super) mod request_id;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::middleware::from_fn_with_state;

use self::cross_site::Sites;
use self::host::Hosts;
use self::intake::Intake;
pub(crate) use self::intake::large_bodies_at_once;
use self::key::Keys;

#[derive(Default, clap::Args)]
#[group(id = "guards")]
pub(crate) struct Args {
    /// Keys that clients must send, for all but /health and /metrics [env: VLLM_API_KEY]
    #[arg(long, value_name = "KEY", num_args = 1.., help_heading = "HTTP")]
    pub(crate) api_key: Vec<String>,

    #[command(flatten)]
    cors: cors::Args,

    /// Names that clients may call the server by, besides local names and addresses
    #[arg(long, value_name = "LIST", help_heading = "HTTP")]
    allowed_hosts: Vec<String>,

    /// Leave out /openapi.json
    #[arg(long, hide = true)]
    disable_fastapi_docs: bool,
}

/// Where the server listens.
pub(crate) struct Listening<'a> {
    /// As `--host` gave it.
    pub(crate) host: &'a str,
    pub(crate) is_loopback: bool,
}

pub(crate) struct Guards {
    keys: Option<Arc<Keys>>,
    cors: Option<tower_http::cors::CorsLayer>,
    sites: Option<Arc<Sites>>,
    hosts: Option<Arc<Hosts>>,
    intake: Arc<Intake>,
    pub(super) hides_description: bool,
}

impl Guards {
    /// A client gets `patience` to send a body.
    pub(crate) fn new(args: &Args, listening: &Listening, patience: Duration) -> anyhow::Result<Self> {
        let keys = Keys::new(&args.api_key)?.map(Arc::new);
        // A page that rebinds its name has no key. On other addresses, clients come by names that we cannot know.
        let checks_hosts = (listening.is_loopback && keys.is_none()) || !args.allowed_hosts.is_empty();
        Ok(Self {
            sites: args.cors.origins()?.map(|origins| Arc::new(Sites { origins, keys: keys.clone() })),
            hosts: Hosts::new(&args.allowed_hosts, listening.host)?.filter(|_| checks_hosts).map(Arc::new),
            keys,
            hides_description: args.disable_fastapi_docs,
            cors: args.cors.layer()?,
            intake: Arc::new(Intake::new(patience)),
        })
    }

    pub(crate) fn needs_key(&self) -> bool {
        self.keys.is_some()
    }

    /// CORS comes before the key, because a browser's preflight carries no key. The key comes before the body,
    /// so that a stranger's takes no memory.
    pub(super) fn around<S: Clone + Send + Sync + 'static>(&self, router: Router<S>) -> Router<S> {
        let mut router = router.layer(from_fn_with_state(Arc::clone(&self.intake), intake::receive));
        if let Some(keys) = &self.keys {
            router = router.layer(from_fn_with_state(Arc::clone(keys), key::check));
        }
        if let Some(cors) = &self.cors {
            router = router.layer(cors.clone());
        }
        if let Some(sites) = &self.sites {
            router = router.layer(from_fn_with_state(Arc::clone(sites), cross_site::check));
        }
        if let Some(hosts) = &self.hosts {
            router = router.layer(from_fn_with_state(Arc::clone(hosts), host::check));
        }
        router
    }
}
