//! One module for each op, which implements [`Lower`] for it.

use everyarch_backend_api::{
    Bytes, Form, Limits, Masks, Op, Program, Result, Sampled, Step, Value, for_each_op, ops,
};

use crate::executor::Device;
use crate::format::Format;
use crate::matmul::handover::{TileKind, Tiling};
use crate::simd::Simd;
use crate::weights::MatrixId;

/// How an op runs here.
trait Lower {
    /// What all the ops of its kind share, and no other uses.
    type State: State;

    /// Asked once, as the program loads.
    fn needs(&self, _target: Target<'_>) -> Needs {
        Needs::default()
    }

    /// Its values may have no rows. It must allocate nothing.
    fn run<S: Simd, F: Format>(
        &self,
        state: &mut Self::State,
        device: &mut Device<S, F>,
        launch: Launch<'_>,
    ) -> Result<()>;
}

/// What an op is lowered for.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) program: &'a Program,
    pub(crate) limits: &'a Limits,
    pub(crate) form: Form,
    /// The tiles that products read, if those can be handed over.
    pub(crate) tiles: Option<TileKind>,
}

/// What an op asks of the executor, and what it offers. Gains and biases are always loaded.
#[derive(Default)]
pub(crate) struct Needs {
    /// Vectors of scratch memory on each thread.
    pub(crate) thread_scratch: usize,
    /// Vectors of [`Device::workspace`].
    pub(crate) workspace: usize,
    /// A matrix that it reads from front to back, which is worth prefetching.
    pub(crate) streams: Option<MatrixId>,
    /// Any others that it reads, such as those of which the step chooses a part.
    pub(crate) looks_up: Vec<MatrixId>,
    /// If it has two forms, what its kernel's name says after the op's. Its launches are then counted.
    pub(crate) kernel: Option<String>,
    /// Whether it heeds [`Launch::tiling`].
    pub(crate) can_write_tiles: bool,
    /// The input for which it heeds [`Launch::is_tiled`], which has the rows of its result.
    pub(crate) can_read_tiles: Option<Value>,
}

/// One op's turn in one step.
pub(crate) struct Launch<'a> {
    pub(crate) step: &'a Step,
    pub(crate) masks: &'a Masks,
    pub(crate) samples: &'a mut Vec<Sampled>,
    /// Whether its input was [handed over](crate::matmul::handover) in tiles.
    pub(crate) is_tiled: bool,
    /// The tiles in which to hand over its result.
    pub(crate) tiling: Option<Tiling>,
}

/// Memory that lasts as long as the program.
trait State: Sized {
    fn size(program: &Program, limits: &Limits) -> Bytes;

    fn new(program: &Program, limits: &Limits) -> Result<Self>;

    /// Works out what the layers of a step share, before its first op.
    fn begin(&mut self, _program: &Program, _step: &Step) {}
}

impl State for () {
    fn size(_: &Program, _: &Limits) -> Bytes {
        Bytes(0)
    }

    fn new(_: &Program, _: &Limits) -> Result<Self> {
        Ok(())
    }
}

macro_rules! lower_ops {
    ($($module:ident: $name:ident,)*) => {
        $(mod $module;)*

        pub(crate) fn needs(op: &Op, target: Target<'_>) -> Needs {
            match op {
                $(Op::$name(op) => op.needs(target),)*
            }
        }

        /// The [`State`] of each kind of op.
        pub(crate) struct States {
            $($module: <ops::$name as Lower>::State,)*
        }

        impl States {
            pub(crate) fn size(program: &Program, limits: &Limits) -> Bytes {
                [$(<ops::$name as Lower>::State::size(program, limits)),*].into_iter().sum()
            }

            pub(crate) fn new(program: &Program, limits: &Limits) -> Result<Self> {
                Ok(Self { $($module: State::new(program, limits)?,)* })
            }

            pub(crate) fn begin(&mut self, program: &Program, step: &Step) {
                $(self.$module.begin(program, step);)*
            }

            pub(crate) fn run<S: Simd, F: Format>(
                &mut self,
                op: &Op,
                device: &mut Device<S, F>,
                launch: Launch<'_>,
            ) -> Result<()> {
                match op {
                    $(Op::$name(op) => op.run(&mut self.$module, device, launch),)*
                }
            }
        }
    };
}

for_each_op!(lower_ops);
