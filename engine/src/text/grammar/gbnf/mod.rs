//! GBNF, the EBNF of llama.cpp and XGrammar, rewritten as llguidance's Lark.
//!
//! GBNF works on characters, while llguidance is fast only if its lexer does most of the work. So
//! everything without recursion starts as a lexeme. The lexer takes the longest match and never goes
//! back, so a lexeme that could run past the end of another is taken apart, until none can.

mod overruns;
mod parser;

use std::collections::HashSet;
use std::mem::replace;

use super::lexemes::{self, Count, Lexeme, Lexemes, NOTHING};
use super::lowering::Lark;

/// After so many rounds of taking lexemes apart, all go down to single characters.
const MAX_ROUNDS: usize = 16;

/// A piece of a grammar. Parts refer to each other by their index.
#[derive(Clone)]
enum Part {
    Text(String),
    /// A regular expression for one character.
    Class(String),
    Sequence(Vec<usize>),
    Choice(Vec<usize>),
    Repeat(usize, Count),
}

impl Part {
    fn children(&self) -> &[usize] {
        match self {
            Self::Text(_) | Self::Class(_) => &[],
            Self::Sequence(children) | Self::Choice(children) => children,
            Self::Repeat(child, _) => std::slice::from_ref(child),
        }
    }

    /// No character's bytes start with another's, so such a lexeme never runs past one like it.
    fn is_character(&self) -> bool {
        matches!(self, Self::Class(_)) || matches!(self, Self::Text(text) if text.chars().nth(1).is_none())
    }
}

struct Graph {
    parts: Vec<Part>,
    root: usize,
    /// Of the parts that the lexer matches whole.
    languages: Vec<Option<Lexeme>>,
    lexemes: Lexemes,
}

/// Whether the first rule is written with `::=`.
pub(super) fn is_gbnf(text: &str) -> bool {
    parser::starts_with_rule(text)
}

pub(super) fn to_lark(text: &str) -> Result<Lark, String> {
    let (parts, root) = parser::parse(text)?;
    let mut graph = Graph { languages: vec![None; parts.len()], parts, root, lexemes: Lexemes::new() };
    for index in 0..graph.parts.len() {
        graph.loop_for_tail_calls(index);
    }
    graph.drop_endless_parts()?;
    for index in graph.settled(|part| part.children().len()) {
        graph.make_lexeme(index)?;
    }
    for index in 0..graph.parts.len() {
        graph.join_lexemes(index)?;
    }
    let mut rounds = 0;
    loop {
        let found = if rounds < MAX_ROUNDS { overruns::find(&mut graph) } else { None };
        let overrunning = match found {
            Some(overrunning) if overrunning.is_empty() => break,
            Some(overrunning) => overrunning,
            None => {
                (0..graph.parts.len()).try_for_each(|index| graph.take_apart(index))?;
                return Ok(graph.write(true));
            }
        };
        overrunning.into_iter().try_for_each(|index| graph.take_apart(index))?;
        rounds += 1;
    }
    Ok(graph.write(rounds > 0))
}

impl Graph {
    fn add(&mut self, part: Part) -> usize {
        self.parts.push(part);
        self.languages.push(None);
        self.parts.len() - 1
    }

    /// Turns `a ::= x a | y`, the usual way to write a string's characters, into `a ::= x* y`.
    fn loop_for_tail_calls(&mut self, index: usize) {
        let Part::Choice(options) = self.parts[index].clone() else { return };
        let ends_in_itself = |&option: &usize| matches!(&self.parts[option], Part::Sequence(items) if items.last() == Some(&index));
        let (turns, exits): (Vec<_>, Vec<_>) = options.into_iter().partition(ends_in_itself);
        if turns.is_empty() {
            return;
        }
        for &turn in &turns {
            if let Part::Sequence(items) = &mut self.parts[turn] {
                items.pop();
            }
        }
        let turn = self.add(Part::Choice(turns));
        let items = [Part::Repeat(turn, Count::default()), Part::Choice(exits)].map(|part| self.add(part));
        self.parts[index] = Part::Sequence(items.into());
    }

    /// The parts that have as many children among these as they `need`, each after those children.
    fn settled(&self, need: impl Fn(&Part) -> usize) -> Vec<usize> {
        let mut users = vec![Vec::new(); self.parts.len()];
        for (index, part) in self.parts.iter().enumerate() {
            part.children().iter().for_each(|&child| users[child].push(index));
        }
        let mut lacking: Vec<_> = self.parts.iter().map(need).collect();
        let mut order: Vec<_> = (0..lacking.len()).filter(|&index| lacking[index] == 0).collect();
        let mut done = 0;
        while let Some(&index) = order.get(done) {
            for &user in &users[index] {
                order.extend((lacking[user] == 1).then_some(user));
                lacking[user] = lacking[user].saturating_sub(1);
            }
            done += 1;
        }
        order
    }

    /// A reply that entered a rule with no way out could never end.
    fn drop_endless_parts(&mut self) -> Result<(), String> {
        let ending = self.settled(|part| match part {
            Part::Choice(_) => 1,
            Part::Repeat(_, count) => count.min.min(1),
            _ => part.children().len(),
        });
        let ending: HashSet<_> = ending.into_iter().collect();
        for (index, part) in self.parts.iter_mut().enumerate() {
            match part {
                _ if !ending.contains(&index) => *part = Part::Choice(Vec::new()),
                Part::Choice(options) => options.retain(|option| ending.contains(option)),
                Part::Repeat(child, count) if !ending.contains(child) || count.max == Some(0) => {
                    *part = Part::Text(String::new());
                }
                _ => {}
            }
        }
        if ending.contains(&self.root) { Ok(()) } else { Err("no text can meet it".into()) }
    }

    /// Its children are lexemes.
    fn make_lexeme(&mut self, index: usize) -> Result<usize, String> {
        let part = &self.parts[index];
        let children: Vec<_> = part.children().iter().filter_map(|&child| self.languages[child]).collect();
        let language = match part {
            Part::Text(text) => self.lexemes.texts([text]),
            Part::Class(class) => match self.lexemes.regex(class)? {
                NOTHING => return Err("a class of characters matches nothing".into()),
                language => language,
            },
            Part::Sequence(_) => self.lexemes.sequence(&children),
            Part::Choice(_) => self.lexemes.any_of(&children),
            Part::Repeat(_, count) => self.lexemes.repeat(children[0], *count),
        };
        self.languages[index] = Some(language);
        Ok(index)
    }

    /// In a recursive part, makes one lexeme of each run of them, or of all that are alternatives.
    fn join_lexemes(&mut self, index: usize) -> Result<(), String> {
        let is_lexeme = |child: &usize| self.languages[*child].is_some();
        let (kind, mut children): (fn(Vec<usize>) -> Part, _) = match self.parts[index].clone() {
            _ if is_lexeme(&index) => return Ok(()),
            Part::Sequence(children) => (Part::Sequence, children),
            Part::Choice(mut children) => {
                children.sort_by_key(is_lexeme);
                (Part::Choice, children)
            }
            _ => return Ok(()),
        };
        let runs: Vec<_> =
            children.chunk_by(|one, next| is_lexeme(one) && is_lexeme(next)).map(Vec::from).collect();
        children.clear();
        for run in runs {
            children.push(match run[..] {
                [only] => only,
                _ => {
                    let joined = self.add(kind(run));
                    self.make_lexeme(joined)?
                }
            });
        }
        self.parts[index] = kind(children);
        Ok(())
    }

    /// Makes a lexeme a rule of the parser, over its own parts.
    fn take_apart(&mut self, index: usize) -> Result<(), String> {
        if self.parts[index].is_character() {
            return Ok(());
        }
        self.languages[index] = None;
        if let Part::Text(text) = self.parts[index].clone() {
            let characters = text.chars().map(|character| {
                let part = self.add(Part::Text(character.into()));
                self.make_lexeme(part)
            });
            let characters = characters.collect::<Result<_, _>>()?;
            self.parts[index] = Part::Sequence(characters);
        }
        Ok(())
    }

    /// The rules that the root leads to, and the lexemes that they name.
    fn reachable(&self) -> Vec<usize> {
        let (mut seen, mut order, mut pending) = (vec![false; self.parts.len()], Vec::new(), vec![self.root]);
        while let Some(index) = pending.pop() {
            if !replace(&mut seen[index], true) {
                order.push(index);
                pending
                    .extend(self.parts[index].children().iter().filter(|_| self.languages[index].is_none()));
            }
        }
        order
    }

    fn write(&self, is_by_character: bool) -> Lark {
        let name = |index: &usize| match self.languages[*index] {
            Some(lexemes::EMPTY_TEXT) => "\"\"".into(),
            Some(language) => lexemes::name(language),
            None => format!("r{index}"),
        };
        let (mut lines, mut wanted, mut alternatives) =
            (vec![format!("start: {}", name(&self.root))], Vec::new(), 0);
        for index in self.reachable() {
            let names: Vec<_> = self.parts[index].children().iter().map(name).collect();
            let body = match (&self.parts[index], self.languages[index]) {
                (_, Some(language)) => {
                    wanted.push(language);
                    continue;
                }
                _ if names.is_empty() => "\"\"".into(),
                (Part::Repeat(_, count), _) => names.concat() + &count.suffix(),
                (Part::Choice(_), _) => names.join(" | "),
                _ => names.join(" "),
            };
            alternatives += names.len();
            lines.push(format!("r{index}: {body}"));
        }
        lines.extend(self.lexemes.definitions(wanted));
        Lark { text: lines.join("\n"), alternatives, lexer_cost: self.lexemes.cost(), is_by_character }
    }
}
