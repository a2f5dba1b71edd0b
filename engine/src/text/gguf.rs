//! The tokenizer in a GGUF file, rebuilt as the `tokenizer.json` that it was converted from.

use std::collections::HashMap;
use std::path::Path;

use everyarch_backend_api::TokenId;
use serde_json::{Map, Value, json};

use super::Error;
use super::sentencepiece::{self, Kind, Piece};
use super::token_config::{AddedToken, ListedToken};
use super::tokenizer::definition::{
    BpeDefinition, Definition, LLAMA3_WORDS, Merge, Model, QWEN2_WORDS, QWEN3_5_WORDS, TEKKEN_WORDS, replace,
};
use crate::checkpoint::gguf::{Header, Vocabulary, quoted};

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const O200K_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// What a value of `tokenizer.ggml.pre` stands for, with a vocabulary of bytes.
#[derive(Clone, Copy, Default)]
struct Style {
    /// The pattern of a word, unless it is GPT-2's.
    words: Option<&'static str>,
    is_composed: bool,
    /// A word that is a token is not merged.
    ignores_merges: bool,
    /// Where the file does not say.
    adds_bos: bool,
}

impl Style {
    fn named(name: &str) -> Option<Self> {
        let cut_by = |words| Self { words: Some(words), ..Self::default() };
        Some(match name {
            // SmolLM2's file also cuts at each digit, but its class in transformers does not.
            "gpt-2" | "smollm" | "refact" | "granite-docling" => Self::default(),
            "llama-bpe" | "llama3" | "llama-v3" => {
                Self { ignores_merges: true, adds_bos: true, ..cut_by(LLAMA3_WORDS) }
            }
            "smaug-bpe" => Self { ignores_merges: true, ..cut_by(LLAMA3_WORDS) },
            "dbrx" => cut_by(LLAMA3_WORDS),
            "qwen2" | "deepseek-r1-qwen" => Self { is_composed: true, ..cut_by(QWEN2_WORDS) },
            "qwen35" => Self { is_composed: true, ..cut_by(QWEN3_5_WORDS) },
            "tekken" | "pixtral" => Self { ignores_merges: true, adds_bos: true, ..cut_by(TEKKEN_WORDS) },
            "gpt-4o" => Self { ignores_merges: true, ..cut_by(O200K_WORDS) },
            _ => return None,
        })
    }
}

fn open(path: &Path) -> Result<Header, Error> {
    Header::open(path).map_err(|fault| Error::damaged(path, format_args!("it {fault}")))
}

fn flag(header: &Header, name: &str) -> Option<bool> {
    header.fields.get(&format!("tokenizer.ggml.{name}"))?.as_bool()
}

fn role(header: &Header, role: &str) -> Option<(usize, String)> {
    let id =
        usize::try_from(header.fields.get(&format!("tokenizer.ggml.{role}_token_id"))?.as_u64()?).ok()?;
    Some((id, header.vocabulary.tokens.get(id)?.clone()))
}

/// What the file's `tokenizer_config.json` would hold.
pub(super) fn config(path: &Path) -> Result<Map<String, Value>, Error> {
    let (header, mut config) = (open(path)?, Map::new());
    for (own, name) in [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")] {
        config.extend(role(&header, own).map(|(_, text)| (format!("{name}_token"), text.into())));
    }
    let adds_bos = header.text(MODEL) != Some("gpt2")
        || header.text(PRE).and_then(Style::named).is_some_and(|style| style.adds_bos);
    config.insert("add_bos_token".into(), flag(&header, "add_bos_token").unwrap_or(adds_bos).into());
    config.insert("added_tokens_decoder".into(), Map::new().into());
    config.insert("add_eos_token".into(), flag(&header, "add_eos_token").into());
    let [default, tool_use] =
        ["", ".tool_use"].map(|name| header.text(&format!("tokenizer.chat_template{name}")));
    config.insert("chat_template".into(), json!({ "default": default, "tool_use": tool_use }));
    Ok(config)
}

/// None if the file has no vocabulary.
pub(super) fn read(path: &Path) -> Result<Option<Definition>, Error> {
    let header = open(path)?;
    let Vocabulary { tokens, kinds, .. } = &header.vocabulary;
    let unknown = |key| Error::File {
        path: path.into(),
        reason: match header.text(key) {
            Some(name) => format!("its {key} is {}, which is not supported", quoted(name)),
            None => format!("it has no {key}, which says how text is cut up"),
        },
        help: "take the tokenizer from the original model, with --tokenizer OWNER/NAME or a folder",
    };
    if tokens.is_empty() {
        return Ok(None);
    } else if kinds.len() != tokens.len() {
        return Err(Error::damaged(
            path,
            format_args!("it has {} tokens, and types for {}", tokens.len(), kinds.len()),
        ));
    }
    let mut pieces = pieces(&header);
    let added_tokens = added_tokens(&header, &mut pieces);
    let mut this = match (header.text(MODEL), header.text(PRE)) {
        (Some("llama"), _) => with_scores(&header, &pieces),
        (Some("gemma4"), _) | (Some("gpt2"), Some("gemma4")) => with_merges(&header, &pieces).map(|bpe| {
            let mut this = Definition::of(Model::Bpe(BpeDefinition { byte_fallback: true, ..bpe }));
            this.normalizer = replace(json!({"String": " "}), "▁");
            this.use_pieces(Value::Null, false);
            this
        }),
        (Some("gpt2"), name) => {
            let style = name.and_then(Style::named).ok_or_else(|| unknown(PRE))?;
            with_merges(&header, &pieces).map(|bpe| {
                let mut this =
                    Definition::of(Model::Bpe(BpeDefinition { ignore_merges: style.ignores_merges, ..bpe }));
                let is_composed = flag(&header, "normalizer.nfc").unwrap_or(style.is_composed);
                this.normalizer = is_composed.then(|| json!({"type": "NFC"})).into();
                this.use_byte_level(style.words, flag(&header, "add_space_prefix") == Some(true));
                this
            })
        }
        _ => return Err(unknown(MODEL)),
    }
    .map_err(|reason| Error::damaged(path, reason))?;
    if let Model::Bpe(bpe) = &mut this.model {
        bpe.vocab.retain(|text, &mut id| !is_padding(text, id));
    }
    Ok(Some(Definition { added_tokens, pieces: None, ..this }))
}

/// The converter gives such names to the rows of the embedding table that have no token.
fn is_padding(text: &str, id: TokenId) -> bool {
    text.strip_prefix("[PAD").and_then(|rest| rest.strip_suffix(']')?.parse().ok()) == Some(id)
}

fn pieces(header: &Header) -> Vec<Piece> {
    let Vocabulary { tokens, kinds, scores, .. } = &header.vocabulary;
    let piece = |((text, &kind), id): ((&String, &i32), TokenId)| Piece {
        text: text.clone(),
        score: scores.get(id as usize).copied().unwrap_or(f32::NAN),
        kind: Some(if is_padding(text, id) { Kind::Unused as i32 } else { kind }),
    };
    tokens.iter().zip(kinds).zip(0..).map(piece).collect()
}

fn is_phi3(header: &Header) -> bool {
    (header.text("general.architecture"), header.text(MODEL)) == (Some("phi3"), Some("llama"))
}

/// The tokens that are looked for before the text is cut up. SentencePiece's runs of spaces are not among them,
/// and get back the spelling that the converter took from them.
fn added_tokens(header: &Header, pieces: &mut [Piece]) -> Vec<ListedToken> {
    let (mut added, is_sentencepiece) = (Vec::new(), header.text(MODEL) == Some("llama"));
    for (piece, id) in pieces.iter_mut().zip(0..) {
        let special = match piece.kind() {
            Kind::UserDefined if is_sentencepiece && piece.text.chars().all(|it| it == ' ' || it == '▁') => {
                piece.text = piece.text.replace(' ', "▁");
                continue;
            }
            Kind::UserDefined => false,
            Kind::Control | Kind::Unknown => true,
            Kind::Normal | Kind::Unused | Kind::Byte => continue,
        };
        // Phi-3's template counts on its tokens to take in the line ends that follow. GGUF has no key for that.
        let rstrip = is_phi3(header) && !["<unk>", "<s>", "<|endoftext|>"].contains(&&*piece.text);
        let content = piece.text.clone();
        let token = AddedToken { content, special, rstrip, normalized: Some(false), ..AddedToken::default() };
        added.push(ListedToken { id, token });
        if is_sentencepiece {
            piece.set_kind(Kind::Control);
        }
    }
    added
}

fn with_scores(header: &Header, pieces: &[Piece]) -> Result<Definition, String> {
    let mut pieces = pieces.to_vec();
    let is_unknown = |&kind: &i32| kind == Kind::Unknown as i32;
    let unknown =
        role(header, "unknown").map(|(id, _)| id).or(header.vocabulary.kinds.iter().position(is_unknown));
    pieces[unknown.unwrap_or(0)].set_kind(Kind::Unknown);
    let scheme = header.text("tokenizer.ggml.metaspace.prepend_scheme");
    let has_prefix = flag(header, "add_space_prefix").unwrap_or(scheme != Some("never"));
    sentencepiece::from_pieces(
        pieces,
        has_prefix,
        scheme.map_or(is_phi3(header), |scheme| scheme == "always"),
    )
}

fn with_merges(header: &Header, pieces: &[Piece]) -> Result<BpeDefinition, String> {
    let mut vocab = HashMap::with_capacity(pieces.len());
    for (piece, id) in pieces.iter().zip(0..) {
        vocab.entry(piece.text.clone()).or_insert(id);
    }
    let merges =
        header.vocabulary.merges.iter().map(|line| Merge::from_line(line)).collect::<Result<Vec<_>, _>>()?;
    if merges.is_empty() {
        return Err("it has no merges".into());
    }
    Ok(BpeDefinition { vocab, merges, ..BpeDefinition::default() })
}
