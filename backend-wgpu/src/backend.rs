//! The seam's [`Backend`], and the self-test that decides which kernels it trusts.

use std::sync::Arc;

use everyarch_backend_api::conformance::{Fault, SelfTests};
use everyarch_backend_api::{
    Backend, DType, DeviceInfo, Executor, Footprint, Form, Limits, Memory, Peaks, Program, Result, Settings,
    Shard,
};
use wgpu::Features;

use crate::adapters::BACKEND;
use crate::executor::WgpuExecutor;
use crate::gpu::Gpu;
use crate::memory_plan::MemoryPlan;
use crate::refusals::CAPABILITIES;
use crate::{Options, memory, peaks};

pub(crate) struct WgpuBackend {
    gpu: Arc<Gpu>,
    info: DeviceInfo,
    /// The most bytes in one part of a tensor.
    part_limit: usize,
    /// `None` in the copy that the self-test itself runs on.
    self_tests: Option<SelfTests>,
}

impl WgpuBackend {
    pub(crate) fn open(adapter: wgpu::Adapter, options: Options) -> Result<Self> {
        let gpu = Gpu::open(adapter, options)?;
        let about = gpu.adapter.get_info();
        let mut detail = format!("Vulkan, {} {}", about.driver, about.driver_info);
        for (feature, name) in [(Features::SHADER_F16, ", f16"), (Features::SUBGROUP, ", subgroups")] {
            if gpu.has(feature) {
                detail += name;
            }
        }
        let dtypes = &[DType::F16, DType::BF16, DType::F32];
        let info =
            DeviceInfo { backend: BACKEND, name: about.name, detail, dtypes, capabilities: CAPABILITIES };
        let part_limit =
            gpu.binding_limit.min(options.binding_limit.map_or(usize::MAX, |limit| limit.0 as usize));
        Ok(Self { gpu: Arc::new(gpu), info, part_limit, self_tests: Some(SelfTests::default()) })
    }

    /// The ops whose tuned form is wrong on this device, in a variant that `program` uses.
    fn faults(&self, program: &Program, invariant: bool) -> Result<Vec<Fault>> {
        let Some(tests) = &self.self_tests else { return Ok(Vec::new()) };
        let trusting = Self {
            gpu: self.gpu.clone(),
            info: self.info.clone(),
            part_limit: self.gpu.binding_limit,
            self_tests: None,
        };
        let faults = tests.faults(&trusting, program, invariant)?;
        for Fault { detail, .. } in &faults {
            tracing::warn!(
                "SELF-TEST FAILED: {detail}, so its plain form will serve, which is right but much slower\n  \
                 help: run `everyarch check`, and report its output with the card and driver version"
            );
        }
        Ok(faults)
    }
}

impl Backend for WgpuBackend {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> Result<Memory> {
        let report = self.gpu.device.generate_allocator_report();
        memory::measure(&self.gpu.adapter, report.map_or(0, |report| report.total_reserved_bytes))
    }

    fn peaks(&self) -> Result<Peaks> {
        peaks::measure(&self.gpu, self.memory()?.free.0 as usize)
    }

    fn footprint(&self, program: &Program, limits: &Limits, _: Settings) -> Result<Footprint> {
        Ok(MemoryPlan::new(&self.gpu, self.part_limit, program, limits)?.footprint())
    }

    fn load(&self, shards: &[Shard<'_>], limits: &Limits, settings: Settings) -> Result<Box<dyn Executor>> {
        let program = shards[0].program;
        let plan = MemoryPlan::new(&self.gpu, self.part_limit, program, limits)?;
        let is_tuned = settings.form == Form::Tuned;
        let faults = if is_tuned { self.faults(program, settings.batch_invariant)? } else { Vec::new() };
        let faulty: Vec<_> = faults.iter().map(|fault| fault.op).collect();
        Ok(Box::new(WgpuExecutor::new(&self.gpu, shards[0], limits, &plan, settings, &faulty)?))
    }
}

#[cfg(test)]
mod tests;
