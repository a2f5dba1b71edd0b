//! What the binary cannot be made to do from outside: load slowly, and lose its device.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use everyarch_backend_api as api;
use everyarch_backend_api::{Backend, Executor, Limits, Program, Result, Settings, Step};
use everyarch_engine::{Checkpoint, CheckpointOptions, Engine, EngineOptions, LoadFormat};
use serde_json::json;

use super::policy::Policy;
use super::{Loaded, listener, serve};
use crate::http::Model;
use crate::http::middleware::{self, Guards, Listening};
use crate::text_args::Text;

/// A backend, or its executor, that works until `lost` is set.
struct Fragile<T: ?Sized> {
    inner: Box<T>,
    lost: Arc<AtomicBool>,
}

impl Backend for Fragile<dyn Backend> {
    fn info(&self) -> &api::DeviceInfo {
        self.inner.info()
    }

    fn memory(&self) -> Result<api::Memory> {
        self.inner.memory()
    }

    fn peaks(&self) -> Result<api::Peaks> {
        self.inner.peaks()
    }

    fn footprint(&self, program: &Program, limits: &Limits, settings: Settings) -> Result<api::Footprint> {
        self.inner.footprint(program, limits, settings)
    }

    fn load(
        &self,
        shards: &[api::Shard<'_>],
        limits: &Limits,
        settings: Settings,
    ) -> Result<Box<dyn Executor>> {
        let inner = self.inner.load(shards, limits, settings)?;
        Ok(Box::new(Fragile { inner, lost: Arc::clone(&self.lost) }))
    }
}

impl Executor for Fragile<dyn Executor> {
    fn forward(&mut self, step: &Step) -> Result<()> {
        if self.lost.load(Ordering::Relaxed) {
            return Err(api::Error::new(api::ErrorKind::Device, "the card fell off the bus"));
        }
        self.inner.forward(step)
    }

    fn sample(&mut self, masks: &api::Masks) -> Result<()> {
        self.inner.sample(masks)
    }

    fn wait(&mut self, results: &mut Vec<api::Sampled>) -> Result<()> {
        self.inner.wait(results)
    }

    fn profile(&mut self, step: &Step, results: &mut Vec<api::Sampled>) -> Result<Vec<Duration>> {
        self.inner.profile(step, results)
    }

    fn form(&self) -> api::Form {
        self.inner.form()
    }

    fn kernels(&self) -> Vec<api::KernelUse> {
        self.inner.kernels()
    }
}

fn fragile_model(lost: Arc<AtomicBool>) -> anyhow::Result<Model> {
    let folder = tempfile::tempdir()?;
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 64, "hidden_size": 64,
        "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1,
        "max_position_embeddings": 1 << 17,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string())?;
    let mut options = CheckpointOptions::default();
    options.load_format = LoadFormat::Dummy;
    let checkpoint = Checkpoint::open(&folder.path().to_string_lossy(), &options)?;
    let backend = Box::new(Fragile { inner: everyarch_backend_cpu::open()?, lost });
    let engine = Engine::start(backend, &checkpoint, &EngineOptions::default())?;
    Ok(Model::serving(engine, &checkpoint, Vec::new(), Text::default()))
}

#[test]
fn health_is_good_only_between_loading_and_a_device_failure_which_ends_requests_and_the_server() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(async { listener::bind("127.0.0.1", 0) }).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (may_load, loading) = mpsc::channel::<Arc<AtomicBool>>();
    let load = move || Ok(Loaded { model: fragile_model(loading.recv()?)?, reason: String::new() });
    let patience = Duration::from_secs(60);
    let listening = Listening { host: "127.0.0.1", is_loopback: true };
    let guards = Guards::new(&middleware::Args::default(), &listening, patience).unwrap();
    let policy = Policy { guards, client_timeout: patience, shutdown_timeout: patience };
    let server = runtime.spawn(async { serve(listener, &Arc::default(), policy, load).await });

    let agent: ureq::Agent =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    let read = |mut response: ureq::http::Response<ureq::Body>| {
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    };
    let health = || read(agent.get(format!("{url}/health")).call().unwrap());
    assert!(matches!(health(), (503, body) if body.contains("still loading")));
    let lost = Arc::new(AtomicBool::new(false));
    may_load.send(Arc::clone(&lost)).unwrap();
    while health().0 != 200 {
        assert!(!server.is_finished());
        std::thread::sleep(Duration::from_millis(5));
    }

    let request = json!({"prompt": [1], "max_tokens": 130_000, "ignore_eos": true, "stream": true});
    let stream = agent.post(format!("{url}/v1/completions")).send_json(request).unwrap();
    lost.store(true, Ordering::Relaxed);
    let (_, events) = read(stream);
    assert!(events.contains("data: {\"error\":") && events.contains("fell off the bus"), "{events}");
    assert!(matches!(health(), (503, body) if body.contains("fell off the bus")));
    let error = runtime.block_on(server).unwrap().unwrap_err();
    assert!(format!("{error:#}").contains("fell off the bus"));
}
