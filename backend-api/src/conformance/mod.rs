//! One suite for every backend: each op, and small whole models, against a plain reference that is
//! written from this crate's documentation.
//!
//! A backend's test is `assert_eq!(failures(&backend, Scale::Tiny, None), [""; 0])`, and
//! `everyarch check` runs the same [`cases_for`] on a user's device.

mod cases;
mod data;
mod ranks;
mod sampler;
mod schedule;
mod self_test;
#[cfg(test)]
mod tests;
mod tolerance;
mod trial;

use std::fmt;

pub use self::self_test::{Fault, SelfTests};
use self::trial::{Check, Trial};
use crate::{Backend, DType, Error, KernelUse, Settings};

/// How much to run. Each scale includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scale {
    /// Every op and kernel variant once, on shapes that an emulator can afford.
    Tiny,
    /// Every variant with each epilogue, group size and head size.
    Full,
    /// The layer shapes of real models too, comparing a sample that touches every row and column.
    Card,
}

/// How a case ended.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// The device agreed with the reference, in the form that was asked for.
    Passed {
        /// The largest error, as a share of the tolerance: 0 is exact, and 1 the most that passes.
        error: f32,
        /// The kernels that ran, of the ops that have two forms.
        kernels: Vec<KernelUse>,
        /// How values travelled between ranks, if there were several.
        collectives: Option<String>,
    },
    /// The device ran, and this is what differed.
    Mismatch(String),
    /// The backend returned an error.
    Failed(Error),
    /// The device lacks the memory for the case, so what it covers could serve unchecked.
    Skipped(String),
    /// The device lacks the case's format. It refuses such a model too.
    Unsupported(String),
}

impl Outcome {
    /// Whether the backend is at fault.
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Mismatch(_) | Self::Failed(_))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed { error, .. } => write!(f, "passed at {:.0}% of the tolerance", error * 100.0),
            Self::Mismatch(difference) => write!(f, "mismatch: {difference}"),
            Self::Failed(error) => write!(f, "error: {error}"),
            Self::Skipped(reason) | Self::Unsupported(reason) => write!(f, "skipped: {reason}"),
        }
    }
}

/// One program, some steps, and what they must give.
pub struct Case {
    name: String,
    dtype: DType,
    body: Box<dyn Fn(&mut Trial<'_>) -> Check + Send + Sync>,
}

impl Case {
    /// `topic/format/detail`, such as `linear/bf16/gated-17x96x200`. A product's shape is given as
    /// rows x outputs x inputs.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the name contains any of a filter's comma-separated parts, in either letter case.
    pub fn matches(&self, filter: &str) -> bool {
        let filter = filter.to_ascii_lowercase();
        filter.split(',').map(str::trim).any(|part| !part.is_empty() && self.name.contains(part))
    }

    /// Runs the case. Those about one setting (`plain`, `invariant`, `eager`) turn it on themselves.
    pub fn run(&self, backend: &dyn Backend, settings: Settings) -> Outcome {
        Trial::conduct(backend, self.dtype, settings, &self.body)
    }
}

/// Every case of a scale for one device, in each of `dtypes`.
pub fn cases(dtypes: &[DType], scale: Scale) -> Vec<Case> {
    dtypes.iter().flat_map(|&dtype| cases::all(dtype, scale)).collect()
}

/// Every case of a scale in the backend's formats: [`cases`], or with several ranks, those about
/// collectives and sharded models.
pub fn cases_for(backend: &dyn Backend, scale: Scale) -> Vec<Case> {
    let dtypes = backend.info().dtypes;
    match backend.ranks() {
        1 => cases(dtypes, scale),
        _ => dtypes.iter().flat_map(|&dtype| cases::of_ranks(dtype, scale)).collect(),
    }
}

/// Runs a scale in each of the backend's formats, for a test. Prints a line for each case to
/// standard error, and returns one for each that did not pass, skipped ones too. A filter that
/// [matches](Case::matches) nothing is a failure, and an empty one is no filter.
pub fn failures(backend: &dyn Backend, scale: Scale, filter: Option<&str>) -> Vec<String> {
    let mut cases = cases_for(backend, scale);
    if let Some(filter) = filter.filter(|filter| !filter.is_empty()) {
        cases.retain(|case| case.matches(filter));
    }
    if cases.is_empty() {
        return vec![format!("no case matches {:?}", filter.unwrap_or_default())];
    }
    let run = |case: &Case| {
        let start = std::time::Instant::now();
        let outcome = case.run(backend, Settings::default());
        let line = format!("{}: {outcome}", case.name);
        eprintln!("{line} ({:.2} s)", start.elapsed().as_secs_f32());
        (!matches!(outcome, Outcome::Passed { .. })).then_some(line)
    };
    cases.iter().filter_map(run).collect()
}
