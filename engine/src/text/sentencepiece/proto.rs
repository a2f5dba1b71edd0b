//! The fields of `sentencepiece_model.proto` that bear on encoding.

#[derive(prost::Message)]
pub(super) struct Model {
    #[prost(message, repeated, tag = "1")]
    pub(super) pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    pub(super) trainer: Trainer,
    #[prost(message, required, tag = "3")]
    pub(super) normalizer: Normalizer,
}

/// A [`Model`], read without its pieces.
#[derive(prost::Message)]
pub(super) struct Settings {
    #[prost(message, required, tag = "2")]
    pub(super) trainer: Trainer,
}

#[derive(Clone, prost::Message)]
pub(in crate::text) struct Piece {
    #[prost(string, required, tag = "1")]
    pub(in crate::text) text: String,
    #[prost(float, required, tag = "2")]
    pub(in crate::text) score: f32,
    #[prost(enumeration = "Kind", optional, tag = "3", default = "Normal")]
    pub(in crate::text) kind: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(in crate::text) enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(prost::Message)]
pub(super) struct Trainer {
    #[prost(enumeration = "Algorithm", optional, tag = "3", default = "Unigram")]
    pub(super) algorithm: Option<i32>,
    #[prost(bool, required, tag = "35")]
    pub(super) byte_fallback: bool,
    #[prost(int32, optional, tag = "40", default = "0")]
    pub(super) unk_id: Option<i32>,
    #[prost(int32, optional, tag = "41", default = "1")]
    pub(super) bos_id: Option<i32>,
    #[prost(int32, optional, tag = "42", default = "2")]
    pub(super) eos_id: Option<i32>,
    #[prost(string, optional, tag = "45", default = "<unk>")]
    pub(super) unk_piece: Option<String>,
    #[prost(string, optional, tag = "46", default = "<s>")]
    pub(super) bos_piece: Option<String>,
    #[prost(string, optional, tag = "47", default = "</s>")]
    pub(super) eos_piece: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(super) enum Algorithm {
    Unigram = 1,
    Bpe = 2,
    Word = 3,
    Char = 4,
}

#[derive(prost::Message)]
pub(super) struct Normalizer {
    #[prost(bytes = "vec", required, tag = "2")]
    pub(super) precompiled_charsmap: Vec<u8>,
    #[prost(bool, required, tag = "3", default = "true")]
    pub(super) add_dummy_prefix: bool,
    #[prost(bool, required, tag = "4", default = "true")]
    pub(super) remove_extra_whitespaces: bool,
    #[prost(bool, required, tag = "5", default = "true")]
    pub(super) escape_whitespaces: bool,
}
