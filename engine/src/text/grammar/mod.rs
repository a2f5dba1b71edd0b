//! Structured output: what a reply must look like, turned by llguidance into a mask of tokens at
//! each step.

mod constraint;
mod forced_calls;
mod gbnf;
mod lexer_cost;
mod matcher;
mod schema;
mod tokens;
mod trial;

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;

use everyarch_backend_api::TokenId;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use sha2::{Digest, Sha256};

pub use constraint::{Constraint, Tool};
pub use matcher::{Grammar, Matcher};
pub use trial::isolate_grammars;

use super::vocabulary::Vocabulary;
use super::{Error, Thinking, Tokenizer};
use tokens::Tokens;

/// How many of the latest grammars are kept.
const CACHED: usize = 32;
/// llguidance recurses once for each rule of a chain and each property of an object. This is far
/// more than a [`trial`] has; only the pages that are used take memory.
const STACK_BYTES: usize = 512 << 20;
/// How the lines of llguidance's errors start that add to the first, and how much is kept of each.
const DETAILS: [&str; 2] = ["error: ", "while processing "];
const LINE_CHARACTERS: usize = 200;

/// Compiles constraints for one model. Before it takes any from strangers, call [`isolate_grammars`].
pub struct GrammarCompiler {
    vocabulary: Arc<Vocabulary>,
    size: usize,
    end_tokens: Vec<TokenId>,
    tokens: OnceLock<Result<Tokens, String>>,
    /// By the hash of their source, with the latest at the front.
    cache: Mutex<VecDeque<([u8; 32], Grammar)>>,
}

impl GrammarCompiler {
    /// For a model with `vocabulary` logits, whose replies finish with any of `end_tokens`. The
    /// tables of its tokens are built by the first compilation, so that this costs nothing.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, end_tokens: &[TokenId]) -> Self {
        Self {
            vocabulary: Arc::clone(tokenizer.vocabulary()),
            size: vocabulary,
            end_tokens: end_tokens.iter().copied().filter(|&token| (token as usize) < vocabulary).collect(),
            tokens: OnceLock::new(),
            cache: Mutex::default(),
        }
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
            sources.push((noun, constraint.grammars(thinking, tokens).map_err(|why| refusal(noun, why))?));
        }
        if sources.is_empty() {
            return Err(refusal("the constraint", "it has no alternatives"));
        }

        let key = Sha256::digest(serde_json::to_vec(&sources).expect("grammars are JSON")).into();
        let cached = self.cache().iter().find(|(known, _)| *known == key).map(|(_, grammar)| grammar.clone());
        let grammar = match cached {
            Some(grammar) => grammar,
            None => {
                let starts = on_large_stack(|| {
                    let start = |(noun, grammars)| start(grammars, tokens).map_err(|why| refusal(noun, why));
                    sources.into_iter().map(start).collect()
                })?;
                Grammar::new(starts, self.end_tokens.clone())
            }
        };
        let mut cache = self.cache();
        cache.retain(|(known, _)| *known != key);
        cache.push_front((key, grammar.clone()));
        cache.truncate(CACHED);
        Ok(grammar)
    }

    fn cache(&self) -> MutexGuard<'_, VecDeque<([u8; 32], Grammar)>> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn start(mut grammars: Vec<GrammarWithLexer>, tokens: &Tokens) -> Result<llguidance::Matcher, String> {
    for grammar in &mut grammars {
        if let Some(source) = &grammar.json_schema {
            grammar.json_schema = schema::lower(source)?.json_schema;
        } else if let Some(text) = grammar.lark_grammar.as_mut().filter(|text| gbnf::is_gbnf(text)) {
            *text = gbnf::to_lark(text)?;
        }
    }
    let grammar = TopLevelGrammar { grammars, max_tokens: None };
    trial::run(&grammar)?;
    let mut matcher = llguidance::Matcher::new(tokens.factory.create_parser(grammar));
    // This shows a grammar that nothing fits or that is too much work, and every reply starts with it.
    matcher.compute_mask_or_eos().map_err(reason)?;
    Ok(matcher)
}

fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        let thread = thread.spawn_scoped(scope, work).map_err(|error| refusal("a grammar now", error))?;
        thread.join().unwrap_or_else(|_| Err(refusal("the grammar", "its compiler failed")))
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
        "schema too large" => "it expands to too many parts; make it smaller or simpler".into(),
        reason => reason.into(),
    }
}
