//! Modules, their functions, and launches.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use everyarch_emulator_device::{
    Card, Code, Context, Error, Faults, Handles, Result, Shape, forbid_during_capture,
};

use super::context::current;
use super::device::{
    DEFAULT_SHARED, REGISTERS_PER_MULTIPROCESSOR, compute_capability, reserved_shared, version,
};
use super::stream::stream;
use super::{Out, invalid_value, not_null, put};
use crate::image;
use crate::machine::Launch;
use crate::ptx::Entry;

const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;
/// Each of a multiprocessor's four schedulers has a quarter of its registers.
const SCHEDULERS: u32 = 4;

struct Module {
    /// Each kernel's name and handle.
    functions: Vec<(String, usize)>,
    is_unloaded: Arc<AtomicBool>,
}

struct Function {
    entry: Arc<Entry>,
    context: Weak<Context>,
    card: &'static Card,
    /// A thread's registers. Without a cubin they are unknown, and set no limit.
    registers: Option<u32>,
    max_dynamic_shared: AtomicU32,
    is_unloaded: Arc<AtomicBool>,
}

static MODULES: Handles<Module> = Handles::new("module");
static FUNCTIONS: Handles<Function> = Handles::new("function");

/// A function of the current context.
fn function(handle: usize) -> Result<Arc<Function>> {
    let (context, function) = (current()?, FUNCTIONS.get(handle)?);
    if function.context.as_ptr() != Arc::as_ptr(&context) {
        let cause = format!("kernel {} was loaded in another context", function.entry.name);
        return Err(Error::violation(Code::INVALID_HANDLE, cause));
    }
    Ok(function)
}

impl Function {
    /// How many of its warps a multiprocessor has registers for. A warp takes them in units of 256.
    fn warps_by_registers(&self) -> u32 {
        self.registers.map_or(u32::MAX, |registers| {
            REGISTERS_PER_MULTIPROCESSOR / SCHEDULERS / (registers.max(1) * 32).next_multiple_of(256)
                * SCHEDULERS
        })
    }

    fn max_threads(&self) -> u32 {
        self.entry.max_threads.unwrap_or(u32::MAX).min(Shape::MAX_THREADS)
    }

    fn resident_blocks(&self, threads: u32, dynamic_shared: usize) -> u32 {
        if threads > self.max_threads() || dynamic_shared > self.max_dynamic_shared.load(Relaxed) as usize {
            return 0;
        }
        let warps = (self.card.threads_per_multiprocessor / 32).min(self.warps_by_registers());
        let unit = if compute_capability(self.card) >= 80 { 128 } else { 256 };
        let shared = self.entry.static_shared + dynamic_shared as u32 + reserved_shared(self.card);
        let by_shared = self.card.shared_per_multiprocessor.checked_div(shared.next_multiple_of(unit));
        (warps / threads.div_ceil(32))
            .min(by_shared.unwrap_or(u32::MAX))
            .min(self.card.blocks_per_multiprocessor)
    }

    fn check(&self, shape: &Shape) -> Result {
        let name = &self.entry.name;
        shape.check(name, self.max_threads(), self.max_dynamic_shared.load(Relaxed))?;
        if let Some(required) = self.entry.required_block.filter(|&required| required != shape.block) {
            return Err(invalid_value(format!("kernel {name} needs blocks of {required:?}")));
        }
        if shape.threads().div_ceil(32) > self.warps_by_registers() {
            let cause = format!("kernel {name} has too many registers for {} threads", shape.threads());
            return Err(Error::violation(Code::LAUNCH_OUT_OF_RESOURCES, cause));
        }
        Ok(())
    }

    /// Copies the arguments, so that the caller may reuse its own at once.
    ///
    /// # Safety
    /// `arguments` must hold a pointer to each of the kernel's arguments.
    unsafe fn freeze(&self, arguments: *const *const c_void) -> Result<Vec<u8>> {
        let mut parameters = vec![0; self.entry.parameters.last().map_or(0, |last| last.end)];
        for (index, place) in self.entry.parameters.iter().enumerate() {
            not_null(arguments, "kernelParams")?;
            // SAFETY: the caller vouches for the array.
            let argument = unsafe { arguments.add(index).read() };
            not_null(argument, "an argument's pointer")?;
            // SAFETY: and for each argument's size.
            let bytes = unsafe { std::slice::from_raw_parts(argument.cast(), place.len()) };
            parameters[place.clone()].copy_from_slice(bytes);
        }
        Ok(parameters)
    }
}

driver_calls! {
    fn cuModuleLoadData(module: Out<usize>, image: *const c_void) {
        let context = current()?;
        forbid_during_capture()?;
        not_null(image, "the image")?;
        let card = context.gpu().card;
        // SAFETY: the caller passes a whole image.
        let image = unsafe { image::load(image.cast(), compute_capability(card), version()?) }?;
        let faults = Faults::get()?;
        if image.module.entries.iter().any(|entry| faults.refuses_image_of(&entry.name)) {
            return Err(Error::refusal(Code::NO_BINARY_FOR_GPU));
        }
        let is_unloaded = Arc::<AtomicBool>::default();
        let mut functions = Vec::new();
        for entry in &image.module.entries {
            let room = DEFAULT_SHARED.checked_sub(entry.static_shared).ok_or_else(|| {
                Error::violation(Code::INVALID_IMAGE, format!("kernel {} has over 48 KB of static shared memory", entry.name))
            })?;
            let function = Function {
                entry: Arc::clone(entry),
                context: Arc::downgrade(&context),
                card,
                registers: image.registers.get(&entry.name).copied(),
                max_dynamic_shared: room.into(),
                is_unloaded: Arc::clone(&is_unloaded),
            };
            functions.push((entry.name.clone(), FUNCTIONS.insert(function)));
        }
        put(module, MODULES.insert(Module { functions, is_unloaded }))
    }

    fn cuModuleUnload(module: usize) {
        current()?.wait_before_freeing()?;
        let module = MODULES.remove(module)?;
        module.is_unloaded.store(true, Relaxed);
        module.functions.iter().try_for_each(|(_, handle)| FUNCTIONS.remove(*handle).map(drop))
    }

    fn cuModuleGetFunction(handle: Out<usize>, module: usize, name: *const c_char) {
        current()?;
        not_null(name, "the name")?;
        // SAFETY: the caller passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_bytes();
        let module = MODULES.get(module)?;
        let found = module.functions.iter().find(|(own, _)| own.as_bytes() == name);
        put(handle, found.ok_or(Error::refusal(Code::NOT_FOUND))?.1)
    }

    fn cuFuncSetAttribute(handle: usize, attribute: u32, value: i32) {
        let function = function(handle)?;
        let most = function.card.shared_per_block - function.entry.static_shared;
        match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES if value as u32 <= most => function.max_dynamic_shared.store(value as u32, Relaxed),
            MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                let name = &function.entry.name;
                return Err(invalid_value(format!("kernel {name} asks for {value} bytes of shared memory; the card allows {most}")));
            }
            PREFERRED_SHARED_MEMORY_CARVEOUT if (-1..=100).contains(&value) => {}
            _ => return Err(invalid_value(format!("function attribute {attribute} cannot be set to {value}"))),
        }
        Ok(())
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: Out<i32>, handle: usize, threads: i32, dynamic_shared: usize) {
        if threads <= 0 {
            return Err(invalid_value(format!("a block of {threads} threads")));
        }
        put(blocks, function(handle)?.resident_blocks(threads as u32, dynamic_shared) as i32)
    }

    fn cuLaunchKernel(
        handle: usize,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        on: usize,
        arguments: *const *const c_void,
        extra: *const *const c_void,
    ) {
        let function = function(handle)?;
        let shape = Shape { grid: [grid_x, grid_y, grid_z], block: [block_x, block_y, block_z], shared_bytes };
        function.check(&shape)?;
        if !extra.is_null() {
            return Err(Error::violation(Code::NOT_SUPPORTED, "the emulator takes arguments only in kernelParams"));
        }
        stream(on)?.launch(Box::new(Launch {
            entry: Arc::clone(&function.entry),
            shape,
            // SAFETY: the caller passes the kernel's arguments.
            parameters: unsafe { function.freeze(arguments) }?,
            sm: compute_capability(function.card),
            is_unloaded: Arc::clone(&function.is_unloaded),
        }))
    }
}
