//! Plans, written as Lark's rules. Every start of a text that they allow can be finished.

use std::collections::HashSet;

use super::notation::{Punctuation, Spelled};
use super::plan::{Form, Plan, Property, Scalars};
use crate::text::grammar::constraint::literal;
use crate::text::grammar::lexemes::{Count, Lexeme, Lexemes, NOTHING, name};
use crate::text::grammar::lowering::Lark;

/// Between two tokens of JSON: a space, or a new line and its indent. Without a bound, a model that
/// cannot write what it wants writes white space for ever.
const HEADER: &str = r#"%llguidance {"ignore_once": true}
%ignore /\x20|\n[\x20\t]{0,32}/"#;

const BRACKETS: [&str; 2] = [r#""[""#, r#""]""#];

/// llguidance numbers its symbols in 16 bits, and an alternative takes up to three.
const MAX_ALTERNATIVES: usize = 20_000;

pub(super) fn write(spelled: &Spelled, lexemes: &mut Lexemes) -> Result<Lark, String> {
    let Spelled { plans, root, punctuation, is_json } = spelled;
    let possible = possible(plans);
    if !possible[*root] {
        let unwritable =
            if *is_json { "" } else { ", and for a name or a value with the markup of the model's calls" };
        return Err(format!(
            "no text can meet it; look for keywords that contradict each other, such as a minimum above a maximum, \
             or equal branches of a oneOf{unwritable}"
        ));
    }
    let (named, pending, lines, lexemes, known) =
        (HashSet::new(), Vec::new(), Vec::new(), Vec::new(), lexemes);
    let mut writer =
        Writer { plans, punctuation, possible, named, pending, lines, known, lexemes, alternatives: 0 };
    let start = writer.value(*root);
    while let Some(index) = writer.pending.pop() {
        writer.plan(index);
        writer.check()?;
    }
    let definitions = writer.known.definitions(writer.lexemes);
    let header = Vec::from_iter(is_json.then(|| HEADER.into()));
    let text = [header, vec![format!("start: {start}")], writer.lines, definitions].concat().join("\n");
    Ok(Lark {
        text,
        alternatives: writer.alternatives,
        lexer_cost: writer.known.cost(),
        is_by_character: false,
    })
}

/// Which plans have a value of finite size.
fn possible(plans: &[Plan]) -> Vec<bool> {
    let mut possible: Vec<_> = plans.iter().map(|plan| plan.scalars.is_possible()).collect();
    let mut is_growing = true;
    while std::mem::take(&mut is_growing) {
        // Children are found after their parents, unless they recur.
        for (index, plan) in plans.iter().enumerate().rev() {
            if !possible[index] && plan.forms.iter().any(|form| feasible_count(form, &possible).is_some()) {
                (possible[index], is_growing) = (true, true);
            }
        }
    }
    possible
}

/// The numbers of items or properties that a form can really have.
fn feasible_count(form: &Form, possible: &[bool]) -> Option<Count> {
    let count = match form {
        Form::Array { first, rest, count } => {
            count.and(Count { min: 0, max: first.iter().chain([rest]).position(|&item| !possible[item]) })
        }
        Form::Set { members, count } => count.and(Count { min: 0, max: Some(members.len()) }),
        Form::Object { named, others, count } => {
            let required = || named.iter().filter(|property| property.is_required);
            let most = named.iter().filter(|property| possible[property.value]).count();
            let has_others = others.iter().any(|&(_, value)| possible[value]);
            if required().any(|property| !possible[property.value])
                || count.min > most + usize::from(has_others)
            {
                return None;
            }
            count.and(Count { min: required().count(), max: None })
        }
    };
    (!count.is_empty()).then_some(count)
}

struct Writer<'p> {
    plans: &'p [Plan],
    punctuation: &'p [Punctuation],
    possible: Vec<bool>,
    named: HashSet<usize>,
    pending: Vec<usize>,
    lines: Vec<String>,
    known: &'p mut Lexemes,
    /// Those that the lines name.
    lexemes: Vec<Lexeme>,
    alternatives: usize,
}

impl Writer<'_> {
    fn check(&self) -> Result<(), String> {
        if self.alternatives > MAX_ALTERNATIVES {
            let limit = format!("more than {MAX_ALTERNATIVES} properties and alternatives");
            return Err(format!("it expands to too many parts, {limit}; make it smaller or simpler"));
        }
        Ok(())
    }

    fn rule(&mut self, head: &str, alternatives: &[String]) {
        self.alternatives += alternatives.len();
        self.lines
            .extend((!alternatives.is_empty()).then(|| format!("{head}: {}", alternatives.join(" | "))));
    }

    fn lexeme(&mut self, lexeme: Lexeme) -> String {
        self.lexemes.push(lexeme);
        name(lexeme)
    }

    fn scalars(&mut self, Scalars { literals, strings }: Scalars, marks: &Punctuation) -> String {
        let [open, close] = &marks.quotes;
        if strings == NOTHING || (open.is_empty() && close.is_empty()) {
            let either = self.known.any_of(&[literals, strings]);
            return self.lexeme(either);
        }
        let literals = if literals == NOTHING { String::new() } else { self.lexeme(literals) + " | " };
        format!("({literals}{open} {} {close})", self.lexeme(strings))
    }

    fn value(&mut self, index: usize) -> String {
        let Plan { scalars, forms, punctuation } = &self.plans[index];
        if forms.is_empty() {
            return self.scalars(*scalars, &self.punctuation[*punctuation]);
        }
        self.pending.extend(self.named.insert(index).then_some(index));
        format!("v{index}")
    }

    fn plan(&mut self, index: usize) {
        let Plan { scalars, forms, punctuation } = &self.plans[index];
        let marks = &self.punctuation[*punctuation];
        let mut alternatives = Vec::from_iter(scalars.is_possible().then(|| self.scalars(*scalars, marks)));
        for (number, form) in forms.iter().enumerate() {
            let Some(count) = feasible_count(form, &self.possible) else { continue };
            let rule = format!("v{index}-{number}");
            let ([open, close], contents) = match form {
                Form::Array { first, rest, .. } => (BRACKETS, self.items(&rule, first, *rest, count)),
                Form::Set { members, .. } => (BRACKETS, self.members(&rule, members, count)),
                Form::Object { named, others, .. } => (
                    marks.braces.each_ref().map(String::as_str),
                    self.properties(&rule, named, others, count, marks),
                ),
            };
            let after = &marks.after_container;
            alternatives.extend(count.allows(0).then(|| format!("{open} {close} {after}")));
            alternatives.extend(contents.map(|contents| format!("{open} {contents} {after}")));
        }
        self.rule(&format!("v{index}"), &alternatives);
    }

    /// This and the next two give what follows the opening bracket, where there is at least one member.
    fn items(&mut self, rule: &str, first: &[usize], rest: usize, count: Count) -> Option<String> {
        let comma = &self.punctuation[0].comma;
        let length = first.len().min(count.max.unwrap_or(usize::MAX));
        let has_rest = count.max.is_none_or(|max| max > length);
        let mut next = has_rest.then(|| list(&self.value(rest), count.after(length), comma, BRACKETS[1]));
        for index in (0..length).rev() {
            let item = self.value(first[index]);
            let ended = count.allows(index + 1).then(|| format!(r#"{item} "]""#));
            let longer = next.map(|next| format!("{item} {comma} {next}"));
            let head = format!("{rule}-{index}");
            self.rule(&head, &Vec::from_iter(ended.into_iter().chain(longer)));
            next = Some(head);
        }
        next
    }

    /// The parameter has a bit for each member that has come.
    fn members(&mut self, rule: &str, members: &[Scalars], count: Count) -> Option<String> {
        let max = count.max.filter(|&max| max > 0)?;
        let marks = &self.punctuation[0];
        let member = |(bit, &member)| {
            format!("{} {rule}-after::set_bit({bit}) %if bit_clear({bit})", self.scalars(member, marks))
        };
        let members: Vec<_> = members.iter().enumerate().map(member).collect();
        self.rule(&format!("{rule}::_"), &members);
        let more = format!("{} {rule}::_ %if bit_count_lt(_, {max})", marks.comma);
        self.rule(&format!("{rule}-after::_"), &[more, format!(r#""]" %if bit_count_ge(_, {})"#, count.min)]);
        Some(format!("{rule}::0"))
    }

    /// The parameter is the index of the first property that may still come, so one rule serves every
    /// place in the object. Where the count is limited, there is one for each count so far.
    fn properties(
        &mut self,
        rule: &str,
        named: &[Property],
        others: &[(Lexeme, usize)],
        mut count: Count,
        marks: &Punctuation,
    ) -> Option<String> {
        let Punctuation { braces: [_, close], before_key, colon, comma, .. } = marks;
        let named: Vec<_> = named.iter().filter(|property| self.possible[property.value]).collect();
        let others: Vec<_> = others.iter().filter(|(_, value)| self.possible[*value]).collect();
        let required = named.iter().filter(|property| property.is_required).count();
        let capacity = named.len() + usize::from(!others.is_empty());
        if capacity == 0 || count.max == Some(0) {
            return None;
        }
        count.min = if count.min > required { count.min } else { 0 };
        count.max = count.max.filter(|&max| max < named.len() || !others.is_empty());
        let pairs = others.iter().map(|&&(keys, value)| {
            format!("{before_key} {} {colon} {}", self.lexeme(keys), self.value(value))
        });
        let pairs: Vec<_> = pairs.collect();
        self.rule(&format!("{rule}-other"), &pairs);

        let counted = count.max.unwrap_or(count.min).min(named.len());
        for so_far in 0..=counted {
            let (mut keys, mut earliest, mut owed) = (Vec::new(), 0, required);
            for (index, property) in named.iter().enumerate() {
                owed -= usize::from(property.is_required);
                let totals = Count { min: so_far + 1 + owed, max: Some(so_far + capacity - index) };
                if so_far <= index && !totals.and(count).is_empty() {
                    let pair = format!(
                        "{before_key} {} {colon} {}",
                        literal(&property.key),
                        self.value(property.value)
                    );
                    let after = format!("{rule}-after-{}::{}", so_far + 1, index + 1);
                    keys.push(format!("{pair} {after} %if and(ge(_, {earliest}), le(_, {index}))"));
                }
                earliest = if property.is_required { index + 1 } else { earliest };
            }
            if !others.is_empty() && count.allows(so_far + 1) {
                let list = list(&format!("{rule}-other"), count.after(so_far), comma, close);
                keys.push(format!("{list} %if ge(_, {earliest})"));
            }
            self.rule(&format!("{rule}-{so_far}::_"), &keys);
            let more =
                (!keys.is_empty()).then(|| format!("{comma} {rule}-{so_far}::_ %if lt(_, {capacity})"));
            let end = (so_far >= count.min).then(|| format!("{close} %if ge(_, {earliest})"));
            let after = Vec::from_iter(more.into_iter().chain(end));
            // The last count stands for all higher ones. They have a rule of their own, because
            // llguidance can pass only its own parameter to a rule that it is still compiling.
            for so_far in so_far.max(1)..=so_far + usize::from(so_far == counted) {
                self.rule(&format!("{rule}-after-{so_far}::_"), &after);
            }
            self.check().ok()?;
        }
        Some(format!("{rule}-0::0"))
    }
}

/// One or more, and the closing bracket.
fn list(item: &str, count: Count, comma: &str, close: &str) -> String {
    match count.after(1) {
        Count { max: Some(0), .. } => format!("{item} {close}"),
        more => format!("{item} ({comma} {item}){} {close}", more.suffix()),
    }
}
