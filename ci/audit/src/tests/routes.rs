//! Routes between ranks are chosen by their times. Those mean nothing here, so each test slows the loser.

use everyarch_backend_api::Settings;

use super::{Host, Model, PROMPT, assert_close, invariant, on};
use crate::rig::{self, FAULT};

const NCCL: (&str, &str) = ("EVERYARCH_EMULATOR_NCCL", "1");

/// The route and the logits of a model whose products are too small to be tuned.
fn serve(host: &Host, settings: Settings, seconds: &str) -> (String, Vec<f32>) {
    rig::set("EVERYARCH_TUNE_SECONDS", seconds);
    let mut config = rig::llama(1, 128, 128, 64);
    config["num_attention_heads"] = 2.into();
    let mut model = Model::new(&*host.open(), &host.programs(&config), settings);
    (model.runner.collectives().unwrap(), model.logits(PROMPT))
}

#[test]
fn slow_peer_memory_gives_way_to_the_host_with_the_same_bits_and_never_to_nccl_when_deterministic() {
    on("l20,l20", &[NCCL, (FAULT, "link:slow")], |host| {
        let (untimed, timed) = (serve(host, invariant(), "0"), serve(host, invariant(), "0.001"));
        assert_eq!((&*untimed.0, &*timed.0), ("peer memory", "pinned host memory"));
        assert_eq!(untimed.1, timed.1);
        let log = host.take_log();
        assert!(log.contains("a sum through peer memory takes") && !log.contains("WARN"), "{log}");
    });
}

#[test]
fn nccl_takes_even_the_smallest_sums_where_our_kernels_are_slower() {
    on("l20,l20", &[NCCL, (FAULT, "link:slow,no-pinned")], |host| {
        let [untimed, timed] = ["0", "0.001"].map(|seconds| serve(host, Settings::default(), seconds));
        assert!(untimed.0.starts_with("peer memory") && timed.0.starts_with("NCCL"), "{}", timed.0);
        assert_close(&timed.1, &untimed.1);
    });
}

#[test]
fn a_slow_library_takes_nothing() {
    on("mi210,mi210", &[NCCL, (FAULT, "slow:nccl,no-pinned")], |host| {
        assert_eq!(serve(host, Settings::default(), "0.001").0, "peer memory");
        assert!(host.take_log().contains("a sum through RCCL"));
    });
}

#[test]
fn the_nccl_that_pip_installed_is_found() {
    on("a100,a100", &[(FAULT, "no-peer")], |host| {
        host.install_wheel("nvidia/nccl/lib/libnccl.so.2");
        assert_eq!(serve(host, Settings::default(), "0").0, "pinned host memory");
        rig::set("VLLM_NCCL_SO_PATH", "");
        assert!(serve(host, Settings::default(), "0").0.starts_with("NCCL"));
    });
}
