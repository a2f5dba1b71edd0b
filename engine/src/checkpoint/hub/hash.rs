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
    let name = name.to_ascii_lowercase();
    Ok(match HashKind::of(&name) {
        Some(HashKind::Git) => {
            let header = format!("blob {}\0", path.metadata()?.len());
            // A mirror's own ETag may be the SHA-1 of the contents alone.
            digest(Sha1::new_with_prefix(header), path)? == name || digest(Sha1::new(), path)? == name
        }
        Some(HashKind::Lfs) => digest(Sha256::new(), path)? == name,
        None => true,
    })
}

fn digest(mut hasher: impl Digest, path: &Path) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
    while let piece @ [_, ..] = reader.fill_buf()? {
        hasher.update(piece);
        let length = piece.len();
        reader.consume(length);
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_are_those_of_git_hash_object_sha1sum_and_sha256sum() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for hash in [
            "ce013625030ba8dba906f756967f9e9ca394464a",
            "f572d396fae9206628714fb2ce00f72e94f2258f",
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03",
        ] {
            for (text, is_right) in [("hello\n", true), ("hullo\n", false)] {
                std::fs::write(&file, text).unwrap();
                assert_eq!(matches(file.path(), hash).unwrap(), is_right);
            }
        }
    }
}
