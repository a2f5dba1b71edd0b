//! SentencePiece's normalization rules, such as `nmt_nfkc`, which a model holds as a compiled map.

use tokenizers::normalizers::Precompiled;
use unicode_segmentation::UnicodeSegmentation;

/// The library looks up a shorter grapheme as a whole, and any other a character at a time.
const LONG_GRAPHEME_BYTES: usize = 6;

pub(super) struct CharacterMap(Precompiled);

impl CharacterMap {
    pub(super) fn new(compiled: &[u8]) -> Result<Self, &'static str> {
        let map = is_sound(compiled).and_then(|()| Precompiled::from(compiled).ok());
        map.map(Self).ok_or("its normalization rule (precompiled_charsmap) is damaged")
    }

    /// The characters that `text` becomes, each with the byte of `text` that it stands for.
    pub(super) fn apply<'a>(&'a self, text: &'a str) -> impl Iterator<Item = (usize, char)> {
        let units = text.grapheme_indices(true).flat_map(move |(start, grapheme)| {
            let whole = (grapheme.len() < LONG_GRAPHEME_BYTES).then(|| self.0.transform(grapheme)).flatten();
            let parts = grapheme.match_indices(|_: char| true).take_while(move |_| whole.is_none());
            let parts = parts.map(move |(at, old)| (start + at, old, self.0.transform(old).unwrap_or(old)));
            whole.map(|new| (start, grapheme, new)).into_iter().chain(parts)
        });
        let characters = units.flat_map(|(start, old, new)| {
            let mut sources = old.char_indices().map(move |(at, _)| start + at);
            new.chars().scan(start, move |source, character| {
                *source = sources.next().unwrap_or(*source);
                Some((*source, character))
            })
        });
        // To the library, the first character starts the text even if some before it were removed.
        characters.enumerate().map(|(index, (source, new))| (if index == 0 { 0 } else { source }, new))
    }
}

/// Whether every lookup stays inside the map, which the library takes for granted. A map is the size of a
/// trie in darts-clone's format, that trie, and the texts that its leaves point into.
fn is_sound(compiled: &[u8]) -> Option<()> {
    const LEAF: usize = 1 << 31;
    let (size, rest) = compiled.split_first_chunk()?;
    let (trie, texts) = rest.split_at_checked(u32::from_le_bytes(*size) as usize & !3)?;
    let (units, texts) = (trie.as_chunks().0, str::from_utf8(texts).ok()?);
    let unit = |index: usize| units.get(index).map(|&unit| u32::from_le_bytes(unit) as usize);
    for index in 0..units.len().max(1) {
        let node = unit(index)?;
        if index == 0 || node & LEAF == 0 {
            let children = index ^ ((node >> 10) << ((node & 1 << 9) >> 6));
            unit(children | 0xff)?;
            if node & 1 << 8 != 0 {
                texts.get(unit(children)? & !LEAF..)?;
            }
        }
    }
    Some(())
}
