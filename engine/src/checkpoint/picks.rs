//! A choice of a tensor's rows, or of its columns.

use std::ops::Range;
use std::sync::Arc;

use everyarch_backend_api::NO_COLUMN;

/// Which rows or columns are taken, and in what order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Picks {
    Run(Range<usize>),
    /// [`NO_COLUMN`] is padding, which adds nothing to any sum.
    List(Arc<[u32]>),
}

impl Picks {
    /// A run if the list is one.
    pub(crate) fn listed(list: Vec<u32>) -> Self {
        let first = list.first().map_or(0, |&first| first as usize);
        let run = first..first + list.len();
        let is_run = list.iter().zip(run.clone()).all(|(&pick, i)| pick != NO_COLUMN && pick as usize == i);
        if is_run { Self::Run(run) } else { Self::List(list.into()) }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Run(run) => run.len(),
            Self::List(list) => list.len(),
        }
    }

    /// What is taken at `index`, or `None` for padding.
    pub(crate) fn get(&self, index: usize) -> Option<usize> {
        match self {
            Self::Run(run) => Some(run.start + index),
            Self::List(list) => (list[index] != NO_COLUMN).then_some(list[index] as usize),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Option<usize>> + '_ {
        (0..self.len()).map(|index| self.get(index))
    }

    pub(crate) fn slice(&self, part: Range<usize>) -> Self {
        match self {
            Self::Run(run) => Self::Run(run.start + part.start..run.start + part.end),
            Self::List(list) => Self::listed(list[part].to_vec()),
        }
    }

    /// The same picks from a tensor that has `before` other rows or columns first.
    pub(crate) fn after(&self, before: usize) -> Self {
        Self::listed(self.iter().map(|pick| pick.map_or(NO_COLUMN, |pick| (before + pick) as u32)).collect())
    }

    /// The same picks from a tensor that was reordered. `order` has the new place of each row or column.
    pub(crate) fn through(&self, order: &Self) -> Self {
        let moved = |pick: Option<usize>| pick.and_then(|pick| order.get(pick));
        Self::listed(self.iter().map(|pick| moved(pick).map_or(NO_COLUMN, |pick| pick as u32)).collect())
    }

    /// The stretches of neighbours, without the padding: where each is among the picks, and in the tensor.
    pub(crate) fn runs(&self) -> Vec<(usize, Range<usize>)> {
        if let Self::Run(run) = self {
            return vec![(0, run.clone())];
        }
        let mut runs: Vec<(usize, Range<usize>)> = Vec::new();
        for (index, pick) in self.iter().enumerate().filter_map(|(index, pick)| Some((index, pick?))) {
            match runs.last_mut() {
                Some((at, run)) if run.end == pick && *at + run.len() == index => run.end += 1,
                _ => runs.push((index, pick..pick + 1)),
            }
        }
        runs
    }

    /// Fills `out` with the picked elements of `all`, and zeros for padding.
    pub(crate) fn take<T: Copy + Default>(&self, all: &[T], out: &mut [T]) {
        match self {
            Self::Run(run) => out.copy_from_slice(&all[run.clone()]),
            Self::List(list) => {
                for (out, &pick) in out.iter_mut().zip(list.iter()) {
                    *out = all.get(pick as usize).copied().unwrap_or_default();
                }
            }
        }
    }
}
