//! Turns each op into launches, once, at load. An op's file names its own shaders, and lists their buffers and
//! arguments in the order in which they declare them.

use everyarch_backend_api::{
    Form, KvLayer, Limits, Op, OpKind, Program, Result, Settings, Value, WeightId, for_each_op,
};
use wgpu::Buffer;

pub(crate) use self::attention::tiles::{Tile, TileList, Tiling, most_tiles_in_row};
pub(crate) use self::sample::records::{SampleParams, SampleResult, count_tokens};
use crate::feed::Section;
use crate::gpu::Gpu;
use crate::kernel::{Kernel, PACK};
use crate::launch::{Band, Call, Extent, Launch};
use crate::memory_plan::{Stored, WORKSPACES};
use crate::pool::LayerCache;
use crate::storage::Storage;
use crate::tensor::Part;
use crate::weights::Format;

macro_rules! declare {
    ($($module:ident: $name:ident,)*) => {
        $(mod $module;)*

        fn dispatch(op: &Op) -> &dyn Lower {
            match op {
                $(Op::$name(op) => op,)*
            }
        }
    };
}

for_each_op!(declare);

/// What an op asks of memory, beyond its values and its weights as they are given.
#[derive(Default)]
pub(crate) struct Needs {
    /// Bytes of the first workspace.
    pub(crate) workspace: usize,
    /// Elements of each workspace for each row of a band.
    pub(crate) workspace_widths: [usize; WORKSPACES],
    /// The most workgroups that a row adds to a dimension of a launch, if that is more than one.
    pub(crate) groups_in_row: usize,
    /// The weights that it reads [gated](Stored::gated).
    pub(crate) gated: Vec<WeightId>,
}

trait Lower {
    fn needs(&self, _program: &Program, _limits: &Limits) -> Needs {
        Needs::default()
    }

    fn lower(&self, to: &mut Lowering<'_>) -> Result<()>;
}

pub(crate) fn needs(op: &Op, program: &Program, limits: &Limits) -> Needs {
    dispatch(op).needs(program, limits)
}

/// A program as launches.
pub(crate) struct Lowered {
    /// Each op's.
    pub(crate) ops: Vec<Vec<Launch>>,
    /// One for each of [`Extent::tile_lists`]. Layers that are alike share theirs.
    pub(crate) tilings: Vec<Tiling>,
}

impl Lowered {
    /// Ops of the `faulty` kinds take their plain form, whatever the settings.
    pub(crate) fn new(
        gpu: &Gpu,
        program: &Program,
        storage: &Storage,
        settings: Settings,
        faulty: &[OpKind],
    ) -> Result<Self> {
        let mut to = Lowering { gpu, program, storage, settings, launches: Vec::new(), tilings: Vec::new() };
        let mut ops = Vec::new();
        for op in program.ops() {
            to.settings.form = if faulty.contains(&op.kind()) { Form::Plain } else { settings.form };
            dispatch(op).lower(&mut to)?;
            ops.push(std::mem::take(&mut to.launches));
        }
        Ok(Self { ops, tilings: to.tilings })
    }
}

/// What an op is lowered with, and to.
struct Lowering<'a> {
    gpu: &'a Gpu,
    program: &'a Program,
    storage: &'a Storage,
    /// With the form of the op at hand.
    settings: Settings,
    launches: Vec<Launch>,
    tilings: Vec<Tiling>,
}

impl<'a> Lowering<'a> {
    /// Adds a launch that each step [sizes](Launch::new).
    fn launch<const N: usize>(
        &mut self,
        kernel: &Kernel,
        buffers: &[&Buffer],
        args: &[usize],
        size: impl Fn(&Extent) -> ([usize; N], [usize; 3]) + Send + 'static,
    ) -> Result<()> {
        self.launches.push(Launch::new(kernel, Call::new(self.gpu, kernel, buffers, args)?, size));
        Ok(())
    }

    /// Adds a launch of `depth` workgroups for each row that a step has in `band`.
    fn launch_rows(
        &mut self,
        kernel: &Kernel,
        buffers: &[&Buffer],
        args: &[usize],
        band: &Band,
        depth: usize,
    ) -> Result<()> {
        let band = band.clone();
        self.launch(kernel, buffers, args, move |extent| ([], [band.used(extent), depth, 1]))
    }

    /// Each band, with its part of each of `values`, which have the same kind of row.
    fn bands<const N: usize>(&self, values: [Value; N]) -> Vec<(Band, [&'a Buffer; N])> {
        let kind = self.program.shape(values[0]).rows;
        let parts = values.map(|value| &self.storage.buffers[self.program.buffer(value).index()].parts);
        let band = |index: usize| Band { kind, rows: parts[0][index].rows.clone() };
        (0..parts[0].len()).map(|index| (band(index), parts.map(|parts| &parts[index].buffer))).collect()
    }

    fn width(&self, value: Value) -> usize {
        self.program.shape(value).width
    }

    /// Elements from one row of a value to the next.
    fn stride(&self, value: Value) -> usize {
        self.width(value).next_multiple_of(PACK)
    }

    /// A weight, as it is given or [gated](Stored::gated).
    fn parts(&self, id: WeightId, gated: bool) -> &'a [Part] {
        &self.storage.weights[&Stored { id, gated }].parts
    }

    fn format(&self, id: WeightId) -> Format {
        Format::of(self.program, id)
    }

    /// A gain or a bias, or a stand-in that the launch must not read.
    fn vector(&self, id: impl Into<Option<WeightId>>) -> &'a Buffer {
        id.into().map_or(&self.storage.unused, |id| &self.parts(id, false)[0].buffer)
    }

    fn fed(&self, section: Section) -> &'a Buffer {
        self.storage.feed.buffer(section)
    }

    fn cache(&self, kv: KvLayer) -> LayerCache<'a> {
        self.storage.pool.layer(self.program, &self.storage.feed, kv)
    }
}
