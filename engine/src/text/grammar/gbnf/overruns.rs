//! Finds the lexemes that could make llguidance's lexer miss the end of another.
//!
//! The lexer runs all the lexemes that the parser expects side by side, and ends them only at a byte
//! that none can take. So a sentence is lost if one of its lexemes ends where another, or the same one,
//! can take the next byte. What is expected together is estimated from above, as if a rule could
//! return to any of its callers.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use super::{Graph, Part};
use crate::text::grammar::lexemes::{ByteSet, EMPTY_TEXT, Lexeme};

/// Parts and pairs of lexemes that one round may visit, and derivre's work in all rounds.
const MAX_VISITS: usize = 1_000_000;
const MAX_LEXER_COST: u64 = 4_000_000;

/// A place in the grammar: before or after a part.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Point {
    Before(usize),
    After(usize),
}

use Point::{After, Before};

/// What may come first from a point.
#[derive(Default)]
struct Expected {
    lexemes: Vec<(usize, Lexeme, ByteSet)>,
    bytes: ByteSet,
}

struct Search<'g> {
    graph: &'g mut Graph,
    /// The moves that take no text.
    moves: HashMap<Point, Vec<Point>>,
    expected: HashMap<Point, Rc<Expected>>,
    first_bytes: HashMap<Lexeme, ByteSet>,
    visits: usize,
}

/// `None` if it is too much work to tell.
pub(super) fn find(graph: &mut Graph) -> Option<BTreeSet<usize>> {
    let (moves, start) = (moves(graph), Before(graph.root));
    let mut search =
        Search { graph, moves, expected: HashMap::new(), first_bytes: HashMap::new(), visits: 0 };
    let (mut overrunning, mut seen) = (BTreeSet::new(), HashSet::new());
    // Two points that the same text leads to.
    let mut pending = vec![(start, start)];
    while let Some((one, other)) = pending.pop() {
        let (shorts, longs) = (search.expected(one), search.expected(other));
        search.visits += shorts.lexemes.len() * longs.lexemes.len();
        for &(short, short_language, short_bytes) in &shorts.lexemes {
            for &(long, long_language, long_bytes) in &longs.lexemes {
                if search.visits > MAX_VISITS || search.graph.lexemes.cost() > MAX_LEXER_COST {
                    return None;
                }
                let start_alike = short_bytes.iter().zip(long_bytes).any(|(short, long)| short & long != 0);
                if !start_alike || !seen.insert((short, long)) {
                    continue;
                }
                let next = search.expected(After(short)).bytes;
                let Graph { lexemes, parts, .. } = &mut *search.graph;
                if !parts[long].is_character() && lexemes.may_run_past(long_language, short_language, &next) {
                    overrunning.insert(long);
                }
                let both = lexemes.all_of(&[short_language, long_language], &[EMPTY_TEXT]);
                if short == long || lexemes.is_empty(both) != Some(true) {
                    pending.push((After(short), After(long)));
                }
            }
        }
    }
    Some(overrunning)
}

fn moves(graph: &mut Graph) -> HashMap<Point, Vec<Point>> {
    let mut moves = HashMap::<_, Vec<_>>::new();
    let mut add = |from, to| moves.entry(from).or_default().push(to);
    for index in graph.reachable() {
        match (&graph.parts[index], graph.languages[index]) {
            (_, Some(language)) if graph.lexemes.matches(language, "") => add(Before(index), After(index)),
            (_, Some(_)) => {}
            (Part::Sequence(items), _) => {
                let from = [Before(index)].into_iter().chain(items.iter().copied().map(After));
                from.zip(items.iter().copied().map(Before).chain([After(index)]))
                    .for_each(|(from, to)| add(from, to));
            }
            (part, _) => {
                for &child in part.children() {
                    add(Before(index), Before(child));
                    add(After(child), After(index));
                }
                if let &Part::Repeat(child, count) = part {
                    if count.allows(0) {
                        add(Before(index), After(index));
                    }
                    if count.max != Some(1) {
                        add(After(child), Before(child));
                    }
                }
            }
        }
    }
    moves
}

impl Search<'_> {
    fn expected(&mut self, point: Point) -> Rc<Expected> {
        if let Some(known) = self.expected.get(&point) {
            return Rc::clone(known);
        }
        let (mut expected, mut seen, mut pending) =
            (Expected::default(), HashSet::from([point]), vec![point]);
        while let Some(point) = pending.pop() {
            self.visits += 1;
            if let Before(index) = point
                && let Some(language) = self.graph.languages[index]
            {
                let bytes = *self
                    .first_bytes
                    .entry(language)
                    .or_insert_with(|| self.graph.lexemes.first_bytes(language));
                expected.bytes.iter_mut().zip(bytes).for_each(|(all, own)| *all |= own);
                expected.lexemes.push((index, language, bytes));
            }
            pending.extend(self.moves.get(&point).into_iter().flatten().filter(|&&next| seen.insert(next)));
        }
        Rc::clone(self.expected.entry(point).or_insert(Rc::new(expected)))
    }
}
