//! A device that commits its KV cache as it is used, on a host whose memory others take.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use everyarch_backend_api::Bytes;
use everyarch_engine::{Engine, ErrorKind, Hold, Request};
use serde_json::json;

use crate::assert_says;
use crate::device::Device;
use crate::folder::Folder;

fn start() -> (Device, Engine) {
    let mut device = Device::new();
    device.info.capabilities.commits_on_use = true;
    let engine = Folder::new(json!({})).start(&device, |_| {}).unwrap();
    (device, engine)
}

fn eventually(is_so: impl Fn() -> bool) {
    let came = (0..6000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        is_so()
    });
    assert!(came);
}

/// Leaves a prefix in the cache, and then takes all the memory.
fn fill_host(device: &Device, engine: &Engine) {
    assert!(engine.submit(Request::new(vec![1; 40])).unwrap().all(|update| update.is_ok()));
    eventually(|| engine.stats().idle_cached_tokens == 32);
    device.state().free = Some(Bytes(0));
    eventually(|| engine.stats().idle_cached_tokens == 0);
}

#[test]
fn flushing_the_cache_gives_its_blocks_back() {
    let (device, engine) = start();
    assert!(engine.submit(Request::new(vec![1; 40])).unwrap().all(|update| update.is_ok()));
    eventually(|| engine.stats().idle_cached_tokens == 32);
    assert_eq!(device.state().discarded, []);
    engine.reset_prefix_cache();
    eventually(|| device.state().discarded.iter().any(|run| run.start.0 == 0 && run.end.0 >= 3));
}

#[test]
fn on_a_full_host_an_idle_engine_evicts_and_a_request_waits_for_memory() {
    let (device, engine) = start();
    fill_host(&device, &engine);
    let (generation, (done, outcome)) = (engine.submit(Request::new(vec![2; 40])).unwrap(), mpsc::channel());
    thread::spawn(move || done.send(generation.collect::<Result<Vec<_>, _>>()));
    eventually(|| engine.stats().held_by == Some(Hold::HostMemory));
    assert!(outcome.try_recv().is_err());
    device.state().free = None;
    assert!(outcome.recv().unwrap().unwrap().last().unwrap().finish.is_some());
}

#[test]
#[ignore = "waits ten seconds"]
fn a_request_for_which_no_memory_comes_fails_alone() {
    let (device, engine) = start();
    fill_host(&device, &engine);
    let error = engine.submit(Request::new(vec![2; 40])).unwrap().next().unwrap().unwrap_err();
    assert_eq!(error.kind, ErrorKind::OutOfMemory);
    assert_says(error, &["the host has 0 B of memory free"]);
    device.state().free = None;
    eventually(|| engine.submit(Request::new(vec![2; 40])).unwrap().all(|update| update.is_ok()));
}
