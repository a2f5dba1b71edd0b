//! The coarse ops that programs are made of. Each describes itself in one file: its operands, its shape
//! rules, its cost, its plain reference and the builder's methods that make it.
//!
//! Sums are kept in f32 throughout.

use std::fmt;

use crate::reference::Machine;
use crate::{Cost, Program, Shape, Step, Value, WeightId, WeightKind, Work};

/// Calls a macro with every op, as `module: Type,`.
///
/// This is the only list of them. Each backend, and the conformance suite, declares its modules from it, so
/// after one more line here the compiler names every file that the new op lacks.
#[macro_export]
macro_rules! for_each_op {
    ($then:ident) => {
        $then! {
            embed: Embed,
            add_rms_norm: AddRmsNorm,
            group_rms_norm: GroupRmsNorm,
            multiply: Multiply,
            gather_rows: GatherRows,
            gather_columns: GatherColumns,
            linear: Linear,
            rope_store_kv: RopeStoreKv,
            attention: Attention,
            delta_rule: DeltaRule,
            experts: Experts,
            all_reduce: AllReduce,
            all_gather: AllGather,
            sample: Sample,
        }
    };
}

macro_rules! define_ops {
    ($($module:ident: $name:ident,)*) => {
        $(mod $module;)*
        $(pub use self::$module::*;)*

        /// One coarse operation.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Op {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name),)*
        }

        /// An [`Op`] without its operands.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum OpKind {
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name,)*
        }

        impl OpKind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The type's name, for reports.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                }
            }
        }

        impl Op {
            /// Which op it is.
            pub fn kind(&self) -> OpKind {
                match self {
                    $(Self::$name(_) => OpKind::$name,)*
                }
            }

            pub(crate) fn definition(&self) -> &dyn Definition {
                match self {
                    $(Self::$name(op) => op,)*
                }
            }
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })*
    };
}

for_each_op!(define_ops);

impl fmt::Display for OpKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What an op does with a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Reads it.
    Read,
    /// Makes it.
    Write,
    /// Changes it in place, so that later readers see the change.
    Update,
}

impl Op {
    /// The values that it touches. The last is its result.
    pub fn operands(&self) -> Vec<(Value, Access)> {
        self.definition().operands()
    }

    /// The value that it makes or changes. A step in which that has no rows need not run the op.
    pub fn result(&self) -> Value {
        self.operands().last().expect("an op has operands").0
    }

    /// The weights that it reads.
    pub fn weights(&self) -> Vec<WeightId> {
        self.definition().weights()
    }

    /// Whether every rank must run it at once.
    pub fn is_collective(&self) -> bool {
        self.definition().contribution().is_some()
    }

    /// The least that it must do in a step that holds `work`.
    pub fn cost(&self, program: &Program, work: &Work) -> Cost {
        match work.rows(program.shape(self.result()).rows) {
            0 => Cost::default(),
            _ => self.definition().cost(program, work),
        }
    }

    /// Its name and shape, which are the same in layers that are alike.
    pub fn label(&self, program: &Program) -> String {
        match self.definition().detail(program) {
            Some(detail) => format!("{} {detail}", self.kind()),
            None => self.kind().to_string(),
        }
    }
}

/// What is wrong with an op, if anything.
pub(crate) type Check = Result<(), String>;

/// All that this crate needs to know of an op.
pub(crate) trait Definition {
    /// As [`Op::operands`].
    fn operands(&self) -> Vec<(Value, Access)>;

    /// As [`Op::weights`].
    fn weights(&self) -> Vec<WeightId> {
        vec![]
    }

    /// What a collective gives to the other ranks.
    fn contribution(&self) -> Option<Value> {
        None
    }

    /// Checks the shapes of its operands and weights.
    fn check(&self, program: &Program) -> Check;

    /// As [`Op::cost`]. Most ops move each operand once, and do nothing for a matrix unit.
    fn cost(&self, program: &Program, work: &Work) -> Cost {
        moving(&self.operands(), program, work)
    }

    /// What its [label](Op::label) says after its name.
    fn detail(&self, _program: &Program) -> Option<String> {
        None
    }

    /// What it means, in the plainest code: f32 values, f64 sums, and no rounding in between.
    fn reference(&self, machine: &mut Machine, step: &Step);
}

/// The cost of reading and writing `operands` once each.
fn moving(operands: &[(Value, Access)], program: &Program, work: &Work) -> Cost {
    let passes = |access| if access == Access::Update { 2.0 } else { 1.0 };
    let bytes = operands.iter().map(|&(value, access)| passes(access) * program.bytes(value, work));
    Cost { value_bytes: bytes.sum(), ..Cost::default() }
}

pub(crate) fn require(holds: bool, fault: impl FnOnce() -> String) -> Check {
    if holds { Ok(()) } else { Err(fault()) }
}

fn require_shape(program: &Program, value: Value, wanted: Shape) -> Check {
    let found = program.shape(value);
    require(found == wanted, || format!("expected {wanted:?}, found {found:?}"))
}

fn require_vector(program: &Program, id: WeightId, kind: WeightKind, width: usize) -> Check {
    let found = program.weight(id);
    require(found.kind == kind && found.columns == width, || {
        format!("expected a {kind:?} of {width} columns, found {found:?}")
    })
}
