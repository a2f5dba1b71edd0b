//! A mock of another OpenAI-compatible server, which answers as a test says.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

use crate::run::{Run, load};

#[derive(Clone)]
pub(crate) struct Request {
    pub(crate) route: String,
    /// The headers, in lower case.
    pub(crate) head: String,
    pub(crate) body: Value,
    /// How many completions came before it.
    pub(crate) number: usize,
}

impl Request {
    fn is_completion(&self) -> bool {
        self.route.ends_with("completions")
    }

    fn read(connection: &TcpStream) -> Option<Self> {
        let (mut reader, mut head) = (BufReader::new(connection), String::new());
        while reader.read_line(&mut head).ok()? > 2 {}
        let head = head.to_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let body = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
        Some(Self { route: head.split(' ').nth(1)?.into(), head, body, number: 0 })
    }
}

pub(crate) struct MockServer {
    pub(crate) url: String,
    completions: Arc<Mutex<Vec<Request>>>,
}

impl MockServer {
    /// One that makes every token asked for.
    pub(crate) fn sound() -> Self {
        Self::answering(whole)
    }

    /// `answer` gives the whole HTTP reply to a completion.
    pub(crate) fn answering(answer: impl Fn(&Request) -> String + Send + Sync + 'static) -> Self {
        Self::with_routes(move |request| request.is_completion().then(|| answer(request)))
    }

    /// Where `answer` gives nothing, the peer has one model, sound completions and no other route.
    pub(crate) fn with_routes(answer: impl Fn(&Request) -> Option<String> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), completions: Arc::default() };
        let completions = Arc::clone(&peer.completions);
        let serve = Arc::new(move |mut connection: TcpStream| {
            let mut request = Request::read(&connection)?;
            if request.is_completion() {
                let mut completions = completions.lock().unwrap();
                request.number = completions.len();
                completions.push(request.clone());
            }
            let reply = answer(&request).unwrap_or_else(|| match request.route.as_str() {
                "/v1/models" => reply(200, json!({"data": [{"id": "a peer"}]})),
                _ if request.is_completion() => whole(&request),
                _ => reply(404, ""),
            });
            connection.write_all(reply.as_bytes()).ok()
        });
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let serve = Arc::clone(&serve);
                thread::spawn(move || serve(connection));
            }
        });
        peer
    }

    /// Short random prompts with no warm-up, unless `line` says otherwise.
    pub(crate) fn load(&self, line: &str) -> Run {
        load(&self.url, &format!("--num-warmups 0 --random-input-len 8 --random-output-len 4 {line}"))
    }

    pub(crate) fn completions(&self) -> Vec<Request> {
        self.completions.lock().unwrap().clone()
    }

    /// One field of each completion, in the order that they came.
    pub(crate) fn asked(&self, field: &str) -> Value {
        self.completions().iter().map(|request| request.body[field].clone()).collect()
    }
}

pub(crate) fn reply(status: u16, body: impl std::fmt::Display) -> String {
    format!("HTTP/1.1 {status} \r\nconnection: close\r\n\r\n{body}")
}

/// A stream of these events, which ends as it should.
pub(crate) fn stream(events: impl IntoIterator<Item = Value>) -> String {
    reply(200, events.into_iter().map(event).collect::<String>() + "data: [DONE]\n\n")
}

pub(crate) fn event(data: Value) -> String {
    format!("data: {data}\n\n")
}

pub(crate) fn chunk(finish_reason: Option<&str>) -> Value {
    json!({"choices": [{"text": "a", "finish_reason": finish_reason}]})
}

pub(crate) fn usage(prompt: u64, completion: u64) -> Value {
    json!({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion}})
}

/// Two chunks hold all the tokens, after a prompt of ten.
pub(crate) fn whole(request: &Request) -> String {
    let tokens = request.body["max_tokens"].as_u64().or(request.body["max_completion_tokens"].as_u64());
    stream([chunk(None), chunk(Some("length")), usage(10, tokens.unwrap())])
}

/// Never answers.
pub(crate) fn silence() -> String {
    loop {
        thread::park();
    }
}
