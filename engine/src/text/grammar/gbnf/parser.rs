//! GBNF's text, read into a flat list of parts.

use std::collections::HashMap;
use std::mem::replace;

use super::Part;
use crate::text::grammar::lexemes::Count;

const MAX_NESTING: usize = 64;
const ANY_CHARACTER: &str = "(?s:.)";

pub(super) fn starts_with_rule(text: &str) -> bool {
    Parser { rest: text, ..Parser::default() }.is_at_rule()
}

/// The parts, and which is the root: the rule `root`, or else the first.
pub(super) fn parse(text: &str) -> Result<(Vec<Part>, usize), String> {
    let mut parser = Parser { rest: text, ..Parser::default() };
    parser.grammar().map_err(|reason| {
        format!("line {}: {reason}", text[..text.len() - parser.rest.len()].matches('\n').count() + 1)
    })?;
    let undefined = parser.names.iter().filter(|(_, rule)| parser.parts[**rule].children().is_empty());
    match undefined.min_by_key(|(_, rule)| **rule) {
        Some((name, _)) => Err(format!("the rule {name} is used but not defined")),
        None => Ok((parser.parts, parser.names.get("root").copied().unwrap_or(0))),
    }
}

#[derive(Default)]
struct Parser<'a> {
    rest: &'a str,
    /// A rule is a choice, which is empty until the rule is defined.
    parts: Vec<Part>,
    names: HashMap<&'a str, usize>,
    last_group: Option<usize>,
}

impl<'a> Parser<'a> {
    fn grammar(&mut self) -> Result<(), String> {
        while self.is_at_rule() {
            let name = self.name();
            self.eat("::=");
            let rule = self.rule_named(name);
            if !self.parts[rule].children().is_empty() {
                return Err(format!("the rule {name} is defined twice"));
            }
            self.parts[rule] = self.alternatives(0)?;
        }
        match self.rest.chars().next() {
            Some(character) => Err(format!("unexpected {character:?}")),
            None => Ok(()),
        }
    }

    fn alternatives(&mut self, depth: usize) -> Result<Part, String> {
        if depth > MAX_NESTING {
            return Err(format!("brackets nest deeper than the limit of {MAX_NESTING}"));
        }
        let mut alternatives = vec![self.sequence(depth)?];
        while self.eat("|") {
            alternatives.push(self.sequence(depth)?);
        }
        // Brackets around everything say nothing, and would hide a rule's call of itself.
        if let [only] = alternatives[..]
            && let &[group] = self.parts[only].children()
            && self.last_group == Some(group)
        {
            return Ok(replace(&mut self.parts[group], Part::Sequence(Vec::new())));
        }
        Ok(Part::Choice(alternatives))
    }

    fn sequence(&mut self, depth: usize) -> Result<usize, String> {
        let mut items = Vec::new();
        while !self.is_at_rule() {
            let mut item = if self.eat("(=") {
                // XGrammar's hint at what follows a rule, which changes nothing that it matches.
                self.group(depth)?;
                continue;
            } else if self.eat("(") {
                self.group(depth)?
            } else if self.eat("\"") {
                self.text('"')?
            } else if self.eat("'") {
                self.text('\'')?
            } else if self.eat("[") {
                let class = self.class()?;
                self.add(Part::Class(class))
            } else if self.eat(".") {
                self.add(Part::Class(ANY_CHARACTER.into()))
            } else {
                match self.name() {
                    "" => break,
                    name => self.rule_named(name),
                }
            };
            while let Some(count) = self.repeat()? {
                item = self.add(Part::Repeat(item, count));
            }
            items.push(item);
        }
        Ok(self.add(Part::Sequence(items)))
    }

    fn group(&mut self, depth: usize) -> Result<usize, String> {
        let choice = self.alternatives(depth + 1)?;
        if !self.eat(")") {
            return Err("a ( is never closed".into());
        }
        let group = self.add(choice);
        self.last_group = Some(group);
        Ok(group)
    }

    fn add(&mut self, part: Part) -> usize {
        self.parts.push(part);
        self.parts.len() - 1
    }

    fn repeat(&mut self) -> Result<Option<Count>, String> {
        if !self.eat("{") {
            let mut signs = [("*", 0, None), ("+", 1, None), ("?", 0, Some(1))].into_iter();
            return Ok(signs.find(|(sign, ..)| self.eat(sign)).map(|(_, min, max)| Count { min, max }));
        }
        let read = |(bounds, rest): (&str, &'a str)| {
            let (least, most) = bounds.split_once(',').unwrap_or((bounds, bounds));
            let number = |text: &str| text.trim().parse::<u16>().ok().map(usize::from);
            let max = if most.trim().is_empty() { None } else { Some(number(most)?) };
            Some((Count { min: number(least)?, max }, rest)).filter(|(count, _)| !count.is_empty())
        };
        let (count, rest) = (self.rest.split_once('}').and_then(read))
            .ok_or("write a count as {2}, {2,} or {2,5}, with numbers up to 65535")?;
        self.rest = rest;
        Ok(Some(count))
    }

    fn text(&mut self, quote: char) -> Result<usize, String> {
        let mut text = String::new();
        while !self.eat_character(quote) {
            text.push(self.character()?);
        }
        Ok(self.add(Part::Text(text)))
    }

    fn class(&mut self) -> Result<String, String> {
        let negated = self.eat_character('^');
        let mut class = String::new();
        while !self.eat_character(']') {
            if let Some(short) = self.rest.get(..2).filter(|short| [r"\d", r"\w", r"\s"].contains(short)) {
                class += &llguidance::regex_to_lark(short, "dws");
                self.rest = &self.rest[2..];
                continue;
            }
            let first = self.character()?;
            let is_range = !self.rest.starts_with("-]") && self.eat_character('-');
            let last = if is_range { self.character()? } else { first };
            if last < first {
                return Err(format!("the range from {first:?} to {last:?} runs backwards"));
            }
            class += &format!(r"\x{{{:x}}}-\x{{{:x}}}", u32::from(first), u32::from(last));
        }
        match (negated, class.is_empty()) {
            (false, true) => Err("[] matches nothing".into()),
            (true, true) => Ok(ANY_CHARACTER.into()),
            _ => Ok(format!("[{}{class}]", if negated { "^" } else { "" })),
        }
    }

    /// The next character of a text or class, which may be an escape.
    fn character(&mut self) -> Result<char, String> {
        let escaped = self.eat_character('\\');
        let character = self.rest.chars().next().ok_or("a quote or [ is never closed")?;
        self.rest = &self.rest[character.len_utf8()..];
        let digits = match character {
            _ if !escaped || character.is_ascii_punctuation() => return Ok(character),
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'b' => return Ok('\x08'),
            'f' => return Ok('\x0c'),
            '0' => return Ok('\0'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return Err(format!("unknown escape \\{character}")),
        };
        let hex = self.rest.get(..digits).filter(|hex| !hex.starts_with('+'));
        let code = hex.and_then(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?));
        let code = code.ok_or_else(|| format!("\\{character} needs a character in {digits} hex digits"))?;
        self.rest = &self.rest[digits..];
        Ok(code)
    }

    fn rule_named(&mut self, name: &'a str) -> usize {
        *self.names.entry(name).or_insert_with(|| {
            self.parts.push(Part::Choice(Vec::new()));
            self.parts.len() - 1
        })
    }

    /// Whether a definition starts here. That alone ends the one before, whatever its lines.
    fn is_at_rule(&mut self) -> bool {
        self.skip_space();
        let start = self.rest;
        let found = !self.name().is_empty() && self.eat("::=");
        self.rest = start;
        found
    }

    fn name(&mut self) -> &'a str {
        let rest = self.rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "-_".contains(c));
        let name = &self.rest[..self.rest.len() - rest.len()];
        self.rest = rest;
        name
    }

    fn eat(&mut self, sign: &str) -> bool {
        self.skip_space();
        self.rest.strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn eat_character(&mut self, character: char) -> bool {
        self.rest.strip_prefix(character).map(|rest| self.rest = rest).is_some()
    }

    fn skip_space(&mut self) {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
    }
}
