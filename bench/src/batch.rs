//! Batches of random prompts through an engine, each timed from its submission.

use std::time::Instant;

use everyarch_backend_api::sampling::noise;
use everyarch_backend_api::{Error, ErrorKind, Result};
use everyarch_engine::{Engine, Generation, Request};
use futures_util::future::try_join_all;
use tokio::runtime::Runtime;

/// A prompt's length, and the length and number of its replies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RequestShape {
    pub(crate) input: usize,
    pub(crate) output: usize,
    pub(crate) copies: usize,
}

/// When one reply's tokens came, in seconds after its batch was submitted.
pub(crate) struct Timing {
    pub(crate) first: f64,
    pub(crate) last: f64,
    pub(crate) tokens: usize,
}

pub(crate) struct Batcher<'a> {
    engine: &'a Engine,
    /// One thread follows every request, so that a benchmark takes little from a CPU backend.
    runtime: Runtime,
    prompts: u32,
}

async fn follow(mut generation: Generation, wanted: usize, start: Instant) -> Result<Timing> {
    let mut timing = Timing { first: 0.0, last: 0.0, tokens: 0 };
    while let Some(update) = generation.recv().await {
        timing.last = start.elapsed().as_secs_f64();
        if timing.tokens == 0 {
            timing.first = timing.last;
        }
        timing.tokens += usize::from(update?.token.is_some());
    }
    if timing.tokens != wanted {
        let message = format!("a request ended after {} of its {wanted} tokens", timing.tokens);
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    Ok(timing)
}

impl<'a> Batcher<'a> {
    pub(crate) fn new(engine: &'a Engine) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .map_err(|error| Error::new(ErrorKind::Device, format!("cannot start the benchmark: {error}")))?;
        Ok(Self { engine, runtime, prompts: 0 })
    }

    fn request(&mut self, shape: RequestShape) -> Request {
        self.prompts = self.prompts.wrapping_add(1);
        let token = |at| noise([1, self.prompts], at) % self.engine.info().vocabulary as u32;
        let mut request = Request::new((0..shape.input as u32).map(token).collect());
        request.max_tokens = Some(shape.output);
        request.ignore_eos = true;
        // Even where two random prompts begin alike, the prefix cache must not shorten one.
        request.cache_salt = Some(self.prompts.to_string());
        request
    }

    /// Blocks until every reply has ended. It must not be called from async code.
    pub(crate) fn run(&mut self, batch: &[RequestShape]) -> Result<Vec<Timing>> {
        let requests: Vec<_> =
            batch.iter().flat_map(|&shape| vec![self.request(shape); shape.copies]).collect();
        let outputs = batch.iter().flat_map(|shape| std::iter::repeat_n(shape.output, shape.copies));
        let start = Instant::now();
        let generations = self
            .engine
            .submit_all(requests)
            .map_err(|error| Error::new(ErrorKind::Invalid, error.message))?;
        let replies = generations.into_iter().zip(outputs);
        self.runtime.block_on(try_join_all(replies.map(|(reply, wanted)| follow(reply, wanted, start))))
    }
}
