//! What an opcode's decoder works with: the instruction's modifiers, names in scope, and the statements
//! made so far. One PTX instruction may become several statements.

use std::collections::HashMap;

use super::{Body, Operand, Parsed, Target, Type, Wgmma};
use crate::isa::{self, Op};
use crate::machine::{Flow, Handler, MOST_ROWS, Register, Row};

/// A register before packing, or an immediate.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Slot {
    Virtual(u32),
    Constant(Register),
}

/// An instruction before its registers are packed. The public fields are as in `Instruction`.
pub(crate) struct Statement {
    pub(super) run: Handler,
    pub(crate) flow: Flow,
    pub(crate) offset: i64,
    pub(crate) mode: u32,
    /// The predicate, and whether it is negated.
    pub(super) guard: Option<(bool, u32)>,
    /// The results, then the sources.
    pub(super) slots: Vec<Slot>,
    pub(super) results: usize,
    pub(super) line: u32,
    /// Registers from this number on are this PTX instruction's own, and dead before it.
    pub(super) first_temporary: u32,
}

struct Declaration<'a> {
    name: &'a str,
    /// `name<count>` declares `name0` and so on.
    count: Option<u32>,
    first: u32,
}

#[derive(Default)]
pub(crate) struct Decoder<'a> {
    target: Target,
    body: Body,
    declarations: Vec<Declaration<'a>>,
    /// How many declarations there were when each open scope began.
    scopes: Vec<usize>,
    symbols: HashMap<&'a str, u64>,
    labels: HashMap<&'a str, usize>,
    constants: HashMap<(u64, bool), Register>,
    shared_granule: usize,
    /// As in `Entry`.
    pub(crate) is_asynchronous: bool,
    /// The first statement of the current instruction.
    first_statement: usize,
    line: u32,
    guard: Option<(bool, u32)>,
    first_temporary: u32,
    /// Those of the current instruction that its decoder has not yet taken.
    modifiers: Vec<&'a str>,
    /// Results that must still be extended into a 64-bit register.
    widenings: Vec<(Op, Slot, Slot)>,
}

/// For the parser.
impl<'a> Decoder<'a> {
    pub(super) fn new(target: Target) -> Self {
        Self { target, shared_granule: 4, ..Self::default() }
    }

    pub(super) fn define_symbol(&mut self, name: &'a str, address: u64) {
        self.symbols.insert(name, address);
    }

    pub(super) fn open_scope(&mut self) {
        self.scopes.push(self.declarations.len());
    }

    /// Returns whether a scope is still open.
    pub(super) fn close_scope(&mut self) -> bool {
        self.declarations.truncate(self.scopes.pop().unwrap_or(0));
        !self.scopes.is_empty()
    }

    pub(super) fn declare(&mut self, name: &'a str, count: Option<u32>, element: Type) {
        let first = self.body.registers.len();
        self.declarations.push(Declaration { name, count, first: first as u32 });
        self.body.registers.resize(first + count.unwrap_or(1) as usize, element);
    }

    pub(super) fn place_label(&mut self, name: &'a str) -> Parsed<()> {
        let label = self.label(name);
        let earlier = self.body.labels[label].replace(self.body.statements.len());
        earlier.map_or(Ok(()), |_| Err(format!("the label `{name}` is defined twice")))
    }

    /// Starts an instruction, and returns its opcode.
    pub(super) fn begin(&mut self, line: u32, guard: Option<(bool, &str)>, text: &'a str) -> Parsed<&'a str> {
        (self.line, self.first_statement) = (line, self.body.statements.len());
        self.first_temporary = self.body.registers.len() as u32;
        self.guard = match guard {
            Some((is_negated, name)) => Some((is_negated, self.register_for(name, Type::Pred)?)),
            None => None,
        };
        self.modifiers.extend(text.split('.'));
        Ok(self.modifiers.remove(0))
    }

    pub(super) fn end(&mut self) -> Parsed<()> {
        while let Some((widen, to, from)) = self.widenings.pop() {
            self.emit(widen.run, &[to], &[from]);
        }
        self.modifiers
            .first()
            .map_or(Ok(()), |left| Err(format!("the emulator does not know `.{left}` here")))
    }

    pub(super) fn shared_granule(&self) -> usize {
        self.shared_granule
    }

    pub(super) fn finish(mut self) -> Parsed<Body> {
        if let Some((name, _)) = self.labels.iter().find(|(_, label)| self.body.labels[**label].is_none()) {
            return Err(format!("the label `{name}` is never defined"));
        }
        self.guard = None;
        self.control(Flow::Exit);
        Ok(self.body)
    }
}

/// For the opcodes.
impl<'a> Decoder<'a> {
    /// Takes a modifier if the instruction has it.
    pub(crate) fn take(&mut self, modifier: &str) -> bool {
        self.take_any(&[modifier]).is_some()
    }

    /// Takes the instruction's first modifier that is among these.
    pub(crate) fn take_any(&mut self, choices: &[&str]) -> Option<&'a str> {
        let index = self.modifiers.iter().position(|modifier| choices.contains(modifier))?;
        Some(self.modifiers.remove(index))
    }

    pub(crate) fn require(&mut self, choices: &[&str]) -> Parsed<&'a str> {
        self.take_any(choices).ok_or_else(|| {
            format!("the emulator knows this instruction only with .{}", choices.join(" or ."))
        })
    }

    /// Takes the first type among the modifiers.
    pub(crate) fn take_type(&mut self) -> Parsed<Type> {
        let found = self.modifiers.iter().enumerate().find_map(|(i, name)| Some((i, Type::parse(name)?)));
        let (index, element) = found.ok_or("the instruction lacks a type")?;
        self.modifiers.remove(index);
        Ok(element)
    }

    /// Refuses the instruction in a module whose target or version is too old for it.
    pub(crate) fn needs(&self, sm: u32, version: u32) -> Parsed<()> {
        if self.target.sm < sm {
            Err(format!("this needs sm_{sm}, and the module's target is sm_{}", self.target.sm))
        } else if self.target.version < version {
            Err(format!("this needs PTX {}.{} or later", version / 10, version % 10))
        } else {
            Ok(())
        }
    }

    /// Refuses the instruction unless the module's target is this one with an `a`.
    pub(crate) fn needs_exactly(&self, sm: u32, version: u32) -> Parsed<()> {
        match self.target.sm == sm && self.target.is_exact {
            true => self.needs(sm, version),
            false => Err(format!("this needs the target sm_{sm}a")),
        }
    }

    /// Says what the current instruction is, once all its statements have been added.
    pub(crate) fn note_wgmma(&mut self, kind: Wgmma) {
        self.is_asynchronous = true;
        self.body.wgmmas.push((self.first_statement..self.body.statements.len(), kind));
    }

    /// Notes that an access of this size can reach shared memory.
    pub(crate) fn touches_shared(&mut self, size: usize) {
        self.shared_granule = self.shared_granule.min(size);
    }

    pub(crate) fn label(&mut self, name: &'a str) -> usize {
        *self.labels.entry(name).or_insert_with(|| {
            self.body.labels.push(None);
            self.body.labels.len() - 1
        })
    }

    /// The declared type of an operand that is a register.
    pub(crate) fn type_of(&self, operand: &Operand) -> Option<Type> {
        let Operand::Name(name) = operand else { return None };
        Some(self.body.registers[self.register(name)? as usize])
    }

    /// Where to read an operand as a value of this type. A wider register gives its low bits.
    pub(crate) fn source(&mut self, operand: &Operand, element: Type) -> Parsed<Slot> {
        let bits = match (operand, element) {
            (Operand::Name(name), _) => return self.named_source(name, element),
            (Operand::Not(name), Type::Pred) => {
                let predicate = self.named_source(name, element)?;
                return Ok(self.compute(isa::INVERT, &[predicate]));
            }
            (Operand::Integer(value), Type::Pred) => u64::from(*value != 0).wrapping_neg(),
            (Operand::Integer(value), _) if !element.is_float() => *value as u64,
            (Operand::Float(value), Type::F32 | Type::B32 | Type::U32) => value.to_bits().into(),
            (Operand::Float(value), Type::F64) => f64::from(*value).to_bits(),
            (Operand::Double(value), Type::F32) => (*value as f32).to_bits().into(),
            (Operand::Double(value), Type::F64 | Type::B64 | Type::U64) => value.to_bits(),
            _ => return Err(format!("{operand:?} cannot be a source of type {element:?}")),
        };
        self.constant(bits, element)
    }

    /// Where to write a result of this type. A wider register gets it extended.
    pub(crate) fn result(&mut self, operand: &Operand, element: Type) -> Parsed<Slot> {
        let Operand::Name(name) = operand else { return Err(format!("{operand:?} cannot take a result")) };
        if *name == "_" {
            return Ok(self.temporary(element));
        }
        let register = self.register_for(name, element)?;
        if self.body.registers[register as usize].is_wide() == element.is_wide() {
            return Ok(Slot::Virtual(register));
        }
        let narrow = self.temporary(element);
        self.widenings.push((isa::widen(element), Slot::Virtual(register), narrow));
        Ok(narrow)
    }

    pub(crate) fn constant(&mut self, bits: u64, element: Type) -> Parsed<Slot> {
        let rows = &mut self.body.constants;
        if rows.len() + 2 > MOST_ROWS {
            return Err("the kernel has too many different immediates".to_owned());
        }
        Ok(Slot::Constant(*self.constants.entry((bits, element.is_wide())).or_insert_with(|| {
            let register = Register::constant(rows.len());
            if element.is_wide() {
                rows.extend([Row(std::array::from_fn(|i| (bits >> (i % 2 * 32)) as u32)); 2]);
            } else {
                rows.push(Row([bits as u32; 32]));
            }
            register
        })))
    }

    pub(crate) fn temporary(&mut self, element: Type) -> Slot {
        self.body.registers.push(element);
        Slot::Virtual(self.body.registers.len() as u32 - 1)
    }

    /// Applies an op, into a temporary.
    pub(crate) fn compute(&mut self, op: Op, sources: &[Slot]) -> Slot {
        let result = self.temporary(op.result);
        self.emit(op.run, &[result], sources);
        result
    }

    /// Adds a statement under the instruction's guard. Its handler must read every source before it
    /// writes a result, because they may come to share a register.
    pub(crate) fn emit(&mut self, run: Handler, results: &[Slot], sources: &[Slot]) -> &mut Statement {
        self.body.statements.push_mut(Statement {
            run,
            flow: Flow::Next,
            offset: 0,
            mode: 0,
            guard: self.guard,
            slots: [results, sources].concat(),
            results: results.len(),
            line: self.line,
            first_temporary: self.first_temporary,
        })
    }

    /// Adds a statement that only the warp's scheduler acts on.
    pub(crate) fn control(&mut self, flow: Flow) -> &mut Statement {
        let statement = self.emit(isa::NOTHING, &[], &[]);
        statement.flow = flow;
        statement
    }

    /// Lets the block's other warps run, where a predicate that has just been written is false.
    pub(crate) fn poll_unless(&mut self, predicate: Slot) {
        if let Slot::Virtual(register) = predicate {
            self.control(Flow::Poll).guard = Some((true, register));
        }
    }

    fn named_source(&mut self, name: &str, element: Type) -> Parsed<Slot> {
        if self.register(name).is_none() {
            if let Some(&address) = self.symbols.get(name) {
                return self.constant(address, element);
            }
            let special = if element.is_wide() { isa::wide_special_register } else { isa::special_register };
            if let Some(special) = special(self, name) {
                return Ok(special);
            }
        }
        let register = self.register_for(name, element)?;
        let is_cut = self.body.registers[register as usize].is_wide() && !element.is_wide();
        let slot = Slot::Virtual(register);
        Ok(if is_cut { self.compute(isa::TRUNCATE, &[slot]) } else { slot })
    }

    fn register_for(&self, name: &str, element: Type) -> Parsed<u32> {
        let register = self.register(name).ok_or_else(|| format!("the emulator does not know `{name}`"))?;
        let declared = self.body.registers[register as usize];
        if declared.bytes() < element.bytes() || (declared == Type::Pred) != (element == Type::Pred) {
            return Err(format!("`{name}` is {declared:?}, and cannot hold {element:?}"));
        }
        Ok(register)
    }

    fn register(&self, name: &str) -> Option<u32> {
        self.declarations.iter().rev().find_map(|declaration| {
            let suffix = name.strip_prefix(declaration.name)?;
            let index = match declaration.count {
                Some(count) => suffix.parse().ok().filter(|&index| index < count)?,
                None => suffix.is_empty().then_some(0)?,
            };
            Some(declaration.first + index)
        })
    }
}
