//! The kernels, and how the source of each is put together from `shaders/`.

use everyarch_backend_api::{DType, Form, OpKind};
use wgpu::Features;

/// Threads in a workgroup, unless a kernel says otherwise.
pub(crate) const THREADS: usize = 64;
/// Threads in the workgroup of a kernel that gives a whole long row to one.
pub(crate) const ROW_THREADS: usize = 256;
/// Elements that a thread loads at once. Rows and heads are padded to a multiple of it.
pub(crate) const PACK: usize = 8;

/// What a kernel must know, when it is compiled, about one layer's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CacheShape {
    pub(crate) dtype: DType,
    /// Packs in a head.
    pub(crate) packs: usize,
    /// Buffers that the blocks are spread over.
    pub(crate) parts: usize,
}

/// One pipeline. Every other size is an argument, so that a model needs about a dozen of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    Embed(DType),
    AddRmsNorm,
    LinearStream { dtype: DType, rows: usize },
    LinearTiled(DType),
    LinearPlain(DType),
    HeadNorms,
    RopeStoreKv(CacheShape),
    AttentionTiled { cache: CacheShape, quads: usize },
    AttentionMerge,
    AttentionPlain(CacheShape),
    GatherRows,
    Sample,
    Random(DType),
    PeakBandwidth,
    PeakArithmetic,
}

macro_rules! shader {
    ($name:literal) => {
        include_str!(concat!("../shaders/", $name, ".wgsl"))
    };
}

impl Kernel {
    pub(crate) fn name(self) -> &'static str {
        self.file().0
    }

    fn file(self) -> (&'static str, &'static str) {
        macro_rules! named {
            ($name:literal) => {
                ($name, shader!($name))
            };
        }
        match self {
            Self::Embed(_) => named!("embed"),
            Self::AddRmsNorm => named!("add_rms_norm"),
            Self::LinearStream { .. } => named!("linear_stream"),
            Self::LinearTiled(_) => named!("linear_tiled"),
            Self::LinearPlain(_) => named!("linear_plain"),
            Self::HeadNorms => named!("head_norms"),
            Self::RopeStoreKv(_) => named!("rope_store_kv"),
            Self::AttentionTiled { .. } => named!("attention_tiled"),
            Self::AttentionMerge => named!("attention_merge"),
            Self::AttentionPlain(_) => named!("attention_plain"),
            Self::GatherRows => named!("gather_rows"),
            Self::Sample => named!("sample"),
            Self::Random(_) => named!("random"),
            Self::PeakBandwidth => named!("peak_bandwidth"),
            Self::PeakArithmetic => named!("peak_arithmetic"),
        }
    }

    /// The op and its form, for the kernels of `Linear` and `Attention`.
    pub(crate) fn role(self) -> Option<(OpKind, Form)> {
        match self {
            Self::LinearStream { .. } | Self::LinearTiled(_) => Some((OpKind::Linear, Form::Tuned)),
            Self::LinearPlain(_) => Some((OpKind::Linear, Form::Plain)),
            Self::AttentionTiled { .. } | Self::AttentionMerge => Some((OpKind::Attention, Form::Tuned)),
            Self::AttentionPlain(_) => Some((OpKind::Attention, Form::Plain)),
            _ => None,
        }
    }

    /// The whole module, for a device with `features`.
    pub(crate) fn source(self, features: Features) -> String {
        let format = |dtype| match dtype {
            DType::F16 if features.contains(Features::SHADER_F16) => shader!("formats/f16"),
            DType::F16 => shader!("formats/f16_packed"),
            DType::BF16 => shader!("formats/bf16"),
            DType::F32 => shader!("formats/f32"),
        };
        let reduce = match features.contains(Features::SUBGROUP) {
            true => shader!("reduce/subgroups"),
            false => shader!("reduce/workgroup"),
        };
        let (linear, lines) = (shader!("include/linear"), shader!("include/lines"));
        // A format comes first, because `enable` must.
        let includes = match self {
            Self::Embed(dtype) | Self::Random(dtype) => format(dtype).to_owned(),
            Self::AddRmsNorm | Self::HeadNorms | Self::Sample => reduce.to_owned(),
            Self::LinearStream { dtype, rows } => {
                [format(dtype), linear, reduce, &constant("ROWS", rows)].concat()
            }
            Self::LinearTiled(dtype) | Self::LinearPlain(dtype) => [format(dtype), linear].concat(),
            Self::RopeStoreKv(cache) => [format(cache.dtype), &cache.writer(5)].concat(),
            Self::AttentionTiled { cache, quads } => {
                [format(cache.dtype), &cache.reader(5), lines, reduce, &constant("QUADS", quads)].concat()
            }
            Self::AttentionMerge => lines.to_owned(),
            Self::AttentionPlain(cache) => [format(cache.dtype), &cache.reader(4)].concat(),
            Self::GatherRows | Self::PeakBandwidth | Self::PeakArithmetic => String::new(),
        };
        let threads = match self {
            Self::AddRmsNorm | Self::Sample | Self::PeakBandwidth | Self::PeakArithmetic => ROW_THREADS,
            _ => THREADS,
        };
        [&includes, &constant("THREADS", threads), shader!("include/types"), self.file().1].concat()
    }
}

fn constant(name: &str, value: usize) -> String {
    format!("const {name} = {value}u;\n")
}

impl CacheShape {
    /// The most buffers that a kernel binds before the cache's.
    pub(crate) const OTHER_BINDINGS: usize = 5;

    fn reader(self, first_binding: usize) -> String {
        let signature = "cache_load(place: Place) -> Pack";
        self.access(first_binding, "read", signature, |element| format!("return {element};"))
    }

    fn writer(self, first_binding: usize) -> String {
        let signature = "cache_store(place: Place, value: Pack)";
        self.access(first_binding, "read_write", signature, |element| format!("{element} = value; return;"))
    }

    /// WGSL cannot index a list of buffers, so this declares each part and a function that picks one.
    fn access(
        self,
        first_binding: usize,
        mode: &str,
        signature: &str,
        act: impl Fn(&str) -> String,
    ) -> String {
        let mut source = constant("PACKS", self.packs) + &constant("CACHE_PARTS", self.parts);
        let mut body = String::new();
        for part in 0..self.parts {
            let binding = first_binding + part;
            source +=
                &format!("@group(0) @binding({binding}) var<storage, {mode}> cache{part}: array<Pack>;\n");
            let action = act(&format!("cache{part}[place.index]"));
            body += &if part + 1 < self.parts {
                format!("if place.part == {part}u {{ {action} }}\n")
            } else {
                action
            };
        }
        format!("{source}fn {signature} {{\n{body}\n}}\n{}", shader!("include/cache"))
    }
}
