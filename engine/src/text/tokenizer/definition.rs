//! A tokenizer in the terms of `tokenizer.json`, whichever files it came from.

use std::collections::HashMap;
use std::path::Path;

use everyarch_backend_api::TokenId;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{Encoding, Model as _, ModelWrapper, PostProcessor, PostProcessorWrapper, Token};

use super::{Format, MERGES, tiktoken};
use crate::text::token_config::{AddedToken, Class, ListedToken, TokenConfig};
use crate::text::{Error, gguf, read, sentencepiece};

pub(in crate::text) const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(in crate::text) const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(in crate::text) const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(in crate::text) const TEKKEN_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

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
    /// Of a SentencePiece model: the pieces that are never cut.
    #[serde(skip)]
    pub(in crate::text) user_defined: Vec<String>,
    /// No added token is normalized, whatever its own flag says.
    #[serde(skip)]
    pub(in crate::text) has_raw_tokens: bool,
}

pub(in crate::text) enum Model {
    Bpe(BpeDefinition),
    /// With each piece's id.
    Unigram(UnigramDefinition, HashMap<String, TokenId>),
    Other(Box<ModelWrapper>),
}

#[derive(Deserialize)]
pub(in crate::text) struct UnigramDefinition {
    /// The pieces and their scores, by id.
    pub(in crate::text) vocab: Vec<(String, f64)>,
    pub(in crate::text) unk_id: Option<TokenId>,
    #[serde(default)]
    pub(in crate::text) byte_fallback: bool,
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
            SavedMerge::Line(line) => Self::from_line(&line),
        }
    }
}

impl Merge {
    pub(in crate::text) fn from_line(line: &str) -> Result<Self, String> {
        match line.split_once(' ') {
            Some((left, right)) if !right.contains(' ') => Ok(Self([left.into(), right.into()])),
            _ => Err(format!("the merge {line:.80?} is not two tokens with a space between them")),
        }
    }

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
    pub(in crate::text) fn unigram(definition: UnigramDefinition) -> Self {
        let ids = definition.vocab.iter().map(|(text, _)| text.clone()).zip(0..).collect();
        Self::Unigram(definition, ids)
    }

    pub(super) fn id(&self, text: &str) -> Option<TokenId> {
        match self {
            Self::Bpe(BpeDefinition { vocab, .. }) | Self::Unigram(_, vocab) => vocab.get(text).copied(),
            Self::Other(model) => model.token_to_id(text),
        }
    }

    pub(super) fn size(&self) -> TokenId {
        match self {
            Self::Bpe(bpe) => bpe.vocab.len() as TokenId,
            Self::Unigram(unigram, _) => unigram.vocab.len() as TokenId,
            Self::Other(model) => model.get_vocab_size() as TokenId,
        }
    }

    pub(super) fn vocab(&self) -> HashMap<String, TokenId> {
        match self {
            Self::Bpe(BpeDefinition { vocab, .. }) | Self::Unigram(_, vocab) => vocab.clone(),
            Self::Other(model) => model.get_vocab(),
        }
    }
}

impl<M> Definition<M> {
    /// For what `tokenizer.json` can hold.
    fn map(self, change: impl FnOnce(M) -> Model) -> Definition {
        let Self { added_tokens, normalizer, pre_tokenizer, post_processor, decoder, model, .. } = self;
        let rest = Definition::of(change(model));
        Definition { added_tokens, normalizer, pre_tokenizer, post_processor, decoder, ..rest }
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
            user_defined: Vec::new(),
            has_raw_tokens: false,
        }
    }

    /// None for a GGUF file that has no vocabulary.
    pub(super) fn read(format: Format, path: &Path, config: &TokenConfig) -> Result<Option<Self>, Error> {
        let mut this = match format {
            Format::Gguf => return gguf::read(path),
            Format::Json => Self::from_json(path)?,
            Format::SentencePiece => sentencepiece::read(path, config)?,
            Format::Tiktoken => tiktoken::read(path, config)?,
            Format::Tekken => tiktoken::read_tekken(path)?,
            Format::VocabAndMerges => Self::from_vocab_and_merges(path, config)?,
        };
        this.apply_class(config)?;
        this.fix_mistral_regex(config)?;
        Ok(Some(this))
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
            _ => serde_json::from_str::<Definition<_>>(&json)
                .map(|this| this.map(Model::unigram))
                .or_else(|_| serde_json::from_str::<Definition<_>>(&json).map(|this| this.map(Model::Other)))
                .map_err(|error| Error::damaged(path, error)),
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
                Merge::from_line(line)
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
        let class = config.class;
        if class == Class::Generic {
            return Ok(());
        }
        if let Model::Unigram(_, ids) = &mut self.model {
            self.model = Model::Bpe(BpeDefinition { vocab: std::mem::take(ids), ..BpeDefinition::default() });
        }
        let Model::Bpe(bpe) = &mut self.model else { return Ok(()) };
        let has_pieces = !class.is_byte_level();
        if !bpe.vocab.contains_key(if has_pieces { "▁" } else { "Ġ" }) {
            tracing::warn!(
                "the tokenizer's class does not match its vocabulary, so spaces are lost, as in transformers. \
                 Use --tokenizer with a folder that has no config.json and no tokenizer_class"
            );
        }
        (bpe.ignore_merges, bpe.byte_fallback, bpe.fuse_unk) = (false, has_pieces, has_pieces);
        let has_unknown = matches!(class, Class::CodeLlama | Class::Gemma);
        bpe.unk_token = config.role("unk_token").filter(|_| has_unknown).map(str::to_owned);
        let prefix = config.get("add_prefix_space")?.unwrap_or(has_pieces);
        self.normalizer = match class {
            Class::Qwen2 | Class::Qwen3_5 => json!({"type": "NFC"}),
            Class::Gemma => replace(json!({"String": " "}), "▁"),
            _ => Value::Null,
        };
        let is_legacy = class == Class::Llama && config.get("legacy")?.unwrap_or(false);
        match class {
            Class::Gemma => self.use_pieces(Value::Null, false),
            Class::Qwen2 => self.use_byte_level(Some(QWEN2_WORDS), prefix),
            Class::Qwen3_5 => self.use_byte_level(Some(QWEN3_5_WORDS), prefix),
            Class::Gpt2 => self.use_byte_level(None, prefix),
            _ if !prefix => self.use_pieces(metaspace("never"), class == Class::CodeLlama),
            _ => self.use_pieces(metaspace(if is_legacy { "always" } else { "first" }), true),
        }
        Ok(())
    }

    /// Tekken's vocabularies were once converted with another pattern than their own, and a setting puts it back.
    fn fix_mistral_regex(&mut self, config: &TokenConfig) -> Result<(), Error> {
        if config.is_older_mistral
            && self.model.size() > 100_000
            && config.get("fix_mistral_regex")? == Some(true)
            && let Some(first) = self.pre_tokenizer.pointer_mut("/pretokenizers/0")
        {
            *first = isolate(TEKKEN_WORDS);
        }
        Ok(())
    }

    /// Words are cut by `pattern`, or else by GPT-2's, and spelled in bytes.
    pub(in crate::text) fn use_byte_level(&mut self, pattern: Option<&str>, add_prefix_space: bool) {
        self.decoder = json!({
            "type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": false, "use_regex": pattern.is_none(),
        });
        self.pre_tokenizer =
            json!({"type": "Sequence", "pretokenizers": [pattern.map(isolate), self.decoder]});
    }

    /// Tokens are spelled as in SentencePiece. With `strip`, decoding takes a space from the text's start.
    pub(in crate::text) fn use_pieces(&mut self, pre_tokenizer: Value, strip: bool) {
        self.pre_tokenizer = pre_tokenizer;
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

/// The step that spells spaces as SentencePiece does.
pub(in crate::text) fn metaspace(prepend_scheme: &str) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": false})
}

/// The normalizer that puts `content` for each match of `pattern`.
pub(in crate::text) fn replace(pattern: Value, content: &str) -> Value {
    json!({"type": "Replace", "pattern": pattern, "content": content})
}

/// The step that makes a word of each match of `pattern`.
pub(in crate::text) fn isolate(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}
