//! The model that is served: its engine, its names and its text.

use std::time::SystemTime;

use axum::http::StatusCode;
use everyarch_engine::text::{ChatTemplate, GrammarCompiler, Prompt, Tokenizer};
use everyarch_engine::{Checkpoint, Engine, Form, GenerationDefaults, TokenId};
use tokio::sync::watch;

use super::error::{ApiError, excerpt};
use super::metrics::Outcomes;
use super::profile::Profiler;
use crate::status::Monitor;
use crate::text_args::Text;

pub(crate) struct Model {
    pub(crate) engine: Engine,
    /// The folder or hub name, as it was typed.
    pub(super) root: String,
    /// At least one. Replies carry the first.
    pub(super) names: Vec<String>,
    pub(super) defaults: GenerationDefaults,
    pub(super) text: Text,
    grammar_compiler: Option<GrammarCompiler>,
    pub(super) outcomes: Outcomes,
    pub(super) monitor: Monitor,
    pub(super) profiler: Profiler,
    pub(super) created: u64,
    ending: watch::Sender<bool>,
}

impl Model {
    pub(crate) fn serving(engine: Engine, checkpoint: &Checkpoint, names: Vec<String>, text: Text) -> Self {
        let (root, defaults) = (checkpoint.name().to_owned(), checkpoint.generation().clone());
        let compiler = |tokenizer| {
            GrammarCompiler::new(tokenizer, engine.info().vocabulary, &defaults.end_tokens)
                .with_thinking_format(text.thinking_format.unwrap_or_default())
        };
        Self {
            grammar_compiler: text.tokenizer.as_ref().map(compiler),
            outcomes: Outcomes::new(engine.info().max_model_len),
            monitor: Monitor::start(&engine),
            profiler: Profiler::default(),
            engine,
            names: if names.is_empty() { vec![root.clone()] } else { names },
            root,
            defaults,
            text,
            created: unix_time(),
            ending: watch::Sender::new(false),
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.names[0]
    }

    pub(crate) fn kernels(&self) -> &'static str {
        match self.engine.info().form {
            Form::Tuned => "tuned",
            Form::Plain => "plain",
        }
    }

    /// The served name that a request's `model` means. A client may know the model by its hub name
    /// while the server has it in a folder, so paths match by their last part.
    pub(super) fn resolve(&self, wanted: Option<&str>) -> Result<&str, ApiError> {
        fn last_part(path: &str) -> Option<&str> {
            path.rsplit(['/', '\\']).find(|part| !part.is_empty())
        }
        let Some(wanted) = wanted.filter(|name| !name.is_empty()) else { return Ok(self.name()) };
        let exact = self.names.iter().find(|name| *name == wanted);
        let found = exact.or_else(|| self.names.iter().find(|name| last_part(name) == last_part(wanted)));
        found.map(String::as_str).ok_or_else(|| {
            let (wanted, names) = (excerpt(wanted), &self.names);
            let message =
                format!("the model {wanted:?} is not served here; use one of {names:?}, or leave model out");
            ApiError::new(StatusCode::NOT_FOUND, message).param("model").code("model_not_found")
        })
    }

    /// The tokenizer, which the field `param` needs.
    pub(crate) fn tokenizer(&self, param: &str) -> Result<&Tokenizer, ApiError> {
        self.text.tokenizer.as_ref().ok_or_else(|| no_tokenizer(param))
    }

    pub(super) fn grammar_compiler(&self, param: &str) -> Result<&GrammarCompiler, ApiError> {
        self.grammar_compiler.as_ref().ok_or_else(|| no_tokenizer(param))
    }

    pub(crate) fn template(&self) -> Result<&ChatTemplate, ApiError> {
        let message =
            "this model has no chat template; use /v1/completions, or serve it with --chat-template FILE";
        self.text.template.as_ref().ok_or_else(|| ApiError::invalid("messages", message))
    }

    /// A prompt's ids.
    pub(super) fn encode(
        &self,
        param: &str,
        text: &str,
        add_special: bool,
    ) -> Result<Vec<TokenId>, ApiError> {
        let tokens = self.tokenizer_for(param, text)?.encode(text, add_special);
        tokens.map_err(|error| ApiError::invalid(param, error.to_string()))
    }

    pub(super) fn encode_chat(&self, prompt: &Prompt, add_special: bool) -> Result<Vec<TokenId>, ApiError> {
        let tokens = prompt.encode(self.tokenizer_for("messages", prompt.text())?, add_special);
        tokens.map_err(|error| ApiError::invalid("messages", error.to_string()))
    }

    /// The tokenizer, unless `text` cannot fit the context, which is found before the slow work.
    fn tokenizer_for(&self, param: &str, text: &str) -> Result<&Tokenizer, ApiError> {
        let tokenizer = self.tokenizer(param)?;
        let (context, characters) = (self.engine.info().max_model_len, text.chars().count());
        if characters > context.saturating_mul(tokenizer.longest_token()) {
            let message = format!(
                "this model's maximum context length is {context} tokens, which cannot hold a prompt of \
                 {characters} characters; shorten the prompt"
            );
            return Err(ApiError::invalid(param, message).code("context_length_exceeded"));
        }
        Ok(tokenizer)
    }

    /// Ends every open request with an error, because the server is about to exit.
    pub(crate) fn end_requests(&self) {
        self.ending.send_replace(true);
    }

    pub(super) fn requests_ended(&self) -> impl Future<Output = ()> + use<> {
        let mut ending = self.ending.subscribe();
        async move { drop(ending.wait_for(|&ended| ended).await) }
    }
}

fn no_tokenizer(param: &str) -> ApiError {
    let message = "this model has no tokenizer.json or tokenizer.model, so it cannot read text; \
        send token ids to /v1/completions";
    ApiError::invalid(param, message)
}

pub(super) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}
