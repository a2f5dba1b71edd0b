//! A load on any OpenAI-compatible server, measured as vLLM's client measures it.

mod client;
mod metrics;
mod page;
mod prompts;
mod report;
mod request;
mod saved;
mod secrets;
mod server_info;
mod traffic;
mod warnings;

use std::sync::Arc;
use std::time::Duration;

use everyarch_backend_api::{Error, ErrorKind, Result};
use serde_json::{Map, Value};

use self::client::Client;
pub use self::client::Target;
pub use self::metrics::Latency;
use self::prompts::Prompts;
pub use self::prompts::{Dataset, DatasetFile};
pub use self::report::Report;
use self::request::Sender;
pub use self::secrets::Secrets;
use self::server_info::Observer;
use self::traffic::Traffic;
use crate::workloads::Load;

/// Threads that read replies. More would take cores from a server on the same host.
const MAX_THREADS: usize = 4;

/// What to send, and what to report.
pub struct Options {
    /// The server.
    pub target: Target,
    /// The model, whose tokenizer is used. By default it is the first that the server lists.
    pub model: Option<String>,
    /// The name to put in requests, if it is not `model`.
    pub served_model_name: Option<String>,
    /// A tokenizer's folder or hub name, in place of the model's.
    pub tokenizer: Option<String>,
    /// Does without a tokenizer.
    pub skip_tokenizer: bool,
    /// Where prompts come from.
    pub dataset: Dataset,
    /// How many requests there are and when. Its lengths count only for [`Dataset::Random`].
    pub load: Load,
    /// Decides the prompts and their times.
    pub seed: u64,
    /// More fields for each request, such as sampling settings.
    pub body: Map<String, Value>,
    /// Each request's `x-request-id` is this and its number.
    pub request_id_prefix: Option<String>,
    /// Requests to send first, untimed.
    pub num_warmups: usize,
    /// How long to wait for the server to start.
    pub ready_timeout: Duration,
    /// How long one request may take.
    pub request_timeout: Duration,
    /// Calls the server's `/start_profile` and `/stop_profile` around the run.
    pub profile: bool,
    /// Shows a bar on standard error, if that is a terminal.
    pub progress: bool,
    /// The latencies to print.
    pub latencies: Vec<Latency>,
    /// Their percentiles to print, from 0 to 100.
    pub percentiles: Vec<f64>,
    /// The most milliseconds that a request may take, by each measure, to count as good.
    pub goodput: Vec<(Latency, f64)>,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// Runs the load, until it ends or Ctrl-C is pressed. It blocks, and must not be called from async code.
pub fn run(options: Options) -> Result<Report> {
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    let runtime = runtime.map_err(|error| invalid(format!("cannot start the benchmark: {error}")))?;
    let client = Client::new(&options.target, Secrets::of(&options))?;
    let model = runtime.block_on(client.model(&options))?;
    let prompts = Prompts::prepare(&options, &model)?;
    let sender = Arc::new(Sender::new(client.clone(), &model.name, &options));
    runtime.block_on(async {
        Traffic::warm_up(&sender, prompts.warm_up, &options).await?;
        let observer = Observer::start(client, options.profile).await?;
        let traffic = Traffic::run(&sender, prompts.timed, &options).await;
        let server = observer.finish().await;
        Ok(Report::new(options, model.id, traffic, server))
    })
}
