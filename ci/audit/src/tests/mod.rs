//! Fusion, graphs, memory, tuning, cuBLAS, wgmma, timed routes and WSL2, on emulated cards.
//! `cargo build --release --workspace` makes their drivers.

mod cublas;
mod delta_rule;
mod experts;
mod graphs;
mod launches;
mod memory;
mod overlap;
mod routes;
mod sums;
mod tuning;
mod wgmma;
mod wsl;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use everyarch_backend_api::conformance::{Case, Outcome, Scale, cases};
use everyarch_backend_api::{
    Backend, Cache, CacheKind, DType, Limits, Probe, Program, Runner, Settings, Shard, Weights,
};
use everyarch_engine::EngineOptions;
use serde_json::Value;

use crate::{rig, trace};

/// Enough for a tiled product, and for a context that is split.
const PROMPT: usize = 70;

/// An emulated host.
struct Host {
    cards: Vec<&'static str>,
    /// Holds its trace, its log and its tuning cache.
    folder: PathBuf,
}

/// Runs the calling test again with these cards and variables, and there calls `test`.
fn on(cards: &'static str, variables: &[(&str, &str)], test: impl FnOnce(&Host)) {
    const FOLDER: &str = "EVERYARCH_TEST_FOLDER";
    if let Some(folder) = std::env::var_os(FOLDER).map(PathBuf::from) {
        // A test may call this with several faults, and each has a process of its own.
        if variables.iter().any(|&(name, value)| name == rig::FAULT && std::env::var(name).unwrap() != value)
        {
            return;
        }
        let log = fs::File::options().create(true).append(true).open(folder.join("log")).unwrap();
        tracing_subscriber::fmt().with_writer(std::sync::Arc::new(log)).init();
        rig::set("EVERYARCH_CACHE_DIR", &folder);
        return test(&Host { cards: cards.split(',').collect(), folder });
    }
    let folder = tempfile::tempdir().unwrap();
    let mut command = rig::emulate(cards).unwrap();
    command
        .args(["--include-ignored", "--exact", std::thread::current().name().unwrap()])
        .envs(variables.iter().copied());
    let output = command
        .env(FOLDER, folder.path())
        .env(trace::VARIABLE, folder.path().join("trace"))
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

impl Host {
    fn open(&self) -> Box<dyn Backend> {
        rig::open(rig::card(self.cards[0]).unwrap(), self.cards.len()).unwrap()
    }

    fn programs(&self, config: &Value) -> Vec<Program> {
        rig::dummy(config).unwrap().programs(DType::F16, self.cards.len(), &EngineOptions::default()).unwrap()
    }

    /// Starts a model in which one product is large enough to be tuned: gate-and-up, on each rank.
    fn start(&self, settings: Settings) -> Model {
        self.start_on(&*self.open(), settings)
    }

    fn start_on(&self, backend: &dyn Backend, settings: Settings) -> Model {
        let ranks = self.cards.len();
        let mut config = rig::llama(2, 128, 512 * ranks, 64);
        config["num_attention_heads"] = 2.into();
        Model::new(backend, &self.programs(&config), settings)
    }

    /// Puts the stand-in library at `path` among Python's packages, where pip would put NVIDIA's.
    fn install_wheel(&self, path: &str) {
        let drivers = std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap()).next().unwrap();
        let (packages, file) =
            (self.folder.join("site packages"), self.folder.join("site packages").join(path));
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(drivers.join("libcuda.so.1"), file).unwrap();
        rig::set("PYTHONPATH", packages);
    }

    /// What has been logged since the last call.
    fn take_log(&self) -> String {
        let log = fs::read_to_string(self.folder.join("log")).unwrap();
        fs::write(self.folder.join("log"), "").unwrap();
        log
    }

    fn cache_files(&self) -> Vec<PathBuf> {
        fs::read_dir(self.folder.join("tuning"))
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
            .collect()
    }

    fn winners(&self) -> BTreeMap<String, String> {
        let [file] = &self.cache_files()[..] else { panic!("{:?}", self.cache_files()) };
        let mut contents: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        serde_json::from_value(contents["winners"].take()).unwrap()
    }

    /// Runs the conformance cases of tuned kernels that `filter` names, and gives the kernels that they ran.
    fn pass(&self, filter: &str) -> Vec<String> {
        let (backend, mut kernels) = (self.open(), vec![]);
        let is_wanted = |case: &&Case| case.matches(filter) && !case.matches("/plain-");
        for case in cases(backend.info().dtypes, Scale::Tiny).iter().filter(is_wanted) {
            match case.run(&*backend, Settings::default()) {
                Outcome::Passed { kernels: ran, .. } => {
                    kernels.extend(ran.into_iter().map(|used| used.kernel))
                }
                other => panic!("{}: {other}", case.name()),
            }
        }
        kernels
    }
}

fn shards(programs: &[Program]) -> Vec<Shard<'_>> {
    programs.iter().map(|program| Shard { program, weights: Weights::Random }).collect()
}

struct Model {
    runner: Runner,
    limits: Limits,
}

impl Model {
    fn new(backend: &dyn Backend, programs: &[Program], settings: Settings) -> Self {
        let own = |cache: &Cache| cache.parts * if cache.kind == CacheKind::State { 1 } else { 6 };
        let blocks = programs[0].caches().iter().map(own).sum();
        let limits = Limits { sequences: 40, ..rig::limits(PROMPT, 96, blocks) };
        Self::within(backend, programs, limits, settings)
    }

    fn within(backend: &dyn Backend, programs: &[Program], limits: Limits, settings: Settings) -> Self {
        Self { runner: backend.prepare_shards(&shards(programs), &limits, settings).unwrap(), limits }
    }

    fn step(&mut self, position: usize, count: usize) {
        rig::step(&mut self.runner, &self.limits, position, count).unwrap();
    }

    /// The logits after the prompt and one more token, with the prompt cut into steps of `chunk`.
    fn logits(&mut self, chunk: usize) -> Vec<f32> {
        (0..PROMPT).step_by(chunk).for_each(|position| self.step(position, chunk.min(PROMPT - position)));
        self.step(PROMPT, 1);
        let logits = self.runner.program().logits().unwrap();
        Probe(&mut self.runner).read(logits, 1).unwrap()
    }

    fn has_run(&self, part: &str) -> bool {
        self.runner.kernels().iter().any(|used| used.kernel.contains(part))
    }
}

/// Values of about 1 may differ by a few of f16's last places.
#[track_caller]
fn assert_close(got: &[f32], wanted: &[f32]) {
    assert!(got.iter().zip(wanted).all(|(got, wanted)| (got - wanted).abs() < 0.01), "{got:?}\n{wanted:?}");
    assert!(wanted.iter().any(|logit| logit.abs() > 1.0));
}

fn invariant() -> Settings {
    let mut settings = Settings::default();
    settings.batch_invariant = true;
    settings
}
