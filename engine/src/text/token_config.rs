//! What a checkpoint says about its tokens outside the tokenizer's own file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use everyarch_backend_api::TokenId;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::tokenizer::Format;
use super::{Error, gguf, read, read_object, sentencepiece};

/// The keys that name special tokens, in the order in which transformers gives new ones their ids.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const EXTRA: &str = "extra_special_tokens";
/// The name of [`EXTRA`] before transformers 5.
const ADDITIONAL: &str = "additional_special_tokens";
const DECODER: &str = "added_tokens_decoder";
/// Gemma adds these tags as tokens, so that web pages are shorter. They give a prompt no structure.
const HTML: &str = "a b bbox blockquote body caption code div em footer h1 h2 h3 h4 h5 h6 html i iframe img li s \
    span strong sub sup table tbody td tfoot th thead tr u ul";

/// A token that is found in the text before the rest is cut up.
#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(super) struct AddedToken {
    pub(super) content: String,
    pub(super) special: bool,
    /// It takes in the white space before it.
    pub(super) lstrip: bool,
    /// It takes in the white space after it.
    pub(super) rstrip: bool,
    /// It counts only where it is not part of a word.
    pub(super) single_word: bool,
    /// It is looked for after the normalizer. By default, a token is if it is not special.
    pub(super) normalized: Option<bool>,
}

/// An added token of `tokenizer.json`.
#[derive(Deserialize)]
pub(super) struct ListedToken {
    pub(super) id: TokenId,
    #[serde(flatten)]
    pub(super) token: AddedToken,
}

impl AddedToken {
    pub(super) fn special(content: String) -> Self {
        Self { content, special: true, ..Self::default() }
    }

    /// A special token, from its text or its description.
    fn named(value: &Value) -> Option<Self> {
        match value {
            Value::String(content) => Some(Self::special(content.clone())),
            Value::Object(_) => Some(Self { special: true, ..Self::deserialize(value).ok()? }),
            _ => None,
        }
    }

    /// Whether it gives a prompt structure. Models leave some such tokens unflagged, so that decoding
    /// shows them, but they also add runs of white space and words.
    pub(super) fn is_control(&self) -> bool {
        let text = self.content.trim_matches(|character: char| character.is_whitespace() || character == '▁');
        let inside = text.strip_prefix(['<', '[']).and_then(|rest| rest.strip_suffix(['>', ']']));
        let is_html = |name: &str| HTML.split(' ').any(|tag| tag == name.trim_start_matches('/'));
        self.special || inside.is_some_and(|name| name.contains(char::is_alphabetic) && !is_html(name))
    }
}

/// Mistral's values of `model_type`, and the others for which transformers ignores `tokenizer_class`.
const MISTRALS: [&str; 5] = ["mistral", "mistral3", "ministral", "ministral3", "mixtral"];
const WITHOUT_A_CLASS: [&str; 5] = ["granite", "granitemoe", "olmo2", "olmo3", "phi3"];

/// The tokenizer class that transformers would load.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// `TokenizersBackend`, once `PreTrainedTokenizerFast`, which takes every stage from the files.
    Generic,
    Llama,
    CodeLlama,
    Qwen2,
    /// Qwen2's, but combining marks stay with their letters.
    Qwen3_5,
    Gpt2,
    Gemma,
}

impl Class {
    /// As `AutoTokenizer` chooses, by `config.json` and `tokenizer_config.json`.
    fn of(model: &Map<String, Value>, tokenizer: &Map<String, Value>) -> Self {
        let declared = [tokenizer, model].into_iter().find_map(|file| file.get("tokenizer_class")?.as_str());
        let model_type = model.get("model_type").and_then(Value::as_str);
        match (model_type.unwrap_or_default(), declared.map(|name| name.trim_end_matches("Fast"))) {
            (family, _) if MISTRALS.contains(&family) || WITHOUT_A_CLASS.contains(&family) => Self::Generic,
            ("qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text", _) | ("qwen3_5_text", None) => Self::Qwen3_5,
            ("qwen2", _) | ("qwen3" | "qwen3_moe", None) | (_, Some("Qwen2Tokenizer")) => Self::Qwen2,
            ("gemma3" | "gemma3_text", None) | (_, Some("GemmaTokenizer")) => Self::Gemma,
            (_, Some("Qwen3_5Tokenizer")) => Self::Qwen3_5,
            (_, Some("LlamaTokenizer")) => Self::Llama,
            (_, Some("CodeLlamaTokenizer")) => Self::CodeLlama,
            (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            _ => Self::Generic,
        }
    }

    pub(super) fn is_byte_level(self) -> bool {
        matches!(self, Self::Qwen2 | Self::Qwen3_5 | Self::Gpt2)
    }

    /// Whether transformers builds the class from such a file, rather than taking the file as it is.
    fn reads(self, format: Format, path: &Path) -> Result<bool, Error> {
        Ok(match format {
            // DeepSeek's byte-level tokenizers name this class.
            Format::Json if self == Self::Llama => {
                !read(path).map_err(|error| Error::damaged(path, error))?.contains("\"ByteLevel\"")
            }
            Format::Json | Format::SentencePiece => true,
            Format::VocabAndMerges => self.is_byte_level(),
            Format::Tekken | Format::Tiktoken | Format::Gguf => false,
        })
    }

    /// Its special tokens, where no file names them.
    fn roles(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        const CODE_LLAMA: [(&str, &str); 8] = [
            ("bos_token", "<s>"),
            ("eos_token", "</s>"),
            ("unk_token", "<unk>"),
            ("prefix_token", "▁<PRE>"),
            ("middle_token", "▁<MID>"),
            ("suffix_token", "▁<SUF>"),
            ("eot_token", "▁<EOT>"),
            ("fill_token", "<FILL_ME>"),
        ];
        match self {
            Self::Generic => &[],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Llama => &CODE_LLAMA[..3],
            Self::CodeLlama => &CODE_LLAMA,
            Self::Qwen2 | Self::Qwen3_5 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
        }
    }
}

/// `tokenizer_config.json`, with the older files that it replaces.
pub(super) struct TokenConfig {
    folder: PathBuf,
    fields: Map<String, Value>,
    pub(super) class: Class,
    /// The model is Mistral's, and was saved before transformers 5.
    pub(super) is_older_mistral: bool,
}

impl TokenConfig {
    const FILE: &str = "tokenizer_config.json";

    pub(super) fn read(folder: &Path) -> Result<Self, Error> {
        let found = Format::find(folder);
        if let Some((Format::Gguf, path)) = found {
            return Ok(Self {
                fields: gguf::config(&path)?,
                folder: path,
                class: Class::Generic,
                is_older_mistral: false,
            });
        }
        let mut fields = read_object(&folder.join(Self::FILE))?;
        let model = read_object(&folder.join("config.json"))?;
        let mut class = Class::of(&model, &fields);
        if let Some((format, path)) = &found
            && !class.reads(*format, path)?
        {
            class = Class::Generic;
        }
        spread_named_extras(&mut fields);
        if fields.get(EXTRA).and_then(Value::as_array).is_none_or(Vec::is_empty)
            && let Some(list) = fields.shift_remove(ADDITIONAL)
        {
            fields.insert(EXTRA.into(), list);
        }
        // As in transformers, the older file counts only where the newer lists no added tokens.
        if !fields.contains_key(DECODER) {
            let mut older = read_object(&folder.join("special_tokens_map.json"))?;
            spread_named_extras(&mut older);
            if let (Some(Value::Array(first)), Some(Value::Array(more))) =
                (fields.get(EXTRA), older.get_mut(EXTRA))
            {
                more.splice(..0, first.iter().cloned());
            }
            fields.extend(older);
        }
        let defaults = match &found {
            Some((Format::SentencePiece, path)) if class == Class::Generic => sentencepiece::roles(path),
            _ => class.roles().iter().map(|&(role, text)| (role, text.to_owned())).collect(),
        };
        for (role, text) in defaults {
            fields.entry(role).or_insert(text.into());
        }
        let setting = |key| model.get(key).and_then(Value::as_str).unwrap_or_default();
        let version = setting("transformers_version").split('.').next().and_then(|major| major.parse().ok());
        let is_older_mistral = MISTRALS[..3].contains(&setting("model_type")) && version < Some(5_u32);
        Ok(Self { folder: folder.into(), fields, class, is_older_mistral })
    }

    /// A setting. `null` means unset.
    pub(super) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        Option::deserialize(self.fields.get(key).unwrap_or(&Value::Null))
            .map_err(|error| Error::damaged(&self.folder.join(Self::FILE), format_args!("{key}: {error}")))
    }

    /// Each key such as `bos_token`, with its text.
    pub(super) fn roles(&self) -> impl Iterator<Item = (&str, &str)> {
        let roles = self.fields.iter().filter(|(name, _)| name.ends_with("_token"));
        roles.filter_map(|(name, token)| Some((name.as_str(), token.as_str().or(token["content"].as_str())?)))
    }

    pub(super) fn role(&self, role: &str) -> Option<&str> {
        self.roles().find_map(|(name, text)| (name == role).then_some(text))
    }

    /// The tokens of [`Self::roles`]. They need not have ids.
    pub(super) fn named_tokens(&self) -> impl Iterator<Item = AddedToken> {
        let others = self.roles().map(|(role, _)| role).filter(|role| !ROLES.contains(role));
        let usual = ROLES.iter().filter_map(|&role| self.fields.get(role));
        usual.chain(others.map(|role| &self.fields[role])).filter_map(AddedToken::named)
    }

    /// The special tokens that have no role. A SentencePiece model's `pieces` replace the older file's list.
    pub(super) fn extra_tokens(&self, pieces: Option<&[AddedToken]>) -> Vec<AddedToken> {
        let listed = |key| {
            self.fields
                .get(key)
                .map(|list| list.as_array().into_iter().flatten().filter_map(AddedToken::named).collect())
        };
        listed(EXTRA).or(pieces.map(Vec::from)).or_else(|| listed(ADDITIONAL)).unwrap_or_default()
    }

    /// The added tokens that are listed with ids. `own` are those of `tokenizer.json`.
    pub(super) fn added_tokens(&self, own: &[ListedToken]) -> Result<BTreeMap<TokenId, AddedToken>, Error> {
        if let Some(tokens) = self.get(DECODER)? {
            return Ok(tokens);
        }
        let path = self.folder.join("added_tokens.json");
        let special: Vec<_> =
            self.named_tokens().chain(self.extra_tokens(None)).map(|token| token.content).collect();
        let token = |(content, id): (String, Value)| match TokenId::deserialize(&id) {
            Ok(id) => {
                Ok((id, AddedToken { special: special.contains(&content), content, ..AddedToken::default() }))
            }
            Err(error) => Err(Error::damaged(&path, format_args!("{content:?}: {error}"))),
        };
        let own = own.iter().map(|listed| Ok((listed.id, listed.token.clone())));
        read_object(&path)?.into_iter().map(token).chain(own).collect()
    }
}

/// [`EXTRA`] may be an object, whose keys are further roles.
fn spread_named_extras(fields: &mut Map<String, Value>) {
    if fields.get(EXTRA).is_some_and(Value::is_object)
        && let Some(Value::Object(named)) = fields.shift_remove(EXTRA)
    {
        fields.extend(named);
    }
}
