//! Prompts from each data set. The scripted model's tokenizer makes a token of each byte, after a BOS.

use serde_json::{Value, json};

use crate::mock::MockServer;
use crate::run::Run;
use crate::scripted_model::ScriptedModel;
use crate::server::{list, text};

const LINES: &str =
    "{\"prompt\": \"Grüße\", \"output_tokens\": 7}\n{\"prompt\": \"two\", \"output_tokens\": 9}\n";

/// Sends the file's prompts, one at a time and in order.
fn send(name: &str, contents: impl AsRef<[u8]>, flags: &str) -> (MockServer, Run) {
    let (mock, model) = (MockServer::sound(), ScriptedModel::new());
    let (file, tokenizer) = (model.write("prompts", contents), model.path());
    let run = mock.load(&format!(
        "--dataset-name {name} --dataset-path {file} --tokenizer {tokenizer} \
         --num-prompts 0 --max-concurrency 1 --disable-shuffle {flags}"
    ));
    (mock, run)
}

#[test]
fn random_prompts_have_their_length_and_prefix_and_a_seed_repeats_them() {
    let model = ScriptedModel::new();
    let prompts = |seed: u64| {
        let mock = MockServer::sound();
        let lengths = "--random-input-len 30 --random-prefix-len 10 --num-prompts 2 --max-concurrency 1";
        mock.load(&format!("{lengths} --tokenizer {} --seed {seed}", model.path())).exits(0);
        list(&mock.asked("prompt")).iter().map(|prompt| text(prompt).to_owned()).collect::<Vec<_>>()
    };
    let sent = prompts(1);
    assert_eq!([sent[0].len(), sent[1].len()], [39, 39]);
    assert!(sent[0][..10] == sent[1][..10] && sent[0] != sent[1], "{sent:?}");
    assert!(sent == prompts(1) && sent != prompts(2));
}

#[test]
fn sharegpt_gives_each_first_turn_and_its_answers_length_within_vllms_bounds() {
    let talk = |turns: &[&str]| json!({"conversations": turns.iter().map(|turn| json!({"from": "human", "value": turn})).collect::<Value>()});
    let file = json!([
        talk(&["Why is it slow?", "Memory.", "Thanks."]),
        talk(&["Nobody answered."]),
        talk(&["Hi", "The question is too short."]),
        talk(&[&"a".repeat(1024), "The question is too long."]),
        talk(&["The answer is too long.", &"a".repeat(2048)]),
        talk(&["And now?", "Arithmetic."]),
    ]);
    let (mock, _) = send("sharegpt", file.to_string(), "");
    assert_eq!(mock.asked("prompt"), json!(["Why is it slow?", "And now?"]));
    assert_eq!(mock.asked("max_tokens"), json!([8, 12]));

    let (mock, run) = send("sharegpt", file.to_string(), "--num-prompts 5 --sharegpt-output-len 2");
    assert_eq!(mock.asked("max_tokens"), json!([2, 2, 2, 2, 2]));
    assert!(run.stderr.contains("repeating the file's 3 prompts"), "{}", run.stderr);
}

#[test]
fn custom_prompts_go_in_the_chat_template_unless_the_server_applies_it() {
    let (mock, _) = send("custom", LINES, "--custom-output-len 5");
    assert_eq!(mock.asked("prompt"), json!(["<s>[user]Grüße|>", "<s>[user]two|>"]));
    assert_eq!(mock.asked("max_tokens"), json!([5, 5]));
    let (mock, _) = send("custom", LINES, "--backend openai-chat");
    assert_eq!(mock.asked("messages")[1], json!([{"role": "user", "content": "two"}]));
}

#[test]
fn a_file_as_windows_or_pandas_saves_it_gives_the_same_prompts() {
    let windows = format!("\u{feff}\r\n{}", LINES.replace('\n', "\r\n \r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let exported = LINES.replace('7', "7.0").replace('9', "\"9\"");
    for contents in [windows.as_bytes(), &utf16, exported.as_bytes()] {
        let (mock, _) = send("custom", contents, "--skip-chat-template --custom-output-len -1");
        assert_eq!(
            (mock.asked("prompt"), mock.asked("max_tokens")),
            (json!(["Grüße", "two"]), json!([7, 9]))
        );
    }
}

#[test]
fn a_file_that_cannot_be_used_is_refused_with_the_place_and_the_fix() {
    let cases: [(_, &[u8], _); 8] = [
        ("custom", b"{\"output_tokens\": 0.5}", ["not a whole number", "line 1"]),
        ("custom", b"", ["has no prompts", "one object a line"]),
        ("custom", b"{\"prompt\": \"a\"}\n{\"text\": \"b\"}", ["missing field `prompt`", "line 2"]),
        ("custom", b"{\"prompt\": \"\"}", ["record 1", "an empty prompt"]),
        ("custom", b"{\"prompt\": \"a\"}", ["no output_tokens", "--custom-output-len"]),
        ("custom", b"{\"prompt\": \"Gr\xfc\xdfe\"}", ["cannot read", "save it as UTF-8"]),
        ("sharegpt", b"[{\"conversations\": [", ["cannot read", "line 1"]),
        ("sharegpt", LINES.as_bytes(), ["none of the 2 records", "conversations"]),
    ];
    for (name, contents, phrases) in cases {
        send(name, contents, "--custom-output-len -1").1.is_refused(&phrases);
    }
}
