//! Tool calls inside the thinking. They are only thoughts if the thinking is closed after them. But models also go
//! from thinking straight to a call, and then end their reply.

use std::mem::take;

use super::calls::{CallParser, Tools};
use super::marker::MarkerScanner;
use super::{Part, Parts, ToolFormat};

#[derive(Clone)]
pub(super) struct Drafts {
    format: ToolFormat,
    tools: Tools,
    opening: MarkerScanner,
    /// Reads from a call's marker, for as long as nothing but calls follows.
    run: Option<Run>,
    /// The calls of the last run that had any. Words followed it, so its text has gone out as thinking.
    earlier: Vec<Part>,
}

#[derive(Clone)]
struct Run {
    parser: CallParser,
    parts: Vec<Part>,
    held: String,
}

impl Drafts {
    pub(super) fn new(format: ToolFormat, tools: Tools) -> Self {
        let opening = MarkerScanner::new(format.syntax().opens.iter().copied());
        Self { format, tools, opening, run: None, earlier: Vec::new() }
    }

    /// Takes a character of the thinking, and gives `thought` the text that is not held back as a call's.
    pub(super) fn push(&mut self, character: char, thought: &mut impl FnMut(&str)) {
        if let Some(run) = &mut self.run {
            run.parser.push(character, &mut Parts(&mut run.parts));
            if !run.parts.iter().rev().take(3).any(is_content) {
                return run.held.push(character);
            }
            thought(&run.held);
            self.end_run();
        }
        if let Some((marker, held)) = self.opening.push(character, thought) {
            let (mut parser, mut parts) = (CallParser::new(self.format, self.tools.clone()), Vec::new());
            marker.chars().for_each(|opening| parser.push(opening, &mut Parts(&mut parts)));
            self.run = Some(Run { parser, parts, held });
        }
    }

    /// Whether the run had any calls.
    fn end_run(&mut self) -> bool {
        let Some(Run { parser, mut parts, .. }) = self.run.take() else { return false };
        // Words among its arguments have broken the last call off.
        if parser.is_in_arguments() {
            parts.truncate(parts.iter().rposition(|part| matches!(part, Part::Call { .. })).unwrap_or(0));
        }
        parts.retain(|part| !is_content(part));
        let has_calls = !parts.is_empty();
        if has_calls {
            self.earlier = parts;
        }
        has_calls
    }

    /// The text that was held back, for a thinking whose calls were only thoughts.
    pub(super) fn release(&mut self) -> String {
        self.earlier.clear();
        self.run.take().map(|run| run.held).unwrap_or_default() + &self.opening.release()
    }

    /// The same, and the calls, for a reply that ended inside its thinking. Calls that broke off are text.
    pub(super) fn promote(&mut self) -> (String, Vec<Part>) {
        let Some(run) = &mut self.run else { return (self.opening.release(), take(&mut self.earlier)) };
        run.parser.finish_arguments(true, &mut Parts(&mut run.parts));
        if run.parser.is_in_arguments() {
            return (self.release(), Vec::new());
        }
        let held = take(&mut run.held);
        (if self.end_run() { String::new() } else { held }, take(&mut self.earlier))
    }

    pub(super) fn forget_text(&mut self) {
        self.opening.forget_text();
        self.run.iter_mut().for_each(|run| run.held.clear());
        self.earlier.clear();
    }
}

fn is_content(part: &Part) -> bool {
    matches!(part, Part::Content(_))
}
