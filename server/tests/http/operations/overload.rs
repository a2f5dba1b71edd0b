use std::time::Duration;

use serde_json::json;

use super::{limited, read_until};
use crate::server::{COMPLETIONS, Server, body, digits, endless, eventually};

#[test]
fn burst_in_which_a_tenth_hang_up_completes_and_leaves_the_pool_empty_and_memory_flat() {
    const CLIENTS: usize = 1500;
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    // Far fewer files than clients, until the server raises its limit.
    let server = limited("-S -n 256", "--max-total-tokens 1024");
    let round = || {
        let request = |client: usize| json!({"prompt": digits(1 + client % 20), "max_tokens": 12});
        let mut clients: Vec<_> =
            (0..CLIENTS).map(|client| (client, server.connect(&request(client)))).collect();
        clients.retain(|(client, _)| client % 10 != 0);
        for (client, connection) in &clients {
            let expected = format!("\"text\":\"{}\"", &digits(13 + client % 20)[1 + client % 20..]);
            let reply = read_until(connection, "usage");
            assert!(reply.contains(&expected), "client {client}: {reply}");
        }
        let peak = server.resident();
        drop(clients);
        assert_eq!(server.wait_for_load(0, 0)["load"]["kv_tokens"], 0);
        peak
    };
    let peak = round();
    // The connections' buffers, 16 kB each, go back to the system.
    let settled = eventually(|| Some(server.resident()).filter(|&now| now + CLIENTS * 4 < peak));
    round();
    round();
    eventually(|| (server.resident() < settled + 2000).then_some(()));
    assert!(!server.log().contains("cannot accept"), "{}", server.log());
}

#[test]
fn clients_beyond_the_limit_on_open_files_wait_and_are_all_answered() {
    let server = limited("-n 64", "--client-timeout 3600");
    // None of them closes its connection when it has been answered.
    let clients: Vec<_> = (0..80).map(|_| server.connect(&json!({"prompt": "x"}))).collect();
    assert!(clients.iter().all(|connection| read_until(connection, "usage").contains("\"yz\"")));
    assert_eq!(server.log().matches("ulimit -Hn").count(), 1, "{}", server.log());
}

#[test]
fn full_queue_answers_429_with_a_time_to_come_back() {
    let server = Server::start(&["--max-num-seqs", "1", "--max-queued-requests", "2"]);
    let running = server.connect(&endless());
    server.wait_for_load(1, 0);
    let waiting = [0, 1].map(|_| server.connect(&json!({"prompt": "x"})));
    server.wait_for_load(1, 2);

    let refused = server.send(COMPLETIONS, &json!({"prompt": "x", "stream": true}));
    let wait = Duration::from_secs(refused.headers()["retry-after"].to_str().unwrap().parse().unwrap());
    assert!(!wait.is_zero() && body(refused, 429)["error"]["message"].is_string());
    server.get("/health_generate");
    drop(running);
    assert!(waiting.iter().all(|connection| read_until(connection, "usage").contains("\"yz\"")));
    assert_eq!(server.complete(json!({"prompt": "x"}))["text"], "yz");
}
