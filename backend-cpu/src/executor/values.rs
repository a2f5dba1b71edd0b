//! The buffers that hold a program's values: dense, row-major f32 at every precision. In a 16-bit program a product
//! may round them as it reads them, and an op may [hand them over](crate::matmul::handover) so rounded.

use std::cell::{Ref, RefCell, RefMut};

use everyarch_backend_api::{BufferId, Buffers, Bytes, Limits, Program, Result, Rows, Shape, Step, Value};

use crate::memory::{Region, bytes_of};

pub(crate) struct Values {
    buffers: Vec<(Shape, RefCell<Region<f32>>)>,
    /// Each value's buffer.
    homes: Vec<BufferId>,
    /// The tokens and the outputs of the step that runs.
    rows: [usize; 2],
}

impl Values {
    pub(super) fn size(program: &Program, limits: &Limits) -> Bytes {
        program.buffers().iter().map(|shape| bytes_of::<f32>(shape.width) * limits.rows(shape.rows)).sum()
    }

    pub(super) fn new(program: &Program, limits: &Limits) -> Result<Self> {
        let buffer = |&shape: &Shape| {
            Ok((shape, RefCell::new(Region::new(shape.width * limits.rows(shape.rows))?.with_huge_pages())))
        };
        let buffers = program.buffers().iter().map(buffer).collect::<Result<_>>()?;
        Ok(Self {
            buffers,
            homes: program.values().map(|value| program.buffer(value)).collect(),
            rows: [0; 2],
        })
    }

    pub(super) fn begin(&mut self, step: &Step) {
        self.rows = [step.tokens.len(), step.outputs.len()];
    }

    fn buffer(&self, value: Value) -> &(Shape, RefCell<Region<f32>>) {
        &self.buffers[self.homes[value.index()].index()]
    }

    pub(crate) fn width(&self, value: Value) -> usize {
        self.buffer(value).0.width
    }

    pub(super) fn rows(&self, value: Value) -> usize {
        match self.buffer(value).0.rows {
            Rows::Tokens => self.rows[0],
            Rows::Outputs => self.rows[1],
        }
    }

    /// The rows that the step uses.
    pub(crate) fn get(&self, value: Value) -> Ref<'_, [f32]> {
        Ref::map(self.buffer(value).1.borrow(), |all| &all[..self.rows(value) * self.width(value)])
    }

    /// The same, to write.
    pub(crate) fn get_mut(&self, value: Value) -> RefMut<'_, [f32]> {
        RefMut::map(self.buffer(value).1.borrow_mut(), |all| &mut all[..self.rows(value) * self.width(value)])
    }
}

impl Buffers for Values {
    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<()> {
        self.buffers[buffer.index()].1.get_mut()[..values.len()].copy_from_slice(values);
        Ok(())
    }

    fn read(&mut self, buffer: BufferId, rows: usize) -> Result<Vec<f32>> {
        let (shape, values) = &mut self.buffers[buffer.index()];
        Ok(values.get_mut()[..rows * shape.width].to_vec())
    }
}
