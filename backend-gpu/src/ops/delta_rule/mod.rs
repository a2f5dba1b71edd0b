//! `DeltaRule`: one launch for the sequences that go a token at a time, and three for those that go in chunks.

mod tuning;

use everyarch_backend_api::ops::{DeltaRule, Recurrence};
use everyarch_backend_api::{CacheKind, Form, OpKind, Result, StateGroup};

use crate::abi::{
    DELTA_CHUNK, DELTA_HEAD, DELTA_TAPS, DeltaArguments, DeltaChunk, DeltaWork, DeltaWorkspace, NONE,
    stride_of,
};
use crate::activation;
use crate::device::{Allocation, Kernel};
use crate::kv_cache::{cache_of, state_heads};
use crate::lowering::{Launcher, Lowered, Lowering, State};
use crate::tuning::Tuning;
use crate::upload::{Extent, GRAPH_ROWS, Section, Upload};

const HEAD: usize = DELTA_HEAD as usize;
const CHUNK: usize = DELTA_CHUNK as usize;

/// The tokens from which a sequence goes in chunks, unless tuning raises it. Two more launches cost about as much.
const LEAST_CHUNKED: u32 = 16;

// No graph needs the chunked form, and that form fills the convolution's window from the step alone.
const _: () = assert!(LEAST_CHUNKED as usize > GRAPH_ROWS && LEAST_CHUNKED >= DELTA_TAPS);
const _: () = assert!(HEAD == StateGroup::MAX_HEAD_SIZE && DELTA_TAPS as usize == StateGroup::MAX_TAPS);

pub(super) fn lower(op: DeltaRule, cx: &mut Lowering<'_>) -> Result<Lowered> {
    let Recurrence { layer, convolution, log_rates, step_biases, norm, gate } = op.recurrence;
    let &mut Layers { group, form, .. } = cx.state()?;
    let (pool, heads) = state_heads(layer, cx)?;
    let gates_width = cx.program.shape(op.gates).width;
    let arguments = DeltaArguments {
        input: cx.value(op.input),
        gates: cx.value(op.gates).plus(2 * (gates_width - 2 * group.value_heads)),
        out: cx.value(op.out),
        convolution: cx.weight(convolution),
        log_rates: cx.weight(log_rates),
        step_biases: cx.weight(step_biases),
        gain: cx.weight(norm.gain),
        pool,
        heads: cx.allocator.table(heads.len(), || heads)?,
        gate: activation::constants(gate).unwrap_or(activation::IDENTITY),
        input_stride: stride_of(cx.program.shape(op.input).width) as u32,
        gates_stride: stride_of(gates_width) as u32,
        key_heads: group.key_heads as u32,
        value_heads: group.value_heads as u32,
        key_size: group.key_size as u32,
        value_size: group.value_size as u32,
        taps: group.taps as u32,
        epsilon: norm.epsilon,
        ..Default::default()
    };
    Ok(Lowered::new(move |launcher| launcher.states.get::<Layers>().launch(launcher, arguments))
        .in_form(form))
}

/// A list of work in the upload, and how much of it the step fills.
#[derive(Default)]
struct List<T> {
    section: Section<T>,
    length: usize,
}

impl<T: bytemuck::Pod> List<T> {
    fn push(&mut self, item: T, bytes: &mut [u8]) {
        self.section.of(bytes)[self.length] = item;
        self.length += 1;
    }
}

/// The form for prompts.
struct Chunked {
    /// In the order in which they run.
    kernels: [Kernel; 3],
    /// The arrays of a [`DeltaWorkspace`].
    workspace: [Allocation; 4],
    least_tokens: u32,
}

impl Chunked {
    fn new(group: &StateGroup, cx: &mut Lowering<'_>) -> Result<Self> {
        let kernel = |stem| cx.kernel(stem).map(|kernel| kernel.serving(OpKind::DeltaRule, Form::Tuned));
        let kernels = [kernel("delta_rule_prepare")?, kernel("delta_rule_scan")?, kernel("delta_rule_norm")?];
        let mut array =
            |heads: usize, bytes: usize| cx.allocator.scratch(cx.target.limits.tokens * heads * bytes);
        let workspace = [
            array(group.key_heads, 2 * HEAD * 2)?,
            array(group.value_heads, 2 * CHUNK * 2)?,
            array(group.value_heads, 2 * 4)?,
            array(group.value_heads, HEAD * 4)?,
        ];
        Ok(Self { kernels, workspace, least_tokens: LEAST_CHUNKED })
    }
}

/// What all the layers share: their kernels, and their work in the step.
struct Layers {
    group: StateGroup,
    form: Form,
    /// The index of the state's cache, and the blocks in each of its entries.
    cache: usize,
    parts: u32,
    recurrent: Kernel,
    /// `None` where every sequence goes a token at a time.
    chunked: Option<Chunked>,
    short: List<DeltaWork>,
    long: List<DeltaWork>,
    chunks: List<DeltaChunk>,
}

impl Layers {
    fn launch(&self, launcher: &mut Launcher<'_>, layer: DeltaArguments) -> Result<()> {
        let (upload, StateGroup { key_heads, value_heads, .. }) = (launcher.upload, self.group);
        let short =
            DeltaArguments { tables: upload.at(upload.tail), work: upload.at(self.short.section), ..layer };
        launcher.launch(&self.recurrent, [self.short.length, value_heads, 1], &short)?;
        let Some(Chunked { kernels: [prepare, scan, norm], workspace, .. }) = &self.chunked else {
            return Ok(());
        };
        let [units, mixes, factors, values] = workspace.each_ref().map(Allocation::pointer);
        let long = DeltaArguments {
            work: upload.at(self.long.section),
            chunks: upload.at(self.chunks.section),
            workspace: DeltaWorkspace { units, mixes, factors, values },
            ..short
        };
        let sharing = value_heads / key_heads;
        launcher.launch(
            prepare,
            [self.chunks.length, key_heads, sharing.div_ceil(prepare.columns()) + sharing],
            &long,
        )?;
        launcher.launch(scan, [self.long.length, value_heads, HEAD / scan.columns()], &long)?;
        launcher.launch(norm, [self.chunks.length, value_heads, 1], &long)
    }
}

impl State for Layers {
    fn new(cx: &mut Lowering<'_>) -> Result<Self> {
        let (program, target) = (cx.program, cx.target);
        let group = *program.state().expect("a layer has a group");
        let is_whole = [group.key_size, group.value_size] == [HEAD; 2];
        let form = if is_whole { cx.form(OpKind::DeltaRule) } else { Form::Plain };
        let recurrent =
            cx.kernel(if form == Form::Tuned { "delta_rule_recurrent" } else { "delta_rule_plain" })?;
        let has_chunks = form == Form::Tuned
            && !target.settings.batch_invariant
            && target.limits.tokens >= LEAST_CHUNKED as usize;
        let cache = cache_of(CacheKind::State, cx);
        let (short, long, chunks) = Default::default();
        Ok(Self {
            group,
            form,
            cache,
            parts: program.caches()[cache].parts as u32,
            recurrent: recurrent.serving(OpKind::DeltaRule, form),
            chunked: has_chunks.then(|| Chunked::new(&group, cx)).transpose()?,
            short,
            long,
            chunks,
        })
    }

    fn arrange(&mut self, extent: Extent, cursor: &mut usize) {
        let long = extent.sequences.min(extent.rows / LEAST_CHUNKED as usize);
        // These lengths are a graph's frozen grids.
        self.short = List { section: Section::next(cursor, extent.sequences), length: extent.sequences };
        self.long = List { section: Section::next(cursor, long), length: 0 };
        self.chunks = List { section: Section::next(cursor, extent.rows / CHUNK + long), length: 0 };
    }

    fn pack(&mut self, upload: &Upload, bytes: &mut [u8]) {
        let least_chunked = self.chunked.as_ref().map_or(u32::MAX, |chunked| chunked.least_tokens);
        self.short.length = 0;
        for (index, span) in upload.spans.iter().enumerate() {
            let (row, tokens, table) = (span.row, span.tokens, upload.table(self.cache, index));
            let from = if span.position == 0 { NONE } else { table };
            // A row of padding starts at position 0 and keeps nothing, so it touches no state at all.
            let to = if span.is_padding { NONE } else { table + self.parts };
            let list = if tokens < least_chunked { &mut self.short } else { &mut self.long };
            list.push(DeltaWork { row, tokens, from, to }, bytes);
            if tokens >= least_chunked {
                for earlier in (0..tokens).step_by(CHUNK) {
                    let tokens = DELTA_CHUNK.min(tokens - earlier);
                    self.chunks.push(DeltaChunk { row: row + earlier, tokens, earlier, from }, bytes);
                }
            }
        }
        self.short.section.of(bytes)[self.short.length..].fill(DeltaWork::default());
    }

    fn tuning(&self) -> Option<Tuning> {
        self.chunked.as_ref().map(|_| Tuning { contests: 1, run: tuning::tune })
    }
}
