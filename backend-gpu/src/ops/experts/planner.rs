//! Picks the kernel and the grid for a mixture's matmuls: by rule, unless the card has timed the alternatives.

use std::collections::HashMap;
use std::fmt;

use everyarch_backend_api::ops::{Experts, Mlps};
use everyarch_backend_api::{Program, Result};

use crate::abi::{ROW_ALIGNMENT, stride_of};
use crate::device::Kernel;
use crate::lowering::Lowering;
use crate::setting;
use crate::weights::{MatrixFormat, Stored};

const VARIABLE: &str = "EVERYARCH_EXPERTS";

/// A step takes the choice that was timed for the first of these that covers its rows, or for the last.
pub(super) const ROW_CLASSES: [usize; 9] = [1, 4, 8, 32, 128, 256, 512, 1024, 2048];
/// The rows of a streaming tile, and the warps of its block.
const STREAM_ROWS: usize = 16;
const STREAM_WARPS: usize = 8;

/// A way to run both matmuls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    /// Warps split K until there are this many blocks for each multiprocessor.
    Stream(usize),
    Small,
    Large,
    /// Never a candidate.
    Plain,
}

impl Choice {
    const TUNED: [Self; 6] =
        [Self::Stream(1), Self::Stream(2), Self::Stream(4), Self::Stream(16), Self::Small, Self::Large];
    /// What [`Self::kernel`] indexes.
    pub(super) const KERNELS: [&str; 4] = ["stream", "tile_small", "tile_large", "plain"];

    /// What the user asked for, if anything.
    pub(crate) fn from_environment() -> Result<Option<Self>> {
        let wanted = format!("one of {}", Self::TUNED.map(|choice| choice.to_string()).join(", "));
        setting(VARIABLE, &wanted, |text| Self::TUNED.into_iter().find(|choice| choice.to_string() == text))
    }

    pub(super) fn kernel(self) -> usize {
        match self {
            Self::Stream(_) => 0,
            Self::Small => 1,
            Self::Large => 2,
            Self::Plain => 3,
        }
    }

    pub(super) fn streams(self) -> bool {
        matches!(self, Self::Stream(_))
    }

    /// Whether the first matmul routes so many rows itself.
    pub(super) fn routes(self, rows: usize) -> bool {
        self.streams() && rows <= STREAM_WARPS
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::KERNELS[self.kernel()])?;
        if let Self::Stream(blocks) = self { write!(f, "/{blocks}") } else { Ok(()) }
    }
}

/// The dimensions of a mixture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Sizes {
    pub(super) experts: usize,
    pub(super) chosen: usize,
    pub(super) hidden: usize,
    pub(super) width: usize,
    /// Zero if there is no shared expert.
    pub(super) shared_width: usize,
}

impl Sizes {
    /// A row's results.
    pub(super) fn slots(&self) -> usize {
        self.chosen + usize::from(self.shared_width > 0)
    }

    /// The most tiles that any routing needs. An expert's first may have one row.
    pub(super) fn most_tiles(&self, rows: usize, tile_rows: usize) -> usize {
        let (pairs, touched) = (rows * self.chosen, self.experts.min(rows * self.chosen));
        (touched + (pairs - touched) / tile_rows).min(self.experts * rows.div_ceil(tile_rows))
    }

    /// The rows of an expert, if all had as many.
    fn mean_rows(&self, rows: usize) -> usize {
        (rows * self.chosen).div_ceil(self.experts)
    }
}

/// With the rows, all that decides the best way to run a mixture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub(super) sizes: Sizes,
    /// Of the routed experts' two matrices, and of any shared one's.
    pub(super) formats: [MatrixFormat; 2],
    pub(super) shared_formats: Option<[MatrixFormat; 2]>,
}

impl Problem {
    pub(super) fn of(program: &Program, op: Experts) -> Self {
        let (routed, shared) = (op.mixture.routed, op.mixture.shared);
        let formats = |mlps: Mlps| {
            [mlps.gate_up, mlps.down].map(|id| Stored::of(program.weight(id), program.dtype()).format())
        };
        let sizes = Sizes {
            experts: routed.count(program),
            chosen: op.mixture.routing.chosen,
            hidden: program.shape(op.out).width,
            width: routed.width(program),
            shared_width: shared.map_or(0, |mlp| mlp.width(program)),
        };
        Self { sizes, formats: formats(routed), shared_formats: shared.map(formats) }
    }

    /// A matmul's columns, gates and ups both, and its depth.
    fn extent(&self, matmul: usize, width: usize) -> (usize, usize) {
        [(2 * width.next_multiple_of(16), self.sizes.hidden), (self.sizes.hidden, width)][matmul]
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Sizes { experts, chosen, hidden, width, shared_width } = self.sizes;
        let bits = |[first, second]: [MatrixFormat; 2]| {
            format!("{}+{}-bit{}{}", first.bits, second.bits, first.mark(), second.mark())
        };
        write!(f, "{chosen} of {experts} {width}x{hidden} {}", bits(self.formats))?;
        self.shared_formats.map_or(Ok(()), |formats| write!(f, " shared {shared_width} {}", bits(formats)))
    }
}

pub(super) struct ExpertsPlanner {
    multiprocessors: usize,
    pub(super) invariant: bool,
    /// What the user asked for, wherever it can serve.
    pub(super) forced: Option<Choice>,
    /// By class of rows.
    winners: HashMap<(Problem, usize), Choice>,
}

fn class_of(rows: usize) -> usize {
    let [.., most] = ROW_CLASSES;
    ROW_CLASSES.into_iter().find(|&class| class >= rows).unwrap_or(most)
}

impl ExpertsPlanner {
    pub(super) fn new(cx: &Lowering<'_>) -> Self {
        Self {
            multiprocessors: cx.target.card.multiprocessors,
            invariant: cx.target.settings.batch_invariant,
            forced: cx.target.tuner.forced_experts,
            winners: HashMap::new(),
        }
    }

    pub(super) fn choose(&self, problem: Problem, rows: usize) -> Choice {
        let winner = self.winners.get(&(problem, class_of(rows))).copied();
        (self.forced.into_iter().chain(winner))
            .find(|&choice| self.allows(choice))
            .unwrap_or_else(|| self.by_rule(problem.sizes, rows))
    }

    pub(super) fn adopt(&mut self, problem: Problem, rows: usize, winner: Choice) {
        self.winners.insert((problem, class_of(rows)), winner);
    }

    /// The streaming kernel sums K in another order than the tiled ones, which agree to the bit.
    fn allows(&self, choice: Choice) -> bool {
        !(self.invariant && choice.streams())
    }

    fn by_rule(&self, sizes: Sizes, rows: usize) -> Choice {
        match sizes.mean_rows(rows) {
            ..=STREAM_ROWS if !self.invariant => Choice::Stream(2),
            ..=128 => Choice::Small,
            _ => Choice::Large,
        }
    }

    /// The choices that are worth timing. The rule's own comes first.
    pub(super) fn candidates(&self, problem: Problem, rows: usize) -> Vec<Choice> {
        let mean = problem.sizes.mean_rows(rows);
        let is_plausible = |choice| match choice {
            Choice::Stream(_) => mean <= 2 * STREAM_ROWS,
            // Tiles take one more launch. Before a streaming tile is full, only a few large experts repay it.
            Choice::Small => mean > STREAM_ROWS || (2 * mean >= STREAM_ROWS && problem.sizes.experts <= 32),
            _ => mean > 2 * STREAM_ROWS,
        };
        let grid = |choice: Choice| {
            (choice.kernel(), [0, 1].map(|matmul| self.parts(problem, matmul, rows, choice)))
        };
        let mut candidates = vec![self.by_rule(problem.sizes, rows)];
        for choice in Choice::TUNED.into_iter().filter(|&choice| self.allows(choice) && is_plausible(choice))
        {
            if candidates.iter().all(|&known| grid(known) != grid(choice)) {
                candidates.push(choice);
            }
        }
        candidates
    }

    /// The streaming warps that share their columns and split K: a power of two, and few enough that each has a turn.
    pub(super) fn parts(&self, problem: Problem, matmul: usize, rows: usize, choice: Choice) -> usize {
        let Choice::Stream(blocks) = choice else { return 1 };
        let (sizes, step) = (problem.sizes, ROW_ALIGNMENT as usize);
        let (columns, depth) = problem.extent(matmul, sizes.width);
        let tiles = sizes.experts.min(rows * sizes.chosen) + sizes.slots() - sizes.chosen;
        let wanted = (blocks * self.multiprocessors * STREAM_WARPS).div_ceil(tiles * columns.div_ceil(step));
        let turns = stride_of(depth).div_ceil(step * if problem.formats[matmul].bits < 8 { 4 } else { 2 });
        wanted.next_power_of_two().min(1 << turns.ilog2()).min(STREAM_WARPS)
    }
}

/// The blocks that cover the columns of a matmul, for the widest expert.
pub(super) fn column_blocks(
    problem: Problem,
    matmul: usize,
    kernel: &Kernel,
    choice: Choice,
    parts: usize,
) -> usize {
    let (columns, _) = problem.extent(matmul, problem.sizes.width.max(problem.sizes.shared_width));
    match choice {
        Choice::Stream(_) => columns.div_ceil(kernel.columns() * STREAM_WARPS / parts),
        Choice::Small | Choice::Large => columns.div_ceil(kernel.columns()),
        // A plain warp does a gate and its up.
        Choice::Plain => (columns / [2, 1][matmul]).div_ceil(kernel.columns()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_routing_needs_more_tiles_than_are_launched(
            choices in prop::collection::vec(prop::sample::subsequence(Vec::from_iter(0..9), 3), 1..80),
            tile_rows in 1..20usize,
        ) {
            let sizes = Sizes { experts: 9, chosen: 3, hidden: 1, width: 1, shared_width: 0 };
            let rows_of = |expert: usize| choices.iter().filter(|row| row.contains(&expert)).count();
            let tiles: usize = (0..9).map(|expert| rows_of(expert).div_ceil(tile_rows)).sum();
            prop_assert!(tiles <= sizes.most_tiles(choices.len(), tile_rows));
        }
    }
}
