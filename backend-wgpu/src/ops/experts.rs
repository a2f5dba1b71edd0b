//! A mixture of experts: each row's choices, their order by expert, two matmuls and a weighted sum. The host never
//! learns the routes, so a matmul is launched for the most tiles that there can be, in every buffer of its weight.

use everyarch_backend_api::ops::{Experts, Mixture, Mlps, Routing};
use everyarch_backend_api::{Limits, Program, Result};
use wgpu::Buffer;

use super::{Lower, Lowering, Needs};
use crate::activation::activation_args;
use crate::kernel::{Kernel, PACK, ROW_THREADS, kernel, shader};
use crate::launch::{Band, float};
use crate::matmul::{Variant, variants};

/// Words in `Route` of `include/routes.wgsl`.
const ROUTE_WORDS: usize = 5;

/// How a band's rows are dealt to one stack of experts.
#[derive(Clone)]
struct Pairs {
    band: Band,
    chosen: usize,
    count: usize,
    is_routed: bool,
}

impl Pairs {
    /// The number of pairs in a step of `rows`, and the most tiles that they make: none, if another kernel serves.
    fn tiles(&self, rows: usize, variant: &Variant) -> [usize; 2] {
        let (pairs, tile) = (rows * self.chosen, variant.tile[0]);
        let tiles = (pairs + self.count.min(pairs) * (tile - 1)) / tile;
        [pairs, if variant.serves.contains(&pairs.div_ceil(self.count)) { tiles } else { 0 }]
    }

    fn may_use(&self, variant: &Variant) -> bool {
        *variant.serves.start() <= (self.band.rows.len() * self.chosen).div_ceil(self.count)
    }
}

fn with_routes(kernel: Kernel) -> Kernel {
    kernel
        .threads(ROW_THREADS)
        .constant("MAX_EXPERTS", Routing::MAX_EXPERTS)
        .include(shader!("include/routes"))
}

/// Takes each of `pairs` from `input` through its expert, to a row of `out`.
fn lower_mlps(
    to: &mut Lowering<'_>,
    mixture: &Mixture,
    mlps: Mlps,
    pairs: &Pairs,
    [input, out]: [&Buffer; 2],
) -> Result<()> {
    let [routes, products, _] = &to.storage.workspaces;
    let names = ["experts_plain", "experts_stream", "experts_tiled"];
    let mut variants = variants(to.settings, names, |kernel| {
        kernel.include(shader!("include/routes")).include(shader!("include/experts"))
    });
    variants.retain(|variant| pairs.may_use(variant));
    for variant in variants.iter().filter(|variant| pairs.is_routed && variant.tile[0] > 1) {
        let (args, pairs, variant) = ([variant.tile[0], pairs.count], pairs.clone(), variant.clone());
        to.launch(&with_routes(kernel!("experts_sort")), &[routes], &args, move |extent| {
            let [pairs, tiles] = pairs.tiles(pairs.band.used(extent), &variant);
            ([pairs], [tiles.min(1), 1, 1])
        })?;
    }

    let [case, parameter] = activation_args(mixture.activation);
    let form = [case, parameter, mixture.limit.is_some().into(), float(mixture.limit.unwrap_or(0.0))];
    let matmuls = [(mlps.gate_up, input, products, pairs.chosen), (mlps.down, products, out, 1)];
    for (index, (id, input, out, sharing)) in matmuls.into_iter().enumerate() {
        let (weight, gated, bias) = (to.program.weight(id), index == 0, mlps.biases.map(|ids| ids[index]));
        let (matrix_rows, format) = (weight.rows / weight.matrices, to.format(id));
        let epilogue = [sharing, pairs.is_routed.into(), bias.is_some().into(), gated.into()];
        for part in to.parts(id, gated) {
            let shape = [weight.columns.div_ceil(PACK), part.rows.start, part.rows.end, matrix_rows];
            let buffers = [input, &part.buffer, to.vector(bias), out, routes];
            let args = [&shape[..], &epilogue, &form, &format.args()].concat();
            for variant in &variants {
                let depth = matrix_rows.min(part.rows.len()).div_ceil(variant.tile[1]);
                let (pairs, served) = (pairs.clone(), variant.clone());
                to.launch(&format.reader(variant.kernel.clone()), &buffers, &args, move |extent| {
                    let [pairs, tiles] = pairs.tiles(pairs.band.used(extent), &served);
                    ([pairs], [tiles, depth, 1])
                })?;
            }
        }
    }
    Ok(())
}

impl Lower for Experts {
    fn needs(&self, program: &Program, _: &Limits) -> Needs {
        let Mixture { routed, routing: Routing { chosen, .. }, shared, .. } = self.mixture;
        let of_pairs = |width: usize| chosen * width.next_multiple_of(PACK);
        let products = of_pairs(routed.width(program)).max(shared.map_or(0, |mlp| mlp.width(program)));
        Needs {
            workspace_widths: [chosen * ROUTE_WORDS, products, of_pairs(program.shape(self.out).width)],
            groups_in_row: chosen,
            gated: [routed].iter().chain(&shared).map(|mlps| mlps.gate_up).collect(),
            ..Needs::default()
        }
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let Mixture { routed, routing: Routing { chosen, renormalised, factors }, shared, scale, .. } =
            self.mixture;
        let (count, stride) = (routed.count(to.program), to.stride(self.scores));
        let [routes, _, results] = &to.storage.workspaces;
        for (band, [input, scores, out]) in to.bands([self.input, self.scores, self.out]) {
            let route = with_routes(kernel!("experts_route")).reductions();
            let args = [stride, count, chosen, renormalised.into(), factors.is_some().into()];
            to.launch_rows(&route, &[scores, to.vector(factors), routes], &args, &band, 1)?;

            let pairs = Pairs { band: band.clone(), chosen, count, is_routed: true };
            lower_mlps(to, &self.mixture, routed, &pairs, [input, results])?;
            if let Some(shared) = shared {
                let pairs = Pairs { chosen: 1, count: 1, is_routed: false, ..pairs };
                lower_mlps(to, &self.mixture, shared, &pairs, [input, out])?;
            }

            let combine = with_routes(kernel!("experts_combine")).include(shader!("include/activation"));
            let args = [to.width(self.out), chosen, shared.is_some().into(), stride, count, float(scale)];
            to.launch_rows(&combine, &[scores, routes, results, out], &args, &band, 1)?;
        }
        Ok(())
    }
}
