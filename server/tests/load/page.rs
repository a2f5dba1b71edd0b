//! `--report`.

use serde_json::{Value, json};

use crate::mock::{MockServer, reply, whole};
use crate::server::list;

const MARKUP: &str = "</script><img src=x onerror=alert(1)><!--";

#[test]
fn the_page_needs_no_other_file_and_text_from_outside_stays_text() {
    let limit = json!({"kind": MARKUP, "message": MARKUP});
    let floors = json!({"source": MARKUP, "token_ms": 60_000, "token_ms_per_context_token": 0.5});
    let info =
        json!({"version": MARKUP, "device": MARKUP, MARKUP: [MARKUP], "limit": limit, "floors": floors});
    let mock = MockServer::with_routes(move |request| match request.route.as_str() {
        "/v1/models" => Some(reply(200, json!({"data": [{"id": MARKUP}]}))),
        "/server_info" => Some(reply(200, &info)),
        "/v1/completions" => Some(if request.number == 1 { reply(500, MARKUP) } else { whole(request) }),
        _ => None,
    });
    let run = mock.load("--num-prompts 3 --max-concurrency 1 --report page.html");
    let page = run.exits(0).read("page.html");
    assert!(!page.contains("<img") && !page.contains("<!--") && page.contains("&lt;img src=x"), "{page}");
    assert_eq!(page.matches("</script>").count(), 2);
    assert!(page.contains("default-src 'none'") && !page.contains("href=") && !page.contains("url("));

    let data = page.split_once(r#"type="application/json">"#).unwrap().1.split_once("</script>").unwrap().0;
    let data: Value = serde_json::from_str(data).unwrap();
    assert_eq!(list(&data["requests"]).len(), 3);
    assert_eq!(data["requests"][1][3], format!("HTTP 500 Internal Server Error: {MARKUP}"));
    // A request has ten tokens in and four out, so its mean context is twelve.
    assert_eq!(data["latencies"][1]["floor"], 60_000.0 + 0.5 * 12.0);
    run.says(&["Floor TPOT (ms): 60006.00", "This run beat one"]);
}
