//! Attention over the pool: in tiles, whose contexts may be split and then merged, or plainly.

pub(super) mod tiles;

use everyarch_backend_api::ops::Attention;
use everyarch_backend_api::{Form, Limits, Program, Result};

use self::tiles::{TileList, Tiling};
use super::{Lower, Lowering, Needs};
use crate::feed::Section;
use crate::kernel::{Kernel, THREADS, kernel, shader};
use crate::launch::float;

impl Lower for Attention {
    fn needs(&self, program: &Program, limits: &Limits) -> Needs {
        Needs { workspace: tiles::partial_bytes(program.kv_group(self.kv), limits), ..Needs::default() }
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (group, cache) = (to.program.kv_group(self.kv), to.cache(self.kv));
        let (kv_heads, sinks) = (group.kv_heads, to.vector(self.sinks));
        let layer = [
            group.heads / kv_heads,
            kv_heads,
            group.key_size,
            group.value_size,
            float(group.score_scale),
            float(group.score_cap.unwrap_or(0.0)),
            tiles::window(group),
            self.sinks.is_some().into(),
        ];
        let args = [&layer[..], &cache.args].concat();
        let form = if tiles::fits(group) { to.settings.form } else { Form::Plain };
        let complete = |kernel: Kernel| kernel.of_form(form).include(shader!("include/attention"));
        let (tiles, partials) = (to.fed(Section::Tiles), &to.storage.workspaces[0]);

        for (band, [queries, out]) in to.bands([self.queries, self.out]) {
            if form == Form::Plain {
                let own = [sinks, out, to.fed(Section::Rows), queries];
                let kernel = cache.reader(complete(kernel!("attention_plain")), own.len());
                let depth = group.heads.div_ceil(THREADS);
                to.launch(&kernel, &[&own[..], &cache.buffers].concat(), &args, move |extent| {
                    ([band.rows.start, 0, 1], [band.used(extent), depth, 1])
                })?;
                continue;
            }
            for tiling in Tiling::covering(group, band.rows, to.settings.batch_invariant) {
                let own = [sinks, out, tiles, partials, queries];
                let kernel = complete(kernel!("attention_tiled"))
                    .reductions()
                    .constant("QUADS", tiling.quads)
                    .constant("SLICES", tiles::slices(group, tiling.quads));
                let list = to.tilings.iter().position(|known| *known == tiling).unwrap_or_else(|| {
                    to.tilings.push(tiling);
                    to.tilings.len() - 1
                });
                let buffers = [&own[..], &cache.buffers].concat();
                to.launch(&cache.reader(kernel, own.len()), &buffers, &args, move |extent| {
                    let TileList { first, tiles, span, splits } = extent.tile_lists[list];
                    ([first, span, splits], [tiles, kv_heads, splits])
                })?;
                let merge = complete(kernel!("attention_merge"));
                to.launch(&merge, &[sinks, out, tiles, partials], &args, move |extent| {
                    let TileList { first, tiles, span, splits } = extent.tile_lists[list];
                    ([first, span, splits], [tiles, kv_heads, usize::from(splits > 1)])
                })?;
            }
        }
        Ok(())
    }
}
