//! Stacks a layer's experts into two weights. A rank holds a slice of every expert's width.

use everyarch_backend_api::ops::Mlps;
use everyarch_backend_api::{NO_COLUMN, Packing, Result, WeightId};

use super::{Loader, arrange, encoding_of, rows_of};
use crate::checkpoint::{Grouping, Part, Picks, Recipe};

impl Loader<'_> {
    /// A rank's part of `count` gated MLPs. `expert` gives the whole of one's gate, up and down.
    pub(in crate::model) fn mlps(
        &self,
        count: usize,
        expert: impl Fn(usize) -> [Part; 3],
        bias: bool,
    ) -> Result<Mlps> {
        // With only a config, all experts are alike and no recipe is read, so the first stands for the rest.
        let described = if self.inventory.has_tensors() { count } else { 1 };
        let (mut gate_up, mut down) = (Vec::new(), Vec::new());
        for [gate, up, own_down] in (0..described).map(expert) {
            gate_up.extend([gate, up]);
            down.push(own_down);
        }
        let (hidden, down_packing) = (down[0].shape[0], self.arrange_down(&mut down)?);
        for (pair, down) in gate_up.chunks_mut(2).zip(&down) {
            pair.iter_mut().for_each(|part| part.rows = down.columns.clone());
        }
        let (rows, gate_up_packing) = (rows_of(&gate_up[..2]), self.gate_up_packing(&gate_up)?);

        let biases = bias.then(|| {
            // The op takes both biases or neither, so the other ranks' down has one of zeros.
            let zeros = (!self.split.adds_bias()).then(|| Picks::List(vec![NO_COLUMN; hidden].into()));
            let once =
                |part: &Part| Part { rows: zeros.as_ref().unwrap_or(&part.rows).clone(), ..part.clone() };
            [
                self.biases(count * rows, gate_up.clone()),
                self.biases(count * hidden, down.iter().map(once).collect()),
            ]
        });
        Ok(Mlps {
            gate_up: self.matrices(count, rows, gate_up, encoding_of(gate_up_packing)),
            down: self.matrices(count, hidden, down, encoding_of(down_packing)),
            biases,
        })
    }

    /// Gives each expert's down its columns on this rank, group by group as in [`Self::mlp`].
    fn arrange_down(&self, parts: &mut [Part]) -> Result<Option<Packing>> {
        let (groupings, width) = (self.expert_groupings(parts)?, parts[0].shape[1]);
        let own = self.split.balanced(width, self.inner_order(groupings[0].as_ref(), width).1);
        let mut arranged = Vec::new();
        for alike in groupings.chunk_by(|a, b| a == b) {
            let columns = self.inner_order(alike[0].as_ref(), width).0.slice(own.clone());
            arranged
                .extend(std::iter::repeat_n(arrange(alike[0].clone(), columns, self.rounding), alike.len()));
        }
        let (length, packing) = (arranged[0].0.len(), arranged[0].1);
        let agree = arranged.iter().all(|(columns, own)| (columns.len(), *own) == (length, packing));
        for (part, (columns, _)) in parts.iter_mut().zip(arranged) {
            part.columns = if agree { columns } else { Picks::Run(own.clone()) };
        }
        let packing = packing.filter(|_| agree);
        self.note_widening(packing, &groupings, &parts[0]);
        Ok(packing)
    }

    /// All experts read one input, so theirs stay packed only if their groups are alike and in the input's order.
    fn gate_up_packing(&self, parts: &[Part]) -> Result<Option<Packing>> {
        let (groupings, input) = (self.expert_groupings(parts)?, &parts[0].columns);
        let shared = groupings[0].clone().filter(|_| groupings.iter().all(|own| *own == groupings[0]));
        let (order, packing) = arrange(shared, input.clone(), self.rounding);
        let packing = packing.filter(|_| order == *input);
        self.note_widening(packing, &groupings, &parts[0]);
        Ok(packing)
    }

    /// Only the first counts towards the limit on inputs: there are others only if files hold them.
    fn expert_groupings(&self, parts: &[Part]) -> Result<Vec<Option<Grouping>>> {
        let others = parts[1..].iter().map(|part| self.inventory.grouping(&part.module, part.shape));
        [self.grouping(&parts[0])].into_iter().chain(others).collect()
    }

    fn biases(&self, width: usize, matrices: Vec<Part>) -> WeightId {
        self.recipes
            .borrow_mut()
            .push(Recipe { parts: matrices.into_iter().map(Part::bias).collect(), offset: 0.0 });
        self.program.bias(width)
    }
}
