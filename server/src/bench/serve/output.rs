//! The flags that say what is reported, and the files that they ask for.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use everyarch_bench::serve::{Latency, Report};
use serde_json::{Map, Value};

use super::pair;
use crate::bench::compare::percent;

#[derive(clap::Args)]
#[command(next_help_heading = "Results")]
pub(super) struct OutputArgs {
    /// The latencies to print, of ttft, tpot, itl and e2el
    #[arg(long, value_name = "NAMES", value_delimiter = ',', default_value = "ttft,tpot,itl")]
    pub(super) percentile_metrics: Vec<Latency>,

    /// Their percentiles to print
    #[arg(long, value_name = "PERCENTS", value_delimiter = ',', default_value = "99", value_parser = percent)]
    pub(super) metric_percentiles: Vec<f64>,

    /// Report goodput under these SLOs in milliseconds, such as ttft:500 tpot:50
    #[arg(long, value_name = "NAME:MS", num_args = 1.., value_parser = bound)]
    pub(super) goodput: Vec<(Latency, f64)>,

    /// Write a self-contained HTML report with each request's timeline
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,

    /// Save the result as JSON, which bench compare reads
    #[arg(long)]
    save_result: bool,

    /// Save each request's times, text and error too
    #[arg(long)]
    save_detailed: bool,

    /// Add the result to the file, as one line
    #[arg(long)]
    append_result: bool,

    /// The folder to save it in
    #[arg(long, value_name = "FOLDER")]
    result_dir: Option<PathBuf>,

    /// Its name [default: LABEL-RATEqps-MODEL-DATE.json]
    #[arg(long, value_name = "FILE")]
    result_filename: Option<PathBuf>,

    /// The start of its name [default: the backend]
    #[arg(long)]
    label: Option<String>,

    /// Notes to save with it, which bench compare shows if they differ
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., value_parser = pair)]
    metadata: Vec<(String, String)>,
}

fn bound(text: &str) -> Result<(Latency, f64), &'static str> {
    let (name, ms) = text.split_once(':').ok_or("give a metric and milliseconds, such as ttft:500")?;
    Ok((name.parse()?, ms.parse().ok().filter(|&ms| ms >= 0.0).ok_or("give milliseconds, such as ttft:500")?))
}

impl OutputArgs {
    /// Where the result goes, if any flag asks for it.
    fn result_path(&self, usual_name: &str) -> Option<PathBuf> {
        let is_placed = self.result_dir.is_some() || self.result_filename.is_some();
        let name = self.result_filename.as_deref().unwrap_or(Path::new(usual_name));
        (self.save_result || self.save_detailed || self.append_result || is_placed)
            .then(|| self.result_dir.clone().unwrap_or_default().join(name))
    }

    /// Finds a file that cannot be written before the run, which may take hours.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let trial = format!("everyarch-{}.json", std::process::id());
        for path in self.result_path(&trial).iter().chain(&self.report) {
            everyarch_atomic_file::check(path).map_err(unwritable(path))?;
        }
        Ok(())
    }

    pub(super) fn save(&self, report: &Report, backend: &str) -> anyhow::Result<()> {
        if let Some(path) = self.result_path(&report.file_name(self.label.as_deref().unwrap_or(backend))) {
            let mut result = report.to_json(self.save_detailed);
            result.insert("backend".into(), backend.into());
            result.insert("label".into(), self.label.clone().into());
            let mut notes: Map<_, _> =
                self.metadata.iter().map(|(key, value)| (key.clone(), value.as_str().into())).collect();
            report.secrets().remove_from(&mut notes);
            for (key, _) in self.metadata.iter().filter(|(key, _)| !notes.contains_key(key)) {
                tracing::warn!("--metadata {key:?} is named like a secret, so it is not saved");
            }
            result.insert("metadata".into(), notes.clone().into());
            // vLLM puts each note among the results, where scripts look for it.
            for (key, value) in notes {
                result.entry(key).or_insert(value);
            }
            let result = Value::Object(result);
            let is_one_line = self.append_result || self.save_detailed;
            let text = if is_one_line { format!("{result}\n") } else { format!("{result:#}\n") };
            let save =
                if self.append_result { everyarch_atomic_file::append } else { everyarch_atomic_file::write };
            save(&path, text.as_bytes()).map_err(unwritable(&path))?;
            tracing::info!("saved the result as {}", path.display());
        }
        if let Some(path) = &self.report {
            everyarch_atomic_file::write(path, report.to_html()?.as_bytes()).map_err(unwritable(path))?;
            tracing::info!("saved the report as {}", path.display());
        }
        Ok(())
    }
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> anyhow::Error {
    move |error| {
        anyhow!(
            "cannot write {}: {error}\n  help: name a file in a folder of yours that has room",
            path.display()
        )
    }
}
