use serde_json::Value;

use crate::server::Server;
use crate::{ModelFolder, assert_near, assert_says, find, number};

/// Wide enough that its steps take much longer than their planning.
fn wide() -> ModelFolder {
    ModelFolder::new(1024, 512)
}

#[track_caller]
fn assert_limit(limit: &Value, kind: &str, phrases: &[&str]) {
    assert_eq!(limit["kind"], kind, "{limit}");
    assert_says(limit["message"].as_str().unwrap(), phrases);
}

/// Its user had a full pool and a long queue, and asked why the throughput was no higher.
#[test]
fn the_a100_complaint_is_a_full_pool_that_int8_would_nearly_double() {
    let model = wide();
    let server = Server::start(&model, "--max-total-tokens 512");
    server.keep_busy(24, 96, 32);
    let limit = server.limit(|load| load["running"] == 4 && load["waiting"] == 20);
    let diagnosis = ["KV cache ", "% full with", " waiting", "int8 would fit 1.9 times as many"];
    assert_limit(&limit, "kv_capacity", &diagnosis);
    assert!(
        number(&limit["output_tokens_per_second"]) > 0.0 && number(&limit["floor_share"]) > 0.0,
        "{limit}"
    );

    let line =
        server.wait_for(|| server.log().lines().find(|line| line.contains("tokens/s")).map(String::from));
    assert_says(&line, &["% of the hardware's peak. The bottleneck is KV cache capacity"]);
    assert_says(&line, &diagnosis);
}

#[test]
fn the_a100s_plan_has_the_same_diagnosis_at_full_size() {
    let plan = ModelFolder::small().json("plan --workload a100");
    assert_near(&plan["kv_tokens"], 59_000.0, 0.06);
    assert_near(&plan["throughput_ceiling"], 2900.0, 0.05);
    assert!(number(&plan["prediction"]["most_kv_share"]) > 0.93, "{plan}");
    assert!(number(&find(&plan["advice"], "change", "int8 KV")["gains"]["throughput"]) > 1.2, "{plan}");
}

#[test]
fn a_cap_on_running_requests_is_named() {
    let model = wide();
    let server = Server::start(&model, "--max-num-seqs 2");
    server.keep_busy(8, 4, 100);
    assert_limit(&server.limit(|load| load["waiting"] == 6), "flag", &["--max-num-seqs caps", " at 2"]);
}

#[test]
fn short_prompts_are_bound_by_bandwidth_and_long_ones_by_arithmetic() {
    for (clients, input, output, kind, words) in
        [(1, 1, 500, "memory_bandwidth", "reading the weights"), (6, 500, 1, "arithmetic", "more compute")]
    {
        let model = wide();
        let server = Server::start(&model, "");
        server.keep_busy(clients, input, output);
        assert_limit(&server.limit(|load| load["running"] != 0), kind, &[words]);
    }
}

#[test]
fn a_server_that_mostly_waits_has_too_little_load() {
    let model = ModelFolder::small();
    let server = Server::start(&model, "");
    let info = server.info();
    assert_limit(&info["limit"], "idle", &[]);
    assert!(info["floors"]["source"] == "measured" && number(&info["floors"]["token_ms"]) > 0.0, "{info}");
    server.complete(4, 6);
    let limit = server
        .wait_for(|| Some(server.info()["limit"].take()).filter(|limit| limit["kind"] == "too_little_load"));
    assert_limit(&limit, "too_little_load", &["send more requests at once"]);
}

#[test]
fn slow_sums_over_ranks_are_named() {
    let variables = &[("EVERYARCH_EMULATOR_FAULT", "slow:all_reduce,while:slow")];
    let model = ModelFolder { cards: "l20,l20", variables, ..ModelFolder::small() };
    let server = Server::start(&model, "-tp 2 --max-total-tokens 512 --max-num-seqs 1");
    model.write("slow", "");
    server.keep_busy(1, 1, 500);
    // A step is traced as the load begins, long before the first status line.
    server.wait_for(|| {
        (server.log().contains("tokens/s") && number(&server.info()["totals"]["steps"]) > 12.0).then_some(())
    });
    assert_limit(&server.limit(|_| true), "communication", &["collectives (", "% of a step"]);
}
