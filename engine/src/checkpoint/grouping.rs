//! Brings a packed matrix's columns into the uniform groups that backends take.
//!
//! With act-order any column can be in any group, and a rank that holds a range of columns has a
//! different number from each.

use std::collections::HashMap;
use std::sync::Arc;

use everyarch_backend_api::{GROUP_ALIGNMENT, NO_COLUMN, Packing};

use super::Picks;

/// Which columns of a packed matrix share a scale and a zero.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Grouping {
    pub(crate) bits: usize,
    /// How many groups there are.
    pub(crate) groups: usize,
    /// Each column's group.
    pub(crate) ids: Arc<[u32]>,
}

impl Grouping {
    /// Groups of `size` neighbours.
    pub(crate) fn in_order(bits: usize, columns: usize, size: usize) -> Self {
        let ids = (0..columns).map(|column| (column / size) as u32).collect();
        Self { bits, groups: columns.div_ceil(size), ids }
    }

    /// The wider codes of the two, in groups that each lie within one of either's.
    pub(super) fn cover(&self, other: &Self) -> Self {
        let mut numbers = HashMap::new();
        let number = |pair| {
            let next = numbers.len() as u32;
            *numbers.entry(pair).or_insert(next)
        };
        let ids = self.ids.iter().zip(other.ids.iter()).map(number).collect();
        Self { bits: self.bits.max(other.bits), groups: numbers.len(), ids }
    }

    /// The picked columns of each group that has any.
    fn members(&self, columns: &Picks) -> Vec<Vec<u32>> {
        let mut members = vec![Vec::new(); self.groups];
        for column in columns.iter().flatten() {
            members[self.ids[column] as usize].push(column as u32);
        }
        members.retain(|members| !members.is_empty());
        members
    }

    /// Every column, group by group, and a stride at which that list is best cut.
    pub(crate) fn sorted(&self) -> (Picks, usize) {
        /// Larger groups are cut too, since ranks would otherwise get very unequal shares.
        const LARGEST_STRIDE: usize = 128;
        let members = self.members(&Picks::Run(0..self.ids.len()));
        let stride = gcd(members[0].len(), LARGEST_STRIDE).max(GROUP_ALIGNMENT);
        (Picks::listed(members.concat()), stride)
    }

    /// An order of `columns` in which each group of the packing lies within one of the file's. It is
    /// `None` if that needs so much padding that 16-bit weights are smaller.
    pub(crate) fn arrange(&self, columns: &Picks) -> Option<(Picks, Packing)> {
        let mut members = self.members(columns);
        // A packing's last group may be short, so the last run's length is free.
        let (last, others) = members.split_last_mut()?;
        let mut group = others.iter().map(Vec::len).fold(0, gcd);
        if others.is_empty() {
            group = last.len().next_multiple_of(GROUP_ALIGNMENT);
        } else if !group.is_multiple_of(GROUP_ALIGNMENT) {
            group = GROUP_ALIGNMENT;
            members.iter_mut().for_each(|run| run.resize(run.len().next_multiple_of(group), NO_COLUMN));
        }
        let order = members.concat();
        // A scale and a zero take up to 32 bits in each group of 32.
        let is_smaller = order.len() * (self.bits + 1) < columns.len() * 16;
        is_smaller.then(|| (Picks::listed(order), Packing { bits: self.bits, group }))
    }
}

pub(super) fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
