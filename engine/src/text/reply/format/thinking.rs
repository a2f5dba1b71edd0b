//! The formats of thinking.

use super::{ToolFormat, harmony};

/// How a family of models marks its thinking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ThinkingFormat {
    /// `<think>...</think>`, as in Qwen3, DeepSeek-R1 and SmolLM3.
    #[default]
    Tags,
    /// `<|channel>thought\n...<channel|>`.
    Gemma4,
    /// `[THINK]...[/THINK]`.
    Mistral,
    /// `Here is my thought process: ... Here is my response:`, as in Granite 3.2.
    Granite,
    /// `<think>...</think><response>...</response>`, as in Granite 3.3.
    GraniteTags,
    /// gpt-oss's `analysis` channel. It goes with [`ToolFormat::Harmony`] alone.
    Harmony,
}

#[derive(Clone, Copy)]
pub(in crate::text) struct ThinkingSyntax {
    pub(in crate::text) open: &'static str,
    /// What follows `open`, and is no part of the thought.
    pub(in crate::text) label: &'static str,
    pub(in crate::text) close: &'static str,
    /// Its models sometimes write a thought even after the empty one with which the template turns thinking off.
    pub(in crate::text) may_reopen: bool,
    /// What stands around the answer that follows, and is no part of it.
    pub(in crate::text) answer: Option<[&'static str; 2]>,
}

const TAGS: ThinkingSyntax =
    ThinkingSyntax { open: "<think>", label: "", close: "</think>", may_reopen: false, answer: None };
const RESPONSE: [&str; 2] = ["<response>", "</response>"];

impl ThinkingFormat {
    /// In the order in which they are looked for in a template.
    pub(in crate::text::reply) const ALL: [Self; 6] =
        [Self::GraniteTags, Self::Tags, Self::Gemma4, Self::Mistral, Self::Granite, Self::Harmony];

    pub(in crate::text) fn syntax(self) -> ThinkingSyntax {
        match self {
            Self::Tags => TAGS,
            Self::Gemma4 => ThinkingSyntax {
                open: "<|channel>",
                label: "thought",
                close: "<channel|>",
                may_reopen: true,
                ..TAGS
            },
            Self::Mistral => ThinkingSyntax { open: "[THINK]", close: "[/THINK]", ..TAGS },
            Self::Granite => {
                ThinkingSyntax { open: "Here is my thought process:", close: "Here is my response:", ..TAGS }
            }
            Self::GraniteTags => ThinkingSyntax { answer: Some(RESPONSE), ..TAGS },
            Self::Harmony => {
                ThinkingSyntax { open: "<|channel|>analysis<|message|>", close: harmony::END, ..TAGS }
            }
        }
    }

    pub(in crate::text::reply) fn markers(self) -> [&'static str; 2] {
        [self.syntax().open, self.syntax().close]
    }

    /// The format that a chat template is written for.
    pub(in crate::text) fn of_template(source: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|&format| match format {
            Self::GraniteTags => source.contains(TAGS.open) && source.contains(RESPONSE[0]),
            // Phi's turns end with the same marker.
            Self::Harmony => ToolFormat::Harmony.syntax().is_taught_by(source),
            _ => format.markers().iter().any(|marker| source.contains(marker)),
        })
    }
}
