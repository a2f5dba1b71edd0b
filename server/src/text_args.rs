//! The flags that choose how text becomes tokens and replies are read, for the commands that deal in text.

use std::path::Path;

use anyhow::bail;
use everyarch_engine::text::{ChatTemplate, ContentFormat, ThinkingFormat, Tokenizer, ToolFormat};
use everyarch_engine::{Checkpoint, CheckpointOptions, LoadFormat};
use serde_json::{Map, Value};

use crate::flags::values::object;

#[derive(clap::Args)]
#[command(next_help_heading = "Text")]
pub(crate) struct TextArgs {
    /// A folder or hub name to take the tokenizer and chat template from
    #[arg(long, alias = "tokenizer-path", value_name = "NAME")]
    tokenizer: Option<String>,

    /// A Jinja chat template to use in place of the model's own: a file, or the template itself
    #[arg(long, value_name = "FILE")]
    chat_template: Option<String>,

    /// Whether the template gets each message's content as a string or as a list of parts
    #[arg(long, value_name = "FORMAT", ignore_case = true, default_value = "auto", hide = true)]
    chat_template_content_format: ContentFormatName,

    /// Variables for the template, such as '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = object)]
    default_chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ContentFormatName {
    Auto,
    String,
    Openai,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Text")]
pub(crate) struct ParserArgs {
    /// Refuse to start unless the format of tool calls is known
    #[arg(long)]
    enable_auto_tool_choice: bool,

    /// The format of tool calls, by vLLM's name: hermes, qwen3_coder, openai and others [default: from the template]
    #[arg(long, value_name = "NAME", ignore_case = true, hide_possible_values = true)]
    tool_call_parser: Option<ToolCallParser>,

    /// The format of reasoning, by vLLM's name: qwen3, deepseek_r1, gemma4 and others [default: from the template]
    #[arg(long, value_name = "NAME", ignore_case = true, hide_possible_values = true)]
    reasoning_parser: Option<ReasoningParser>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum ToolCallParser {
    #[value(hide = true)]
    Auto,
    Hermes,
    #[value(alias = "qwen", alias = "qwen3_json", alias = "granite4")]
    Qwen25,
    #[value(alias = "qwen3_xml", alias = "granite_toolcall_parser")]
    Qwen3Coder,
    #[value(alias = "glm", alias = "glm45")]
    Glm47,
    Gemma4,
    #[value(alias = "gpt-oss")]
    Openai,
    Granite,
    Phi4MiniJson,
    #[value(alias = "llama3")]
    Llama3Json,
    Mistral,
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum ReasoningParser {
    #[value(hide = true)]
    Auto,
    #[value(aliases = ["qwen3-thinking", "glm45", "glm47", "granite_thinking_parser"])]
    Qwen3,
    #[value(alias = "deepseek-r1")]
    DeepseekR1,
    Gemma4,
    Mistral,
    #[value(alias = "gpt-oss")]
    OpenaiGptoss,
    Granite,
}

/// How a model reads and writes.
#[derive(Default)]
pub(crate) struct Text {
    /// Only dummy weights run without one.
    pub(crate) tokenizer: Option<Tokenizer>,
    /// The folder or hub name that the tokenizer is from.
    pub(crate) tokenizer_path: String,
    pub(crate) template: Option<ChatTemplate>,
    /// Given to the template unless a request sets them.
    pub(crate) template_variables: Map<String, Value>,
    pub(crate) tool_format: Option<ToolFormat>,
    /// None if the model does not think.
    pub(crate) thinking_format: Option<ThinkingFormat>,
}

impl TextArgs {
    /// Also gives `checkpoint` the end token of a tokenizer that is not its own.
    pub(crate) fn open(
        &self,
        checkpoint: &mut Checkpoint,
        mut options: CheckpointOptions,
    ) -> anyhow::Result<Text> {
        let other = self.tokenizer.as_deref().filter(|&name| name != checkpoint.name());
        // The revision is the model's.
        options.revision = None;
        let folder = match other {
            Some(name) => Checkpoint::tokenizer_folder(name, &options)?,
            None => checkpoint.folder().to_owned(),
        };
        let tokenizer = if other.is_some() { Tokenizer::open(&folder)? } else { checkpoint.tokenizer()? };
        if tokenizer.is_none() && (other.is_some() || checkpoint.load_format() != LoadFormat::Dummy) {
            bail!(
                "{} has no tokenizer.json, tokenizer.model, tekken.json or vocab.json\n  \
                 help: copy one from the model's publisher into {}, or name one with --tokenizer",
                other.unwrap_or(checkpoint.name()),
                folder.display()
            );
        }
        if let Some(token) = tokenizer.as_ref().and_then(Tokenizer::end_token) {
            checkpoint.end_replies_at(token);
        }
        let template = match &self.chat_template {
            // As in vLLM, these characters tell a template from a mistyped path.
            Some(source)
                if source.is_empty()
                    || (source.contains(['{', '}', '\n']) && !Path::new(source).exists()) =>
            {
                Some(ChatTemplate::from_source(source, "--chat-template", &folder)?)
            }
            Some(file) => Some(ChatTemplate::from_file(Path::new(file), &folder)?),
            None => ChatTemplate::open(&folder)?,
        };
        let format = match self.chat_template_content_format {
            ContentFormatName::Auto => ContentFormat::Auto,
            ContentFormatName::String => ContentFormat::String,
            ContentFormatName::Openai => ContentFormat::Parts,
        };
        let template = template.map(|template| template.with_content_format(format));
        let text = Text {
            tokenizer,
            tokenizer_path: other.unwrap_or(checkpoint.name()).to_owned(),
            template_variables: self.default_chat_template_kwargs.clone().unwrap_or_default(),
            tool_format: template.as_ref().and_then(ChatTemplate::tool_format),
            thinking_format: template.as_ref().and_then(ChatTemplate::thinking_format),
            template,
        };
        text.end_replies_after_calls(checkpoint);
        Ok(text)
    }
}

impl Text {
    fn end_replies_after_calls(&self, checkpoint: &mut Checkpoint) {
        let (Some(tokenizer), Some(format)) = (&self.tokenizer, self.tool_format) else { return };
        for text in format.end_tokens() {
            if let Ok(&[token]) = tokenizer.encode(text, false).as_deref() {
                checkpoint.end_replies_at(token);
            }
        }
    }
}

impl ParserArgs {
    /// Overrides what the template showed.
    pub(crate) fn apply(&self, text: &mut Text, checkpoint: &mut Checkpoint) -> anyhow::Result<()> {
        let detected = text.tool_format;
        text.tool_format = match self.tool_call_parser {
            None | Some(ToolCallParser::Auto) => detected,
            Some(ToolCallParser::Hermes | ToolCallParser::Qwen25) => Some(ToolFormat::Hermes),
            Some(ToolCallParser::Llama3Json) => Some(ToolFormat::Llama3),
            Some(ToolCallParser::Qwen3Coder) => Some(ToolFormat::QwenXml),
            Some(ToolCallParser::Glm47) => Some(ToolFormat::Glm),
            Some(ToolCallParser::Gemma4) => Some(ToolFormat::Gemma4),
            Some(ToolCallParser::Openai) => Some(ToolFormat::Harmony),
            Some(ToolCallParser::Granite) => Some(ToolFormat::Granite),
            // vLLM's name is for its own template, whose format is not that of the model's.
            Some(ToolCallParser::Phi4MiniJson) => {
                detected.filter(|&format| format == ToolFormat::Phi).or(Some(ToolFormat::Functools))
            }
            // Only the template can tell Mistral's two formats apart.
            Some(ToolCallParser::Mistral) => {
                detected.filter(|format| format.is_mistral()).or(Some(ToolFormat::Mistral))
            }
        };
        text.thinking_format = match self.reasoning_parser {
            None | Some(ReasoningParser::Auto) => text.thinking_format,
            Some(ReasoningParser::Qwen3 | ReasoningParser::DeepseekR1) => Some(ThinkingFormat::Tags),
            Some(ReasoningParser::Gemma4) => Some(ThinkingFormat::Gemma4),
            Some(ReasoningParser::Mistral) => Some(ThinkingFormat::Mistral),
            Some(ReasoningParser::OpenaiGptoss) => Some(ThinkingFormat::Harmony),
            Some(ReasoningParser::Granite) => text
                .thinking_format
                .filter(|&format| format == ThinkingFormat::GraniteTags)
                .or(Some(ThinkingFormat::Granite)),
        };
        // Harmony is one format for both.
        match (text.tool_format, text.thinking_format) {
            (Some(ToolFormat::Harmony), None | Some(ThinkingFormat::Harmony))
            | (None, Some(ThinkingFormat::Harmony)) => {
                (text.tool_format, text.thinking_format) =
                    (Some(ToolFormat::Harmony), Some(ThinkingFormat::Harmony));
            }
            (Some(ToolFormat::Harmony), _) | (_, Some(ThinkingFormat::Harmony)) => bail!(
                "gpt-oss's Harmony is the format of both tool calls and reasoning, but only one of them has it\n  \
                 help: for gpt-oss, give --tool-call-parser openai --reasoning-parser openai_gptoss, or neither"
            ),
            _ => {}
        }
        text.end_replies_after_calls(checkpoint);
        if let Some(format) = text.thinking_format {
            text.template = text.template.take().map(|template| template.with_thinking_format(format));
        }
        if self.enable_auto_tool_choice && text.tool_format.is_none() {
            bail!(
                "--enable-auto-tool-choice needs a format of tool calls, and the chat template shows none that is known\n  \
                 help: name it with --tool-call-parser, such as hermes or qwen3_coder"
            );
        }
        Ok(())
    }
}
