//! Stop strings, found in a stream without ever showing the start of one.
//!
//! Each string has a Knuth-Morris-Pratt matcher, so the work is linear in the text. A matcher's
//! state is also the answer to how much text must be held back, which search libraries do not give.

use std::sync::Arc;

struct Pattern {
    text: String,
    /// For each prefix, the length of its longest proper suffix that is also a prefix.
    borders: Vec<usize>,
}

impl Pattern {
    fn new(text: String) -> Self {
        let mut pattern = Self { borders: vec![0; text.len() + 1], text };
        for end in 2..=pattern.text.len() {
            pattern.borders[end] =
                pattern.advance(pattern.borders[end - 1], pattern.text.as_bytes()[end - 1]);
        }
        pattern
    }

    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        while self.text.as_bytes().get(matched) != Some(&byte) {
            if matched == 0 {
                return 0;
            }
            matched = self.borders[matched];
        }
        matched + 1
    }
}

/// The strings that end a reply. Clones are cheap.
#[derive(Clone, Default)]
pub struct StopStrings(Arc<[Pattern]>);

impl StopStrings {
    /// Empty strings are left out.
    pub fn new(strings: impl IntoIterator<Item = String>) -> Self {
        Self(strings.into_iter().filter(|text| !text.is_empty()).map(Pattern::new).collect())
    }

    /// A scanner for one reply. With `include_stop`, the stop string stays in the text.
    pub fn scanner(&self, include_stop: bool) -> StopScanner {
        StopScanner { stops: self.clone(), matched: vec![0; self.0.len()], held: String::new(), include_stop }
    }
}

/// Passes a reply's text on, up to the stop string that ends first (the longest, if several do).
/// The result is the same however the text is cut into pieces.
#[derive(Clone)]
pub struct StopScanner {
    stops: StopStrings,
    /// How many bytes of each stop string the text now ends with.
    matched: Vec<usize>,
    held: String,
    include_stop: bool,
}

impl StopScanner {
    /// Takes the next piece, and appends to `shown` what can no longer be part of a stop string.
    /// If one is found, it is returned and the reply is over. While not `armed`, as before a
    /// reply's least length, a stop string is ordinary text.
    pub fn push(&mut self, piece: &str, armed: bool, shown: &mut String) -> Option<&str> {
        for (index, byte) in piece.bytes().enumerate() {
            let mut found = "";
            for (pattern, matched) in self.stops.0.iter().zip(&mut self.matched) {
                *matched = pattern.advance(*matched, byte);
                if *matched == pattern.text.len() {
                    *matched = pattern.borders[*matched];
                    if armed && pattern.text.len() > found.len() {
                        found = &pattern.text;
                    }
                }
            }
            if !found.is_empty() {
                // Both texts are UTF-8, so a match starts and ends between characters.
                self.held.push_str(&piece[..=index]);
                let cut = if self.include_stop { 0 } else { found.len() };
                shown.push_str(&self.held[..self.held.len() - cut]);
                self.held.clear();
                self.matched.fill(0);
                return Some(found);
            }
        }
        self.held.push_str(piece);
        let doubtful = if self.include_stop { 0 } else { self.matched.iter().copied().max().unwrap_or(0) };
        shown.push_str(self.held.drain(..self.held.len() - doubtful).as_str());
        None
    }

    /// Ends a reply that met no stop string, and appends what was held back.
    pub fn finish(&mut self, shown: &mut String) {
        shown.push_str(&self.held);
        self.held.clear();
        self.matched.fill(0);
    }
}
