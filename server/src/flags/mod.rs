//! From what a user of vLLM or SGLang types to what clap reads.

pub(crate) mod environment;
mod file;
mod foreign;
mod given;
mod launch;
pub(crate) mod overrides;
#[cfg(test)]
mod tests;
pub(crate) mod values;

use std::ffi::OsString;
use std::path::Path;

use clap::Command;

use self::given::{Given, is_flag};
use self::launch::Launch;

/// The command that flags alone mean.
const SERVE: &str = "serve";

pub(crate) struct Translation {
    pub(crate) words: Vec<OsString>,
    /// Why each flag that was left out is not needed.
    pub(crate) notes: Vec<String>,
}

/// Respells a command line, whose first word is the program. For a command that runs a model, it also reads
/// `--config` and takes out the flags that we lack; the error then lists every flag that cannot be used.
pub(crate) fn translate(mut root: Command, mut words: Vec<OsString>) -> anyhow::Result<Translation> {
    root.build();
    let (mut command, mut start) = subcommand(&root, &words);
    if start == 1 && means_serve(&words) {
        words.insert(1, SERVE.into());
        (command, start) = subcommand(&root, &words);
    }
    let rest = words.split_off(start.min(words.len()));
    if let Some(help) = rest.iter().find(|&word| word == "--help" || word == "-h") {
        words.push(help.clone());
        return Ok(Translation { words, notes: Vec::new() });
    }
    if !launch::applies_to(command) {
        words.extend(
            rest.into_iter().map(|word| Given::parse(&word).map_or(word, |given| given.words().remove(0))),
        );
        return Ok(Translation { words, notes: Vec::new() });
    }
    let mut launch = Launch::read(command, rest);
    if let Some(path) = launch.config_file()? {
        let serve = root.find_subcommand(SERVE).unwrap_or(command);
        launch.add_defaults(file::read(Path::new(&path), command.get_name() == SERVE)?, serve);
    }
    let Translation { words: rest, notes } = launch.finish()?;
    words.extend(rest);
    Ok(Translation { words, notes })
}

/// The innermost command that `words` name, and where its own words start.
fn subcommand<'a>(root: &'a Command, words: &[OsString]) -> (&'a Command, usize) {
    let (mut command, mut start, mut next) = (root, 1, 1);
    while let Some(word) = words.get(next) {
        next += 1;
        if let Some(inner) = command.find_subcommand(word) {
            (command, start) = (inner, next);
        } else if let Some(given) = Given::parse(word).filter(|given| given.name == "log-level") {
            next += usize::from(given.values.is_empty());
        } else {
            break;
        }
    }
    (command, start)
}

/// Whether a line with no command starts with a flag or a model. Any other word is a mistyped command.
fn means_serve(words: &[OsString]) -> bool {
    let Some(first) = words.get(1) else { return false };
    let is_model = first.as_encoded_bytes().contains(&b'/') || Path::new(first).join("config.json").exists();
    (is_flag(first) || is_model) && !["-h", "--help", "-V", "--version"].iter().any(|own| first == own)
}
