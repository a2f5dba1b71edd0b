//! Runs each rank's program with the reference ops, from one collective to the next.

use crate::reference::Machine;
use crate::{Program, Result, Step, WeightReader};

/// In rank order. A whole model has one.
pub(super) struct ReferenceRanks(Vec<Machine>);

impl ReferenceRanks {
    pub(super) fn new(shards: &[(Program, impl WeightReader)]) -> Result<Self> {
        Ok(Self(shards.iter().map(|(program, reader)| Machine::new(program, reader)).collect::<Result<_>>()?))
    }

    /// Runs every op of a step whose tokens are all known, and gives the first rank.
    pub(super) fn forward(&mut self, step: &Step) -> &Machine {
        let mut ops: Vec<_> = self.0.iter().map(|rank| rank.program.ops().to_vec().into_iter()).collect();
        loop {
            let (mut waiting, mut contributions) = (vec![], vec![]);
            for (rank, ops) in self.0.iter_mut().zip(&mut ops) {
                for op in ops {
                    if let Some(value) = op.definition().contribution() {
                        waiting.push(op);
                        contributions.push(rank.get(value).to_vec());
                        break;
                    }
                    op.definition().reference(rank, step);
                }
            }
            if waiting.is_empty() {
                return &self.0[0];
            }
            for (rank, op) in self.0.iter_mut().zip(waiting) {
                rank.contributions.clone_from(&contributions);
                op.definition().reference(rank, step);
            }
        }
    }
}
