//! Sends each request when it is due and has a place.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use everyarch_backend_api::Result;
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::sync::Semaphore;

use super::prompts::{Prompt, WARM_UP_OUTPUT};
use super::request::{Outcome, Sender, Status};
use super::{Options, invalid};

const BAR: &str = "{wide_bar} {pos}/{len} done{msg}, {elapsed} gone, {eta} left";

/// All that was measured.
pub(super) struct Traffic {
    /// The requests that were sent, in the order that they were due.
    pub(super) outcomes: Vec<Outcome>,
    /// How many were to be sent.
    pub(super) planned: usize,
    /// Seconds from the start until the last reply ended.
    pub(super) duration: f64,
}

impl Traffic {
    /// Fails if no request succeeds, since the same mistake would fail the whole run.
    pub(super) async fn warm_up(sender: &Sender, prompts: Vec<Prompt>, options: &Options) -> Result<()> {
        let send = |prompt| sender.send(prompt, None, Instant::now(), std::future::pending::<()>());
        let at_once = options.load.max_concurrency.unwrap_or(prompts.len()).max(1);
        let outcomes: Vec<_> = stream::iter(prompts).map(send).buffer_unordered(at_once).collect().await;
        match outcomes.first().map(|outcome| &outcome.status) {
            Some(Status::Failed(cause)) if outcomes.iter().all(|outcome| outcome.status != Status::Done) => {
                Err(invalid(format!("the warm-up failed: {cause}"))
                    .help(format!("its prompt has a typical length, and it asks for at most {WARM_UP_OUTPUT} tokens; correct the \
                    flags or the server, or go on regardless with --num-warmups 0")))
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn run(sender: &Arc<Sender>, prompts: Vec<Prompt>, options: &Options) -> Self {
        let planned = prompts.len();
        tracing::info!("sending {planned} requests; Ctrl-C stops, and reports what was measured");
        let bar = if options.progress { ProgressBar::new(planned as u64) } else { ProgressBar::hidden() };
        bar.set_style(ProgressStyle::with_template(BAR).expect("the template is valid"));
        bar.enable_steady_tick(Duration::from_millis(500));
        let failures = Arc::new(AtomicUsize::new(0));
        let places = Arc::new(Semaphore::new(options.load.max_concurrency.unwrap_or(planned)));
        let stop = tokio::signal::ctrl_c().map(drop).boxed().shared();
        let start = Instant::now();

        let mut tasks = Vec::with_capacity(planned);
        let dispatch = async {
            for (index, prompt) in prompts.into_iter().enumerate() {
                // The timer rounds up to a millisecond, even for a time that has passed.
                if let Some(wait) = Duration::from_secs_f64(prompt.due).checked_sub(start.elapsed()) {
                    tokio::time::sleep(wait).await;
                }
                let place = Arc::clone(&places).acquire_owned().await;
                let id = options.request_id_prefix.as_ref().map(|prefix| format!("{prefix}{index}"));
                let (sender, stop, bar, failures) =
                    (sender.clone(), stop.clone(), bar.clone(), failures.clone());
                tasks.push(tokio::spawn(async move {
                    let outcome = sender.send(prompt, id, start, stop).await;
                    drop(place);
                    if let Status::Failed(_) = outcome.status {
                        let before = failures.fetch_add(1, Ordering::Relaxed);
                        bar.set_message(format!(" ({} failed)", before + 1));
                    }
                    bar.inc(1);
                    outcome
                }));
            }
        };
        tokio::select! {
            biased;
            () = stop.clone() => {}
            () = dispatch => {}
        }
        let outcomes = join_all(tasks).await.into_iter().map(|task| task.expect("a request does not panic"));
        let traffic = Self { duration: start.elapsed().as_secs_f64(), outcomes: outcomes.collect(), planned };
        bar.finish_and_clear();
        traffic
    }

    pub(super) fn done(&self) -> impl Iterator<Item = &Outcome> + Clone {
        self.outcomes.iter().filter(|outcome| outcome.status == Status::Done)
    }

    /// The cause of each failure.
    pub(super) fn failures(&self) -> impl Iterator<Item = &str> {
        self.outcomes.iter().filter_map(|outcome| match &outcome.status {
            Status::Failed(cause) => Some(cause.as_str()),
            _ => None,
        })
    }

    /// Requests that Ctrl-C cut off, or kept from being sent.
    pub(super) fn unfinished(&self) -> usize {
        self.planned - self.done().count() - self.failures().count()
    }
}
