//! Downloads over a network that damages, cuts, stalls and refuses.

use std::time::{Duration, Instant};

use super::mock::Fault;
use super::{GET_WEIGHTS, Hub, WEIGHTS};
use crate::assert_says;

#[test]
fn a_file_damaged_in_transit_is_fetched_again() {
    for is_mirror in [false, true] {
        let hub = Hub::whole();
        hub.state().is_mirror = is_mirror;
        hub.plant(GET_WEIGHTS, [Fault::Zeroed]);
        hub.plant("GET config.json", [Fault::Zeroed]);
        let log = hub.loads(&[]);
        assert_says(log, &["config.json does not match the hub's hash", "model.safetensors does not match"]);
        hub.assert_cached(WEIGHTS);
        hub.assert_cached("config.json");
    }
}

#[test]
fn a_mirror_with_its_own_hashes_and_commits_is_checked_and_cached() {
    let hub = Hub::whole();
    hub.state().is_file_server = true;
    hub.plant(GET_WEIGHTS, [Fault::Zeroed]);
    assert_says(hub.loads(&[]), &["model.safetensors does not match"]);
    hub.loads(&[("HF_HUB_OFFLINE", "1")]);
}

#[test]
fn a_file_that_is_always_damaged_or_an_error_page_is_never_cached() {
    for fault in [Fault::Zeroed, Fault::Status(200, "")] {
        let hub = Hub::whole();
        hub.plant(GET_WEIGHTS, vec![fault; 3]);
        assert_says(hub.load(&[]).0, &["cannot download model.safetensors", "did not match the hub's hash"]);
        assert!(!hub.blob(WEIGHTS).exists());
        hub.loads(&[]);
    }
}

#[test]
fn a_body_that_stalls_or_is_cut_is_resumed() {
    for (fault, tenths) in [(Fault::Stall, 5), (Fault::Cut, 9)] {
        let hub = Hub::whole();
        hub.plant(GET_WEIGHTS, [fault]);
        let log = hub.loads(&[("HF_HUB_DOWNLOAD_TIMEOUT", "2")]);
        let offset = hub.state().files[WEIGHTS].len() * tenths / 10;
        assert_says(log, &["trying again", &format!("resuming model.safetensors from byte {offset}")]);
        assert_eq!(hub.offsets(), [0, offset]);
        hub.assert_cached(WEIGHTS);
    }
}

#[test]
fn the_next_start_resumes_what_the_last_one_left() {
    let hub = Hub::whole();
    hub.plant(GET_WEIGHTS, [Fault::Cut, Fault::Status(403, "")]);
    assert_says(hub.load(&[]).0, &["model.safetensors", "403 Forbidden"]);
    hub.loads(&[]);
    let offset = hub.state().files[WEIGHTS].len() * 9 / 10;
    assert_eq!(hub.offsets(), [offset]);
    hub.assert_cached(WEIGHTS);
}

#[test]
fn a_server_that_ignores_or_refuses_the_range_starts_the_file_over() {
    for fault in [Fault::IgnoresRange, Fault::Status(416, "")] {
        let hub = Hub::whole();
        hub.plant(GET_WEIGHTS, [Fault::Cut, fault]);
        assert!(!hub.loads(&[]).contains("does not match"));
        hub.assert_cached(WEIGHTS);
    }
}

#[test]
fn a_busy_hub_is_waited_for_as_long_as_it_asks() {
    let (hub, start) = (Hub::whole(), Instant::now());
    hub.plant("HEAD config.json", [Fault::Status(429, "retry-after: 2\r\n")]);
    hub.plant(GET_WEIGHTS, [Fault::Status(503, ""), Fault::Status(502, "")]);
    assert_says(
        hub.loads(&[]),
        &["429 Too Many Requests", "trying again in 2.0s", "503 Service Unavailable"],
    );
    assert!(start.elapsed() >= Duration::from_secs(2));

    let hub = Hub::whole();
    hub.plant("HEAD config.json", [Fault::Status(429, "retry-after: 86400\r\n")]);
    assert_says(hub.load(&[]).0, &["429 Too Many Requests", "a wait of 86400 s", "try again later"]);
}

#[test]
fn a_refusal_is_named_and_not_taken_for_a_missing_file() {
    for (what, fault, words) in [
        (GET_WEIGHTS, Fault::Status(403, ""), "403 Forbidden"),
        (GET_WEIGHTS, Fault::Status(404, ""), "404 Not Found"),
        ("HEAD model.safetensors", Fault::Status(404, ""), "404 Not Found"),
        (
            "HEAD config.json",
            Fault::Status(404, "x-error-code: RevisionNotFound\r\nx-error-message: No such rev\r\n"),
            "(No such rev)",
        ),
    ] {
        let hub = Hub::whole();
        hub.plant(what, [fault]);
        assert_says(hub.load(&[]).0, &[words]);
        hub.loads(&[]);
    }
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_the_store() {
    let hub = Hub::whole();
    hub.state().gated = true;
    assert_says(hub.load(&[]).0, &["maker/tiny", "401 Unauthorized", "HF_TOKEN"]);
    std::fs::write(hub.home.path().join("token"), "secret\r\n").unwrap();
    assert_says(hub.load(&[("HF_TOKEN", "another")]).0, &["401 Unauthorized"]);
    hub.loads(&[("HF_TOKEN", "")]);
    let requests = hub.state().requests.clone();
    assert!(requests.iter().any(|request| request.to_store));
    assert!(requests.iter().all(|request| request.has_token != request.to_store), "{requests:?}");
}

#[test]
fn every_byte_comes_through_a_mirror_or_a_proxy() {
    for is_proxy in [false, true] {
        let hub = Hub::whole();
        hub.state().is_mirror = true;
        let mirror = format!("{}/hub/", hub.endpoint);
        let proxy = [("http_proxy", hub.endpoint.as_str()), ("HF_HUB_ETAG_TIMEOUT", "1500000000")];
        hub.loads(
            &[&[("HF_ENDPOINT", mirror.as_str())][..], if is_proxy { &proxy[..] } else { &[] }].concat(),
        );
        // A proxy is asked for the whole address.
        let prefix = if is_proxy { &mirror } else { "/hub/" };
        let requests = hub.state().requests.clone();
        assert!(
            requests.iter().all(|request| !request.to_store && request.target.starts_with(prefix)),
            "{requests:?}"
        );
        assert_eq!(hub.load(&[]), ("loaded".into(), vec![]));
    }
}

#[test]
fn names_from_the_hub_cannot_leave_the_cache() {
    for (headers, name) in [
        ("x-repo-commit: ../../../out\r\netag: \"abc\"\r\n", "X-Repo-Commit"),
        (
            "x-repo-commit: 0123456789abcdef0123456789abcdef01234567\r\nx-linked-etag: \"../../../out\"\r\n",
            "ETag",
        ),
    ] {
        let hub = Hub::whole();
        hub.plant("HEAD config.json", [Fault::Status(200, headers)]);
        assert_says(hub.load(&[]).0, &["no valid", name]);
        assert_eq!(hub.home.path().read_dir().unwrap().count(), 0);
    }
    let hub = Hub::whole();
    let weights = hub.state().files.remove(WEIGHTS).unwrap();
    let index = r#"{"metadata": {}, "weight_map": {"a": "../../../../out.safetensors"}}"#;
    hub.state()
        .files
        .extend([("out.safetensors".into(), weights), ("model.safetensors.index.json".into(), index.into())]);
    let (said, asked) = hub.load(&[]);
    assert_says(said, &["is not inside"]);
    assert!(!asked.contains(&"out.safetensors".into()));
}
