//! Schemas and GBNF, turned into the Lark that llguidance compiles. This can be as much work as
//! compiling, so it comes after the cache and within the trial.

use llguidance::api::{GrammarInit, GrammarWithLexer, ParserLimits, TopLevelGrammar};

use super::{gbnf, schema};

/// Intersections, as of a range and its multiples, take the lexer far more steps than plain patterns.
const STEP_LEXER_FUEL: u64 = 20_000_000;
/// Where the parser takes single characters, a mask has a row of items for many of the tokens.
const ITEMS_BY_CHARACTER: usize = 2_000_000;

/// A grammar that we wrote, and what it needs beyond llguidance's limits.
pub(super) struct Lark {
    pub(super) text: String,
    /// Of all its rules. Any number of them may be in one row of the parser.
    pub(super) alternatives: usize,
    /// The work that its lexemes took here, which llguidance does again.
    pub(super) lexer_cost: u64,
    pub(super) is_by_character: bool,
}

pub(super) struct Lowered {
    pub(super) grammar: GrammarInit,
    pub(super) limits: ParserLimits,
    pub(super) text_bytes: usize,
}

pub(super) fn lower(mut grammars: Vec<GrammarWithLexer>) -> Result<Lowered, String> {
    // The longer errors would quote the reply.
    let mut limits = ParserLimits { verbose_errors: false, ..ParserLimits::default() };
    for grammar in &mut grammars {
        let lark = match (grammar.json_schema.take(), &grammar.lark_grammar) {
            (Some(source), _) => {
                limits.step_lexer_fuel = STEP_LEXER_FUEL;
                schema::to_lark(source)?
            }
            (None, Some(text)) if gbnf::is_gbnf(text) => gbnf::to_lark(text)?,
            _ => continue,
        };
        limits.max_items_in_row += 3 * lark.alternatives;
        limits.step_max_items +=
            100 * lark.alternatives + usize::from(lark.is_by_character) * ITEMS_BY_CHARACTER;
        limits.initial_lexer_fuel += 2 * lark.lexer_cost;
        grammar.lark_grammar = Some(lark.text);
    }
    let text_bytes = grammars.iter().flat_map(|grammar| &grammar.lark_grammar).map(String::len).sum();
    Ok(Lowered {
        grammar: GrammarInit::Serialized(TopLevelGrammar { grammars, max_tokens: None }),
        limits,
        text_bytes,
    })
}
