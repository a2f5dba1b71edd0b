//! A few milliseconds of cases for each family of tuned kernels that a program would launch.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Mutex, PoisonError};

use super::{Case, Outcome, cases};
use crate::{Backend, DType, Error, ErrorKind, Form, KvFormat, Op, Program, Result, Settings, WeightKind};

/// An op whose tuned form failed a case that its plain form passes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The op's [`name`](crate::Op::name): `Linear` or `Attention`.
    pub op: &'static str,
    /// What went wrong, as a sentence.
    pub detail: String,
}

/// What decides which tuned kernels an op may launch, whatever the step.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Family {
    /// `bits` is that of a quantised weight.
    Linear {
        bits: Option<usize>,
    },
    Attention {
        head_size: usize,
        format: KvFormat,
        windowed: bool,
        invariant: bool,
    },
}

impl Family {
    fn of(op: &Op, program: &Program, invariant: bool) -> Option<Self> {
        match *op {
            Op::Linear { weight, .. } => Some(match program.weight(weight).kind {
                WeightKind::Quantised(packing) => Self::Linear { bits: Some(packing.bits) },
                _ => Self::Linear { bits: None },
            }),
            Op::Attention { kv, .. } => {
                let group = program.kv_group(kv);
                let (head_size, format, windowed) = (group.head_size, group.format, group.window.is_some());
                Some(Self::Attention { head_size, format, windowed, invariant })
            }
            _ => None,
        }
    }

    /// What is wrong with the tuned form, if anything. It is an error if the plain form is no way out, or
    /// if a case cannot be tried.
    fn failure(self, op: &str, backend: &dyn Backend, dtype: DType) -> Result<Option<String>> {
        let device = &backend.info().name;
        let run = |case: &Case, form| {
            let untried = |kind, reason| {
                let name = &case.name;
                Error::new(kind, format!("the {op} kernel cannot be tested on {device} ({name}: {reason})"))
            };
            match case.run(backend, Settings { graphs: false, form, ..Settings::default() }) {
                Outcome::Passed { .. } => Ok(None),
                Outcome::Mismatch(how) => {
                    Ok(Some(("disagrees with the CPU", Error::new(ErrorKind::Device, how))))
                }
                Outcome::Failed(error) => Ok(Some(("cannot run", error))),
                Outcome::Skipped(reason) => Err(untried(ErrorKind::OutOfMemory, reason)
                    .help("free some of its memory, or use another --device")),
                Outcome::Unsupported(reason) => {
                    Err(untried(ErrorKind::Unsupported, reason).help("use another --device"))
                }
            }
        };
        let cases = cases::self_test(dtype, self);
        let failed = |case| Some((case, run(case, Form::Tuned).transpose()?));
        let Some((case, failure)) = cases.iter().find_map(failed) else { return Ok(None) };
        let (verb, tuned) = failure?;
        let detail = format!("the tuned {op} kernel {verb} on {device} ({}: {})", case.name, tuned.message);
        let Some((_, Error { kind, message: how, help })) = run(case, Form::Plain)? else {
            return Ok(Some(detail));
        };
        let help =
            help.unwrap_or("run `everyarch check` and report its output, or use another --device".into());
        Err(Error::new(kind, format!("{detail}, and its plain form fails too ({how})")).help(help))
    }
}

/// What one device has shown so far. Each family of kernels is tried once.
#[derive(Default)]
pub struct SelfTests(Mutex<HashMap<(DType, Family), Option<String>>>);

impl SelfTests {
    /// The ops of `program` whose tuned form is wrong, each at most once, in the batch-invariant setting
    /// or out of it. `untested` is the device, and must not itself call this to prepare. It is an error if
    /// an op is wrong in both forms, or cannot be tested.
    pub fn faults(&self, untested: &dyn Backend, program: &Program, invariant: bool) -> Result<Vec<Fault>> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (dtype, mut faults) = (program.dtype(), Vec::<Fault>::new());
        for op in program.ops() {
            let Some(family) = Family::of(op, program, invariant) else { continue };
            if faults.iter().all(|fault| fault.op != op.name()) {
                let failure = match known.entry((dtype, family)) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => entry.insert(family.failure(op.name(), untested, dtype)?),
                };
                faults.extend(failure.clone().map(|detail| Fault { op: op.name(), detail }));
            }
        }
        Ok(faults)
    }
}
