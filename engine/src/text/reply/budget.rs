//! A limit on the tokens that a reply may think for.

use std::fmt;
use std::sync::Arc;

use everyarch_backend_api::TokenId;

use super::{ReplyParser, ReplyReader, Stops, Thinking, ThinkingFormat, harmony};
use crate::text::{Error, Tokenizer};

/// Makes a reply close its thinking after some tokens, so that its answer follows. Clones are cheap, and equal.
#[derive(Clone)]
pub struct ThinkingBudget {
    reader: ReplyReader,
    /// Tokens of thinking that may still come.
    left: usize,
    /// The tokens that end the thinking, and those that end it if the model starts to think again.
    closings: Arc<[Vec<TokenId>; 2]>,
    has_closed: bool,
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
            (tokenizer.decoder(&[], true), ReplyParser::with_tools(thinking, format, None, &[]));
        let closings = if format == ThinkingFormat::Harmony {
            // The model chooses between a call and an answer, but only once.
            let next = [harmony::END, harmony::START, harmony::ROLE].concat();
            [next.clone(), [&next, harmony::CHANNEL, harmony::FINAL, harmony::MESSAGE].concat()]
        } else {
            [format.syntax().close; 2].map(String::from)
        };
        let [first, again] = closings.map(|text| tokenizer.encode(&text, false));
        Ok(Self {
            reader: ReplyReader::new(decoder, parser, &Stops::default()),
            left: tokens,
            closings: Arc::new([first?, again?]),
            has_closed: false,
            written: 0,
        })
    }

    /// Takes in the reply's last token, and gives the next if the budget decides it.
    pub(crate) fn next_token(&mut self, previous: Option<TokenId>) -> Option<TokenId> {
        if let Some(token) = previous.filter(|_| self.reader.parser().thinking() != Thinking::Off) {
            self.written = if self.forced() == Some(token) { self.written + 1 } else { 0 };
            if self.written == self.closings[usize::from(self.has_closed)].len() {
                (self.written, self.has_closed) = (0, true);
            }
            self.left = self.left.saturating_sub(self.reader.parser().is_thinking().into());
            self.reader.push(token, false, &mut Vec::new());
        }
        self.forced()
    }

    fn forced(&self) -> Option<TokenId> {
        let is_due = match self.reader.parser().thinking() {
            Thinking::Begun => self.left == 0,
            Thinking::Possible => self.written > 0,
            Thinking::Off => false,
        };
        self.closings[usize::from(self.has_closed)].get(self.written).copied().filter(|_| is_due)
    }
}

impl PartialEq for ThinkingBudget {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.closings, &other.closings)
    }
}

impl fmt::Debug for ThinkingBudget {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "ThinkingBudget({})", self.left)
    }
}
