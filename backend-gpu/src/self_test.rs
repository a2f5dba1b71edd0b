//! Tries the tuned kernels on the card before they serve, and gives up any that is wrong.

use everyarch_backend_api::{Backend, Form, Program, Result, conformance};

use crate::attention_plan::AttentionPlanner;
use crate::kernels::Modules;

/// The form of each op that has two.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Forms {
    pub(crate) linear: Form,
    pub(crate) attention: Form,
}

impl Forms {
    pub(crate) fn both(form: Form) -> Self {
        Self { linear: form, attention: form }
    }
}

/// What the card has shown so far.
#[derive(Default)]
pub(crate) struct SelfTests(conformance::SelfTests);

impl SelfTests {
    /// The forms that passed in every variant that `program` uses. `untested` runs whatever it is asked to.
    pub(crate) fn trusted_forms(
        &self,
        untested: &dyn Backend,
        modules: &Modules,
        program: &Program,
        invariant: bool,
    ) -> Result<Forms> {
        for group in program.kv_groups() {
            if AttentionPlanner::find(modules, "decode", program.dtype(), group, invariant).is_none() {
                tracing::warn!(
                    "heads of size {} have no tuned attention kernel, so the much slower plain form will serve",
                    group.key_size
                );
            }
        }
        let mut forms = Forms::both(Form::Tuned);
        for fault in self.0.faults(untested, program, invariant)? {
            tracing::warn!(
                "SELF-TEST FAILED: {}, so its plain form will serve, which is right but much slower\n  \
                 help: run `everyarch check`, and report its output with the card and driver version",
                fault.detail,
            );
            *if fault.op == everyarch_backend_api::OpKind::Linear {
                &mut forms.linear
            } else {
                &mut forms.attention
            } = Form::Plain;
        }
        Ok(forms)
    }
}
