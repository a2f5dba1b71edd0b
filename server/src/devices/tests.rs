use everyarch_backend_api::{Bytes, Capabilities, DeviceClass, Error, ErrorKind, Found};

use super::choice::{DeviceChoice, Host, Visibility, flag};
use super::{as_json, as_text};

fn card(backend: &'static str, index: usize, name: &str) -> Found {
    let (class, tensor_parallel) = match backend {
        "cpu" => (DeviceClass::Cpu, true),
        "wgpu" => (DeviceClass::PortableGpu, false),
        _ => (DeviceClass::NativeGpu, true),
    };
    let capabilities = Capabilities { class, tensor_parallel, ..Capabilities::NATIVE_GPU };
    Found {
        backend,
        capabilities,
        index: Some(index),
        name: name.into(),
        memory: None,
        software: false,
        problem: None,
    }
}

fn broken(found: Found, message: &str) -> Found {
    Found { problem: Some(Error::new(ErrorKind::Unsupported, message).help("the fix")), ..found }
}

fn lavapipe(index: usize) -> Found {
    Found { software: true, ..card("wgpu", index, "llvmpipe") }
}

fn cpu() -> Found {
    card("cpu", 0, "Xeon")
}

fn host(found: impl Into<Vec<Found>>) -> Host {
    Host { found: found.into(), visibility: Visibility(vec![]) }
}

fn limited(list: &str, found: impl Into<Vec<Found>>) -> Host {
    Host { visibility: Visibility(vec![("CUDA_VISIBLE_DEVICES", list.into())]), ..host(found) }
}

fn auto(host: &Host) -> String {
    flag(&host.found[host.best().unwrap()])
}

fn warnings(host: &Host) -> Vec<String> {
    host.passed_over().map(|(found, why)| format!("{}: {}", found.name, why.message)).collect()
}

#[test]
fn choices_are_read_in_any_case_and_printed_as_given() {
    for text in ["auto", "cpu", "cuda", "cuda:1", "sm75:0", "rocm:7", "wgpu", "cuda:0,1", "rocm:2,2,0"] {
        assert_eq!(text.to_uppercase().parse::<DeviceChoice>().unwrap().to_string(), text);
    }
    for text in
        ["", "gpu", "cuda:", "cuda:-1", "cuda:0,", "cpu:0,0", "cpu:0", "auto:0", "cuda:99999999999999999999"]
    {
        assert!(text.parse::<DeviceChoice>().unwrap_err().contains("cuda[:N]"), "{text}");
    }
}

#[test]
fn auto_takes_a_native_card_then_a_real_adapter_then_the_cpu() {
    let all = [card("rocm", 0, "MI210"), lavapipe(0), card("wgpu", 1, "Arc"), cpu()];
    assert_eq!(auto(&host(&all[..])), "rocm:0");
    assert_eq!(auto(&host(&all[1..])), "wgpu:1");
    let software_only = host([lavapipe(0), cpu()]);
    assert_eq!(auto(&software_only), "cpu");
    assert!(warnings(&software_only).is_empty());
}

#[test]
fn a_mixed_host_takes_the_first_usable_card_and_names_the_others() {
    let old = broken(card("cuda", 0, "P100"), "too old");
    let host = host([old, card("sm75", 1, "2080 Ti"), card("cuda", 2, "3090"), cpu()]);
    assert_eq!(auto(&host), "sm75:1");
    assert_eq!(warnings(&host), ["P100: too old"]);
    assert_eq!(
        host.note_on_choice(1).unwrap(),
        "using sm75:1 (2080 Ti); --device can also take cuda:2 (3090)"
    );
}

#[test]
fn auto_takes_the_native_card_with_the_most_memory() {
    let sized = |found, mebibytes: u64| Found { memory: Some(Bytes(mebibytes << 20)), ..found };
    let host = host([
        sized(card("sm75", 0, "2080 Ti"), 11_264),
        sized(card("cuda", 1, "3090"), 24_500),
        sized(card("cuda", 2, "3090"), 24_576),
        sized(card("wgpu", 0, "Arc"), 48_000),
        sized(cpu(), 512_000),
    ]);
    assert_eq!(auto(&host), "cuda:1");
    assert_eq!(host.why_not(0).unwrap().message, "cuda:1 has more memory");
    assert_eq!(host.why_not(2).unwrap().message, "cuda:1 comes first");
    assert!(host.note_on_choice(1).unwrap().contains("can also take sm75:0 (2080 Ti), cuda:2"));
}

#[test]
fn hidden_cards_are_not_reached_through_vulkan() {
    for list in ["", "-1"] {
        let host = limited(list, [card("wgpu", 0, "A100"), cpu()]);
        assert!(host.visibility.hides_all());
        assert_eq!(auto(&host), "cpu");
    }
    let visible = || broken(card("cuda", 0, "P100"), "too old");
    let unlike = limited("1", [visible(), card("wgpu", 0, "A100"), card("wgpu", 1, "P100"), cpu()]);
    assert_eq!(auto(&unlike), "wgpu:1");
    let alike = limited("1", [visible(), card("wgpu", 0, "P100"), card("wgpu", 1, "P100"), cpu()]);
    assert_eq!(auto(&alike), "cpu");
    assert_eq!(warnings(&alike)[1], "P100: CUDA_VISIBLE_DEVICES=\"1\" may be meant to hide it");
}

#[test]
fn a_backend_without_a_number_takes_its_own_kind_of_card() {
    let nvidia =
        host([broken(card("cuda", 0, "P100"), "too old"), card("sm75", 1, "T4"), card("cuda", 2, "L20")]);
    assert_eq!(nvidia.named("cuda", None).unwrap(), 2);
    assert_eq!(nvidia.named("sm75", None).unwrap(), 1);
    assert_eq!(nvidia.named("sm75", Some(2)).unwrap(), 2);
    assert_eq!(host([card("cuda", 0, "L20")]).named("sm75", None).unwrap(), 0);
    assert_eq!(host([lavapipe(0), card("wgpu", 1, "Arc")]).named("wgpu", None).unwrap(), 1);
    assert_eq!(host([lavapipe(0)]).named("wgpu", None).unwrap(), 0);
}

#[test]
fn an_explicit_choice_fails_with_the_reason() {
    let nvidia = host([broken(card("cuda", 0, "P100"), "too old"), card("sm75", 1, "T4")]);
    let no_driver = host([broken(Found { index: None, ..card("cuda", 0, "A100") }, "no driver")]);
    for (host, index, wanted) in [
        (&nvidia, Some(0), "--device cuda:0 cannot use P100: too old\n  help: the fix"),
        (&nvidia, Some(1), "which is a Turing card\n  help: use --device sm75:1"),
        (&nvidia, None, "which is a Turing card\n  help: use --device sm75:1"),
        (&nvidia, Some(2), "--device cuda:2 names no NVIDIA card"),
        (&no_driver, Some(0), "--device cuda:0 cannot use A100: no driver"),
        (&limited("", []), None, "found no NVIDIA card, given CUDA_VISIBLE_DEVICES=\"\""),
    ] {
        let error = host.named("cuda", index).unwrap_err().to_string();
        assert!(error.contains(wanted), "{error}");
    }
}

#[test]
fn the_listing_gives_each_reason_with_its_fix() {
    let host = host([broken(card("rocm", 0, "MI210"), "no permission"), card("wgpu", 0, "Arc"), cpu()]);
    let text = as_text(&host);
    assert!(text.contains("MI210\n         unusable: no permission\n         help: the fix\n"), "{text}");
    assert!(text.contains("Arc\n         chosen by --device auto\n"), "{text}");
    let json = as_json(&host);
    assert_eq!(json["auto"], "wgpu:0");
    assert_eq!(json["devices"][0]["help"], "the fix");
    assert_eq!(json["devices"][2]["reason"], "wgpu:0 comes first");
    assert_eq!(json["devices"][2]["usable"], true);
}

fn place(host: &Host, choice: &str, count: usize) -> String {
    match host.place(&choice.parse().unwrap(), count) {
        Ok(placement) => placement.to_string(),
        Err(error) => error.to_string(),
    }
}

fn nvidia_rig() -> Host {
    let old = broken(card("cuda", 3, "P100"), "too old");
    let (first, last) = (card("cuda", 0, "3090"), card("cuda", 4, "L20"));
    host([first, card("sm75", 1, "T4"), card("cuda", 2, "L20"), old, last])
}

#[test]
fn ranks_prefer_cards_of_one_model_and_then_of_one_backend() {
    for (choice, count, wanted) in [
        ("auto", 2, "cuda:2,4"),
        ("auto", 3, "cuda:0,2,4"),
        ("cuda", 2, "cuda:2,4"),
        ("cuda:0", 2, "cuda:0,2"),
        ("cuda:2", 2, "cuda:2,4"),
        ("cuda:4,0", 2, "cuda:4,0"),
        ("cuda:2,2", 2, "cuda:2,2"),
        ("sm75", 4, "sm75:0,1,2,4"),
        ("cpu", 3, "cpu"),
    ] {
        assert_eq!(place(&nvidia_rig(), choice, count), wanted, "{choice}");
    }
    let two_vendors = host([card("cuda", 0, "L20"), card("rocm", 0, "MI210"), card("rocm", 1, "MI210")]);
    assert_eq!(place(&two_vendors, "auto", 2), "rocm:0,1");
}

#[test]
fn ranks_that_cannot_be_placed_are_refused_with_the_counts() {
    for (choice, count, wanted) in [
        ("auto", 4, "-tp 4 needs 4 cards of one backend, but --device auto has 3: cuda:0 (3090), cuda:2"),
        ("auto", 4, "--device sm75:0,1,2,4 runs"),
        ("auto", 8, "cuda:3 (P100) is unusable: too old"),
        ("cuda:4", 2, "but --device cuda:4 has 1: cuda:4 (L20)"),
        ("cuda:3", 2, "cannot use P100: too old"),
        ("cuda:0,1", 2, "which is a Turing card"),
        ("cuda:0,9", 2, "cuda:9 names no NVIDIA card"),
        ("cuda:0,2", 1, "--device cuda:0,2 lists 2 cards, but -tp is 1\n  help: pass -tp 2"),
        ("wgpu", 2, "the wgpu backend has no tensor parallelism"),
    ] {
        let error = place(&nvidia_rig(), choice, count);
        assert!(error.contains(wanted), "{error}");
    }
}

#[test]
fn ranks_fall_to_the_cpu_only_on_a_host_with_no_gpu() {
    assert_eq!(place(&host([lavapipe(0), cpu()]), "auto", 2), "cpu");
    assert_eq!(place(&limited("", [cpu()]), "auto", 2), "cpu");
    for (gpu, wanted) in [
        (card("cuda", 0, "A100"), "has 1: cuda:0 (A100)"),
        (broken(card("rocm", 0, "MI210"), "no permission"), "has none; rocm:0 (MI210) is unusable"),
        (card("wgpu", 0, "Arc"), "the wgpu backend has no tensor parallelism"),
    ] {
        let error = place(&host([gpu, cpu()]), "auto", 2);
        assert!(error.contains(wanted) && error.contains("--device cpu"), "{error}");
    }
}

#[test]
fn auto_says_why_it_took_a_device() {
    let sized =
        |index, gibibytes: u64| Found { memory: Some(Bytes(gibibytes << 30)), ..card("cuda", index, "A") };
    let hosts = [
        (host([lavapipe(0), cpu()]), "no usable GPU was found"),
        (limited("", [cpu()]), "given CUDA_VISIBLE_DEVICES=\"\""),
        (
            host([broken(sized(0, 80), "old"), card("wgpu", 0, "A"), cpu()]),
            "no card has a usable native driver",
        ),
        (host([broken(sized(0, 80), "old"), sized(1, 24), cpu()]), "the only usable card"),
        (host([sized(0, 24), sized(1, 80), cpu()]), "the card with the most memory"),
        (host([sized(0, 24), sized(1, 80), sized(2, 80), cpu()]), "the first of the largest cards"),
    ];
    for (host, reason) in hosts {
        assert_eq!(host.why_chosen(host.best().unwrap()), reason);
    }
}
