//! A running `everyarch serve`, on the CPU or on emulated cards.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::Value;

const BINARY: &str = env!("CARGO_BIN_EXE_everyarch");
/// A small pool, and steps that are long enough for the many-row kernels.
const LIMITS: &str = "--max-total-tokens 512 --max-num-batched-tokens 80 --max-num-seqs 4";
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(900);

/// Where a model runs.
#[derive(Debug)]
pub(crate) struct Rig {
    /// The emulated card that each rank has, or none for the CPU.
    pub(crate) card: Option<&'static str>,
    pub(crate) ranks: usize,
    /// What must take the cards when no device is named.
    pub(crate) backend: &'static str,
    /// For `EVERYARCH_EMULATOR_FAULT`.
    pub(crate) faults: &'static str,
}

impl Rig {
    pub(crate) const fn cpu(ranks: usize) -> Self {
        Self { card: None, ranks, backend: "cpu", faults: "" }
    }

    pub(crate) const fn emulated(ranks: usize, card: &'static str, backend: &'static str) -> Self {
        Self { card: Some(card), ranks, backend, faults: "" }
    }

    fn serve(&self) -> Command {
        let Some(card) = self.card else {
            let mut command = Command::new(BINARY);
            command.args(["serve", "--device", "cpu"]);
            return command;
        };
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/emulate"));
        for name in ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"] {
            command.env_remove(name);
        }
        command.env("VK_ICD_FILENAMES", "/dev/null").env("EVERYARCH_EMULATOR_FAULT", self.faults);
        command.args([&vec![card; self.ranks].join(","), "--", BINARY, "serve"]);
        command
    }
}

pub(crate) struct Server {
    process: Child,
    log: PathBuf,
    url: String,
    agent: ureq::Agent,
}

impl Server {
    pub(crate) fn start(model: &Path, rig: &Rig, flags: &str) -> Self {
        let log = model.join("log");
        let flags = format!("--port 0 -tp {} {LIMITS} {flags}", rig.ranks);
        let mut command = rig.serve();
        command.arg(model).args(flags.split_whitespace());
        let mut process = command.stdout(Stdio::piped()).stderr(File::create(&log).unwrap()).spawn().unwrap();
        let mut banner = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
        let url =
            banner.find_map(|line| line.split(' ').find(|word| word.starts_with("http://")).map(Into::into));
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(PATIENCE)).build().into();
        let server = Self { process, log, url: url.unwrap_or_default(), agent };
        assert!(!server.url.is_empty(), "the server did not start on {rig:?}");

        let info = server.info();
        assert_eq!(
            (&info["backend"], &info["tensor_parallel_size"]),
            (&rig.backend.into(), &rig.ranks.into())
        );
        for (flag, key) in
            [("--quantization int8", "quantization"), ("--kv-cache-dtype int8", "kv_cache_dtype")]
        {
            assert_eq!(info[key].to_string().contains("int8"), flags.contains(flag), "{info}");
        }
        server
    }

    fn info(&self) -> Value {
        self.agent.get(format!("{}/server_info", self.url)).call().unwrap().body_mut().read_json().unwrap()
    }

    pub(crate) fn dtype(&self) -> String {
        self.info()["dtype"].as_str().unwrap().into()
    }

    /// The first choice of a completion.
    pub(crate) fn complete(&self, request: Value) -> Value {
        let mut response =
            self.agent.post(format!("{}/v1/completions", self.url)).send_json(request).unwrap();
        let mut body: Value = response.body_mut().read_json().unwrap();
        assert_eq!(response.status(), 200, "{body}");
        body["choices"][0].take()
    }

    /// Asserts that tuned kernels did the work, and that the emulator has found no violation by the end.
    pub(crate) fn stop(mut self) {
        assert_eq!(self.info()["kernels"], "tuned");
        let kill = format!("kill -s TERM {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        let status = self.process.wait().unwrap();
        assert!(status.success(), "the server ended with {status}");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", fs::read_to_string(&self.log).unwrap_or_default());
        }
    }
}
