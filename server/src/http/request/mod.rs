//! The one request type that every API is translated to, and the groups of fields that APIs share.

pub(crate) mod constraint;
pub(crate) mod grammars;
pub(crate) mod messages;
pub(crate) mod prompt;
pub(crate) mod sampling;
pub(crate) mod thinking;
pub(crate) mod tools;
pub(crate) mod turn;
pub(crate) mod unsupported;

use everyarch_engine::TokenId;

use self::sampling::Settings;

/// A request to generate, checked and tokenized.
pub(crate) struct GenerationRequest {
    /// At least one.
    pub(crate) jobs: Vec<Job>,
    pub(crate) delivery: Delivery,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Delivery {
    Whole,
    Stream { final_usage: bool, running_usage: bool },
}

/// A prompt, and how its `n` choices are drawn.
pub(crate) struct Job {
    pub(crate) prompt: Encoded,
    pub(crate) settings: Settings,
}

/// A prompt, as its choices share it.
pub(crate) struct Encoded {
    pub(crate) tokens: Vec<TokenId>,
    /// The text to put before each reply, where the caller asked for an echo.
    pub(crate) echo: Option<Echo>,
}

pub(crate) struct Echo {
    pub(crate) text: String,
    /// Characters before each token. It may be empty where no logprobs are shown.
    pub(crate) offsets: Vec<usize>,
}
