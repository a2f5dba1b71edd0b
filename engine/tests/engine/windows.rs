//! Models with sliding windows: their pools, and their answers on the CPU with random weights.

use everyarch_engine::{Engine, EngineOptions, LoadFormat, Request, TokenId};
use serde_json::{Value, json};

use crate::assert_says;
use crate::device::Device;
use crate::folder::Folder;

fn mistral() -> Value {
    json!({
        "architectures": ["MistralForCausalLM"], "sliding_window": 40, "max_position_embeddings": 2048,
        "vocab_size": 200, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    })
}

/// Its first layer sees every token, and the other three have a window.
fn mixed() -> Value {
    let mut config = mistral();
    let changes = json!({
        "architectures": ["Qwen2ForCausalLM"], "use_sliding_window": true, "max_window_layers": 1,
        "num_hidden_layers": 4,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn on_cpu(config: Value, pool: usize) -> Engine {
    let mut options = EngineOptions::default();
    (options.batch_invariant, options.max_total_tokens) = (true, Some(pool));
    let checkpoint = Folder::new(config).open(LoadFormat::Dummy).unwrap();
    Engine::start(everyarch_backend_cpu::open().unwrap(), &checkpoint, &options).unwrap()
}

/// Two choices' tokens and logprobs, each with how much of its prompt was cached.
fn answers(engine: &Engine) -> Vec<(Vec<(TokenId, f32)>, usize)> {
    let requests = [1, 2].map(|seed| {
        let mut request = Request::new((0..950).map(|index| index * index % 197).collect());
        (request.max_tokens, request.ignore_eos) = (Some(50), true);
        (request.seed, request.logprobs) = (Some(seed), Some(0));
        request
    });
    let answer = |generation: everyarch_engine::Generation| {
        let updates: Vec<_> = generation.map(Result::unwrap).collect();
        let logprobs = updates.iter().map(|update| update.logprobs.as_ref().unwrap());
        (logprobs.map(|of| (of.token, of.logprob)).collect(), updates[0].cached_tokens.unwrap())
    };
    engine.submit_all(requests).unwrap().into_iter().map(answer).collect()
}

#[test]
fn a_request_of_1000_tokens_has_the_same_logprobs_in_a_pool_of_512() {
    for config in [mistral(), mixed()] {
        let expected = answers(&on_cpu(config.clone(), 4096));
        assert_eq!((expected[0].0.len(), expected[0].1, expected[1].1), (50, 0, 944));
        let small = on_cpu(config, 512);
        assert_eq!(small.info().max_total_tokens, 512);
        assert_eq!(answers(&small), expected);
        let again = answers(&small);
        assert_eq!((&again[0].0, again[0].1), (&expected[0].0, 944));
    }
}

#[test]
fn the_context_is_what_the_pool_holds_of_one_request() {
    let start = |config, pool, context| {
        let set = |o: &mut EngineOptions| (o.max_total_tokens, o.max_model_len) = (Some(pool), context);
        Folder::new(config).start(&Device::new(), set).map(|engine| engine.info().clone())
    };
    let info = start(mistral(), 512, None).unwrap();
    assert_eq!((info.max_model_len, info.kv_pool.requests(2048)), (2048, 8));
    assert_eq!(start(mistral(), 64, None).unwrap().max_model_len, 64);

    // Of 4 x 32 blocks, three layers take 6 each for a window and a chunk of 40 tokens.
    let info = start(mixed(), 512, None).unwrap();
    assert_eq!(info.max_model_len, (4 * 32 - 3 * 6) * 16);
    assert_eq!(info.kv_bytes.0, 512 * 4 * 2 * 16 * 2);
    let error = start(mixed(), 512, Some(2048)).unwrap_err();
    assert_says(
        error,
        &["caps the KV pool at 512 tokens", "sliding window", "use --max-model-len 1760 or less"],
    );
}
