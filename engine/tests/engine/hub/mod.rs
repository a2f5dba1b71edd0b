//! Downloads, from a mock hub on the loopback address.
//!
//! The hub's client is set up by environment variables, so each load runs in a child process: this
//! binary again, asked for the same test, in which [`Hub::start`] loads the model and exits.

mod cache;
mod gguf;
mod mock;
mod network;

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{env, fs, thread};

use everyarch_engine::{Checkpoint, CheckpointOptions, Engine, EngineOptions};
use serde_json::json;
use tempfile::TempDir;

use self::mock::{COMMIT, Fault, State};
use crate::assert_says;
use crate::device::Device;
use crate::folder::Folder;

const CHILD: &str = "EVERYARCH_TEST_HUB_CHILD";
/// Names the part of the model that the child is to open, if not all of it.
const ONLY: &str = "EVERYARCH_TEST_HUB_ONLY";
/// What follows the model's name.
const ENDING: &str = "EVERYARCH_TEST_HUB_ENDING";
const WEIGHTS: &str = "model.safetensors";
const GET_WEIGHTS: &str = "GET model.safetensors";

struct Hub {
    endpoint: String,
    home: TempDir,
    state: Arc<Mutex<State>>,
}

impl Hub {
    fn start(model: Folder) -> Self {
        if env::var_os(CHILD).is_some() {
            drop(model);
            tracing_subscriber::fmt().init();
            let options = CheckpointOptions::default();
            let name = format!("maker/tiny{}", env::var(ENDING).unwrap_or_default());
            let outcome = match env::var(ONLY).as_deref() {
                Ok("tokenizer") => Checkpoint::tokenizer_folder(&name, &options).map(drop),
                Ok("config") => Checkpoint::open_config(&name, &options).map(drop),
                _ => Checkpoint::open(&name, &options).and_then(|checkpoint| {
                    Engine::start(Device::new().boxed(), &checkpoint, &EngineOptions::default()).map(drop)
                }),
            };
            eprint!("{}", outcome.map_or_else(|error| error.to_string(), |()| "loaded".into()));
            std::process::exit(0);
        }
        let files = model.path("").read_dir().unwrap().map(Result::unwrap);
        let state = Arc::<Mutex<State>>::default();
        state.lock().unwrap().files = files
            .map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()))
            .collect();
        Self { endpoint: mock::serve(&state), home: TempDir::new().unwrap(), state }
    }

    fn whole() -> Self {
        Self::with_small_files(&[])
    }

    fn with_small_files(names: &[&str]) -> Self {
        let model = Folder::whole();
        names.iter().for_each(|name| model.write(name, json!({ "name": name }).to_string()));
        Self::start(model)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Spoils the next answers to a request such as `GET config.json`.
    fn plant(&self, what: &str, faults: impl Into<std::collections::VecDeque<Fault>>) {
        self.state().faults.insert(what.into(), faults.into());
    }

    /// The child. Its log goes to standard output, and what came of the load to standard error.
    fn command(&self, variables: &[(&str, &str)]) -> Command {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .env_clear()
            .envs([(CHILD, "1"), ("HF_ENDPOINT", &self.endpoint)])
            .env("HF_HOME", self.home.path())
            .envs(variables.iter().copied())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    fn run(&self, variables: &[(&str, &str)]) -> [String; 2] {
        self.state().requests.clear();
        let output = self.command(variables).output().unwrap();
        [output.stderr, output.stdout].map(|bytes| String::from_utf8(bytes).unwrap())
    }

    /// What loading the model said, and which files it asked about.
    fn load(&self, variables: &[(&str, &str)]) -> (String, Vec<String>) {
        let ([said, _], state) = (self.run(variables), self.state());
        (
            said,
            state
                .requests
                .iter()
                .filter_map(|request| request.what.strip_prefix("HEAD "))
                .map(Into::into)
                .collect(),
        )
    }

    /// The log of a load that must succeed.
    #[track_caller]
    fn loads(&self, variables: &[(&str, &str)]) -> String {
        let [said, log] = self.run(variables);
        assert_eq!(said, "loaded", "{log}");
        log
    }

    /// Where each of the last load's requests for the weights began.
    fn offsets(&self) -> Vec<usize> {
        self.state()
            .requests
            .iter()
            .filter(|request| request.what == GET_WEIGHTS)
            .map(|request| request.offset)
            .collect()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--maker--tiny").join(path)
    }

    fn snapshot(&self, name: &str) -> PathBuf {
        self.cached(&format!("snapshots/{COMMIT}/{name}"))
    }

    fn blob(&self, name: &str) -> PathBuf {
        self.cached("blobs").join(self.state().hash(name))
    }

    #[track_caller]
    fn assert_cached(&self, name: &str) {
        assert!(fs::read(self.snapshot(name)).is_ok_and(|bytes| bytes == self.state().files[name]), "{name}");
    }
}

#[test]
fn only_needed_files_are_fetched_and_only_once() {
    let model = Folder::new(json!({}));
    model.save_shards();
    model.write("pytorch_model.bin", "not needed");
    let hub = Hub::start(model);
    assert_says(hub.load(&[("HF_HUB_OFFLINE", "1")]).0, &["maker/tiny", "HF_HUB_OFFLINE is set"]);

    let (said, asked) = hub.load(&[]);
    assert_eq!(said, "loaded");
    assert!(asked.contains(&"two.safetensors".into()) && !asked.contains(&"pytorch_model.bin".into()));
    assert_eq!(hub.load(&[]), ("loaded".into(), vec![]));
    assert_eq!(hub.load(&[("HF_HUB_OFFLINE", "1")]), ("loaded".into(), vec![]));
}

#[test]
fn bin_shards_and_tokenizer_model_are_fetched_where_there_is_nothing_better() {
    let model = Folder::new(json!({}));
    model.save_torch_shards();
    model.write("tokenizer.model", "");
    model.write("adapter_model.safetensors", "not needed");
    let hub = Hub::start(model);
    let (said, asked) = hub.load(&[]);
    assert_eq!(said, "loaded");
    assert_says(asked.join(" "), &["tokenizer.model", "added_tokens.json", "first.bin", "second.bin"]);
    assert_eq!(hub.load(&[]), ("loaded".into(), vec![]));
    assert_eq!(hub.load(&[("HF_HUB_OFFLINE", "1")]), ("loaded".into(), vec![]));
}

#[test]
fn a_gptq_repositorys_one_file_is_found_under_any_name() {
    let model = Folder::new(json!({}));
    model.write("quantize_config.json", json!({ "bits": 4, "group_size": 128 }).to_string());
    model.write("tokenizer.json", "");
    model.write("tiny-4bit.no-act-order.safetensors", "");
    model.write("pytorch_model.bin.index.json", "left over");
    let hub = Hub::start(model);
    let (said, asked) = hub.load(&[]);
    assert_says(&said, &["tiny-4bit.no-act-order.safetensors is cut short"]);
    assert!(!asked.contains(&"tokenizer.model".into()));
    assert_eq!(hub.load(&[("HF_HUB_OFFLINE", "1")]).0, said);
}

#[test]
fn a_config_or_a_tokenizer_is_fetched_without_the_rest() {
    let model = Folder::whole();
    model.write("tokenizer_config.json", "{}");
    model.write("tokenizer.json", "{}");
    let hub = Hub::start(model);
    for (part, wanted, unwanted) in
        [("config", "config.json", "tokenizer.json"), ("tokenizer", "tokenizer.json", "config.json")]
    {
        let (said, asked) = hub.load(&[(ONLY, part)]);
        let has = |name: &str| asked.iter().any(|asked| asked == name);
        assert_eq!(said, "loaded");
        assert!(has(wanted) && !has(unwanted) && !has("model.safetensors"), "{asked:?}");
        assert_eq!(hub.load(&[(ONLY, part)]), ("loaded".into(), vec![]));
    }
}

#[test]
fn an_unsupported_model_costs_only_its_config() {
    let (said, asked) = Hub::start(Folder::new(json!({ "architectures": ["MambaForCausalLM"] }))).load(&[]);
    assert_says(said, &["MambaForCausalLM"]);
    assert_eq!(asked, ["config.json"]);
}

#[test]
fn a_model_too_large_for_the_device_is_not_downloaded() {
    let (said, asked) =
        Hub::start(Folder::new(json!({ "hidden_size": 8192, "vocab_size": 100_000 }))).load(&[]);
    assert_says(said, &["maker/tiny needs 3.7 GB"]);
    assert!(!asked.iter().any(|name| name.contains("safetensors")));
}
