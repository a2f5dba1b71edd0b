//! A running server, and clients that keep it busy.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{ModelFolder, number};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(180);

pub(crate) struct Server {
    process: Child,
    log: PathBuf,
    url: String,
    agent: ureq::Agent,
}

fn completion(input: usize, output: usize) -> Value {
    json!({"prompt": vec![1; input], "max_tokens": output, "ignore_eos": true})
}

impl Server {
    pub(crate) fn start(model: &ModelFolder, flags: &str) -> Self {
        let log = model.folder.path().join("log");
        let mut command =
            model.command(&format!("serve . --load-format dummy --port 0 --disable-radix-cache {flags}"));
        command.stdout(Stdio::piped()).stderr(File::create(&log).unwrap());
        let mut process = command.spawn().unwrap();
        let mut banner = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
        let url =
            banner.find_map(|line| line.split(' ').find(|word| word.starts_with("http://")).map(Into::into));
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(PATIENCE)).build().into();
        let server = Self { process, log, url: url.unwrap_or_default(), agent };
        assert!(!server.url.is_empty(), "the server did not start");
        server
    }

    pub(crate) fn post(&self, route: &str, body: &Value) -> (u16, Value) {
        let mut response = self.agent.post(format!("{}{route}", self.url)).send_json(body).unwrap();
        (response.status().as_u16(), response.body_mut().read_json().unwrap())
    }

    pub(crate) fn complete(&self, input: usize, output: usize) {
        let (status, body) = self.post("/v1/completions", &completion(input, output));
        assert_eq!(status, 200, "{body}");
    }

    /// Each client sends one request after another, until the server is gone.
    pub(crate) fn keep_busy(&self, clients: usize, input: usize, output: usize) {
        for _ in 0..clients {
            let (agent, url) = (self.agent.clone(), format!("{}/v1/completions", self.url));
            let send =
                move || agent.post(&url).send_json(completion(input, output))?.body_mut().read_to_vec();
            std::thread::spawn(move || while send().is_ok() {});
        }
    }

    pub(crate) fn info(&self) -> Value {
        self.agent.get(format!("{}/server_info", self.url)).call().unwrap().body_mut().read_json().unwrap()
    }

    #[track_caller]
    pub(crate) fn wait_for<T>(&self, found: impl Fn() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(found) = found() {
                return found;
            }
            assert!(start.elapsed() < PATIENCE, "{}", self.info());
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// The first limit that covers over a second, and some steps, and finds the load as `is_settled` wants it.
    pub(crate) fn limit(&self, is_settled: impl Fn(&Value) -> bool) -> Value {
        let covers =
            |info: &Value| info["limit"]["kind"] != "idle" && number(&info["limit"]["seconds"]) > 1.0;
        let is_ready = |info: &Value| {
            covers(info) && number(&info["totals"]["steps"]) > 4.0 && is_settled(&info["load"])
        };
        self.wait_for(|| Some(self.info()).filter(is_ready))["limit"].take()
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}
