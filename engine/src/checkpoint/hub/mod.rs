//! Downloads from the Hugging Face hub, into the cache that its other clients share. What is cached and
//! matches its hash is used without asking the hub.

mod cache;
mod client;
mod download;
mod hash;
mod retry;
mod settings;
mod start;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{panic, thread};

use everyarch_backend_api::{Error, ErrorKind, Result};

use self::cache::{Cache, Entry};
use self::client::{Client, Lookup, Patience, Remote};
use self::download::Download;
use self::retry::Failure;
use super::CheckpointOptions;

fn is_word(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !text.is_empty() && !text.starts_with(['.', '-']) && text.chars().all(allowed)
}

/// Whether `model` has the form `owner/name` or `name`.
pub(super) fn is_name(model: &str) -> bool {
    model.split('/').count() <= 2 && model.split('/').all(is_word)
}

/// One commit of a model on the hub.
#[derive(Debug)]
pub(super) struct Repository {
    name: String,
    /// A commit once `open` has returned, so that all files come from the same one.
    revision: String,
    cache: Cache,
    progress: bool,
    /// Made on first use: it starts a thread and reads the system's certificates.
    client: OnceLock<Result<Client>>,
}

impl Repository {
    fn new(name: &str, options: &CheckpointOptions) -> Result<Self> {
        let revision = options.revision.clone().unwrap_or_else(|| "main".into());
        if !revision.split('/').all(is_word) {
            let message = format!("the revision {revision:?} is not the name of a branch, a tag or a commit");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let cache = Cache::new(options.download_dir.clone().unwrap_or_else(settings::cache_folder), name);
        let progress = options.progress && !settings::hides_progress();
        Ok(Self { name: name.into(), revision, cache, progress, client: OnceLock::new() })
    }

    /// Finds the revision's commit, and makes sure that its file `first` is cached.
    pub(super) fn open(name: &str, first: &str, options: &CheckpointOptions) -> Result<Self> {
        let mut this = Self::new(name, options)?;
        if let Some(commit) = this.cache.commit(&this.revision)
            && this.cache.snapshot(&commit).join(first).exists()
        {
            this.revision = commit;
            return this.fetch(first).map(|()| this);
        }
        let remote = this.look_up(first, Patience::Retry)?.ok_or_else(|| this.not_found(first))?;
        this.download(first, &remote)?;
        this.at(remote.commit, first)
    }

    /// Finds the revision's commit, and the file to `choose` from all of its files. The hub is not asked if the
    /// file `is_among` those that are cached.
    pub(super) fn open_one_of(
        name: &str,
        is_among: impl Fn(&BTreeSet<String>) -> bool,
        choose: impl Fn(&BTreeSet<String>) -> Result<String>,
        options: &CheckpointOptions,
    ) -> Result<(Self, String)> {
        let this = Self::new(name, options)?;
        if let Some(commit) = this.cache.commit(&this.revision) {
            let cached = this.cache.files(&commit);
            if (is_among(&cached) || settings::is_offline())
                && let Ok(file) = choose(&cached)
            {
                return Ok((Self { revision: commit, ..this }, file));
            }
        }
        let file = this.inside(&choose(&this.tree()?)?)?;
        let remote = this.look_up(&file, Patience::Retry)?.ok_or_else(|| this.not_found(&file))?;
        Ok((this.at(remote.commit, &file)?, file))
    }

    /// Records the commit that the hub gave for the revision, when asked for `file`.
    fn at(self, commit: String, file: &str) -> Result<Self> {
        self.cache.set_commit(&self.revision, &commit).map_err(|error| self.explain(file, error.into()))?;
        Ok(Self { revision: commit, ..self })
    }

    /// A file that has as many of the first bytes of `file` as `read` takes. No hash vouches for them.
    pub(super) fn fetch_start(&self, file: &str, read: impl Fn(&mut dyn Read) + Sync) -> Result<PathBuf> {
        let file = &self.inside(file)?;
        let path = self.cache.start(&self.revision, file);
        if !path.exists() {
            self.ask(file, |client| {
                let bytes = start::fetch(client, &self.revision, file, &read)?;
                Ok(everyarch_atomic_file::write(&path, &bytes)?)
            })?;
        }
        Ok(path)
    }

    /// The cache's folder for this commit.
    pub(super) fn snapshot(&self) -> PathBuf {
        self.cache.snapshot(&self.revision)
    }

    /// Brings a sound `file` into the snapshot, if the model has it.
    pub(super) fn fetch(&self, file: &str) -> Result<()> {
        let file = &self.inside(file)?;
        match self.entry(file)? {
            Entry::Sound | Entry::Absent => Ok(()),
            Entry::Unknown => self.bring(file, self.look_up(file, Patience::Retry)?),
            Entry::Damaged => self.repair(file),
        }
    }

    /// Fetches, in order, those of `files` that the model has. Offline, the cache has the last word.
    ///
    /// Other clients leave no record of the files that a model lacks. So for a snapshot that `looks_whole`
    /// the hub is asked, but is not waited for, until it shows that a file is indeed missing.
    pub(super) fn fetch_optional<'a>(
        &self,
        files: impl IntoIterator<Item = &'a str>,
        mut looks_whole: bool,
    ) -> Result<()> {
        let mut asks = !settings::is_offline();
        for file in files {
            match self.entry(file)? {
                Entry::Damaged => self.repair(file)?,
                Entry::Unknown if asks => {
                    match self.look_up(file, if looks_whole { Patience::Once } else { Patience::Retry }) {
                        Err(error) if looks_whole => {
                            tracing::warn!("going on with the files that are cached: {}", error.message);
                            asks = false;
                        }
                        outcome => {
                            let remote = outcome?;
                            looks_whole &= remote.is_none();
                            self.bring(file, remote)?;
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The files at the top of this commit.
    pub(super) fn list(&self) -> Result<BTreeSet<String>> {
        Ok(self.tree()?.into_iter().filter(|path| !path.contains('/')).collect())
    }

    fn tree(&self) -> Result<BTreeSet<String>> {
        let tree = self.ask("list of files", |client| client.list(&self.revision, Patience::Retry))?;
        Ok(tree.into_keys().collect())
    }

    /// `file` in its plain form. Its name comes from the hub or an index, and becomes a path in the cache.
    fn inside(&self, file: &str) -> Result<String> {
        let parts: Vec<_> = file.split('/').filter(|part| !["", "."].contains(part)).collect();
        if parts.is_empty()
            || parts.contains(&"..")
            || file.starts_with('/')
            || file.contains(char::is_control)
        {
            let message = format!("{} names the file {file:?}, which is not inside its folder", self.name);
            return Err(Error::new(ErrorKind::Weights, message));
        }
        Ok(parts.join("/"))
    }

    fn entry(&self, file: &str) -> Result<Entry> {
        let path = || self.snapshot().join(file);
        self.cache.entry(&self.revision, file).map_err(|error| super::json::unreadable(&path(), &error))
    }

    fn look_up(&self, file: &str, patience: Patience) -> Result<Option<Remote>> {
        match self.ask(file, |client| client.look_up(&self.revision, file, patience))? {
            Lookup::Found(remote) => return Ok(Some(remote)),
            Lookup::Absent { certain: true } if self.snapshot().exists() => {
                self.cache.set_absent(&self.revision, file)
            }
            Lookup::Absent { .. } => {}
        }
        Ok(None)
    }

    fn bring(&self, file: &str, remote: Option<Remote>) -> Result<()> {
        remote.map_or(Ok(()), |remote| self.download(file, &remote))
    }

    fn download(&self, file: &str, remote: &Remote) -> Result<()> {
        self.ask(file, |client| {
            Download { client, cache: &self.cache, file, remote, progress: self.progress }.run()
        })
    }

    fn repair(&self, file: &str) -> Result<()> {
        let damage = format!("{} does not match its hash", self.snapshot().join(file).display());
        if settings::is_offline() {
            return Err(Error::new(ErrorKind::Weights, format!("{damage}, and HF_HUB_OFFLINE is set"))
                .help("start once without HF_HUB_OFFLINE, and it is downloaded again"));
        }
        tracing::warn!("{damage}, so it is downloaded again");
        self.download(file, &self.look_up(file, Patience::Retry)?.ok_or_else(|| self.not_found(file))?)
    }

    /// Runs `request` on a thread of its own, since the blocking client must not run on an async runtime's.
    fn ask<T: Send>(
        &self,
        file: &str,
        request: impl FnOnce(&Client) -> std::result::Result<T, Failure> + Send,
    ) -> Result<T> {
        if settings::is_offline() {
            let (name, cache) = (&self.name, self.cache.root.display());
            let message = format!(
                "{name} is not a folder here, its {file} is not in {cache}, and HF_HUB_OFFLINE is set"
            );
            return Err(
                Error::new(ErrorKind::Weights, message).help("check the name, or unset HF_HUB_OFFLINE")
            );
        }
        let run = || {
            let client =
                self.client.get_or_init(|| Client::new(&self.name)).as_ref().map_err(Error::clone)?;
            request(client).map_err(|failure| self.explain(file, failure))
        };
        thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    fn not_found(&self, file: &str) -> Error {
        let Self { name, revision, .. } = self;
        let message =
            format!("{name} is not a folder here, and the hub has no {file} for it at revision {revision}");
        Error::new(ErrorKind::Weights, message).help(
            "check the path, or the model's name and --revision; for GGUF files, add a type such as :Q4_K_M",
        )
    }

    fn explain(&self, file: &str, failure: Failure) -> Error {
        let name = &self.name;
        let help = match &failure {
            Failure::Disk(error) => {
                let message =
                    format!("cannot save {file} of {name} in {}: {error}", self.cache.root.display());
                return Error::new(ErrorKind::Weights, message)
                    .help("make room there, or set HF_HOME to another folder");
            }
            // Without a token, the hub gives a name that does not exist the same answer as a private one.
            Failure::Status { status, .. } if matches!(status.as_u16(), 401 | 403) => {
                "check the path or name; for a gated or private model, accept its terms on the hub and set HF_TOKEN"
            }
            Failure::Status { status, .. } if status.as_u16() == 404 => {
                "check the path, or the model's name and --revision"
            }
            Failure::Status { status, .. } if status.as_u16() == 429 => {
                "try again later, or set HF_TOKEN for a higher limit"
            }
            _ => "check the network, HF_ENDPOINT and any proxy; the next start resumes the download",
        };
        // Until something of the model has arrived, its name may as well be a mistyped path.
        let context = match self.snapshot().exists() {
            true => format!("cannot download {file} of {name}"),
            false => format!("{name} is not a folder here, and its {file} cannot be downloaded"),
        };
        Error::new(ErrorKind::Weights, format!("{context}: {failure}")).help(help)
    }
}
