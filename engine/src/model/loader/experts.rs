//! Stacks a layer's experts into two weights. A rank holds a slice of every expert's width.

use everyarch_backend_api::ops::Mlps;
use everyarch_backend_api::{Encoding, NO_COLUMN, Result, WeightId};

use super::{Loader, rows_of};
use crate::checkpoint::{Part, Picks, Recipe, Storage};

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
        let (hidden, down_encoding) = (down[0].shape[0], self.arrange_down(&mut down)?);
        for (pair, down) in gate_up.chunks_mut(2).zip(&down) {
            pair.iter_mut().for_each(|part| part.rows = down.columns.clone());
        }
        let (rows, gate_up_encoding) = (rows_of(&gate_up[..2]), self.gate_up_encoding(&gate_up)?);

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
            gate_up: self.matrices(count, rows, gate_up, gate_up_encoding),
            down: self.matrices(count, hidden, down, down_encoding),
            biases,
        })
    }

    /// Gives each expert's down its columns on this rank, group by group as in [`Self::mlp`].
    fn arrange_down(&self, parts: &mut [Part]) -> Result<Encoding> {
        let (mut storages, width) = (self.expert_storages(parts)?, parts[0].shape[1]);
        if let Some(common) = common(&storages) {
            storages.fill(common);
        }
        let own = self.split.balanced(width, self.inner_order(&storages[0], width).1);
        let (mut plain, mut arranged) = (Vec::new(), Vec::new());
        for alike in storages.chunk_by(|a, b| a == b) {
            let columns = self.inner_order(&alike[0], width).0.slice(own.clone());
            arranged.extend(std::iter::repeat_n(alike[0].arrange(&columns), alike.len()));
            plain.extend(std::iter::repeat_n(columns, alike.len()));
        }
        let agree = |all: &Vec<(Picks, Encoding)>| {
            all.iter().all(|(columns, encoding)| (columns.len(), *encoding) == (all[0].0.len(), all[0].1))
        };
        let (columns, encoding) = match arranged.into_iter().collect::<Option<Vec<_>>>().filter(agree) {
            Some(all) => (all.iter().map(|own| own.0.clone()).collect(), all[0].1),
            None => {
                let storage = if storages.iter().all(|own| *own == Storage::Dense) {
                    Storage::Dense
                } else {
                    Storage::Widened
                };
                (plain, self.encoding_of_values(&storage, self.rounding, &parts[0]))
            }
        };
        parts.iter_mut().zip(columns).for_each(|(part, columns)| part.columns = columns);
        Ok(encoding)
    }

    /// All experts read one input, so theirs stay packed only if their groups are in the input's order.
    fn gate_up_encoding(&self, parts: &[Part]) -> Result<Encoding> {
        let storage = common(&self.expert_storages(parts)?).unwrap_or(Storage::Widened);
        Ok(self.encoding_in_place(&storage, &parts[0].columns, self.rounding, &parts[0]))
    }

    /// Only the first counts towards the limit on inputs: there are others only if files hold them.
    fn expert_storages(&self, parts: &[Part]) -> Result<Vec<Storage>> {
        let others = parts[1..].iter().map(|part| self.inventory.storage(part));
        [self.storage(&parts[0])].into_iter().chain(others).collect()
    }

    fn biases(&self, width: usize, matrices: Vec<Part>) -> WeightId {
        self.recipes
            .borrow_mut()
            .push(Recipe { parts: matrices.into_iter().map(Part::bias).collect(), offset: 0.0 });
        self.program.bias(width)
    }
}

/// What holds all the experts' matrices, unless some have act-order.
fn common(storages: &[Storage]) -> Option<Storage> {
    let mut distinct = storages.to_vec();
    distinct.dedup();
    distinct.iter().all(Storage::is_in_order).then(|| Storage::cover(&distinct))
}
