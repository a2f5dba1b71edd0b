//! Byte-pair encoding: the pair of neighbours with the lowest rank merges first, and the leftmost of equals.
//!
//! A word may be a whole prompt, so it is encoded in windows. That is exact, because a row of tokens is
//! its text's encoding just when each pair of neighbours in it is its own text's: the first merge across
//! any boundary would also happen to those two alone. So two encodings that share a token join at it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use ahash::AHashMap;
use everyarch_backend_api::TokenId;

use super::definition::BpeDefinition;
use super::encoder::Encoding;
use super::span::Span;
use crate::text::vocabulary::{byte_level_bytes, byte_level_character};

/// In symbols. Tests meet many joins in short texts.
const WINDOW: usize = if cfg!(test) { 16 } else { 8192 };
const NONE: usize = usize::MAX;

pub(super) struct Bpe {
    /// Whether a word starts as bytes. Otherwise it starts as characters, and only those without a token as bytes.
    byte_level: bool,
    characters: AHashMap<char, TokenId>,
    bytes: [Option<TokenId>; 256],
    /// Without it, text that has no token is dropped.
    unknown: Option<TokenId>,
    fuse_unknown: bool,
    /// A pair's rank, and what it becomes.
    merges: AHashMap<[TokenId; 2], (u32, TokenId)>,
    /// Words that are one token, whatever the merges would make of them.
    whole: AHashMap<Box<[u8]>, TokenId>,
}

/// A token, or part of one that has merged into the symbol before it.
struct Symbol {
    id: TokenId,
    /// In bytes of the word.
    start: usize,
    previous: usize,
    /// [`NONE`] once merged away, and for the symbol that marks the window's end.
    next: usize,
}

/// Room that one word after another is encoded in.
#[derive(Default)]
pub(super) struct Window {
    symbols: Vec<Symbol>,
    /// The rank, left symbol and result of each merge that was possible at some time.
    agenda: BinaryHeap<Reverse<(u32, usize, TokenId)>>,
}

impl Bpe {
    /// With `byte_level`, it takes words as they are before they are spelled in GPT-2's alphabet.
    pub(super) fn new(definition: &BpeDefinition, byte_level: bool) -> Result<Self, String> {
        let vocab = &definition.vocab;
        let id = |text: &str| vocab.get(text).copied();
        let mut merges = AHashMap::with_capacity(definition.merges.len());
        for (rank, [left, right]) in (0..).zip(definition.merges.iter().map(|merge| &merge.0)) {
            let need = |text: &str| {
                id(text).ok_or_else(|| format!("it merges {left:?} and {right:?}, but has no token {text:?}"))
            };
            merges.insert([need(left)?, need(right)?], (rank, need(&[&**left, right].concat())?));
        }
        let bytes = std::array::from_fn(|byte| match byte_level {
            true => id(byte_level_character(byte as u8).encode_utf8(&mut [0; 4])),
            false => id(&format!("<0x{byte:02X}>")).filter(|_| definition.byte_fallback),
        });
        let whole = vocab.keys().filter(|_| definition.ignore_merges);
        let spelled = |text: &str| if byte_level { byte_level_bytes(text) } else { Some(text.into()) };
        Ok(Self {
            byte_level,
            characters: vocab.iter().filter_map(|(text, &id)| Some((text.parse().ok()?, id))).collect(),
            bytes,
            unknown: definition.unk_token.as_deref().and_then(id),
            fuse_unknown: definition.fuse_unk,
            merges,
            whole: whole.filter_map(|text| Some((spelled(text)?.into(), id(text)?))).collect(),
        })
    }

    /// Appends the tokens of `word`. No merge makes a token that `allows` refuses for those bytes of it.
    pub(super) fn encode(
        &self,
        word: Span<'_>,
        allows: impl Fn(TokenId, Range<usize>) -> bool,
        window: &mut Window,
        out: &mut Encoding,
    ) {
        if let Some(&id) = self.whole.get(word.text.as_bytes()).filter(|&&id| allows(id, 0..word.text.len()))
        {
            return out.push(id, word, 0);
        }
        // The tokens at which windows start: each one's place in `out`, and in the word.
        let (first, mut joins) = ((out.ids.len(), 0), Vec::new());
        let mut size = WINDOW;
        loop {
            let (index, start) = joins.last().copied().unwrap_or(first);
            let is_last = self.fill(&mut window.symbols, word.text, start, size);
            self.merge(window, &allows);
            if !joins.is_empty() && window.symbols[0].id != out.ids[index] {
                // What follows reached back as far as the join.
                joins.pop();
                size *= 2;
                continue;
            }
            out.truncate(index);
            let mut join = None;
            for (place, symbol) in window.symbols.iter().enumerate().filter(|(_, symbol)| symbol.next != NONE)
            {
                if (1..size - size / 8).contains(&place) {
                    join = Some((out.ids.len(), symbol.start));
                }
                out.push(symbol.id, word, symbol.start);
            }
            match join {
                _ if is_last => return,
                Some(join) => joins.push(join),
                None => size *= 2,
            }
        }
    }

    /// Makes at most `size` symbols from the byte `from` on, and one for their end. Says if that is the word's.
    fn fill(&self, symbols: &mut Vec<Symbol>, word: &str, from: usize, size: usize) -> bool {
        symbols.clear();
        let mut after_unknown = false;
        let end = (from..word.len()).find(|&start| {
            let id = match self.first_token(word, start) {
                Some(Some(id)) => {
                    after_unknown = false;
                    Some(id)
                }
                Some(None) if after_unknown && self.fuse_unknown => None,
                Some(None) => {
                    after_unknown = true;
                    self.unknown
                }
                None => None,
            };
            let (Some(id), place) = (id, symbols.len()) else { return false };
            if place < size {
                symbols.push(Symbol { id, start, previous: place.wrapping_sub(1), next: place + 1 });
            }
            place == size
        });
        symbols.push(Symbol {
            id: TokenId::MAX,
            start: end.unwrap_or(word.len()),
            previous: NONE,
            next: NONE,
        });
        end.is_none()
    }

    /// Whether a symbol starts at the byte `at` before any merge, and if so, its token unless it has none.
    fn first_token(&self, word: &str, at: usize) -> Option<Option<TokenId>> {
        let of_byte = |byte: u8| self.bytes[usize::from(byte)];
        if self.byte_level {
            return Some(of_byte(word.as_bytes()[at]));
        }
        let start = word.floor_char_boundary(at);
        let character = word[start..].chars().next()?;
        let id = self.characters.get(&character).copied();
        if id.is_none()
            && word[start..].bytes().take(character.len_utf8()).all(|byte| of_byte(byte).is_some())
        {
            return Some(of_byte(word.as_bytes()[at]));
        }
        (at == start).then_some(id)
    }

    fn merge(&self, Window { symbols, agenda }: &mut Window, allows: impl Fn(TokenId, Range<usize>) -> bool) {
        let candidate = |symbols: &[Symbol], place: usize| {
            let left = symbols.get(place)?;
            let right = symbols.get(left.next)?;
            let end = symbols.get(right.next)?.start;
            let &(rank, id) = self.merges.get(&[left.id, right.id])?;
            allows(id, left.start..end).then_some(Reverse((rank, place, id)))
        };
        agenda.extend((0..symbols.len()).filter_map(|place| candidate(symbols, place)));
        while let Some(best @ Reverse((_, left, id))) = agenda.pop() {
            // Either of the pair may have merged with its other neighbour since.
            if candidate(symbols, left) != Some(best) {
                continue;
            }
            let right = symbols[left].next;
            let after = std::mem::replace(&mut symbols[right].next, NONE);
            (symbols[left].id, symbols[left].next, symbols[after].previous) = (id, after, left);
            let changed = [symbols[left].previous, left];
            agenda.extend(changed.into_iter().filter_map(|place| candidate(symbols, place)));
        }
    }
}
