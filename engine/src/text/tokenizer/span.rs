//! Text on its way to tokens, which knows where in the prompt each of its characters came from.

use std::ops::Range;

/// How much text the library gets at once, since it takes some tens of bytes for each. Tests meet many joins.
pub(super) const PIECE_BYTES: usize = if cfg!(test) { 8 } else { 4096 };

/// A place in rewritten text and its place in the prompt, in bytes. The two advance together until
/// the next anchor.
type Anchor = [u32; 2];

/// Part of the prompt, or of a [`Rewritten`] text.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    pub(super) text: &'a str,
    /// Where it starts in the text that `anchors` describes.
    start: usize,
    anchors: &'a [Anchor],
    /// Anchors cost memory. Without them, an origin tells only whether a span starts the prompt.
    exact: bool,
}

impl<'a> Span<'a> {
    pub(super) fn new(text: &'a str, exact: bool) -> Self {
        Self { text, start: 0, anchors: &[], exact }
    }

    pub(super) fn slice(self, range: Range<usize>) -> Self {
        Self { start: self.start + range.start, text: &self.text[range], ..self }
    }

    /// Where the character that holds the byte `at` starts in the prompt.
    pub(super) fn origin(self, at: usize) -> usize {
        let at = self.start + self.text.floor_char_boundary(at);
        let passed = self.anchors.partition_point(|&[place, _]| place as usize <= at);
        self.anchors[..passed].last().map_or(at, |&[place, origin]| origin as usize + (at - place as usize))
    }

    /// From the first character of `range` to the first byte of its last, in the prompt.
    pub(super) fn origins(self, range: Range<usize>) -> Range<usize> {
        self.origin(range.start)..self.origin(range.end.saturating_sub(1)) + 1
    }

    /// A text of `characters`, each given with the byte of this span that it stands for.
    pub(super) fn rewrite(self, characters: impl Iterator<Item = (usize, char)>) -> Rewritten {
        let mut rewritten = Rewritten {
            text: String::with_capacity(self.text.len()),
            anchors: Vec::new(),
            exact: self.exact,
            at_start: true,
        };
        rewritten.extend(self, characters);
        rewritten
    }
}

pub(super) struct Rewritten {
    text: String,
    anchors: Vec<Anchor>,
    exact: bool,
    /// All of it so far stands for the prompt's first character.
    at_start: bool,
}

impl Rewritten {
    /// Appends `characters`, each given with the byte of `old` that it stands for.
    pub(super) fn extend(&mut self, old: Span<'_>, characters: impl Iterator<Item = (usize, char)>) {
        for (source, character) in characters {
            if self.exact || self.at_start {
                let next = [self.text.len(), old.origin(source)].map(|at| at.try_into().unwrap_or(u32::MAX));
                let shift = |[place, origin]: Anchor| place.wrapping_sub(origin);
                if self.anchors.last().map_or(0, |&last| shift(last)) != shift(next) {
                    self.anchors.push(next);
                }
                self.at_start = next[1] == 0;
            }
            self.text.push(character);
        }
    }

    pub(super) fn span(&self) -> Span<'_> {
        Span { text: &self.text, start: 0, anchors: &self.anchors, exact: self.exact }
    }
}
