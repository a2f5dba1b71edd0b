//! The unigram model: a word becomes the row of pieces whose scores have the highest sum.
//!
//! The ids are the tokenizers library's. A word may be a whole prompt, for which the library keeps over
//! 32 bytes a byte. Here it takes two a character, since scores are kept only as far back as a piece reaches.

use std::collections::HashMap;
use std::ops::Range;

use ahash::AHashMap;
use everyarch_backend_api::TokenId;

use super::definition::UnigramDefinition;
use super::encoder::Encoding;
use super::span::Span;

/// How far below the worst piece an unknown character scores, as in SentencePiece.
const UNKNOWN_PENALTY: f64 = 10.0;
/// Set in a step whose text is unknown. The other bits are its length in characters.
const UNKNOWN: u16 = 1 << 15;
const MAX_PIECE_CHARACTERS: usize = 1 << 10;

pub(super) struct Unigram {
    /// A trie of the pieces: from a node and a character to the next node. The root is 0.
    edges: AHashMap<(u32, char), u32>,
    /// By node.
    pieces: Vec<Option<(TokenId, f64)>>,
    /// In characters.
    longest: usize,
    unknown: Option<TokenId>,
    unknown_score: f64,
    bytes: [Option<TokenId>; 256],
}

impl Unigram {
    pub(super) fn new(
        definition: &UnigramDefinition,
        ids: &HashMap<String, TokenId>,
    ) -> Result<Self, String> {
        let UnigramDefinition { vocab, unk_id, byte_fallback } = definition;
        if unk_id.is_some_and(|id| id as usize >= vocab.len()) {
            return Err("its unk_id is not in its vocabulary".into());
        }
        let longest = vocab.iter().map(|(text, _)| text.chars().count()).fold(1, usize::max);
        if longest > MAX_PIECE_CHARACTERS {
            return Err(format!(
                "it has a piece of {longest} characters, and the most is {MAX_PIECE_CHARACTERS}"
            ));
        }
        let (mut edges, mut pieces) = (AHashMap::new(), vec![None]);
        for (id, (text, score)) in (0..).zip(vocab) {
            let node = text.chars().fold(0, |node, character| {
                *edges.entry((node, character)).or_insert_with(|| {
                    pieces.push(None);
                    pieces.len() as u32 - 1
                })
            });
            pieces[node as usize] = Some((id, as_read_in_python(*score)));
        }
        let byte = |byte| ids.get(&format!("<0x{byte:02X}>")).copied().filter(|_| *byte_fallback);
        Ok(Self {
            edges,
            pieces,
            longest,
            unknown: *unk_id,
            unknown_score: vocab
                .iter()
                .map(|&(_, score)| as_read_in_python(score))
                .fold(f64::INFINITY, f64::min)
                - UNKNOWN_PENALTY,
            bytes: std::array::from_fn(byte),
        })
    }

    /// Appends the tokens of `word`. None is a piece that `allows` refuses for those bytes of it.
    pub(super) fn encode(
        &self,
        word: Span<'_>,
        allows: impl Fn(TokenId, Range<usize>) -> bool,
        out: &mut Encoding,
    ) -> Result<(), &'static str> {
        let steps = self.best_steps(word.text, &allows);
        let (mut place, mut start) = (0, 0);
        while start < word.text.len() {
            // Unknown neighbours are one token.
            let first = place;
            place += usize::from(steps[place] & !UNKNOWN);
            while steps[first] & steps[place] & UNKNOWN != 0 {
                place += usize::from(steps[place] & !UNKNOWN);
            }
            let length: usize = word.text[start..].chars().take(place - first).map(char::len_utf8).sum();
            let text = &word.text[start..start + length];
            let piece =
                self.prefixes(text).last().filter(|piece| piece.0 == length).and_then(|piece| piece.1);
            let bytes = text.bytes().map(|byte| self.bytes[usize::from(byte)]);
            match piece.filter(|&(id, _)| allows(id, start..start + length)) {
                Some((id, _)) => out.push(id, word, start),
                None if bytes.clone().all(|id| id.is_some()) => {
                    bytes.flatten().for_each(|id| out.push(id, word, start));
                }
                None => out.push(self.unknown.ok_or("it has no token for unknown text")?, word, start),
            }
            start += length;
        }
        Ok(())
    }

    /// Each start of `text` that starts some piece: its length in bytes, and the piece that it is.
    fn prefixes(&self, text: &str) -> impl Iterator<Item = (usize, Option<(TokenId, f64)>)> {
        text.char_indices().scan(0, |node, (at, character)| {
            *node = *self.edges.get(&(*node, character))?;
            Some((at + character.len_utf8(), self.pieces[*node as usize]))
        })
    }

    /// For each character at which a token of the best row starts, the step to the next. The end has 0.
    fn best_steps(&self, text: &str, allows: impl Fn(TokenId, Range<usize>) -> bool) -> Vec<u16> {
        // First, for each place, the last step of the best row that ends there, and that row's score.
        let mut steps = vec![0; text.chars().count() + 1];
        let ring = steps.len().min(self.longest + 1);
        let mut scores = vec![0.0; ring];
        for (place, (start, _)) in text.char_indices().enumerate() {
            let before = scores[place % ring];
            let mut offer = |step: u16, score: f64| {
                let end = place + usize::from(step & !UNKNOWN);
                if steps[end] == 0 || before + score > scores[end % ring] {
                    (steps[end], scores[end % ring]) = (step, before + score);
                }
            };
            let mut is_known = false;
            for ((bytes, piece), length) in self.prefixes(&text[start..]).zip(1..) {
                if let Some((id, score)) = piece.filter(|&(id, _)| allows(id, start..start + bytes)) {
                    offer(if Some(id) == self.unknown { length | UNKNOWN } else { length }, score);
                    is_known |= length == 1;
                }
            }
            if !is_known {
                offer(1 | UNKNOWN, self.unknown_score);
            }
        }
        // Each step of the best row moves from its end to its start.
        let (mut place, mut step) = (steps.len() - 1, 0);
        loop {
            std::mem::swap(&mut step, &mut steps[place]);
            if place == 0 {
                return steps;
            }
            place -= usize::from(step & !UNKNOWN);
        }
    }
}

/// Python's build of the library rounds a number in JSON twice: its digits, and then their scaling. The
/// last bit decides between rows that would tie, such as `-` before `---` and after it.
fn as_read_in_python(score: f64) -> f64 {
    let text = score.to_string();
    let Some((whole, fraction)) = text.split_once('.') else { return score };
    let parsed =
        [[whole, fraction].concat(), format!("1e{}", fraction.len())].map(|text| text.parse::<f64>());
    if let [Ok(digits), Ok(scale)] = parsed { digits / scale } else { score }
}
