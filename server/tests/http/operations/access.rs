use serde_json::json;

use super::ask;
use crate::scripted_model::ScriptedModel;
use crate::server::{CHAT, COMPLETIONS, Server, body, endless, error, eventually, everyarch};

fn status_with(server: &Server, authorization: &str) -> u16 {
    ask(server, "POST", COMPLETIONS, &[("authorization", authorization)]).status().as_u16()
}

#[test]
fn api_key_guards_every_route_but_health_and_metrics() {
    let server = Server::start(&["--api-key", "first-secret", "second-secret", "--log-level", "debug"]);
    let key = [("authorization", "Bearer first-secret")];
    let description = body(ask(&server, "GET", "/openapi.json", &key), 200);
    let routes = description["paths"].as_object().unwrap();
    assert!(routes.len() > 12);
    for (route, methods) in routes {
        for method in methods.as_object().unwrap().keys() {
            let response = ask(&server, &method.to_uppercase(), &route.replace(['{', '}'], ""), &[]);
            let expected = if ["/health", "/metrics"].contains(&route.as_str()) { 200 } else { 401 };
            assert_eq!(response.status(), expected, "{method} {route}");
        }
    }
    for route in ["/openapi.json", "/nowhere", "/health/../server_info", "/metrics/"] {
        let response = ask(&server, "GET", route, &[]);
        assert_eq!(response.headers()["www-authenticate"], "Bearer");
        assert_eq!(error(response, 401)["code"], "invalid_api_key");
    }
    for wrong in
        ["Bearer first-secre", "Bearer first-secrets", "Bearer", "first-secret", "Digest first-secret"]
    {
        assert_eq!(status_with(&server, wrong), 401, "{wrong}");
    }
    assert_eq!(status_with(&server, "bearer  second-secret"), 200);
    let info = body(ask(&server, "GET", "/server_info", &key), 200);
    assert!(!format!("{info}{}{}", server.banner, server.log()).contains("secre"));
}

#[test]
fn key_comes_from_the_environment_unless_the_flag_gives_one() {
    let start = |variable: &str, flags: &[&str]| {
        let model = ScriptedModel::new();
        let mut command = everyarch(&[&["serve", model.path()], flags].concat());
        command.env("VLLM_API_KEY", variable);
        Server::run(model, command)
    };
    let statuses = |server: Server| ["Bearer a", "Bearer b"].map(|key| status_with(&server, key));
    assert_eq!(statuses(start("a\r\n", &[])), [200, 401]);
    assert_eq!(statuses(start("a", &["--api-key", "b"])), [401, 200]);
    assert_eq!(statuses(start("", &["--api-key", "b"])), [401, 200]);
}

#[test]
fn guards_that_would_not_do_what_was_meant_are_refused_at_start_up() {
    for (flags, words) in [
        (&["model", "--api-key", " "][..], "blank"),
        (&["--api-key", "sesame", "model"], "put the model first"),
        (&["model", "--allowed-origins", "example.com"], "https://example.com"),
        (&["model", "--allowed-origins", "[\"https://*.example.com\"]"], "cannot take"),
        (&["model", "--allowed-origins", "[https://example.com"], "cannot take"),
        (&["--api-key", "."], "put the model first"),
        (&["model", "--api-key="], "blank"),
        (&["model", "--api-key"], "--api-key"),
        (&["model", "--config", "a.yaml", "--config", "b.yaml"], "two files"),
        (&["model", "--allowed-hosts", "https://example.com"], "no scheme"),
        (&["model", "--allowed-hosts", ""], "cannot take"),
        (&["model", "--allow-credentials"], "--allowed-origins"),
        (&["model", "--client-timeout", "0"], "above 0"),
    ] {
        let output = everyarch(&[&["serve", "--port", "0"], flags].concat()).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && message.contains(words) && !message.contains("sesame"),
            "{message}"
        );
    }
}

#[test]
fn variable_that_would_leave_the_server_more_open_or_answering_otherwise_is_refused_by_name() {
    for (variable, value) in [
        ("VLLM_API_KEY", ""),
        ("VLLM_API_KEY", " \n"),
        ("SGLANG_ADMIN_API_KEY", "sesame"),
        ("SGLANG_ADMIN_API_KEY", ""),
        ("SGLANG_MAX_NEW_TOKENS_LIMIT", "100"),
        ("SGLANG_MAX_THINK_TOKENS", "0"),
        ("VLLM_MAX_N_SEQUENCES", "4"),
        ("VLLM_USE_MODELSCOPE", "True"),
    ] {
        let output =
            everyarch(&["serve", "--port", "0", "some/model"]).env(variable, value).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            message.starts_with(&format!("error: {variable} is ")) && !message.contains("sesame"),
            "{message}"
        );
    }
    let model = ScriptedModel::new();
    let mut command = everyarch(&["serve", model.path()]);
    command.env("VLLM_USE_MODELSCOPE", "True").env("SGLANG_MAX_THINK_TOKENS", "-1");
    command.env("SGLANG_ENABLE_DETERMINISTIC_INFERENCE", "on");
    assert_eq!(Server::run(model, command).get("/server_info")["deterministic"], true);
}

#[test]
fn description_of_the_routes_can_be_left_out() {
    let server = Server::start(&["--disable-fastapi-docs"]);
    error(ask(&server, "GET", "/openapi.json", &[]), 404);
    assert_eq!(server.get("/health")["status"], "ok");
}

#[test]
fn prompts_stay_out_of_the_log_whether_answered_or_refused() {
    let server = Server::start(&["--log-level", "debug"]);
    let chat = |role| json!({"messages": [{"role": role, "content": "confidential"}]});
    for (route, request, status) in [
        (COMPLETIONS, json!({"prompt": "confidential"}), 200),
        (COMPLETIONS, json!({"prompt": "x", "max_tokens": "confidential"}), 400),
        (CHAT, chat("user"), 200),
        (CHAT, chat("narrator"), 400),
        ("/tokenize?confidential", json!({"prompt": "confidential"}), 200),
    ] {
        body(server.send(route, &request), status);
    }
    let log = server.log();
    assert!(log.contains("/tokenize") && !log.contains("confidential"), "{log}");
}

#[test]
fn request_whose_client_left_before_the_answer_is_logged() {
    let server = Server::start(&[]);
    let client = server.connect(&endless());
    server.wait_for_load(1, 0);
    drop(client);
    eventually(|| server.log().contains("POST \"/v1/completions\" 499").then_some(()));
}
