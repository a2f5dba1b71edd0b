//! The requests to send, all made before the clock starts.

mod files;
mod random;

use std::path::PathBuf;

use everyarch_backend_api::Result;
use everyarch_engine::text::Tokenizer;
use everyarch_engine::{Checkpoint, CheckpointOptions};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use self::random::Words;
use super::client::Model;
use super::{Options, invalid};

/// The most prompt tokens in a run, which are all held in memory at once.
const MAX_TOKENS: usize = 1 << 28;
/// Enough to run the kernels of a decode step.
pub(super) const WARM_UP_OUTPUT: usize = 16;

/// Where prompts come from.
pub enum Dataset {
    /// Random words, with the load's lengths.
    Random {
        /// Tokens that come before each prompt's own, and are the same in all.
        prefix_len: usize,
    },
    /// The first turn of each conversation. The second turn's length is the output's.
    ShareGpt(DatasetFile),
    /// Lines with a `prompt`, and perhaps `output_tokens`.
    Custom {
        /// The file.
        file: DatasetFile,
        /// Sends completions as they are, rather than as a user's turn in the model's chat template.
        skip_chat_template: bool,
    },
}

/// A file of prompts, and how to draw from it. A load of no prompts takes all.
pub struct DatasetFile {
    /// JSON, or JSON lines.
    pub path: PathBuf,
    /// Tokens to ask for, in place of the file's own counts.
    pub output_len: Option<usize>,
    /// Takes the prompts in a random order.
    pub shuffle: bool,
    /// Repeats prompts if there are too few.
    pub oversample: bool,
}

impl Dataset {
    pub(super) fn prefix_len(&self) -> usize {
        if let Self::Random { prefix_len } = self { *prefix_len } else { 0 }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Prompt {
    /// Seconds after the start.
    pub(super) due: f64,
    pub(super) text: String,
    pub(super) input_len: usize,
    pub(super) output_len: usize,
}

pub(super) struct Prompts {
    pub(super) warm_up: Vec<Prompt>,
    pub(super) timed: Vec<Prompt>,
}

/// A tokenizer, and the folder that may also hold a chat template.
struct Vocabulary {
    tokenizer: Tokenizer,
    folder: PathBuf,
}

impl Vocabulary {
    fn open(name: &str) -> Result<Self> {
        let folder = Checkpoint::tokenizer_folder(name, &CheckpointOptions::default())?;
        let tokenizer = Tokenizer::open(&folder).map_err(|error| invalid(error.to_string()))?;
        let tokenizer = tokenizer.ok_or_else(|| invalid(format!("{name:?} has no tokenizer")))?;
        Ok(Self { tokenizer, folder })
    }

    /// How many tokens a server makes of this prompt.
    fn count(&self, text: &str) -> Result<usize> {
        Ok(self.tokenizer.encode(text, true).map_err(|error| invalid(error.to_string()))?.len())
    }
}

impl Prompts {
    pub(super) fn prepare(options: &Options, model: &Model) -> Result<Self> {
        let vocabulary = match &options.tokenizer {
            _ if options.skip_tokenizer => Err(invalid("--skip-tokenizer-init is set")),
            Some(name) => Ok(Vocabulary::open(name)?),
            // `--model` is often only the name that the server gave it.
            None => Vocabulary::open(&model.id).or_else(|error| {
                model.root.as_deref().filter(|root| *root != model.id).map_or(Err(error), Vocabulary::open)
            }),
        };
        let words = Words::new(vocabulary.as_ref().ok());
        // Not the seed itself, which draws the lengths.
        let mut random = Xoshiro256PlusPlus::seed_from_u64(!options.seed);
        let mut load = options.load;
        let mut timed = match &options.dataset {
            &Dataset::Random { prefix_len } => {
                at_most(load.num_prompts, load.input.mean() as usize + prefix_len)?;
                if let Err(error) = &vocabulary {
                    tracing::warn!(
                        "with no tokenizer, each word of a prompt counts as a token: {}",
                        error.message
                    );
                }
                words.prompts(&load.arrivals(options.seed), prefix_len, &mut random)?
            }
            _ => files::prompts(options, &vocabulary, &mut random)?,
        };
        load.num_prompts = timed.len();
        timed
            .iter_mut()
            .zip(load.arrivals(options.seed))
            .for_each(|(prompt, arrival)| prompt.due = arrival.at);

        // Of a typical length, but new in every run, so that they leave nothing of use in a prefix cache.
        let mut by_length: Vec<_> = timed.iter().collect();
        by_length.sort_by_key(|prompt| prompt.input_len);
        let &Prompt { input_len, output_len, .. } = by_length[(by_length.len() - 1) / 2];
        at_most(options.num_warmups, input_len)?;
        let mut fresh = Xoshiro256PlusPlus::from_rng(&mut rand::rng());
        let warm_up = (0..options.num_warmups)
            .map(|_| words.prompt(&[], input_len, output_len.min(WARM_UP_OUTPUT), &mut fresh))
            .collect::<Result<_>>()?;
        Ok(Self { warm_up, timed })
    }
}

fn at_most(count: usize, tokens: usize) -> Result<()> {
    if count.saturating_mul(tokens) > MAX_TOKENS {
        return Err(invalid(format!("{count} prompts of {tokens} tokens are more than {MAX_TOKENS} tokens"))
            .help("send fewer prompts, or shorter ones"));
    }
    Ok(())
}
