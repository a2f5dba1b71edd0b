//! How a kernel's source is put together from `shaders/`.

use everyarch_backend_api::{DType, Form};
use wgpu::Features;

/// Threads in a workgroup, unless a kernel says otherwise.
pub(crate) const THREADS: usize = 64;
/// Threads in the workgroup of a kernel that gives a whole long row to one.
pub(crate) const ROW_THREADS: usize = 256;
/// Elements that a thread loads at once. Rows and heads are padded to a multiple of it.
pub(crate) const PACK: usize = 8;
/// Floats in a vector.
pub(crate) const QUAD: usize = 4;

/// The text of `shaders/NAME.wgsl`.
macro_rules! shader {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $name, ".wgsl"))
    };
}

/// The [`Kernel`] whose entry point is in `shaders/NAME.wgsl`.
macro_rules! kernel {
    ($name:literal) => {
        $crate::kernel::Kernel::new($name, $crate::kernel::shader!($name))
    };
}

pub(crate) use {kernel, shader};

/// One pipeline. Most sizes are arguments instead of constants, so that a model needs about a dozen.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub(crate) name: &'static str,
    /// Whether it is the tuned one, if its op has two forms.
    is_tuned: Option<bool>,
    format: Option<DType>,
    reduces: bool,
    threads: usize,
    text: String,
}

impl Kernel {
    pub(crate) fn new(name: &'static str, text: &str) -> Self {
        Self { name, is_tuned: None, format: None, reduces: false, threads: THREADS, text: text.into() }
    }

    /// Marks it as one of an op's two forms, which makes it appear in reports.
    pub(crate) fn of_form(self, form: Form) -> Self {
        Self { is_tuned: Some(form == Form::Tuned), ..self }
    }

    pub(crate) fn form(&self) -> Option<Form> {
        self.is_tuned.map(|is_tuned| if is_tuned { Form::Tuned } else { Form::Plain })
    }

    /// Gives it `Pack`, `pack` and `unpack` for elements of `dtype`.
    pub(crate) fn format(self, dtype: DType) -> Self {
        Self { format: Some(dtype), ..self }
    }

    /// Gives it `Thread`, `group_sum` and `group_max`.
    pub(crate) fn reductions(self) -> Self {
        Self { reduces: true, ..self }
    }

    /// Sets its `THREADS`.
    pub(crate) fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    pub(crate) fn include(mut self, text: &str) -> Self {
        self.text += text;
        self
    }

    pub(crate) fn constant(self, name: &str, value: usize) -> Self {
        self.include(&format!("const {name} = {value}u;\n"))
    }

    pub(crate) fn flag(self, name: &str, value: bool) -> Self {
        self.include(&format!("const {name} = {value};\n"))
    }

    /// The whole module, for a device with `features`.
    pub(crate) fn source(&self, features: Features) -> String {
        let format = match self.format {
            None => "",
            Some(DType::F16) if features.contains(Features::SHADER_F16) => shader!("formats/f16"),
            Some(DType::F16) => shader!("formats/f16_packed"),
            Some(DType::BF16) => shader!("formats/bf16"),
            Some(DType::F32) => shader!("formats/f32"),
        };
        let reduce = match self.reduces {
            false => "",
            true if features.contains(Features::SUBGROUP) => shader!("reduce/subgroups"),
            true => shader!("reduce/workgroup"),
        };
        let threads = format!("const THREADS = {}u;\n", self.threads);
        // A format comes first, because `enable` must.
        [format, reduce, &threads, shader!("include/types"), &self.text].concat()
    }
}
