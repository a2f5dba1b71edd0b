//! `Linear`, on one of our kernels or on a vendor's library. `planner` picks between them for each size of step.

mod choice;
mod library;
mod planner;
mod product;
mod rounding;
mod tuning;
mod waves;
pub(crate) mod wgmma;
mod work;

use std::collections::HashSet;

use everyarch_backend_api::ops::Linear;
use everyarch_backend_api::{Error, ErrorKind, Form, Op, OpKind, Program, Result, Rows};

pub(crate) use self::choice::Choice;
use self::choice::LINEAR_VARIABLE;
use self::library::Blas;
pub(crate) use self::planner::FEW_ROWS;
use self::planner::{LinearPlan, LinearPlanner};
use self::product::{Product, ROW_CLASSES};
use self::rounding::Rounding;
use self::wgmma::Wgmma;
pub(crate) use self::work::lowered_work;
pub use self::work::{LinearWork, linear_work};
use crate::abi::LinearArguments;
use crate::activation;
use crate::device::Allocation;
use crate::lowering::{Launcher, Lowered, Lowering, State, row_bytes, stored_shape};
use crate::tuning::{Tuning, is_worth_timing};
use crate::weights::{MatrixFormat, Stored};

pub(super) fn lower(op: Linear, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let program = cx.program;
    let (input, out, product) =
        (program.shape(op.input), stored_shape(program, op.out), Product::of(program, op, 0));
    let (activation, state) = (activation::constants(op.epilogue.activation), cx.state::<Matmuls>()?);
    let arguments = LinearArguments {
        partials: state.partials.pointer(),
        counters: state.counters.pointer(),
        input: cx.value(op.input),
        weight: cx.weight(op.weight),
        bias: cx.weight(op.epilogue.bias),
        out: cx.value(op.out),
        columns: product.columns as u32,
        steps: product.steps() as u32,
        row_tiles: 1,
        splits: 1,
        gated: product.gated.into(),
        out_is_f32: product.out_is_f32.into(),
        sum_scale: op.epilogue.scale / cx.scale_of(input.precision),
        bias_scale: op.epilogue.scale,
        out_scale: cx.scale_of(out.precision),
        is_activated: activation.is_some().into(),
        activation: activation.unwrap_or_default(),
        ..Stored::of(program.weight(op.weight), program.dtype()).linear_arguments()
    };
    let rounding = Rounding::of(op, cx)?;
    let matmul =
        Matmul { op, product, arguments, rounding, rows: out.rows, row_bytes: [input, out].map(row_bytes) };
    cx.state::<Matmuls>()?.all.push(matmul);
    let launch =
        move |launcher: &mut Launcher<'_>| launcher.states.get::<Matmuls>().launch(launcher, &matmul);
    super::experts::after_router(Lowered::new(launch).in_form(cx.form(OpKind::Linear)), (op, arguments), cx)
}

/// One op, for any number of rows.
#[derive(Clone, Copy)]
struct Matmul {
    op: Linear,
    product: Product,
    /// With K in one part.
    arguments: LinearArguments,
    rounding: Option<Rounding>,
    rows: Rows,
    /// Of the input and of the output.
    row_bytes: [usize; 2],
}

impl Matmul {
    fn product(&self, rows: usize) -> Product {
        Product { rows, ..self.product }
    }

    /// The arguments for `rows`, up to `most` at a time.
    fn bands(&self, rows: usize, most: usize) -> impl Iterator<Item = LinearArguments> {
        (0..rows).step_by(most).map(move |first| LinearArguments {
            input: self.arguments.input.plus(first * self.row_bytes[0]),
            out: self.arguments.out.plus(first * self.row_bytes[1]),
            rows: most.min(rows - first) as u32,
            ..self.arguments
        })
    }

    fn launch(&self, launcher: &mut Launcher<'_>, rows: usize, plan: LinearPlan) -> Result<()> {
        self.bands(rows, plan.launch_rows).try_for_each(|band| {
            let band = self.rounding.map_or(Ok(band), |rounding| rounding.launch(launcher, band))?;
            let (row_tiles, tile_rows) = plan.row_tiles(band.rows as usize);
            let arguments = LinearArguments {
                row_tiles: row_tiles as u32,
                splits: plan.cuts.splits as u32,
                tile_rows: tile_rows as u32,
                whole_tiles: plan.cuts.whole as u32,
                halved_tiles: plan.cuts.halved as u32,
                ..band
            };
            launcher.launch(&plan.kernel, plan.grid(row_tiles), &arguments)
        })
    }
}

fn linears(program: &Program) -> impl Iterator<Item = Linear> {
    program.ops().iter().filter_map(|op| if let Op::Linear(op) = op { Some(*op) } else { None })
}

/// What a program's products share.
struct Matmuls {
    planner: LinearPlanner,
    /// Those that have been lowered.
    all: Vec<Matmul>,
    /// The workspace of a split K.
    partials: Allocation,
    counters: Allocation,
    blas: Option<Blas>,
}

impl Matmuls {
    fn launch(&self, launcher: &mut Launcher<'_>, matmul: &Matmul) -> Result<()> {
        let [input, out] =
            [matmul.arguments.input, matmul.arguments.out].map(|value| launcher.in_part(value));
        let matmul = &Matmul { arguments: LinearArguments { input, out, ..matmul.arguments }, ..*matmul };
        match launcher.rows(matmul.rows) {
            0 => Ok(()),
            rows if self.planner.is_plain => {
                matmul.launch(launcher, rows, self.planner.plain_plan(matmul.product(rows)))
            }
            rows => self.launch_as(launcher, matmul, rows, self.planner.choose(matmul.product(rows))),
        }
    }

    /// `choice` must be one that the planner gave for this product.
    fn launch_as(
        &self,
        launcher: &mut Launcher<'_>,
        matmul: &Matmul,
        rows: usize,
        choice: Choice,
    ) -> Result<()> {
        let library = || self.blas.as_ref().expect("a library is chosen only while it has a session");
        match (choice, self.planner.plan_of(matmul.product(rows), choice)) {
            (_, Some(plan)) => matmul.launch(launcher, rows, plan),
            (Choice::Wgmma(tiling), _) => {
                let wgmma = self.planner.wgmma.as_ref().expect("it is chosen only where it is loaded");
                wgmma.launch(launcher, matmul, rows, tiling)
            }
            _ => library().multiply(launcher, matmul, rows),
        }
    }

    /// A session with the vendor's library, if it is installed and could serve any product.
    fn open_library(cx: &mut Lowering<'_>) -> Result<Option<Blas>> {
        let (program, target) = (cx.program, cx.target);
        let library = || target.modules.driver.as_ref()?.blas();
        let is_forced = target.tuner.forced == Some(Choice::Library);
        // This is not asked as a card opens, where an error would make `--device auto` go on to the CPU.
        if is_forced && library().is_none() {
            let message = format!("{LINEAR_VARIABLE} is \"blas\", but cuBLAS is not loaded");
            return Err(Error::new(ErrorKind::Unsupported, message)
                .help("on an NVIDIA card, install it or name its file in EVERYARCH_CUBLAS; or unset it"));
        }
        let product = |op| Product::of(program, op, target.limits.tokens);
        let could_win = |op: Linear| {
            product(op).format == MatrixFormat::DENSE && is_worth_timing(program, program.weight(op.weight))
        };
        // A library sums in an order that depends on the batch.
        let is_wanted = !target.settings.batch_invariant
            && cx.form(OpKind::Linear) == Form::Tuned
            && target.limits.tokens > FEW_ROWS
            && (is_forced || (target.tuner.forced.is_none() && linears(program).any(could_win)));
        let Some(library) = is_wanted.then(library).flatten() else { return Ok(None) };
        let (finish, sums_bytes) =
            (cx.kernel("linear_finish")?, library::sums_bytes(linears(program).map(product)));
        cx.allocator.reserve(Blas::footprint(sums_bytes));
        let Some(stream) = &cx.allocator.stream else { return Ok(None) };
        match Blas::open(library, stream, finish, program.dtype(), sums_bytes) {
            Err(error) if !is_forced => {
                tracing::warn!("{} will not be used: {error}", library.title());
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }
}

impl State for Matmuls {
    fn new(cx: &mut Lowering<'_>) -> Result<Self> {
        let formats = linears(cx.program).map(|op| Product::of(cx.program, op, 0).format);
        let mut planner = LinearPlanner::new(cx, formats)?;
        let partials = cx.allocator.scratch(4 * planner.workspace_floats())?;
        let counters = cx.allocator.zeroed(4 * planner.counters())?;
        let blas = Self::open_library(cx)?;
        planner.has_library = blas.is_some();
        planner.wgmma = Wgmma::new(cx, planner.workspace_floats())?;
        Ok(Self { planner, all: vec![], partials, counters, blas })
    }

    fn tuning(&self) -> Option<Tuning> {
        let is_free = self.planner.forced.is_none() && !self.planner.is_plain;
        is_free.then_some(Tuning { contests: self.all.len() * ROW_CLASSES.len(), run: tuning::tune })
    }

    /// Runs each shape that the library serves once, so that it loads its kernels now.
    fn warm_up(&self, launcher: &mut Launcher<'_>) -> Result<()> {
        let mut warm = HashSet::new();
        for matmul in self.all.iter().filter(|_| self.blas.is_some()) {
            let product = matmul.product(launcher.rows(matmul.rows));
            if warm.insert(product) && self.planner.choose(product) == Choice::Library {
                self.launch(launcher, matmul)?;
            }
        }
        Ok(())
    }

    fn calls_library(&self) -> bool {
        self.planner.uses_library()
    }
}
