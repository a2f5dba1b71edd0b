//! The flags that say which prompts are sent, and when.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use everyarch_bench::serve::{Dataset, DatasetFile};
use everyarch_bench::workloads::{Lengths, Load, Workload};

use crate::bench::tokens;

const MAX_PROMPTS: i64 = 1_000_000;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum DatasetName {
    Random,
    Sharegpt,
    #[value(alias = "jsonl")]
    Custom,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Load", allow_negative_numbers = true)]
pub(super) struct LoadArgs {
    /// Take the defaults from a preset: l20, a100-pair, mi210, a100, 2080ti, 2080ti-27b, 2080ti-moe or mi210-27b
    #[arg(long, value_name = "NAME", value_parser = Workload::named)]
    workload: Option<&'static Workload>,

    /// Requests to send; 0 sends each prompt of a file [default: 1000]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(i64).range(-1..=MAX_PROMPTS))]
    num_prompts: Option<i64>,

    /// Requests per second; inf sends all at once [default: inf]
    #[arg(long, value_name = "RATE", value_parser = positive)]
    request_rate: Option<f64>,

    /// Below 1 is burstier than a Poisson process, and inf is even [default: 1]
    #[arg(long, value_name = "SHAPE", value_parser = positive)]
    burstiness: Option<f64>,

    /// The most requests in flight at once
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=MAX_PROMPTS))]
    max_concurrency: Option<u32>,

    /// The seed for prompts and arrival times
    #[arg(long, default_value_t = 0)]
    pub(super) seed: u64,

    /// Random words, a ShareGPT file, or JSON lines with a prompt each
    #[arg(long, value_name = "NAME", default_value = "random", ignore_case = true)]
    dataset_name: DatasetName,

    /// The file, for sharegpt and custom
    #[arg(long, value_name = "FILE")]
    dataset_path: Option<PathBuf>,

    /// Tokens in each random prompt [default: 1024]
    #[arg(long, visible_alias = "input-len", alias = "random-input", value_name = "TOKENS", value_parser = tokens())]
    random_input_len: Option<usize>,

    /// Tokens to generate for each random prompt [default: 128]
    #[arg(long, alias = "random-output", value_name = "TOKENS", value_parser = tokens())]
    random_output_len: Option<usize>,

    /// Vary both lengths evenly by this fraction, up and down
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = ratios)]
    random_range_ratio: Ratios,

    /// Tokens of a shared prefix before each random prompt
    #[arg(long, value_name = "TOKENS", default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=1 << 24))]
    random_prefix_len: u32,

    /// Tokens to generate, for any data set
    #[arg(long, value_name = "TOKENS", value_parser = tokens())]
    output_len: Option<usize>,

    /// Tokens to generate, in place of each answer's own length
    #[arg(long, value_name = "TOKENS", value_parser = tokens())]
    sharegpt_output_len: Option<usize>,

    /// Tokens to generate; -1 takes each line's output_tokens
    #[arg(long, value_name = "TOKENS", default_value = "256", value_parser = clap::value_parser!(i64).range(-1..=1 << 24))]
    custom_output_len: i64,

    /// Send custom prompts as they are, and not in the model's chat template
    #[arg(long, alias = "custom-skip-chat-template")]
    skip_chat_template: bool,

    /// Take a file's prompts in order
    #[arg(long)]
    disable_shuffle: bool,

    /// Never repeat a file's prompts to reach --num-prompts
    #[arg(long)]
    no_oversample: bool,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&number| number >= 1e-6).ok_or("give a number above 0, or inf")
}

#[derive(Clone, Copy, serde::Deserialize)]
struct Ratios {
    input: f64,
    output: f64,
}

fn ratios(text: &str) -> Result<Ratios, &'static str> {
    let both = text.parse().map(|ratio| Ratios { input: ratio, output: ratio });
    let ratios = both.ok().or_else(|| serde_json::from_str(text).ok());
    ratios.filter(|ratios| [ratios.input, ratios.output].iter().all(|ratio| (0.0..1.0).contains(ratio))).ok_or(
        r#"give a share from 0, for fixed lengths, to below 1; or one for each, as '{"input": 0.5, "output": 0}'"#,
    )
}

impl LoadArgs {
    pub(super) fn dataset(&self) -> anyhow::Result<Dataset> {
        let file = |own_output_len: Option<usize>| {
            let path =
                self.dataset_path.clone().context("this data set is a file\n  help: give --dataset-path")?;
            let (shuffle, oversample) = (!self.disable_shuffle, !self.no_oversample);
            anyhow::Ok(DatasetFile {
                path,
                output_len: self.output_len.or(own_output_len),
                shuffle,
                oversample,
            })
        };
        Ok(match self.dataset_name {
            DatasetName::Random => {
                ensure!(
                    self.dataset_path.is_none(),
                    "random prompts have no use for --dataset-path\n  help: add --dataset-name sharegpt or custom"
                );
                Dataset::Random { prefix_len: self.random_prefix_len as usize }
            }
            DatasetName::Sharegpt => Dataset::ShareGpt(file(self.sharegpt_output_len)?),
            DatasetName::Custom => {
                ensure!(
                    self.custom_output_len != 0,
                    "--custom-output-len is 0\n  help: give at least 1, or -1"
                );
                let file = file(usize::try_from(self.custom_output_len).ok())?;
                Dataset::Custom { file, skip_chat_template: self.skip_chat_template }
            }
        })
    }

    pub(super) fn load(&self) -> anyhow::Result<Load> {
        let usual = Load::new(Lengths::fixed(1024), Lengths::fixed(128), 1000);
        let mut load = self.workload.map_or(usual, |workload| workload.load);
        let lengths = |given: Option<usize>, ratio: f64, usual: Lengths| match given {
            None if ratio == 0.0 => usual,
            _ => Lengths::around(given.unwrap_or(usual.mean() as usize), ratio),
        };
        let Ratios { input, output } = self.random_range_ratio;
        load.input = lengths(self.random_input_len, input, load.input);
        load.output = lengths(self.output_len.or(self.random_output_len), output, load.output);
        load.num_prompts = self.num_prompts.map_or(load.num_prompts, |count| count.max(0) as usize);
        load.request_rate = self.request_rate.or(load.request_rate).filter(|rate| rate.is_finite());
        load.burstiness = self.burstiness.or(load.burstiness);
        load.max_concurrency = self.max_concurrency.map(|most| most as usize).or(load.max_concurrency);
        ensure!(
            load.num_prompts > 0 || self.dataset_name != DatasetName::Random,
            "there are no prompts to send\n  help: give --num-prompts at least 1"
        );
        Ok(load)
    }
}
