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

#[derive(prost::Message)]
pub(super) struct Piece {
    #[prost(string, required, tag = "1")]
    pub(super) text: String,
    #[prost(float, required, tag = "2")]
    pub(super) score: f32,
    #[prost(enumeration = "Kind", optional, tag = "3", default = "Normal")]
    pub(super) kind: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(super) enum Kind {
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
    #[prost(bool, required, tag = "24")]
    treat_whitespace_as_suffix: bool,
    #[prost(bool, required, tag = "35")]
    pub(super) byte_fallback: bool,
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
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, required, tag = "3", default = "true")]
    pub(super) add_dummy_prefix: bool,
    #[prost(bool, required, tag = "4", default = "true")]
    pub(super) remove_extra_whitespaces: bool,
    #[prost(bool, required, tag = "5", default = "true")]
    escape_whitespaces: bool,
}

impl Model {
    /// The first thing about it that cannot be done. `normalizes` says whether its normalizer counts.
    pub(super) fn unsupported_feature(&self, normalizes: bool) -> Option<&'static str> {
        let Self { trainer, normalizer, .. } = self;
        let features = [
            (
                matches!(trainer.algorithm(), Algorithm::Word | Algorithm::Char),
                "a model_type other than BPE or unigram",
            ),
            (trainer.treat_whitespace_as_suffix, "treat_whitespace_as_suffix"),
            (
                normalizes && !normalizer.precompiled_charsmap.is_empty(),
                "a normalization rule other than identity",
            ),
            (!normalizer.escape_whitespaces, "escape_whitespaces switched off"),
        ];
        features.into_iter().find_map(|(used, name)| used.then_some(name))
    }
}
