//! One model's part of the cache, in the layout that the hub's other clients share:
//!
//! ```text
//! models--OWNER--NAME/blobs/HASH              contents; HASH.incomplete while they arrive
//!                     snapshots/COMMIT/FILE   a link to a blob
//!                     refs/REVISION           a commit
//!                     .no_exist/COMMIT/FILE   the commit has no such file
//!                     .verified/HASH          ours alone: when the blob last matched its hash
//!                     .starts/COMMIT/FILE     ours alone: the first bytes of a file that is not here yet
//! .locks/models--OWNER--NAME/HASH.lock        held while a blob is written
//! ```

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use everyarch_backend_api::Bytes;

use super::download::LARGE;
use super::hash::{self, HashKind};
use super::is_word;

/// What a snapshot has under a file's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    Sound,
    Damaged,
    /// The commit is known to have no such file.
    Absent,
    Unknown,
}

#[derive(Debug)]
pub(super) struct Cache {
    pub(super) root: PathBuf,
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(root: PathBuf, model: &str) -> Self {
        let name = format!("models--{}", model.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name), root }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(super) fn blob(&self, name: &str) -> PathBuf {
        self.folder.join("blobs").join(name)
    }

    pub(super) fn start(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".starts").join(commit).join(file)
    }

    /// The files of a commit that are here, whole or in part, at its top or in a folder there.
    pub(super) fn files(&self, commit: &str) -> BTreeSet<String> {
        let names = |folder: &Path| {
            let entries = folder.read_dir().into_iter().flatten().flatten();
            Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()))
        };
        let mut files = BTreeSet::new();
        for top in [self.snapshot(commit), self.start(commit, "")] {
            for name in names(&top) {
                files.extend(names(&top.join(&name)).iter().map(|inner| format!("{name}/{inner}")));
                files.extend(top.join(&name).is_file().then_some(name));
            }
        }
        files
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    fn stamp(&self, blob: &str) -> PathBuf {
        self.folder.join(".verified").join(blob)
    }

    /// The commit that `revision` is, or stood for when the hub was last asked.
    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        match fs::read_to_string(self.folder.join("refs").join(revision)) {
            // A mirror, or a cache that was filled by hand, may name its commits as it likes.
            Ok(stored) => is_word(stored.trim()).then(|| stored.trim().into()),
            Err(_) => (HashKind::of(revision) == Some(HashKind::Git) || self.snapshot(revision).is_dir())
                .then(|| revision.into()),
        }
    }

    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        everyarch_atomic_file::write(&self.folder.join("refs").join(revision), commit.as_bytes())
    }

    pub(super) fn entry(&self, commit: &str, file: &str) -> io::Result<Entry> {
        let path = self.snapshot(commit).join(file);
        if !path.exists() {
            return Ok(if self.absence(commit, file).exists() { Entry::Absent } else { Entry::Unknown });
        }
        // A copy in place of a link has no hash to be held to.
        let target = fs::read_link(&path).unwrap_or_default();
        let blob = target.file_name().unwrap_or_default().to_string_lossy();
        if self.is_sound(&path, &blob, file)? {
            return Ok(Entry::Sound);
        }
        // People edit a config or a template in place, and transformers obeys. Damage in transit is
        // older than the link.
        let is_text = [".json", ".jinja"].iter().any(|ending| file.ends_with(ending));
        if is_text && path.metadata()?.modified()? > path.symlink_metadata()?.modified()? {
            tracing::warn!("{} was edited after its download, and is used as it is", path.display());
            return Ok(Entry::Sound);
        }
        Ok(Entry::Damaged)
    }

    /// Whether `path`, which is `file`, has the contents that the name `blob` promises. Other clients
    /// cache what they have not checked, so each blob is read once, and again whenever it changes.
    pub(super) fn is_sound(&self, path: &Path, blob: &str, file: &str) -> io::Result<bool> {
        let metadata = path.metadata()?;
        let stamped = self.stamp(blob).metadata().and_then(|stamp| stamp.modified()).ok();
        if HashKind::of(blob).is_none() || stamped == Some(metadata.modified()?) {
            return Ok(true);
        }
        if metadata.len() >= LARGE {
            tracing::info!("checking {file} ({}) against its hash", Bytes(metadata.len()));
        }
        let sound = hash::matches(path, blob)?;
        if sound {
            self.set_sound(blob, metadata.modified()?);
        }
        Ok(sound)
    }

    /// A cache that cannot be written still serves, at the cost of a check at each start.
    pub(super) fn set_sound(&self, blob: &str, modified: SystemTime) {
        let _ = with_folder(&self.stamp(blob))
            .and_then(File::create)
            .and_then(|stamp| stamp.set_modified(modified));
    }

    /// A cache that cannot be written still serves, at the cost of asking again.
    pub(super) fn set_absent(&self, commit: &str, file: &str) {
        let _ = with_folder(&self.absence(commit, file)).and_then(File::create);
    }

    /// Where the blob grows, so that a later process can resume it. The caller holds its lock.
    pub(super) fn incomplete(&self, blob: &str) -> io::Result<PathBuf> {
        with_folder(&self.blob(&format!("{blob}.incomplete"))).map(Into::into)
    }

    /// Puts a blob into a snapshot. The caller holds its lock.
    pub(super) fn link(&self, commit: &str, file: &str, blob: &str) -> io::Result<()> {
        let path = self.snapshot(commit).join(file);
        let target = PathBuf::from(format!("{}blobs/{blob}", "../".repeat(file.split('/').count() + 1)));
        if fs::read_link(&path).is_ok_and(|linked| linked == target) {
            return Ok(());
        }
        let _ = fs::remove_file(with_folder(&path)?);
        // Where the file system has no links, huggingface_hub too keeps the file itself in the snapshot.
        symlink(target, &path).or_else(|_| fs::rename(self.blob(blob), &path))
    }

    /// Takes the `flock` that huggingface_hub takes. The system releases it if the process dies.
    pub(super) fn lock(&self, blob: &str, file: &str) -> io::Result<File> {
        let path = self.locks.join(format!("{blob}.lock"));
        loop {
            // Another user's lock file can be locked without being written.
            let lock =
                File::create(with_folder(&path)?).or_else(|error| File::open(&path).map_err(|_| error))?;
            match lock.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    tracing::info!("waiting for another process, which is downloading {file}");
                    lock.lock()?;
                }
                // Some network file systems have no locks. The hash still keeps a mixed-up file out.
                Err(TryLockError::Error(error)) => tracing::debug!("cannot lock {}: {error}", path.display()),
            }
            // A holder may delete the file as it lets go, and a lock on a deleted file keeps nobody out.
            if lock.metadata()?.nlink() > 0 {
                return Ok(lock);
            }
        }
    }
}

fn with_folder(path: &Path) -> io::Result<&Path> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
}
