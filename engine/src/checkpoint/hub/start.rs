//! The first bytes of a file, for a format whose header tells all that is needed before the download.

use std::io::{self, Read};

use reqwest::StatusCode;
use reqwest::blocking::Response;

use super::client::Client;
use super::retry::{Backoff, Failure};

/// The bytes that `read` takes. It is the caller who judges them, later.
pub(super) fn fetch(
    client: &Client,
    commit: &str,
    file: &str,
    read: impl Fn(&mut dyn Read),
) -> Result<Vec<u8>, Failure> {
    let attempt = || {
        let response = client.get(commit, file, 0)?;
        if response.status() != StatusCode::OK {
            return Err(Failure::status(&response));
        }
        let mut recorder = Recorder { response, bytes: Vec::new(), failure: None };
        read(&mut recorder);
        recorder.failure.map_or(Ok(recorder.bytes), Err)
    };
    let mut backoff = Backoff::default();
    loop {
        match attempt() {
            Ok(bytes) => return Ok(bytes),
            Err(failure) => backoff.wait(file, failure)?,
        }
    }
}

struct Recorder {
    response: Response,
    bytes: Vec<u8>,
    failure: Option<Failure>,
}

impl Read for Recorder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count =
            self.response.read(buffer).inspect_err(|error| self.failure = Some(Failure::network(error)))?;
        self.bytes.extend(&buffer[..count]);
        Ok(count)
    }
}
