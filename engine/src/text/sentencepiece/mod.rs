//! A SentencePiece `tokenizer.model`, converted as transformers converts it.

mod proto;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde_json::json;

use self::proto::{Algorithm, Model, Settings};
pub(super) use self::proto::{Kind, Piece};
use super::Error;
use super::token_config::{AddedToken, Class, TokenConfig};
use super::tokenizer::definition::{
    self, BpeDefinition, Definition, Merge, UnigramDefinition, isolate, metaspace, replace,
};

/// Finding a piece's merges takes the square of its length.
const MAX_PIECE_BYTES: usize = 256;

pub(super) fn read(path: &Path, config: &TokenConfig) -> Result<Definition, Error> {
    let (mut model, has_class) = (read_model(path)?, config.class != Class::Generic);
    let mut this = if has_class {
        // A class takes any model for BPE, and merges by id, where the sentencepiece library goes by score.
        Definition::of(definition::Model::Bpe(bpe(&model, &Vec::from_iter(&model.pieces))))
    } else {
        rename_pieces(&mut model, config)?;
        with_own_settings(&model, config.get("legacy")?.unwrap_or(true))
    };
    let is_added =
        |piece: &&Piece| piece.kind() == Kind::Control || (piece.kind() == Kind::UserDefined && has_class);
    let token = |piece: &Piece| AddedToken {
        content: piece.text.clone(),
        special: piece.kind() == Kind::Control,
        normalized: Some(false),
        ..AddedToken::default()
    };
    this.pieces = Some(model.pieces.iter().filter(is_added).map(token).collect());
    Ok(this)
}

/// The tokenizer of a BPE model of which only the pieces are known. The error is what is wrong with them.
pub(super) fn from_pieces(pieces: Vec<Piece>, has_prefix: bool, legacy: bool) -> Result<Definition, String> {
    let mut model = Model::default();
    model.trainer.set_algorithm(Algorithm::Bpe);
    model.trainer.byte_fallback = pieces.iter().any(|piece| piece.kind() == Kind::Byte);
    (model.normalizer.add_dummy_prefix, model.normalizer.remove_extra_whitespaces) = (has_prefix, false);
    model.pieces = pieces;
    fault(&model).map_or_else(|| Ok(with_own_settings(&model, legacy)), Err)
}

/// The special tokens that a model names. [`read`] reports a damaged file.
pub(super) fn roles(path: &Path) -> Vec<(&'static str, String)> {
    let settings = std::fs::read(path).ok().and_then(|bytes| Settings::decode(&bytes[..]).ok());
    let trainer = settings.unwrap_or_default().trainer;
    let roles = [
        ("bos_token", trainer.bos_id(), trainer.bos_piece()),
        ("eos_token", trainer.eos_id(), trainer.eos_piece()),
        ("unk_token", trainer.unk_id(), trainer.unk_piece()),
    ];
    roles.into_iter().filter(|&(_, id, _)| id >= 0).map(|(role, _, text)| (role, text.into())).collect()
}

/// A checkpoint may give a reserved piece another text.
fn rename_pieces(model: &mut Model, config: &TokenConfig) -> Result<(), Error> {
    let texts: HashSet<_> = model.pieces.iter().map(|piece| piece.text.clone()).collect();
    for (id, token) in config.added_tokens(&[])? {
        let is_new = (1..=MAX_PIECE_BYTES).contains(&token.content.len()) && !texts.contains(&token.content);
        if let Some(piece) = model.pieces.get_mut(id as usize).filter(|_| is_new) {
            piece.text = token.content;
        }
    }
    Ok(())
}

/// Under no class, every stage follows the model's settings.
fn with_own_settings(model: &Model, legacy: bool) -> Definition {
    let of_kind = |kind| model.pieces.iter().filter(move |piece| piece.kind() == kind);
    let mut user_defined: Vec<_> = of_kind(Kind::UserDefined).map(|piece| piece.text.clone()).collect();
    user_defined.sort_by_key(|text| Reverse(text.len()));
    let pattern: Vec<_> = user_defined.iter().map(|text| fancy_regex::escape(text)).collect();
    let isolated = (!pattern.is_empty()).then(|| isolate(&pattern.join("|")));

    let mut this = Definition::of(if model.trainer.algorithm() == Algorithm::Unigram {
        definition::Model::unigram(UnigramDefinition {
            vocab: model.pieces.iter().map(|piece| (piece.text.clone(), piece.score.into())).collect(),
            unk_id: model
                .pieces
                .iter()
                .zip(0..)
                .find(|(piece, _)| piece.kind() == Kind::Unknown)
                .map(|(_, id)| id),
            byte_fallback: model.trainer.byte_fallback,
        })
    } else {
        let mut normal: Vec<_> = of_kind(Kind::Normal).collect();
        normal.sort_by(|a, b| b.score.partial_cmp(&a.score).expect("scores are finite"));
        definition::Model::Bpe(BpeDefinition { ignore_merges: isolated.is_some(), ..bpe(model, &normal) })
    });

    let (settings, prefix) = (&model.normalizer, model.normalizer.add_dummy_prefix);
    let (map, trims) =
        (BASE64_STANDARD.encode(&settings.precompiled_charsmap), settings.remove_extra_whitespaces);
    this.normalizer = json!({"type": "Sequence", "normalizers": [
        (!map.is_empty()).then(|| json!({"type": "Precompiled", "precompiled_charsmap": map})),
        trims.then(|| replace(json!({"Regex": r"\A +| +\z"}), "")),
        trims.then(|| replace(json!({"Regex": " {2,}"}), " ")),
        settings.escape_whitespaces.then(|| replace(json!({"String": " "}), "▁")),
        (prefix && legacy).then(|| replace(json!({"Regex": r"\A▁"}), "▁▁")),
    ]});
    let prefixed = prefix.then(|| metaspace(if legacy { "always" } else { "first" }));
    this.use_pieces(json!({"type": "Sequence", "pretokenizers": [prefixed, isolated]}), prefix);
    Definition { user_defined, has_raw_tokens: prefix, ..this }
}

/// Pairs of the pieces `merging` merge in the order of the pieces that they make.
fn bpe(model: &Model, merging: &[&Piece]) -> BpeDefinition {
    let texts: HashSet<&str> = merging.iter().map(|piece| &*piece.text).collect();
    let merges = merging.iter().flat_map(|piece| Merge::all_into(&piece.text, |text| texts.contains(text)));
    let unknown = model.pieces.iter().find(|piece| piece.kind() == Kind::Unknown);
    BpeDefinition {
        vocab: model.pieces.iter().map(|piece| piece.text.clone()).zip(0..).collect(),
        merges: merges.collect(),
        unk_token: unknown.map(|piece| piece.text.clone()),
        fuse_unk: true,
        byte_fallback: model.trainer.byte_fallback,
        ..BpeDefinition::default()
    }
}

fn read_model(path: &Path) -> Result<Model, Error> {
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
    fault(&model).map_or(Ok(model), |fault| Err(foreign(&fault)))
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
