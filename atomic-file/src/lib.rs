//! Writes a file whole or not at all, so that a full disk or a kill never costs what was saved before.
//! It knows nothing of what the files hold.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

/// Linux follows no more.
const MAX_LINKS: usize = 40;

/// Makes or replaces the file at `path`, and its folder. A link is followed, and permissions are kept.
pub fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    match regular_file(path)? {
        Some(path) => replace(&path, contents),
        None => File::options().append(true).open(path)?.write_all(contents),
    }
}

/// Adds `lines` after the file's last line. Processes that do so together all keep theirs.
pub fn append(path: &Path, lines: &[u8]) -> io::Result<()> {
    let Some(path) = regular_file(path)? else { return write(path, lines) };
    // The file is about to be replaced, so the lock is on its folder. Not every file system has locks.
    let _lock = File::open(folder(&path)).and_then(|folder| folder.lock().map(|()| folder));
    let mut contents = if path.exists() { fs::read(&path)? } else { Vec::new() };
    if contents.last().is_some_and(|&byte| byte != b'\n') {
        contents.push(b'\n');
    }
    contents.extend(lines);
    replace(&path, &contents)
}

/// Finds out, before work that may take hours, whether `path` could be written. No file changes.
pub fn check(path: &Path) -> io::Result<()> {
    match regular_file(path)? {
        Some(path) if path.exists() => File::options().write(true).open(path).map(drop),
        Some(path) => File::create_new(&path).and_then(|_| fs::remove_file(path)),
        None => Ok(()),
    }
}

/// The file that `path` leads to, in a folder that now exists. `None` for a device, a pipe, or an open
/// descriptor such as `/dev/stdout`, which cannot be replaced.
fn regular_file(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        if path.starts_with("/proc") || path.starts_with("/dev/fd") {
            return Ok(None);
        }
        let Ok(target) = fs::read_link(&path) else { break };
        path = folder(&path).join(target);
    }
    match path.metadata() {
        Ok(metadata) if metadata.is_dir() => Err(ErrorKind::IsADirectory.into()),
        Ok(metadata) => Ok(metadata.is_file().then_some(path)),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            fs::create_dir_all(folder(&path)).map(|()| Some(path))
        }
        Err(error) => Err(error),
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let rename = || {
        let permissions = Permissions::from_mode(0o666);
        let draft = tempfile::Builder::new().permissions(permissions).tempfile_in(folder(path))?;
        if let Ok(metadata) = path.metadata() {
            draft.as_file().set_permissions(metadata.permissions())?;
        }
        draft.as_file().write_all(contents)?;
        // Some file systems report a full disk only here.
        draft.as_file().sync_all()?;
        Ok::<_, io::Error>(draft.persist(path).map(drop)?)
    };
    // A file that is mounted into a container, or lies in another user's folder, cannot be renamed over.
    let fixed = [ErrorKind::ResourceBusy, ErrorKind::PermissionDenied, ErrorKind::ReadOnlyFilesystem];
    match rename() {
        Err(error) if fixed.contains(&error.kind()) && path.exists() => overwrite(path, contents),
        outcome => outcome,
    }
}

/// Writes in place, the part that needs new room first, so that a full disk leaves the old contents.
fn overwrite(path: &Path, contents: &[u8]) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    let length = file.metadata()?.len();
    let (within, beyond) = contents.split_at(contents.len().min(length as usize));
    if let Err(error) = file.write_all_at(beyond, length).and_then(|()| file.sync_all()) {
        return file.set_len(length).and(Err(error));
    }
    file.write_all_at(within, 0)?;
    file.set_len(contents.len() as u64)
}
