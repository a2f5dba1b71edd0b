//! The hashes by which the hub names a file's contents.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HashKind {
    /// Git's id of a blob: the SHA-1 of a header and the contents. Commits' ids have the same form.
    Git,
    /// The SHA-256 of a file in Git LFS.
    Lfs,
}

impl HashKind {
    /// `None` for a name that is no hash, as a mirror's own ETag may be.
    pub(super) fn of(name: &str) -> Option<Self> {
        match name.len() {
            _ if !name.bytes().all(|byte| byte.is_ascii_hexdigit()) => None,
            40 => Some(Self::Git),
            64 => Some(Self::Lfs),
            _ => None,
        }
    }
}

/// Whether the file's contents have the hash `name`. A name that is no hash rules nothing out.
pub(super) fn matches(path: &Path, name: &str) -> io::Result<bool> {
    let file = File::open(path)?;
    let hash = match HashKind::of(name) {
        Some(HashKind::Git) => {
            digest(Sha1::new_with_prefix(format!("blob {}\0", file.metadata()?.len())), file)?
        }
        Some(HashKind::Lfs) => digest(Sha256::new(), file)?,
        None => return Ok(true),
    };
    Ok(hash.eq_ignore_ascii_case(name))
}

fn digest(mut hasher: impl Digest, file: File) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(1 << 20, file);
    while let piece @ [_, ..] = reader.fill_buf()? {
        hasher.update(piece);
        let length = piece.len();
        reader.consume(length);
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
