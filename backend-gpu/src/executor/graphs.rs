//! Captures a graph for each of a few sizes of step, and says which steps replay one.

use everyarch_backend_api::{Limits, Result, Sequence, Step};

use super::GpuExecutor;
use crate::device::{Graph, Tally};
use crate::upload::{Extent, GRAPH_ROWS};

/// The graphs of steps of up to `extent`.
pub(super) struct Bucket {
    pub(super) extent: Extent,
    pub(super) forward: Graph,
    pub(super) sample: Option<Graph>,
    /// What one replay launches.
    pub(super) tally: Tally,
}

/// The counts of rows that get a graph. Up to 32 rows padding is nearly free, since weights bound the step, and
/// past that it only fills the products' last tile. A full batch of single tokens is never padded.
pub(crate) fn bucket_sizes(limits: &Limits) -> impl Iterator<Item = usize> + use<> {
    let (full_batch, largest) = (limits.sequences, Extent::most_graph_rows(limits));
    let next = move |size: usize| {
        let step = match size {
            ..16 => size.next_power_of_two(),
            16..64 => 8,
            64..128 => 16,
            128..256 => 32,
            256..384 => 48,
            384..512 => 64,
            _ => 128,
        };
        (size + 1)
            .next_multiple_of(step)
            .min(if size < full_batch { full_batch } else { largest })
            .min(largest)
    };
    std::iter::successors(Some(1), move |&size| (size < largest).then(|| next(size)))
}

/// Whether each sequence brings one token, or a few that are all checked, as drafts are. The chunks of a prompt
/// stay out, since graphs have no kernels for long runs of queries.
fn is_decode(step: &Step) -> bool {
    let is_draft = |sequence: &Sequence| sequence.position > 0 && sequence.rows.len() <= GRAPH_ROWS;
    step.tokens.len() == step.sequences.len()
        || (step.tokens.len() == step.outputs.len() && step.sequences.iter().all(is_draft))
}

impl GpuExecutor {
    /// Captures every bucket now, so that no request waits for one.
    pub(crate) fn capture_graphs(&mut self) -> Result<()> {
        let ([layers, sample], stream) = (self.phases(), self.queue.stream.clone());
        for rows in bucket_sizes(&self.limits) {
            let extent = Extent::of_graph(rows, &self.limits);
            if layers.is_empty()
                || self.links.as_ref().is_some_and(|links| !links.can_capture(&self.program, extent))
            {
                break;
            }
            let _watched = self.watch();
            self.lowered.upload.arrange(extent, &mut self.lowered.states);
            let (launcher, _) = &mut self.launcher();
            launcher.states.iter().try_for_each(|state| state.warm_up(launcher))?;
            self.queue.tally = Tally::default();
            let mut capture = |ops| Graph::capture(&stream, || self.run(ops));
            let forward = capture(layers.clone())?;
            let sample = (!sample.is_empty()).then(|| capture(sample.clone())).transpose()?;
            self.buckets.push(Bucket {
                extent,
                forward,
                sample,
                tally: std::mem::take(&mut self.queue.tally),
            });
        }
        Ok(())
    }

    /// The smallest bucket that can run a step, if any can.
    pub(super) fn bucket_for(&self, step: &Step) -> Option<usize> {
        let bucket = self.buckets.iter().position(|bucket| step.tokens.len() <= bucket.extent.rows);
        bucket.filter(|_| !step.is_redraw() && is_decode(step))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_reach_a_full_batch_exactly_and_go_on_as_far_as_rows_can_be_outputs() {
        let sizes = |sequences, outputs| {
            Vec::from_iter(bucket_sizes(&Limits { tokens: 100, sequences, outputs, context: 9, blocks: 1 }))
        };
        assert_eq!(sizes(1, 1), [1]);
        assert_eq!(sizes(3, 64), [1, 2, 3, 4, 8, 16, 24]);
        assert_eq!(sizes(20, 35), [1, 2, 4, 8, 16, 20, 24, 32, 35]);
        assert_eq!(sizes(300, 2), [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 100]);
    }
}
