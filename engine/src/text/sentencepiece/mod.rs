//! A SentencePiece `tokenizer.model`, converted as transformers converts it, but for the order of merges.

mod proto;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::Path;

use prost::Message;
use serde_json::{Value, json};
use tokenizers::models::unigram::Unigram;

use self::proto::{Algorithm, Kind, Model, Piece};
use super::Error;
use super::token_config::{AddedToken, Class, TokenConfig};
use super::tokenizer::definition::{self, BpeDefinition, Definition, Merge};

/// Finding a piece's merges takes the square of its length.
const MAX_PIECE_BYTES: usize = 256;

pub(super) fn read(path: &Path, config: &TokenConfig) -> Result<Definition, Error> {
    let mut model = read_model(path, config.class)?;
    // A checkpoint may give a reserved piece another text.
    let texts: HashSet<_> = model.pieces.iter().map(|piece| piece.text.clone()).collect();
    for (id, token) in config.added_tokens(&[])? {
        let is_new = !token.content.is_empty() && !texts.contains(&token.content);
        if let Some(piece) = model.pieces.get_mut(id as usize).filter(|_| is_new) {
            piece.text = token.content;
        }
    }
    let of_kind = |kind| model.pieces.iter().filter(move |piece| piece.kind() == kind);
    let mut user_defined: Vec<_> = of_kind(Kind::UserDefined).map(|piece| piece.text.clone()).collect();
    user_defined.sort_by_key(|text| Reverse(text.len()));
    let pattern: Vec<_> = user_defined.iter().map(|text| fancy_regex::escape(text)).collect();
    let isolated = if pattern.is_empty() { Value::Null } else { definition::isolate(&pattern.join("|")) };

    let mut this = Definition::of(match model.trainer.algorithm() {
        Algorithm::Unigram => unigram(&model).map_err(|error| Error::damaged(path, error))?,
        _ => definition::Model::Bpe(BpeDefinition { whole: user_defined, ..bpe(&model) }),
    });
    let (prefix, legacy) = (model.normalizer.add_dummy_prefix, config.get("legacy")?.unwrap_or(true));
    let replace = |from, to| json!({"type": "Replace", "pattern": {"Regex": from}, "content": to});
    let mut steps = Vec::new();
    if model.normalizer.remove_extra_whitespaces {
        steps.extend([replace(r"\A +| +\z", ""), replace(" {2,}", " ")]);
    }
    if prefix && legacy {
        steps.push(json!({"type": "Prepend", "prepend": "▁"}));
    }
    this.normalizer = json!({"type": "Sequence", "normalizers": steps});
    this.use_metaspace(if prefix && !legacy { "first" } else { "never" }, prefix, isolated);

    let is_added = |piece: &&Piece| {
        piece.kind() == Kind::Control || (piece.kind() == Kind::UserDefined && config.class != Class::Generic)
    };
    let token = |piece: &Piece| AddedToken {
        content: piece.text.clone(),
        special: piece.kind() == Kind::Control,
        normalized: Some(false),
        ..AddedToken::default()
    };
    this.pieces = Some(model.pieces.iter().filter(is_added).map(token).collect());
    Ok(this)
}

/// Pairs merge by the score of the piece that they make, as in the sentencepiece library. transformers
/// breaks ties by piece, or goes by id alone. Llama's and Mistral's runs of spaces have low ids and share
/// the worst score, so there indented text gets other ids than it had in training.
fn bpe(model: &Model) -> BpeDefinition {
    let mut normal: Vec<_> = model.pieces.iter().filter(|piece| piece.kind() == Kind::Normal).collect();
    normal.sort_by(|a, b| b.score.total_cmp(&a.score));
    let texts: HashSet<&str> = normal.iter().map(|piece| &*piece.text).collect();
    let mut bpe = BpeDefinition {
        vocab: model.pieces.iter().map(|piece| piece.text.clone()).zip(0..).collect(),
        unk_token: model
            .pieces
            .iter()
            .find(|piece| piece.kind() == Kind::Unknown)
            .map(|piece| piece.text.clone()),
        fuse_unk: true,
        byte_fallback: model.trainer.byte_fallback,
        ..BpeDefinition::default()
    };
    for (rank, equals) in (0..).zip(normal.chunk_by(|a, b| a.score == b.score)) {
        bpe.merges.extend(
            equals.iter().flat_map(|piece| Merge::all_into(&piece.text, |text| texts.contains(text))),
        );
        bpe.ranks.resize(bpe.merges.len(), rank);
    }
    bpe
}

fn unigram(model: &Model) -> tokenizers::Result<definition::Model> {
    let pieces = model.pieces.iter().map(|piece| (piece.text.clone(), piece.score.into())).collect();
    let unknown = model.pieces.iter().position(|piece| piece.kind() == Kind::Unknown);
    Ok(definition::Model::Other(Box::new(
        Unigram::from(pieces, unknown, model.trainer.byte_fallback)?.into(),
    )))
}

fn read_model(path: &Path, class: Class) -> Result<Model, Error> {
    let refuse = |reason: String, help| Error::File { path: path.into(), reason, help };
    let bytes = std::fs::read(path).map_err(|error| Error::damaged(path, error))?;
    if bytes.starts_with(b"version https://git-lfs.") {
        let help = "run `git lfs install && git lfs pull` in that folder, or give the model's hub name";
        return Err(refuse("it is a Git LFS pointer, not the file itself".into(), help));
    }
    let help = "copy tokenizer.json from the model's publisher, or save one with transformers";
    let foreign =
        |fault: &dyn std::fmt::Display| refuse(format!("it is not a SentencePiece model: {fault}"), help);
    let model = Model::decode(&bytes[..]).map_err(|error| foreign(&error))?;
    if let Some(fault) = fault(&model) {
        return Err(foreign(&fault));
    }
    match model.unsupported_feature(class == Class::Generic || model.trainer.algorithm() != Algorithm::Bpe) {
        Some(feature) => Err(refuse(format!("it has {feature}, which is not supported"), help)),
        None => Ok(model),
    }
}

/// What would lose text, or give two pieces one id.
fn fault(Model { pieces, trainer, .. }: &Model) -> Option<String> {
    if pieces.is_empty() {
        return Some("it has no pieces".into());
    }
    let mut texts = HashSet::new();
    for (id, Piece { text, score, .. }) in pieces.iter().enumerate() {
        if !(1..=MAX_PIECE_BYTES).contains(&text.len()) || !score.is_finite() || !texts.insert(&**text) {
            return Some(format!("piece {id} is empty, too long, repeated or without a score"));
        }
    }
    let mut bytes = (0..=u8::MAX).filter(|_| trainer.byte_fallback).map(|byte| format!("<0x{byte:02X}>"));
    if let Some(missing) = bytes.find(|text| !texts.contains(&**text)) {
        return Some(format!("it has byte_fallback, but no piece {missing}"));
    }
    pieces
        .iter()
        .all(|piece| piece.kind() != Kind::Unknown)
        .then(|| "it has no piece for unknown text".into())
}
