//! Cuts a product's last tiles along K, so that its last wave keeps every multiprocessor busy.

/// A part of a tile with fewer steps than this hardly fills its pipeline.
pub(super) const LEAST_PART_STEPS: usize = 8;
/// What a part is assumed to cost besides its steps: it starts a pipeline, and its sums go through L2.
const PART_STEPS: usize = 3;

/// How the tiles of a launch are cut along K. Blocks start in this order, so the shortest come last and fill the gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cuts {
    /// Tiles that have one block each.
    pub(super) whole: usize,
    /// Those after them that have two.
    pub(super) halved: usize,
    /// The blocks for each of the rest.
    pub(super) splits: usize,
}

impl Cuts {
    pub(super) fn even(splits: usize) -> Self {
        Self { whole: 0, halved: 0, splits }
    }

    /// The quickest cuts that leave whole waves whole, with at most `most_splits` parts to a tile and `most_parts` in all.
    pub(super) fn balanced(
        tiles: usize,
        steps: usize,
        multiprocessors: usize,
        [most_splits, most_parts]: [usize; 2],
    ) -> Self {
        let (rest, half_wave) = (tiles % multiprocessors, multiprocessors / 2);
        let (whole, most_splits) = (tiles - rest, (steps / LEAST_PART_STEPS).min(most_splits));
        let halves = [0].into_iter().chain((rest > half_wave).then_some(half_wave));
        let cuts =
            halves.flat_map(|halved| (2..=most_splits).map(move |splits| Self { whole, halved, splits }));
        let cost = |cuts: &Self| {
            let (mut blocks, mut total) = (0, 0);
            for (waves, parts) in cuts.waves(tiles, multiprocessors) {
                blocks += waves;
                total += waves * (steps.div_ceil(parts) + if parts > 1 { PART_STEPS } else { 0 });
            }
            // A block that is alone on its multiprocessor has no other to hide its waits.
            if blocks == 1 { total + total / 4 } else { total }
        };
        let uncut = Self::even(1);
        let fitting = cuts.filter(|cuts| cuts.blocks(tiles) - whole <= most_parts);
        [uncut].into_iter().chain(fitting).min_by_key(cost).unwrap_or(uncut)
    }

    /// Each kind of tile: how many there are, and the parts of each.
    fn kinds(self, tiles: usize) -> [(usize, usize); 3] {
        [(self.whole, 1), (self.halved, 2), (tiles - self.whole - self.halved, self.splits)]
    }

    pub(super) fn blocks(self, tiles: usize) -> usize {
        self.kinds(tiles).iter().map(|(tiles, parts)| tiles * parts).sum()
    }

    /// For each kind of tile, the waves that its blocks make, and its parts.
    fn waves(self, tiles: usize, multiprocessors: usize) -> [(usize, usize); 3] {
        self.kinds(tiles).map(|(tiles, parts)| ((tiles * parts).div_ceil(multiprocessors), parts))
    }

    /// The steps of the busiest multiprocessor, if a tile has `steps`.
    pub(super) fn busiest(self, tiles: usize, steps: usize, multiprocessors: usize) -> usize {
        self.waves(tiles, multiprocessors).iter().map(|&(waves, parts)| waves * steps.div_ceil(parts)).sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_the_tiles_past_the_last_full_wave_are_cut() {
        assert_eq!(Cuts::balanced(216, 160, 108, [8, 432]), Cuts::even(1));
        assert_eq!(Cuts::balanced(160, 160, 108, [8, 432]), Cuts { whole: 108, halved: 0, splits: 2 });
        assert_eq!(Cuts::balanced(189, 160, 108, [8, 432]), Cuts { whole: 108, halved: 54, splits: 4 });
        assert_eq!(Cuts::balanced(109, 15, 108, [8, 432]), Cuts::even(1));
    }

    proptest! {
        #[test]
        fn blocks_handed_to_the_least_busy_multiprocessor_end_by_the_predicted_step(
            tiles in 1..700usize, steps in 1..500usize, multiprocessors in 1..140usize, most_parts in 0..600usize,
        ) {
            let cuts = Cuts::balanced(tiles, steps, multiprocessors, [16, most_parts]);
            let (mut busy, mut stored) = (vec![0; multiprocessors], 0);
            for tile in 0..tiles {
                let parts = if tile < cuts.whole { 1 } else if tile < cuts.whole + cuts.halved { 2 } else { cuts.splits };
                for part in 0..parts {
                    *busy.iter_mut().min().unwrap() += steps * (part + 1) / parts - steps * part / parts;
                    stored += usize::from(parts > 1);
                }
            }
            let predicted = cuts.busiest(tiles, steps, multiprocessors);
            prop_assert!(stored <= most_parts && busy.into_iter().all(|end| end <= predicted));
            prop_assert!(predicted <= tiles.div_ceil(multiprocessors) * (steps + steps / 4));
        }
    }
}
