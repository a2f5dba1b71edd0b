//! The `prompt` of a completion: text, ids, or a list of either.

use std::fmt;

use everyarch_engine::TokenId;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Unexpected, Visitor};
use utoipa::ToSchema;
use utoipa::openapi::schema::AnyOfBuilder;
use utoipa::openapi::{ArrayBuilder, RefOr, Schema};

use crate::http::api::tokenize::MAX_TEXT_BYTES;
use crate::http::error::{ApiError, at_most};

/// Prompts times `n`.
const MAX_CHOICES: usize = 2048;

pub(crate) enum Prompt {
    Text(String),
    Tokens(Vec<TokenId>),
}

/// At least one prompt. Read by hand, since an untagged enum would hold each id in 32 bytes on the
/// way, and could not say which one is wrong.
pub(crate) struct Prompts {
    pub(crate) each: Vec<Prompt>,
    pub(crate) is_list: bool,
}

impl Prompts {
    fn one(prompt: Prompt) -> Self {
        Self { each: vec![prompt], is_list: false }
    }

    /// Refuses a list that is too much work for one request. The context limits a single prompt.
    pub(crate) fn check_size(&self, param: &str, n: usize) -> Result<(), ApiError> {
        at_most(param, self.each.len() * n, MAX_CHOICES, "choices (prompts times n)")?;
        let text_bytes = |prompt: &Prompt| if let Prompt::Text(text) = prompt { text.len() } else { 0 };
        let bytes = if self.each.len() > 1 { self.each.iter().map(text_bytes).sum() } else { 0 };
        at_most(param, bytes, MAX_TEXT_BYTES, "bytes of text in a list")
    }
}

impl utoipa::PartialSchema for Prompts {
    fn schema() -> RefOr<Schema> {
        let list = |item: RefOr<Schema>| RefOr::T(ArrayBuilder::new().items(item).min_items(Some(1)).into());
        let forms =
            [String::schema(), list(u32::schema()), list(String::schema()), list(list(u32::schema()))];
        let any = AnyOfBuilder::new().description(Some("Text, token ids, or a list of either."));
        forms.into_iter().fold(any, AnyOfBuilder::item).into()
    }
}

impl ToSchema for Prompts {}

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PromptsVisitor)
    }
}

struct PromptsVisitor;

impl<'de> Visitor<'de> for PromptsVisitor {
    type Value = Prompts;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list of token ids, or a list of either")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Prompts, E> {
        Ok(Prompts::one(Prompt::Text(text.to_owned())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Prompts, A::Error> {
        let (mut tokens, mut prompts) = (Vec::new(), Vec::new());
        while let Some(item) = items.next_element()? {
            match item {
                Item::Token(token) if prompts.is_empty() => tokens.push(token),
                Item::Prompt(prompt) if tokens.is_empty() => prompts.push(prompt),
                _ => return Err(Error::custom("a list holds either token ids or prompts, not both")),
            }
            if prompts.len() > MAX_CHOICES {
                return Err(Error::custom(format!("a list can have at most {MAX_CHOICES} prompts")));
            }
        }
        Ok(if prompts.is_empty() {
            Prompts::one(Prompt::Tokens(tokens))
        } else {
            Prompts { each: prompts, is_list: true }
        })
    }
}

enum Item {
    Token(TokenId),
    Prompt(Prompt),
}

impl<'de> Deserialize<'de> for Item {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ItemVisitor)
    }
}

struct ItemVisitor;

impl<'de> Visitor<'de> for ItemVisitor {
    type Value = Item;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a token id, text, or a list of token ids")
    }

    fn visit_u64<E: Error>(self, id: u64) -> Result<Item, E> {
        id.try_into().map(Item::Token).map_err(|_| E::invalid_value(Unexpected::Unsigned(id), &"a token id"))
    }

    fn visit_i64<E: Error>(self, id: i64) -> Result<Item, E> {
        id.try_into().map(Item::Token).map_err(|_| E::invalid_value(Unexpected::Signed(id), &"a token id"))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Item, E> {
        Ok(Item::Prompt(Prompt::Text(text.to_owned())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, ids: A) -> Result<Item, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(ids)).map(|ids| Item::Prompt(Prompt::Tokens(ids)))
    }
}
