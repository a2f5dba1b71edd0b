//! The formats of tool calls.

use super::harmony;
use super::syntax::{Body, CallSyntax, Notation, Several, Tags};

/// How a family of models writes its tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolFormat {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`, as in Qwen.
    Hermes,
    /// `{"name": "f", "parameters": {}}`, at the start or after `<|python_tag|>`.
    Llama3,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {}}]`.
    Mistral,
    /// `[TOOL_CALLS]f[ARGS]{}`. Either of Mistral's formats reads the other's calls too.
    MistralArgs,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, as in Qwen3-Coder and Qwen3.5.
    QwenXml,
    /// `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`.
    Glm,
    /// `<|tool_call>call:f{a:<|"|>text<|"|>}<tool_call|>`.
    Gemma4,
    /// `<|channel|>commentary to=functions.f<|message|>{}<|call|>`, as in gpt-oss.
    Harmony,
    /// `<|tool_call|>[{"name": "f", "arguments": {}}]`, as in Granite 3.
    Granite,
    /// `<|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|>`, as in Phi-4-mini.
    Phi,
    /// `functools[{"name": "f", "arguments": {}}]`, which vLLM's template asks of Phi-4-mini.
    Functools,
}

const HERMES: CallSyntax = CallSyntax {
    signs: &["<tool_call>"],
    // Qwen3-Coder and GLM put XML between the same markers.
    counter_signs: &["<function=", "<arg_key>"],
    opens: &["<tool_call>"],
    close: Some("</tool_call>"),
    may_omit_open: false,
    padding: "\n",
    bodies: &[Body::Object("arguments")],
    several: Several::Repeated("\n"),
    id_length: None,
    end_tokens: &[],
};

const LLAMA3: CallSyntax = CallSyntax {
    signs: &["ipython", "\"parameters\""],
    counter_signs: &["<tool_call>"],
    opens: &["<|python_tag|>"],
    close: None,
    may_omit_open: true,
    padding: "",
    bodies: &[Body::Object("parameters")],
    several: Several::Never,
    ..HERMES
};

const MISTRAL_HEADER: Body = Body::Header { id: "[CALL_ID]", arguments: "[ARGS]" };

const MISTRAL: CallSyntax = CallSyntax {
    signs: &["[TOOL_CALLS]"],
    counter_signs: &["[ARGS]"],
    opens: &["[TOOL_CALLS]"],
    close: None,
    padding: "",
    bodies: &[Body::Object("arguments"), MISTRAL_HEADER],
    several: Several::Listed,
    id_length: Some(9),
    ..HERMES
};

const MISTRAL_ARGS: CallSyntax = CallSyntax {
    signs: &["[TOOL_CALLS]", "[ARGS]"],
    counter_signs: &[],
    bodies: &[MISTRAL_HEADER, Body::Object("arguments")],
    several: Several::Repeated(""),
    ..MISTRAL
};

const QWEN_TAGS: Tags = Tags {
    key: ["<parameter=", ">"],
    value: ["", "</parameter>"],
    padding: "\n",
    end: "</function>",
    value_ends: &[
        "</parameter> <parameter=",
        "</parameter> </function> </tool_call>",
        // The models sometimes leave out a tag.
        "</parameter> </function> <tool_call>",
        "</parameter> </function> <function=",
        "</parameter> </tool_call>",
        "</function> </tool_call> $",
    ],
};

const QWEN_XML: CallSyntax = CallSyntax {
    signs: &["<tool_call>", "<function=", "<parameter="],
    counter_signs: &[],
    bodies: &[Body::Named(["<function=", ">"], Notation::Tagged(&QWEN_TAGS))],
    ..HERMES
};

const GLM_TAGS: Tags = Tags {
    key: ["<arg_key>", "</arg_key>"],
    value: ["<arg_value>", "</arg_value>"],
    padding: "",
    end: "",
    value_ends: &["</arg_value> <arg_key>", "</arg_value> </tool_call>", "</tool_call> $"],
};

const GLM: CallSyntax = CallSyntax {
    signs: &["<tool_call>", "<arg_key>"],
    counter_signs: &[],
    padding: "",
    bodies: &[Body::Named(["", ""], Notation::Tagged(&GLM_TAGS))],
    several: Several::Repeated(""),
    end_tokens: &["<|observation|>"],
    ..HERMES
};

const GEMMA4: CallSyntax = CallSyntax {
    signs: &["<|tool_call>"],
    opens: &["<|tool_call>"],
    close: Some("<tool_call|>"),
    bodies: &[Body::Named(["call:", ""], Notation::Quoted("<|\"|>"))],
    end_tokens: &["<|tool_response>"],
    ..GLM
};

const HARMONY: CallSyntax = CallSyntax {
    signs: &[harmony::START, harmony::CHANNEL, harmony::MESSAGE],
    opens: &[],
    close: None,
    bodies: &[Body::Addressed],
    several: Several::Never,
    end_tokens: &["<|call|>", "<|return|>"],
    ..GLM
};

const GRANITE: CallSyntax = CallSyntax {
    signs: &["<|start_of_role|>", "<|tool_call|>"],
    // Granite 3.1 is told to write the first, and often writes the second.
    opens: &["<|tool_call|>", "<tool_call>"],
    close: None,
    padding: "",
    several: Several::Listed,
    ..HERMES
};

const PHI: CallSyntax =
    CallSyntax { signs: &["<|/tool|>"], opens: &["<|tool_call|>"], close: Some("<|/tool_call|>"), ..GRANITE };

/// The marker has the list's bracket, so that Python's module can still be named.
const FUNCTOOLS: CallSyntax = CallSyntax { signs: &["functools["], opens: &["functools["], ..GRANITE };

impl ToolFormat {
    /// In the order in which they are looked for in a template.
    pub(in crate::text) const ALL: [Self; 11] = [
        Self::Mistral,
        Self::MistralArgs,
        Self::Hermes,
        Self::QwenXml,
        Self::Glm,
        Self::Gemma4,
        Self::Harmony,
        Self::Granite,
        Self::Functools,
        Self::Phi,
        Self::Llama3,
    ];

    pub(in crate::text) fn syntax(self) -> &'static CallSyntax {
        match self {
            Self::Hermes => &HERMES,
            Self::Llama3 => &LLAMA3,
            Self::Mistral => &MISTRAL,
            Self::MistralArgs => &MISTRAL_ARGS,
            Self::QwenXml => &QWEN_XML,
            Self::Glm => &GLM,
            Self::Gemma4 => &GEMMA4,
            Self::Harmony => &HARMONY,
            Self::Granite => &GRANITE,
            Self::Phi => &PHI,
            Self::Functools => &FUNCTOOLS,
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

    /// The tokens that end a reply in this format. Not every checkpoint lists them.
    pub fn end_tokens(self) -> &'static [&'static str] {
        self.syntax().end_tokens
    }

    /// The format that a chat template teaches its model.
    pub(in crate::text) fn of_template(source: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|format| format.syntax().is_taught_by(source))
    }
}
