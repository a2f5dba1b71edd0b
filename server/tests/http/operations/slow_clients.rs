use std::io::{Read, Write};
use std::time::Duration;

use serde_json::json;

use super::{begin, read_all, read_until};
use crate::server::{COMPLETIONS, Server, digits, endless, eventually, with};

#[test]
fn client_that_stalls_while_sending_is_let_go() {
    let server = Server::start(&["--client-timeout", "0.5"]);
    let head = "POST /v1/completions HTTP/1.1\r\ncontent-length: 100000\r\n";
    let [silent, in_headers, in_body, in_large_body] =
        ["", head, &format!("{head}\r\n{{"), &format!("{head}\r\n{}", " ".repeat(90_000))]
            .map(|bytes| begin(&server, bytes));
    assert_eq!((read_all(&silent), read_all(&in_headers)), (String::new(), String::new()));
    for reply in [read_all(&in_body), read_all(&in_large_body)] {
        assert!(reply.starts_with("HTTP/1.1 408") && reply.contains("--client-timeout"), "{reply}");
    }
}

#[test]
fn client_that_stops_reading_holds_up_nobody_and_is_dropped_but_one_that_waits_is_not() {
    let server = Server::start(&["--client-timeout", "1", "--max-num-seqs", "2"]);
    let complete = || read_until(&server.connect(&json!({"prompt": "x"})), "usage");
    let patient = server.connect(&endless());
    server.wait_for_load(1, 0);
    let _stalled = server.connect(&with(&endless(), json!({"stream": true, "logprobs": 20})));
    server.wait_for_load(2, 0);
    // Its place comes free when the socket's buffers have been full for a second.
    assert!(complete().contains("\"yz\""));
    eventually(|| server.log().contains("dropped a client that read nothing").then_some(()));
    server.wait_for_load(1, 0);
    drop(patient);
    server.wait_for_load(0, 0);
}

#[test]
fn client_that_sends_its_whole_body_before_reading_still_gets_the_refusal() {
    let server = Server::start(&["--api-key", "key"]);
    let body = " ".repeat(8 << 20);
    let head = format!("POST {COMPLETIONS} HTTP/1.1\r\ncontent-length: {}\r\n\r\n", body.len());
    assert!(read_all(&begin(&server, &(head + &body))).starts_with("HTTP/1.1 401"));
}

#[test]
fn large_request_that_is_running_holds_up_no_other_large_one() {
    let server = Server::start(&[]);
    let padding = json!({"padding": " ".repeat(2 << 20)});
    let _running = [false, true]
        .map(|stream| server.connect(&with(&with(&endless(), padding.clone()), json!({"stream": stream}))));
    server.wait_for_load(2, 0);
    // As a gateway sends it: in chunks, with no length.
    let body = with(&padding, json!({"prompt": "x"})).to_string();
    let mut chunked = begin(&server, "POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n");
    write!(chunked, "{:x}\r\n{body}\r\n0\r\n\r\n", body.len()).unwrap();
    assert!(read_until(&chunked, "usage").contains("\"yz\""));
}

/// Reads a stream of 10 MB at a steady rate for a while, and then the rest of it.
fn read_steadily(flags: &[&str], bytes_a_second: usize, seconds: usize) {
    let server = Server::start(flags);
    let request = json!({"prompt": digits(1000), "echo": true, "logprobs": 20, "n": 20, "max_tokens": 1, "stream": true});
    let mut connection = server.connect(&request);
    for _ in 0..10 * seconds {
        connection.read_exact(&mut vec![0; bytes_a_second / 10]).unwrap();
        std::thread::sleep(Duration::from_millis(100));
    }
    let mut lines = std::io::BufRead::split(std::io::BufReader::new(connection), b'\n');
    assert!(lines.any(|line| line.unwrap() == b"data: [DONE]"), "{}", server.log());
}

#[test]
fn client_that_reads_less_than_the_kernel_would_queue_in_each_timeout_is_served() {
    read_steadily(&["--client-timeout", "4"], 150_000, 7);
}

#[test]
#[ignore = "slow: it outlasts the default --client-timeout"]
fn client_that_reads_8_kb_a_second_is_served() {
    read_steadily(&[], 8_000, 100);
}
