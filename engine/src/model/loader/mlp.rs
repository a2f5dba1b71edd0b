//! Declares a gated MLP's matrices. A rank holds a slice of its width.

use everyarch_backend_api::blocks::SUPER_BLOCK;
use everyarch_backend_api::{Encoding, GROUP_ALIGNMENT, Result, w8a8};

use super::{Loader, Projection};
use crate::checkpoint::{Part, Picks, Rounding, Storage};

pub(in crate::model) enum GateUp {
    Stacked(Projection),
    /// No one encoding holds both as they are stored.
    Apart([Projection; 2]),
}

impl Loader<'_> {
    /// A rank's part of gate and up, and of down. `gate_up` gives the parts that hold some rows of both.
    ///
    /// The order of the inner dimension is free, so gate and up make their rows in the order that down
    /// wants, and each rank gets whole groups of it.
    pub(in crate::model) fn mlp(
        &self,
        gate_up: impl FnOnce(&Picks) -> [Part; 2],
        down: Part,
        bias: bool,
    ) -> Result<(GateUp, Projection)> {
        let [hidden, width] = down.shape;
        let (inner, encoding) = if self.w8a8 {
            (Picks::Run(self.split.aligned(width, w8a8::BLOCK)), Encoding::W8A8)
        } else {
            let storage = self.storage(&down)?;
            let (all, stride) = self.inner_order(&storage, width);
            let own = match storage {
                Storage::Blocks(_) => self.split.balanced(width, stride),
                _ => self.split.aligned(width, stride),
            };
            self.arrange(&storage, all.slice(own), self.rounding, &down)
        };
        let [gate, up] = gate_up(&inner);
        let stored = [self.inventory.storage(&gate)?, self.inventory.storage(&up)?];
        let projection = |parts| self.projection(parts, 0..hidden, bias);
        let gate_up = match Storage::cover(&stored) {
            Storage::Widened if !self.w8a8 => GateUp::Apart([projection(vec![gate])?, projection(vec![up])?]),
            _ => GateUp::Stacked(projection(vec![gate, up])?),
        };
        let mut projection = Projection::from(self.matrix(vec![down.clone()], inner, encoding));
        projection.epilogue.bias = (bias && self.split.adds_bias()).then(|| self.bias(vec![down]));
        Ok((gate_up, projection))
    }

    /// An MLP's inner dimension in the order of down's groups, and a stride at which ranks best cut it.
    pub(super) fn inner_order(&self, down: &Storage, width: usize) -> (Picks, usize) {
        let stride = match down {
            Storage::Integer(grouping) => return grouping.sorted(),
            Storage::Blocks(format) => format.block.min(SUPER_BLOCK),
            Storage::Dense | Storage::Widened => self.rounding.map_or(GROUP_ALIGNMENT, Rounding::stride),
        };
        (Picks::Run(0..width), stride)
    }
}
