//! Rotates heads and fills the cache. Any norms come first, in a launch of their own, because every binding
//! that they would add is one fewer for the pool. They write to a workspace, since `qkv` may have other readers.

use everyarch_backend_api::ops::{Heads, RopeStoreKv};
use everyarch_backend_api::{KvFormat, KvGroup, Limits, Program, Result};

use super::{Lower, Lowering, Needs};
use crate::feed::Section;
use crate::kernel::{PACK, THREADS, kernel, shader};
use crate::launch::float;
use crate::pool::head_packs;

/// The KV heads that are stored.
fn stored_heads(group: &KvGroup, heads: Heads) -> usize {
    if heads == Heads::Q { 0 } else { group.kv_heads }
}

/// `Heads` in `include/heads.wgsl`.
fn row_args(group: &KvGroup, heads: Heads, width: usize) -> [usize; 6] {
    let before_values = group.heads + if heads == Heads::Qkv { group.kv_heads } else { 0 };
    [
        group.heads,
        stored_heads(group, heads),
        group.key_size,
        group.value_size,
        before_values * group.key_size,
        width.next_multiple_of(PACK),
    ]
}

/// What a row holds when it turns. Keys that serve as values part from them at the norms.
fn rotated(op: &RopeStoreKv) -> Heads {
    if op.heads == Heads::Qk && op.norms.is_some() { Heads::Qkv } else { op.heads }
}

impl Lower for RopeStoreKv {
    fn needs(&self, program: &Program, _: &Limits) -> Needs {
        let width = self.norms.map_or(0, |_| rotated(self).width(program.kv_group(self.kv)));
        Needs { workspace_widths: [width, 0, 0], ..Needs::default() }
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()> {
        let (group, cache) = (to.program.kv_group(self.kv), to.cache(self.kv));
        let all_heads = group.heads + 2 * stored_heads(group, self.heads);
        let given = row_args(group, self.heads, to.width(self.qkv));
        let turning =
            self.norms.map_or(given, |_| row_args(group, rotated(self), rotated(self).width(group)));
        let [rows, turns] =
            [Section::Rows, Section::Turns(self.kv.group.index())].map(|section| to.fed(section));
        let groups = |heads: usize| (heads * head_packs(group)[0]).div_ceil(THREADS);
        let (kernel, depth) = match group.format {
            KvFormat::Model => (kernel!("rope_store_kv"), groups(all_heads)),
            KvFormat::Int8 => (
                kernel!("rope_store_int8").include(shader!("include/peak")),
                stored_heads(group, self.heads) + groups(group.heads),
            ),
        };
        let kernel = kernel.include(shader!("include/heads")).include(shader!("include/rope"));
        for (band, [mut qkv, queries]) in to.bands([self.qkv, self.queries]) {
            if let Some(norms) = self.norms {
                let kernel = kernel!("head_norms").reductions().include(shader!("include/heads"));
                let normed = &to.storage.workspaces[0];
                let buffers = [qkv, to.vector(norms.query), to.vector(norms.key), normed];
                let args = [&given[..], &turning, &[norms.values.into(), float(norms.epsilon)]].concat();
                to.launch_rows(&kernel, &buffers, &args, &band, all_heads)?;
                qkv = normed;
            }
            let own = [rows, turns, qkv, queries];
            let args = [&[band.rows.start, group.rope.frequencies.len()][..], &turning, &cache.args].concat();
            let buffers = [&own[..], &cache.buffers].concat();
            to.launch_rows(&cache.writer(kernel.clone(), own.len()), &buffers, &args, &band, depth)?;
        }
        Ok(())
    }
}
