//! One file's way into the cache: under its lock, resumed after every break, and checked against its hash.

use std::fs::{self, File};
use std::io::{Read, Write};

use everyarch_backend_api::Bytes;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use reqwest::StatusCode;

use super::cache::{Cache, Entry};
use super::client::{Client, Remote};
use super::hash::{self, HashKind};
use super::retry::{Backoff, Failure, header};

/// Files of at least this many bytes are worth a progress bar and a line in the log.
pub(super) const LARGE: u64 = 16 << 20;
/// How often a file may arrive whole but wrong.
const ATTEMPTS: u32 = 3;

pub(super) struct Download<'a> {
    pub(super) client: &'a Client,
    pub(super) cache: &'a Cache,
    pub(super) file: &'a str,
    pub(super) remote: &'a Remote,
    pub(super) progress: bool,
}

impl Download<'_> {
    pub(super) fn run(&self) -> Result<(), Failure> {
        let Self { cache, file, remote: Remote { commit, blob, .. }, .. } = *self;
        let _lock = cache.lock(blob, file)?;
        // The process that held the lock may have brought the file, and another commit may share the blob.
        if cache.entry(commit, file)? == Entry::Sound {
            return Ok(());
        }
        let path = cache.blob(blob);
        if !(path.exists() && cache.is_sound(&path, blob, file)?) {
            self.fetch_blob()?;
        }
        Ok(cache.link(commit, file, blob)?)
    }

    fn fetch_blob(&self) -> Result<(), Failure> {
        let Self { cache, file, remote: Remote { blob, size, .. }, .. } = *self;
        let path = cache.incomplete(blob)?;
        let mut part = File::options().create(true).append(true).open(&path)?;
        if HashKind::of(blob).is_none() {
            tracing::warn!("the hub gives no hash for {file}, so only its size is checked");
            part.set_len(0)?;
        }
        for _ in 0..ATTEMPTS {
            self.fill(&mut part)?;
            // Without this a crash could leave a blob that is stamped as sound, with holes in it.
            part.sync_all()?;
            let metadata = part.metadata()?;
            if size.is_none_or(|size| size == metadata.len()) && hash::matches(&path, blob)? {
                fs::rename(&path, cache.blob(blob))?;
                cache.set_sound(blob, metadata.modified()?);
                return Ok(());
            }
            tracing::warn!("{file} does not match the hub's hash, so what arrived is thrown away");
            part.set_len(0)?;
        }
        fs::remove_file(&path)?;
        Err(Failure::Protocol(format!(
            "{ATTEMPTS} times over, what arrived did not match the hub's hash {blob}"
        )))
    }

    /// Brings what `part` lacks, for as long as the tries get further.
    fn fill(&self, part: &mut File) -> Result<(), Failure> {
        let bar = self.announce();
        let (mut backoff, mut furthest) = (Backoff::default(), 0);
        loop {
            let offset = part.metadata()?.len();
            if self.remote.size.is_some_and(|size| offset >= size) {
                return Ok(());
            }
            if offset > furthest {
                (backoff, furthest) = (Backoff::default(), offset);
            }
            match self.receive(part, offset, &bar) {
                Ok(()) => return Ok(()),
                Err(failure) => bar.suspend(|| backoff.wait(self.file, failure))?,
            }
        }
    }

    fn receive(&self, part: &mut File, mut offset: u64, bar: &ProgressBar) -> Result<(), Failure> {
        if offset > 0 {
            bar.suspend(|| tracing::info!("resuming {} from byte {offset}", self.file));
        }
        let mut response = self.client.get(&self.remote.commit, self.file, offset)?;
        let range = header(response.headers(), "content-range").unwrap_or_default();
        match response.status() {
            // A server may ignore the range.
            StatusCode::OK => {
                part.set_len(0)?;
                offset = 0;
            }
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {offset}-")) => {}
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE if offset > 0 => {
                part.set_len(0)?;
                return Err(Failure::Network("the server cannot resume there".into()));
            }
            _ => return Err(Failure::status(&response)),
        }
        bar.set_position(offset);
        bar.reset_eta();
        let size = self.remote.size;
        let mut buffer = vec![0; 1 << 20];
        // One byte too many is enough to refuse a body that never ends.
        while size.is_none_or(|size| offset <= size) {
            let count = response.read(&mut buffer).map_err(|error| Failure::network(&error))?;
            if count == 0 {
                break;
            }
            part.write_all(&buffer[..count])?;
            offset += count as u64;
            bar.set_position(offset);
        }
        // An answer that says it is the whole file, and is short, is some other page. The hash refuses it.
        let is_whole =
            response.status() == StatusCode::OK && response.headers().contains_key("content-length");
        match size {
            Some(size) if offset < size && !is_whole => {
                Err(Failure::Network(format!("the answer ended at byte {offset} of {size}")))
            }
            _ => Ok(()),
        }
    }

    fn announce(&self) -> ProgressBar {
        let Some(size) = self.remote.size.filter(|&size| size >= LARGE) else { return ProgressBar::hidden() };
        // The bar is drawn only on a terminal, so a log gets a line too.
        tracing::info!("downloading {} ({})", self.file, Bytes(size));
        let target = if self.progress { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let template =
            "[{wide_bar}] {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
        ProgressBar::with_draw_target(Some(size), target)
            .with_style(ProgressStyle::with_template(template).expect("it is valid").progress_chars("=> "))
            .with_finish(ProgressFinish::AndClear)
    }
}
