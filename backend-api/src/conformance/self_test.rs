//! A few milliseconds of cases for the tuned kernels that a program would launch.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Mutex, PoisonError};

use super::{Case, Outcome, cases};
use crate::{Backend, Error, ErrorKind, Form, OpKind, Program, Result, Settings};

/// An op whose tuned form failed a case that its plain form passes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The op.
    pub op: OpKind,
    /// What went wrong, as a sentence.
    pub detail: String,
}

/// What is wrong with the tuned form, if anything. It is an error if the plain form is no way out, or
/// if the case cannot be tried.
fn failure(op: OpKind, case: &Case, backend: &dyn Backend) -> Result<Option<String>> {
    let device = &backend.info().name;
    let run = |form| {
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
    let Some((verb, tuned)) = run(Form::Tuned)? else { return Ok(None) };
    let detail = format!("the tuned {op} kernel {verb} on {device} ({}: {})", case.name, tuned.message);
    let Some((_, Error { kind, message: how, help })) = run(Form::Plain)? else {
        return Ok(Some(detail));
    };
    let help = help.unwrap_or("run `everyarch check` and report its output, or use another --device".into());
    Err(Error::new(kind, format!("{detail}, and its plain form fails too ({how})")).help(help))
}

/// What one device has shown so far. Each case is tried once.
#[derive(Default)]
pub struct SelfTests(Mutex<HashMap<String, Option<String>>>);

impl SelfTests {
    /// The ops of `program` whose tuned form is wrong, each at most once, in the batch-invariant setting
    /// or out of it. `untested` is the device, and must not itself call this to prepare. It is an error if
    /// an op is wrong in both forms, or cannot be tested.
    pub fn faults(&self, untested: &dyn Backend, program: &Program, invariant: bool) -> Result<Vec<Fault>> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut faults = Vec::<Fault>::new();
        for op in program.ops() {
            for case in cases::self_test(op, program, invariant) {
                if faults.iter().all(|fault| fault.op != op.kind()) {
                    let failure = match known.entry(case.name.clone()) {
                        Entry::Occupied(entry) => entry.into_mut(),
                        Entry::Vacant(entry) => entry.insert(failure(op.kind(), &case, untested)?),
                    };
                    faults.extend(failure.clone().map(|detail| Fault { op: op.kind(), detail }));
                }
            }
        }
        Ok(faults)
    }
}
