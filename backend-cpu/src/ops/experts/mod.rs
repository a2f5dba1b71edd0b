//! `Experts`. The pairs of a row and an expert are sorted by expert, and go through two
//! [grouped products](crate::matmul::grouped). Each row then adds up its results, best expert first, so its bits do not
//! depend on the other rows. A shared expert is two ordinary products.

mod routing;

use everyarch_backend_api::ops::{Experts, Mixture, Mlps, Routing};
use everyarch_backend_api::{Activation, Bytes, Limits, Op, Program, Result};

use self::routing::Routes;
use super::{Launch, Lower, Needs, State, Target};
use crate::executor::Device;
use crate::format::Format;
use crate::matmul::grouped::{self, Groups};
use crate::matmul::{Epilogue, Matmul, Workplace};
use crate::memory::{Region, bytes_of};
use crate::simd::{LANES, Simd};
use crate::threads::for_each_row;
use crate::weights::{self, MatrixId};

impl Lower for Experts {
    type State = Dispatch;

    fn needs(&self, Target { program, limits, .. }: Target<'_>) -> Needs {
        let (Mixture { routed, shared, .. }, input) = (self.mixture, program.shape(self.input));
        let (rows, columns) = (limits.rows(input.rows), |mlps: Mlps| mlps.width(program).max(input.width));
        let widest = shared.map_or(0, columns).max(columns(routed));
        let encoding = program.weight(routed.gate_up).encoding().expect("it is a matrix");
        Needs {
            thread_scratch: weights::product_scratch(widest)
                .saturating_add(grouped::scratch(columns(routed), rows))
                .max(routing::SCRATCH),
            workspace: rows.saturating_mul(shared.map_or(0, columns).div_ceil(LANES)),
            // Which other matrices it reads is not known until it has begun.
            streams: shared.map(|mlps| matrices(mlps)[0]),
            looks_up: shared.into_iter().chain([routed]).flat_map(matrices).collect(),
            kernel: Some(weights::kernel_variant(encoding)),
            ..Needs::default()
        }
    }

    fn run<S: Simd, F: Format>(
        &self,
        Dispatch { routes, gated, results }: &mut Dispatch,
        device: &mut Device<S, F>,
        _: Launch<'_>,
    ) -> Result<()> {
        let Device {
            simd, multiplier, settings, reading, program, threads, weights, values, workspace, ..
        } = device;
        let Mixture { routed, routing, shared, activation, limit, scale } = self.mixture;
        let (input, scores) = (&*values.get(self.input), &*values.get(self.scores));
        let (out, hidden, width) =
            (&mut *values.get_mut(self.out), values.width(self.out), values.width(self.scores));
        if input.is_empty() {
            return Ok(());
        }
        let (s, factors) = (*simd, routing.factors.map(|factors| weights.vector(factors)));
        routes.choose(s, threads, (scores, width, routed.count(program)), routing, factors)?;

        let mut apply = |mlps: Mlps, groups: Option<Groups<'_>>, out: &mut [f32]| {
            let mut multiply = |index: usize, input: &[f32], groups: Option<Groups<'_>>, out: &mut [f32]| {
                let bias = mlps.biases.map(|biases| weights.vector(biases[index]));
                let (activation, limit) = [(activation, limit), (Activation::Identity, None)][index];
                let (matrix, epilogue) =
                    (matrices(mlps)[index], Epilogue { bias, scale: 1.0, activation, limit });
                let op = Matmul {
                    input,
                    matrix,
                    epilogue,
                    reading: *reading,
                    is_tiled: false,
                    tiling: None,
                    groups,
                };
                let (form, batch_invariant) = (settings.form, settings.batch_invariant);
                weights.multiply(
                    (s, &**multiplier),
                    Workplace { form, batch_invariant, pool: threads, workspace },
                    op,
                    out,
                )
            };
            let gated = &mut gated[..out.len() / hidden * mlps.width(program)];
            multiply(0, input, groups, gated)?;
            multiply(1, gated, groups.map(|groups| Groups { sources: None, ..groups }), out)
        };
        shared.map_or(Ok(()), |mlps| apply(mlps, None, out))?;
        let results = &mut results[..routing.chosen * out.len()];
        apply(routed, Some(Groups { bands: &routes.bands, sources: Some(&routes.sources) }), results)?;

        let (picks, results) = (&routes.picks[..], &*results);
        for_each_row(
            s,
            threads,
            out,
            hidden,
            #[inline(always)]
            |row, out, _| {
                let mut terms = [(&[][..], 0.0); Routing::MAX_CHOSEN];
                for (term, pick) in terms.iter_mut().zip(&picks[row * routing.chosen..][..routing.chosen]) {
                    *term = (&results[pick.place as usize * hidden..][..hidden], pick.weight);
                }
                let own = shared.map(|_| 1.0 / (1.0 + (-scores[(row + 1) * width - 1]).exp()));
                combine(s, &terms[..routing.chosen], own, scale, out);
            },
        )
    }
}

fn matrices(mlps: Mlps) -> [MatrixId; 2] {
    [MatrixId { weight: mlps.gate_up, gated: true }, MatrixId { weight: mlps.down, gated: false }]
}

/// Sets `out` to the weighted sum of `terms`, and of itself if it has its `own` weight, times `scale`. The terms are
/// read side by side, so that their cache misses overlap.
#[inline(always)]
fn combine<S: Simd>(s: S, terms: &[(&[f32], f32)], own: Option<f32>, scale: f32, out: &mut [f32]) {
    for (vector, out) in out.chunks_mut(LANES).enumerate() {
        let mut sum = s.splat(0.0);
        if let Some(weight) = own {
            sum = s.mul(s.load_front(out, 0.0), s.splat(weight));
        }
        for &(values, weight) in terms {
            sum = s.mul_add(s.load_front(&values[vector * LANES..], 0.0), s.splat(weight), sum);
        }
        s.store_front(s.mul(sum, s.splat(scale)), out);
    }
}

/// The memory that `Experts` routes and multiplies in.
pub(super) struct Dispatch {
    routes: Routes,
    /// Each pair's row after its first product, and after its second.
    gated: Region<f32>,
    results: Region<f32>,
}

/// The most pairs, and the most elements of their rows after each product.
fn capacities(program: &Program, limits: &Limits) -> [usize; 3] {
    let own = |&Experts { mixture: Mixture { routed, routing, shared, .. }, out, .. }: &Experts| {
        let (out, shared) = (program.shape(out), shared.map_or(0, |mlps| mlps.width(program)));
        [routing.chosen, shared.max(routing.chosen * routed.width(program)), routing.chosen * out.width]
            .map(|each| each.saturating_mul(limits.rows(out.rows)))
    };
    let each =
        program.ops().iter().filter_map(|op| if let Op::Experts(op) = op { Some(own(op)) } else { None });
    each.fold([0; 3], |most, own| std::array::from_fn(|i| most[i].max(own[i])))
}

impl State for Dispatch {
    fn size(program: &Program, limits: &Limits) -> Bytes {
        let [pairs, gated, results] = capacities(program, limits);
        Routes::size(pairs) + bytes_of::<f32>(gated) + bytes_of::<f32>(results)
    }

    fn new(program: &Program, limits: &Limits) -> Result<Self> {
        let [pairs, gated, results] = capacities(program, limits);
        let (gated, results) =
            (Region::new(gated)?.with_huge_pages(), Region::new(results)?.with_huge_pages());
        Ok(Self { routes: Routes::new(pairs)?, gated, results })
    }
}
