//! `Attention`: tuned kernels for decode and prefill, whose work `planner` lists in each upload, or the plain one.

mod merge;
mod planner;
mod regrouping;
mod splitting;
mod tuning;

use std::f32::consts::LOG2_E;

use everyarch_backend_api::ops::Attention;
use everyarch_backend_api::{Form, KvGroup, Op, OpKind, Result, Rows};

pub(crate) use self::merge::Merge;
use self::merge::SeparateKernels;
use self::planner::{AttentionPlanner, Span, WorkCounts, WorkLists, cache_suffix, places, window_of};
use self::splitting::Splitter;
use crate::abi::{AttentionArguments, AttentionMerge, AttentionWork, stride_of};
use crate::device::{Allocation, Kernel, MAX_GRID};
use crate::kv_cache::{LayerPlace, cache_of};
use crate::lowering::{Launcher, Lowered, Lowering, State, fusible_after};
use crate::tuning::Tuning;
use crate::upload::{Extent, Section, Upload};

pub(super) fn lower(op: Attention, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let layer = Layer::new(op, cx)?;
    let is_tuned = cx.state::<Groups>()?.all[layer.place.group].planner.is_some();
    Ok(Lowered::new(move |launcher| layer.launch(launcher)).in_form(if is_tuned {
        Form::Tuned
    } else {
        Form::Plain
    }))
}

/// The attention after the op `rope` and the `GatherColumns` after that, as one launch, if they can be.
pub(super) fn regrouping_after(rope: usize, cx: &mut Lowering<'_>) -> Result<Option<Layer>> {
    let program = cx.program;
    let Some(Op::Attention(op)) = fusible_after(program, rope) else { return Ok(None) };
    let Some(Op::GatherColumns(gather)) = fusible_after(program, rope + 1) else { return Ok(None) };
    let Some(places) = regrouping::invert(program.order(gather.order), program.shape(op.out).width) else {
        return Ok(None);
    };
    let mut layer = Layer::new(op, cx)?;
    layer.arguments = AttentionArguments {
        // The gather's result may have the queries' buffer, which other blocks still read, so attention works in place.
        queries: layer.arguments.out,
        places: cx.allocator.table(places.len(), || places)?,
        regrouped: cx.value(gather.out),
        regrouped_stride: stride_of(program.shape(gather.out).width) as u32,
        ..layer.arguments
    };
    Ok(Some(layer))
}

/// `AttentionArguments::scale` and `cap_scale`.
fn scales(group: &KvGroup) -> (f32, f32) {
    let root = (group.key_size as f32).sqrt();
    match group.score_cap {
        Some(cap) => (LOG2_E * cap, 2.0 * LOG2_E * group.score_scale / cap),
        // The usual scale is rounded once, not twice.
        None if group.score_scale == root.recip() => (LOG2_E / root, 0.0),
        None => (LOG2_E * group.score_scale, 0.0),
    }
}

/// One op.
#[derive(Clone, Copy)]
pub(super) struct Layer {
    place: LayerPlace,
    pub(super) arguments: AttentionArguments,
}

impl Layer {
    fn new(op: Attention, cx: &mut Lowering<'_>) -> Result<Self> {
        let (group, place) = (cx.program.kv_group(op.kv), LayerPlace::new(op.kv, cx)?);
        let [partial_sums, partial_scales, counters] =
            cx.state::<Groups>()?.all[place.group].workspace.each_ref().map(Allocation::pointer);
        let (scale, cap_scale) = scales(group);
        let arguments = AttentionArguments {
            queries: cx.value(op.queries),
            sinks: cx.weight(op.sinks),
            out: cx.value(op.out),
            partial_sums,
            partial_scales,
            counters,
            group: (group.heads / group.kv_heads) as u32,
            scale,
            cap_scale,
            window: window_of(group) as u32,
            ..Default::default()
        };
        Ok(Self { place, arguments })
    }

    pub(super) fn is_all_decode(&self, launcher: &Launcher<'_>) -> bool {
        let group = &launcher.states.get::<Groups>().all[self.place.group];
        group.planner.is_some() && group.work.grids.prefill == 0
    }

    pub(super) fn launch(&self, launcher: &mut Launcher<'_>) -> Result<()> {
        let (upload, group) = (launcher.upload, &launcher.states.get::<Groups>().all[self.place.group]);
        let ((cache, rows), work) = (self.place.in_step(launcher), &group.work);
        let by_row =
            AttentionArguments { items: rows, cache, merges: upload.at(work.merges), ..self.arguments };
        let Some(planner) = &group.planner else {
            let heads = (cache.kv_heads * by_row.group) as usize;
            return launcher.launch(&group.plain, [launcher.rows(Rows::Tokens), heads, 1], &by_row);
        };
        let separate = group.separate.as_ref().filter(|_| planner.merge == Merge::Separate);
        let lists = [
            (separate.map_or(&planner.decode, |kernels| &kernels.decode), work.decode, work.grids.decode),
            (&planner.prefill, work.prefill, work.grids.prefill),
        ];
        for (list, (kernel, items, blocks)) in lists.into_iter().enumerate() {
            let (items, blocks) = (upload.at(items), blocks.min(MAX_GRID));
            let item_count = upload.at(work.counts).plus(4 * list);
            let arguments = AttentionArguments { items, item_count, item_stride: blocks as u32, ..by_row };
            launcher.launch(kernel, [cache.kv_heads as usize, blocks, 1], &arguments)?;
            let may_follow =
                upload.extent.is_graph || work.grids.merges > 0 || arguments.regrouped_stride > 0;
            if let Some(kernels) = separate.filter(|_| list == 0 && may_follow) {
                launcher.launch(&kernels.merge, [cache.kv_heads as usize, blocks, 1], &arguments)?;
            }
        }
        let Some((_, merge)) = group.splitter.as_ref().filter(|_| work.is_prefill_split) else {
            return Ok(());
        };
        let arguments = AttentionArguments {
            items: upload.at(work.prefill),
            item_count: upload.at(work.counts).plus(4),
            item_stride: work.grids.prefill as u32,
            merges: upload.at(work.prefill_merges),
            ..by_row
        };
        launcher.launch(merge, [cache.kv_heads as usize, work.grids.prefill, 1], &arguments)
    }
}

/// One KV group's kernels and workspace, and its work in the step.
struct Group {
    /// `None` where the plain kernel serves.
    planner: Option<AttentionPlanner>,
    /// `None` there too, and in the batch-invariant setting.
    separate: Option<SeparateKernels>,
    /// With the kernel that merges its parts. `None` where a prompt's sums must not depend on the step.
    splitter: Option<(Splitter, Kernel)>,
    plain: Kernel,
    cache: usize,
    workspace: [Allocation; 3],
    work: StepWork,
}

/// Where a group's work is in the upload, and how much of it there is.
#[derive(Default)]
struct StepWork {
    /// The lengths of the two lists of work below.
    counts: Section<u32>,
    decode: Section<AttentionWork>,
    prefill: Section<AttentionWork>,
    merges: Section<AttentionMerge>,
    prefill_merges: Section<AttentionMerge>,
    grids: WorkCounts,
    is_prefill_split: bool,
}

impl Group {
    fn new(group: &KvGroup, cx: &mut Lowering<'_>) -> Result<Self> {
        let plain = cx.kernel(&format!("attention_plain{}", cache_suffix(group.format)))?;
        // The plain kernel's block is one warp.
        let mut planner = AttentionPlanner::new(cx, group, plain.threads())?;
        let mut separate = None;
        if let Some(planner) = planner.as_mut().filter(|planner| !planner.invariant) {
            planner.merge = cx.target.tuner.forced_merge.unwrap_or(Merge::Fused);
            separate = Some(SeparateKernels::new(cx, group)?);
        }
        let largest = Extent::largest(cx.target.limits);
        let (parts, queries, slices) = planner.as_ref().map_or((0, 0, 0), |planner| {
            let parts = planner.capacity(largest.rows, largest.sequences).merges * group.kv_heads;
            (parts, planner.decode.rows(), planner.decode.threads() / plain.threads())
        });
        // Prefill runs after decode, and takes over its workspace.
        let (mut splitter, mut rows) = (None, parts * queries);
        if let Some(planner) = planner.as_ref().filter(|planner| !planner.invariant) {
            let places = places(cx.target.card, &planner.prefill, plain.threads());
            let own = Splitter { places, kv_heads: group.kv_heads, unit: planner.prefill.columns() };
            let tiles = planner.capacity(largest.rows, largest.sequences).prefill;
            rows = rows.max(own.most_parts(tiles) * group.kv_heads * planner.prefill.rows());
            let merge = format!("attention_merge_prefill_h{}{}", group.key_size, cache_suffix(group.format));
            splitter = Some((own, cx.kernel(&merge)?));
        }
        let workspace = [
            cx.allocator.scratch(rows * group.value_size * 4)?,
            cx.allocator.scratch(rows * slices * 8)?,
            cx.allocator.zeroed(parts * slices * 4)?,
        ];
        let plain = plain.serving(OpKind::Attention, Form::Plain);
        Ok(Self {
            planner,
            splitter,
            separate,
            plain,
            cache: cache_of(group.kind(), cx),
            workspace,
            work: StepWork::default(),
        })
    }
}

struct Groups {
    all: Vec<Group>,
    spans: Vec<Span>,
}

impl State for Groups {
    fn new(cx: &mut Lowering<'_>) -> Result<Self> {
        let all = cx.program.kv_groups().iter().map(|group| Group::new(group, cx)).collect::<Result<_>>()?;
        Ok(Self { all, spans: Vec::with_capacity(Extent::largest(cx.target.limits).sequences) })
    }

    fn arrange(&mut self, extent: Extent, cursor: &mut usize) {
        for Group { planner, splitter, work, .. } in &mut self.all {
            let Some(planner) = planner else { continue };
            let room = planner.capacity(extent.rows, extent.sequences);
            let parts = splitter
                .filter(|_| !extent.is_graph)
                .map_or(0, |(splitter, _)| splitter.most_parts(room.prefill));
            work.counts = Section::next(cursor, 2);
            work.decode = Section::next(cursor, room.decode);
            work.prefill = Section::next(cursor, room.prefill.max(parts));
            work.merges = Section::next(cursor, room.merges);
            work.prefill_merges = Section::next(cursor, parts);
            (work.grids, work.is_prefill_split) = (planner.frozen_grids(extent.sequences), false);
        }
    }

    fn pack(&mut self, upload: &Upload, bytes: &mut [u8]) {
        for Group { planner, splitter, cache, work, .. } in &mut self.all {
            let Some(planner) = planner else { continue };
            // A graph has only the kernel of single tokens, so a sequence goes in pieces which that one takes.
            let most = if upload.extent.is_graph { planner.decode_tokens() } else { u32::MAX };
            self.spans.clear();
            for (index, span) in upload.spans.iter().enumerate() {
                self.spans.extend((0..span.tokens).step_by(most as usize).map(|first| Span {
                    row: span.row + first,
                    tokens: most.min(span.tokens - first),
                    position: span.position + first,
                    table: upload.table(*cache, index),
                }));
            }
            let (decode, rest) = bytes[work.decode.range().start..].split_at_mut(work.decode.range().len());
            let (prefill, rest) = rest.split_at_mut(work.prefill.range().len());
            let lists = WorkLists {
                decode: bytemuck::cast_slice_mut(decode),
                prefill: bytemuck::cast_slice_mut(prefill),
                merges: bytemuck::cast_slice_mut(&mut rest[..work.merges.range().len()]),
            };
            work.grids = planner.plan(&self.spans, lists);
            if let Some((splitter, _)) = splitter.filter(|_| !upload.extent.is_graph) {
                let (before, merges) = bytes.split_at_mut(work.prefill_merges.range().start);
                let merges = bytemuck::cast_slice_mut(&mut merges[..work.prefill_merges.range().len()]);
                let tiles = work.grids.prefill;
                work.grids.prefill = splitter.split(work.prefill.of(before), tiles, merges);
                work.is_prefill_split = work.grids.prefill > tiles;
            }
            let WorkCounts { decode, prefill, .. } = work.grids;
            work.counts.of(bytes).copy_from_slice(&[decode, prefill].map(|count| count as u32));
        }
    }

    fn tuning(&self) -> Option<Tuning> {
        Some(Tuning { contests: self.all.len(), run: tuning::tune })
    }
}
