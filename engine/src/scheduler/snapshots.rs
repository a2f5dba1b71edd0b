//! Snapshots of recurrent state. They are taken last, from the blocks that a step's requests have left free.

use everyarch_backend_api::{CacheKind, Step};

use super::Scheduler;
use super::running::Running;

impl Scheduler {
    pub(super) fn take_snapshots(&mut self, step: &mut Step) {
        let Some(cache) = self.caches.size.caches().iter().position(|cache| cache.kind == CacheKind::State)
        else {
            return;
        };
        let (pool, table) = (&mut self.caches.pool, &mut step.tables[cache]);
        // Prompts come last in a step, and their snapshots save the most.
        for (sequence, span) in step.sequences.iter().zip(&table.spans).rev() {
            let Running { tables, progress, .. } = &mut self.slots[sequence.slot];
            if let Some(state) = tables.state()
                && state.fork_if_worthwhile(pool, progress, sequence.position as usize)
            {
                table.blocks[span.start..][..state.blocks.len()].copy_from_slice(&state.blocks);
            }
        }
        // Only now is any given back, so that no sequence writes what another reads in the same step.
        for sequence in &step.sequences {
            let Running { tables, progress, .. } = &mut self.slots[sequence.slot];
            tables.state().into_iter().for_each(|state| state.advance(pool, progress, sequence.positions()));
            tables.limit_step(pool, sequence.end());
        }
    }
}
