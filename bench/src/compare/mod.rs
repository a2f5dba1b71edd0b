//! Two saved results: whether they differ by more than noise, in which ops, and what else changed.

mod noise;
mod ops;
mod report;
mod saved;
mod settings;

use std::path::Path;

use everyarch_backend_api::{Error, ErrorKind, Result};
use serde::Serialize;

use self::noise::{Change, Verdict};
use self::ops::Attribution;
use self::saved::Saved;
use self::settings::Difference;
pub(crate) use self::settings::flatten;

/// The chance that noise alone moves any of a comparison's intervals off the truth.
const FALSE_ALARMS: f64 = 0.05;

/// The findings. Its `Display` is a table, and its fields are described in `docs/reference/file-formats.md`.
#[derive(Serialize)]
pub struct Comparison {
    benchmark: &'static str,
    regression: bool,
    threshold: f64,
    measures: Vec<Row>,
    failed_requests: Option<Failures>,
    steps: Vec<Attribution>,
    differences: Vec<Difference>,
    cautions: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    #[serde(flatten)]
    change: Change,
    verdict: Verdict,
}

#[derive(Serialize)]
struct Failures {
    old: u32,
    new: u32,
    regression: bool,
}

impl Comparison {
    /// `threshold` is the share by which a time must grow to matter, such as 0.05.
    pub fn of(old: &Path, new: &Path, threshold: f64) -> Result<Self> {
        let names = format!("{} and {}", old.display(), new.display());
        let (old, new) = (Saved::read(old)?, Saved::read(new)?);
        let refuse = |why: String, help: &str| {
            Err(Error::new(ErrorKind::Invalid, format!("{names} {why}")).help(help))
        };
        if old.benchmark != new.benchmark {
            let why = format!("come from bench {} and bench {}", old.benchmark, new.benchmark);
            return refuse(why, "compare two results of one benchmark");
        }
        let loads: Vec<_> =
            Difference::between(&old.load, &new.load).iter().map(Difference::to_string).collect();
        if !loads.is_empty() {
            return refuse(
                format!("measure different loads ({})", loads.join("; ")),
                "run both with the same flags",
            );
        }
        let pairs: Vec<_> = (old.measures.iter())
            .filter_map(|before| Some((before, new.measures.iter().find(|after| after.name == before.name)?)))
            .collect();
        let risk = FALSE_ALARMS / pairs.len() as f64;
        let row = |(before, after): (&saved::Measure, &saved::Measure)| {
            let change = before.change_to(after, risk)?;
            let verdict = change.verdict(threshold);
            Some(Row {
                name: before.name.clone(),
                change: if before.is_rate { change.as_rates() } else { change },
                verdict,
            })
        };
        let measures: Vec<_> = pairs.into_iter().filter_map(row).collect();
        let failed_requests =
            old.failed.zip(new.failed).filter(|&counts| counts != (0, 0)).map(|(old, new)| Failures {
                old,
                new,
                regression: noise::more_failures(old, new, FALSE_ALARMS),
            });
        if measures.is_empty() && failed_requests.is_none() {
            return refuse("have no measurement in common".into(), "run both with the same flags");
        }
        let mut cautions = vec![];
        for (result, side) in [(&old, "old"), (&new, "new")] {
            cautions.extend(result.warnings.iter().map(|warning| format!("{side}: {warning}")));
            for saved::Measure { name, .. } in &result.measures {
                if measures.iter().all(|row| row.name != *name) {
                    cautions.push(format!("{side}: {name} has nothing to be compared with."));
                }
            }
        }
        Ok(Self {
            benchmark: old.benchmark,
            regression: measures.iter().any(|row| row.verdict == Verdict::Worse)
                || failed_requests.as_ref().is_some_and(|failed| failed.regression),
            threshold,
            cautions,
            steps: Attribution::between(&old.steps, &new.steps, threshold, FALSE_ALARMS),
            differences: Difference::between(&old.settings, &new.settings),
            measures,
            failed_requests,
        })
    }

    /// Whether the new result is worse, beyond the noise and the threshold.
    pub fn is_regression(&self) -> bool {
        self.regression
    }
}
