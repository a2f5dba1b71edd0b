//! A grammar's first compilation, in a child process whose memory and time are limited.
//!
//! llguidance limits the work of a mask, but not that of its compiler: a short grammar can ask for
//! terabytes. Only a process can be stopped in the middle of that.

use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::{env, fs, panic};

use llguidance::Logger;
use llguidance::api::GrammarWithLexer;
use llguidance::earley::Parser;
use llguidance::toktrie::ApproximateTokEnv;
use rlimit::Resource;

use super::lexer_cost;
use super::lowering::{Lowered, lower};

/// What the child has in place of its program's name.
const NAME: &str = "everyarch-grammar-trial";
/// Nearly every grammar fits the first tier, and the others are tried again in the second. Together
/// they take at most 512 MiB.
static USUAL: Tier = Tier::new(8, 16 << 20);
static LARGE: Tier = Tier::new(1, 384 << 20);
/// Of processor time, so that a busy machine refuses nothing more.
const MAX_SECONDS: u64 = 2;
const STACK_BYTES: u64 = 64 << 20;
/// llguidance recurses once for each rule of a chain. Only the pages that are used take memory.
const UNTRIED_STACK_BYTES: usize = 512 << 20;

/// The child's exit codes, and the signal at its limit on time.
const PASSED: i32 = 0;
const UNCHECKED: i32 = 1;
const TOO_TANGLED: i32 = 2;
const SIGKILL: i32 = 9;

static IS_ON: AtomicBool = AtomicBool::new(false);

/// Compilations of one size.
struct Tier {
    /// Of address space for each, beyond the program's own.
    bytes: u64,
    free_turns: Mutex<usize>,
    freed: Condvar,
}

struct Turn(&'static Tier);

impl Tier {
    const fn new(turns: usize, bytes: u64) -> Self {
        Self { bytes, free_turns: Mutex::new(turns), freed: Condvar::new() }
    }

    fn wait_for_turn(&'static self) -> Turn {
        let free = self.free_turns.lock().and_then(|free| self.freed.wait_while(free, |free| *free == 0));
        *free.unwrap_or_else(PoisonError::into_inner) -= 1;
        Turn(self)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *self.0.free_turns.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        self.0.freed.notify_one();
    }
}

/// To be held while the grammar is compiled again, in this process.
pub(super) struct Permit {
    pub(super) stack_bytes: usize,
    _turn: Option<Turn>,
}

/// Makes every [`GrammarCompiler`](super::GrammarCompiler) try each new grammar in a copy of this
/// program first, and refuse one that takes too much memory or time. A program that takes grammars
/// from strangers calls this first in `main`. In the copy, it does not return.
pub fn isolate_grammars() {
    if env::args_os().next().is_some_and(|name| name == NAME) {
        process::exit(check_input().unwrap_or(UNCHECKED));
    }
    IS_ON.store(true, Ordering::Relaxed);
}

/// Passes if the compiler ends within the limits, with an error or with a lexer that is safe to run.
pub(super) fn run(grammars: &[GrammarWithLexer]) -> Result<Permit, String> {
    if !IS_ON.load(Ordering::Relaxed) {
        return Ok(Permit { stack_bytes: UNTRIED_STACK_BYTES, _turn: None });
    }
    let mut turn = USUAL.wait_for_turn();
    let mut status = attempt(grammars, USUAL.bytes)?;
    if status.signal().is_some_and(|signal| signal != SIGKILL) {
        drop(turn);
        turn = LARGE.wait_for_turn();
        status = attempt(grammars, LARGE.bytes)?;
    }
    match status.code() {
        Some(PASSED) => {
            Ok(Permit { stack_bytes: 2 * turn.0.bytes.min(STACK_BYTES) as usize, _turn: Some(turn) })
        }
        Some(TOO_TANGLED) => Err(lexer_cost::TOO_TANGLED.into()),
        Some(_) => Err("it cannot be checked, because no limits can be set on a process".into()),
        None => Err(format!(
            "compiling it passes the limit of {MAX_SECONDS} s or {} MiB; make it smaller or simpler",
            LARGE.bytes >> 20
        )),
    }
}

fn attempt(grammars: &[GrammarWithLexer], bytes: u64) -> Result<ExitStatus, String> {
    let ending = || {
        // This path holds even after an upgrade has replaced the file.
        let mut command = Command::new("/proc/self/exe");
        let mut child = command.arg0(NAME).stdin(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let json = serde_json::to_vec(&(bytes, grammars)).expect("a grammar is JSON");
        // A child that stops reading has ended, and its status says why.
        let _ = child.stdin.take().map(|mut input| input.write_all(&json));
        child.wait()
    };
    ending().map_err(|error| format!("no process can be started to check it: {error}"))
}

fn check_input() -> io::Result<i32> {
    let status = fs::read_to_string("/proc/self/status")?;
    let size = |line: &str| line.strip_prefix("VmSize:")?.split_whitespace().next()?.parse::<u64>().ok();
    let own = status.lines().find_map(size).ok_or(io::ErrorKind::InvalidData)? << 10;
    let (bytes, grammars): (u64, _) = serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    // This thread's stack takes address space only as it grows, which another's would not.
    let limits = [
        (Resource::AS, own + bytes),
        (Resource::STACK, STACK_BYTES),
        (Resource::CPU, MAX_SECONDS),
        (Resource::CORE, 0),
    ];
    for (resource, most) in limits {
        let most = most.min(resource.get_hard()?);
        resource.set(most, most)?;
    }
    // The parent meets any error or panic again, and reports it.
    let is_tangled = panic::catch_unwind(|| is_tangled(grammars));
    Ok(if matches!(is_tangled, Ok(Some(true))) { TOO_TANGLED } else { PASSED })
}

fn is_tangled(grammars: Vec<GrammarWithLexer>) -> Option<bool> {
    // A schema checks its own patterns, and the Lark around it is ours.
    let is_checked = grammars.iter().any(|grammar| grammar.json_schema.is_some());
    let Lowered { grammar, limits, .. } = lower(grammars).ok()?;
    let grammar = grammar.to_cgrammar(None, &mut Logger::new(0, 0), limits.clone(), Vec::new()).ok()?;
    if !is_checked && lexer_cost::is_too_high(grammar.lexer_spec().regex_builder.exprset()) {
        return Some(true);
    }
    Parser::new(ApproximateTokEnv::single_byte_env(), grammar, limits, Default::default()).ok().map(|_| false)
}
