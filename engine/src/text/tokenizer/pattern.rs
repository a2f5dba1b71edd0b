//! What a normalizer replaces, and what a pre-tokenizer cuts text at.

use std::ops::Range;

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::Result;

/// How GPT-2's pattern and its descendants end: a run of white space leaves its last character to the next word.
const SPACES: &str = r"|\s+(?!\S)|\s+";

pub(super) enum Pattern {
    Character(char),
    Class(fn(char) -> bool),
    Regex(Regex),
    /// A pattern that ends in [`SPACES`], without its look-ahead. With it, the engine would backtrack,
    /// which is slow, and fails on a run of a million spaces.
    Words {
        any: Regex,
        before_spaces: Regex,
    },
}

impl Pattern {
    /// A `pattern` of `tokenizer.json`.
    pub(super) fn parse(json: &Value) -> Result<Self> {
        match json["String"].as_str() {
            Some(text) => {
                text.parse().map(Self::Character).or_else(|_| Self::regex(&fancy_regex::escape(text)))
            }
            None => Self::regex(&String::deserialize(&json["Regex"])?),
        }
    }

    pub(super) fn regex(pattern: &str) -> Result<Self> {
        // In Oniguruma, which the library uses from Python, `^` and `$` match at every line.
        Ok(match pattern.strip_suffix(SPACES).filter(|head| !head.contains("(?<")) {
            Some(head) => Self::Words {
                any: Regex::new(&format!(r"(?m){head}|\s+"))?,
                before_spaces: Regex::new(&format!(r"(?m)\A(?:{head})"))?,
            },
            None => Self::Regex(Regex::new(&format!("(?m){pattern}"))?),
        })
    }

    /// Gives `part` all of `text` in order: each match, and each stretch between them, with whether it is a match.
    pub(super) fn parts(
        &self,
        text: &str,
        mut part: impl FnMut(Range<usize>, bool) -> Result<()>,
    ) -> Result<()> {
        let (mut from, mut done) = (0, 0);
        while from <= text.len()
            && let Some(found) = self.find(text, from)?
        {
            if done < found.start {
                part(done..found.start, false)?;
            }
            // An empty match cannot follow another directly.
            if found.end > done || from == 0 {
                part(found.clone(), true)?;
            }
            done = found.end;
            from = done
                + if found.is_empty() { text[done..].chars().next().map_or(1, char::len_utf8) } else { 0 };
        }
        if done < text.len() { part(done..text.len(), false) } else { Ok(()) }
    }

    fn find(&self, text: &str, from: usize) -> Result<Option<Range<usize>>> {
        let at = |(start, found): (usize, &str)| from + start..from + start + found.len();
        Ok(match self {
            Self::Character(character) => text[from..].match_indices(*character).next().map(at),
            Self::Class(is_in) => text[from..].match_indices(*is_in).next().map(at),
            Self::Regex(regex) => regex.find_from_pos(text, from)?.map(|found| found.range()),
            Self::Words { any, before_spaces } => {
                let Some(found) = any.find_from_pos(text, from)? else { return Ok(None) };
                let last = found.as_str().char_indices().next_back().map_or(0, |(at, _)| at);
                let leaves_last = last > 0
                    && found.end() < text.len()
                    && found.as_str().chars().all(char::is_whitespace)
                    && !before_spaces.is_match(&text[found.start()..])?;
                Some(if leaves_last { found.start()..found.start() + last } else { found.range() })
            }
        })
    }
}
