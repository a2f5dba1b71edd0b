//! Finds, in a stream, a text with which models mark a part of their reply.

use std::mem::take;

/// Passes text on up to a marker, without the white space before it.
#[derive(Clone)]
pub(super) struct MarkerScanner {
    /// Its first character does not come again, so a match never starts inside a failed one.
    marker: &'static str,
    /// White space, and then the first `matched` bytes of the marker.
    held: String,
    matched: usize,
}

impl MarkerScanner {
    pub(super) fn new(marker: &'static str) -> Self {
        Self { marker, held: String::new(), matched: 0 }
    }

    /// Gives `pass` the text that cannot lead up to the marker. At the marker's last character,
    /// returns it with its white space.
    pub(super) fn push(&mut self, character: char, mut pass: impl FnMut(&str)) -> Option<String> {
        if self.matched > 0 && !self.marker[self.matched..].starts_with(character) {
            pass(&self.release());
        }
        self.held.push(character);
        if self.marker[self.matched..].starts_with(character) {
            self.matched += character.len_utf8();
        } else if !character.is_whitespace() {
            pass(&self.held);
            self.held.clear();
        }
        (self.matched == self.marker.len()).then(|| self.release())
    }

    /// Drops the text that is held back, but not the part of the marker that it matches.
    pub(super) fn forget_text(&mut self) {
        self.held.clear();
    }

    /// The text that was held back.
    pub(super) fn release(&mut self) -> String {
        self.matched = 0;
        take(&mut self.held)
    }
}
