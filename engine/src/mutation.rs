//! Seeded property tests, and damaged copies of a file for those of parsers.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestCaseResult, TestRunner};

/// Runs `test` on the same `cases` values every time.
pub(crate) fn check<S: Strategy>(cases: u32, values: S, test: impl Fn(S::Value) -> TestCaseResult) {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(cases.into()), None);
    let config = ProptestConfig { cases, rng_seed, failure_persistence, ..ProptestConfig::default() };
    TestRunner::new(config).run(&values, test).unwrap();
}

/// `file` after a few edits, each of which replaces some bytes by random ones, by one of the format's
/// `words`, or by another part of the file.
pub(crate) fn mutants(file: Vec<u8>, words: &'static [&'static [u8]]) -> impl Strategy<Value = Vec<u8>> {
    let source = file.clone();
    let copied = (any::<Index>(), 1..40_usize).prop_map(move |(from, length)| {
        source[from.index(source.len())..].iter().take(length).copied().collect()
    });
    let new =
        prop_oneof![prop::collection::vec(any::<u8>(), 0..3), select(words).prop_map(Vec::from), copied];
    // Most formats hold lengths, so only an edit that keeps the size gets far.
    let removed = prop::option::weighted(0.3, 0..12_usize);
    prop::collection::vec((any::<Index>(), removed, new), 1..4).prop_map(move |edits| {
        let mut file = file.clone();
        for (place, removed, new) in edits {
            let start = place.index(file.len() + 1);
            file.splice(start..file.len().min(start + removed.unwrap_or(new.len())), new);
        }
        file
    })
}
