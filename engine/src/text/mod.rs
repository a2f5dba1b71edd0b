//! Text in and out of a model: the tokenizer, chat templates, incremental decoding, stop
//! strings, tool calls and grammars. The step loop deals in ids alone, so none of this runs on its
//! thread.

mod decoder;
mod gguf;
mod grammar;
mod reply;
mod sentencepiece;
mod stop;
mod template;
#[cfg(test)]
mod tests;
mod token_config;
mod tokenizer;
mod vocabulary;

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::{Map, Value};

pub use decoder::Decoder;
pub use grammar::{Constraint, Grammar, GrammarCompiler, Matcher, Tool, isolate_grammars};
pub use reply::{
    Part, ReplyParser, ReplyReader, Stops, Thinking, ThinkingBudget, ThinkingFormat, ToolFormat,
};
pub use stop::{StopScanner, StopStrings};
pub use template::{ChatOptions, ChatTemplate, ContentFormat, Ending, Prompt};
pub use tokenizer::Tokenizer;

/// Why text could not be turned into tokens.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A tokenizer's or template's file is damaged, or of a kind that is not supported.
    #[error("cannot use {}: {reason}\n  help: {help}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
        /// The way out.
        help: &'static str,
    },
    /// The tokenizer has no tokens for a text.
    #[error("the tokenizer refused the text: {0}")]
    Encode(String),
    /// The chat template raised an exception, or could not run on these messages.
    #[error("the chat template refused the messages: {0}")]
    Render(String),
    /// A schema, regular expression or grammar is invalid, not supported or too large.
    #[error("{0}")]
    Grammar(String),
    /// The grammars in use leave no memory for this one now.
    #[error("{0}")]
    GrammarMemory(String),
    /// A grammar failed in the middle of a reply, most often by passing its limit on work.
    #[error("the reply cannot be held to its grammar: {0}")]
    Match(String),
}

impl Error {
    fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::File {
            path: path.to_owned(),
            reason: reason.to_string(),
            help: "replace the file with a good copy from the model's publisher",
        }
    }
}

/// A file's text without its byte-order mark.
fn read(path: &Path) -> io::Result<String> {
    let mut text = fs::read_to_string(path)?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// The text of a file that a checkpoint may lack.
fn read_if_present(path: &Path) -> Result<Option<String>, Error> {
    match read(path) {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::damaged(path, error)),
    }
}

/// A JSON file's fields, or none if it is absent.
fn read_object(path: &Path) -> Result<Map<String, Value>, Error> {
    match read_if_present(path)? {
        Some(json) => crate::checkpoint::parse_object(&json).map_err(|error| Error::damaged(path, error)),
        None => Ok(Map::new()),
    }
}
