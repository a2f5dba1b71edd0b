//! Requests that fail, servers that misbehave, and flags that make no sense.

use std::process::Command;

use serde_json::json;

use crate::mock::{MockServer, chunk, event, reply, silence, stream, whole};
use crate::run::{Run, load, load_command};
use crate::server::{Server, eventually};

#[test]
fn failures_come_first_with_their_causes_and_count_for_nothing() {
    let mock = MockServer::answering(|request| match request.number {
        number @ 0..3 => reply(503, json!({"error": {"message": format!("{number} too many\u{1b}[2J")}})),
        3 => stream([chunk(None), json!({"error": {"message": "out of memory"}})]),
        4 => reply(200, event(chunk(None))),
        5 => reply(200, "<html>a login page</html>"),
        6 => String::new(),
        _ => whole(request),
    });
    let run = mock.load("--num-prompts 9 --max-concurrency 1");
    assert!(run.stdout.starts_with("FAILED: 7 of 9 requests") && !run.stdout.contains('\u{1b}'));
    run.exits(0).says(&[
        "leave out 3 HTTP 503 Service Unavailable: 0 too many",
        "1 the stream ended with an error: out of memory",
        "1 the stream ended early",
        "1 the reply had no streamed token",
        "1 no reply: connection closed",
        "Successful requests: 2 Failed requests: 7",
        "Total generated tokens: 8",
    ]);
    assert_eq!(run.result()["output_lens"], json!([0, 0, 0, 0, 0, 0, 0, 4, 4]));
}

#[test]
fn a_run_in_which_nothing_succeeds_fails_but_still_reports() {
    let run =
        MockServer::answering(|_| silence()).load("--num-prompts 2 --request-timeout 0.1 --report page.html");
    run.exits(1).says(&["2 not finished after 100ms, the --request-timeout"]);
    assert!(!run.stdout.contains("NaN") && run.read("page.html").contains("2 of 2 requests failed"));
}

#[test]
fn a_mistake_that_fails_the_warm_up_stops_the_run_in_the_servers_words() {
    let server = Server::start(&["--max-model-len", "64"]);
    load(&server.url(""), "--random-input-len 100").is_refused(&["the warm-up failed: HTTP 400", "64"]);
    load(&server.url(""), "--model other --input-len 9").is_refused(&["HTTP 404", server.model.path()]);
}

#[test]
fn ctrl_c_reports_what_was_measured() {
    let mock = MockServer::answering(|request| if request.number < 2 { whole(request) } else { silence() });
    let mut command = load_command(&mock.url, "--num-prompts 5 --max-concurrency 1 --num-warmups 0");
    let run = Run::during(&mut command, |child| {
        eventually(|| (mock.completions().len() == 3).then_some(()));
        let kill = format!("kill -s INT {}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    });
    run.exits(130).says(&["Successful requests: 2 Failed requests: 0"]);
    run.warns("interrupted", "3 of 5 requests unfinished");
}

#[test]
fn a_server_that_hangs_up_or_cannot_profile_is_named() {
    let mute = MockServer::with_routes(|_| Some(String::new()));
    mute.load("").is_refused(&[&format!("cannot reach {}/v1/completions", mute.url), "--base-url"]);
    MockServer::sound()
        .load("--profile")
        .is_refused(&["did not start a profile: HTTP 404", "leave --profile out"]);
}

#[test]
fn flags_that_make_no_sense_are_refused_with_the_fix() {
    let mock = MockServer::sound();
    for (line, words) in [
        ("--request-rate 0", "above 0, or inf"),
        ("--request-rate nan", "above 0, or inf"),
        ("--max-concurrency 0", "--max-concurrency"),
        ("--num-prompts 0", "at least 1"),
        ("--num-prompts 1000000 --random-input-len 1000000", "send fewer prompts"),
        ("--random-range-ratio 1", "to below 1"),
        ("--metric-percentiles 101", "from 0 to 100"),
        ("--goodput ttft", "such as ttft:500"),
        ("--dataset-name sharegpt", "give --dataset-path"),
        ("--dataset-path prompts.jsonl", "add --dataset-name"),
        ("--endpoint /v1/embeddings", "use --endpoint /v1/completions"),
        ("--backend openai-chat --endpoint /v1/completions", "use --endpoint /v1/chat/completions"),
    ] {
        mock.load(line).is_refused(&[words]);
    }
    load(mock.url.trim_start_matches("http://"), "").is_refused(&["is not an HTTP address"]);
    assert!(mock.completions().is_empty());
}
