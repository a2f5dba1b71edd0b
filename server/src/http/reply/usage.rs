//! The tokens that a request has used.

use everyarch_engine::text::Thinking;
use serde::Serialize;
use utoipa::ToSchema;

use super::choice::Piece;
use crate::http::request::Job;

#[derive(Clone, Copy, Serialize, ToSchema)]
pub(crate) struct Usage {
    /// Each prompt counts once, whatever `n` is.
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
    /// Only where the model may think.
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<CompletionTokensDetails>,
    #[serde(skip)]
    n: usize,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct PromptTokensDetails {
    /// The prompt tokens that came from the prefix cache.
    cached_tokens: usize,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct CompletionTokensDetails {
    reasoning_tokens: usize,
}

impl Usage {
    /// The usage before any token. The jobs of a request agree on `n`.
    pub(crate) fn of(jobs: &[Job]) -> Self {
        let prompt_tokens = jobs.iter().map(|job| job.prompt.tokens.len()).sum();
        let settings = &jobs[0].settings;
        Self {
            prompt_tokens,
            completion_tokens: 0,
            total_tokens: prompt_tokens,
            prompt_tokens_details: PromptTokensDetails::default(),
            completion_tokens_details: (settings.thinking != Thinking::Off).then(Default::default),
            n: settings.n,
        }
    }

    pub(crate) fn count(&mut self, piece: &Piece) {
        self.completion_tokens += piece.tokens.len();
        self.total_tokens += piece.tokens.len();
        // A prompt's later choices reuse the blocks of its first, which saves the caller nothing.
        if piece.index.is_multiple_of(self.n) {
            self.prompt_tokens_details.cached_tokens += piece.cached_tokens;
        }
        if let Some(details) = &mut self.completion_tokens_details {
            details.reasoning_tokens += piece.aside.reasoning_tokens;
        }
    }
}
