//! The file that keeps a card's winners. Losing it costs only time, so nothing here is an error.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Card;

/// Changes when a field, a key or a choice changes its meaning.
const FORMAT_VERSION: u32 = 1;

/// All that the winners depend on, short of what their own keys say.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct Identity {
    version: u32,
    everyarch: String,
    card: String,
    driver: String,
    /// A hash of the images, which may change within a version.
    kernels: String,
}

#[derive(Deserialize, Serialize)]
struct Contents {
    #[serde(flatten)]
    identity: Identity,
    winners: BTreeMap<String, String>,
}

pub(super) struct Cache {
    /// `None` if the user has no folder for caches.
    path: Option<PathBuf>,
    identity: Identity,
    pub(super) winners: BTreeMap<String, String>,
}

fn short_hash<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let hash = parts.into_iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    hash[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Cache {
    pub(super) fn open(folder: Option<&Path>, card: &Card) -> Self {
        let images =
            card.sources.iter().flat_map(|source| source.images).filter(|image| image.0 == card.image);
        let identity = Identity {
            version: FORMAT_VERSION,
            everyarch: env!("CARGO_PKG_VERSION").into(),
            card: card.info.name.clone(),
            driver: card.info.detail.clone(),
            kernels: short_hash(images.map(|image| image.1)),
        };
        let name = format!("{}.json", short_hash([format!("{identity:?}")]));
        let path = folder.map(|folder| folder.join("tuning").join(name));
        let mut cache = Self { path, identity, winners: BTreeMap::new() };
        if let Some(path) = &cache.path {
            match cache.read(path) {
                Ok(winners) => cache.winners = winners,
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
                Err(error) => tracing::warn!(
                    "the tuning cache {} is unusable, and will be rebuilt: {error}",
                    path.display()
                ),
            }
        }
        cache
    }

    fn read(&self, path: &Path) -> io::Result<BTreeMap<String, String>> {
        let contents: Contents = serde_json::from_slice(&fs::read(path)?)?;
        match contents.identity == self.identity {
            true => Ok(contents.winners),
            false => Err(io::Error::other("it is for another card, driver or version")),
        }
    }

    /// Replaces the file at once, and keeps what other ranks have added to it.
    fn write(&self, path: &Path) -> io::Result<()> {
        static WRITING: Mutex<()> = Mutex::new(());
        let _writing = WRITING.lock();
        let mut winners = self.read(path).unwrap_or_default();
        winners.extend(self.winners.clone());
        let contents = serde_json::to_vec_pretty(&Contents { identity: self.identity.clone(), winners })?;
        everyarch_atomic_file::write(path, &contents)
    }

    /// Says, as the end of a sentence, what became of the winners.
    pub(super) fn save(&self) -> String {
        let fix =
            format!("so the next start will time them again unless {} names a folder", super::CACHE_VARIABLE);
        match self.path.as_ref().map(|path| (path.display(), self.write(path))) {
            Some((path, Ok(()))) => format!("the winners are in {path}"),
            Some((path, Err(error))) => format!("{path} cannot be written ({error}), {fix}"),
            None => format!("this user has no home, {fix}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_the_first_format_opens() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = r#"{ "version": 1, "everyarch": "0.1.0", "card": "NVIDIA L20", "driver": "sm_89", "kernels": "0123",
            "winners": { "linear float16 70x512x128 16-bit gated": "tile_large/1" } }"#;
        fs::write(&file, text).unwrap();
        let [everyarch, card, driver, kernels] = ["0.1.0", "NVIDIA L20", "sm_89", "0123"].map(String::from);
        let identity = Identity { version: FORMAT_VERSION, everyarch, card, driver, kernels };
        let winners = Cache { path: None, identity, winners: BTreeMap::new() }.read(file.path()).unwrap();
        assert_eq!(winners["linear float16 70x512x128 16-bit gated"], "tile_large/1");
    }
}
