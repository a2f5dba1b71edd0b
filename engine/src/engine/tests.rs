//! Grammars and traces through the whole step loop, on the CPU with random weights.

use std::sync::{Mutex, mpsc};

use everyarch_backend_api::{ErrorKind, TokenId};
use serde_json::json;

use crate::text::{self, Grammar};
use crate::{Checkpoint, CheckpointOptions, Engine, EngineOptions, Generation, Request};

const VOCABULARY: usize = 200;

fn engine() -> Engine {
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 64,
        "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 256,
    });
    let checkpoint = Checkpoint::from_config("tiny", &config, &CheckpointOptions::default()).unwrap();
    let options = EngineOptions { batch_invariant: true, max_num_seqs: Some(8), ..EngineOptions::default() };
    Engine::start(everyarch_backend_cpu::open().unwrap(), &checkpoint, &options).unwrap()
}

fn request(grammar: Option<Grammar>) -> Request {
    let prompt = vec![5; 20];
    Request {
        max_tokens: Some(40),
        seed: Some(1),
        frequency_penalty: 1.5,
        grammar,
        ignore_eos: true,
        ..Request::new(prompt)
    }
}

fn tokens(generation: Generation) -> Vec<TokenId> {
    generation.map(|update| update.unwrap().token.unwrap()).collect()
}

/// The word of the mask that the next token must be in. It depends on the last token.
fn word_after(tokens: &[TokenId]) -> usize {
    1 + tokens.last().map_or(0, |&token| token as usize % 5)
}

/// `before` runs before each mask, with the number of tokens so far.
fn grammar(before: impl Fn(usize) -> Result<(), text::Error> + Send + Sync + 'static) -> Option<Grammar> {
    Some(Grammar::scripted(move |tokens, words| {
        words[word_after(tokens)] = u32::MAX;
        before(tokens.len())
    }))
}

#[test]
fn each_draw_obeys_the_mask_that_follows_its_last_token() {
    let drawn = tokens(engine().submit(request(grammar(|_| Ok(())))).unwrap());
    assert_eq!(drawn.len(), 40);
    assert!((0..40).all(|index| drawn[index] as usize / 32 == word_after(&drawn[..index])), "{drawn:?}");
}

#[test]
fn a_grammar_that_is_stuck_holds_up_nobody_and_then_draws_the_same() {
    let engine = engine();
    let expected = tokens(engine.submit(request(grammar(|_| Ok(())))).unwrap());
    let (release, gate) = mpsc::channel::<()>();
    let gate = Mutex::new(gate);
    let stuck = grammar(move |count| {
        if count == 7 {
            let _ = gate.lock().unwrap().recv();
        }
        Ok(())
    });
    let mut stuck = engine.submit(request(stuck)).unwrap();
    let mut drawn: Vec<_> = stuck.by_ref().take(7).map(|update| update.unwrap().token.unwrap()).collect();
    assert_eq!(tokens(engine.submit(request(None)).unwrap()).len(), 40);
    assert_eq!(tokens(engine.submit(request(grammar(|_| Ok(())))).unwrap()), expected);
    drop(release);
    drawn.extend(tokens(stuck));
    assert_eq!(drawn, expected);
    // Each of the four runs 59 rows, and the last three find one block cached.
    assert_eq!(engine.stats().work.tokens, 4 * 59 - 3 * 16, "a row ran twice");
}

#[test]
fn a_grammar_that_gives_up_ends_only_its_request() {
    let engine = engine();
    let failing =
        grammar(|count| if count == 3 { Err(text::Error::Match("out of fuel".into())) } else { Ok(()) });
    let mut both = engine.submit_all([request(None), request(failing)]).unwrap();
    let heard: Vec<_> = both.pop().unwrap().collect();
    let error = heard[3].as_ref().unwrap_err();
    assert!(error.kind == ErrorKind::Unsupported && error.message.contains("out of fuel"));
    assert_eq!(tokens(both.pop().unwrap()).len(), 40);
}

#[test]
fn traced_steps_time_each_op_and_change_no_token() {
    let engine = engine();
    let expected = tokens(engine.submit(request(None)).unwrap());
    let tracing = engine.trace(10);
    assert_eq!(tokens(engine.submit(request(None)).unwrap()), expected);
    let trace = tracing.finish();
    assert_eq!(trace.steps.len(), 10);
    assert!(trace.steps.iter().all(|step| step.ops.len() == engine.programs()[0].ops().len()));
    assert_eq!(trace.steps[0].work.tokens, 4, "the first block is cached");
}

#[test]
fn every_token_is_in_the_latencies() {
    let engine = engine();
    tokens(engine.submit(request(None)).unwrap());
    let latencies = engine.latencies();
    let counts =
        [latencies.first_token, latencies.between_tokens, latencies.whole_request].map(|times| times.count());
    assert_eq!(counts, [1, 39, 1]);
}
