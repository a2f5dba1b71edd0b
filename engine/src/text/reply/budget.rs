//! A limit on the tokens that a reply may think for.

use std::fmt;
use std::sync::Arc;

use everyarch_backend_api::TokenId;

use super::{ReplyParser, ReplyReader, Stops, Thinking, ThinkingFormat};
use crate::text::{Error, Tokenizer};

/// Makes a reply close its thinking after some tokens, so that its answer follows. Clones are cheap, and equal.
#[derive(Clone)]
pub struct ThinkingBudget {
    reader: ReplyReader,
    /// Tokens of thinking that may still come.
    left: usize,
    /// The tokens of the marker that ends the thinking.
    closing: Arc<[TokenId]>,
    /// How many of those the reply has just written.
    written: usize,
}

impl ThinkingBudget {
    /// Allows `tokens` between the markers, of a reply that starts with this `thinking`.
    pub fn new(
        tokens: usize,
        thinking: Thinking,
        format: ThinkingFormat,
        tokenizer: &Tokenizer,
    ) -> Result<Self, Error> {
        let (decoder, parser) =
            (tokenizer.decoder(&[], true), ReplyParser::with_formats(thinking, format, None));
        Ok(Self {
            reader: ReplyReader::new(decoder, parser, &Stops::default()),
            left: tokens,
            closing: tokenizer.encode(format.syntax().close, false)?.into(),
            written: 0,
        })
    }

    /// Takes in the reply's last token, and gives the next if the budget decides it.
    pub(crate) fn next_token(&mut self, previous: Option<TokenId>) -> Option<TokenId> {
        if let Some(token) = previous.filter(|_| self.reader.parser().thinking() != Thinking::Off) {
            let is_closing = self.left == 0 && self.closing.get(self.written) == Some(&token);
            self.written = if is_closing { self.written + 1 } else { 0 };
            self.left = self.left.saturating_sub(self.reader.parser().is_thinking().into());
            self.reader.push(token, false, &mut Vec::new());
        }
        self.closing
            .get(self.written)
            .copied()
            .filter(|_| self.left == 0 && self.reader.parser().is_thinking())
    }
}

impl PartialEq for ThinkingBudget {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.closing, &other.closing)
    }
}

impl fmt::Debug for ThinkingBudget {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "ThinkingBudget({})", self.left)
    }
}
