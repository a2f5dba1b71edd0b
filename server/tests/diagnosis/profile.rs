use std::path::Path;

use serde_json::{Value, json};

use crate::server::Server;
use crate::{ModelFolder, assert_says, find, number};

const FOLDER: &str = "VLLM_TORCH_PROFILER_DIR";

#[test]
fn a_trace_has_the_steps_between_start_and_stop_with_their_ops_inside() {
    let model = ModelFolder { variables: &[(FOLDER, "traces")], ..ModelFolder::small() };
    let server = Server::start(&model, "");
    server.complete(3, 3);
    assert_eq!(server.post("/start_profile", &json!({"output_dir": "elsewhere"})).0, 200);
    server.complete(20, 5);
    let (status, written) = server.post("/stop_profile", &json!({}));
    assert!(status == 200 && written["steps"] == 5 && written["truncated"] == false, "{written}");
    assert!(number(&find(&written["ops"], "name", "Attention")["microseconds"]) > 0.0);

    let path = Path::new(written["path"].as_str().unwrap());
    assert!(path.is_absolute() && path.parent().unwrap().ends_with("traces"), "{path:?}");
    let trace: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let slices = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    let (mut tokens, mut attentions, mut step_end, mut op_end) = (vec![], 0, 0.0, 0.0);
    for slice in slices {
        let (start, end) = (number(&slice["ts"]), number(&slice["ts"]) + number(&slice["dur"]));
        if slice["name"].as_str().unwrap().ends_with(" step") {
            assert!(start >= step_end, "{slice}");
            tokens.push(number(&slice["args"]["tokens"]));
            (op_end, step_end) = (start, end);
        } else {
            assert!(start >= op_end && end <= step_end, "{slice}");
            attentions += usize::from(slice["name"] == "Attention");
            op_end = end;
        }
    }
    assert_eq!((tokens, attentions), (vec![20.0, 1.0, 1.0, 1.0, 1.0], 5 * 2));
}

#[test]
fn a_trace_that_starts_under_load_has_the_ops_of_every_step() {
    let model = ModelFolder { variables: &[(FOLDER, "traces")], ..ModelFolder::small() };
    let server = Server::start(&model, "");
    let wait_for_steps = || {
        let steps = || number(&server.info()["totals"]["steps"]);
        let before = steps();
        server.wait_for(|| (steps() > before + 8.0).then_some(()));
    };
    server.keep_busy(2, 1, 500);
    wait_for_steps();
    server.post("/start_profile", &json!({}));
    wait_for_steps();
    let written = server.post("/stop_profile", &json!({})).1;
    let trace = std::fs::read_to_string(written["path"].as_str().unwrap()).unwrap();
    assert!(
        number(&written["steps"]) > 0.0 && written["steps"] == trace.matches("\"Embed\"").count(),
        "{written}"
    );
}

#[test]
fn a_profile_that_cannot_be_written_is_refused_and_the_server_goes_on() {
    let model = ModelFolder { variables: &[(FOLDER, "config.json/traces")], ..ModelFolder::small() };
    let server = Server::start(&model, "");
    for (route, status, words) in
        [("/start_profile", 500, FOLDER), ("/stop_profile", 400, "/start_profile first")]
    {
        let reply = server.post(route, &json!({}));
        assert_eq!(reply.0, status);
        assert_says(&reply.1.to_string(), &[words]);
    }
    server.complete(3, 3);
}
