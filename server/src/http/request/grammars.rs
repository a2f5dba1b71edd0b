//! Compiles grammars on threads of their own, so that a slow one holds up neither the streams nor
//! the threads that tokenize.

use std::sync::Arc;

use everyarch_engine::text::{Constraint, Error, Grammar, Thinking};
use tokio::sync::{OnceCell, Semaphore, oneshot};

use crate::http::Model;
use crate::http::error::{ApiError, excerpt};

/// Threads that compile, or wait for the compiler's own turns. More grammars wait without a thread.
static TURNS: Semaphore = Semaphore::const_new(32);

/// The form that replies must have. The prompts of a list share one, which is compiled once.
pub(crate) struct Structure {
    /// The field that asked for it.
    pub(crate) param: &'static str,
    pub(crate) constraint: Constraint,
    compiled: OnceCell<Grammar>,
}

impl Structure {
    pub(crate) fn new(param: &'static str, constraint: Constraint) -> Self {
        Self { param, constraint, compiled: OnceCell::new() }
    }

    /// The grammar, which applies once any thinking is over.
    pub(crate) async fn grammar(
        self: Arc<Self>,
        model: &Arc<Model>,
        thinking: Thinking,
    ) -> Result<Grammar, ApiError> {
        self.compiled
            .get_or_try_init(|| Arc::clone(&self).compile(Arc::clone(model), thinking))
            .await
            .cloned()
    }

    async fn compile(self: Arc<Self>, model: Arc<Model>, thinking: Thinking) -> Result<Grammar, ApiError> {
        // The thread takes the turn with it, because it runs on if the client leaves.
        let turn = TURNS.acquire().await;
        let (done, outcome) = oneshot::channel();
        let work = move || {
            let param = self.param;
            let compiled = model.grammar_compiler(param).and_then(|compiler| {
                let compiled = compiler.compile(&self.constraint, thinking);
                compiled.map_err(|error| match error {
                    Error::GrammarMemory(reason) => ApiError::unavailable(reason),
                    error => ApiError::invalid(param, format!("{param}: {}", excerpt(&error.to_string()))),
                })
            });
            drop((turn, done.send(compiled)));
        };
        std::thread::Builder::new()
            .name("everyarch-grammar".into())
            .spawn(work)
            .map_err(|error| ApiError::unavailable(format!("cannot start a thread: {error}")))?;
        outcome
            .await
            .unwrap_or_else(|_| Err(ApiError::internal("compiling a grammar failed unexpectedly".into())))
    }
}
