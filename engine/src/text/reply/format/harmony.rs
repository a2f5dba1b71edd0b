//! The markers and words of Harmony's messages.

pub(in crate::text) const START: &str = "<|start|>";
pub(in crate::text) const CHANNEL: &str = "<|channel|>";
pub(in crate::text) const CONSTRAIN: &str = "<|constrain|>";
pub(in crate::text) const MESSAGE: &str = "<|message|>";
pub(in crate::text) const END: &str = "<|end|>";
pub(in crate::text) const MARKERS: [&str; 5] = [START, CHANNEL, CONSTRAIN, MESSAGE, END];
pub(in crate::text) const ROLE: &str = "assistant";
pub(in crate::text) const ANALYSIS: &str = "analysis";
pub(in crate::text) const COMMENTARY: &str = "commentary";
pub(in crate::text) const FINAL: &str = "final";
pub(in crate::text) const WORDS: [&str; 4] = [ROLE, ANALYSIS, COMMENTARY, FINAL];
pub(in crate::text) const RECIPIENT: &str = "to=";
pub(in crate::text) const FUNCTIONS: &str = "functions.";
/// Where a message's body ends, as a [`Lookahead`](crate::text::reply::marker::Lookahead) reads them.
pub(in crate::text) const ENDINGS: &[&str] =
    &["<|end|> <|start|>", "<|end|> <|channel|>", "<|call|> <|start|>", "<|return|> $", "<|start|>assistant"];
