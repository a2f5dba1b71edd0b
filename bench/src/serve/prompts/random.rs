//! Random text of a given length in tokens.

use everyarch_backend_api::{Result, TokenId};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;

use super::{Prompt, Vocabulary};
use crate::workloads::Arrival;

/// For when there is no tokenizer: after a space, each is one token in the usual ones.
const COMMON_WORDS: &str = "the of and to in is it that for on with as was at by be this from or have an they \
    which one you had not but what all were when we there can your their said if do will each about how up out \
    them then she many some so these would other into has more her two like him see time could no make than \
    first been its who now people my made over did down only way find use may water long little very after";
/// Above any tokenizer's size.
const MAX_VOCABULARY: TokenId = 1 << 19;
/// Pieces may merge or split when they are tokenized together, so a text's length is corrected in rounds.
const ROUNDS: usize = 10;

/// Pieces of text that are about one token each.
pub(super) struct Words<'a> {
    pieces: Vec<String>,
    vocabulary: Option<&'a Vocabulary>,
}

impl<'a> Words<'a> {
    pub(super) fn new(vocabulary: Option<&'a Vocabulary>) -> Self {
        let tokens = |wanted: fn(&[u8]) -> bool| -> Vec<String> {
            let all = vocabulary
                .into_iter()
                .flat_map(|v| (0..MAX_VOCABULARY).map(|id| v.tokenizer.token_bytes(id)));
            all.filter(|bytes| wanted(bytes)).map(|bytes| String::from_utf8_lossy(bytes).into()).collect()
        };
        // Whole words never merge with their neighbours. A tokenizer of single bytes has only letters.
        let words = tokens(|bytes| matches!(bytes, [b' ', word @ ..] if is_letters(word)));
        let mut pieces = if words.len() >= 100 { words } else { tokens(is_letters) };
        if pieces.is_empty() {
            pieces = COMMON_WORDS.split(' ').map(|word| format!(" {word}")).collect();
        }
        Self { pieces, vocabulary }
    }

    pub(super) fn prompts(
        &self,
        arrivals: &[Arrival],
        prefix_len: usize,
        random: &mut Xoshiro256PlusPlus,
    ) -> Result<Vec<Prompt>> {
        let prefix: Vec<_> = self.draw(prefix_len, random).collect();
        arrivals.iter().map(|a| self.prompt(&prefix, a.input_len, a.output_len, random)).collect()
    }

    /// `own_len` tokens after the pieces of `prefix`. That includes any token that the server adds, such as BOS.
    pub(super) fn prompt(
        &self,
        prefix: &[&str],
        own_len: usize,
        output_len: usize,
        random: &mut Xoshiro256PlusPlus,
    ) -> Result<Prompt> {
        let wanted = prefix.len() + own_len;
        let added = self.vocabulary.map_or(Ok(0), |vocabulary| vocabulary.count(""))?;
        let mut pieces: Vec<_> = self.draw(own_len.saturating_sub(added).max(1), random).collect();
        let mut prompt = Prompt { due: 0.0, text: String::new(), input_len: 0, output_len };
        for _ in 0..ROUNDS {
            prompt.text = prefix.iter().chain(&pieces).copied().collect();
            prompt.input_len =
                self.vocabulary.map_or(Ok(wanted), |vocabulary| vocabulary.count(&prompt.text))?;
            if prompt.input_len == wanted {
                break;
            }
            pieces.truncate(pieces.len().saturating_sub(prompt.input_len.saturating_sub(wanted)).max(1));
            pieces.extend(self.draw(wanted.saturating_sub(prompt.input_len), random));
        }
        Ok(prompt)
    }

    fn draw(&self, count: usize, random: &mut Xoshiro256PlusPlus) -> impl Iterator<Item = &str> {
        (0..count).filter_map(|_| self.pieces.choose(random).map(String::as_str))
    }
}

fn is_letters(bytes: &[u8]) -> bool {
    !bytes.is_empty() && bytes.iter().all(u8::is_ascii_alphabetic)
}
