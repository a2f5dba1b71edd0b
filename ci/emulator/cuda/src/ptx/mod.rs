//! From PTX text to instructions that the machine can run.
//!
//! Loading a module parses and decodes all of it, so that an unknown instruction is found at once. A
//! kernel's blocks are ordered and its registers packed when it is first launched.

mod accumulators;
mod allocate;
mod decoder;
mod flow;
mod lexer;
mod parser;
mod types;

use std::sync::{Arc, OnceLock};

pub(crate) use accumulators::Wgmma;
pub(crate) use decoder::{Decoder, Slot, Statement};
pub(crate) use lexer::Operand;
pub(crate) use parser::parse;
pub(crate) use types::Type;

use crate::machine::{Instruction, Register, Row};

/// The error is a cause in words. Whoever knows the line adds it.
pub(crate) type Parsed<T> = Result<T, String>;

/// What a module says that it needs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Target {
    /// `.target sm_80` is 80.
    pub(crate) sm: u32,
    /// Whether the target ends in `a`, which ties it to that one architecture.
    pub(crate) is_exact: bool,
    /// `.version 7.8` is 78.
    pub(crate) version: u32,
}

pub(crate) struct Module {
    pub(crate) target: Target,
    pub(crate) entries: Vec<Arc<Entry>>,
}

/// One kernel.
#[derive(Default)]
pub(crate) struct Entry {
    pub(crate) name: String,
    /// Where each argument lies in the parameter space.
    pub(crate) parameters: Vec<std::ops::Range<usize>>,
    /// From `.maxntid`.
    pub(crate) max_threads: Option<u32>,
    /// From `.reqntid`.
    pub(crate) required_block: Option<[u32; 3]>,
    /// The bytes of shared memory that come before the dynamic part.
    pub(crate) static_shared: u32,
    /// The size of the narrowest access that can reach shared memory, up to 4.
    pub(crate) shared_granule: usize,
    /// Whether it has mbarriers, bulk copies or `wgmma`.
    pub(crate) is_asynchronous: bool,
    source: Arc<str>,
    body: Body,
    program: OnceLock<Program>,
}

/// A kernel as it was written, with as many registers as it declares.
#[derive(Default)]
struct Body {
    statements: Vec<Statement>,
    /// The statement that each label comes before.
    labels: Vec<Option<usize>>,
    registers: Vec<Type>,
    /// Immediates, each repeated for all lanes.
    constants: Vec<Row>,
    /// The `wgmma` instructions, by the statements that each became.
    wgmmas: Vec<(std::ops::Range<usize>, Wgmma)>,
}

/// A kernel ready to run.
pub(crate) struct Program {
    pub(crate) instructions: Vec<Instruction>,
    /// The source line of each instruction.
    pub(crate) lines: Vec<u32>,
    /// The rows that a warp's registers take.
    pub(crate) rows: usize,
    /// The rows that some path reads before it writes them.
    pub(crate) undefined: Vec<Register>,
}

impl Entry {
    pub(crate) fn program(&self) -> &Program {
        self.program.get_or_init(|| allocate::assign_registers(&self.body, &flow::ordered_blocks(&self.body)))
    }

    pub(crate) fn constants(&self) -> &[Row] {
        &self.body.constants
    }

    pub(crate) fn quote(&self, line: u32) -> String {
        quote(&self.source, line)
    }
}

/// Names a line and shows it.
fn quote(source: &str, line: u32) -> String {
    let text = source.lines().nth(line as usize - 1).unwrap_or_default();
    format!("PTX line {line} `{}`", text.split_whitespace().collect::<Vec<_>>().join(" "))
}
