//! A stream that counts the kernels put on it.

use std::collections::BTreeMap;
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

pub(crate) struct Queue {
    pub(crate) stream: Arc<Stream>,
    pub(crate) tally: Tally,
}

impl Queue {
    pub(crate) fn new(stream: &Arc<Stream>) -> Self {
        Self { stream: stream.clone(), tally: Tally::default() }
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
        if let Some(role) = kernel.role {
            self.tally.count(kernel.shape.name, role, 1);
        }
        let Stream { driver, handle } = &*self.stream;
        let grid = grid.map(|blocks| blocks as u32);
        // SAFETY: the handles are alive, and the caller vouches for the arguments.
        unsafe { driver.launch(*handle, kernel, grid, bytemuck::bytes_of(arguments)) }
    }
}
