//! A program's memory on the device.

use std::collections::HashMap;

use everyarch_backend_api::{Limits, Program, Result, Weights};
use wgpu::Buffer;

use crate::feed::Feed;
use crate::gpu::Gpu;
use crate::kernel::PACK;
use crate::memory_plan::{MemoryPlan, Stored, WORKSPACES};
use crate::pool::Pool;
use crate::tensor::Tensor;
use crate::weights;

/// A row for each slot, with a word for each token of the vocabulary.
pub(crate) struct Slots {
    pub(crate) counts: Tensor,
    /// A draw's logits after its biases, mask and penalties. Between draws, the logits that were held.
    pub(crate) logits: Tensor,
}

pub(crate) struct Storage {
    pub(crate) weights: HashMap<Stored, Tensor>,
    pub(crate) orders: Vec<Buffer>,
    pub(crate) buffers: Vec<Tensor>,
    pub(crate) pool: Pool,
    pub(crate) feed: Feed,
    /// If the program samples.
    pub(crate) slots: Option<Slots>,
    pub(crate) last_tokens: Buffer,
    pub(crate) results: Buffer,
    pub(crate) masks: Buffer,
    /// They pass data from one launch of an op to the next.
    pub(crate) workspaces: [Buffer; WORKSPACES],
    /// Fills a binding that a launch does not read.
    pub(crate) unused: Buffer,
}

impl Storage {
    pub(crate) fn new(
        gpu: &Gpu,
        program: &Program,
        limits: &Limits,
        plan: &MemoryPlan,
        source: Weights<'_>,
    ) -> Result<Self> {
        let orders = program.orders().iter().map(|order| gpu.constants(order));
        let slots =
            plan.slots.map(|rows| Ok(Slots { counts: rows.allocate(gpu)?, logits: rows.allocate(gpu)? }));
        let [first, second, third] = plan.workspace_bytes.map(|bytes| gpu.storage(bytes));
        Ok(Self {
            pool: plan.pool.allocate(gpu)?,
            orders: orders.collect::<Result<_>>()?,
            buffers: plan.buffers.iter().map(|split| split.allocate(gpu)).collect::<Result<_>>()?,
            feed: Feed::new(gpu, &plan.feed)?,
            slots: slots.transpose()?,
            last_tokens: gpu.storage(limits.sequences * size_of::<u32>())?,
            results: gpu.storage(plan.result_bytes)?,
            masks: gpu.storage(plan.mask_bytes)?,
            workspaces: [first?, second?, third?],
            unused: gpu.storage(size_of::<[f32; PACK]>())?,
            weights: weights::load(gpu, program, plan, source)?,
        })
    }
}
