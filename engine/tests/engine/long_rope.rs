//! LongRoPE through the whole engine, on the CPU with random weights.

use everyarch_engine::{Engine, EngineOptions, LoadFormat, Request, TokenId};
use serde_json::json;

use crate::folder::Folder;

const SHORT_CONTEXT: usize = 32;

fn engine(long_factor: f32) -> Engine {
    let folder = Folder::new(json!({
        "architectures": ["Phi3ForCausalLM"], "original_max_position_embeddings": SHORT_CONTEXT,
        "rope_scaling": { "type": "longrope", "short_factor": [1, 1], "long_factor": [long_factor, 4] },
    }));
    let mut options = EngineOptions::default();
    options.batch_invariant = true;
    Engine::start(everyarch_backend_cpu::open().unwrap(), &folder.open(LoadFormat::Dummy).unwrap(), &options)
        .unwrap()
}

fn reply(engine: &Engine, prompt: &[TokenId], max_tokens: usize, salt: &str) -> Vec<(TokenId, f32)> {
    let mut request = Request::new(prompt.to_vec());
    (request.max_tokens, request.ignore_eos, request.cache_salt) =
        (Some(max_tokens), true, Some(salt.into()));
    (request.seed, request.logprobs) = (Some(1), Some(0));
    let logprobs = engine.submit(request).unwrap().map(|update| update.unwrap().logprobs.unwrap());
    logprobs.map(|of| (of.token, of.logprob)).collect()
}

#[test]
fn past_the_short_context_a_reply_is_that_of_a_prompt_computed_with_the_long_frequencies() {
    let (mut tokens, own) = ((100..120).collect::<Vec<_>>(), engine(4.0));
    let whole = reply(&own, &tokens, 30, "");
    let short = SHORT_CONTEXT + 1 - tokens.len();
    let other = reply(&engine(2.0), &tokens, 30, "");
    assert!(whole[..short] == other[..short] && whole[short] != other[short]);

    tokens.extend(whole[..short].iter().map(|&(token, _)| token));
    assert_eq!(reply(&own, &tokens, 30 - short, "not cached"), whole[short..]);
}
