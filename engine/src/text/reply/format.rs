//! The formats of thinking and of tool calls. Each is a description that detection, the parser and grammars
//! all read, so a new format is one more of them.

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
}

#[derive(Clone, Copy)]
pub(in crate::text) struct ThinkingSyntax {
    pub(in crate::text) open: &'static str,
    /// What follows `open`, and is no part of the thought.
    pub(in crate::text) label: &'static str,
    pub(in crate::text) close: &'static str,
    /// Its models sometimes write a thought even after the empty one with which the template turns thinking off.
    pub(in crate::text) may_reopen: bool,
}

impl ThinkingFormat {
    /// In the order in which they are looked for in a template.
    pub(super) const ALL: [Self; 3] = [Self::Tags, Self::Gemma4, Self::Mistral];

    pub(in crate::text) fn syntax(self) -> ThinkingSyntax {
        match self {
            Self::Tags => ThinkingSyntax { open: "<think>", label: "", close: "</think>", may_reopen: false },
            Self::Gemma4 => {
                ThinkingSyntax { open: "<|channel>", label: "thought", close: "<channel|>", may_reopen: true }
            }
            Self::Mistral => {
                ThinkingSyntax { open: "[THINK]", label: "", close: "[/THINK]", may_reopen: false }
            }
        }
    }

    pub(super) fn markers(self) -> [&'static str; 2] {
        [self.syntax().open, self.syntax().close]
    }

    /// The format that a chat template is written for.
    pub(in crate::text) fn of_template(source: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|format| format.markers().iter().any(|marker| source.contains(marker)))
    }
}

/// How a family of models writes its tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolFormat {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`, as in Qwen.
    Hermes,
    /// `{"name": "f", "parameters": {}}`, at the start or after `<|python_tag|>`.
    Llama3,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {}}]`.
    Mistral,
    /// `[TOOL_CALLS]f[ARGS]{}`. Either of Mistral's formats reads the other's calls too.
    MistralArgs,
}

pub(in crate::text) struct CallSyntax {
    /// A chat template teaches this format if it has all of `signs`, and none of `counter_signs`.
    signs: &'static [&'static str],
    counter_signs: &'static [&'static str],
    pub(in crate::text) open: &'static str,
    pub(in crate::text) close: Option<&'static str>,
    /// A reply may start with a call's body, and no marker.
    pub(in crate::text) may_omit_open: bool,
    /// What the template puts between each marker and the body.
    pub(in crate::text) padding: &'static str,
    /// All of them are read, and the first is what a forced call has.
    pub(in crate::text) bodies: &'static [Body],
    pub(in crate::text) several: Several,
    id_length: Option<usize>,
}

/// How a call gives its name and its arguments.
#[derive(Clone, Copy)]
pub(in crate::text) enum Body {
    /// A JSON object with a `name`, and the arguments under this key.
    Object(&'static str),
    /// The name, then perhaps the marker `id` and an id, then the marker `arguments` and a JSON object.
    Header { id: &'static str, arguments: &'static str },
}

/// How a reply holds more than one call.
#[derive(Clone, Copy)]
pub(in crate::text) enum Several {
    /// The template refuses a turn of several.
    Never,
    /// Each has its own markers, and this text comes between them.
    Repeated(&'static str),
    /// The markers hold a JSON list, even of one.
    Listed,
}

const HERMES: CallSyntax = CallSyntax {
    signs: &["<tool_call>"],
    // Qwen3-Coder and GLM put XML between the same markers.
    counter_signs: &["<function=", "<arg_key>"],
    open: "<tool_call>",
    close: Some("</tool_call>"),
    may_omit_open: false,
    padding: "\n",
    bodies: &[Body::Object("arguments")],
    several: Several::Repeated("\n"),
    id_length: None,
};

const LLAMA3: CallSyntax = CallSyntax {
    signs: &["ipython", "\"parameters\""],
    counter_signs: &["<tool_call>"],
    open: "<|python_tag|>",
    close: None,
    may_omit_open: true,
    padding: "",
    bodies: &[Body::Object("parameters")],
    several: Several::Never,
    id_length: None,
};

const MISTRAL_HEADER: Body = Body::Header { id: "[CALL_ID]", arguments: "[ARGS]" };

const MISTRAL: CallSyntax = CallSyntax {
    signs: &["[TOOL_CALLS]"],
    counter_signs: &["[ARGS]"],
    open: "[TOOL_CALLS]",
    close: None,
    may_omit_open: false,
    padding: "",
    bodies: &[Body::Object("arguments"), MISTRAL_HEADER],
    several: Several::Listed,
    id_length: Some(9),
};

const MISTRAL_ARGS: CallSyntax = CallSyntax {
    signs: &["[TOOL_CALLS]", "[ARGS]"],
    counter_signs: &[],
    bodies: &[MISTRAL_HEADER, Body::Object("arguments")],
    several: Several::Repeated(""),
    ..MISTRAL
};

impl ToolFormat {
    /// In the order in which they are looked for in a template.
    pub(in crate::text) const ALL: [Self; 4] = [Self::Mistral, Self::MistralArgs, Self::Hermes, Self::Llama3];

    pub(in crate::text) fn syntax(self) -> &'static CallSyntax {
        match self {
            Self::Hermes => &HERMES,
            Self::Llama3 => &LLAMA3,
            Self::Mistral => &MISTRAL,
            Self::MistralArgs => &MISTRAL_ARGS,
        }
    }

    /// Whether it is one of Mistral's.
    pub fn is_mistral(self) -> bool {
        matches!(self, Self::Mistral | Self::MistralArgs)
    }

    /// How many letters and digits a call's id must have, where the format's templates refuse any other.
    pub fn id_length(self) -> Option<usize> {
        self.syntax().id_length
    }

    /// The format that a chat template teaches its model.
    pub(in crate::text) fn of_template(source: &str) -> Option<Self> {
        let has = |text: &&str| source.contains(text);
        Self::ALL.into_iter().find(|format| {
            let CallSyntax { signs, counter_signs, .. } = format.syntax();
            signs.iter().all(has) && !counter_signs.iter().any(has)
        })
    }
}

impl CallSyntax {
    /// The markers `id` and `arguments`, if a call may have a [`Body::Header`].
    pub(super) fn header(&self) -> Option<[&'static str; 2]> {
        self.bodies.iter().find_map(|body| match *body {
            Body::Header { id, arguments } => Some([id, arguments]),
            Body::Object(_) => None,
        })
    }

    pub(super) fn markers(&self) -> impl Iterator<Item = &'static str> {
        [self.open].into_iter().chain(self.close).chain(self.header().into_iter().flatten())
    }
}

/// Every text with which some model marks a part of its reply, once each.
pub(in crate::text) fn all_markers() -> Vec<&'static str> {
    let of_calls = ToolFormat::ALL.into_iter().flat_map(|format| format.syntax().markers());
    let mut markers: Vec<_> =
        of_calls.chain(ThinkingFormat::ALL.into_iter().flat_map(ThinkingFormat::markers)).collect();
    markers.sort_unstable();
    markers.dedup();
    markers
}
