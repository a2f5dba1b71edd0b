//! `everyarch chat`: a conversation in the terminal, or one message a line from a pipe.

use std::io::{self, IsTerminal, Write};
use std::mem::take;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, anyhow};
use everyarch_engine::text::{ChatOptions, ChatTemplate, Part, ReplyParser, ReplyReader, Stops, Tokenizer};
use everyarch_engine::{Engine, FinishReason, Generation, Request, TokenId};
use rustyline::error::ReadlineError;
use serde_json::{Value, json};

use crate::engine_args::EngineArgs;
use crate::logging;
use crate::text_args::TextArgs;

/// Old turns are forgotten until a reply has this many tokens of room, or a quarter of the context.
const REPLY_ROOM: usize = 1024;
const KEYS: &str = "Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /exit leaves.";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The system message, which stays when old turns are forgotten
    #[arg(long, alias = "system-prompt", value_name = "TEXT", help_heading = "Conversation")]
    system: Option<String>,

    /// 0 always takes the likeliest token [default: the model's own]
    #[arg(long, value_parser = temperature, allow_negative_numbers = true, help_heading = "Conversation")]
    temperature: Option<f32>,

    /// The most tokens in a reply
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(help_heading = "Conversation")]
    max_tokens: Option<u32>,

    #[command(flatten)]
    engine: EngineArgs,

    #[command(flatten)]
    text: TextArgs,
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..=f32::MAX).contains(value)).ok_or("give a number, 0 or more")
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut checkpoint = args.engine.open_checkpoint()?;
    let text = args.text.open(&mut checkpoint, args.engine.checkpoint_options())?;
    let tokenizer = text.tokenizer.ok_or_else(|| {
        anyhow!("{} has no tokenizer\n  help: name one with --tokenizer", checkpoint.name())
    })?;
    let template = text.template.ok_or_else(|| {
        anyhow!(
            "{} has no chat template\n  help: use an instruction-tuned model, or give --chat-template FILE",
            checkpoint.name()
        )
    })?;
    let mut options = args.engine.options(&checkpoint);
    options.max_num_seqs.get_or_insert(1);
    let engine = Engine::start(args.engine.open_device(&checkpoint)?.0, &checkpoint, &options)?;

    let mut settings = checkpoint.generation().request(Vec::new());
    settings.temperature = args.temperature.unwrap_or(settings.temperature);
    settings.max_tokens = args.max_tokens.map(|count| count as usize);
    let interactive = io::stdin().is_terminal();
    if interactive {
        let info = engine.info();
        note(&format!("{} on {} ({})\n{KEYS}\n", checkpoint.name(), info.device.name, info.device.backend));
    }
    let system = args.system.map(|text| json!({"role": "system", "content": text}));
    let mut rendering = ChatOptions::default();
    rendering.variables = text.template_variables;
    let turns = Vec::new();
    let mut chat = Chat { engine, tokenizer, template, rendering, settings, system, turns, interactive };
    match chat.converse() {
        Err(error)
            if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            Ok(ExitCode::SUCCESS)
        }
        outcome => outcome.map(|()| ExitCode::SUCCESS),
    }
}

struct Chat {
    engine: Engine,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    rendering: ChatOptions,
    /// Every request is this one, with its own prompt.
    settings: Request,
    system: Option<Value>,
    /// Each of the user's messages, with its reply's answer. Models are trained without old thinking.
    turns: Vec<[Value; 2]>,
    interactive: bool,
}

impl Chat {
    fn converse(&mut self) -> anyhow::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut editor = rustyline::DefaultEditor::new()?;
        loop {
            let line = match editor.readline(if self.interactive { "> " } else { "" }) {
                Ok(line) => line,
                Err(ReadlineError::Eof) => return Ok(()),
                Err(ReadlineError::Interrupted) => {
                    note(KEYS);
                    continue;
                }
                Err(error) => return Err(error).context("cannot read the input as UTF-8 text"),
            };
            match line.trim_start_matches('\u{feff}').trim() {
                "" => {}
                "/exit" | "/quit" => return Ok(()),
                "/help" => note(KEYS),
                "/clear" => {
                    self.turns.clear();
                    note("The conversation starts again.");
                }
                message => {
                    editor.add_history_entry(message)?;
                    match runtime.block_on(self.answer(message)) {
                        // A person can try again. A script's later lines would build on a missing reply.
                        Err(error) if self.interactive && self.can_go_on(&error) => {
                            note(&format!("error: {error:#}"))
                        }
                        outcome => outcome?,
                    }
                }
            }
        }
    }

    fn can_go_on(&self, error: &anyhow::Error) -> bool {
        self.engine.failure().is_none() && !error.is::<io::Error>()
    }

    async fn answer(&mut self, message: &str) -> anyhow::Result<()> {
        let message = json!({"role": "user", "content": message});
        let mut request = self.settings.clone();
        let parser;
        (request.prompt, parser) = self.fit(&message)?;
        let room = self.engine.info().max_model_len - request.prompt.len();
        request.max_tokens = request.max_tokens.filter(|&wanted| wanted <= room);
        let cut = match request.max_tokens {
            Some(_) => "The reply reached --max-tokens.",
            None => "The reply filled the context.",
        };
        let (reply, finish) = self.print_reply(self.engine.submit(request)?, parser).await?;
        if finish == Some(FinishReason::Length) {
            note(cut);
        }
        if self.interactive {
            note("");
        }
        if finish.is_some() || !reply.is_empty() {
            self.turns.push([message, json!({"role": "assistant", "content": reply})]);
        }
        Ok(())
    }

    /// The prompt for `message`, after forgetting as few of the oldest turns as leaves room for a reply.
    fn fit(&mut self, message: &Value) -> anyhow::Result<(Vec<TokenId>, ReplyParser)> {
        let context = self.engine.info().max_model_len;
        let room = self.settings.max_tokens.unwrap_or(REPLY_ROOM).min(context.div_ceil(4));
        let mut forgotten = 0;
        let (rendered, prompt) = loop {
            let turns = self.turns[forgotten..].iter().flatten();
            let messages: Vec<_> = self.system.iter().chain(turns).chain([message]).cloned().collect();
            let rendered = self.template.prompt(&messages, &self.rendering, &self.tokenizer)?;
            let prompt = rendered.encode(&self.tokenizer, false)?;
            if prompt.len() + room <= context || forgotten == self.turns.len() {
                break (rendered, prompt);
            }
            forgotten += 1;
        };
        anyhow::ensure!(
            prompt.len() < context,
            "the message makes a prompt of {} tokens, but the context holds {context}\n  \
             help: shorten it, or raise --max-model-len",
            prompt.len()
        );
        self.turns.drain(..forgotten);
        match forgotten {
            0 => {}
            1 => note("The context is full, so the oldest turn is forgotten."),
            _ => note(&format!("The context is full, so the oldest {forgotten} turns are forgotten.")),
        }
        Ok((prompt, rendered.reply_parser(self.template.thinks(), None)))
    }

    /// Gives the reply's answer and why it ended, which is `None` after Ctrl-C.
    async fn print_reply(
        &self,
        mut generation: Generation,
        parser: ReplyParser,
    ) -> anyhow::Result<(String, Option<FinishReason>)> {
        let mut printer = Printer::default();
        let mut reader = ReplyReader::new(self.tokenizer.decoder(&[], true), parser, &Stops::default());
        let mut interrupt = std::pin::pin!(tokio::signal::ctrl_c());
        let (mut parts, mut tokens) = (Vec::new(), 0);
        let mut first_token = None;
        let finish = loop {
            // From a pipe, Ctrl-C keeps its usual meaning and ends the program.
            let update = tokio::select! {
                update = generation.recv() => update,
                Ok(()) = &mut interrupt, if self.interactive => None,
            };
            let update = match update {
                Some(Ok(update)) => update,
                Some(Err(error)) => break Err(error),
                None => break Ok(None),
            };
            first_token.get_or_insert_with(Instant::now);
            tokens += 1;
            if let Some(token) = update.token.filter(|_| update.finish != Some(FinishReason::End)) {
                reader.push(token, true, &mut parts);
            }
            if update.finish.is_some() {
                break Ok(update.finish);
            }
            printer.print(take(&mut parts), reader.parser().is_thinking())?;
        };
        reader.finish(true, &mut parts);
        printer.print(parts, false)?;
        writeln!(io::stdout())?;
        if let Some(start) = first_token.filter(|_| self.interactive && tokens > 1) {
            note(&format!(
                "{tokens} tokens, {:.1} a second",
                f64::from(tokens - 1) / start.elapsed().as_secs_f64()
            ));
        }
        Ok((printer.answer, finish?))
    }
}

/// Shows a reply as it comes: its answer on standard output, and its thinking among the notes.
#[derive(Default)]
struct Printer {
    answer: String,
    /// The thinking's last line is not yet ended.
    mid_thought: bool,
}

impl Printer {
    fn print(&mut self, parts: Vec<Part>, is_thinking: bool) -> io::Result<()> {
        let printed = self.answer.len();
        for part in parts {
            match part {
                Part::Reasoning(thought) => {
                    self.mid_thought = true;
                    dim(&printable(&thought));
                }
                Part::Content(content) => self.answer += &content,
                Part::Call { .. } | Part::Arguments { .. } => {}
            }
        }
        if !is_thinking && take(&mut self.mid_thought) {
            note("\n");
        }
        let (mut out, new) = (io::stdout().lock(), &self.answer[printed..]);
        let new = if out.is_terminal() { &printable(new) } else { new };
        write!(out, "{new}")?;
        out.flush()
    }
}

/// The model's text without control characters, which a terminal would obey.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "")
}

/// Our own words go to standard error, so that standard output holds only the answers.
fn note(text: &str) {
    dim(&format!("{text}\n"));
}

fn dim(text: &str) {
    let (dim, plain) = if logging::colour() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    let _ = write!(io::stderr(), "{dim}{text}{plain}");
}
