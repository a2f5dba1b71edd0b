//! The kernels that one program runs.

use everyarch_backend_api::{DType, Form, KvFormat, Limits, Op, Precision, Program, Result, Settings};

use crate::attention_plan::{AttentionPlanner, cache_suffix};
use crate::kernels::{Kernel, Modules};
use crate::linear_plan::LinearPlanner;
use crate::self_test::Forms;
use crate::{BlasLibrary, Card};

pub(crate) struct Plans {
    pub(crate) linear: LinearPlanner,
    /// By KV group; `None` where the plain kernel serves.
    pub(crate) attention: Vec<Option<AttentionPlanner>>,
    pub(crate) count_tokens: Kernel,
    pub(crate) plain_attention: Kernel,
    pub(crate) plain_int8_attention: Kernel,
    pub(crate) embed: Kernel,
    pub(crate) norm: Kernel,
    pub(crate) rope: Kernel,
    pub(crate) rope_any_head: Kernel,
    pub(crate) gather: Kernel,
    pub(crate) gather_columns: Kernel,
    pub(crate) sample: Kernel,
    pub(crate) finish_product: Kernel,
    pub(crate) random_matrix: Kernel,
    /// The library that may compete for products.
    pub(crate) library: Option<&'static dyn BlasLibrary>,
    wide_scale: f32,
}

impl Plans {
    pub(crate) fn new(
        modules: &Modules,
        card: &Card,
        program: &Program,
        limits: &Limits,
        forms: Forms,
        settings: Settings,
    ) -> Result<Self> {
        let (dtype, invariant) = (program.dtype(), settings.batch_invariant);
        let attention =
            |group| AttentionPlanner::new(modules, card, dtype, group, limits, forms.attention, invariant);
        let plain_attention =
            |format| modules.get(&format!("attention_plain{}", cache_suffix(format)), dtype);
        Ok(Self {
            linear: LinearPlanner::new(modules, dtype, card.multiprocessors, forms.linear, invariant)?,
            attention: program.kv_groups().iter().map(attention).collect::<Result<_>>()?,
            count_tokens: modules.get("count_tokens", dtype)?,
            plain_attention: plain_attention(KvFormat::Model)?,
            plain_int8_attention: plain_attention(KvFormat::Int8)?,
            embed: modules.get("embed", dtype)?,
            norm: modules.get("add_rms_norm", dtype)?,
            rope: modules.get("rope_store_kv", dtype)?,
            rope_any_head: modules.get("rope_store_kv_any_head", dtype)?,
            gather: modules.get("gather_rows", dtype)?,
            gather_columns: modules.get("gather_columns", dtype)?,
            sample: modules.get("sample", dtype)?,
            finish_product: modules.get("finish_product", dtype)?,
            random_matrix: modules.get("random_matrix", dtype)?,
            library: None,
            wide_scale: if dtype == DType::F16 && settings.headroom { card.wide_scale } else { 1.0 },
        })
    }

    /// What a buffer's values are multiplied by in memory.
    pub(crate) fn scale_of(&self, precision: Precision) -> f32 {
        if precision == Precision::Wide { self.wide_scale } else { 1.0 }
    }

    pub(crate) fn max_head_size(&self) -> usize {
        self.plain_attention.columns()
    }

    pub(crate) fn form(&self, program: &Program) -> Form {
        let is_plain = |op: &Op| match op {
            Op::Linear(_) => self.linear.is_plain(),
            Op::Attention(everyarch_backend_api::ops::Attention { kv, .. }) => {
                self.attention[kv.group.index()].is_none()
            }
            _ => false,
        };
        if program.ops().iter().any(is_plain) { Form::Plain } else { Form::Tuned }
    }
}
