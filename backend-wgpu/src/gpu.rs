//! An open wgpu device, whose failures become the seam's errors.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};

use everyarch_backend_api::{Error, ErrorKind, Result};
use wgpu::{Buffer, BufferUsages, CommandEncoder, ComputePipeline, ErrorFilter, Features, SubmissionIndex};

use crate::Options;
use crate::kernel::Kernel;

/// Larger buffers get an allocation of their own, so little memory is lost between them.
const SHARED_ALLOCATION: u64 = 16 << 20;
/// Keeps every index of a kernel within 32 bits, and every buffer within what drivers allocate.
const LARGEST_BINDING: u64 = 1 << 30;
/// The workgroup memory that WebGPU promises. No more is asked for, so a kernel that needs more fails anywhere.
pub(crate) const WORKGROUP_BYTES: u32 = 16 << 10;

pub(crate) struct Gpu {
    pub(crate) adapter: wgpu::Adapter,
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    /// The most bytes in any buffer.
    pub(crate) binding_limit: usize,
    /// The first failure that no call could be blamed for. The device is not used after it.
    failure: Arc<OnceLock<Error>>,
    pub(crate) pipelines: Mutex<HashMap<Kernel, ComputePipeline>>,
}

/// A request to map a buffer, which is answered when the device has finished with it.
pub(crate) struct Mapping(mpsc::Receiver<std::result::Result<(), wgpu::BufferAsyncError>>);

impl Mapping {
    /// Maps `buffer`'s first `bytes` once `encoder`'s commands have run.
    pub(crate) fn after(encoder: &CommandEncoder, buffer: &Buffer, mode: wgpu::MapMode, bytes: u64) -> Self {
        let (sender, receiver) = mpsc::sync_channel(1);
        // Nobody listens if the runner was dropped first.
        encoder.map_buffer_on_submit(buffer, mode, ..bytes, move |outcome| _ = sender.send(outcome));
        Self(receiver)
    }

    /// Call it after [`Gpu::wait`] for the submission.
    pub(crate) fn finish(&self) -> Result<()> {
        self.0.recv().map_err(failed)?.map_err(failed)
    }
}

pub(crate) fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Device, format!("the Vulkan device failed: {cause}"))
}

fn lost(cause: &str) -> Error {
    Error::new(ErrorKind::Device, format!("the Vulkan device was lost: {cause}"))
        .help("the driver resets a GPU that faults or takes too long over one step; `dmesg` says which")
}

fn translate(error: wgpu::Error) -> Error {
    match error {
        wgpu::Error::OutOfMemory { .. } => {
            Error::new(ErrorKind::OutOfMemory, "the Vulkan device is out of memory")
                .help("lower --max-total-tokens or --max-num-seqs, or close other programs that use the GPU")
        }
        other => failed(other),
    }
}

impl Gpu {
    pub(crate) fn open(adapter: wgpu::Adapter, options: Options) -> Result<Self> {
        let mut wanted = Features::IMMEDIATES | Features::TIMESTAMP_QUERY;
        wanted.set(Features::SHADER_F16, options.f16);
        wanted.set(Features::SUBGROUP, options.subgroups);
        let limits = adapter.limits();
        let binding_limit =
            limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(LARGEST_BINDING);
        let request = adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: wanted & adapter.features(),
            required_limits: wgpu::Limits { max_compute_workgroup_storage_size: WORKGROUP_BYTES, ..limits },
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: SHARED_ALLOCATION..SHARED_ALLOCATION,
            },
            ..Default::default()
        });
        let (device, queue) = pollster::block_on(request).map_err(|cause| {
            Error::new(ErrorKind::Unsupported, format!("{} did not open: {cause}", adapter.get_info().name))
                .help("update its Vulkan driver, or use --device cpu")
        })?;

        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error| _ = on_error.set(translate(error))));
        device.set_device_lost_callback(move |reason, message| {
            _ = on_loss.set(lost(&if message.is_empty() { format!("{reason:?}") } else { message }));
        });
        Ok(Self {
            adapter,
            device,
            queue,
            binding_limit: binding_limit as usize,
            failure,
            pipelines: Mutex::default(),
        })
    }

    pub(crate) fn has(&self, feature: Features) -> bool {
        self.device.features().contains(feature)
    }

    /// Runs `work`, and returns what wgpu reported meanwhile in preference to its own outcome, which
    /// is then only a consequence.
    pub(crate) fn checked<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let alive = || self.failure.get().cloned().map_or(Ok(()), Err);
        alive()?;
        let validation = self.device.push_error_scope(ErrorFilter::Validation);
        let internal = self.device.push_error_scope(ErrorFilter::Internal);
        let memory = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let outcome = work();
        let reported = [memory, internal, validation].map(|scope| pollster::block_on(scope.pop()));
        alive()?;
        reported.into_iter().flatten().next().map_or(outcome, |error| Err(translate(error)))
    }

    /// A buffer of zeros.
    pub(crate) fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<Buffer> {
        let descriptor =
            wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false };
        self.checked(|| Ok(self.device.create_buffer(&descriptor)))
    }

    /// A buffer of zeros for kernels.
    pub(crate) fn storage(&self, bytes: usize) -> Result<Buffer> {
        self.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
    }

    /// A buffer for kernels that holds `words`.
    pub(crate) fn constants(&self, words: &[u32]) -> Result<Buffer> {
        let buffer = self.storage(size_of_val(words))?;
        self.queue.write_buffer(&buffer, 0, bytemuck::cast_slice(words));
        Ok(buffer)
    }

    /// A buffer that the host can read.
    pub(crate) fn readback(&self, bytes: usize) -> Result<Buffer> {
        self.buffer(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    pub(crate) fn encoder(&self) -> CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    pub(crate) fn submit(&self, encoder: CommandEncoder) -> Result<SubmissionIndex> {
        self.checked(|| {
            self.queue.submit([encoder.finish()]).ok_or_else(|| failed("it refused its commands"))
        })
    }

    /// Waits for one submission and those before it, but for none after it.
    pub(crate) fn wait(&self, submission: SubmissionIndex) -> Result<()> {
        let request = wgpu::PollType::Wait { submission_index: Some(submission), timeout: None };
        // A device lost during the wait is the one failure that wgpu reports by panicking.
        self.checked(|| match catch_unwind(AssertUnwindSafe(|| self.device.poll(request))) {
            Ok(outcome) => outcome.map(drop).map_err(failed),
            Err(_) => Err(self.failure.get_or_init(|| lost("it stopped during a step")).clone()),
        })
    }

    /// Runs `encoder`'s commands to their end.
    pub(crate) fn run(&self, encoder: CommandEncoder) -> Result<()> {
        self.wait(self.submit(encoder)?)
    }

    /// Runs the pass that `record` fills, by the host's clock. The time includes one round trip to the device.
    pub(crate) fn time(&self, record: impl FnOnce(&mut wgpu::ComputePass<'_>)) -> Result<Duration> {
        let mut encoder = self.encoder();
        record(&mut encoder.begin_compute_pass(&Default::default()));
        let start = Instant::now();
        self.run(encoder)?;
        Ok(start.elapsed())
    }

    /// The first `bytes` of `source`, after `encoder`'s commands.
    pub(crate) fn download<T: bytemuck::Pod>(
        &self,
        mut encoder: CommandEncoder,
        source: &Buffer,
        bytes: usize,
    ) -> Result<Vec<T>> {
        let target = self.readback(bytes)?;
        encoder.copy_buffer_to_buffer(source, 0, &target, 0, bytes as u64);
        let mapping = Mapping::after(&encoder, &target, wgpu::MapMode::Read, bytes as u64);
        self.run(encoder)?;
        mapping.finish()?;
        Ok(bytemuck::pod_collect_to_vec(&target.get_mapped_range(..).map_err(failed)?))
    }

    /// Compiles `kernel`, the first time that it is asked for.
    pub(crate) fn pipeline(&self, kernel: &Kernel) -> Result<ComputePipeline> {
        let mut pipelines = self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pipeline) = pipelines.get(kernel) {
            return Ok(pipeline.clone());
        }
        let pipeline = self.compile(kernel.name, &kernel.source(self.device.features()))?;
        pipelines.insert(kernel.clone(), pipeline.clone());
        Ok(pipeline)
    }

    pub(crate) fn compile(&self, name: &str, source: &str) -> Result<ComputePipeline> {
        let (label, source) = (Some(name), wgpu::ShaderSource::Wgsl(source.into()));
        self.checked(|| {
            // SAFETY: every index in a kernel comes from a checked `Program`, a validated `Step` or a
            // rank among experts, no integer divisor is zero, and every loop counts up to such a bound.
            let module = unsafe {
                self.device.create_shader_module_trusted(
                    wgpu::ShaderModuleDescriptor { label, source },
                    wgpu::ShaderRuntimeChecks::unchecked(),
                )
            };
            Ok(self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: None,
                module: &module,
                entry_point: Some("main"),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            }))
        })
    }
}
