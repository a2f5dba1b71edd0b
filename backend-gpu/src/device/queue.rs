//! A stream that counts the kernels put on it.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use everyarch_backend_api::{Form, KernelUse, OpKind, Result};

use super::{Kernel, Stream};

/// Drivers allow no more blocks than this in a grid's second and third dimensions.
pub(crate) const MAX_GRID: usize = 65_535;

/// The launches of each kernel, or library, that is a form of an op.
#[derive(Default)]
pub(crate) struct Tally(BTreeMap<&'static str, ((OpKind, Form), u64)>);

impl Tally {
    pub(crate) fn count(&mut self, name: &'static str, role: (OpKind, Form), launches: u64) {
        self.0.entry(name).or_insert((role, 0)).1 += launches;
    }

    pub(crate) fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(name, &(role, launches))| self.count(name, role, launches));
    }

    pub(crate) fn uses(&self) -> Vec<KernelUse> {
        let uses = self.0.iter();
        uses.map(|(&name, &((op, form), launches))| KernelUse { op, kernel: name.into(), form, launches })
            .collect()
    }
}

/// A launch on a queue that is only planned.
pub(crate) struct Noted {
    pub(crate) kernel: Kernel,
    pub(crate) grid: [usize; 3],
}

impl Noted {
    pub(crate) fn blocks(&self) -> usize {
        self.grid.iter().product()
    }
}

/// A queue's stream, which a planned queue lacks.
pub(crate) struct QueueStream(Option<Arc<Stream>>);

impl Deref for QueueStream {
    type Target = Arc<Stream>;

    fn deref(&self) -> &Arc<Stream> {
        self.0.as_ref().expect("a planned queue takes nothing but launches")
    }
}

pub(crate) struct Queue {
    pub(crate) stream: QueueStream,
    pub(crate) tally: Tally,
    /// Empty unless the queue is planned.
    pub(crate) noted: Vec<Noted>,
}

impl Queue {
    pub(crate) fn new(stream: &Arc<Stream>) -> Self {
        Self { stream: QueueStream(Some(stream.clone())), ..Self::planned() }
    }

    /// A queue that notes launches and runs none.
    pub(crate) fn planned() -> Self {
        Self { stream: QueueStream(None), tally: Tally::default(), noted: vec![] }
    }

    pub(crate) fn is_planned(&self) -> bool {
        self.stream.0.is_none()
    }

    /// An empty grid is no launch.
    ///
    /// # Safety
    ///
    /// `arguments` must be the kernel's own struct, and name memory that the grid stays within.
    pub(crate) unsafe fn launch(
        &mut self,
        kernel: &Kernel,
        grid: [usize; 3],
        arguments: &impl Pod,
    ) -> Result<()> {
        if grid.contains(&0) {
            return Ok(());
        }
        if self.is_planned() {
            self.noted.push(Noted { kernel: *kernel, grid });
            return Ok(());
        }
        if let Some(role) = kernel.role {
            self.tally.count(kernel.shape.name, role, 1);
        }
        let Stream { driver, handle } = &**self.stream;
        let grid = grid.map(|blocks| blocks as u32);
        // SAFETY: the handles are alive, and the caller vouches for the arguments.
        unsafe { driver.launch(*handle, kernel, grid, bytemuck::bytes_of(arguments)) }
    }
}
