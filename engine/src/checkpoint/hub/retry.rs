//! How a request fails, and when it is tried again.

use std::time::Duration;
use std::{io, thread};

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::HeaderMap;

/// Failures in a row after which a request is given up. The pauses between them come to 150 s.
const RETRIES: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The hub counts requests in windows of five minutes. A wait far beyond that is for the user to choose.
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(15 * 60);

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// An answer other than the one wanted. `pause` is how long the server asks to be left alone.
    #[error(
        "{host} answered {status}{reason}{}",
        pause.map(|pause| format!(" and asks for a wait of {} s", pause.as_secs())).unwrap_or_default()
    )]
    Status { status: StatusCode, host: String, reason: String, pause: Option<Duration> },
    /// No answer, or part of one.
    #[error("{0}")]
    Network(String),
    /// An answer that no hub would give.
    #[error("{0}")]
    Protocol(String),
    /// The cache cannot be read or written.
    #[error(transparent)]
    Disk(#[from] io::Error),
}

impl Failure {
    pub(super) fn status(response: &Response) -> Self {
        let reason = header(response.headers(), "x-error-message").map(|text| format!(" ({text:.300})"));
        Self::Status {
            status: response.status(),
            host: response.url().host_str().unwrap_or_default().into(),
            reason: reason.unwrap_or_default(),
            pause: asked_pause(response.headers(), Timestamp::now()),
        }
    }

    /// Only the first cause is told. Those above it add little, and hold signed URLs.
    pub(super) fn network(error: &(dyn std::error::Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        Self::Network(causes.last().map(ToString::to_string).unwrap_or_default())
    }

    /// How long to wait after this many earlier failures, if waiting can help.
    fn pause(&self, failures: u32) -> Option<Duration> {
        let backoff = (FIRST_PAUSE * (1 << failures)).min(LONGEST_PAUSE);
        match self {
            Self::Network(_) => Some(backoff),
            Self::Status { status, pause, .. } if matches!(status.as_u16(), 408 | 429 | 500 | 502..=504 | 520..=529) => {
                Some(pause.unwrap_or_default().max(backoff)).filter(|&pause| pause <= LONGEST_ASKED_PAUSE)
            }
            _ => None,
        }
    }
}

/// A header's value, if it is printable ASCII.
pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// From `Retry-After`, in seconds or as a date, or else from the hub's `RateLimit: "api";r=0;t=55`, which
/// gives the requests that remain and the seconds until there are more.
fn asked_pause(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let seconds = |text: &str| text.parse().ok().map(Duration::from_secs);
    let date =
        |text: &str| now.duration_until(DateTimeParser::new().parse_timestamp(text).ok()?).try_into().ok();
    let limit = |key| header(headers, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix(key));
    let after = header(headers, "retry-after").and_then(|text| seconds(text).or_else(|| date(text)));
    after.or_else(|| limit("t=").filter(|_| limit("r=") == Some("0")).and_then(seconds))
}

/// Counts one request's failures in a row.
#[derive(Default)]
pub(super) struct Backoff {
    pub(super) failures: u32,
}

impl Backoff {
    /// Sleeps until `what` should be tried again, or gives the failure back.
    pub(super) fn wait(&mut self, what: &str, failure: Failure) -> Result<(), Failure> {
        let pause = failure.pause(self.failures).filter(|_| self.failures < RETRIES);
        let Some(pause) = pause else { return Err(failure) };
        tracing::warn!("{what}: {failure}; trying again in {pause:.1?}");
        thread::sleep(pause);
        self.failures += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_read_in_every_form_that_servers_give() {
        let now = "2015-10-21T07:28:00Z".parse().unwrap();
        for (name, value, seconds) in [
            ("retry-after", "5", Some(5)),
            ("retry-after", "Wed, 21 Oct 2015 07:29:30 GMT", Some(90)),
            ("retry-after", "Wed, 21 Oct 2015 07:00:00 GMT", None),
            ("retry-after", "soon", None),
            ("ratelimit", "\"resolvers\";r=0;t=55", Some(55)),
            ("ratelimit", "\"resolvers\";r=12;t=55", None),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(asked_pause(&headers, now), seconds.map(Duration::from_secs), "{value}");
        }
    }

    #[test]
    fn a_request_is_retried_for_150_seconds_and_then_given_up() {
        let failure = || Failure::Network("reset".into());
        let total: Duration = (0..RETRIES).filter_map(|failures| failure().pause(failures)).sum();
        assert_eq!(total.as_secs(), 151);
        assert!(Backoff { failures: RETRIES }.wait("a file", failure()).is_err());
    }
}
