//! Vocabularies that rank strings of bytes and list no merges: Llama 3's own `tokenizer.model`, which
//! is tiktoken's format, and Mistral's `tekken.json`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use everyarch_backend_api::TokenId;
use serde::Deserialize;

use super::definition::{BpeDefinition, Definition, LLAMA3_WORDS, Merge, Model};
use crate::text::token_config::{AddedToken, ListedToken, TokenConfig};
use crate::text::vocabulary::byte_level_character;
use crate::text::{self, Error};

/// By id, those of a `tekken.json` that lists none, as Mistral NeMo's does.
const FIRST_TEKKEN_SPECIALS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] \
    [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] \
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";
const MAX_SPECIAL_TOKENS: TokenId = 1 << 16;

/// Whether a `tokenizer.model` is tiktoken's rather than SentencePiece's.
pub(super) fn is_its_file(path: &Path) -> bool {
    let first_line = || BufReader::new(File::open(path).ok()?.take(256)).lines().next()?.ok();
    first_line().is_some_and(|line| entry(line.trim_start_matches('\u{feff}')).is_some())
}

pub(super) fn read(path: &Path, config: &TokenConfig) -> Result<Definition, Error> {
    let file = text::read(path).map_err(|error| Error::damaged(path, error))?;
    let lines = file.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    let entries = lines.map(|(line, number)| {
        entry(line)
            .ok_or_else(|| Error::damaged(path, format_args!("line {number} is not base64 and a rank")))
    });
    // The file names no pattern, and transformers takes Llama 3's.
    let mut this = definition(entries.collect::<Result<_, _>>()?, LLAMA3_WORDS, path)?;
    let (added, first) = (config.added_tokens(&[])?, this.model.size());
    let end = added.last_key_value().map_or(0, |(&id, _)| id.saturating_add(1));
    this.added_tokens = specials(first..end, path, |id| {
        added.get(&id).map_or_else(|| format!("<|reserved_token_{id}|>"), |token| token.content.clone())
    })?;
    Ok(this)
}

#[derive(Deserialize)]
struct Tekken {
    config: TekkenConfig,
    vocab: Vec<TekkenToken>,
    special_tokens: Option<Vec<TekkenSpecial>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    default_vocab_size: Option<TokenId>,
    default_num_special_tokens: Option<TokenId>,
}

#[derive(Deserialize)]
struct TekkenToken {
    token_bytes: String,
}

#[derive(Deserialize)]
struct TekkenSpecial {
    rank: TokenId,
    token_str: String,
}

pub(super) fn read_tekken(path: &Path) -> Result<Definition, Error> {
    let json = text::read(path).map_err(|error| Error::damaged(path, error))?;
    let Tekken { config, vocab, special_tokens } =
        serde_json::from_str(&json).map_err(|error| Error::damaged(path, error))?;
    let named: HashMap<_, _> = match special_tokens {
        Some(listed) => listed.into_iter().map(|token| (token.rank, token.token_str)).collect(),
        None => (0..).zip(FIRST_TEKKEN_SPECIALS.split(' ').map(str::to_owned)).collect(),
    };
    let first = config.default_num_special_tokens.unwrap_or(named.len() as TokenId);
    let added =
        specials(0..first, path, |id| named.get(&id).cloned().unwrap_or_else(|| format!("<SPECIAL_{id}>")))?;
    let entries =
        vocab.iter().zip(first..config.default_vocab_size.unwrap_or(TokenId::MAX)).map(|(token, id)| {
            let text = spelled(&token.token_bytes);
            Ok((text.ok_or_else(|| Error::damaged(path, format_args!("token {id} is not base64")))?, id))
        });
    let mut this = definition(entries.collect::<Result<_, _>>()?, &config.pattern, path)?;
    if let Model::Bpe(bpe) = &mut this.model {
        bpe.vocab.extend(added.iter().map(|listed| (listed.token.content.clone(), listed.id)));
    }
    Ok(Definition { added_tokens: added, ..this })
}

fn entry(line: &str) -> Option<(String, TokenId)> {
    let (token, rank) = line.trim().split_once([' ', '\t'])?;
    Some((spelled(token)?, rank.trim().parse().ok()?))
}

fn spelled(base64: &str) -> Option<String> {
    Some(BASE64_STANDARD.decode(base64).ok()?.into_iter().map(byte_level_character).collect())
}

fn specials(
    ids: std::ops::Range<TokenId>,
    path: &Path,
    text: impl Fn(TokenId) -> String,
) -> Result<Vec<ListedToken>, Error> {
    if ids.len() > MAX_SPECIAL_TOKENS as usize {
        return Err(Error::damaged(path, format_args!("it would have {} special tokens", ids.len())));
    }
    Ok(ids.map(|id| ListedToken { id, token: AddedToken::special(text(id)) }).collect())
}

fn definition(vocab: HashMap<String, TokenId>, pattern: &str, path: &Path) -> Result<Definition, Error> {
    if let Some(byte) =
        (0..=u8::MAX).find(|&byte| !vocab.contains_key(&byte_level_character(byte).to_string()))
    {
        return Err(Error::damaged(path, format_args!("it has no token for the byte {byte:#04x}")));
    }
    let mut tokens: Vec<_> = vocab.iter().map(|(text, id)| (id, text)).collect();
    tokens.sort_unstable();
    let mut merges = Vec::new();
    for (_, text) in tokens {
        let first = merges.len();
        merges.extend(Merge::all_into(text, |half| vocab.contains_key(half)));
        merges[first..].sort_by_key(|Merge([left, _])| vocab[left]);
    }
    let bpe = BpeDefinition { vocab, merges, ignore_merges: true, ..BpeDefinition::default() };
    let mut this = Definition::of(Model::Bpe(bpe));
    this.use_byte_level(Some(pattern), false);
    Ok(this)
}
