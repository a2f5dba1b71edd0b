//! Large bodies, and the memory that they share.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::thread;

use serde_json::json;

use super::{begin, limited, read_until};
use crate::server::Server;

const CHUNKED: &str = "POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n";

/// Sends one chunk, which is not JSON, and does not end the body.
fn upload(server: &Server, bytes: usize) -> TcpStream {
    let mut connection = begin(server, &format!("{CHUNKED}{bytes:x}\r\n"));
    // A body that is refused may be cut off.
    let _ = io::copy(&mut io::repeat(b'x').take(bytes as u64), &mut connection);
    connection
}

fn serves_a_large_body(server: &Server) {
    assert_eq!(server.complete(json!({"prompt": "x", "padding": " ".repeat(100_000)}))["text"], "yz");
}

#[test]
fn stalled_uploads_hold_only_what_they_sent() {
    let server = Server::start(&["--client-timeout", "1000"]);
    let stalled: Vec<_> = (0..320).map(|_| upload(&server, 68_000)).collect();
    serves_a_large_body(&server);
    for mut connection in stalled {
        connection.write_all(b"\r\n0\r\n\r\n").unwrap();
        assert!(read_until(&connection, "}}").contains("not a JSON object"));
    }
}

#[test]
fn stalled_uploads_that_fill_the_budget_give_way_to_one_that_waits() {
    let server = Server::start(&["--client-timeout", "1000"]);
    // One more than the budget holds.
    let _stalled: Vec<_> = (0..17).map(|_| upload(&server, 16 << 20)).collect();
    serves_a_large_body(&server);
    assert!(server.log().contains(" 408 "), "{}", server.log());
}

#[test]
fn ten_times_the_budget_at_once_and_ten_times_the_limit_in_one_body_fit_under_a_memory_cap() {
    let server = limited("-d 600000", "--max-model-len 1024 --max-total-tokens 1024");
    let answer = |bytes| {
        let mut connection = upload(&server, bytes);
        let _ = connection.write_all(b"\r\n0\r\n\r\n");
        read_until(&connection, "}}")
    };
    thread::scope(|scope| {
        for _ in 0..160 {
            scope.spawn(|| assert!(answer(16 << 20).contains("not a JSON object")));
        }
    });
    assert!(answer(160 << 20).starts_with("HTTP/1.1 413"));
    serves_a_large_body(&server);
}
