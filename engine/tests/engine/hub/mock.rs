//! A mock of the hub and of the store that it redirects to, each on a port of its own.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

pub(super) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What goes wrong with one answer.
#[derive(Clone)]
pub(super) enum Fault {
    /// With these headers, and a short page.
    Status(u16, &'static str),
    /// Part of the body is zeros.
    Zeroed,
    /// The connection closes after 90% of the body.
    Cut,
    /// Nothing comes after half of the body.
    Stall,
    IgnoresRange,
    /// The body waits for the test.
    Held(Arc<Barrier>),
}

#[derive(Clone, Debug)]
pub(super) struct Request {
    /// Such as `GET config.json`.
    pub(super) what: String,
    pub(super) target: String,
    pub(super) to_store: bool,
    pub(super) has_token: bool,
    pub(super) offset: usize,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) files: BTreeMap<String, Vec<u8>>,
    /// Those that were answered with more than a redirect to the hub itself.
    pub(super) requests: Vec<Request>,
    /// For each `Request::what`, in turn.
    pub(super) faults: BTreeMap<String, VecDeque<Fault>>,
    pub(super) gated: bool,
    /// Answers as a caching proxy may: with no redirects, the store's ETag for a large file, and bare 404s.
    pub(super) is_mirror: bool,
    /// Answers as a file server may: each ETag is the SHA-1 of the contents, and the commit has a short name.
    pub(super) is_file_server: bool,
    store: String,
}

fn is_lfs(name: &str) -> bool {
    [".safetensors", ".bin", ".gguf"].iter().any(|ending| name.ends_with(ending))
}

impl State {
    pub(super) fn hash(&self, name: &str) -> String {
        let bytes = &self.files[name];
        let digest = match is_lfs(name) {
            _ if self.is_file_server => Sha1::digest(bytes).to_vec(),
            true => Sha256::digest(bytes).to_vec(),
            false => Sha1::new_with_prefix(format!("blob {}\0", bytes.len()))
                .chain_update(bytes)
                .finalize()
                .to_vec(),
        };
        digest.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Two files to a page.
    fn listing(&self, target: &str) -> (u16, String, Vec<u8>) {
        let first = target.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
        let entries = self.files.keys().skip(first).take(2).map(|name| match is_lfs(name) {
            true => json!({"type": "file", "path": name, "oid": COMMIT, "lfs": {"oid": self.hash(name)}}),
            false => json!({"type": "file", "path": name, "oid": self.hash(name)}),
        });
        let link = format!("link: <{}/tree?cursor={}>; rel=\"next\"\r\n", self.store, first + 2);
        (
            200,
            if first + 2 < self.files.len() { link } else { String::new() },
            Value::from_iter(entries).to_string().into(),
        )
    }

    /// The status, the headers and the whole body of a sound answer.
    fn reply(&self, request: &Request, name: &str) -> (u16, String, Vec<u8>) {
        let commit = format!("x-repo-commit: {COMMIT}\r\n");
        if request.target.contains("/tree/") {
            return self.listing(&request.target);
        } else if self.gated && !request.to_store && !request.has_token {
            return (401, "x-error-code: GatedRepo\r\n".into(), vec![]);
        }
        let Some(bytes) = self.files.get(name) else {
            return (
                404,
                if self.is_mirror { String::new() } else { commit + "x-error-code: EntryNotFound\r\n" },
                vec![],
            );
        };
        let (hash, size) = (self.hash(name), bytes.len());
        if self.is_file_server {
            return (200, format!("x-repo-commit: v1\r\netag: \"{hash}\"\r\n"), bytes.clone());
        }
        if request.to_store || self.is_mirror || request.target.contains("/resolve-cache/") {
            let etag = if is_lfs(name) { "5".repeat(64) } else { hash };
            return (200, format!("{commit}etag: W/\"{etag}\"\r\n"), bytes.clone());
        }
        let described = format!("{commit}x-linked-etag: \"{hash}\"\r\n");
        match is_lfs(name) {
            true => (
                302,
                format!("{described}x-linked-size: {size}\r\nlocation: {}/signed/{name}\r\n", self.store),
                "Found".into(),
            ),
            false => (307, format!("{described}location: /api/resolve-cache/{name}\r\n"), "Moved".into()),
        }
    }
}

/// Starts both servers, and gives the hub's address.
pub(super) fn serve(state: &Arc<Mutex<State>>) -> String {
    let [endpoint, store] = [false, true].map(|is_store| {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
        let address = format!("http://{}", listener.local_addr().unwrap());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || answer(&stream, is_store, &state));
            }
        });
        address
    });
    state.lock().unwrap().store = store;
    endpoint
}

fn answer(mut stream: &TcpStream, to_store: bool, state: &Mutex<State>) -> io::Result<()> {
    let head: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let [method, target, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{head:?}") };
    let path = ["/signed/", "/resolve-cache/"].iter().find_map(|before| Some(target.split_once(before)?.1));
    let path = path.or_else(|| Some(target.split_once("/resolve/")?.1.split_once('/')?.1));
    let name = path.unwrap_or_else(|| target.rsplit('/').next().unwrap());
    let offset =
        head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
    let request = Request {
        what: format!("{method} {name}"),
        target: target.into(),
        to_store,
        has_token: head.iter().any(|line| line.ends_with("Bearer secret")),
        offset: offset.unwrap_or(0),
    };
    let ((mut status, mut headers, mut body), fault) = {
        let mut state = state.lock().unwrap();
        let (reply, mut fault) = (state.reply(&request, name), None);
        if method == "HEAD" || !matches!(reply.0, 302 | 307) {
            fault = state.faults.get_mut(&request.what).and_then(VecDeque::pop_front);
            state.requests.push(request);
        }
        (reply, fault)
    };
    match (&fault, offset) {
        (&Some(Fault::Status(code, lines)), _) => {
            (status, headers, body) = (code, lines.into(), "denied".into())
        }
        (Some(Fault::Zeroed), _) => body.iter_mut().rev().take(64).for_each(|byte| *byte = 0),
        (Some(Fault::IgnoresRange), _) => {}
        (_, Some(offset)) if status == 200 => {
            headers += &format!("content-range: bytes {offset}-{}/{}\r\n", body.len() - 1, body.len());
            (status, body) = (206, body.split_off(offset));
        }
        _ => {}
    }
    write!(
        stream,
        "HTTP/1.1 {status} \r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n",
        body.len()
    )?;
    match fault {
        _ if method == "HEAD" => Ok(()),
        Some(Fault::Cut) => stream.write_all(&body[..body.len() * 9 / 10]),
        Some(Fault::Stall) => {
            stream.write_all(&body[..body.len() / 2]).and_then(|()| stream.read(&mut [0]).map(drop))
        }
        Some(Fault::Held(barrier)) => {
            barrier.wait();
            stream.write_all(&body)
        }
        _ => stream.write_all(&body),
    }
}
