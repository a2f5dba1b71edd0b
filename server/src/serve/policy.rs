//! The flags that say whom the server admits, and how long it waits for them.

use std::time::Duration;

use crate::flags::values::seconds;
use crate::http::middleware::{self, Guards, Listening};

#[derive(clap::Args)]
#[group(id = "policy")]
pub(super) struct Args {
    #[command(flatten)]
    pub(super) guards: middleware::Args,

    // Proxies commonly reuse a connection for up to 60 seconds, and they should be the ones to close it.
    /// How long a client may stall in sending, in reading, or between requests
    #[arg(long, value_name = "SECONDS", default_value = "75", help_heading = "HTTP")]
    #[arg(value_parser = seconds, allow_negative_numbers = true)]
    client_timeout: Duration,

    // Kubernetes kills a pod after 30 seconds.
    /// How long open requests may run on after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "25", help_heading = "HTTP")]
    #[arg(value_parser = seconds_or_zero, allow_negative_numbers = true)]
    shutdown_timeout: Duration,
}

pub(super) struct Policy {
    pub(super) guards: Guards,
    pub(super) client_timeout: Duration,
    pub(super) shutdown_timeout: Duration,
}

impl Args {
    pub(super) fn policy(&self, listening: &Listening) -> anyhow::Result<Policy> {
        let Self { client_timeout, shutdown_timeout, .. } = *self;
        Ok(Policy {
            guards: Guards::new(&self.guards, listening, client_timeout)?,
            client_timeout,
            shutdown_timeout,
        })
    }
}

fn seconds_or_zero(text: &str) -> Result<Duration, String> {
    if text.parse() == Ok(0.0) { Ok(Duration::ZERO) } else { seconds(text) }
}
