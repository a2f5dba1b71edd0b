//! Takes random walks through the masks of schemas, for `ci/fixtures/walks.py` to check.
//!
//! Each line that it reads is a schema, or a grammar as a JSON string. It answers with a line that
//! has the refusal, or the replies and failures.

use std::error::Error;
use std::io;
use std::path::Path;

use everyarch_engine::text::{Constraint, Grammar, GrammarCompiler, Thinking, Tokenizer};
use serde_json::json;

const WALKS: u64 = 12;
const MAX_TOKENS: usize = 400;
/// More than any tokenizer has.
const VOCABULARY: u32 = 1 << 18;

/// `None` if it has not ended in time. It leans to short tokens and to those that close something.
fn walk(grammar: &Grammar, tokenizer: &Tokenizer, end: u32, mut seed: u64) -> Result<Option<String>, String> {
    let mut draw = |count: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (seed >> 33) as usize % count
    };
    let (mut matcher, mut tokens, mut mask) =
        (grammar.matcher(), Vec::new(), vec![0; VOCABULARY as usize / 32]);
    while tokens.len() < MAX_TOKENS {
        let stuck = |error| format!("{error}, after {:?}", tokenizer.decode(&tokens, false));
        matcher.next_mask(tokens.last().copied(), &mut mask).map_err(stuck)?;
        let words = (0..).step_by(32).zip(&mask).filter(|(_, word)| **word != 0);
        let bits = |(first, word): (u32, &u32)| {
            (0..32).filter(|bit| word >> bit & 1 == 1).map(|bit| first + bit).collect::<Vec<_>>()
        };
        let allowed: Vec<_> = words.flat_map(bits).collect();
        let wanted: &[u8] = [&b"\"]},:@"[..], b"\"abc\\019.-", b""][draw(3)];
        let is_wanted = |token: &u32| {
            *token == end || matches!(tokenizer.token_bytes(*token), [byte] if wanted.contains(byte))
        };
        let liked: Vec<_> = allowed.iter().copied().filter(is_wanted).collect();
        let choices = if liked.is_empty() || wanted.is_empty() { allowed } else { liked };
        match choices[draw(choices.len())] {
            token if token == end => return Ok(Some(tokenizer.decode(&tokens, false))),
            token => tokens.push(token),
        }
    }
    Ok(None)
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args().nth(1).ok_or("give a folder with a tokenizer")?;
    let tokenizer = Tokenizer::open(Path::new(&folder))?.ok_or("the folder has no tokenizer")?;
    let end = tokenizer.end_token().ok_or("the tokenizer has no end token")?;
    let compiler = GrammarCompiler::new(&tokenizer, VOCABULARY as usize, &[end]);
    for line in io::stdin().lines() {
        let line = line?;
        let constraint =
            serde_json::from_str(&line).map_or(Constraint::JsonSchemaText(line), Constraint::Grammar);
        let outcome = match compiler.compile(&constraint, Thinking::Off) {
            Err(refusal) => json!({"refusal": refusal.to_string()}),
            Ok(grammar) => {
                let walks: Vec<_> = (0..WALKS).map(|seed| walk(&grammar, &tokenizer, end, seed)).collect();
                let failures: Vec<_> = walks.iter().filter_map(|walk| walk.as_ref().err()).collect();
                json!({"replies": walks.iter().flatten().flatten().collect::<Vec<_>>(), "failures": failures})
            }
        };
        println!("{outcome}");
    }
    Ok(())
}
