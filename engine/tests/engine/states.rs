//! A model with recurrent state: its pool, and its answers on the CPU with random weights.

use everyarch_engine::{Engine, EngineOptions, Generation, LoadFormat, Request, TokenId};
use serde_json::json;

use crate::assert_says;
use crate::device::Device;
use crate::folder::Folder;

/// Three recurrent layers, and one with attention.
fn hybrid() -> Folder {
    Folder::new(json!({
        "architectures": ["Qwen3_5ForCausalLM"], "max_position_embeddings": 2048, "vocab_size": 200,
        "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
        "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    }))
}

fn on_cpu(prefix_cache: bool, pool: Option<usize>) -> Engine {
    let mut options = EngineOptions::default();
    (options.batch_invariant, options.prefix_cache, options.max_total_tokens) = (true, prefix_cache, pool);
    let checkpoint = hybrid().open(LoadFormat::Dummy).unwrap();
    Engine::start(everyarch_backend_cpu::open().unwrap(), &checkpoint, &options).unwrap()
}

fn text(length: TokenId, topic: TokenId) -> Vec<TokenId> {
    (0..length).map(|index| (index * index + topic) % 197).collect()
}

fn request(prompt: &[TokenId], max_tokens: usize, seed: u64) -> Request {
    let mut request = Request::new(prompt.into());
    (request.max_tokens, request.ignore_eos) = (Some(max_tokens), true);
    (request.seed, request.logprobs) = (Some(seed), Some(0));
    request
}

/// Up to `most` tokens with their logprobs, and how much of the prompt was cached. The rest is cancelled.
fn answer(generation: Generation, most: usize) -> (Vec<(TokenId, f32)>, usize) {
    let updates: Vec<_> = generation.take(most).map(Result::unwrap).collect();
    let logprobs = updates.iter().map(|update| update.logprobs.as_ref().unwrap());
    (logprobs.map(|of| (of.token, of.logprob)).collect(), updates[0].cached_tokens.unwrap())
}

#[test]
fn each_turn_of_a_chat_recomputes_little_and_has_the_same_bits_as_with_no_cache() {
    let (cached, uncached) = (on_cpu(true, None), on_cpu(false, None));
    let turn = |prompt: &[TokenId], shared: usize, max_tokens| {
        let [(reply, hit), (expected, _)] = [&cached, &uncached]
            .map(|engine| answer(engine.submit(request(prompt, max_tokens, 1)).unwrap(), 110));
        assert_eq!(reply, expected);
        assert!(hit <= shared && shared <= hit + 64, "{hit} of {shared}");
        prompt.iter().copied().chain(reply.iter().map(|&(token, _)| token)).collect::<Vec<_>>()
    };
    let first = text(210, 0);
    let mut chat = turn(&first, 0, 110);
    // Tool calls, which keep the replies. One of those is cancelled.
    for (topic, max_tokens) in [(1, 500), (2, 70), (3, 5)] {
        chat = turn(&[&chat[..], &text(90, topic)].concat(), chat.len(), max_tokens);
    }
    // The user speaks, and the template drops all the thinking.
    turn(&[&first[..206], &text(150, 4)].concat(), 206, 20);
}

#[test]
fn choices_have_the_same_bits_alone_together_and_preempted() {
    let prompt = text(150, 0);
    // With a stop token, admission takes replies to be short. This one never comes.
    let requests = || {
        (0..4).map(|seed| {
            let mut request = request(&prompt, 600, seed);
            (request.stop_token_ids, request.min_tokens) = (vec![199], 600);
            request
        })
    };
    let alone = on_cpu(false, None);
    let expected: Vec<_> = requests().map(|one| answer(alone.submit(one).unwrap(), 600).0).collect();
    let tight = 3 * alone.info().kv_pool.state_tokens() + 1500;
    for pool in [None, Some(tight)] {
        let engine = on_cpu(true, pool);
        let (replies, hits): (Vec<_>, Vec<_>) =
            engine.submit_all(requests()).unwrap().into_iter().map(|one| answer(one, 600)).unzip();
        assert!(replies == expected, "in a pool of {pool:?}");
        assert_eq!((hits, engine.stats().preemptions > 0), (vec![0, 112, 112, 112], pool.is_some()));
    }
}

#[test]
fn a_prompt_is_scored_alike_whatever_the_cache_has() {
    let mut scored = request(&text(200, 0), 1, 0);
    scored.prompt_logprobs = Some(0);
    let scores =
        |engine: &Engine| engine.submit(scored.clone()).unwrap().next().unwrap().unwrap().prompt_logprobs;
    let (cached, expected) = (on_cpu(true, None), scores(&on_cpu(false, None)));
    assert_eq!(expected.as_ref().unwrap().len(), 199);
    assert_eq!([scores(&cached), scores(&cached)], [expected.clone(), expected]);
}

#[test]
fn the_pool_has_one_state_beside_its_tokens() {
    let start = |pool, context| {
        let set = |o: &mut EngineOptions| (o.max_total_tokens, o.max_model_len) = (Some(pool), context);
        hybrid().start(&Device::new(), set).map(|engine| engine.info().clone())
    };
    let info = start(1024, None).unwrap();
    assert_eq!((info.max_total_tokens, info.max_model_len), (1024, 1024));
    let token =
        info.kv_pool.token_bytes(everyarch_engine::Bytes(info.kv_bytes.0 / info.kv_pool.blocks() as u64));
    assert_eq!(info.kv_bytes.0, 1024 * token.0 + info.state_bytes.0);
    assert!(info.state_bytes.0 >= 3 * 2 * 32 * 32 * 4);
    let state = info.kv_pool.state_tokens();
    assert_eq!(info.max_num_seqs, (1024 + state) / (16 + state));

    let least = start(1, None).unwrap();
    assert_eq!((least.max_model_len, least.max_num_seqs), (16, 1));
    assert_says(
        start(512, Some(600)).unwrap_err(),
        &["at 512 tokens beside one recurrent state of", "use --max-model-len 512 or less"],
    );
}

#[test]
fn a_request_fills_the_smallest_pool_that_holds_it() {
    let run = |engine: Engine| answer(engine.submit(request(&text(100, 0), 60, 1)).unwrap(), 60).0;
    assert_eq!(run(on_cpu(true, Some(160))), run(on_cpu(false, None)));
}
