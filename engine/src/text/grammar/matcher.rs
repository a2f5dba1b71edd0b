//! A compiled grammar, and one reply's way through it.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use everyarch_backend_api::TokenId;
use llguidance::TokenParser;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::SimpleVob;

use super::budget::{Budget, Charge};
use super::reason;
use crate::text::Error;

/// llguidance limits its lexer's steps for one mask, but keeps what they build for the whole reply.
const MAX_LEXER_STEPS: usize = 100_000_000;
/// A lexer is copied once for as many replies as it has of these. Replies that share one take turns
/// with it, so small ones are not shared.
const BYTES_A_REPLY: usize = 128 << 10;
/// What a reply's parser keeps for each item, row and token, with the slack of growing lists.
const ITEM_BYTES: usize = 32;
const ROW_BYTES: usize = 256;
const TOKEN_BYTES: usize = 128;

/// Writes the mask that follows the tokens so far.
#[cfg(test)]
type Script = dyn Fn(&[TokenId], &mut [u32]) -> Result<(), Error> + Send + Sync;

/// What a reply must look like, in one model's tokens. Clones are cheap, and equal.
#[derive(Clone)]
pub struct Grammar(Arc<Rules>);

enum Rules {
    Compiled(Compiled),
    #[cfg(test)]
    Scripted(Box<Script>),
}

struct Compiled {
    /// No reply runs on these, so they do not grow.
    original: Lexers,
    end_tokens: Vec<TokenId>,
    budget: Arc<Budget>,
    /// The copy that was made last, and how many replies it has been given to.
    latest: Mutex<(Weak<Lexers>, usize)>,
}

/// The start of each alternative. A plain clone of one shares its lexer, which is nearly all its size.
/// They are followed side by side, because in one grammar the longer lexeme of one would cut off the other.
struct Lexers {
    starts: Vec<TokenParser>,
    charge: Charge,
}

impl Grammar {
    /// `rule_bytes` is for what the lexers' copies share.
    pub(super) fn new(
        starts: Vec<TokenParser>,
        rule_bytes: usize,
        end_tokens: Vec<TokenId>,
        budget: &Arc<Budget>,
    ) -> Result<Self, String> {
        let charge = budget.charge(rule_bytes + lexer_bytes(&starts)?)?;
        let (original, budget) = (Lexers { starts, charge }, Arc::clone(budget));
        Ok(Self(Arc::new(Rules::Compiled(Compiled {
            original,
            end_tokens,
            budget,
            latest: Mutex::default(),
        }))))
    }

    /// What it takes of the budget while no reply runs.
    pub(super) fn bytes(&self) -> usize {
        match &*self.0 {
            Rules::Compiled(compiled) => compiled.original.charge.bytes(),
            #[cfg(test)]
            Rules::Scripted(_) => 0,
        }
    }

    /// A grammar whose masks `script` writes, into zeroed words, from all the tokens so far.
    #[cfg(test)]
    pub(crate) fn scripted(
        script: impl Fn(&[TokenId], &mut [u32]) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Rules::Scripted(Box::new(script))))
    }

    /// A matcher at the start of a reply. It does no work until its first mask.
    pub fn matcher(&self) -> Matcher {
        Matcher { grammar: self.clone(), tokens: Vec::new(), walk: None }
    }
}

impl PartialEq for Grammar {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Grammar")
    }
}

impl Compiled {
    fn copy(&self) -> Result<Arc<Lexers>, String> {
        let charge = self.budget.charge(lexer_bytes(&self.original.starts)?)?;
        Ok(Arc::new(Lexers {
            starts: self.original.starts.iter().map(TokenParser::deep_clone).collect(),
            charge,
        }))
    }

    fn shared_walk(&self) -> Result<Walk, String> {
        let sharers = lexer_bytes(&self.original.starts)? / BYTES_A_REPLY;
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let lexers = match latest.0.upgrade() {
            Some(lexers) if latest.1 < sharers => lexers,
            earlier => {
                let lexers = self.copy().or_else(|full| earlier.ok_or(full))?;
                *latest = (Arc::downgrade(&lexers), 0);
                lexers
            }
        };
        latest.1 += 1;
        self.walk(lexers, sharers > 1)
    }

    fn walk(&self, lexers: Arc<Lexers>, may_share: bool) -> Result<Walk, String> {
        Ok(Walk { open: lexers.starts.clone(), lexers, may_share, charge: self.budget.charge(0)? })
    }
}

/// llguidance counts the lengths of its tables, and leaves out their slack, each state's set of
/// lexemes and the lexer's copy of its source.
fn lexer_bytes(parsers: &[TokenParser]) -> Result<usize, String> {
    let bytes = |TokenParser { parser, .. }: &TokenParser| {
        let (stats, source) = (parser.lexer_stats(), parser.grammar().lexer_spec());
        let tables = stats.num_bytes + source.regex_builder.exprset().num_bytes();
        let bytes = 2 * tables + source.lexemes.len() * (256 + stats.num_states / 8);
        (bytes, stats.total_fuel_spent)
    };
    // A panic in one reply poisons the lock of its lexer.
    let sizes = catch_unwind(AssertUnwindSafe(|| Ok(parsers.iter().map(bytes).collect::<Vec<_>>())))
        .map_err(reason)?;
    if sizes.iter().map(|(_, steps)| steps).sum::<usize>() > MAX_LEXER_STEPS {
        return Err(format!("its lexer passed the limit of {MAX_LEXER_STEPS} steps"));
    }
    Ok(sizes.iter().map(|(bytes, _)| bytes).sum())
}

/// Follows one reply through a [`Grammar`].
pub struct Matcher {
    grammar: Grammar,
    tokens: Vec<TokenId>,
    walk: Option<Result<Walk, String>>,
}

struct Walk {
    /// The alternatives that the reply still fits. None are left after an end token.
    open: Vec<TokenParser>,
    lexers: Arc<Lexers>,
    may_share: bool,
    /// For the parsers' rows.
    charge: Charge,
}

impl Matcher {
    /// Takes in the reply's last token, and writes which may follow: token `t` is bit `t % 32` of
    /// word `t / 32`. The end tokens are among them wherever the reply may end, and from then on.
    pub fn next_mask(&mut self, previous: Option<TokenId>, words: &mut [u32]) -> Result<(), Error> {
        words.fill(0);
        self.tokens.extend(previous);
        match &*self.grammar.0 {
            Rules::Compiled(compiled) => {
                let advance = |mut walk: Walk| {
                    match walk.advance(previous.as_slice(), &compiled.end_tokens, words) {
                        Ok(()) => {}
                        // A lexer that passes a limit is of no more use, and another reply may be the cause.
                        Err(_) if walk.may_share => {
                            drop(walk);
                            *compiled.latest.lock().unwrap_or_else(PoisonError::into_inner) =
                                Default::default();
                            walk = compiled.walk(compiled.copy()?, false)?;
                            walk.advance(&self.tokens, &compiled.end_tokens, words)?;
                        }
                        Err(reason) => return Err(reason),
                    }
                    Ok(walk)
                };
                let walk = self.walk.take().unwrap_or_else(|| compiled.shared_walk()).and_then(advance);
                self.walk.insert(walk).as_ref().map(drop).map_err(|reason| Error::Match(reason.clone()))
            }
            #[cfg(test)]
            Rules::Scripted(script) => script(&self.tokens, words),
        }
    }
}

impl Walk {
    fn advance(
        &mut self,
        tokens: &[TokenId],
        end_tokens: &[TokenId],
        words: &mut [u32],
    ) -> Result<(), String> {
        for token in tokens {
            if end_tokens.contains(token) {
                self.open.clear();
            }
            self.consume(*token)?;
        }
        words.fill(0);
        for token in end_tokens.iter().filter(|_| self.open.is_empty()) {
            if let Some(word) = words.get_mut(*token as usize / 32) {
                *word |= 1 << (token % 32);
            }
        }
        for parser in &mut self.open {
            words.iter_mut().zip(mask(parser)?.as_slice()).for_each(|(word, allowed)| *word |= allowed);
        }
        self.lexers.charge.raise_to(lexer_bytes(&self.lexers.starts)?)
    }

    /// Drops the alternatives that `token` does not fit. It must fit one.
    fn consume(&mut self, token: TokenId) -> Result<(), String> {
        let mut bytes = self.charge.bytes();
        for index in (0..self.open.len()).rev() {
            let parser = &mut self.open[index];
            let before = parser.parser_stats().clone();
            let consumed = catch_unwind(AssertUnwindSafe(|| {
                parser.consume_token(token).and_then(|_| parser.check_stop())
            }));
            let added = parser.parser_stats().delta(&before);
            bytes += added.all_items * ITEM_BYTES + added.rows * ROW_BYTES + TOKEN_BYTES;
            match consumed {
                Err(error) if self.open.len() == 1 => return Err(reason(error)),
                Err(_) => drop(self.open.remove(index)),
                Ok(_) => {}
            }
        }
        self.charge.raise_to(bytes)
    }
}

/// Only the end tokens, once the grammar has ended.
pub(super) fn mask(parser: &mut TokenParser) -> Result<SimpleVob, String> {
    if parser.stopped() {
        return Ok(parser.token_env.tok_trie().eos_token_set());
    }
    catch_unwind(AssertUnwindSafe(|| parser.compute_mask())).map_err(reason)
}
