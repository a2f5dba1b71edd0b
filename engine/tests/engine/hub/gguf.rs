//! `OWNER/NAME:TYPE`.

use super::mock::Fault;
use super::{ENDING, Hub, ONLY};
use crate::assert_says;
use crate::gguf::{PARTS, WHOLE, bytes};

const Q4_0: (&str, &str) = (ENDING, ":Q4_0");
const GET: &str = "GET tiny-Q4_0.gguf";

/// A repository with these files, a file of another type and a tower for images.
fn hub(files: &[(&str, Vec<u8>)]) -> Hub {
    let hub = Hub::whole();
    let others = ["tiny-Q8_0.gguf", "mmproj-Q4_0.gguf", "README.md"].map(|name| (name, b"other".to_vec()));
    hub.state().files =
        files.iter().chain(&others).map(|(name, bytes)| ((*name).into(), bytes.clone())).collect();
    hub
}

#[test]
fn only_the_file_of_that_type_is_fetched_and_then_the_hub_is_not_needed() {
    let hub = hub(&[(WHOLE, bytes(WHOLE))]);
    hub.plant(GET, [Fault::Status(503, "retry-after: 0\r\n")]);
    hub.loads(&[Q4_0]);
    assert_eq!(std::fs::read(hub.snapshot(WHOLE)).unwrap(), bytes(WHOLE));
    assert_eq!(hub.snapshot("").read_dir().unwrap().count(), 1);
    hub.loads(&[(ENDING, ":q4_0")]);
    assert!(hub.state().requests.is_empty());
}

#[test]
fn a_split_file_is_fetched_from_its_folder() {
    let names = PARTS.map(|name| format!("Q4_0/{name}"));
    let hub = hub(&[0, 1].map(|index| (&*names[index], bytes(PARTS[index]))));
    hub.loads(&[Q4_0]);
    assert!(names.iter().all(|name| hub.snapshot(name).exists()));
    hub.loads(&[Q4_0, ("HF_HUB_OFFLINE", "1")]);
}

#[test]
fn a_plan_a_tokenizer_and_a_refusal_need_only_the_header() {
    let mut other = bytes(WHOLE);
    let at = other.windows(5).position(|window| window == b"llama").unwrap();
    other[at..][..5].copy_from_slice(b"mamba");
    let hub = hub(&[(WHOLE, bytes(WHOLE)), ("tiny-Q5_0.gguf", other)]);
    hub.loads(&[Q4_0, (ONLY, "config")]);
    hub.loads(&[Q4_0, (ONLY, "tokenizer"), ("HF_HUB_OFFLINE", "1")]);
    assert_says(hub.load(&[(ENDING, ":Q5_0")]).0, &["\"mamba\", which is not supported"]);
    assert!(!hub.cached("blobs").exists());
    let start = hub.cached(".starts").read_dir().unwrap().next().unwrap().unwrap().path().join(WHOLE);
    assert!(start.metadata().unwrap().len() < bytes(WHOLE).len() as u64);
}

#[test]
fn a_header_that_differs_from_the_checked_file_is_not_served() {
    let mut changed = bytes(WHOLE);
    let at = changed.windows(6).position(|window| window == b" tools").unwrap();
    changed[at] = b'_';
    let hub = hub(&[(WHOLE, changed)]);
    hub.loads(&[Q4_0, (ONLY, "config")]);
    hub.state().files.insert(WHOLE.into(), bytes(WHOLE));
    assert_says(hub.load(&[Q4_0]).0, &["arrived damaged", "start again"]);
    hub.loads(&[Q4_0]);
}

#[test]
fn a_missing_or_unknown_type_gets_the_way_out() {
    let hub = hub(&[(WHOLE, bytes(WHOLE))]);
    assert_says(
        hub.load(&[(ENDING, ":Q6_K")]).0,
        &["maker/tiny has no GGUF file for Q6_K", WHOLE, "tiny-Q8_0.gguf"],
    );
    assert_says(hub.load(&[]).0, &["no config.json", ":Q4_K_M"]);
}
