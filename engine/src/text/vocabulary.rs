//! The bytes that each token stands for. Decoding from this table cannot fail, whatever the order
//! of tokens, and needs no context.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use everyarch_backend_api::TokenId;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::DecoderWrapper;

use super::token_config::AddedToken;

/// Ids in a tokenizer may leave gaps, but a table this long can only come from a damaged file.
const MAX_ID: TokenId = 1 << 24;

/// A `decoder` of `tokenizer.json`.
#[derive(Deserialize)]
#[serde(tag = "type")]
enum Stage {
    Sequence { decoders: Vec<Stage> },
    ByteLevel {},
    ByteFallback {},
    Fuse {},
    Replace { pattern: Pattern, content: String },
    Metaspace { replacement: String, prepend_scheme: String },
    Strip { content: char, start: usize, stop: usize },
}

#[derive(Deserialize)]
enum Pattern {
    String(String),
}

/// How a vocabulary's entries spell bytes.
#[derive(Default)]
struct Spelling {
    /// Each character stands for one byte, as in GPT-2.
    byte_level: bool,
    /// `<0x0A>` stands for that byte, as in SentencePiece.
    byte_fallback: bool,
    replacements: Vec<(String, String)>,
    adds_leading_space: bool,
}

impl Spelling {
    fn learn(&mut self, stage: Stage) -> Result<(), String> {
        match stage {
            Stage::Sequence { decoders } => return decoders.into_iter().try_for_each(|s| self.learn(s)),
            Stage::ByteLevel {} => self.byte_level = true,
            Stage::ByteFallback {} => self.byte_fallback = true,
            Stage::Fuse {} => {}
            Stage::Replace { pattern: Pattern::String(from), content } => {
                self.replacements.push((from, content));
            }
            Stage::Metaspace { replacement, prepend_scheme } => {
                self.replacements.push((replacement, " ".into()));
                self.adds_leading_space |= prepend_scheme != "never";
            }
            Stage::Strip { content: ' ', start: start @ (0 | 1), stop: 0 } => {
                self.adds_leading_space |= start == 1;
            }
            Stage::Strip { .. } => return Err("it strips more than a leading space".into()),
        }
        Ok(())
    }

    fn bytes(&self, entry: String, added: bool) -> Vec<u8> {
        if self.byte_fallback
            && let Some(byte) = fallback_byte(&entry)
        {
            return vec![byte];
        }
        // An added token is matched in the raw text, so it is spelled as itself.
        if self.byte_level
            && !added
            && let Some(bytes) = byte_level_bytes(&entry)
        {
            return bytes;
        }
        self.replacements.iter().fold(entry, |entry, (from, to)| entry.replace(from, to)).into_bytes()
    }
}

/// The byte that an entry such as `<0x0A>` stands for.
fn fallback_byte(entry: &str) -> Option<u8> {
    let hex = entry.strip_prefix("<0x")?.strip_suffix('>').filter(|hex| hex.len() == 2)?;
    u8::from_str_radix(hex, 16).ok()
}

/// In GPT-2's alphabet, visible Latin-1 characters stand for themselves, and the other 68 bytes
/// follow in order from U+0100.
fn byte_level_byte(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}

/// The bytes that `text` spells, if it is in GPT-2's alphabet.
pub(super) fn byte_level_bytes(text: &str) -> Option<Vec<u8>> {
    text.chars().map(byte_level_byte).collect()
}

pub(super) fn byte_level_character(byte: u8) -> char {
    static ALPHABET: LazyLock<[char; 256]> = LazyLock::new(|| {
        let mut alphabet = ['\0'; 256];
        for character in '!'..='\u{143}' {
            if let Some(byte) = byte_level_byte(character) {
                alphabet[usize::from(byte)] = character;
            }
        }
        alphabet
    });
    ALPHABET[usize::from(byte)]
}

#[derive(Clone, Default)]
struct Entry {
    bytes: Box<[u8]>,
    special: bool,
}

pub(super) struct Vocabulary {
    entries: Vec<Entry>,
    /// Encoding puts a space before the text, which decoding must take off again.
    pub(super) adds_leading_space: bool,
    /// The most bytes in one token.
    pub(super) longest: usize,
}

impl Vocabulary {
    /// `decoder` is that of `tokenizer.json`. An added token replaces a learned one with the same id.
    pub(super) fn new(
        decoder: &Value,
        learned: HashMap<String, TokenId>,
        added: &BTreeMap<TokenId, AddedToken>,
    ) -> Result<Self, String> {
        if decoder.is_null() {
            return Err("it has no decoder".into());
        }
        let mut spelling = Spelling::default();
        // The library fills in what older files leave out, and shows it only in the serialised form.
        DecoderWrapper::deserialize(decoder)
            .and_then(serde_json::to_value)
            .and_then(Stage::deserialize)
            .map_err(|error| error.to_string())
            .and_then(|stage| spelling.learn(stage))
            .map_err(|reason| format!("its decoder is not supported: {reason}"))?;

        let learned = learned.into_iter().map(|(text, id)| (id, text, None));
        let added = added.iter().map(|(&id, token)| (id, token.content.clone(), Some(token.special)));
        let mut entries = Vec::new();
        for (id, text, special) in learned.chain(added) {
            if id > MAX_ID {
                return Err(format!("the token {text:?} has the id {id}"));
            }
            entries.resize(entries.len().max(id as usize + 1), Entry::default());
            let bytes = spelling.bytes(text, special.is_some()).into();
            entries[id as usize] = Entry { bytes, special: special == Some(true) };
        }
        let longest = entries.iter().map(|entry| entry.bytes.len()).max().unwrap_or(0);
        Ok(Self { entries, adds_leading_space: spelling.adds_leading_space, longest })
    }

    pub(super) fn bytes(&self, token: TokenId) -> &[u8] {
        self.entries.get(token as usize).map_or(&[], |entry| &entry.bytes)
    }

    pub(super) fn is_special(&self, token: TokenId) -> bool {
        self.entries.get(token as usize).is_some_and(|entry| entry.special)
    }
}
