//! How files keep a matrix, and the encoding in which some of its columns keep their values exactly.

use everyarch_backend_api::blocks::BlockFormat;
use everyarch_backend_api::{Encoding, GROUP_ALIGNMENT, NO_COLUMN};

use super::{Grouping, Picks, block_formats};

/// How one matrix is stored, or several that are to be stacked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    Dense,
    Integer(Grouping),
    Blocks(BlockFormat),
    /// Quantised, at least in part, but in a way that no encoding holds.
    Widened,
}

impl Storage {
    /// The narrowest that holds every value of `members`, which have equally many columns.
    pub(crate) fn cover(members: &[Self]) -> Self {
        members[1..].iter().fold(members[0].clone(), |all, next| match (&all, next) {
            _ if all == *next => all,
            (Self::Integer(a), Self::Integer(b)) => Self::Integer(a.cover(b)),
            (Self::Blocks(a), Self::Blocks(b)) => {
                block_formats::cover(*a, *b).map_or(Self::Widened, Self::Blocks)
            }
            _ => Self::Widened,
        })
    }

    /// Whether the columns of each group are neighbours, as they are without act-order.
    pub(crate) fn is_in_order(&self) -> bool {
        !matches!(self, Self::Integer(grouping) if !grouping.ids.is_sorted())
    }

    /// An order of `columns`, with any padding, and the encoding that holds them in that order. It is `None` if
    /// only 16-bit weights do.
    pub(crate) fn arrange(&self, columns: &Picks) -> Option<(Picks, Encoding)> {
        match self {
            Self::Dense | Self::Widened => None,
            Self::Integer(grouping) => {
                grouping.arrange(columns).map(|(order, packing)| (order, Encoding::Integer(packing)))
            }
            Self::Blocks(format) => {
                let keep = |order: Picks| {
                    block_formats::cut(*format, &order).map(|format| (order, Encoding::Blocks(format)))
                };
                keep(columns.clone()).or_else(|| {
                    // Padding stands in for the start of the group in which the columns begin.
                    let padding = std::iter::repeat_n(None, columns.get(0)? % GROUP_ALIGNMENT);
                    let order = padding.chain(columns.iter());
                    keep(Picks::listed(
                        order.map(|pick| pick.map_or(NO_COLUMN, |pick| pick as u32)).collect(),
                    ))
                })
            }
        }
    }

    /// The encoding that holds `columns` in their own order, for a matrix whose input cannot be rearranged.
    pub(crate) fn in_place(&self, columns: &Picks) -> Option<Encoding> {
        let (order, encoding) = self.arrange(columns)?;
        let padded = order.iter().chain(std::iter::repeat(None));
        (order.len() <= columns.len() && columns.iter().zip(padded).all(|(a, b)| a == b)).then_some(encoding)
    }
}
