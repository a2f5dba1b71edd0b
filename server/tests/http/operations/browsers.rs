//! What a web page can have a browser send.

use super::{ask, begin, read_until};
use crate::server::{CHAT, COMPLETIONS, Server, error, text};

const OTHER: (&str, &str) = ("origin", "https://other.example");
const CROSS_SITE: (&str, &str) = ("sec-fetch-site", "cross-site");
const PLAIN: (&str, &str) = ("content-type", "text/plain");

fn status(server: &Server, headers: &[(&str, &str)]) -> u16 {
    ask(server, "POST", COMPLETIONS, headers).status().as_u16()
}

#[test]
fn web_pages_are_let_in_only_when_named_and_their_preflight_needs_no_key() {
    const ALLOWED: &str = "access-control-allow-origin";
    let preflight = |server: &Server, origin| {
        let wanted =
            [("access-control-request-method", "POST"), ("access-control-request-headers", "authorization")];
        ask(server, "OPTIONS", CHAT, &[("origin", origin), wanted[0], wanted[1]])
    };
    let closed = Server::start(&[]);
    assert!(!preflight(&closed, "https://a.example").headers().contains_key(ALLOWED));
    assert!(
        !ask(&closed, "GET", "/health", &[("origin", "https://a.example")]).headers().contains_key(ALLOWED)
    );

    let named = Server::start(&["--allowed-origins", r#"["https://A.example:443/"]"#, "--api-key", "key"]);
    let answer = preflight(&named, "https://a.example");
    assert_eq!(answer.status(), 200);
    assert_eq!(answer.headers()[ALLOWED], "https://a.example");
    assert_eq!(answer.headers()["access-control-allow-headers"], "authorization");
    assert!(!preflight(&named, "https://b.example").headers().contains_key(ALLOWED));
    let refused = ask(&named, "POST", COMPLETIONS, &[("origin", "https://a.example")]);
    assert!(refused.status() == 401 && refused.headers().contains_key(ALLOWED));

    let open = Server::start(&["--allowed-origins", r#"["*"]"#, "--allow-credentials"]);
    let answer = preflight(&open, "https://b.example");
    assert_eq!(answer.headers()[ALLOWED], "https://b.example");
    assert_eq!(answer.headers()["access-control-allow-credentials"], "true");
}

#[test]
fn request_from_another_sites_page_is_refused_before_it_does_anything() {
    let server = Server::start(&[]);
    let cases: [(_, _, &[_]); 12] = [
        ("POST", COMPLETIONS, &[OTHER, PLAIN]),
        ("POST", COMPLETIONS, &[OTHER, CROSS_SITE, ("authorization", "Bearer guess")]),
        ("POST", COMPLETIONS, &[("origin", "null"), CROSS_SITE]),
        ("POST", COMPLETIONS, &[("origin", "http://localhost.other.example")]),
        ("POST", COMPLETIONS, &[("origin", "http://127.0.0.1.other.example")]),
        ("POST", COMPLETIONS, &[("origin", "HTTP://192.0.2.1")]),
        ("OPTIONS", CHAT, &[OTHER, ("access-control-request-method", "POST")]),
        ("GET", "/flush_cache", &[CROSS_SITE]),
        ("GET", "/flush_cache", &[CROSS_SITE, ("sec-fetch-mode", "cors")]),
        ("GET", "/start_profile", &[CROSS_SITE, ("sec-fetch-mode", "no-cors")]),
        ("GET", "/start_profile", &[("sec-fetch-site", "same-site"), ("sec-fetch-mode", "navigate")]),
        // An image, where the server is reached over plain HTTP by another address than loopback.
        ("GET", "/start_profile", &[("user-agent", "Mozilla/5.0"), ("accept-language", "en")]),
    ];
    for (method, route, headers) in cases {
        let error = error(ask(&server, method, route, headers), 403);
        assert!(text(&error["message"]).contains("--allowed-origins"), "{error}");
    }
    assert!(ask(&server, "POST", "/stop_profile", &[]).status().is_client_error());
    assert_eq!(server.get("/server_info")["totals"]["prompt_tokens"], 0);
}

#[test]
fn desktop_apps_local_pages_and_pages_of_the_servers_own_origin_are_served() {
    let server = Server::start(&["--allowed-hosts", "llm.example"]);
    for origin in [
        "app://.",
        "file://",
        "tauri://localhost",
        "http://tauri.localhost",
        "vscode-webview://0a1b",
        "chrome-extension://abcdef",
        "http://localhost:5173",
        "http://[::1]:3000",
    ] {
        assert_eq!(status(&server, &[("origin", origin), CROSS_SITE]), 200, "{origin}");
    }
    let cases: [&[(&str, &str)]; 5] = [
        &[("origin", "null"), ("authorization", "Bearer EMPTY")],
        &[CROSS_SITE, ("sec-fetch-mode", "cors")],
        &[OTHER, ("sec-fetch-site", "same-origin")],
        &[("origin", "http://llm.example:81"), ("host", "llm.example:81")],
        &[("sec-fetch-site", "none")],
    ];
    for headers in cases {
        assert_eq!(status(&server, headers), 200, "{headers:?}");
    }
    assert_eq!(
        ask(&server, "GET", "/flush_cache", &[("user-agent", "Mozilla/5.0 PowerShell")]).status(),
        200
    );
}

#[test]
fn page_that_is_named_or_has_the_key_is_served() {
    let named = Server::start(&["--allowed-origins", "https://other.example,null"]);
    let origins = [OTHER.1, "null", "http://other.example"];
    assert_eq!(origins.map(|origin| status(&named, &[("origin", origin), CROSS_SITE])), [200, 200, 403]);
    assert_eq!(status(&Server::start(&["--allowed-origins", "*"]), &[OTHER, CROSS_SITE]), 200);
    let keyed = Server::start(&["--api-key", "key"]);
    assert_eq!(
        ["Bearer key", "Bearer x"].map(|key| status(&keyed, &[OTHER, ("authorization", key)])),
        [200, 403]
    );
}

#[test]
fn foreign_host_is_refused_on_loopback_and_local_names_and_addresses_work_on_any_port() {
    let server = Server::start(&[]);
    for host in ["other.example", "other.example:8000", "localhost.other.example", "127.0.0.1.other.example."]
    {
        let error = error(ask(&server, "GET", "/v1/models", &[("host", host)]), 403);
        assert!(text(&error["message"]).contains("--allowed-hosts"), "{error}");
    }
    for host in [
        "localhost",
        "LOCALHOST.:9",
        "app.localhost:9",
        "127.0.0.1:9",
        "0.0.0.0:9",
        "[::1]:9",
        "[::ffff:127.0.0.1]",
        "10.1.2.3:8000",
        "upstream",
        "host.docker.internal:8000",
        "everyarch.default.svc.cluster.local",
    ] {
        assert_eq!(status(&server, &[("host", host)]), 200, "{host}");
    }
    assert!(read_until(&begin(&server, "GET /health HTTP/1.0\r\n\r\n"), "ok").contains(" 200 "));
}

#[test]
fn allowed_hosts_adds_names_and_a_server_with_a_key_takes_any_unless_it_is_given() {
    let statuses = |flags: &[&str]| {
        let server = Server::start(flags);
        ["llm.example:443", "a.b.example", "ab.example", "10.1.2.3"]
            .map(|host| status(&server, &[("host", host), ("authorization", "Bearer key")]))
    };
    assert_eq!(statuses(&["--allowed-hosts", r#"["LLM.example", "*.b.example"]"#]), [200, 200, 403, 200]);
    assert_eq!(statuses(&["--allowed-hosts", "*"]), [200; 4]);
    assert_eq!(statuses(&["--api-key", "key"]), [200; 4]);
    assert_eq!(statuses(&["--host", "0.0.0.0"]), [200; 4]);
    assert_eq!(statuses(&["--api-key", "key", "--allowed-hosts", "llm.example"]), [200, 403, 403, 200]);
}
