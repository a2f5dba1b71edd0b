//! The cache, as other processes and other clients share it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::{Duration, SystemTime};

use super::mock::{COMMIT, Fault};
use super::{GET_WEIGHTS, Hub, ONLY, WEIGHTS};
use crate::assert_says;

const OFFLINE: (&str, &str) = ("HF_HUB_OFFLINE", "1");

/// Caches `bytes` as the file `name`, as a client that checks nothing does.
fn store(hub: &Hub, name: &str, bytes: &[u8]) {
    for folder in ["blobs", "refs", &format!("snapshots/{COMMIT}")] {
        fs::create_dir_all(hub.cached(folder)).unwrap();
    }
    fs::write(hub.cached("refs/main"), COMMIT).unwrap();
    fs::write(hub.blob(name), bytes).unwrap();
    symlink(format!("../../blobs/{}", hub.state().hash(name)), hub.snapshot(name)).unwrap();
}

#[test]
fn the_layout_is_huggingface_hubs() {
    let hub = Hub::whole();
    hub.loads(&[]);
    let hash = hub.state().hash(WEIGHTS);
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);
    assert_eq!(fs::read_link(hub.snapshot(WEIGHTS)).unwrap(), Path::new("../../blobs").join(&hash));
    assert!(hub.cached(&format!(".no_exist/{COMMIT}/tokenizer.json")).exists());
    assert!(hub.cached(&format!("../.locks/models--maker--tiny/{hash}.lock")).exists());
    assert_eq!(hub.cached("blobs").read_dir().unwrap().count(), 2);
}

#[test]
fn two_processes_on_a_cold_cache_fetch_each_file_once() {
    let (hub, barrier) = (Hub::whole(), Arc::new(Barrier::new(2)));
    hub.plant(GET_WEIGHTS, [Fault::Held(barrier.clone())]);
    let (waiting, waits) = mpsc::channel();
    let children = [(); 2].map(|()| {
        let (mut child, waiting) = (hub.command(&[]).spawn().unwrap(), waiting.clone());
        let log = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let words = "waiting for another process, which is downloading model.safetensors";
        thread::spawn(move || log.filter(|line| line.contains(words)).for_each(|_| _ = waiting.send(())));
        child
    });
    waits.recv_timeout(Duration::from_secs(60)).unwrap();
    barrier.wait();
    for child in children {
        assert_eq!(child.wait_with_output().unwrap().stderr, b"loaded");
    }
    assert_eq!(hub.state().requests.iter().filter(|request| request.what.starts_with("GET")).count(), 2);
}

#[test]
fn a_damaged_blob_that_another_client_cached_is_refused_offline_and_else_replaced() {
    let hub = Hub::whole();
    let mut files = hub.state().files.clone();
    files.get_mut(WEIGHTS).unwrap().iter_mut().rev().take(64).for_each(|byte| *byte = 0);
    files.iter().for_each(|(name, bytes)| store(&hub, name, bytes));
    assert_says(hub.load(&[OFFLINE]).0, &["model.safetensors does not match its hash", "HF_HUB_OFFLINE"]);
    assert_says(hub.loads(&[]), &["so it is downloaded again"]);
    hub.assert_cached(WEIGHTS);

    // A blob that was sound once is checked again when it changes.
    fs::write(hub.blob(WEIGHTS), &files[WEIGHTS]).unwrap();
    File::open(hub.blob(WEIGHTS)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    hub.loads(&[]);
    hub.assert_cached(WEIGHTS);
}

#[test]
fn a_config_that_was_edited_in_the_cache_is_kept() {
    let hub = Hub::whole();
    hub.loads(&[]);
    let edited = fs::read_to_string(hub.snapshot("config.json")).unwrap() + "\n";
    fs::write(hub.snapshot("config.json"), &edited).unwrap();
    File::open(hub.blob("config.json"))
        .unwrap()
        .set_modified(SystemTime::now() + Duration::from_secs(1))
        .unwrap();
    assert_says(hub.loads(&[]), &["config.json was edited after its download"]);
    assert_eq!(fs::read_to_string(hub.snapshot("config.json")).unwrap(), edited);
}

#[test]
fn another_clients_cache_is_completed_and_serves_while_the_hub_is_down() {
    let hub = Hub::with_small_files(&["tokenizer.json", "chat_template.jinja"]);
    let files = hub.state().files.clone();
    ["config.json", "tokenizer.json", WEIGHTS].iter().for_each(|&name| store(&hub, name, &files[name]));
    assert_eq!(hub.load(&[OFFLINE]), ("loaded".into(), vec![]));
    hub.plant("HEAD generation_config.json", [Fault::Status(503, "")]);
    assert_eq!(hub.load(&[]), ("loaded".into(), vec!["generation_config.json".into()]));

    hub.loads(&[]);
    hub.assert_cached("chat_template.jinja");
    assert_eq!(hub.offsets(), [0; 0]);
    assert_eq!(hub.load(&[]), ("loaded".into(), vec![]));
}

#[test]
fn a_download_that_stopped_at_any_small_file_never_starts_without_it() {
    let small =
        ["generation_config.json", "tokenizer_config.json", "added_tokens.json", "vocab.json", "merges.txt"];
    for (name, part) in
        small.iter().map(|name| (name, "all")).chain(small[1..].iter().map(|name| (name, "tokenizer")))
    {
        let hub = Hub::with_small_files(&small);
        hub.plant(&format!("GET {name}"), vec![Fault::Status(403, ""); 2]);
        for _ in 0..2 {
            assert_says(hub.load(&[(ONLY, part)]).0, &[name, "403"]);
            assert!(!hub.snapshot("merges.txt").exists());
        }
        assert_says(hub.load(&[OFFLINE]).0, &["HF_HUB_OFFLINE is set"]);
        hub.loads(&[]);
        small.iter().for_each(|name| hub.assert_cached(name));
    }
}
