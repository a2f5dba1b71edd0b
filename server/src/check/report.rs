//! A finished check, as text, JSON and JUnit XML.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use everyarch_backend_api::conformance::Outcome;
use everyarch_backend_api::{DeviceInfo, Form};
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};
use serde_json::json;

use super::Scale;

/// The version of the `--json` output, which changes only when a field changes its meaning.
const FORMAT_VERSION: u32 = 1;

pub(super) struct Entry<'a> {
    pub(super) name: &'a str,
    pub(super) outcome: Outcome,
    pub(super) time: Duration,
}

pub(super) struct Report<'a> {
    pub(super) device: &'a DeviceInfo,
    pub(super) ranks: usize,
    pub(super) scale: Scale,
    pub(super) entries: Vec<Entry<'a>>,
}

impl Entry<'_> {
    fn status(&self) -> &'static str {
        match self.outcome {
            Outcome::Passed { .. } => "passed",
            Outcome::Mismatch(_) => "mismatch",
            Outcome::Failed(_) => "error",
            Outcome::Skipped(_) | Outcome::Unsupported(_) => "skipped",
        }
    }

    fn error(&self) -> Option<f32> {
        if let Outcome::Passed { error, .. } = self.outcome { Some(error) } else { None }
    }
}

impl Report<'_> {
    fn count(&self, status: &str) -> usize {
        self.entries.iter().filter(|entry| entry.status() == status).count()
    }

    /// Only what the device refuses to serve may go unchecked, and a run with no pass has shown nothing.
    fn verdict(&self) -> &'static str {
        let any = |is: fn(&Outcome) -> bool| self.entries.iter().any(|entry| is(&entry.outcome));
        if any(Outcome::is_failure) {
            "FAILED"
        } else if self.count("passed") == 0 || any(|outcome| matches!(outcome, Outcome::Skipped(_))) {
            "INCOMPLETE"
        } else {
            "ok"
        }
    }

    pub(super) fn passed(&self) -> bool {
        self.verdict() == "ok"
    }

    /// Launches in the cases that passed, by op, form and kernel.
    fn kernels(&self) -> BTreeMap<(&str, &str, &str), u64> {
        let mut launches = BTreeMap::new();
        for entry in &self.entries {
            let Outcome::Passed { kernels, .. } = &entry.outcome else { continue };
            for used in kernels {
                let form = if used.form == Form::Tuned { "tuned" } else { "plain" };
                *launches.entry((used.op.name(), form, used.kernel.as_str())).or_default() += used.launches;
            }
        }
        launches
    }

    /// Each way in which values travelled between ranks, in the cases that passed.
    fn collectives(&self) -> BTreeSet<&str> {
        let routes = self.entries.iter().filter_map(|entry| match &entry.outcome {
            Outcome::Passed { collectives, .. } => collectives.as_deref(),
            _ => None,
        });
        routes.collect()
    }

    pub(super) fn json(&self) -> serde_json::Value {
        let case = |entry: &Entry<'_>| {
            json!({
                "name": entry.name,
                "status": entry.status(),
                "share_of_tolerance": entry.error(),
                "detail": entry.error().is_none().then(|| entry.outcome.to_string()),
                "seconds": entry.time.as_secs_f64(),
            })
        };
        let kernel = |((op, form, kernel), launches)| json!({"op": op, "form": form, "kernel": kernel, "launches": launches});
        json!({
            "version": FORMAT_VERSION,
            "everyarch": env!("CARGO_PKG_VERSION"),
            "device": {"backend": self.device.backend, "name": self.device.name, "detail": self.device.detail},
            "tensor_parallel_size": self.ranks,
            "collectives": self.collectives(),
            "scale": self.scale,
            "ok": self.passed(),
            "passed": self.count("passed"),
            "mismatches": self.count("mismatch"),
            "errors": self.count("error"),
            "skipped": self.count("skipped"),
            "kernels": self.kernels().into_iter().map(kernel).collect::<Vec<_>>(),
            "cases": self.entries.iter().map(case).collect::<Vec<_>>(),
        })
    }

    pub(super) fn junit(&self) -> quick_junit::Report {
        let mut suite = TestSuite::new(format!("{} ({})", self.device.name, self.device.backend));
        suite.add_property(("detail", self.device.detail.as_str()));
        suite.add_property(("tensor_parallel_size", self.ranks.to_string().as_str()));
        suite.add_property(("everyarch", env!("CARGO_PKG_VERSION")));
        for Entry { name, outcome, time } in &self.entries {
            let mut status = match outcome {
                Outcome::Passed { .. } => TestCaseStatus::success(),
                Outcome::Mismatch(_) => TestCaseStatus::non_success(NonSuccessKind::Failure),
                Outcome::Failed(_) => TestCaseStatus::non_success(NonSuccessKind::Error),
                Outcome::Skipped(_) | Outcome::Unsupported(_) => TestCaseStatus::skipped(),
            };
            status.set_message(outcome.to_string());
            let mut case = TestCase::new(*name, status);
            case.set_classname(name.split('/').next().unwrap_or(name)).set_time(*time);
            suite.add_test_case(case);
        }
        let mut report = quick_junit::Report::new("everyarch check");
        report.add_test_suite(suite);
        report
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} ({}, {})", self.device.name, self.device.backend, self.device.detail)?;
        for ((op, form, kernel), launches) in self.kernels() {
            writeln!(f, "  {op:<12} {form} {kernel:<42} {launches:>7} launches")?;
        }
        for route in self.collectives() {
            writeln!(f, "  {} ranks: {route}", self.ranks)?;
        }
        let mut skips = BTreeMap::<_, Vec<_>>::new();
        for Entry { name, outcome, .. } in &self.entries {
            match outcome {
                Outcome::Passed { .. } => {}
                Outcome::Skipped(_) | Outcome::Unsupported(_) => {
                    skips.entry(outcome.to_string()).or_default().push(name)
                }
                _ => writeln!(f, "{name}: {outcome}")?,
            }
        }
        for (reason, names) in skips {
            match names[..] {
                [name] => writeln!(f, "{name}: {reason}")?,
                _ => writeln!(f, "{} and {} more: {reason}", names[0], names.len() - 1)?,
            }
        }
        let [passed, mismatches, errors, skipped] =
            ["passed", "mismatch", "error", "skipped"].map(|s| self.count(s));
        let verdict = self.verdict();
        write!(
            f,
            "{verdict}: {passed} passed, {mismatches} mismatched, {errors} in error, {skipped} skipped"
        )?;
        match self.entries.iter().filter_map(Entry::error).reduce(f32::max) {
            Some(worst) => write!(f, "; the worst pass is at {:.0}% of its tolerance", worst * 100.0),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use everyarch_backend_api::{Capabilities, Error, ErrorKind};

    use super::*;

    fn with_report<T>(outcomes: Vec<Outcome>, look: impl FnOnce(&Report<'_>) -> T) -> T {
        let device = DeviceInfo {
            backend: "cuda",
            name: "Card".into(),
            detail: "sm_80".into(),
            dtypes: &[],
            capabilities: Capabilities::NATIVE_GPU,
        };
        let entry = |outcome| Entry { name: "linear/f16/case", outcome, time: Duration::ZERO };
        look(&Report {
            device: &device,
            ranks: 1,
            scale: Scale::Tiny,
            entries: outcomes.into_iter().map(entry).collect(),
        })
    }

    #[test]
    fn a_run_passes_only_if_it_checked_all_that_the_device_would_serve() {
        let pass = || Outcome::Passed { error: 0.5, kernels: vec![], collectives: None };
        let skip = || Outcome::Skipped("no room".into());
        let passes = |outcomes| with_report(outcomes, |report| report.passed());
        let refusal = || Outcome::Unsupported("no int4".into());
        assert!(passes(vec![pass(), refusal()]));
        assert!(!passes(vec![refusal()]));
        assert!(!passes(vec![pass(), skip()]));
        let summary = with_report(vec![pass(), skip()], |report| report.to_string());
        assert!(summary.contains("INCOMPLETE: 1 passed, 0 mismatched, 0 in error, 1 skipped"), "{summary}");
        assert!(!passes(vec![pass(), Outcome::Mismatch("wrong".into())]));
        assert!(!passes(vec![pass(), Outcome::Failed(Error::new(ErrorKind::Device, "lost"))]));
    }

    #[test]
    fn every_format_says_what_differed() {
        with_report(vec![Outcome::Mismatch("1 < 2".into())], |report| {
            assert!(
                report
                    .to_string()
                    .contains("linear/f16/case: mismatch: 1 < 2\nFAILED: 0 passed, 1 mismatched")
            );
            assert_eq!(report.json()["cases"][0]["detail"], "mismatch: 1 < 2");
            assert_eq!(report.json()["ok"], false);
            let xml = report.junit().to_string().unwrap();
            assert!(xml.contains(r#"<failure message="mismatch: 1 &lt; 2""#), "{xml}");
        });
    }
}
