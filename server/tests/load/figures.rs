//! What is sent and when, what is counted, and what is saved.

use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::{Value, json};

use crate::mock::{MockServer, chunk, reply, stream, usage, whole};
use crate::run::{Run, load, load_command};
use crate::server::{Server, everyarch, list, text};

fn numbers(value: &Value) -> Vec<f64> {
    list(value).iter().map(|number| number.as_f64().unwrap()).collect()
}

#[test]
fn the_report_has_vllms_rows_and_everyarch_makes_every_token() {
    let server = Server::start(&[]);
    let run = load(&server.url(""), "--num-prompts 5 --random-input-len 40 --random-output-len 30");
    run.exits(0).says(&[
        "= Serving Benchmark Result =",
        "Successful requests: 5 Failed requests: 0 Benchmark duration (s):",
        "Total input tokens: 200 Total generated tokens: 150 Request throughput (req/s):",
        "Output token throughput (tok/s):",
        "Total token throughput (tok/s):",
        "Mean TTFT (ms):",
        "Median TPOT (ms):",
        "P99 ITL (ms):",
    ]);
    let result = run.result();
    assert_eq!((&result["version"], &result["server"]["backend"]), (&json!(1), &json!("cpu")));
    assert_eq!(list(&result["itls"]).iter().map(|gaps| list(gaps).len()).collect::<Vec<_>>(), [29; 5]);
    let made = result["output_throughput"].as_f64().unwrap() * result["duration"].as_f64().unwrap();
    assert!((made - 150.0).abs() < 1e-6, "{made}");
    // The warm-up is one more request, of 16 tokens.
    assert_eq!(server.get("/server_info")["totals"]["generated_tokens"], 150 + 16);
}

#[test]
fn a_chat_needs_the_key_and_a_profile_brings_times_by_op() {
    let server = Server::start(&["--api-key", "sesame"]);
    let line = "--backend openai-chat --num-prompts 2 --input-len 20 --output-len 3 --profile";
    load(&server.url("/v1"), line).is_refused(&["401", "OPENAI_API_KEY"]);

    let run = Run::of(load_command(&server.url("/v1"), line).env("OPENAI_API_KEY", "sesame"));
    let result = run.exits(0).result();
    assert_eq!(result["generated_texts"], json!(["wxy", "wxy"]));
    assert_eq!(list(&result["itls"][0]).len(), 2);
    std::fs::remove_file(text(&result["profile"]["path"])).unwrap();
    assert!(list(&result["profile"]["ops"]).iter().any(|op| op["name"] == "Attention"), "{result}");
    run.warns("profiled", "slows it");
    assert!(!run.read("result.json").contains("sesame"));
}

#[test]
fn tokens_are_counted_from_usage_and_not_from_chunks() {
    let run = MockServer::sound().load("--num-prompts 3 --random-output-len 50");
    run.exits(0).says(&["Total input tokens: 30 Total generated tokens: 150"]);
    assert_eq!(run.result()["warnings"], json!([]));

    let silent = MockServer::answering(|_| stream([chunk(None), chunk(Some("length"))]));
    let run = silent.load("--num-prompts 3 --random-output-len 50");
    run.says(&["Total generated tokens: 6"]).warns("no_usage", "no usage for 3 requests");
    assert_eq!(run.warning("cut_short"), None);
}

#[test]
fn a_chats_role_and_ending_are_not_tokens_and_any_valid_stream_is_read() {
    let delta = |delta: Value| format!("data:{}\r\n\r\n", json!({"choices": [{"delta": delta}]}));
    let mock = MockServer::answering(move |_| {
        let deltas = [json!({"role": "assistant", "content": ""}), json!({"reasoning": "hm"})];
        let more = [json!({"content": ""}), json!({"content": "é"}), json!({})];
        let events: String = deltas.into_iter().chain(more).map(delta).collect();
        reply(200, format!("\u{feff}: a comment\r\n\r\n{events}data: [DONE]\r\n\r\n"))
    });
    let result = mock.load("--num-prompts 1 --endpoint /v1/chat/completions").exits(0).result();
    assert_eq!((&result["output_lens"], &result["generated_texts"]), (&json!([3]), &json!(["é"])));
}

#[test]
fn sampling_flags_and_headers_reach_the_server() {
    let mock = MockServer::sound();
    let sampling = r#"--temperature 0 --top-p 0.5 --top-k -1 --extra-body {"min_tokens":2}"#;
    let line = format!("--num-prompts 1 --model other --header X-Team=a --request-id-prefix r- {sampling}");
    mock.load(&line).exits(0);
    let mut request = mock.completions().remove(0);
    assert!(request.head.contains("x-team: a\r\n") && request.head.contains("x-request-id: r-0\r\n"));
    assert_eq!(text(&request.body["prompt"].take()).split_whitespace().count(), 8);
    let wanted = json!({
        "model": "other", "prompt": null, "max_tokens": 4, "ignore_eos": true, "repetition_penalty": 1.0,
        "stream": true, "stream_options": {"include_usage": true},
        "temperature": 0.0, "top_p": 0.5, "top_k": -1, "min_tokens": 2,
    });
    assert_eq!(request.body, wanted);
}

#[test]
fn max_concurrency_is_reached_and_never_passed() {
    static OPEN: AtomicUsize = AtomicUsize::new(0);
    static MOST: AtomicUsize = AtomicUsize::new(0);
    let together = Barrier::new(3);
    let mock = MockServer::answering(move |request| {
        MOST.fetch_max(OPEN.fetch_add(1, SeqCst) + 1, SeqCst);
        together.wait();
        OPEN.fetch_sub(1, SeqCst);
        whole(request)
    });
    mock.load("--num-prompts 12 --max-concurrency 3 --request-timeout 60").says(&["Successful requests: 12"]);
    assert_eq!(MOST.load(SeqCst), 3);
}

#[test]
fn requests_are_due_at_the_rate_and_none_is_sent_early() {
    let result = MockServer::sound().load("--num-prompts 20 --request-rate 50").exits(0).result();
    let (sent, late) = (numbers(&result["start_times"]), numbers(&result["queue_times"]));
    assert!(late.iter().all(|&late| late >= 0.0), "{late:?}");
    assert!((sent[19] - late[19] - 0.4).abs() < 1e-9, "{sent:?}");
}

#[test]
fn a_preset_gives_the_load_and_flags_override_it() {
    let mock = MockServer::sound();
    let result = load(&mock.url, "--workload l20 --num-prompts 2 --num-warmups 0").exits(0).result();
    assert_eq!((&result["max_concurrency"], mock.asked("max_tokens")), (&json!(1), json!([50, 50])));
    assert_eq!(text(&mock.asked("prompt")[0]).split_whitespace().count(), 1024);
    load(&mock.url, "--workload l40").is_refused(&["l20, a100-pair, mi210, a100, 2080ti"]);
}

#[test]
fn outputs_that_are_cut_short_are_flagged_with_the_cause() {
    let server = Server::start(&[]);
    let path = server.model.write("prompts.jsonl", r#"{"prompt": "a"}"#);
    let line = format!("--dataset-name custom --dataset-path {path} --skip-chat-template --num-prompts 1");
    let run = load(&server.url(""), &line);
    run.warns("cut_short", "leaving 26 of the 256 tokens");
    run.warns("cut_short", "add --ignore-eos");
    assert_eq!(load(&server.url(""), &format!("{line} --ignore-eos")).warning("cut_short"), None);

    let cramped = MockServer::answering(|_| stream([chunk(Some("length")), usage(511, 1)]));
    cramped.load("--num-prompts 2").warns("cut_short", "--max-model-len");
}

#[test]
fn a_peers_prefix_cache_is_seen_in_its_metrics_and_its_key_is_not_saved() {
    let scrapes = AtomicUsize::new(0);
    let mock = MockServer::with_routes(move |request| match request.route.as_str() {
        "/server_info" => Some(reply(200, json!({"version": "1", "tp_size": 2, "api_key": "sesame"}))),
        "/metrics" => {
            let [hits, queries] = [[100, 1000], [190, 1100]][scrapes.fetch_add(1, SeqCst) % 2];
            let series = |name, count| format!("vllm:prefix_cache_{name}_total{{model=\"a b\"}} {count}.0\n");
            Some(reply(200, series("hits", hits) + &series("queries", queries)))
        }
        _ => None,
    });
    let run = mock.load("--num-prompts 2");
    run.warns("prefix_cache", "served 90%");
    assert_eq!(run.result()["server"], json!({"version": "1", "tp_size": 2}));
    // Nine of the ten tokens were meant to be shared.
    assert_eq!(mock.load("--num-prompts 2 --random-prefix-len 9").warning("prefix_cache"), None);
}

#[test]
fn a_result_is_named_as_vllm_names_it_and_an_unwritable_place_is_refused_before_the_run() {
    let mock = MockServer::sound();
    let saving = |flags: &[&str]| {
        let line = ["bench", "serve", "--base-url", &mock.url, "--num-prompts", "1", "--save-result"];
        Run::of(everyarch(&line).args(["--model", "a b/my model"]).args(flags))
    };
    saving(&["--report", "/dev/null/page.html"]).is_refused(&["cannot write /dev/null/page.html"]);
    assert!(mock.completions().is_empty());

    let run = saving(&["--result-dir", "new/folder", "--max-concurrency", "2", "--backend", "vllm"]);
    let files = std::fs::read_dir(run.exits(0).file("new/folder")).unwrap();
    let names: Vec<_> = files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
    assert!(names.len() == 1 && names[0].starts_with("vllm-infqps-concurrency2-my_model-2"), "{names:?}");
}
