//! Turns a program into launches, once, at load. The same pass with no device gives its footprint, so the two
//! cannot disagree.

mod launch;
mod memory;
mod state;

use std::sync::Arc;

use everyarch_backend_api::{
    Bytes, DType, Error, ErrorKind, Form, Limits, Op, OpKind, Precision, Program, Result, Settings, Shape,
    Value, WeightId,
};

pub(crate) use self::launch::{Launcher, Lowered, Part};
pub(crate) use self::memory::{Allocator, Storage, row_bytes};
pub(crate) use self::state::{State, States};
use crate::abi::stride_of;
use crate::device::{Kernel, MAX_GRID, Modules, Stream};
use crate::tuning::Tuner;
use crate::upload::Upload;
use crate::weights::Stored;
use crate::{Card, DevicePointer, ops};

/// What a program is lowered for.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) card: &'a Card,
    pub(crate) modules: &'a Arc<Modules>,
    pub(crate) tuner: &'a Tuner,
    pub(crate) limits: &'a Limits,
    pub(crate) settings: Settings,
    /// The ops whose tuned form failed its self-test.
    pub(crate) faulty: &'a [OpKind],
}

/// A program that is ready to launch, once its weights are filled in.
pub(crate) struct LoweredProgram {
    /// One for each op.
    pub(crate) ops: Vec<Lowered>,
    pub(crate) states: States,
    pub(crate) storage: Storage,
    pub(crate) upload: Upload,
    pub(crate) allocator: Allocator,
}

impl Target<'_> {
    /// The error for something that this card cannot run.
    pub(crate) fn unsupported(&self, what: impl std::fmt::Display) -> Error {
        let info = &self.card.info;
        Error::new(ErrorKind::Unsupported, format!("{} ({}) cannot run {what}", info.name, info.backend))
    }

    /// What values of a precision are multiplied by in memory.
    pub(crate) fn scale_of(&self, dtype: DType, precision: Precision) -> f32 {
        let is_scaled = precision == Precision::Wide && dtype == DType::F16 && self.settings.headroom;
        if is_scaled { self.card.wide_scale } else { 1.0 }
    }

    /// With no stream, memory is only counted.
    pub(crate) fn lower(self, program: &Program, stream: Option<&Arc<Stream>>) -> Result<LoweredProgram> {
        let (dtype, dtypes) = (program.dtype(), self.card.info.dtypes);
        if !dtypes.contains(&dtype) {
            let choices: Vec<_> = dtypes.iter().map(|dtype| format!("--dtype {dtype}")).collect();
            return Err(self.unsupported(dtype).help(format!("use {}", choices.join(" or "))));
        }
        // The narrowest tile of any kernel has eight columns.
        if let Some(buffer) = program.buffers().iter().find(|buffer| buffer.width > 8 * MAX_GRID) {
            let what = format!("a layer {} wide: the most is {}", buffer.width, 8 * MAX_GRID);
            return Err(self.unsupported(what).help("use --device cpu"));
        }
        for stored in program.weights().map(|(_, weight)| Stored::of(weight, dtype)) {
            let (bytes, most) = (Bytes(stored.bytes() as u64), stored.most_bytes());
            if bytes >= most {
                let what = format!("a single weight of {bytes}: the most is {most}");
                return Err(self.unsupported(what).help("spread it over more cards with -tp"));
            }
        }
        let mut allocator = Allocator::new(stream, program, self.limits);
        let storage = Storage::new(&mut allocator, program, self.limits)?;
        let mut cx =
            Lowering { program, target: self, allocator, index: 0, storage, states: States::default() };
        let lower = |(index, &op)| {
            cx.index = index;
            ops::lower(op, &mut cx)
        };
        let ops = program.ops().iter().enumerate().map(lower).collect::<Result<_>>()?;
        let Lowering { mut allocator, storage, mut states, .. } = cx;
        let upload = Upload::new(&mut allocator, program, self.limits, &mut states)?;
        Ok(LoweredProgram { ops, states, storage, upload, allocator })
    }
}

/// What an op's `lower` works with.
pub(crate) struct Lowering<'a> {
    pub(crate) program: &'a Program,
    pub(crate) target: Target<'a>,
    pub(crate) allocator: Allocator,
    /// Of the op that is being lowered.
    pub(crate) index: usize,
    storage: Storage,
    states: States,
}

impl Lowering<'_> {
    /// The kernel of this name, short of its format.
    pub(crate) fn kernel(&self, stem: &str) -> Result<Kernel> {
        self.target.modules.get(stem, self.program.dtype())
    }

    /// The form that an op which has two must take.
    pub(crate) fn form(&self, kind: OpKind) -> Form {
        if self.target.faulty.contains(&kind) { Form::Plain } else { self.target.settings.form }
    }

    pub(crate) fn value(&self, value: Value) -> DevicePointer {
        self.storage.buffers[self.program.buffer(value).index()].pointer()
    }

    /// Null for none.
    pub(crate) fn weight(&self, weight: impl Into<Option<WeightId>>) -> DevicePointer {
        weight.into().map(|id| self.storage.weights[id.index()].pointer()).unwrap_or_default()
    }

    /// What values of a precision are multiplied by in memory.
    pub(crate) fn scale_of(&self, precision: Precision) -> f32 {
        self.target.scale_of(self.program.dtype(), precision)
    }

    /// The program's one `T`, which the first op to ask for it makes.
    pub(crate) fn state<T: State>(&mut self) -> Result<&mut T> {
        if self.states.find::<T>().is_none() {
            let state = T::new(self)?;
            self.states.insert(state);
        }
        Ok(self.states.get_mut())
    }
}

/// A value's shape in memory. Partial sums that go straight from a `Linear` through an all-reduce into a norm
/// are rounded by the `Linear`, as the link would round them, and fill half of their f32 buffer. Rows with padding
/// are left in f32, since the buffer's other values need it to stay zero.
pub(crate) fn stored_shape(program: &Program, value: Value) -> Shape {
    let mut shape = program.shape(value);
    let is_narrow = |(index, ops): (usize, &[Op])| {
        matches!(ops, [Op::Linear(linear), Op::AllReduce(sum), Op::AddRmsNorm(norm)]
            if linear.out == value && sum.values == value && norm.delta == Some(value)
                && norm.residual != value && norm.branch.is_none() && fusible_after(program, index + 1).is_some())
    };
    let could_be = shape.precision == Precision::Full && stride_of(shape.width) == shape.width;
    if could_be && program.rank().count > 1 && program.ops().windows(3).enumerate().any(is_narrow) {
        shape.precision = Precision::Wide;
    }
    shape
}

/// The op straight after `writer`, if it alone reads what that one made, so that one kernel may do both.
pub(crate) fn fusible_after(program: &Program, writer: usize) -> Option<Op> {
    let reader = program.sole_reader(writer, program.ops()[writer].result())?;
    (reader == writer + 1).then(|| program.ops()[reader])
}
