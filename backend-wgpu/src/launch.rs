//! Launches that are bound once, and sized by each step.

use std::ops::Range;

use everyarch_backend_api::{Form, Result, Rows};
use wgpu::ComputePass;

use crate::gpu::Gpu;
use crate::kernel::Kernel;
use crate::ops::TileList;

/// The most words that a kernel's `Args` has. Vulkan promises twice as many.
pub(crate) const MAX_ARGS: usize = 16;

/// A kernel with its buffers, and the arguments that no step changes.
pub(crate) struct Call {
    pipeline: wgpu::ComputePipeline,
    buffers: wgpu::BindGroup,
    args: Vec<usize>,
}

/// A float as an argument.
pub(crate) fn float(value: f32) -> usize {
    value.to_bits() as usize
}

impl Call {
    /// `buffers` are in the order of their bindings, and `args` are the last fields of `Args`.
    pub(crate) fn new(gpu: &Gpu, kernel: &Kernel, buffers: &[&wgpu::Buffer], args: &[usize]) -> Result<Self> {
        let pipeline = gpu.pipeline(kernel)?;
        let entries: Vec<_> = (0..)
            .zip(buffers)
            .map(|(binding, buffer)| wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() })
            .collect();
        let buffers = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some(kernel.name),
            layout: &pipeline.get_bind_group_layout(0),
            entries: &entries,
        });
        Ok(Self { pipeline, buffers, args: args.to_vec() })
    }

    /// `leading` are the first fields of `Args`.
    pub(crate) fn record(&self, pass: &mut ComputePass<'_>, leading: &[usize], grid: [usize; 3]) {
        let mut words = [0; MAX_ARGS];
        for (word, &arg) in words.iter_mut().zip(leading.iter().chain(&self.args)) {
            *word = arg as u32;
        }
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.buffers, &[]);
        pass.set_immediates(0, bytemuck::cast_slice(&words[..leading.len() + self.args.len()]));
        let [x, y, z] = grid.map(|groups| groups as u32);
        pass.dispatch_workgroups(x, y, z);
    }
}

/// How much work a step has.
#[derive(Default)]
pub(crate) struct Extent {
    pub(crate) tokens: usize,
    pub(crate) outputs: usize,
    pub(crate) tile_lists: Vec<TileList>,
}

/// Some rows of the buffers, which a step may or may not reach.
#[derive(Clone)]
pub(crate) struct Band {
    pub(crate) kind: Rows,
    pub(crate) rows: Range<usize>,
}

impl Band {
    /// How many of its rows a step has.
    pub(crate) fn used(&self, extent: &Extent) -> usize {
        let rows = if self.kind == Rows::Tokens { extent.tokens } else { extent.outputs };
        rows.min(self.rows.end).saturating_sub(self.rows.start)
    }
}

/// Adds a call to a pass, and says whether the step had work for it.
type Recorder = dyn Fn(&mut ComputePass<'_>, &Extent) -> bool + Send;

pub(crate) struct Launch {
    pub(crate) kernel: &'static str,
    pub(crate) form: Option<Form>,
    /// How often it has run.
    pub(crate) count: u64,
    recorder: Box<Recorder>,
}

impl Launch {
    /// `size` gives a step's leading arguments and its grid. An empty grid launches nothing.
    pub(crate) fn new<const N: usize>(
        kernel: &Kernel,
        call: Call,
        size: impl Fn(&Extent) -> ([usize; N], [usize; 3]) + Send + 'static,
    ) -> Self {
        let recorder = Box::new(move |pass: &mut ComputePass<'_>, extent: &Extent| {
            let (leading, grid) = size(extent);
            let has_work = !grid.contains(&0);
            if has_work {
                call.record(pass, &leading, grid);
            }
            has_work
        });
        Self { kernel: kernel.name, form: kernel.form(), count: 0, recorder }
    }

    /// Adds the launch to `pass`, if the step has work for it.
    pub(crate) fn record(&mut self, pass: &mut ComputePass<'_>, extent: &Extent) {
        self.count += u64::from((self.recorder)(pass, extent));
    }
}
