//! When and how a sharded step is cut into parts of its rows, so that one part's all-reduce runs beside the
//! others' matmuls. Nothing here needs a card.
//!
//! Only the ops between one attention and the next are cut. They treat each row alone, and a buffer's rows are
//! the same for every value that it holds, so no two parts touch the same memory.

use std::ops::Range;

use everyarch_backend_api::{Op, OpKind, Program, Rows};

/// The fewest rows that are worth a part. Each part reads the weights again, which takes less time than this
/// many rows' arithmetic on most cards.
pub(crate) const PART_ROWS: usize = 256;
/// With four parts, the link idles for less than a tenth of a layer that it bounds.
const MOST_PARTS: usize = 4;

/// The rows of each part of a step that does not replay a graph. More ranks have more traffic for their
/// arithmetic, and so get more parts. Parts start at multiples of half of `part_rows`, where tiles do.
pub(crate) fn parts(rows: usize, ranks: usize, part_rows: usize) -> Vec<Range<usize>> {
    let (count, tile) = ((rows / part_rows).min(ranks).clamp(1, MOST_PARTS), part_rows.div_ceil(2));
    let start = |part: usize| (rows.div_ceil(tile) * part / count * tile).min(rows);
    (0..count).map(|part| start(part)..start(part + 1)).collect()
}

/// One thing to queue. Ops are given by their indices in the program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Task {
    /// Ops for all rows, on the main stream.
    Whole(Range<usize>),
    /// Ops for one part, on the main stream.
    Compute { ops: Range<usize>, part: usize },
    /// Marks the point in the main stream at which a part's terms are ready.
    Ready { part: usize },
    /// All-reduces for one part, on the second stream. They wait for the part's last `Ready`, and the main
    /// stream's later tasks wait for them.
    Sum { ops: Range<usize>, part: usize },
}

/// Whether an op is launched once for each part. Its lowering must then place its values with
/// [`Launcher::in_part`](crate::lowering::Launcher::in_part).
fn is_cut(program: &Program, index: usize) -> bool {
    let op = program.ops()[index];
    let is_by_row = match op {
        // A router stays with its experts, which are not cut: each part would read nearly all of their weights.
        Op::Linear(_) => !matches!(program.ops().get(index + 1), Some(Op::Experts(_))),
        Op::AddRmsNorm(_) | Op::GroupRmsNorm(_) | Op::Multiply(_) | Op::GatherColumns(_) => true,
        Op::AllReduce(_) => true,
        _ => false,
    };
    is_by_row && program.shape(op.result()).rows == Rows::Tokens
}

/// `range` in the longest runs over which `key` does not change.
fn runs(range: Range<usize>, key: impl Fn(usize) -> bool) -> impl Iterator<Item = (Range<usize>, bool)> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let value = (start < range.end).then(|| key(start))?;
        let end = (start + 1..range.end).find(|&index| key(index) != value).unwrap_or(range.end);
        Some((std::mem::replace(&mut start, end)..end, value))
    })
}

/// The order in which the host queues `ops` for a step of this many parts. Each sum is queued as late as it can
/// be, so that the card has arithmetic to do even on a route that blocks the host.
pub(crate) fn schedule(program: &Program, ops: Range<usize>, parts: usize) -> Vec<Task> {
    if parts == 1 {
        return vec![Task::Whole(ops)];
    }
    let (kind, mut tasks) = (|index: usize| program.ops()[index].kind(), vec![]);
    for (stretch, can_be_cut) in runs(ops, |index| is_cut(program, index)) {
        let has = |wanted| stretch.clone().any(|index| kind(index) == wanted);
        if !(can_be_cut && has(OpKind::AllReduce) && has(OpKind::Linear)) {
            match tasks.last_mut() {
                Some(Task::Whole(earlier)) => earlier.end = stretch.end,
                _ => tasks.push(Task::Whole(stretch)),
            }
            continue;
        }
        // A stage is any sums, and then the ops up to the next.
        let mut sums = stretch.start..stretch.start;
        loop {
            let next = |from: usize, is_sum: bool| {
                let is_wanted = |index: &usize| (kind(*index) == OpKind::AllReduce) == is_sum;
                (from..stretch.end).find(is_wanted).unwrap_or(stretch.end)
            };
            let ops = sums.end..next(sums.end, true);
            for part in 0..parts {
                tasks.extend((!sums.is_empty()).then(|| Task::Sum { ops: sums.clone(), part }));
                tasks.extend((!ops.is_empty()).then(|| Task::Compute { ops: ops.clone(), part }));
                tasks.extend((ops.end < stretch.end).then_some(Task::Ready { part }));
            }
            if ops.end == stretch.end {
                break;
            }
            sums = ops.end..next(ops.end, false);
        }
    }
    tasks
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_prompt_has_a_part_for_each_rank_up_to_four_and_a_short_one_is_not_cut() {
        let lengths = |rows, ranks| Vec::from_iter(parts(rows, ranks, PART_ROWS).iter().map(Range::len));
        assert_eq!(lengths(1024, 8), [256; 4]);
        assert_eq!(lengths(1000, 8), [256, 384, 360]);
        assert_eq!(lengths(2048, 2), [1024; 2]);
        assert_eq!(lengths(520, 2), [256, 264]);
        assert_eq!([lengths(511, 8), lengths(2048, 1), lengths(0, 8)], [[511], [2048], [0]]);
    }

    proptest! {
        #[test]
        fn parts_cover_each_row_once_and_start_at_tiles(
            rows in 1..20_000usize,
            ranks in 1..=32usize,
            part_rows in prop_oneof![1..600usize, Just(usize::MAX)],
        ) {
            let parts = parts(rows, ranks, part_rows);
            prop_assert!(parts.iter().all(|part| !part.is_empty() && part.start % part_rows.div_ceil(2) == 0));
            prop_assert!(parts.into_iter().flatten().eq(0..rows));
        }
    }
}
