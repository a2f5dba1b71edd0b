//! `RopeStoreKv`. What it stores shows in the `Attention` behind it.

use super::attention::add_case;
use super::attention::setup::{Setup, Twist};
use super::{Cases, List, Mode};
use crate::conformance::Scale::{Card, Full, Tiny};
use crate::ops::RopeStoreKv;

impl Cases for RopeStoreKv {
    fn add(list: &mut List) {
        use Twist::{ExtraColumns, KeysAsValues, LongRope, NoRope, SharedCache};
        add_normed(list);
        let mixed = Setup::mixed;
        for (scale, sizes, setup) in [
            (Tiny, [2, 2, 64], mixed().with(KeysAsValues).normed()),
            (Tiny, [2, 1, 64], mixed().with(SharedCache).window(20)),
            (Tiny, [2, 1, 22], mixed().with(SharedCache).normed()),
            (Tiny, [2, 1, 64], mixed().with(NoRope)),
            (Tiny, [2, 1, 64], mixed().with(LongRope).normed()),
            (Tiny, [2, 1, 40], mixed().with(LongRope)),
            (Tiny, [2, 1, 64], mixed().with(ExtraColumns).normed()),
            (Full, [2, 1, 40], mixed().with(ExtraColumns)),
            (Full, [8, 1, 512], mixed().with(KeysAsValues).normed()),
            (Full, [4, 2, 512], mixed().with(KeysAsValues).normed().int8()),
            (Full, [2, 1, 40], mixed().with(KeysAsValues)),
            (Full, [8, 1, 256], mixed().with(SharedCache)),
            (Full, [8, 1, 512], mixed().with(SharedCache).normed().int8()),
            (Full, [4, 2, 128], mixed().with(LongRope).int8()),
        ] {
            add_case(list, scale, Mode::AsGiven, "mixed", sizes, setup);
        }
    }
}

/// A head's norm is shared by a power of two of threads, of which some may have no elements.
fn add_normed(list: &mut List) {
    for (scale, sizes) in [(Tiny, &[22, 64, 128][..]), (Full, &[2, 40, 80, 96, 256])] {
        for &size in sizes {
            add_case(list, scale, Mode::AsGiven, "mixed", [3, 1, size], Setup::mixed().normed());
        }
    }
    let layered = Setup { layers: 3, ..Setup::mixed().normed() };
    add_case(list, Full, Mode::AsGiven, "layers", [8, 2, 128], layered);
    add_case(list, Full, Mode::Invariant, "past-64", [4, 2, 128], Setup::twins(&[64]).normed());
    add_case(list, Card, Mode::AsGiven, "long-4096", [32, 8, 128], Setup::long(4096, 2048).normed());
}
