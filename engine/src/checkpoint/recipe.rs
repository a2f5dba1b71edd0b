//! How a program's weights are cut from a checkpoint's tensors.

use super::Picks;

/// One weight. A vector counts as a matrix of one column.
pub(crate) struct Recipe {
    /// Their rows, one after another, are the weight's.
    pub(crate) parts: Vec<Part>,
    pub(crate) columns: Picks,
    /// Added to every element of a vector.
    pub(crate) offset: f32,
}

/// Some rows of one tensor.
#[derive(Clone)]
pub(crate) struct Part {
    /// As transformers names it in a model that has only text.
    pub(crate) module: String,
    pub(crate) role: Role,
    /// The rows and columns of the whole tensor.
    pub(crate) shape: [usize; 2],
    pub(crate) rows: Picks,
}

/// Which of a module's tensors is meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Matrix,
    Gain,
    Bias,
    /// A vector that belongs to no module of its own, so that the name is already the tensor's.
    Parameter,
}

impl Part {
    pub(crate) fn matrix(module: impl Into<String>, shape: [usize; 2], rows: Picks) -> Self {
        Self { module: module.into(), role: Role::Matrix, shape, rows }
    }

    /// The tensor's name, unless it is packed.
    pub(super) fn tensor(&self) -> String {
        match self.role {
            Role::Matrix | Role::Gain => format!("{}.weight", self.module),
            Role::Bias => format!("{}.bias", self.module),
            Role::Parameter => self.module.clone(),
        }
    }
}
