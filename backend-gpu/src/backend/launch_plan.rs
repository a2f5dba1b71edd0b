//! A program's launch plan. Its lowered ops run against a queue that only notes their kernels and grids, so the
//! plan is what a card is sent before any tuning.

use std::ops::Range;

use everyarch_backend_api::ops::Linear;
use everyarch_backend_api::{LaunchPlan, Launches, Limits, Op, OpKind, Program, Result, Rows, Work};

use crate::device::{Noted, Queue};
use crate::executor::bucket_sizes;
use crate::links::overlap::{self, Task};
use crate::links::{MessageSize, is_small};
use crate::lowering::{Launcher, LoweredProgram, Part, Target};
use crate::ops::linear::lowered_work;
use crate::upload::{Extent, Span};
use crate::weights::Stored;

/// Every tile's rows are a multiple of this.
const TILE_UNIT: usize = 16;
/// Tiles are worth filling if the matmuls that have them read this share of a step's weights.
const MOST_WEIGHTS: f64 = 0.75;

/// `part_rows` is as in [`overlap::parts`].
pub(super) fn launch_plan(
    target: Target<'_>,
    program: &Program,
    part_rows: usize,
) -> Result<Option<Box<dyn LaunchPlan>>> {
    let lowered = target.lower(program, None)?;
    Ok(Some(Box::new(DryRun {
        program: program.clone(),
        limits: *target.limits,
        multiprocessors: target.card.multiprocessors,
        part_rows,
        buckets: bucket_sizes(target.limits).filter(|_| target.settings.graphs).collect(),
        staging: vec![0; lowered.upload.most_bytes.div_ceil(16)],
        lowered,
    })))
}

struct DryRun {
    program: Program,
    limits: Limits,
    multiprocessors: usize,
    part_rows: usize,
    /// The rows of each graph.
    buckets: Vec<usize>,
    lowered: LoweredProgram,
    staging: Vec<u128>,
}

impl DryRun {
    /// Packs a step that stands for `work`.
    fn pack(&mut self, work: &Work) {
        let tokens = (work.tokens as usize).clamp(1, self.limits.tokens);
        let sequences = (work.sequences as usize).clamp(1, tokens.min(self.limits.sequences));
        let outputs = (work.outputs as usize).min(self.limits.outputs);
        let given = Extent { rows: tokens, sequences, outputs, is_graph: false };
        let bucket = self.buckets.iter().find(|&&rows| tokens == sequences && rows >= tokens);
        let extent = bucket.map_or(given, |&rows| Extent::of_graph(rows, &self.limits));
        let context = (work.kv_reads as usize).saturating_sub(tokens) / sequences;
        let span = |row: usize| {
            let count = if row + 1 == sequences { tokens - row } else { 1 };
            let position = context.min(self.limits.context.saturating_sub(count)) as u32;
            Span { row: row as u32, tokens: count as u32, position, long_rope: false, is_padding: false }
        };
        let LoweredProgram { upload, states, .. } = &mut self.lowered;
        upload.arrange(extent, states);
        let staging = bytemuck::cast_slice_mut(&mut self.staging);
        upload.pretend(given, (0..extent.sequences).map(span), states, staging);
    }

    /// The tokens of each part of a step.
    fn parts(&self, rows: usize, is_graph: bool) -> Vec<Range<usize>> {
        overlap::parts(rows, if is_graph { 1 } else { self.program.rank().count }, self.part_rows)
    }

    /// Runs the first of `ops` for a part or the whole step, and as many more as fuse with it. It gives how many
    /// ran, and their launches.
    fn run_first(&self, ops: Range<usize>, part: Option<&Range<usize>>) -> (usize, Vec<Noted>) {
        let (LoweredProgram { upload, states, storage, .. }, queue) = (&self.lowered, &mut Queue::planned());
        let part = part.map(|rows| Part { rows: rows.clone(), storage });
        let (op, mut launcher) =
            (&self.program.ops()[ops.start], Launcher { upload, states, links: None, queue, part });
        // Only our own kernels for small sums take in the ops after them.
        let may_fuse = !op.is_collective()
            || is_small(self.program.rank().count, MessageSize::of(&self.program, op).launched(&launcher));
        let ops = &self.lowered.ops[ops];
        let ran = if may_fuse { launcher.run_first(ops) } else { launcher.run_alone(&ops[0]).map(|()| 1) };
        (ran.expect("only a driver fails a launch"), std::mem::take(&mut launcher.queue.noted))
    }

    /// As [`Launches::useful`]. Which experts a row goes to is not known, so their tiles count as full.
    fn useful(&self, ops: &[Op], rows: usize, launches: &[Noted]) -> f64 {
        match (ops, launches.first()) {
            (&[Op::Linear(op)], _) => {
                lowered_work(&self.lowered.states, op, rows).map_or(1.0, |work| work.useful / work.issued)
            }
            (&[Op::Attention(op)], Some(launch)) => {
                let group = self.program.kv_group(op.kv);
                let queries = rows * group.heads / group.kv_heads;
                let padded = queries.next_multiple_of(launch.kernel.rows().max(1));
                // The last wave lasts as long as any.
                let places = launch.blocks().next_multiple_of(self.multiprocessors);
                (queries * launch.blocks()) as f64 / (padded * places) as f64
            }
            _ => 1.0,
        }
    }

    /// As [`Launches::widening`].
    fn widening(&self, ops: &[Op]) -> f64 {
        let (dtype, mut bytes) = (self.program.dtype(), [0, 0]);
        let matrices = ops.iter().flat_map(|op| match *op {
            Op::Linear(op) => [Some(op.weight), None],
            Op::Experts(op) => [op.mixture.routed.gate_up, op.mixture.routed.down].map(Some),
            _ => [None; 2],
        });
        for weight in matrices.flatten().map(|id| self.program.weight(id)) {
            bytes = [bytes[0] + Stored::of(weight, dtype).bytes(), bytes[1] + weight.stored_bytes(dtype)];
        }
        if bytes[1] > 0 { bytes[0] as f64 / bytes[1] as f64 } else { 1.0 }
    }

    /// Adds the launches of `ops` in the step that was packed last.
    fn list(&self, mut ops: Range<usize>, part: Option<&Range<usize>>, list: &mut Vec<Launches>) {
        let upload = &self.lowered.upload;
        while !ops.is_empty() {
            let (ran, launches) = self.run_first(ops.clone(), part);
            let places = ops.start..ops.start + ran;
            let ran = &self.program.ops()[places.clone()];
            // A row of padding goes to no expert.
            let skips_padding = ran.iter().any(|op| op.kind() == OpKind::Experts);
            let extent = if skips_padding { upload.given } else { upload.extent };
            let rows = part.map_or(extent.count(self.program.shape(ran[0].result()).rows), Range::len);
            ops.start = places.end;
            list.push(Launches {
                ops: places,
                tokens: part.cloned().unwrap_or(0..upload.extent.rows),
                rows,
                count: launches.len() + usize::from(rows > 0 && ran[0].is_collective()),
                useful: self.useful(ran, rows, &launches),
                widening: self.widening(ran),
                overlaps: part.is_some() && ran[0].is_collective(),
            });
        }
    }

    /// Whether `op` has only full tiles in a prompt's step of this many tokens.
    fn fills_tiles(&self, op: Linear, tokens: usize) -> bool {
        let is_full =
            |rows| lowered_work(&self.lowered.states, op, rows).is_some_and(|work| work.padded_rows == rows);
        self.parts(tokens, false).iter().map(Range::len).all(is_full)
    }
}

impl LaunchPlan for DryRun {
    fn step(&mut self, work: &Work) -> Vec<Launches> {
        self.pack(work);
        let Extent { rows, is_graph, .. } = self.lowered.upload.extent;
        let (parts, mut list) = (self.parts(rows, is_graph), vec![]);
        let tasks = overlap::schedule(&self.program, 0..self.program.ops().len(), parts.len());
        for (index, task) in tasks.iter().enumerate() {
            let (ops, part) = match task {
                Task::Whole(ops) => (ops, None),
                Task::Compute { ops, part } => (ops, Some(&parts[*part])),
                // The host queues a sum late, but the card starts it here.
                Task::Ready { part } => {
                    let sum = tasks[index..].iter().find_map(|later| match later {
                        Task::Sum { ops, part: summed } if summed == part => Some(ops),
                        _ => None,
                    });
                    (sum.expect("a part is made ready for a sum"), Some(&parts[*part]))
                }
                Task::Sum { .. } => continue,
            };
            self.list(ops.clone(), part, &mut list);
        }
        list
    }

    fn tile_ends(&mut self) -> Vec<usize> {
        let (program, largest) = (&self.program, Work::sequence(0, self.limits.tokens, 0, None));
        let weight_bytes = |op: &Op| op.cost(program, &largest).weight_bytes;
        let enough = MOST_WEIGHTS * program.ops().iter().map(weight_bytes).sum::<f64>();
        // One of each shape, and what all of that shape read.
        let mut matmuls: Vec<(String, Linear, f64)> = vec![];
        for op in program.ops().iter().filter(|op| program.shape(op.result()).rows == Rows::Tokens) {
            let &Op::Linear(linear) = op else { continue };
            let label = op.label(program);
            match matmuls.iter_mut().find(|matmul| matmul.0 == label) {
                Some(matmul) => matmul.2 += weight_bytes(op),
                None => matmuls.push((label, linear, weight_bytes(op))),
            }
        }
        let is_end = |&tokens: &usize| {
            let full = matmuls.iter().filter(|matmul| self.fills_tiles(matmul.1, tokens));
            full.map(|matmul| matmul.2).sum::<f64>() > enough
        };
        (TILE_UNIT..=self.limits.tokens).step_by(TILE_UNIT).filter(is_end).collect()
    }
}
