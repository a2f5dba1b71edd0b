use crate::{Run, everyarch, model};

fn bench(line: &str) -> Run {
    everyarch(&format!("bench {line} --load-format dummy --model"), &[model().path()])
}

#[test]
fn latency_makes_every_token_up_to_the_end_of_the_context() {
    let report = bench("latency --input-len 58 --output-len 6 --batch-size 3 --num-iters 2 --json").json();
    assert_eq!(report["version"], 1);
    assert_eq!(report["output_tokens"], 6 * 3 * 2);
    assert_eq!(report["latencies_ms"].as_array().unwrap().len(), 2);
    let most = |field: &str| report[field]["max"].as_f64().unwrap();
    assert!(most("time_to_first_token_ms") <= most("latency_ms"));
    assert_eq!(report["device"]["emulated"], false);
}

#[test]
fn latency_says_when_the_pool_cannot_hold_the_batch() {
    let run =
        bench("latency --input-len 8 --output-len 50 --batch-size 3 --num-iters 1 --max-total-tokens 64");
    assert!(run.text().contains("150 output tokens") && run.text().contains("preemptions"), "{}", run.text());
}

#[test]
fn latency_refuses_a_run_that_would_be_cut_short() {
    let run = bench("latency --input-len 64 --output-len 32");
    run.assert_refused("make 96, but the context is 64");
    run.assert_refused("--max-model-len 96");
    bench("latency --input-len 30 --output-len 3 --max-total-tokens 32").assert_refused("the context is 32");
    bench("latency --batch-size 0").assert_refused("--batch-size");
}

#[test]
fn kernels_groups_the_layers_and_says_where_its_rates_are_from() {
    let report = bench("kernels --batch-sizes 3 --kv-len 20 --prompt-lens 64 --num-iters 1 --json").json();
    assert_eq!(report["peaks"]["source"], "measured");
    let [decode, prefill] = &report["steps"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!(
        (&decode["sequences"], &decode["kv_len"], &prefill["tokens"]),
        (&3.into(), &20.into(), &64.into())
    );
    let qkv = prefill["ops"].as_array().unwrap().iter().find(|op| op["name"] == "Linear 384x128").unwrap();
    assert_eq!(qkv["calls"], 2);
    assert_eq!(qkv["operations"], 2 * 2 * 64 * 384 * 128);
    assert!(qkv["bandwidth_share"].as_f64().unwrap() > 0.0);
    assert!(!decode["kernels"].as_array().unwrap().is_empty());
}

#[test]
fn kernels_refuses_what_it_cannot_honour() {
    bench("kernels --prompt-lens 65").assert_refused("reaches 65 tokens, but the context is 64");
    bench("kernels --max-num-seqs 4").assert_refused("--batch-sizes");
}

const PACKED_AND_SPLIT: &str = "-tp 2 --quantization int4 --kv-cache-dtype int8 --num-iters 1 --json";

#[track_caller]
fn assert_packed_and_split(report: &serde_json::Value) {
    assert_eq!((&report["tensor_parallel_size"], &report["kv_cache_dtype"]), (&2.into(), &"int8".into()));
    assert_eq!(report["quantization"], "q4_k");
    assert!(report["collectives"].is_string(), "{report}");
}

#[test]
fn latency_says_how_the_model_is_packed_and_split() {
    let report =
        bench(&format!("latency --input-len 9 --output-len 3 --batch-size 2 {PACKED_AND_SPLIT}")).json();
    assert_packed_and_split(&report);
    assert_eq!(report["output_tokens"], 6);
}

#[test]
fn kernels_times_the_first_ranks_part_with_its_collectives() {
    let report =
        bench(&format!("kernels --batch-sizes 3 --kv-len 20 --prompt-lens 8 {PACKED_AND_SPLIT}")).json();
    assert_packed_and_split(&report);
    let ops = report["steps"][0]["ops"].as_array().unwrap();
    let op = |name: &str| {
        ops.iter().find(|op| op["name"] == name).unwrap_or_else(|| panic!("no {name} in {ops:?}"))
    };
    assert_eq!(op("Linear 192x128 q4_k")["operations"], 2 * 2 * 3 * 192 * 128);
    assert_eq!(
        (&op("AllReduce")["calls"], &op("AllReduce")["bytes"]),
        (&4.into(), &(4 * 2 * 4 * 3 * 128).into())
    );
    // In each of two layers, three sequences have 21 keys and values of 64 codes and a scale.
    assert_eq!(op("Attention")["bytes"], 2 * 3 * (21 * 2 * 66 + 2 * 2 * 64));
    bench("kernels -tp 3").assert_refused("-tp");
}
