//! One `Experts` op's arguments and launches.

use std::ops::Range;

use everyarch_backend_api::ops::{Experts, Mixture, Mlps};
use everyarch_backend_api::{Form, OpKind, Precision, Result, Rows};

use super::Mixtures;
use super::planner::{Choice, ExpertsPlanner, Problem, column_blocks};
use crate::abi::{
    BlockLayout, Clamp, ExpertSum, ExpertsArguments, LinearArguments, ROW_ALIGNMENT, RouterArguments,
    Routing, stride_of,
};
use crate::activation;
use crate::device::{DevicePointer, Kernel};
use crate::lowering::{Launcher, Lowering, row_bytes};
use crate::weights::{MatrixFormat, Stored};

/// The most tiles whose blocks take turns within a column: enough that Mixtral's weights, which outgrow any L2, are
/// read from memory once for a thousand rows.
const GROUP_TILES: usize = 16;

/// By [`Choice::kernel`].
type Kernels = [Kernel; 4];

/// The gate and up, or down.
#[derive(Clone, Copy)]
pub(super) struct Matmul {
    kernels: Kernels,
    /// For a shared expert in launches of its own.
    shared_kernels: Kernels,
    /// Whether it always needs those: it is quantised, and otherwise than the rest.
    is_shared_apart: bool,
    pub(super) arguments: ExpertsArguments,
}

/// A router's `Linear`, to be done in the launch that routes.
#[derive(Clone, Copy)]
pub(super) struct Router {
    pub(super) kernel: Kernel,
    pub(super) linear: LinearArguments,
}

/// One op, for any number of rows.
#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub(super) op: Experts,
    pub(super) problem: Problem,
    pub(super) rows: Rows,
    pub(super) matmuls: [Matmul; 2],
    is_plain: bool,
    route: Kernel,
    sum: Kernel,
    band_rows: usize,
    arrivals: DevicePointer,
    /// Of the input, the scores and the output.
    row_bytes: [usize; 3],
}

fn kernels(cx: &Lowering<'_>, MatrixFormat { suffix, .. }: MatrixFormat) -> Result<Kernels> {
    let [stream, small, large, plain] = Choice::KERNELS.map(|name| {
        let form = if name == "plain" { Form::Plain } else { Form::Tuned };
        cx.kernel(&format!("experts_{name}{suffix}")).map(|kernel| kernel.serving(OpKind::Experts, form))
    });
    Ok([stream?, small?, large?, plain?])
}

/// Both matmuls of the first expert of a stack.
fn linears(
    cx: &Lowering<'_>,
    op: Experts,
    mlps: Mlps,
    [products, results]: [DevicePointer; 2],
) -> [LinearArguments; 2] {
    let (program, wide) = (cx.program, cx.scale_of(Precision::Wide));
    let activation = activation::constants(op.mixture.activation);
    let [gate_up, down] = [0, 1].map(|index| {
        let id = [mlps.gate_up, mlps.down][index];
        LinearArguments {
            weight: cx.weight(id),
            bias: cx.weight(mlps.biases.map(|biases| biases[index])),
            steps: stride_of(program.weight(id).columns) as u32 / ROW_ALIGNMENT,
            sum_scale: 1.0,
            bias_scale: 1.0,
            out_scale: 1.0,
            ..Stored::of(program.weight(id), program.dtype()).linear_arguments()
        }
    });
    let gate_up = LinearArguments {
        input: cx.value(op.input),
        out: products,
        columns: mlps.width(program) as u32,
        gated: 1,
        out_scale: wide,
        is_activated: activation.is_some().into(),
        activation: activation.unwrap_or_default(),
        ..gate_up
    };
    let columns = program.shape(op.out).width as u32;
    [
        gate_up,
        LinearArguments {
            input: products,
            out: results,
            columns,
            out_is_f32: 1,
            sum_scale: 1.0 / wide,
            ..down
        },
    ]
}

impl Layer {
    pub(super) fn new(op: Experts, cx: &mut Lowering<'_>) -> Result<Self> {
        let (program, Mixture { routed, routing, shared, limit, scale, .. }) = (cx.program, op.mixture);
        let (problem, rows) = (Problem::of(program, op), program.shape(op.out).rows);
        let (sizes, memory) = (problem.sizes, Mixtures::workspace(cx, problem.sizes, rows)?);
        let routing = Routing {
            scores: cx.value(op.scores),
            factors: cx.weight(routing.factors),
            weights: memory.weights.pointer(),
            pairs: memory.pairs.pointer(),
            tiles: memory.tiles.pointer(),
            counts: memory.counts.pointer(),
            experts: sizes.experts as u32,
            chosen: sizes.chosen as u32,
            slots: sizes.slots() as u32,
            is_renormalised: routing.renormalised.into(),
            scale,
            ..Default::default()
        };
        let results = memory.results.pointer();
        let sum = ExpertSum { results, out: cx.value(op.out), columns: sizes.hidden as u32, unused: 0 };
        let routed = linears(cx, op, routed, [memory.products[0].pointer(), results]);
        let shared = shared.map(|mlp| linears(cx, op, mlp, [memory.products[1].pointer(), results]));
        let matmul = |index: usize| -> Result<_> {
            let format = problem.formats[index];
            let shared_format = problem.shared_formats.map_or(format, |formats| formats[index]);
            let (is_dense, limit) = (shared_format == MatrixFormat::DENSE, limit.filter(|_| index == 0));
            let arguments = ExpertsArguments {
                routed: routed[index],
                shared: shared.map(|both| both[index]).unwrap_or_default(),
                routing,
                sum,
                finished: memory.finished.pointer(),
                clamp: Clamp { is_set: limit.is_some().into(), limit: limit.unwrap_or_default() },
                is_shared_dense: is_dense.into(),
                ..Default::default()
            };
            let kind = |linear: LinearArguments| BlockLayout { first_factor_word: 0, ..linear.blocks };
            let is_alike = shared_format == format && kind(arguments.shared) == kind(arguments.routed);
            let is_shared_apart = !is_alike && !is_dense;
            Ok(Matmul {
                kernels: kernels(cx, format)?,
                shared_kernels: kernels(cx, shared_format)?,
                is_shared_apart,
                arguments,
            })
        };
        Ok(Self {
            op,
            problem,
            rows,
            matmuls: [matmul(0)?, matmul(1)?],
            is_plain: cx.form(OpKind::Experts) == Form::Plain,
            route: cx.kernel("experts_route")?,
            sum: cx.kernel("experts_sum")?,
            band_rows: memory.rows,
            arrivals: memory.arrivals.pointer(),
            row_bytes: [op.input, op.scores, op.out].map(|value| row_bytes(program.shape(value))),
        })
    }

    pub(super) fn choose(&self, planner: &ExpertsPlanner, rows: usize) -> Choice {
        if self.is_plain { Choice::Plain } else { planner.choose(self.problem, rows) }
    }

    /// Queues `rows`, in the fewest equal bands that the workspace holds.
    pub(super) fn launch(
        &self,
        launcher: &mut Launcher<'_>,
        rows: usize,
        choice: Choice,
        router: Option<Router>,
    ) -> Result<()> {
        let bands = rows.div_ceil(self.band_rows);
        (0..bands).try_for_each(|band| {
            self.launch_band(launcher, band * rows / bands..(band + 1) * rows / bands, choice, router)
        })
    }

    fn launch_band(
        &self,
        launcher: &mut Launcher<'_>,
        band: Range<usize>,
        choice: Choice,
        router: Option<Router>,
    ) -> Result<()> {
        let (state, sizes, rows) = (launcher.states.get::<Mixtures>(), self.problem.sizes, band.len());
        let [input_offset, scores_offset, out_offset] = self.row_bytes.map(|bytes| band.start * bytes);
        let (first, routes) = (self.matmuls[0].arguments, router.is_none() && choice.routes(rows));
        let tile_rows = self.matmuls[0].kernels[choice.kernel()].rows();
        let most_tiles = if routes { rows * sizes.chosen } else { sizes.most_tiles(rows, tile_rows) };
        let routing = Routing {
            scores: first.routing.scores.plus(scores_offset),
            given_rows: state.given_rows(launcher.upload, self.rows),
            rows: rows as u32,
            rows_before: band.start as u32,
            tile_rows: tile_rows as u32,
            most_tiles: most_tiles as u32,
            ..first.routing
        };
        if let Some(Router { kernel, linear }) = router {
            let input = linear.input.plus(band.start * 2 * (linear.steps * ROW_ALIGNMENT) as usize);
            let linear = LinearArguments {
                input,
                out: routing.scores,
                counters: self.arrivals,
                rows: routing.rows,
                ..linear
            };
            let grid =
                [rows.div_ceil(kernel.rows()), (linear.columns as usize).div_ceil(kernel.columns()), 1];
            launcher.launch(&kernel, grid, &RouterArguments { linear, routing })?;
        } else if !routes {
            launcher.launch(&self.route, [rows.div_ceil(self.route.rows()), 1, 1], &routing)?;
        }

        let sum = ExpertSum { out: first.sum.out.plus(out_offset), ..first.sum };
        let shared_tiles = (sizes.slots() - sizes.chosen) * rows.div_ceil(tile_rows);
        for (index, &Matmul { kernels, shared_kernels, is_shared_apart, mut arguments }) in
            self.matmuls.iter().enumerate()
        {
            let parts = state.planner.parts(self.problem, index, rows, choice);
            (arguments.routing, arguments.sum, arguments.shared_tiles) = (routing, sum, shared_tiles as u32);
            arguments.parts_log2 = parts.ilog2();
            if index == 0 {
                let input = arguments.routed.input.plus(input_offset);
                (arguments.routed.input, arguments.shared.input, arguments.routes) =
                    (input, input, routes.into());
            }
            let apart = if is_shared_apart || choice == Choice::Large { shared_tiles } else { 0 };
            let launches = [
                (shared_kernels, arguments.shared, 0..apart),
                (kernels, arguments.routed, apart..shared_tiles + most_tiles),
            ];
            for (kernels, linear, tiles) in launches.into_iter().filter(|launch| !launch.2.is_empty()) {
                arguments.routed = linear;
                let (kernel, groups) = (&kernels[choice.kernel()], tiles.len().div_ceil(GROUP_TILES));
                let grid = [
                    tiles.len().div_ceil(groups),
                    column_blocks(self.problem, index, kernel, choice, parts),
                    groups,
                ];
                [arguments.first_tile, arguments.end_tile, arguments.group_tiles] =
                    [tiles.start, tiles.end, grid[0]].map(|count| count as u32);
                launcher.launch(kernel, grid, &arguments)?;
            }
        }
        if choice.streams() {
            return Ok(());
        }
        let grid = [rows, sizes.hidden.div_ceil(self.sum.columns()), 1];
        launcher.launch(&self.sum, grid, &ExpertsArguments { routing, sum, ..first })
    }
}
