//! What the ops of one kind share: kernels that tuning chooses among, workspaces, caches.

use std::any::Any;

use everyarch_backend_api::Result;

use super::{Launcher, Lowering};
use crate::tuning::Tuning;
use crate::upload::{Extent, Upload};

/// Something that a program has one of. An op makes it with [`Lowering::state`], and finds it at each launch in
/// [`Launcher::states`].
pub(crate) trait State: Any + Send {
    fn new(cx: &mut Lowering<'_>) -> Result<Self>
    where
        Self: Sized;

    /// Places its sections of the upload, which may depend on nothing but `extent`.
    fn arrange(&mut self, _extent: Extent, _cursor: &mut usize) {}

    /// Fills its sections for the step whose tables are already in `bytes`.
    fn pack(&mut self, _upload: &Upload, _bytes: &mut [u8]) {}

    /// What it would time before the first step.
    fn tuning(&self) -> Option<Tuning> {
        None
    }

    /// Does what must not first happen while a step of the launcher's size is being captured.
    fn warm_up(&self, _launcher: &mut Launcher<'_>) -> Result<()> {
        Ok(())
    }

    /// Whether large steps call a vendor's library, which [ranks must meet for](crate::links::Links::meet).
    fn calls_library(&self) -> bool {
        false
    }
}

/// A program's states, in the order in which they were made.
#[derive(Default)]
pub(crate) struct States(Vec<Box<dyn State>>);

impl States {
    pub(super) fn insert(&mut self, state: impl State) {
        self.0.push(Box::new(state));
    }

    pub(crate) fn find<T: State>(&self) -> Option<&T> {
        self.iter().find_map(|state| (state as &dyn Any).downcast_ref())
    }

    pub(crate) fn find_mut<T: State>(&mut self) -> Option<&mut T> {
        self.iter_mut().find_map(|state| (state as &mut dyn Any).downcast_mut())
    }

    /// One that an op of the program has made.
    pub(crate) fn get<T: State>(&self) -> &T {
        self.find().expect("an op makes its state when it is lowered")
    }

    pub(crate) fn get_mut<T: State>(&mut self) -> &mut T {
        self.find_mut().expect("an op makes its state when it is lowered")
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &dyn State> {
        self.0.iter().map(|state| &**state)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut dyn State> {
        self.0.iter_mut().map(|state| &mut **state)
    }
}
