//! Chat templates, rendered as transformers renders them.

mod calls;
mod environment;
mod literal;
mod messages;
mod prompt;
mod python;
mod reading;
mod source;

use std::path::Path;
use std::sync::OnceLock;

use minijinja::value::Serde;
use minijinja::{Environment, context};
use serde_json::{Map, Value, json};

#[cfg(test)]
pub(super) use environment::strftime;
pub use messages::ContentFormat;
pub use prompt::Prompt;

use super::token_config::TokenConfig;
use super::tokenizer::Format;
use super::{Error, ThinkingFormat, ToolFormat, gguf, read, read_if_present, read_object};
use calls::CallReading;
use python::is_space;
use reading::Reading;

/// The names that transformers gives a checkpoint's templates. With no extension, nothing is escaped.
const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
/// Marks the end of a message that is to be continued. Its last character shows whether the
/// template trims.
const OPEN_END: &str = "THE_FINAL_MESSAGE_GOES_ON_HERE ";

/// What follows the last message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// The start of the assistant's turn.
    #[default]
    GenerationPrompt,
    /// Nothing: the last turn is complete.
    Closed,
    /// Not even the end of its turn, so that the model goes on with it.
    Open,
}

/// How to render a conversation.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChatOptions {
    /// What follows the last message.
    pub ending: Ending,
    /// More variables for the template, such as `tools` or `enable_thinking`.
    pub variables: Map<String, Value>,
}

/// Turns a conversation into a model's prompt.
pub struct ChatTemplate {
    environment: Environment<'static>,
    default: Variant,
    /// For a conversation with tools, if the default is not.
    tool_use: Option<Variant>,
    content_format: ContentFormat,
    tool_format: Option<ToolFormat>,
    thinking_format: Option<ThinkingFormat>,
}

/// One of a checkpoint's templates.
struct Variant {
    name: &'static str,
    reading: OnceLock<Reading>,
    call_reading: OnceLock<CallReading>,
}

impl Variant {
    fn named(name: &'static str) -> Self {
        Self { name, reading: OnceLock::new(), call_reading: OnceLock::new() }
    }

    /// It is found once, unless the template renders nothing without some of a request's `variables`.
    fn reading(&self, owner: &ChatTemplate, variables: &Map<String, Value>) -> Reading {
        let template = owner.environment.get_template(self.name).expect("it was compiled");
        let probe = |variables: Value| {
            let variables = minijinja::Value::from(Serde(variables));
            Reading::probe(template.source(), |messages| {
                let context = context! { messages => Serde(messages), add_generation_prompt => true, ..variables.clone() };
                template.render(context).ok()
            })
        };
        let usual = self.reading.get_or_init(|| {
            let tool = json!({"type": "function", "function": {"name": "f", "description": "x",
                "parameters": {"type": "object", "properties": {}, "required": []}}});
            probe(json!({"tools": (self.name == TOOL_USE).then_some([tool])}))
        });
        if usual.shows_users() { *usual } else { probe(variables.clone().into()) }
    }

    fn call_reading(&self, owner: &ChatTemplate, reading: &Reading) -> CallReading {
        let template = owner.environment.get_template(self.name).expect("it was compiled");
        *self.call_reading.get_or_init(|| {
            CallReading::probe(|messages, tools| {
                let messages = Serde(messages::adapt(messages, reading, owner.content_format));
                template
                    .render(context! { messages, tools => Serde(tools), add_generation_prompt => true })
                    .ok()
            })
        })
    }
}

impl ChatTemplate {
    /// A checkpoint's own template, if it has one: `chat_template.jinja`, or else the one in
    /// `tokenizer_config.json`, or else its processor's. Where it has a `tool_use` beside it, that serves requests with tools.
    /// Here and below, `folder` may also be a GGUF file.
    pub fn open(folder: &Path) -> Result<Option<Self>, Error> {
        if let Some((Format::Gguf, path)) = Format::find(folder) {
            return Self::from_config(&gguf::config(&path)?, &path, folder);
        }
        let path = folder.join("chat_template.jinja");
        if let Some(source) = read_if_present(&path)? {
            let tools_path = folder.join("additional_chat_templates/tool_use.jinja");
            let tool_use = read_if_present(&tools_path)?;
            let tool_use = tool_use.as_deref().map(|source| (source, tools_path.as_path()));
            return Self::compile((&source, &path), tool_use, folder).map(Some);
        }
        let files = ["tokenizer_config.json", "processor_config.json", "chat_template.json"];
        let from_file = |path: &Path| Self::from_config(&read_object(path)?, path, folder);
        files.into_iter().find_map(|name| from_file(&folder.join(name)).transpose()).transpose()
    }

    fn from_config(config: &Map<String, Value>, path: &Path, folder: &Path) -> Result<Option<Self>, Error> {
        let named = |name: &str| {
            let source = match config.get("chat_template")? {
                Value::Array(list) => &list.iter().find(|entry| entry["name"] == name)?["template"],
                Value::Object(by_name) => by_name.get(name)?,
                single => (name == DEFAULT).then_some(single)?,
            };
            Some((source.as_str().filter(|source| !source.trim().is_empty())?, path))
        };
        named(DEFAULT).map(|default| Self::compile(default, named(TOOL_USE), folder)).transpose()
    }

    /// The template in a file of its own, with the special tokens of the checkpoint in `folder`.
    pub fn from_file(path: &Path, folder: &Path) -> Result<Self, Error> {
        let source = read(path).map_err(|error| Error::File {
            path: path.to_owned(),
            reason: error.to_string(),
            help: "give the path of a Jinja template, saved as UTF-8",
        })?;
        Self::compile((&source, path), None, folder)
    }

    /// The same for a template's own text. An error calls it `name`.
    pub fn from_source(source: &str, name: &str, folder: &Path) -> Result<Self, Error> {
        Self::compile((source, Path::new(name)), None, folder)
    }

    /// Overrides the form of content that [`Self::prompt`] would choose.
    #[must_use]
    pub fn with_content_format(self, content_format: ContentFormat) -> Self {
        Self { content_format, ..self }
    }

    /// Each source comes with the file that holds it.
    fn compile(
        default: (&str, &Path),
        tool_use: Option<(&str, &Path)>,
        folder: &Path,
    ) -> Result<Self, Error> {
        let unusable = |origin: &Path, reason| Error::File {
            path: origin.to_owned(),
            reason,
            help: "correct the template, or name another with --chat-template",
        };
        let broken = |origin, error| {
            unusable(origin, format!("its chat template does not compile: {}", explain(&error)))
        };
        let mut environment = environment::new().map_err(|error| broken(default.1, error))?;
        for (role, text) in TokenConfig::read(folder)?.roles() {
            environment.add_global(role.to_owned(), text);
        }
        for (name, template) in [(DEFAULT, Some(default)), (TOOL_USE, tool_use)] {
            let Some((source, origin)) = template else { continue };
            if source.trim().is_empty() {
                return Err(unusable(origin, "its chat template is empty".into()));
            }
            let added =
                source::translate(source).and_then(|source| environment.add_template_owned(name, source));
            added.map_err(|error| broken(origin, error))?;
        }
        Ok(Self {
            environment,
            default: Variant::named(DEFAULT),
            tool_use: tool_use.map(|_| Variant::named(TOOL_USE)),
            content_format: ContentFormat::Auto,
            tool_format: ToolFormat::of_template(tool_use.unwrap_or(default).0),
            thinking_format: ThinkingFormat::of_template(default.0),
        })
    }

    /// How it tells the model to call tools, if that is a format that can be read.
    pub fn tool_format(&self) -> Option<ToolFormat> {
        self.tool_format
    }

    /// Whether it is written for a model that thinks before it answers.
    pub fn thinks(&self) -> bool {
        self.thinking_format.is_some()
    }

    /// How its model marks that thinking.
    pub fn thinking_format(&self) -> Option<ThinkingFormat> {
        self.thinking_format
    }

    /// Overrides the format of thinking that it shows, or shows none of.
    #[must_use]
    pub fn with_thinking_format(self, format: ThinkingFormat) -> Self {
        Self { thinking_format: Some(format), ..self }
    }

    /// What transformers renders for `messages`, which are objects with at least a `role` and a `content`. It
    /// holds its own special tokens, and any that the messages spell: for others' text, use [`Self::prompt`].
    pub fn render(&self, messages: &[Value], options: &ChatOptions) -> Result<String, Error> {
        self.fill(messages.to_vec(), options)
    }

    /// The JSON of `value`, spelled as a template spells it.
    fn dumps(&self, value: &Value) -> String {
        let text = self.environment.render_str("{{ value | tojson }}", context! { value => Serde(value) });
        text.unwrap_or_else(|_| value.to_string())
    }

    fn variant(&self, options: &ChatOptions) -> &Variant {
        let has_tools = options.variables.get("tools").is_some_and(|tools| !tools.is_null());
        self.tool_use.as_ref().filter(|_| has_tools).unwrap_or(&self.default)
    }

    fn fill(&self, mut messages: Vec<Value>, options: &ChatOptions) -> Result<String, Error> {
        messages.iter_mut().for_each(messages::name_thinking);
        let continued = (options.ending == Ending::Open).then(|| mark_open_end(&mut messages)).transpose()?;
        let name = self.variant(options).name;
        let mut context = options.variables.clone();
        context.insert("messages".into(), messages.into());
        context.insert("add_generation_prompt".into(), (options.ending == Ending::GenerationPrompt).into());
        let rendered =
            self.environment.get_template(name).and_then(|template| template.render(Serde(context)));
        let prompt = rendered.map_err(|error| Error::Render(explain(&error)))?;
        let Some(continued) = continued else { return Ok(prompt) };
        match prompt.rsplit_once(OPEN_END.trim_end()).filter(|_| prompt.contains(&continued)) {
            Some((before, after)) if after.starts_with(' ') => Ok(before.to_owned()),
            Some((before, _)) => Ok(before.trim_end_matches(is_space).to_owned()),
            None => Err(Error::Render("it changes the last one, which cannot then be continued".into())),
        }
    }
}

/// Adds [`OPEN_END`] to the last text of the last message, and gives that text, trimmed.
fn mark_open_end(messages: &mut [Value]) -> Result<String, Error> {
    let text = match messages.last_mut().and_then(|message| message.get_mut("content")) {
        Some(Value::Array(parts)) => parts.iter_mut().rev().find_map(|part| part.get_mut("text")),
        content => content,
    };
    let Some(Value::String(text)) = text else {
        return Err(Error::Render("the last one has no text to continue".into()));
    };
    let trimmed = text.trim_matches(is_space).to_owned();
    text.push_str(OPEN_END);
    Ok(trimmed)
}

fn explain(error: &minijinja::Error) -> String {
    let what = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    match error.line() {
        Some(line) => format!("{what} (line {line} of the template)"),
        None => what,
    }
}
