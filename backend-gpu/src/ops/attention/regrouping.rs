//! Turns the `GatherColumns` after an `Attention` inside out, so that decode can do it as it stores.

use everyarch_backend_api::NO_COLUMN;

use crate::abi::NONE;

/// For four columns of the input, their places in the output, and then four places that get zeros.
pub(crate) type Places = [[u32; 4]; 2];

/// `None` if `order` takes a column twice, or has more zeros than its input has columns.
pub(super) fn invert(order: &[u32], width: usize) -> Option<Vec<Places>> {
    let mut places = vec![[[NONE; 4]; 2]; width.div_ceil(4)];
    let mut spare = 0..width;
    for (place, &column) in (0..).zip(order) {
        let (side, column) = if column == NO_COLUMN { (1, spare.next()?) } else { (0, column as usize) };
        if std::mem::replace(&mut places[column / 4][side][column % 4], place) != NONE {
            return None;
        }
    }
    Some(places)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_place_is_filled_or_cleared_once_and_a_repeated_column_is_refused() {
        let places = invert(&[2, NO_COLUMN, 0, 3, NO_COLUMN], 4).unwrap();
        assert_eq!(places, [[[2, NONE, 0, 3], [1, 4, NONE, NONE]]]);
        assert_eq!(invert(&[1, 1], 4), None);
        assert_eq!(invert(&[NO_COLUMN; 5], 4), None);
    }
}
