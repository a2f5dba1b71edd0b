//! The most that one byte can cost llguidance's lexer.
//!
//! The lexer takes a derivative of its regular expressions for each byte, and looks at its fuel only
//! between two of those. One derivative of `a?a?a?...` is quadratic in both time and memory, and
//! may come at any point of a reply.

use llguidance::derivre::ExprRef;
use llguidance::derivre::raw::ExprSet;

/// At worst some seconds and 100 MB.
const MAX_COST: u64 = 4_000_000;

pub(super) const TOO_TANGLED: &str = "a pattern has thousands of parts in a row; make it smaller or simpler";

pub(super) fn is_too_high(expressions: &ExprSet) -> bool {
    of_one_byte(expressions) > MAX_COST
}

#[derive(Clone, Copy, Default)]
struct Node {
    /// The expressions within it, and how many of them in a row can match nothing. Both may be too high.
    size: u64,
    optional: u64,
    is_used: bool,
}

/// An estimate from above, in expressions written. Each may be rewritten for every one that holds
/// it, and for every optional one before it.
fn of_one_byte(expressions: &ExprSet) -> u64 {
    let count = expressions.len();
    let mut nodes = vec![Node::default(); count];
    // An expression comes after its parts, and none has the number 0.
    for index in 1..count {
        let expression = ExprRef::new(index as u32);
        let (parts, mut size, mut optional) = (expressions.get_args(expression), 1, 0);
        for part in parts {
            let part = &mut nodes[part.as_usize()];
            part.is_used = true;
            size += part.size;
            // Only a pair can be a sequence.
            optional = if parts.len() == 2 { optional + part.optional } else { part.optional.max(optional) };
        }
        optional += u64::from(expressions.is_nullable(expression));
        let [size, optional] = [size, optional].map(|figure| figure.min(index as u64));
        nodes[index] = Node { size, optional, is_used: false };
    }
    nodes.iter().map(|node| node.size * if node.is_used { 1 } else { 1 + node.optional }).sum()
}
