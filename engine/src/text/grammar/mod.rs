//! Structured output: what a reply must look like, turned by llguidance into a mask of tokens at
//! each step.

mod budget;
mod channels;
mod constraint;
mod forced_calls;
mod gbnf;
mod lexemes;
mod lexer_cost;
mod lowering;
mod matcher;
mod schema;
mod tokens;
mod trial;

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;

use everyarch_backend_api::TokenId;
use llguidance::api::GrammarWithLexer;
use llguidance::{Logger, TokenParser};
use sha2::{Digest, Sha256};

pub use constraint::{Constraint, Tool};
pub use matcher::{Grammar, Matcher};
pub use trial::isolate_grammars;

use super::vocabulary::Vocabulary;
use super::{Error, Thinking, ThinkingFormat, Tokenizer};
use budget::Budget;
use lowering::Lowered;
use tokens::Tokens;

/// For a model's compiled grammars and their replies. Compiling has limits of its own, in [`trial`].
const BUDGET_BYTES: usize = 1 << 30;
/// How many of the latest grammars are kept, in at most an eighth of the budget.
const CACHED: usize = 32;
/// What llguidance's rules and its source of the lexer take, for each byte of their Lark.
const BYTES_A_BYTE: usize = 32;
/// How the lines of llguidance's errors start that add to the first, and how much is kept of each.
const DETAILS: [&str; 2] = ["error: ", "while processing "];
const LINE_CHARACTERS: usize = 300;

/// Compiles constraints for one model. Before it takes any from strangers, call [`isolate_grammars`].
pub struct GrammarCompiler {
    vocabulary: Arc<Vocabulary>,
    size: usize,
    end_tokens: Vec<TokenId>,
    thinking_format: ThinkingFormat,
    tokens: OnceLock<Result<Tokens, String>>,
    /// By the hash of their source, with the latest at the front.
    cache: Mutex<VecDeque<([u8; 32], Grammar)>>,
    budget: Arc<Budget>,
}

impl GrammarCompiler {
    /// For a model with `vocabulary` logits, whose replies finish with any of `end_tokens`. The
    /// tables of its tokens are built by the first compilation, so that this costs nothing.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, end_tokens: &[TokenId]) -> Self {
        Self {
            vocabulary: Arc::clone(tokenizer.vocabulary()),
            size: vocabulary,
            end_tokens: end_tokens.iter().copied().filter(|&token| (token as usize) < vocabulary).collect(),
            thinking_format: ThinkingFormat::default(),
            tokens: OnceLock::new(),
            cache: Mutex::default(),
            budget: Budget::new(BUDGET_BYTES),
        }
    }

    /// The same, with another budget than 1 GiB for all that it compiles and all their matchers.
    #[must_use]
    pub fn with_budget(self, bytes: usize) -> Self {
        Self { budget: Budget::new(bytes), ..self }
    }

    /// The same, for a model that marks its thinking otherwise than with `<think>`.
    #[must_use]
    pub fn with_thinking_format(self, thinking_format: ThinkingFormat) -> Self {
        Self { thinking_format, ..self }
    }

    /// About how much of the budget is taken.
    pub fn bytes_in_use(&self) -> usize {
        self.budget.used()
    }

    /// The grammar of a reply that meets `constraint` once its thinking, which is free, has ended.
    /// It blocks: for milliseconds as a rule, and for seconds near the limits.
    pub fn compile(&self, constraint: &Constraint, thinking: Thinking) -> Result<Grammar, Error> {
        let tokens = self.tokens.get_or_init(|| Tokens::new(&self.vocabulary, self.size, &self.end_tokens));
        let tokens =
            tokens.as_ref().map_err(|reason| refusal("structured output with this model", reason))?;
        let mut sources = Vec::new();
        for constraint in constraint.alternatives() {
            let noun = constraint.noun();
            let grammars = constraint.grammars(thinking, self.thinking_format, tokens);
            sources.push((noun, grammars.map_err(|why| refusal(noun, why))?));
        }
        if sources.is_empty() {
            return Err(refusal("the constraint", "it has no alternatives"));
        }

        let key = Sha256::digest(serde_json::to_vec(&sources).expect("grammars are JSON")).into();
        let cached = self.cache().iter().find(|(known, _)| *known == key).map(|(_, grammar)| grammar.clone());
        let grammar = match cached {
            Some(grammar) => grammar,
            None => self.build(sources, tokens)?,
        };
        let mut cache = self.cache();
        cache.retain(|(known, _)| *known != key);
        cache.push_front((key, grammar.clone()));
        cache.truncate(CACHED);
        while cache.iter().map(|(_, grammar)| grammar.bytes()).sum::<usize>() > self.budget.total / 8 {
            cache.pop_back();
        }
        Ok(grammar)
    }

    fn build(&self, sources: Vec<(&str, Vec<GrammarWithLexer>)>, tokens: &Tokens) -> Result<Grammar, Error> {
        let (mut starts, mut rule_bytes) = (Vec::new(), 0);
        for (noun, grammars) in sources {
            let started = trial::run(&grammars).and_then(|permit| {
                on_stack_of(permit.stack_bytes, || {
                    let lowered = lowering::lower(grammars)?;
                    rule_bytes += BYTES_A_BYTE * lowered.text_bytes;
                    start(lowered, tokens)
                })
            });
            starts.push(started.map_err(|why| refusal(noun, why))?);
        }
        let admit = || Grammar::new(starts.clone(), rule_bytes, self.end_tokens.clone(), &self.budget);
        let admitted = admit().or_else(|_| {
            self.cache().clear();
            admit()
        });
        admitted.map_err(Error::GrammarMemory)
    }

    fn cache(&self) -> MutexGuard<'_, VecDeque<([u8; 32], Grammar)>> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn start(Lowered { grammar, limits, .. }: Lowered, tokens: &Tokens) -> Result<TokenParser, String> {
    // Its log would quote the reply.
    let parser =
        tokens.factory.create_parser_from_init_ext(grammar, Logger::new(0, 0), Default::default(), limits);
    let mut parser = parser.map_err(reason)?;
    parser.start_without_prompt();
    // This shows a grammar that nothing fits or that is too much work, and every reply starts with it.
    matcher::mask(&mut parser)?;
    Ok(parser)
}

fn on_stack_of<T: Send>(bytes: usize, work: impl FnOnce() -> Result<T, String> + Send) -> Result<T, String> {
    thread::scope(|scope| {
        let thread =
            thread::Builder::new().name("grammar".into()).stack_size(bytes).spawn_scoped(scope, work);
        let thread = thread.map_err(|error| format!("no thread can be started to compile it: {error}"))?;
        thread.join().unwrap_or_else(|_| Err("its compiler failed".into()))
    })
}

fn refusal(noun: &str, reason: impl Display) -> Error {
    let reason = reason.to_string();
    let details =
        reason.lines().map(str::trim).skip(1).filter(|line| DETAILS.iter().any(|d| line.starts_with(d)));
    let shorten = |line: &str| match line.char_indices().nth(LINE_CHARACTERS) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line.to_owned(),
    };
    let lines: Vec<_> = reason.lines().take(1).chain(details.take(2)).map(shorten).collect();
    Error::Grammar(format!("cannot use {noun}: {}", lines.join(" ")))
}

/// An error of llguidance's, without what it adds for its own developers.
fn reason(error: impl Display) -> String {
    let error = error.to_string();
    let end = ["<non-verbose/>", "<backtrace>"].iter().filter_map(|tail| error.find(tail)).min();
    match error[..end.unwrap_or(error.len())].trim_end() {
        "" | "NoExtensionBias" => "no text can meet it".into(),
        reason if reason.contains("u16::MAX") => "it has too many rules; make it smaller or simpler".into(),
        "schema too large" => "it expands to too many parts; make it smaller or simpler".into(),
        reason => reason.into(),
    }
}
