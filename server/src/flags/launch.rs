//! The one parser of the flags of a command that runs a model. All that are wrong are reported at once.
//!
//! Clap only declares our flags and converts their values. It cannot read what argparse can: `-tp`,
//! `--flag.key`, or a switch followed by `False`.

use std::error::Error;
use std::ffi::OsString;

use anyhow::{bail, ensure};
use clap::builder::{BoolishValueParser, PossibleValue, TypedValueParser};
use clap::{Arg, Command};
use serde_json::Value;

use super::Translation;
use super::foreign::{self, Group, Verdict};
use super::given::{Given, is_flag};

const CONFIG: &str = "config";
/// The Jaro similarity from which a flag is suggested for a mistyped one.
const LEAST_LIKENESS: f64 = 0.7;
const MODEL_FLAGS: [&str; 2] = ["model", "model-path"];

pub(super) fn applies_to(command: &Command) -> bool {
    own(command, CONFIG).is_some() && own(command, MODEL_FLAGS[1]).is_some()
}

fn spellings(arg: &Arg) -> impl Iterator<Item = &str> {
    arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default())
}

fn own<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| spellings(arg).any(|spelling| spelling == name))
}

/// The one flag that starts with `start`. Python's argparse takes such abbreviations, as `--mem-frac`.
fn completed<'a>(command: &'a Command, start: &str) -> Option<&'a str> {
    let ours = command.get_arguments().filter_map(|arg| spellings(arg).find(|name| name.starts_with(start)));
    let mut names = ours.chain(foreign::names().filter(|name| name.starts_with(start)));
    names.next().filter(|name| names.next().is_none() && !name.ends_with('*'))
}

enum Kind<'a> {
    Own(&'a Arg),
    Foreign { group: &'static Group, switch: bool },
    Unknown,
}

impl<'a> Kind<'a> {
    fn named(command: &'a Command, name: &str) -> Self {
        let foreign = || foreign::find(name).map(|(group, switch)| Self::Foreign { group, switch });
        own(command, name).map(Self::Own).or_else(foreign).unwrap_or(Self::Unknown)
    }

    /// The kind of a flag, and whether it is a switch's `--no-` form.
    fn of(command: &'a Command, given: &Given) -> (Self, bool) {
        let negated = given.flag().strip_prefix("no-").map(|name| Self::named(command, name));
        match (Self::named(command, given.flag()), negated) {
            (Self::Unknown, Some(kind)) if kind.most_values() == 0 => (kind, true),
            (kind, _) => (kind, false),
        }
    }

    fn most_values(&self) -> usize {
        match self {
            Self::Own(arg) => arg.get_num_args().map_or(1, |range| range.max_values()),
            Self::Foreign { switch: true, .. } => 0,
            _ => usize::MAX,
        }
    }
}

pub(super) struct Launch<'a> {
    command: &'a Command,
    flags: Vec<Given>,
    /// The model, and whatever else is no flag's value.
    others: Vec<OsString>,
    notes: Vec<String>,
}

impl<'a> Launch<'a> {
    pub(super) fn read(command: &'a Command, words: Vec<OsString>) -> Self {
        let mut this = Self { command, flags: Vec::new(), others: Vec::new(), notes: Vec::new() };
        let mut words = words.into_iter().peekable();
        while let Some(word) = words.next() {
            if word == "--" {
                this.others.extend([word].into_iter().chain(words));
                break;
            }
            let Some(mut given) = Given::parse(&word).or_else(|| this.short_flag(&word)) else {
                this.others.push(word);
                continue;
            };
            if let (Kind::Unknown, Some(name)) =
                (Kind::of(command, &given).0, completed(command, &given.name))
            {
                given.name = name.into();
            }
            if given.values.is_empty() {
                let kind = Kind::of(command, &given).0;
                // A flag that we lack may take a list, but only of numbers. What follows them is the model.
                let is_model = |index, word: &OsString| {
                    let is_number = word.to_str().is_some_and(|word| word.parse::<f64>().is_ok());
                    index > 0
                        && !is_number
                        && matches!(kind, Kind::Foreign { group, .. } if !group.is_always_refused())
                };
                let taken = (0..kind.most_values())
                    .map_while(|index| words.next_if(|word| !is_flag(word) && !is_model(index, word)));
                given.values.extend(taken);
                // Older vLLM took `--enable-chunked-prefill False`.
                let is_truth =
                    |word: &OsString| ["true", "false"].iter().any(|own| word.eq_ignore_ascii_case(own));
                given.values.extend(words.next_if(|word| kind.most_values() == 0 && is_truth(word)));
            }
            this.flags.push(given);
        }
        this
    }

    /// One of our own, such as `-q int4` or `-qint4`, under its long name.
    fn short_flag(&self, word: &OsString) -> Option<Given> {
        let mut letters = word.to_str()?.strip_prefix('-')?.chars();
        let letter = letters.next()?;
        let name =
            self.command.get_arguments().find(|arg| arg.get_short() == Some(letter))?.get_long()?.into();
        let value = Some(letters.as_str().trim_start_matches('=')).filter(|value| !value.is_empty());
        Some(Given { name, values: value.into_iter().map(Into::into).collect(), file: None })
    }

    pub(super) fn config_file(&self) -> anyhow::Result<Option<OsString>> {
        let mut files =
            self.flags.iter().filter(|given| given.name == CONFIG).flat_map(|given| &given.values);
        let first = files.next();
        // Passing over one file could pass over its API key.
        ensure!(
            files.all(|file| Some(file) == first),
            "--config names two files\n  help: join them into one"
        );
        Ok(first.cloned())
    }

    /// Adds the flags of a config file, but for those that the command line sets. The file may be meant
    /// for `serve`, whose own flags another command then passes over.
    pub(super) fn add_defaults(&mut self, mut defaults: Vec<Given>, serve: &Command) {
        let setting = |given: &Given| match Kind::of(self.command, given).0 {
            Kind::Own(_) if MODEL_FLAGS.contains(&given.flag()) => Some(MODEL_FLAGS[0]),
            Kind::Own(arg) => arg.get_long(),
            _ => None,
        };
        let whole = self.flags.iter().filter(|given| given.name == given.flag() && given.name != CONFIG);
        let mut set: Vec<_> = whole.filter_map(setting).collect();
        set.extend((!self.others.is_empty()).then_some(MODEL_FLAGS[0]));
        defaults.retain(|given| match setting(given) {
            Some(name) => !set.contains(&name),
            None => own(serve, given.flag()).is_none(),
        });
        self.flags.splice(..0, defaults);
    }

    pub(super) fn finish(mut self) -> anyhow::Result<Translation> {
        let mut kept = Vec::new();
        let flags = std::mem::take(&mut self.flags);
        let mut problems: Vec<_> =
            flags.into_iter().filter_map(|given| self.sort(given, &mut kept).err()).collect();
        problems.extend(kept.iter().filter_map(|given| self.bad_value(given)));
        match &problems[..] {
            [] => {}
            [problem] => bail!("{problem}"),
            _ => bail!("{} flags cannot be used\n  {}", problems.len(), problems.join("\n  ")),
        }
        // A flag that lacks its value must not take the model for one.
        let (first, last) = self
            .others
            .split_at(self.others.iter().position(|word| word == "--").unwrap_or(self.others.len()));
        let words =
            first.iter().cloned().chain(kept.iter().flat_map(Given::words)).chain(last.iter().cloned());
        Ok(Translation { words: words.collect(), notes: self.notes })
    }

    /// Keeps a flag, notes that it is not needed, or says why it cannot be used.
    fn sort(&mut self, mut given: Given, kept: &mut Vec<Given>) -> Result<(), String> {
        let (kind, negated) = Kind::of(self.command, &given);
        let mut on = !negated;
        if let (0, Some(value)) = (kind.most_values(), given.values.first()) {
            let value = BoolishValueParser::new().parse_ref(self.command, None, value);
            on ^= !value.map_err(|_| format!("{given} is a switch: give true, false or no value"))?;
            given.values.clear();
        }
        match kind {
            Kind::Own(_) if given.name == CONFIG && given.file.is_some() => {
                return Err(format!("{given}: one config file cannot name another"));
            }
            Kind::Own(arg)
                if given.values.len() > 1 && !matches!(arg.get_action(), clap::ArgAction::Append) =>
            {
                return Err(format!("{given} takes one value, not a list"));
            }
            Kind::Own(arg) => self.keep(arg, given, on, kept),
            Kind::Foreign { switch: false, group }
                if given.values.is_empty() && !group.is_always_refused() =>
            {
                return Err(format!("{given} needs a value"));
            }
            Kind::Foreign { group, .. } => {
                if let Some(key) = foreign::lossy_key(&given) {
                    return Err(format!("{given} is not supported with this {key}, which changes answers"));
                }
                let is_usual = |usual: &[&str]| matches!(&given.values[..], [value] if usual.iter().any(|usual| value.eq_ignore_ascii_case(usual)));
                let why = match group.verdict {
                    Verdict::Needless => group.advice,
                    Verdict::Unsupported(usual) if !on || is_usual(usual) => {
                        "it asks for what happens anyway"
                    }
                    Verdict::Unsupported([]) => {
                        return Err(format!("{given} is not supported: {}", group.advice));
                    }
                    Verdict::Unsupported(usual) => {
                        return Err(format!("{given} can only be {}: {}", usual.join(" or "), group.advice));
                    }
                };
                self.notes.push(format!("{given} is not needed: {why}"));
            }
            Kind::Unknown => return Err(self.unknown(&given)),
        }
        Ok(())
    }

    fn keep(&self, arg: &Arg, mut given: Given, on: bool, kept: &mut Vec<Given>) {
        let long = arg.get_long().unwrap_or_default();
        let is_same = |other: &Given| {
            own(self.command, &other.name).is_some_and(|other| other.get_id() == arg.get_id())
        };
        if given.name != given.flag() {
            let mut object = Value::Null;
            for part in kept.extract_if(.., |other| is_same(other)).chain([given.clone()]) {
                part.merge_into(&mut object);
            }
            kept.push(Given { name: long.into(), values: vec![object.to_string().into()], ..given });
        } else if on {
            if own(self.command, &given.name).is_none() {
                given.name = long.into();
            }
            kept.push(given);
        } else {
            kept.retain(|other| !is_same(other));
            let opposite = long.strip_prefix("no-").map_or_else(|| format!("no-{long}"), Into::into);
            kept.extend(own(self.command, &opposite).map(|_| Given { name: opposite, ..given }));
        }
    }

    /// Why the flag's own value parser refuses one of its values.
    fn bad_value(&self, given: &Given) -> Option<String> {
        let arg = own(self.command, &given.name)?;
        let alone = Arg::new("value")
            .value_parser(arg.get_value_parser().clone())
            .value_delimiter(arg.get_value_delimiter())
            .ignore_case(arg.is_ignore_case_set());
        let mut converter = Command::new("").no_binary_name(true).arg(alone);
        given.values.iter().find_map(|value| {
            let error = converter.try_get_matches_from_mut(["--".as_ref(), value.as_os_str()]).err()?;
            let choices = arg.get_possible_values();
            let choices: Vec<_> =
                choices.iter().filter(|choice| !choice.is_hide_set()).map(PossibleValue::get_name).collect();
            let why = match error.source() {
                Some(reason) => reason.to_string(),
                None if choices.is_empty() => error.kind().to_string(),
                None => format!("give one of {}", choices.join(", ")),
            };
            let flag = Given { name: arg.get_long()?.into(), ..given.clone() };
            Some(format!("invalid value '{}' for {flag}: {why}", value.display()))
        })
    }

    fn unknown(&self, given: &Given) -> String {
        let names = self.command.get_arguments().flat_map(spellings);
        let likeness = |name| (strsim::jaro(name, given.flag()), name);
        let nearest =
            names.map(likeness).max_by(|a, b| a.0.total_cmp(&b.0)).filter(|near| near.0 > LEAST_LIKENESS);
        let advice = nearest
            .map_or("--help lists those that are".into(), |(_, name)| format!("the nearest is '--{name}'"));
        format!("{given} is not a flag of `{}`: {advice}", self.command.get_name())
    }
}
