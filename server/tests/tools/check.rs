use crate::everyarch;

#[test]
fn json_and_junit_report_the_cases_that_ran() {
    let folder = tempfile::tempdir().unwrap();
    let junit = folder.path().join("check.xml");
    let run =
        everyarch("check --scale tiny --filter Linear/bf16/gated-17x,embed/f16/1- --json --junit", &[&junit]);
    let report = run.json();
    assert_eq!((&report["version"], &report["ok"], &report["passed"]), (&1.into(), &true.into(), &2.into()));
    assert_eq!(report["device"]["backend"], "cpu");
    assert_eq!(report["kernels"][0]["op"], "Linear");
    assert_eq!(report["kernels"][0]["form"], "tuned");
    assert!(run.stderr().contains("[2/2] "), "{}", run.stderr());
    let xml = std::fs::read_to_string(junit).unwrap();
    assert!(xml.contains(r#"tests="2""#) && xml.contains(r#"name="linear/bf16/gated-17x96x200""#), "{xml}");
}

#[test]
fn the_summary_names_the_kernels_of_both_forms() {
    let run = everyarch("check --device cpu --scale tiny --filter model/bf16/tied,model/bf16/plain", &[]);
    let text = run.text().split_whitespace().collect::<Vec<_>>().join(" ");
    for words in ["Linear tuned", "Linear plain", "Attention tuned", "ok: 2 passed, 0 mismatched"] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn a_run_that_could_show_nothing_is_refused() {
    everyarch("check --filter convolution", &[]).assert_refused("no case matches --filter \"convolution\"");
    let folder = tempfile::tempdir().unwrap();
    everyarch("check --junit", &[folder.path()]).assert_refused("cannot write the report");
}

#[test]
fn with_ranks_it_runs_the_collectives_and_names_their_route() {
    let report =
        everyarch("check -tp 3 --scale tiny --filter bf16/replayed,bf16/sharded-int4 --json", &[]).json();
    assert_eq!((&report["tensor_parallel_size"], &report["passed"]), (&3.into(), &3.into()));
    assert!(report["collectives"][0].is_string(), "{report}");
    everyarch("check -tp 2 --filter embed", &[]).assert_refused("all-gather/");
    everyarch("check -tp 0", &[]).assert_refused("from 1 to");
}
