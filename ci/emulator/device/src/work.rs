//! The things that a stream can hold, and what each does when its turn comes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::context::Device;
use crate::counters::count_launch;
use crate::memory::Span;
use crate::stream::Mark;
use crate::{AddressSpace, Code, Counters, Error, Faults, Result};

/// What a copy delivers in place of bytes that were never written: a NaN in every float format.
const POISON: u8 = 0xff;

/// What the fault `slow` adds to a kernel.
pub(crate) const DELAY: Duration = Duration::from_millis(100);

/// One launch of a kernel, with its shape and arguments frozen. A graph runs it many times.
pub trait Kernel: Send + Sync {
    /// The kernel's symbol.
    fn name(&self) -> &str;

    /// Runs every block. An error kills the context, as it does on a card.
    fn run(&self, memory: &AddressSpace) -> Result<Counters>;
}

pub(crate) enum Work {
    /// An upload from pageable memory, which the driver copied before it returned.
    Staged {
        to: Span,
        bytes: Vec<u8>,
    },
    /// `expected` is what pinned memory held when the copy was queued.
    Copy {
        to: Span,
        from: Span,
        expected: Option<Vec<u8>>,
    },
    Fill {
        to: Span,
        value: u8,
    },
    Kernel(Box<dyn Kernel>),
    Timestamp(Arc<OnceLock<Instant>>),
    /// For a point in another stream. If that stream fails, so does this one.
    Wait(Mark),
}

impl Work {
    pub(crate) fn run(&self, device: &Arc<Device>) -> Result {
        match self {
            Self::Staged { to, bytes } => to.write(bytes)?,
            Self::Copy { to, from, expected } => {
                if let Some(expected) = expected
                    && !from.allocation.is_device_target.load(Relaxed)
                    && from.bytes()? != expected
                {
                    let cause = "the host changed pinned memory while an upload from it was still queued";
                    return Err(Error::violation(Code::LAUNCH_FAILED, cause));
                }
                if AddressSpace::new(device).delivers(to.pointer()? as u64) {
                    copy(to, from)?;
                }
            }
            Self::Fill { to, value } => {
                to.pointer()?;
                to.allocation.fill(to.range.clone(), *value);
            }
            Self::Kernel(kernel) => {
                let faults = Faults::get()?;
                if faults.fails_this_launch(device.gpu.slot) {
                    return Err(Error::refusal(Code::LAUNCH_FAILED));
                }
                if faults.hangs() {
                    loop {
                        std::thread::park();
                    }
                }
                if faults.slows(kernel.name()) {
                    std::thread::sleep(DELAY);
                }
                count_launch(kernel.name(), kernel.run(&AddressSpace::new(device))?);
            }
            Self::Timestamp(time) => _ = time.set(Instant::now()),
            Self::Wait(mark) if mark.is_reached() => {}
            Self::Wait(mark) => mark.reach()?,
        }
        Ok(())
    }

    /// The host memory that this holds on to while it is queued.
    pub(crate) fn staged_bytes(&self) -> usize {
        match self {
            Self::Staged { bytes, .. } | Self::Copy { expected: Some(bytes), .. } => bytes.len(),
            _ => 0,
        }
    }
}

fn copy(to: &Span, from: &Span) -> Result {
    // SAFETY: the spans are equally long.
    unsafe { read(from, to.pointer()?)? };
    if from.allocation.is_range_written(from.range.clone()) {
        to.allocation.mark_range(to.range.clone());
    } else {
        for (source, target) in from.range.clone().zip(to.range.clone()) {
            if from.allocation.is_written(source, 1) {
                to.allocation.mark_written(target, 1);
            }
        }
    }
    Ok(())
}

/// Copies a span out. Copying unwritten bytes is allowed, since buffers have padding.
///
/// # Safety
/// `to` must be writable for the span's length.
pub(crate) unsafe fn read(from: &Span, to: *mut u8) -> Result {
    // SAFETY: the caller vouches for `to`, and the span for itself.
    unsafe { to.copy_from(from.pointer()?, from.range.len()) };
    if !from.allocation.is_range_written(from.range.clone()) {
        for (index, offset) in from.range.clone().enumerate() {
            if !from.allocation.is_written(offset, 1) {
                // SAFETY: as above.
                unsafe { to.add(index).write(POISON) };
            }
        }
    }
    Ok(())
}
