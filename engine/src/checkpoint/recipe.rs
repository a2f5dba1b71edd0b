//! How a program's weights are cut from a checkpoint's tensors.

use super::Picks;

/// One weight. A vector counts as a matrix of one column.
pub(crate) struct Recipe {
    /// Their rows, one after another, are the weight's. All take equally many columns.
    pub(crate) parts: Vec<Part>,
    /// Added to every element of a vector.
    pub(crate) offset: f32,
}

/// Some rows and columns of one matrix.
#[derive(Clone)]
pub(crate) struct Part {
    /// As transformers names it in a model that has only text.
    pub(crate) module: String,
    pub(crate) role: Role,
    /// The rows and columns of the whole matrix.
    pub(crate) shape: [usize; 2],
    pub(crate) rows: Picks,
    pub(crate) columns: Picks,
    /// If set, `module` is the name of a tensor that holds this matrix among others.
    pub(crate) fused: Option<Fused>,
}

/// Which of a module's tensors is meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Matrix,
    Gain,
    Bias,
    /// A vector that belongs to no module of its own, so that the name is already the tensor's.
    Parameter,
    /// A depthwise convolution's `[channels, 1, taps]`, as a row for each channel.
    Convolution,
}

/// Where one expert's matrix or bias lies in a tensor that holds those of all.
#[derive(Clone, Copy)]
pub(crate) struct Fused {
    pub(crate) expert: usize,
    pub(crate) experts: usize,
    /// 0 for the gate and 1 for up, in a tensor that has both.
    pub(crate) half: Option<usize>,
    /// A matrix has a column for each output, and the gate's outputs alternate with up's.
    pub(crate) transposed: bool,
}

impl Part {
    pub(crate) fn new(module: impl Into<String>, role: Role, shape: [usize; 2], rows: Picks) -> Self {
        Self { module: module.into(), role, shape, rows, columns: Picks::Run(0..shape[1]), fused: None }
    }

    pub(crate) fn matrix(module: impl Into<String>, shape: [usize; 2], rows: Picks) -> Self {
        Self::new(module, Role::Matrix, shape, rows)
    }

    /// All of a module's matrix.
    pub(crate) fn whole(module: impl Into<String>, shape: [usize; 2]) -> Self {
        Self::matrix(module, shape, Picks::Run(0..shape[0]))
    }

    /// The terms that go with these rows of a matrix.
    pub(crate) fn bias(self) -> Self {
        Self { role: Role::Bias, shape: [self.shape[0], 1], columns: Picks::Run(0..1), ..self }
    }

    /// The module that has the tensor, which for a fused one is not `module` itself.
    pub(super) fn owner(&self) -> &str {
        self.fused.and(self.module.rsplit_once('.')).map_or(self.module.as_str(), |(owner, _)| owner)
    }

    /// What its matrix is listed under if it is quantised.
    pub(super) fn quantised_name(&self) -> &str {
        without_weight(&self.module)
    }

    /// The tensor's name, unless it is packed.
    pub(super) fn tensor(&self) -> String {
        match (self.role, self.fused) {
            (Role::Bias, Some(_)) => format!("{}_bias", self.module),
            (Role::Bias, None) => format!("{}.bias", self.module),
            (Role::Parameter, _) | (_, Some(_)) => self.module.clone(),
            (Role::Matrix | Role::Gain | Role::Convolution, None) => format!("{}.weight", self.module),
        }
    }

    /// The same tensor's shape.
    pub(super) fn tensor_shape(&self) -> Vec<usize> {
        let [rows, columns] = self.shape;
        let mut shape = match self.role {
            Role::Matrix => vec![rows, columns],
            Role::Convolution => vec![rows, 1, columns],
            Role::Gain | Role::Bias | Role::Parameter => vec![rows],
        };
        if let Some(Fused { experts, half, transposed, .. }) = self.fused {
            shape[0] *= if half.is_some() { 2 } else { 1 };
            if transposed {
                shape.reverse();
            }
            shape.insert(0, experts);
        }
        shape
    }
}

/// The module that a tensor is the weight of, or else the name as it is.
pub(super) fn without_weight(name: &str) -> &str {
    name.strip_suffix(".weight").unwrap_or(name)
}
