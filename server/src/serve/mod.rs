//! `everyarch serve`: the life of the process, from binding its port to its exit code.

mod banner;
mod connections;
mod heap;
mod listener;
mod policy;
mod signals;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use everyarch_engine::Engine;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use self::banner::Banner;
use self::connections::Connections;
use self::policy::Policy;
use self::signals::{Signal, Signals};
use crate::engine_args::EngineArgs;
use crate::flags::environment;
use crate::http::middleware::Listening;
use crate::http::{self, Model, Service};
use crate::text_args::{ParserArgs, TextArgs};

/// How long clients get to read their last error.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
/// How long the device's last step, and its driver's clean-up, may delay the exit.
const CLEAN_UP: Duration = Duration::from_secs(3);
/// Threads for reading small requests, which large ones cannot take.
const SMALL_REQUEST_THREADS: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    engine: EngineArgs,

    #[command(flatten)]
    text: TextArgs,

    #[command(flatten)]
    parsers: ParserArgs,

    /// The address to listen on; 0.0.0.0 accepts other machines
    #[arg(long, default_value = "127.0.0.1", help_heading = "HTTP")]
    host: String,

    /// The port; 0 takes a free one [default: 8000, or 30000 with --model-path]
    #[arg(long, help_heading = "HTTP")]
    port: Option<u16>,

    /// The names that clients call the model [default: the model, as typed]
    #[arg(long, value_name = "NAME", num_args = 1.., help_heading = "HTTP")]
    served_model_name: Vec<String>,

    #[command(flatten)]
    policy: policy::Args,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let (None, [_, .., last]) = (args.engine.named_model(), &args.served_model_name[..]) {
        bail!(
            "no model was given, and --served-model-name took {last:?} as one more name\n  \
             help: put the model first, or give it with --model"
        );
    }
    // A shell drops an empty variable, so `--api-key $KEY ./model` can leave the model as the only key.
    let keys = &args.policy.guards.api_key;
    if args.engine.named_model().is_none()
        && (keys.len() > 1 || keys.iter().any(|key| Path::new(key).is_dir()))
    {
        bail!(
            "no model was given, and --api-key took the last word as a key\n  \
             help: put the model first, or give it with --model"
        );
    }
    environment::check_for_serving()?;
    // The CPU backend wants every core, and a few threads keep up with any device.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads((cores / 8).clamp(1, 4))
        .max_blocking_threads(SMALL_REQUEST_THREADS + http::middleware::large_bodies_at_once())
        .thread_name("everyarch-http")
        .enable_all()
        .build()
        .context("cannot start the HTTP threads")?;
    let service = Arc::new(Service::default());
    let outcome = runtime.block_on(async {
        let port = args.port.unwrap_or(if args.engine.model_path.is_some() { 30000 } else { 8000 });
        let listener = listener::bind(&args.host, port)?;
        let is_loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
        let policy = args.policy.policy(&Listening { host: &args.host, is_loopback })?;
        serve(listener, &service, policy, move || load(args)).await
    });
    exit_within(CLEAN_UP, &outcome);
    runtime.shutdown_timeout(GRACE_PERIOD);
    // With the connections gone this is the engine's last owner, and waits for the device's last step.
    drop(service);
    outcome.map(|()| ExitCode::SUCCESS)
}

/// A hung device can block its driver's clean-up for ever, even inside `exit`.
fn exit_within(limit: Duration, outcome: &anyhow::Result<()>) {
    let failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
    let _ = std::thread::Builder::new().name("everyarch-exit".into()).spawn(move || {
        std::thread::sleep(limit);
        match &failure {
            Some(failure) => tracing::error!("exiting without waiting for the device: {failure}"),
            None => tracing::warn!("exiting without waiting for the device"),
        }
        // SAFETY: it ends the process at once, and runs none of its code.
        unsafe { libc::_exit(failure.is_some().into()) }
    });
}

/// A model that is ready to answer, and why its device was taken.
struct Loaded {
    model: Model,
    reason: String,
}

/// The small files come first, so that a fault in one is found before the weights are read.
fn load(args: Args) -> anyhow::Result<Loaded> {
    let mut checkpoint = args.engine.open_checkpoint()?;
    let mut text = args.text.open(&mut checkpoint, args.engine.checkpoint_options())?;
    args.parsers.apply(&mut text, &mut checkpoint)?;
    if let Some(tokenizer) = &text.tokenizer {
        // Its patterns are compiled at first use, which the first request should not wait for.
        tokenizer.encode("Ready in 3, 2, 1.", true)?;
    }
    tracing::info!("loading {}", checkpoint.name());
    let (backend, reason) = args.engine.open_device(&checkpoint)?;
    let engine = Engine::start(backend, &checkpoint, &args.engine.options(&checkpoint))?;
    let model = Model::serving(engine, &checkpoint, args.served_model_name, text);
    heap::settle_after_loading();
    Ok(Loaded { model, reason })
}

/// Answers 503 while `load` runs, and then serves its model until a signal comes or the engine fails.
async fn serve(
    listener: TcpListener,
    service: &Arc<Service>,
    policy: Policy,
    load: impl FnOnce() -> anyhow::Result<Loaded> + Send + 'static,
) -> anyhow::Result<()> {
    let started = Instant::now();
    let address = listener.local_addr()?;
    let mut signals = Signals::new().context("cannot listen for signals")?;
    let (stop_accepting, stopped) = oneshot::channel::<()>();
    let connections =
        Connections::new(http::router(Arc::clone(service), &policy.guards), policy.client_timeout);
    let mut server = tokio::spawn(connections.serve(listener, stopped));

    // Not a task of the runtime: the hub's client runs its own, and a signal must not wait for it.
    let (loaded, loading) = oneshot::channel();
    std::thread::Builder::new().name("everyarch-load".into()).spawn(move || drop(loaded.send(load())))?;
    let Loaded { model, reason } = tokio::select! {
        loaded = loading => loaded.context("loading the model failed unexpectedly")??,
        _ = signals.next() => return Ok(()),
    };
    let model = service.open(model);
    let needs_key = policy.guards.needs_key();
    Banner { model, reason: &reason, address, needs_key, took: started.elapsed() }.print();

    let signal = tokio::select! {
        signal = signals.next() => Some(signal),
        _ = model.engine.failed() => None,
        () = heap::keep_trimmed(&model.engine) => None,
    };
    if signal.is_none() {
        // The engine has ended every request. Meanwhile health checks get to see why.
        sleep(GRACE_PERIOD).await;
    }
    drop(stop_accepting);
    if signal == Some(Signal::Terminate) {
        tracing::info!("stopping; open requests have {:?} to finish", policy.shutdown_timeout);
        tokio::select! {
            _ = &mut server => {}
            _ = signals.next() => {}
            () = sleep(policy.shutdown_timeout) => {
                tracing::warn!("ending the requests that are still open; --shutdown-timeout gives them longer");
            }
        }
    }
    model.end_requests();
    if !server.is_finished() {
        let _ = timeout(GRACE_PERIOD, server).await;
    }
    model.engine.failure().map_or(Ok(()), |failure| Err(failure).context("the engine has stopped"))
}
