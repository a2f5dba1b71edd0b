//! Finds, in a stream, a text with which models mark a part of their reply.

use std::mem::take;

/// The most bytes of an ending with its white space, which bounds the work for each character.
const MAX_ENDING: usize = 96;

/// Passes text on up to one of some markers, without the white space before it.
#[derive(Clone)]
pub(super) struct MarkerScanner {
    /// No marker has another's first character, or its own again, so a match never starts inside a failed one.
    markers: Vec<&'static str>,
    /// White space, and then `matched`.
    held: String,
    /// The start of a marker.
    matched: &'static str,
}

impl MarkerScanner {
    pub(super) fn new(markers: impl IntoIterator<Item = &'static str>) -> Self {
        Self { markers: Vec::from_iter(markers), held: String::new(), matched: "" }
    }

    /// Gives `pass` the text that cannot lead up to a marker. At a marker's last character, returns the marker, and
    /// its text with the white space.
    pub(super) fn push(
        &mut self,
        character: char,
        mut pass: impl FnMut(&str),
    ) -> Option<(&'static str, String)> {
        let mut marker = self.going_on_with(character);
        if marker.is_none() && !self.matched.is_empty() {
            pass(&self.release());
            marker = self.going_on_with(character);
        }
        self.held.push(character);
        if let Some(marker) = marker {
            self.matched = &marker[..self.matched.len() + character.len_utf8()];
        } else if !character.is_whitespace() {
            pass(&self.held);
            self.held.clear();
        }
        marker.filter(|&marker| marker == self.matched).map(|marker| (marker, self.release()))
    }

    fn going_on_with(&self, character: char) -> Option<&'static str> {
        let fits =
            |marker: &&str| marker.strip_prefix(self.matched).is_some_and(|rest| rest.starts_with(character));
        self.markers.iter().copied().find(fits)
    }

    /// Drops the text that is held back, but not the part of the marker that it matches.
    pub(super) fn forget_text(&mut self) {
        self.held.clear();
    }

    /// The text that was held back.
    pub(super) fn release(&mut self) -> String {
        self.matched = "";
        take(&mut self.held)
    }
}

/// Passes text on up to an ending: a marker together with those that must follow it, so that one which is only quoted
/// stays text. In an ending, a space stands for any white space or none, and `$` for the end of the reply.
#[derive(Clone, Default)]
pub(super) struct Lookahead {
    held: String,
}

impl Lookahead {
    /// At the last character of one of the `endings`, returns its text.
    pub(super) fn push(
        &mut self,
        character: char,
        endings: &[&str],
        mut pass: impl FnMut(char),
    ) -> Option<String> {
        if self.held.is_empty() && !endings.iter().any(|ending| ending.starts_with(character)) {
            pass(character);
            return None;
        }
        self.held.push(character);
        while !self.held.is_empty() {
            match endings.iter().filter_map(|ending| missing(ending, &self.held)).min() {
                Some(0) => return Some(self.release()),
                Some(_) if self.held.len() < MAX_ENDING => break,
                _ => pass(self.held.remove(0)),
            }
        }
        None
    }

    /// Whether it holds all of an ending's first marker.
    pub(super) fn has_marker(&self, endings: &[&str]) -> bool {
        endings
            .iter()
            .filter_map(|ending| ending.split(' ').next())
            .any(|marker| self.held.starts_with(marker))
    }

    pub(super) fn held(&self) -> &str {
        &self.held
    }

    pub(super) fn release(&mut self) -> String {
        take(&mut self.held)
    }
}

/// How many bytes of `ending` are still to come, if `text` is its start.
fn missing(mut ending: &str, text: &str) -> Option<usize> {
    for character in text.chars() {
        if !(ending.starts_with(' ') && character.is_whitespace()) {
            ending = ending.trim_start().strip_prefix(character).filter(|_| character != '$')?;
        }
    }
    Some(ending.len())
}
