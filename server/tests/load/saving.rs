//! What is saved is whole, costs nothing that was saved before, and holds no key.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::mock::{MockServer, reply};
use crate::run::{Run, load_command};

const SMALL: &str = "--num-prompts 2 --num-warmups 0 --random-input-len 8 --random-output-len 4";

fn saving(mock: &MockServer, flags: &str, path: &Path) -> Command {
    let mut command = load_command(&mock.url, &format!("{SMALL} {flags}"));
    command.arg(path);
    command
}

/// Makes every write past `bytes` fail, as on a full disk, or else kill the process.
fn limit_files(command: &mut Command, bytes: u64, on_excess: libc::sighandler_t) -> &mut Command {
    // SAFETY: both calls are safe between `fork` and `exec`.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGXFSZ, on_excess);
            rlimit::Resource::CORE.set(0, 0)?;
            rlimit::Resource::FSIZE.set(bytes, bytes)
        })
    }
}

#[test]
fn a_write_that_fails_or_is_killed_leaves_the_earlier_file() {
    let (mock, earlier) = (MockServer::sound(), "{\"earlier\": 1}\n");
    // The page is written after the result, which is smaller.
    for (flags, bytes) in
        [("--result-filename", 100), ("--append-result --result-filename", 100), ("--report", 8000)]
    {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("saved");
        fs::write(&path, earlier).unwrap();
        let run = Run::of(limit_files(&mut saving(&mock, flags, &path), bytes, libc::SIG_IGN));
        assert!(run.exits(1).stderr.contains(&format!("cannot write {}", path.display())), "{}", run.stderr);
        assert_eq!(fs::read_to_string(&path).unwrap(), earlier, "{flags}");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1, "a draft is left");

        assert_eq!(Run::of(limit_files(&mut saving(&mock, flags, &path), bytes, libc::SIG_DFL)).status, None);
        assert_eq!(fs::read_to_string(&path).unwrap(), earlier, "{flags}");
    }
}

#[test]
fn runs_that_append_together_each_add_a_line() {
    let (mock, folder) = (MockServer::sound(), tempfile::tempdir().unwrap());
    let path = folder.path().join("all.jsonl");
    // vLLM ends its last result with no line break.
    fs::write(&path, "{}").unwrap();
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                _ = Run::of(&mut saving(&mock, "--append-result --result-filename", &path)).exits(0)
            });
        }
    });
    let lines = fs::read_to_string(path).unwrap();
    assert_eq!(
        lines
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(Value::is_object)
            .count(),
        7
    );
}

#[test]
fn a_result_goes_through_a_link_with_its_permissions_or_to_standard_output() {
    let (mock, folder) = (MockServer::sound(), tempfile::tempdir().unwrap());
    let [link, file] = ["latest", "private"].map(|name| folder.path().join(name));
    fs::write(&file, "").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    symlink("private", &link).unwrap();
    Run::of(&mut saving(&mock, "--result-filename", &link)).exits(0);
    assert!(link.is_symlink() && fs::read_to_string(&file).unwrap().contains("\"completed\":2"));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    Run::of(&mut saving(&mock, "--result-filename", Path::new("/dev/stdout")))
        .exits(0)
        .says(&["\"completed\":2"]);
}

#[test]
fn no_key_reaches_the_result_the_page_or_the_terminal() {
    let mock = MockServer::with_routes(|request| match request.route.as_str() {
        "/server_info" => Some(reply(
            200,
            json!({
                "dtype": "float16",
                "admin_api_key": "hunter-a",
                "workers": [{"auth_token": "hunter-b", "rank": 0}],
                "argv": ["--api-key", "hunter-c", "--port", "8000"],
                "config": "model='m', hf_token='hunter-d', seed=0",
                "store": "redis://user:hunter-e@cache.example/0?sig=hunter-f",
            }),
        )),
        // FastAPI quotes the request that it refuses.
        _ if request.number == 1 => Some(reply(422, format!("{} {}", request.body["x"], request.head))),
        _ => None,
    });
    let body = r#"{"api_key":"hunter-g","x":{"y":["hunter-h"]},"min_tokens":2,"stop":["end"]}"#;
    let run = mock.load(&format!(
        "--num-prompts 2 --report page.html --api-key hunter-i --header X-Team=hunter-j --extra-body {body} \
         --metadata gpu=none HF_TOKEN=hunter-k note=hunter-i from=https://me:hunter-l@ci.example/7"
    ));
    assert_eq!(mock.asked("api_key"), json!(["hunter-g", "hunter-g"]));
    for text in [&run.read("result.json"), &run.read("page.html"), &run.stdout, &run.stderr] {
        assert!(!text.contains("hunter"), "{text}");
    }
    let result = run.result();
    assert_eq!(result["body"], json!({"ignore_eos": true, "min_tokens": 2, "stop": ["end"]}));
    assert_eq!(result["metadata"], json!({"gpu": "none", "note": "***", "from": "https://***@ci.example/7"}));
    assert_eq!(result["server"]["argv"], json!(["--api-key", "***", "--port", "8000"]));
    assert_eq!(result["server"]["config"], "model='m', hf_token='***', seed=0");
    run.says(&["HTTP 422", "authorization: bearer ***"]);
}

#[test]
fn a_flag_that_is_refused_is_not_quoted_if_it_may_hold_a_key() {
    for (url, flags, words) in [
        ("ftp://me:hunter-a@localhost", "", "is not an HTTP address"),
        ("me:hunter-a@localhost:1", "", "is not an HTTP address"),
        ("http://localhost:1", r#"--extra-body {"api_key":"hunter-b""#, "--extra-body: give a JSON object"),
        ("http://localhost:1", "--header Authorization:hunter-c", "--header: give KEY=VALUE"),
    ] {
        let run = Run::of(&mut load_command(url, flags));
        run.is_refused(&[words]);
        assert!(!run.stderr.contains("hunter"), "{}", run.stderr);
    }
}
