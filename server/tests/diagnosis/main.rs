//! `plan`, `bench latency`, the status line and profiles, as a user meets them. No test holds a time to a
//! figure. The stand-in drivers come from `cargo build --release --workspace`.

mod latency;
mod plan;
mod profile;
mod server;
mod status;

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

/// A folder with the config of a Llama, in which commands run. `.` names the model.
struct ModelFolder {
    folder: TempDir,
    /// For `ci/emulate`, or empty for a host whose GPUs are hidden.
    cards: &'static str,
    variables: &'static [(&'static str, &'static str)],
}

impl ModelFolder {
    fn new(hidden: usize, context: usize) -> Self {
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16",
            "num_hidden_layers": 2, "hidden_size": hidden, "intermediate_size": 2 * hidden,
            "num_attention_heads": hidden / 128, "vocab_size": 256, "max_position_embeddings": context,
        });
        let model = Self { folder: tempfile::tempdir().unwrap(), cards: "", variables: &[] };
        model.write("config.json", &config.to_string());
        model
    }

    fn small() -> Self {
        Self::new(256, 512)
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        const VISIBILITY: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
        let binary = env!("CARGO_BIN_EXE_everyarch");
        let mut command = Command::new(binary);
        command.envs(VISIBILITY.map(|name| (name, "-1")));
        if !self.cards.is_empty() {
            command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/emulate"));
            command.args([self.cards, "--", binary]);
            VISIBILITY.iter().for_each(|name| _ = command.env_remove(name));
        }
        command
            .env("VK_ICD_FILENAMES", "/dev/null")
            .env("HF_HUB_OFFLINE", "1")
            .envs(self.variables.iter().copied());
        command.args(line.split_whitespace()).current_dir(&self.folder);
        command
    }

    #[track_caller]
    fn text(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, line: &str, phrases: &[&str]) {
        let output = self.command(line).output().unwrap();
        assert!(
            matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(),
            "{line}: {output:?}"
        );
        assert_says(&String::from_utf8_lossy(&output.stderr), phrases);
    }
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

#[track_caller]
fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[track_caller]
fn assert_near(value: &Value, wanted: f64, share: f64) {
    assert!((number(value) / wanted - 1.0).abs() <= share, "{value} is not within {share} of {wanted}");
}

/// The member of a list that has this value under `key`.
#[track_caller]
fn find<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|member| member[key] == value);
    found.unwrap_or_else(|| panic!("no {value} in {list}"))
}
