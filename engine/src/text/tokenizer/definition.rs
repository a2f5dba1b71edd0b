//! A tokenizer in the terms of `tokenizer.json`, whichever files it came from.

use std::collections::HashMap;
use std::path::Path;

use everyarch_backend_api::TokenId;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{Encoding, Model as _, ModelWrapper, PostProcessor, PostProcessorWrapper, Token};

use super::{Format, MERGES, tiktoken};
use crate::text::token_config::{AddedToken, Class, ListedToken, TokenConfig};
use crate::text::{Error, read, sentencepiece};

const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Deserialize)]
pub(in crate::text) struct Definition<M = Model> {
    #[serde(default)]
    pub(in crate::text) added_tokens: Vec<ListedToken>,
    #[serde(default)]
    pub(in crate::text) normalizer: Value,
    #[serde(default)]
    pub(in crate::text) pre_tokenizer: Value,
    #[serde(default)]
    pub(in crate::text) post_processor: Value,
    #[serde(default)]
    pub(in crate::text) decoder: Value,
    pub(in crate::text) model: M,
    /// Of a SentencePiece model: the pieces that are added tokens, unless a config lists others.
    #[serde(skip)]
    pub(in crate::text) pieces: Option<Vec<AddedToken>>,
}

pub(in crate::text) enum Model {
    Bpe(BpeDefinition),
    Other(Box<ModelWrapper>),
}

#[derive(Default, Deserialize)]
pub(in crate::text) struct BpeDefinition {
    pub(in crate::text) vocab: HashMap<String, TokenId>,
    pub(in crate::text) merges: Vec<Merge>,
    pub(in crate::text) unk_token: Option<String>,
    #[serde(default)]
    pub(in crate::text) fuse_unk: bool,
    #[serde(default)]
    pub(in crate::text) byte_fallback: bool,
    #[serde(default)]
    pub(in crate::text) ignore_merges: bool,
    pub(in crate::text) continuing_subword_prefix: Option<String>,
    pub(in crate::text) end_of_word_suffix: Option<String>,
    /// Each merge's rank, where that is not its place in the list.
    #[serde(skip)]
    pub(in crate::text) ranks: Vec<u32>,
    /// The tokens that a word can be without merges, where that is not all of them.
    #[serde(skip)]
    pub(in crate::text) whole: Vec<String>,
}

#[derive(Deserialize)]
#[serde(try_from = "SavedMerge")]
pub(in crate::text) struct Merge(pub(in crate::text) [String; 2]);

#[derive(Deserialize)]
#[serde(untagged)]
enum SavedMerge {
    Line(String),
    Pair([String; 2]),
}

impl TryFrom<SavedMerge> for Merge {
    type Error = String;

    fn try_from(saved: SavedMerge) -> Result<Self, String> {
        match saved {
            SavedMerge::Pair(pair) => Ok(Self(pair)),
            SavedMerge::Line(line) => match line.split_once(' ') {
                Some((left, right)) if !right.contains(' ') => Ok(Self([left.into(), right.into()])),
                _ => Err(format!("the merge {line:.80?} is not two tokens with a space between them")),
            },
        }
    }
}

impl Merge {
    /// Each way to make `token` of two others that `is_token`.
    pub(in crate::text) fn all_into(
        token: &str,
        is_token: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = Self> {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        halves
            .filter(move |(left, right)| is_token(left) && is_token(right))
            .map(|(l, r)| Self([l.into(), r.into()]))
    }
}

impl Model {
    pub(super) fn id(&self, text: &str) -> Option<TokenId> {
        match self {
            Self::Bpe(bpe) => bpe.vocab.get(text).copied(),
            Self::Other(model) => model.token_to_id(text),
        }
    }

    pub(super) fn size(&self) -> TokenId {
        match self {
            Self::Bpe(bpe) => bpe.vocab.len() as TokenId,
            Self::Other(model) => model.get_vocab_size() as TokenId,
        }
    }

    pub(super) fn vocab(&self) -> HashMap<String, TokenId> {
        match self {
            Self::Bpe(bpe) => bpe.vocab.clone(),
            Self::Other(model) => model.get_vocab(),
        }
    }
}

impl<M> Definition<M> {
    fn map<N>(self, change: impl FnOnce(M) -> N) -> Definition<N> {
        let Self { added_tokens, normalizer, pre_tokenizer, post_processor, decoder, model, pieces } = self;
        Definition {
            added_tokens,
            normalizer,
            pre_tokenizer,
            post_processor,
            decoder,
            model: change(model),
            pieces,
        }
    }
}

impl Definition {
    /// A model with no other stage.
    pub(in crate::text) fn of(model: Model) -> Self {
        let [normalizer, pre_tokenizer, post_processor, decoder] = Default::default();
        Self {
            added_tokens: Vec::new(),
            normalizer,
            pre_tokenizer,
            post_processor,
            decoder,
            model,
            pieces: None,
        }
    }

    pub(super) fn read(format: Format, path: &Path, config: &TokenConfig) -> Result<Self, Error> {
        let mut this = match format {
            Format::Json => Self::from_json(path)?,
            Format::SentencePiece => sentencepiece::read(path, config)?,
            Format::Tiktoken => tiktoken::read(path, config)?,
            Format::Tekken => tiktoken::read_tekken(path)?,
            Format::VocabAndMerges => Self::from_vocab_and_merges(path, config)?,
        };
        this.apply_class(config)?;
        Ok(this)
    }

    /// Truncation and padding are not read: fine-tuning scripts save them by accident.
    fn from_json(path: &Path) -> Result<Self, Error> {
        let json = read(path).map_err(|error| Error::damaged(path, error))?;
        let has_affix = |bpe: &BpeDefinition| {
            [&bpe.continuing_subword_prefix, &bpe.end_of_word_suffix]
                .into_iter()
                .flatten()
                .any(|a| !a.is_empty())
        };
        match serde_json::from_str::<Definition<BpeDefinition>>(&json) {
            Ok(this) if !has_affix(&this.model) => Ok(this.map(Model::Bpe)),
            _ => Ok(serde_json::from_str::<Definition<_>>(&json)
                .map_err(|e| Error::damaged(path, e))?
                .map(Model::Other)),
        }
    }

    fn from_vocab_and_merges(path: &Path, config: &TokenConfig) -> Result<Self, Error> {
        if config.class == Class::Generic {
            return Err(Error::File {
                path: path.into(),
                reason: "no file says how text is cut into words for it".into(),
                help: "copy tokenizer.json from the model's publisher, or set tokenizer_class in \
                       tokenizer_config.json to Qwen2Tokenizer or GPT2Tokenizer",
            });
        }
        let text = |path: &Path| read(path).map_err(|error| Error::damaged(path, error));
        let vocab = serde_json::from_str(&text(path)?).map_err(|error| Error::damaged(path, error))?;
        let path = path.with_file_name(MERGES);
        let merges = text(&path)?.replace("\r\n", "\n");
        let lines = merges.split(['\n', '\r']).map(|line| line.trim_ascii()).zip(1..);
        let merges = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with("#version")).map(
            |(line, number)| {
                Merge::try_from(SavedMerge::Line(line.into()))
                    .map_err(|reason| Error::damaged(&path, format_args!("line {number}: {reason}")))
            },
        );
        let merges: Vec<_> = merges.collect::<Result<_, _>>()?;
        if merges.is_empty() {
            return Err(Error::damaged(&path, "it has no merges"));
        }
        Ok(Self::of(Model::Bpe(BpeDefinition { vocab, merges, ..BpeDefinition::default() })))
    }

    /// A class of transformers takes only the vocabulary, the merges and the post-processor from the files.
    fn apply_class(&mut self, config: &TokenConfig) -> Result<(), Error> {
        let (Model::Bpe(bpe), class) = (&mut self.model, config.class) else { return Ok(()) };
        if class == Class::Generic {
            return Ok(());
        }
        let is_llama = !class.is_byte_level();
        (bpe.ignore_merges, bpe.byte_fallback, bpe.fuse_unk) = (false, is_llama, is_llama);
        bpe.unk_token = bpe.unk_token.take().filter(|_| class == Class::CodeLlama);
        let prefix = config.get("add_prefix_space")?.unwrap_or(is_llama);
        self.normalizer = if class == Class::Qwen2 { json!({"type": "NFC"}) } else { Value::Null };
        if is_llama {
            let legacy = class == Class::Llama && config.get("legacy")?.unwrap_or(false);
            let scheme = if !prefix {
                "never"
            } else if legacy {
                "always"
            } else {
                "first"
            };
            self.use_metaspace(scheme, prefix || class == Class::CodeLlama, Value::Null);
        } else {
            self.use_byte_level((class == Class::Qwen2).then_some(QWEN2_WORDS), prefix);
        }
        Ok(())
    }

    /// Words are cut by `pattern`, or else by GPT-2's, and spelled in bytes.
    pub(super) fn use_byte_level(&mut self, pattern: Option<&str>, add_prefix_space: bool) {
        self.decoder = json!({
            "type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": false, "use_regex": pattern.is_none(),
        });
        self.pre_tokenizer =
            json!({"type": "Sequence", "pretokenizers": [pattern.map(isolate), self.decoder]});
    }

    /// Spaces are spelled as in SentencePiece, and then the step `last` follows.
    pub(in crate::text) fn use_metaspace(&mut self, prepend_scheme: &str, strip: bool, last: Value) {
        let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": false});
        self.pre_tokenizer = json!({"type": "Sequence", "pretokenizers": [metaspace, last]});
        self.decoder = json!({"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Strip", "content": " ", "start": u8::from(strip), "stop": 0},
        ]});
    }

    /// The ids that the post-processor puts before a text and after it.
    pub(super) fn frame(&self) -> tokenizers::Result<[Vec<TokenId>; 2]> {
        const TEXT: TokenId = TokenId::MAX;
        let Some(processor) = Option::<PostProcessorWrapper>::deserialize(&self.post_processor)? else {
            return Ok(Default::default());
        };
        let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
        let framed = processor.process(text, None, true)?;
        let mut sides = framed.get_ids().split(|&id| id == TEXT);
        Ok(std::array::from_fn(|_| sides.next().unwrap_or_default().into()))
    }
}

/// The step that makes a word of each match of `pattern`.
pub(in crate::text) fn isolate(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}
