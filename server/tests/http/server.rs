//! A running `everyarch serve`, and a client for it.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::Body;
use ureq::http::Response;

use crate::scripted_model::ScriptedModel;

pub(crate) const COMPLETIONS: &str = "/v1/completions";
pub(crate) const CHAT: &str = "/v1/chat/completions";
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) fn everyarch(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_everyarch"));
    command.args(arguments).env("HF_HUB_OFFLINE", "1").env_remove("VLLM_ALLOW_LONG_MAX_MODEL_LEN");
    command.env_remove("VLLM_API_KEY");
    command
}

pub(crate) struct Server {
    process: Child,
    pub(crate) model: ScriptedModel,
    /// The host and the port.
    pub(crate) address: String,
    /// What it printed up to the line with its address.
    pub(crate) banner: String,
    pub(crate) agent: ureq::Agent,
}

impl Server {
    pub(crate) fn start(flags: &[&str]) -> Self {
        Self::serving(ScriptedModel::new(), flags)
    }

    pub(crate) fn serving(model: ScriptedModel, flags: &[&str]) -> Self {
        let command = everyarch(&[&["serve", model.path()], flags].concat());
        Self::run(model, command)
    }

    pub(crate) fn run(model: ScriptedModel, mut command: Command) -> Self {
        command.args(["--device", "cpu"]);
        Self::run_on_any_device(model, command)
    }

    pub(crate) fn run_on_any_device(model: ScriptedModel, mut command: Command) -> Self {
        let log = File::create(model.write("log", "")).unwrap();
        command.args(["--port", "0"]).stdout(Stdio::piped()).stderr(log);
        let mut process = command.spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(PATIENCE)).build().into();
        let mut server = Self { process, model, address: String::new(), banner: String::new(), agent };
        while server.address.is_empty() {
            let line = lines.next().unwrap_or_else(|| panic!("the server exited: {}", server.log())).unwrap();
            server.address =
                line.split(' ').find_map(|word| word.strip_prefix("http://")).unwrap_or("").into();
            server.banner += &format!("{line}\n");
        }
        server
    }

    pub(crate) fn log(&self) -> String {
        std::fs::read_to_string(format!("{}/log", self.model.path())).unwrap()
    }

    pub(crate) fn url(&self, route: &str) -> String {
        format!("http://{}{route}", self.address)
    }

    pub(crate) fn get(&self, route: &str) -> Value {
        body(self.agent.get(self.url(route)).call().unwrap(), 200)
    }

    pub(crate) fn send(&self, route: &str, request: &Value) -> Response<Body> {
        self.agent.post(self.url(route)).send_json(request).unwrap()
    }

    pub(crate) fn post(&self, route: &str, request: Value) -> Value {
        body(self.send(route, &request), 200)
    }

    /// The first choice of a completion.
    pub(crate) fn complete(&self, request: Value) -> Value {
        self.post(COMPLETIONS, request)["choices"][0].take()
    }

    /// The first choice of a chat, which its stream must add up to by appending alone.
    pub(crate) fn chat(&self, request: Value) -> Value {
        let choice = self.post(CHAT, request.clone())["choices"][0].take();
        let (chunks, mut joined) = (self.stream(CHAT, request), Value::Null);
        chunks.iter().for_each(|chunk| append(&mut joined, &chunk["choices"][0]["delta"]));
        let comparable = |mut message: Value| {
            message["content"] = message["content"].as_str().unwrap_or("").into();
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
            calls.into_iter().flatten().for_each(|call| call["id"] = text(&call["id"]).len().into());
            message
        };
        assert_eq!(comparable(joined), comparable(choice["message"].clone()));
        assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], choice["finish_reason"]);
        choice
    }

    /// The prompt that a chat gives the model, special tokens included.
    pub(crate) fn prompt(&self, request: &Value) -> Value {
        let reply = self.post(CHAT, with(request, json!({"return_token_ids": true, "max_tokens": 1})));
        assert_eq!(self.post("/tokenize", request.clone())["tokens"], reply["prompt_token_ids"]);
        self.post("/detokenize", json!({"tokens": reply["prompt_token_ids"]}))["prompt"].take()
    }

    /// Checks that `request` gets a 400 that blames `param` with `words`.
    pub(crate) fn refuses(&self, route: &str, request: Value, param: &str, words: &str) -> Value {
        let error = error(self.send(route, &request), 400);
        assert!(
            error["param"] == param && text(&error["message"]).contains(words),
            "{param}, {words}: {error}"
        );
        error
    }

    pub(crate) fn stream(&self, route: &str, mut request: Value) -> Vec<Value> {
        request["stream"] = true.into();
        events(self.send(route, &request))
    }

    /// Sends a completion on a connection of its own, which the caller can drop.
    pub(crate) fn connect(&self, request: &Value) -> TcpStream {
        let (mut connection, body) = (TcpStream::connect(&self.address).unwrap(), request.to_string());
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = format!("POST {COMPLETIONS} HTTP/1.1\r\nhost: test\r\ncontent-length: {}", body.len());
        write!(connection, "{head}\r\n\r\n{body}").unwrap();
        connection
    }

    /// Waits until the engine has this many requests, and gives its `/server_info` then.
    pub(crate) fn wait_for_load(&self, running: usize, waiting: usize) -> Value {
        eventually(|| {
            let info = self.get("/server_info");
            (info["load"]["running"] == running && info["load"]["waiting"] == waiting).then_some(info)
        })
    }

    /// Resident memory, in kB.
    pub(crate) fn resident(&self) -> usize {
        self.memory("VmRSS:")
    }

    /// The most that has been resident, in kB.
    pub(crate) fn peak_resident(&self) -> usize {
        self.memory("VmHWM:")
    }

    fn memory(&self, field: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    pub(crate) fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub(crate) fn exit_status(&mut self) -> ExitStatus {
        eventually(|| self.process.try_wait().unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Adds a delta as OpenAI's clients do: texts are joined, and the items of a list go by their index.
fn append(whole: &mut Value, delta: &Value) {
    match (&mut *whole, delta) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) => text.push_str(more),
        (_, Value::Object(fields)) => {
            let given = fields.iter().filter(|(_, value)| !value.is_null());
            given.for_each(|(key, value)| append(&mut whole[key], value));
        }
        (Value::Array(items), Value::Array(more)) => {
            for item in more {
                let index = item["index"].as_u64().unwrap() as usize;
                items.resize(items.len().max(index + 1), Value::Null);
                append(&mut items[index], item);
            }
        }
        _ => *whole = delta.clone(),
    }
}

pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(Instant::now() < deadline, "still waiting after {PATIENCE:?}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub(crate) fn body(mut response: Response<Body>, status: u16) -> Value {
    let text = response.body_mut().read_to_string().unwrap();
    assert_eq!(response.status(), status, "{text}");
    assert_eq!(response.headers()["content-type"], "application/json");
    serde_json::from_str(&text).unwrap()
}

/// The inside of an error, which must have OpenAI's shape.
pub(crate) fn error(response: Response<Body>, status: u16) -> Value {
    assert!(response.headers().contains_key("x-request-id"));
    let error = body(response, status)["error"].take();
    assert!(error.as_object().unwrap().keys().eq(["message", "type", "param", "code"]), "{error}");
    assert_eq!(error["type"], if status < 500 { "invalid_request_error" } else { "server_error" });
    assert!(text(&error["message"]).len() < 600, "{error}");
    error
}

/// The chunks of a stream, which must hold nothing but data, and end with `[DONE]`.
pub(crate) fn events(mut response: Response<Body>) -> Vec<Value> {
    let text = response.body_mut().with_config().limit(1 << 28).read_to_string().unwrap();
    assert_eq!(response.headers()["content-type"], "text/event-stream; charset=utf-8", "{text}");
    let chunks =
        text.strip_suffix("data: [DONE]\n\n").expect("a stream ends with [DONE]").split_terminator("\n\n");
    chunks.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

/// The same part of each of `items`.
pub(crate) fn each(items: &[Value], pointer: &str) -> Value {
    items.iter().map(|item| item.pointer(pointer).cloned().unwrap_or_default()).collect()
}

pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is not a list"))
}

/// `base`, with the fields of `changes`.
pub(crate) fn with(base: &Value, changes: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    merged
}

/// The usage of a request that found nothing in the prefix cache.
pub(crate) fn usage(prompt: usize, completion: usize) -> Value {
    json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion,
           "prompt_tokens_details": {"cached_tokens": 0}})
}

pub(crate) fn hello() -> Value {
    json!({"messages": [{"role": "user", "content": "Hi"}]})
}

/// A completion that no test waits for.
pub(crate) fn endless() -> Value {
    json!({"prompt": "0", "max_tokens": 130_000})
}

/// What the model writes after a 9.
pub(crate) fn digits(count: usize) -> String {
    ('0'..='9').cycle().take(count).collect()
}
