//! Checks, along every path through a kernel, that a `wgmma`'s accumulators are fenced before it and left alone
//! until it has been waited for. The machine can then give its results at once.

use std::collections::{BTreeSet, HashSet};

use super::{Body, Slot};
use crate::machine::Flow;

/// What one `wgmma` instruction is.
pub(crate) enum Wgmma {
    Fence,
    /// With its accumulators.
    Product(Vec<Slot>),
    Commit,
    /// For all but this many of the latest groups.
    Wait(u8),
}

/// More groups than any wait leaves pending.
const MANY_GROUPS: u8 = 8;

/// What has happened to one list of accumulators.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct State {
    /// Whether nothing but their own products has touched them since a fence.
    is_fenced: bool,
    /// If a product may be running: the commits since it began.
    commits: Option<u8>,
}

/// A line, and what is wrong there.
type Checked = Result<(), (u32, String)>;

fn registers(slots: &[Slot]) -> Vec<u32> {
    slots
        .iter()
        .filter_map(|slot| if let Slot::Virtual(register) = slot { Some(*register) } else { None })
        .collect()
}

pub(super) fn check(body: &Body) -> Checked {
    let products = body.wgmmas.iter().filter_map(|(_, kind)| match kind {
        Wgmma::Product(sums) => Some(registers(sums)),
        _ => None,
    });
    BTreeSet::from_iter(products).iter().try_for_each(|sums| follow(body, sums))
}

fn follow(body: &Body, sums: &[u32]) -> Checked {
    let touches = |slots: &[Slot]| registers(slots).iter().any(|register| sums.contains(register));
    let (mut seen, mut paths) = (HashSet::new(), vec![(0, State { is_fenced: false, commits: None })]);
    while let Some((at, before)) = paths.pop() {
        if !seen.insert((at, before)) {
            continue;
        }
        let (statement, mut state) = (&body.statements[at], before);
        let wgmma = body.wgmmas.iter().find(|(statements, _)| statements.start == at);
        let is_touched = match wgmma.map(|(_, kind)| kind) {
            Some(Wgmma::Fence) => {
                state.is_fenced = true;
                false
            }
            Some(Wgmma::Commit) => {
                state.commits = state.commits.map(|commits| MANY_GROUPS.min(commits + 1));
                false
            }
            Some(Wgmma::Wait(newest)) => {
                state.commits = state.commits.filter(|commits| commits <= newest);
                false
            }
            // Products of one shape follow each other in order.
            Some(Wgmma::Product(own)) if registers(own) == sums => {
                if !state.is_fenced {
                    return Err((
                        statement.line,
                        "no wgmma.fence comes between this and what came before".to_owned(),
                    ));
                }
                state.commits = Some(0);
                false
            }
            Some(Wgmma::Product(others)) => touches(others),
            None => touches(&statement.slots),
        };
        if is_touched && state.commits.is_some() {
            return Err((
                statement.line,
                "use of an accumulator whose wgmma has not been waited for".to_owned(),
            ));
        }
        state.is_fenced &= !is_touched;

        let next = wgmma.map_or(at + 1, |(statements, _)| statements.end);
        match statement.flow {
            Flow::Branch => {
                paths.extend(body.labels[statement.offset as usize].map(|target| (target, state)))
            }
            Flow::Exit => {}
            _ => paths.push((next, state)),
        }
        if statement.guard.is_some() {
            paths.push((next, before));
        }
    }
    Ok(())
}
