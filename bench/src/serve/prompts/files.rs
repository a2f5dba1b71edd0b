//! Prompts from a ShareGPT file, or from a user's own JSON lines.

use std::path::Path;

use everyarch_backend_api::{Error, Result};
use everyarch_engine::text::{ChatOptions, ChatTemplate};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Dataset, DatasetFile, Prompt, Vocabulary, at_most};
use crate::serve::{Options, invalid};
use crate::untrusted::read_text;

/// vLLM's bounds on a conversation, in tokens.
const SHORTEST: usize = 4;
const LONGEST_PROMPT: usize = 1024;
const LONGEST_WITH_OUTPUT: usize = 2048;

/// As for the flags.
const MAX_OUTPUT: f64 = (1 << 24) as f64;

const SHAREGPT: &str =
    r#"--dataset-name sharegpt takes [{"conversations": [{"value": "..."}, {"value": "..."}]}, ...]"#;
const CUSTOM: &str =
    r#"--dataset-name custom takes one object a line: {"prompt": "...", "output_tokens": 100}"#;

#[derive(Deserialize)]
#[serde(expecting = "an object with conversations")]
struct Conversation {
    #[serde(default, alias = "Conversations", alias = "CONVERSATIONS")]
    conversations: Vec<Turn>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a value")]
struct Turn {
    #[serde(alias = "content", alias = "Value", alias = "VALUE")]
    value: String,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a prompt")]
struct Line {
    #[serde(alias = "Prompt", alias = "PROMPT")]
    prompt: String,
    #[serde(alias = "Output_tokens", alias = "Output_Tokens", alias = "OUTPUT_TOKENS")]
    output_tokens: Option<Count>,
}

/// As Python's `int` would read it: pandas writes 7 as 7.0, and a table's export as "7".
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Count(usize);

impl TryFrom<Value> for Count {
    type Error = String;

    fn try_from(value: Value) -> std::result::Result<Self, String> {
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        let whole = number.filter(|number| number.fract() == 0.0 && (1.0..=MAX_OUTPUT).contains(number));
        let refusal = || format!("output_tokens is not a whole number from 1 to {MAX_OUTPUT}");
        whole.map(|number| Self(number as usize)).ok_or_else(refusal)
    }
}

/// At least one prompt.
pub(super) fn prompts(
    options: &Options,
    vocabulary: &Result<Vocabulary>,
    random: &mut Xoshiro256PlusPlus,
) -> Result<Vec<Prompt>> {
    let needed = |purpose: &str, help: &str| {
        vocabulary.as_ref().map_err(|error| {
            invalid(format!("a tokenizer is needed for {purpose}, but {}", error.message))
                .help(format!("give its folder or hub name with --tokenizer{help}"))
        })
    };
    let wanted = options.load.num_prompts;
    match &options.dataset {
        Dataset::Random { .. } => unreachable!("random prompts have no file"),
        Dataset::ShareGpt(file) => {
            let conversations = records(&file.path, SHAREGPT)?;
            let vocabulary = needed("ShareGPT's lengths", "")?;
            file.draw(conversations, wanted, random, SHAREGPT, |record| first_turn(record, file, vocabulary))
        }
        Dataset::Custom { file, skip_chat_template } => {
            let lines = records(&file.path, CUSTOM)?;
            check(&lines, file)?;
            // For a chat the server applies the template.
            let template = if *skip_chat_template || options.target.is_chat() {
                None
            } else {
                Some(template(needed("the chat template", ", or use --skip-chat-template")?)?)
            };
            file.draw(lines, wanted, random, CUSTOM, |Line { prompt, output_tokens }| {
                let turn = [json!({"role": "user", "content": prompt})];
                let text = template.as_ref().map_or(Ok(prompt), |t| t.render(&turn, &ChatOptions::default()));
                let text = text.map_err(|error| invalid(error.to_string()))?;
                let words = text.split_whitespace().count().max(1);
                let input_len =
                    vocabulary.as_ref().map_or(Ok(words), |vocabulary| vocabulary.count(&text))?;
                let output_len = file.output_len.or(output_tokens.map(|count| count.0));
                Ok(output_len.map(|output_len| Prompt { due: 0.0, text, input_len, output_len }))
            })
        }
    }
}

/// The items of one JSON list, or else the values that follow each other.
fn records<T: DeserializeOwned>(path: &Path, shape: &str) -> Result<Vec<T>> {
    let text = read_text(path)?;
    let records = if text.trim_start().starts_with('[') {
        serde_json::from_str(&text)
    } else {
        serde_json::Deserializer::from_str(&text).into_iter().collect()
    };
    records.map_err(|error| invalid(format!("cannot read {}: {error}", path.display())).help(shape))
}

fn first_turn(record: Conversation, file: &DatasetFile, vocabulary: &Vocabulary) -> Result<Option<Prompt>> {
    let mut turns = record.conversations.into_iter();
    let (Some(question), Some(answer)) = (turns.next(), turns.next()) else { return Ok(None) };
    let input_len = vocabulary.count(&question.value)?;
    let output_len = file.output_len.map_or_else(|| vocabulary.count(&answer.value), Ok)?;
    let fits = (SHORTEST..=LONGEST_PROMPT).contains(&input_len)
        && (output_len >= SHORTEST || file.output_len.is_some())
        && input_len + output_len <= LONGEST_WITH_OUTPUT;
    Ok(fits.then_some(Prompt { due: 0.0, text: question.value, input_len, output_len }))
}

fn check(lines: &[Line], file: &DatasetFile) -> Result<()> {
    let refuse = |index: usize, fault: &str, help: &str| {
        Err(invalid(format!("record {} of {} has {fault}", index + 1, file.path.display())).help(help))
    };
    if let Some(index) = lines.iter().position(|line| line.prompt.is_empty()) {
        return refuse(index, "an empty prompt", "give it some text, or remove it");
    }
    match lines.iter().position(|line| line.output_tokens.is_none() && file.output_len.is_none()) {
        Some(index) => {
            refuse(index, "no output_tokens", "add them, or give --custom-output-len a length for all")
        }
        None => Ok(()),
    }
}

fn template(vocabulary: &Vocabulary) -> Result<ChatTemplate> {
    let template = ChatTemplate::open(&vocabulary.folder).map_err(|error| invalid(error.to_string()))?;
    template.ok_or_else(|| {
        invalid("the model has no chat template")
            .help("send the prompts as they are with --skip-chat-template")
    })
}

impl DatasetFile {
    /// Only the records that are drawn are tokenized. `convert` gives `None` for one that is passed over.
    fn draw<T>(
        &self,
        mut records: Vec<T>,
        wanted: usize,
        random: &mut Xoshiro256PlusPlus,
        shape: &str,
        convert: impl Fn(T) -> Result<Option<Prompt>>,
    ) -> Result<Vec<Prompt>> {
        let total = records.len();
        if self.shuffle {
            records.shuffle(random);
        }
        let usable = records.into_iter().filter_map(|record| convert(record).transpose());
        let prompts: Vec<_> = usable.take(if wanted == 0 { total } else { wanted }).collect::<Result<_>>()?;
        let found = prompts.len();
        if found == 0 {
            return Err(self.unusable(total).help(shape));
        }
        if found >= wanted || !self.oversample {
            return Ok(prompts);
        }
        at_most(wanted, prompts.iter().map(|prompt| prompt.input_len).sum::<usize>() / found)?;
        tracing::warn!(
            "repeating the file's {found} prompts to make {wanted}; --no-oversample sends each once"
        );
        Ok(prompts.iter().cycle().take(wanted).cloned().collect())
    }

    fn unusable(&self, records: usize) -> Error {
        let path = self.path.display();
        invalid(if records == 0 {
            format!("{path} has no prompts")
        } else {
            format!(
                "none of the {records} records in {path} is a conversation of two turns or more, with \
                 {SHORTEST} to {LONGEST_PROMPT} tokens in and at most {LONGEST_WITH_OUTPUT} in all"
            )
        })
    }
}
