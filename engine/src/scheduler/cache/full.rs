//! Attention over every token. A request keeps all its entries, and a hit needs all of a prefix's.

use super::manager::{Manager, Marks};

#[derive(Debug)]
pub(super) struct Full;

impl Manager for Full {
    fn longest_hit(&self, limit: usize, is_cached: &dyn Fn(usize) -> bool) -> usize {
        (0..limit).take_while(|&block| is_cached(block)).count()
    }

    fn first_needed(&self, _: usize, _: &Marks) -> usize {
        0
    }

    fn needed_until(&self, _: usize, _: &Marks) -> usize {
        usize::MAX
    }
}
