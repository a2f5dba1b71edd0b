//! A module's directives, declarations and statements.

use std::sync::Arc;

use super::lexer::Lexer;
use super::{Decoder, Entry, Module, Parsed, Target, Type, accumulators, quote};
use crate::isa;
use crate::machine::SHARED_BASE;

/// A variable in the shared or parameter space.
#[derive(Clone, Copy)]
struct Variable<'a> {
    name: &'a str,
    alignment: u32,
    /// Zero for the dynamic shared array.
    size: u32,
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    source: &'a Arc<str>,
    target: Target,
    /// The module's own shared variables.
    shared: Vec<Variable<'a>>,
}

/// Parses and decodes a module. The error names the line and the cause.
pub(crate) fn parse(text: &str) -> Parsed<Module> {
    let source = Arc::from(text);
    let mut parser =
        Parser { lexer: Lexer::new(&source), source: &source, target: Target::default(), shared: Vec::new() };
    parser.module().map_err(|cause| format!("{}: {cause}", quote(text, parser.lexer.line)))
}

impl<'a> Parser<'a> {
    fn module(&mut self) -> Parsed<Module> {
        self.header()?;
        let mut entries = Vec::new();
        loop {
            match self.lexer.take() {
                "" => return Ok(Module { target: self.target, entries }),
                ".visible" | ".extern" | ".weak" => {}
                ".file" => self.lexer.skip_line(),
                ".entry" => entries.push(Arc::new(self.entry()?)),
                ".shared" => {
                    let variable = self.variable()?;
                    self.shared.push(variable);
                    self.lexer.expect(";")?;
                }
                other => return Err(format!("the emulator does not know `{other}` in a module")),
            }
        }
    }

    fn header(&mut self) -> Parsed<()> {
        self.lexer.expect(".version")?;
        let version = self.lexer.take().replace('.', "").parse().map_err(|_| "not a PTX version")?;
        self.lexer.expect(".target")?;
        let name = self.lexer.take();
        let sm = name.strip_prefix("sm_").and_then(|number| number.trim_end_matches('a').parse().ok());
        self.target = Target { sm: sm.ok_or("not a target")?, is_exact: name.ends_with('a'), version };
        self.lexer.expect(".address_size")?;
        self.lexer.expect("64")
    }

    fn element_type(&mut self) -> Parsed<Type> {
        let name = self.lexer.take();
        name.strip_prefix('.').and_then(Type::parse).ok_or_else(|| format!("`{name}` is not a type"))
    }

    /// `[.align N] .type name[[N]]`
    fn variable(&mut self) -> Parsed<Variable<'a>> {
        let alignment = if self.lexer.accept(".align") { self.lexer.size()? } else { 1 };
        let element = self.element_type()?.bytes() as u32;
        let name = self.lexer.take();
        let mut count = 1;
        if self.lexer.accept("[") {
            count = if self.lexer.peek() == "]" { 0 } else { self.lexer.size()? };
            self.lexer.expect("]")?;
        }
        Ok(Variable { name, alignment: alignment.max(element).max(1), size: element * count })
    }

    /// Up to three sizes. Those left out are 1.
    fn sides(&mut self) -> Parsed<[u32; 3]> {
        let mut sides = [self.lexer.size()?, 1, 1];
        for side in &mut sides[1..] {
            if self.lexer.accept(",") {
                *side = self.lexer.size()?;
            }
        }
        Ok(sides)
    }

    fn entry(&mut self) -> Parsed<Entry> {
        let mut entry = Entry { name: self.lexer.take().to_owned(), ..Entry::default() };
        let mut decoder = Decoder::new(self.target);
        self.lexer.expect("(")?;
        while self.lexer.accept(".param") {
            let parameter = self.variable()?;
            let end = entry.parameters.last().map_or(0, |last| last.end);
            let start = end.next_multiple_of(parameter.alignment as usize);
            entry.parameters.push(start..start + parameter.size as usize);
            decoder.define_symbol(parameter.name, start as u64);
            self.lexer.accept(",");
        }
        self.lexer.expect(")")?;
        if entry.parameters.last().is_some_and(|last| last.end > 4096) {
            return Err("the parameters take more than 4096 bytes".to_owned());
        }
        loop {
            match self.lexer.take() {
                ".maxntid" => entry.max_threads = self.sides()?.into_iter().reduce(u32::saturating_mul),
                ".reqntid" => entry.required_block = Some(self.sides()?),
                ".minnctapersm" | ".maxnreg" => _ = self.lexer.size()?,
                "{" => break,
                other => return Err(format!("the emulator does not know `{other}` on a kernel")),
            }
        }
        entry.static_shared = self.body(&mut decoder)?;
        entry.shared_granule = decoder.shared_granule();
        entry.is_asynchronous = decoder.is_asynchronous;
        entry.body = decoder.finish()?;
        accumulators::check(&entry.body).map_err(|(line, cause)| {
            self.lexer.line = line;
            cause
        })?;
        entry.source = Arc::clone(self.source);
        Ok(entry)
    }

    /// Returns the static shared memory that it declares.
    fn body(&mut self, decoder: &mut Decoder<'a>) -> Parsed<u32> {
        let mut shared = self.shared.clone();
        let mut static_shared = None;
        decoder.open_scope();
        loop {
            match self.lexer.take() {
                "" => return Err("the kernel has no end".to_owned()),
                "{" => decoder.open_scope(),
                "}" if decoder.close_scope() => {}
                "}" => return Ok(static_shared.unwrap_or(0)),
                ";" => {}
                ".loc" => self.lexer.skip_line(),
                ".pragma" => _ = self.lexer.take(),
                ".reg" => self.registers(decoder)?,
                ".shared" if static_shared.is_none() => shared.push(self.variable()?),
                word if word.starts_with('.') => {
                    return Err(format!("the emulator does not know `{word}` here in a kernel"));
                }
                label if self.lexer.accept(":") => decoder.place_label(label)?,
                first => {
                    static_shared.get_or_insert_with(|| lay_out_shared(&mut shared, decoder));
                    self.instruction(first, decoder)?;
                }
            }
        }
    }

    /// `.type name[<count>], …`
    fn registers(&mut self, decoder: &mut Decoder<'a>) -> Parsed<()> {
        let element = self.element_type()?;
        loop {
            let name = self.lexer.take();
            let mut count = None;
            if self.lexer.accept("<") {
                count = Some(self.lexer.size()?);
                self.lexer.expect(">")?;
            }
            decoder.declare(name, count, element);
            if !self.lexer.accept(",") {
                return self.lexer.expect(";");
            }
        }
    }

    fn instruction(&mut self, first: &'a str, decoder: &mut Decoder<'a>) -> Parsed<()> {
        let line = self.lexer.line;
        let guard = (first == "@").then(|| (self.lexer.accept("!"), self.lexer.take()));
        let spelling = if guard.is_some() { self.lexer.take() } else { first };
        let operands = self.lexer.operands(";")?;
        let opcode = decoder.begin(line, guard, spelling)?;
        isa::decode(decoder, opcode, &operands)?;
        decoder.end()
    }
}

/// Gives each shared variable its address, with the dynamic array last, and returns where that starts.
fn lay_out_shared<'a>(variables: &mut [Variable<'a>], decoder: &mut Decoder<'a>) -> u32 {
    variables.sort_by_key(|variable| variable.size == 0);
    variables.iter().fold(0_u32, |end, variable| {
        let start = end.next_multiple_of(variable.alignment);
        decoder.define_symbol(variable.name, (SHARED_BASE + start).into());
        start + variable.size
    })
}
