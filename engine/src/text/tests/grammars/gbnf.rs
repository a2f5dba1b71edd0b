use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::check;
use crate::text::Constraint::Grammar;
use crate::text::Thinking;
use crate::text::tests::masks::{Model, allowed};

const RULES: usize = 3;
/// The last two start with the same byte.
const LETTERS: [char; 4] = ['a', 'b', 'é', 'è'];
const LONGEST: usize = 5;

type Texts = BTreeSet<String>;

#[derive(Clone, Debug)]
enum Expression {
    Text(&'static str),
    Class(&'static str),
    Rule(usize),
    Sequence(Vec<Expression>),
    Choice(Vec<Expression>),
    Repeat(Box<Expression>, usize, Option<usize>),
}

fn concatenate(firsts: &Texts, seconds: &Texts) -> Texts {
    let both = firsts.iter().flat_map(|first| seconds.iter().map(move |second| format!("{first}{second}")));
    both.filter(|text| text.chars().count() <= LONGEST).collect()
}

impl Expression {
    fn gbnf(&self) -> String {
        let join = |parts: &[Self], sign| parts.iter().map(Self::gbnf).collect::<Vec<_>>().join(sign);
        match self {
            Self::Text(text) => format!("\"{text}\""),
            Self::Class(members) => format!("[{members}]"),
            Self::Rule(rule) => format!("r{rule}"),
            Self::Sequence(parts) => join(parts, " "),
            Self::Choice(parts) => format!("({})", join(parts, " | ")),
            Self::Repeat(part, min, max) => {
                format!("({}){{{min},{}}}", part.gbnf(), max.map(|max| max.to_string()).unwrap_or_default())
            }
        }
    }

    /// Its short sentences by the definition of a grammar, given those that each rule has so far.
    fn texts(&self, rules: &[Texts]) -> Texts {
        let empty = Texts::from([String::new()]);
        match self {
            Self::Text(text) => [(*text).to_owned()].into(),
            Self::Class(members) => members.chars().map(String::from).collect(),
            Self::Rule(rule) => rules[*rule].clone(),
            Self::Sequence(parts) => {
                parts.iter().fold(empty, |texts, part| concatenate(&texts, &part.texts(rules)))
            }
            Self::Choice(parts) => parts.iter().flat_map(|part| part.texts(rules)).collect(),
            Self::Repeat(part, min, max) => {
                let once = part.texts(rules);
                let powers = std::iter::successors(Some(empty), |texts| Some(concatenate(texts, &once)));
                powers.take(max.unwrap_or(LONGEST) + 1).skip(*min).flatten().collect()
            }
        }
    }
}

fn rule() -> impl Strategy<Value = Expression> {
    let leaf = prop_oneof![
        3 => prop::sample::select(&["a", "b", "aa", "ab", "aba", "bb", "", "é", "aè"][..]).prop_map(Expression::Text),
        1 => prop::sample::select(&["ab", "bé"][..]).prop_map(Expression::Class),
        2 => (0..RULES).prop_map(Expression::Rule),
    ];
    let part = leaf.prop_recursive(2, 8, 3, |inner| {
        let counts =
            prop::sample::select(&[(0, None), (1, None), (0, Some(1)), (2, Some(3)), (0, Some(0))][..]);
        prop_oneof![
            3 => prop::collection::vec(inner.clone(), 2..4).prop_map(Expression::Sequence),
            1 => prop::collection::vec(inner.clone(), 2..4).prop_map(Expression::Choice),
            2 => (inner, counts).prop_map(|(part, (min, max))| Expression::Repeat(part.into(), min, max)),
        ]
    });
    prop::collection::vec(part, 1..4).prop_map(Expression::Choice)
}

fn gbnf(rules: &[Expression]) -> String {
    rules.iter().enumerate().map(|(index, rule)| format!("r{index} ::= {}\n", rule.gbnf())).collect()
}

fn sentences(rules: &[Expression]) -> Texts {
    let mut known = vec![Texts::new(); RULES];
    loop {
        let more: Vec<_> = rules.iter().map(|rule| rule.texts(&known)).collect();
        if more == known {
            return known.swap_remove(0);
        }
        known = more;
    }
}

/// Every short text that the masks allow. It fails if they lead to a dead end.
fn allowed_texts(model: &Model, grammar: &crate::text::Grammar) -> Texts {
    let (mut found, mut pending) = (Texts::new(), vec![String::new()]);
    while let Some(text) = pending.pop() {
        let (mut matcher, tokens) = (grammar.matcher(), model.tokenizer.encode(&text, false).unwrap());
        let mut mask = allowed(&mut matcher, None);
        let mut takes =
            |token: &u32| mask.contains(token).then(|| mask = allowed(&mut matcher, Some(*token))).is_some();
        if tokens.iter().all(&mut takes) {
            pending.extend(
                LETTERS.iter().filter(|_| text.chars().count() < LONGEST).map(|it| format!("{text}{it}")),
            );
            found.extend(mask.contains(&257).then_some(text));
        }
    }
    found
}

/// `PROPTEST_RNG_SEED` and `PROPTEST_CASES` make it a fuzzer.
fn runner(cases: u32) -> TestRunner {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if config.rng_seed == RngSeed::Random {
        (config.rng_seed, config.cases) = (RngSeed::Fixed(1), cases);
    }
    TestRunner::new(config)
}

#[test]
fn every_sentence_can_come_although_a_longer_text_starts_alike() {
    let palindromes = Grammar(r#"root ::= "a" root "a" | "aa" | "b""#.into());
    check(palindromes, &["b", "aa", "aba", "aaaa", "aabaa", "aaabaaa"], &["a", "aaa", "aaba"]);
    check(Grammar(r#"root ::= "(" root ")" | "((x""#.into()), &["((x", "(((x)", "((((x))"], &["(x)"]);
    let words = "root ::= word | word \"s\" root \".\"\nword ::= [a-z]+";
    check(Grammar(words.into()), &["cats", "catsdog.", "asbsc.."], &["cat.", "asb.."]);
}

#[test]
fn alternatives_may_spell_the_same_text_in_different_pieces() {
    check(Grammar(r#"root ::= "a" "b" | "ab" | "x"* "a" "b" | "x"* "ab""#.into()), &["ab", "xab"], &["a"]);
    check(
        Grammar("root ::= \"a\" root \"b\" | \"a\" | r | r* \"aè\"\nr ::= \"aa\"*".into()),
        &["aaab"],
        &["b"],
    );
}

#[test]
fn masks_allow_exactly_the_sentences_of_random_grammars() {
    let model = Model::plain();
    let outcome = runner(150).run(&prop::collection::vec(rule(), RULES), |rules| {
        let allowed = match model.compiler.compile(&Grammar(gbnf(&rules)), Thinking::Off) {
            Ok(grammar) => allowed_texts(&model, &grammar),
            Err(error) if error.to_string().contains("no text can meet it") => Texts::new(),
            Err(error) => panic!("{error}"),
        };
        prop_assert_eq!(allowed, sentences(&rules), "{}", gbnf(&rules));
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn damaged_grammar_works_or_is_refused_in_its_own_terms() {
    let signs = [
        "\"",
        "'",
        "[",
        "]",
        "[^",
        "(",
        ")",
        "(=",
        "{",
        "}",
        "{2,1}",
        "{0}",
        "{3,}",
        ",",
        "|",
        "*",
        "+",
        "?",
        ".",
        "-",
        "\\",
        "\\x",
        "\\u00e9",
        "\\ud800",
        "\\U0010FFFF",
        "\\d",
        "::=",
        "\n",
        "\r",
        "#",
        " ",
        "r0",
        "root",
        "/",
        "&&",
        "\0",
        "\x7f",
        "🦀",
        "\u{a0}",
        "[^\\x00-\\U0010FFFF]",
    ];
    let edit = (any::<prop::sample::Index>(), 0..3_usize, prop::sample::select(signs.to_vec()));
    let model = Model::plain();
    let damaged = (prop::collection::vec(rule(), RULES), prop::collection::vec(edit, 1..4));
    let outcome = runner(1000).run(&damaged, |(rules, edits)| {
        let mut text: Vec<_> = gbnf(&rules).chars().collect();
        let head = "r0 ::=".len();
        for (place, removed, sign) in edits {
            let start = head + place.index(text.len() - head);
            text.splice(start..(start + removed).min(text.len()), sign.chars());
        }
        let text = String::from_iter(text);
        match model.compiler.compile(&Grammar(text.clone()), Thinking::Off).map_err(|error| error.to_string())
        {
            Ok(grammar) => prop_assert!(!allowed(&mut grammar.matcher(), None).is_empty(), "{text}"),
            Err(error) => {
                let ours = [": line ", "not defined", "no text can meet it", "matches nothing"];
                prop_assert!(ours.iter().any(|words| error.contains(words)), "{text}\n{error}");
            }
        }
        Ok(())
    });
    outcome.unwrap();
}
