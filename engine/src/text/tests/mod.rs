//! Expected ids, texts and prompts are those of the tokenizers library, Python's `json` and Jinja.

mod conversations;
mod forced_calls;
mod formats;
mod grammars;
mod histories;
mod masks;
mod notations;
mod prompts;
mod reader;
mod replies;
mod sentencepiece;
mod stops;
mod templates;
mod thinking;
mod tokens;

use tempfile::TempDir;

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}
