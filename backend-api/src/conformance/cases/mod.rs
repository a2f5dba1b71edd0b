//! The cases: a module for each op, and then whole programs.

mod collectives;
mod formats;
mod model;
mod runner;

use std::collections::HashSet;

use super::trial::{Check, Trial};
use super::{Case, Scale};
use crate::{DType, Form, Op, Program, Rope, ops};

/// What the suite knows of an op.
pub(super) trait Cases {
    /// Adds its cases.
    fn add(list: &mut List)
    where
        Self: Sized;

    /// The form that a backend must offer for this shape, if the op has two.
    fn form_due(&self, _program: &Program) -> Option<Form> {
        None
    }

    /// Adds a few milliseconds of cases for the tuned kernels that it may launch, whatever the step. Ops that
    /// launch the same ones must add cases of the same names.
    fn add_self_test(&self, _list: &mut List, _program: &Program, _invariant: bool) {}
}

macro_rules! declare_cases {
    ($($module:ident: $name:ident,)*) => {
        $(mod $module;)*

        pub(super) fn of(op: &Op) -> &dyn Cases {
            match op {
                $(Op::$name(op) => op,)*
            }
        }

        fn add_ops(list: &mut List) {
            $(ops::$name::add(list);)*
        }
    };
}

crate::for_each_op!(declare_cases);

/// The cases of one format, as they are collected.
pub(super) struct List {
    dtype: DType,
    /// Whether they are those for several ranks.
    sharded: bool,
    scale: Scale,
    cases: Vec<Case>,
    /// Those of every scale.
    names: HashSet<String>,
}

/// The setting that a case turns on.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    AsGiven,
    Plain,
    Invariant,
    Eager,
    NoCustomSums,
}

impl List {
    fn collect(dtype: DType, scale: Scale, add: impl FnOnce(&mut Self)) -> Vec<Case> {
        let mut list = Self { dtype, sharded: false, scale, cases: vec![], names: HashSet::new() };
        add(&mut list);
        list.cases
    }

    /// Adds a case to `scale` and those above it. Filters and reports know it only by its name.
    fn add(
        &mut self,
        scale: Scale,
        topic: &str,
        mode: Mode,
        detail: &str,
        body: impl Fn(&mut Trial<'_>) -> Check + Send + Sync + 'static,
    ) {
        let format = match self.dtype {
            DType::F16 => "f16",
            DType::BF16 => "bf16",
            DType::F32 => "f32",
        };
        let prefix = match mode {
            Mode::AsGiven => "",
            Mode::Plain => "plain-",
            Mode::Invariant => "invariant-",
            Mode::Eager => "eager-",
            Mode::NoCustomSums => "no-custom-",
        };
        let name = format!("{topic}/{format}/{prefix}{detail}");
        assert!(self.names.insert(name.clone()), "two conformance cases are named {name}");
        if scale > self.scale {
            return;
        }
        let body = Box::new(move |trial: &mut Trial<'_>| {
            match mode {
                Mode::AsGiven => {}
                Mode::Plain => trial.settings.form = Form::Plain,
                Mode::Invariant => trial.settings.batch_invariant = true,
                Mode::Eager => trial.settings.graphs = false,
                Mode::NoCustomSums => trial.settings.custom_all_reduce = false,
            }
            body(trial)
        });
        self.cases.push(Case { name, dtype: self.dtype, body });
    }
}

/// Llama's rotation.
fn rope(head_size: usize) -> Rope {
    Rope::new((0..head_size / 2).map(|pair| 1e4f32.powf(-2.0 * pair as f32 / head_size as f32)).collect())
}

/// The step between compared results that keeps the reference's `work` near `budget`. It is odd, so
/// that the sample visits every place in a tile.
fn stride(work: usize, budget: usize) -> usize {
    (work / budget) | 1
}

/// Ops come first, since their faults explain those of the later cases.
pub(super) fn all(dtype: DType, scale: Scale) -> Vec<Case> {
    List::collect(dtype, scale, |list| {
        add_ops(list);
        runner::add(list);
        model::add(list);
    })
}

pub(super) fn of_ranks(dtype: DType, scale: Scale) -> Vec<Case> {
    List::collect(dtype, scale, |list| {
        list.sharded = true;
        // Gathers come first, because the sums are read through one.
        ops::AllGather::add(list);
        ops::AllReduce::add(list);
        model::add_sharded(list);
    })
}

pub(super) fn self_test(op: &Op, program: &Program, invariant: bool) -> Vec<Case> {
    List::collect(program.dtype(), Scale::Tiny, |list| of(op).add_self_test(list, program, invariant))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "two conformance cases are named norm/f16/twin")]
    fn a_second_case_of_one_name_is_refused_at_any_scale() {
        List::collect(DType::F16, Scale::Tiny, |list| {
            for scale in [Scale::Tiny, Scale::Card] {
                list.add(scale, "norm", Mode::AsGiven, "twin", |_| Ok(()));
            }
        });
    }
}
