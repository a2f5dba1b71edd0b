//! Python's pickle format, as far as a saved dictionary of tensors uses it. Nothing is imported or
//! called: a call is kept as data, and a name outside a short list ends the reading.
//!
//! candle has such a reader, but would add its matrix libraries to every build, and copies an object
//! each time that it is named, so that a few hundred bytes can fill memory.

use std::collections::HashMap;

use safetensors::Dtype;

/// Text longer than this is no name. With the bound on the file, it bounds the time to read one.
const MAX_TEXT: usize = 1024;

/// Each opcode may make an object of 32 bytes. A tensor takes about 40 opcodes.
const MAX_OPCODES: usize = 1 << 22;

/// An object's place in [`Pickle`]. Objects hold these, so none is copied and none nests.
pub(super) type Id = usize;

/// All that a pickle may name.
#[derive(Clone, Copy)]
pub(super) enum Global {
    OrderedDict,
    RebuildTensor,
    RebuildParameter,
    Storage(Dtype),
}

pub(super) enum Object<'a> {
    Integer(i64),
    Text(&'a str),
    Tuple(Vec<Id>),
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Global(Global),
    /// A call that was not made, and its arguments.
    Call(Global, Id),
    /// Something that is kept outside the pickle, and its description.
    Persistent(Id),
    /// `None`, a truth value, a float or a number of over 64 bits. No tensor's place depends on one.
    Other,
}

pub(super) enum Fault {
    /// The pickle names this, which is not a [`Global`].
    Names(String),
    Malformed(String),
}

impl From<&str> for Fault {
    fn from(what: &str) -> Self {
        Self::Malformed(what.into())
    }
}

impl Global {
    fn named(module: &str, name: &str) -> Result<Self, Fault> {
        Ok(match (module, name) {
            ("collections", "OrderedDict") => Self::OrderedDict,
            ("torch._utils", "_rebuild_tensor_v2") => Self::RebuildTensor,
            ("torch._utils", "_rebuild_parameter") => Self::RebuildParameter,
            ("torch", "HalfStorage") => Self::Storage(Dtype::F16),
            ("torch", "BFloat16Storage") => Self::Storage(Dtype::BF16),
            ("torch", "FloatStorage") => Self::Storage(Dtype::F32),
            ("torch", "DoubleStorage") => Self::Storage(Dtype::F64),
            ("torch", "BoolStorage") => Self::Storage(Dtype::BOOL),
            ("torch", "ByteStorage") => Self::Storage(Dtype::U8),
            ("torch", "CharStorage") => Self::Storage(Dtype::I8),
            ("torch", "ShortStorage") => Self::Storage(Dtype::I16),
            ("torch", "IntStorage") => Self::Storage(Dtype::I32),
            ("torch", "LongStorage") => Self::Storage(Dtype::I64),
            _ => return Err(Fault::Names(format!("{module}.{name}"))),
        })
    }
}

/// The objects of one pickle, and the machine that makes them.
#[derive(Default)]
pub(super) struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    unread: &'a [u8],
    stack: Vec<Id>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Pickle<'a> {
    /// The objects at the start of `bytes`, and the one that was saved. It leaves what follows them.
    pub(super) fn read(bytes: &mut &'a [u8]) -> Result<(Self, Id), Fault> {
        let mut this = Self { unread: bytes, ..Self::default() };
        for _ in 0..MAX_OPCODES {
            match this.take(1)?[0] {
                b'.' => {
                    *bytes = this.unread;
                    return this.pop().map(|root| (this, root));
                }
                opcode => this.step(opcode)?,
            }
        }
        Err(Fault::Malformed(format!("it has over {MAX_OPCODES} opcodes")))
    }

    pub(super) fn get(&self, id: Id) -> &Object<'a> {
        &self.objects[id]
    }

    /// The comments give each opcode's name in Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Result<(), Fault> {
        let object = match opcode {
            // PROTO, FRAME
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            // MARK
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            // BINPUT, LONG_BINPUT, MEMOIZE
            b'q' => return self.unsigned(1).and_then(|key| self.remember(key)),
            b'r' => return self.unsigned(4).and_then(|key| self.remember(key)),
            0x94 => return self.remember(self.memo.len()),
            // BINGET, LONG_BINGET
            b'h' => return self.unsigned(1).and_then(|key| self.recall(key)),
            b'j' => return self.unsigned(4).and_then(|key| self.recall(key)),
            // SETITEM, SETITEMS
            b's' => return self.pop_last(2).and_then(|items| self.insert(items)),
            b'u' => return self.pop_to_mark().and_then(|items| self.insert(items)),
            // APPEND, APPENDS
            b'a' => return self.pop_last(1).and_then(|items| self.append(items)),
            b'e' => return self.pop_to_mark().and_then(|items| self.append(items)),
            // BUILD sets attributes: a state dictionary's `_metadata`, which has its modules' versions.
            b'b' => return self.pop().and_then(|_| self.insert(Vec::new())),
            // NONE, NEWTRUE, NEWFALSE, BINFLOAT
            b'N' | 0x88 | 0x89 => Object::Other,
            b'G' => self.take(8).map(|_| Object::Other)?,
            // BININT1, BININT2, BININT, LONG1
            b'K' => Object::Integer(self.unsigned(1)? as i64),
            b'M' => Object::Integer(self.unsigned(2)? as i64),
            b'J' => self.signed(4)?,
            0x8a => self.unsigned(1).and_then(|length| self.signed(length))?,
            // SHORT_BINUNICODE, Python 2's SHORT_BINSTRING, BINUNICODE
            0x8c | b'U' => Object::Text(self.unsigned(1).and_then(|length| self.text(length))?),
            b'X' => Object::Text(self.unsigned(4).and_then(|length| self.text(length))?),
            // EMPTY_TUPLE, TUPLE1 to TUPLE3, TUPLE
            b')' => Object::Tuple(Vec::new()),
            0x85..=0x87 => Object::Tuple(self.pop_last(usize::from(opcode - 0x84))?),
            b't' => Object::Tuple(self.pop_to_mark()?),
            // EMPTY_LIST, EMPTY_DICT
            b']' => Object::List(Vec::new()),
            b'}' => Object::Dict(Vec::new()),
            // GLOBAL, STACK_GLOBAL
            b'c' => Object::Global(Global::named(self.line()?, self.line()?)?),
            0x93 => match self.pop_last(2).map(|ids| (self.get(ids[0]), self.get(ids[1])))? {
                (Object::Text(module), Object::Text(name)) => Object::Global(Global::named(module, name)?),
                _ => return Err("a name is not text".into()),
            },
            // REDUCE
            b'R' => match self.pop_last(2).map(|ids| (self.get(ids[0]), self.get(ids[1]), ids[1]))? {
                (Object::Global(Global::OrderedDict), Object::Tuple(items), _) if items.is_empty() => {
                    Object::Dict(Vec::new())
                }
                (&Object::Global(function), _, arguments) => Object::Call(function, arguments),
                _ => return Err("it calls what is not a function".into()),
            },
            // BINPERSID
            b'Q' => Object::Persistent(self.pop()?),
            _ => return Err(Fault::Malformed(format!("it has the opcode {opcode:#04x}"))),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Fault> {
        Ok(self.unread.split_off(..length).ok_or("it ends early")?)
    }

    fn unsigned(&mut self, length: usize) -> Result<usize, Fault> {
        Ok(self.take(length)?.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    fn signed(&mut self, length: usize) -> Result<Object<'a>, Fault> {
        Ok(match self.take(length)? {
            [] => Object::Integer(0),
            [low @ .., high] if length <= 8 => Object::Integer(
                low.iter().rfold(high.cast_signed().into(), |value, &byte| value << 8 | i64::from(byte)),
            ),
            _ => Object::Other,
        })
    }

    fn text(&mut self, length: usize) -> Result<&'a str, Fault> {
        if length > MAX_TEXT {
            return Err("a name is too long".into());
        }
        str::from_utf8(self.take(length)?).map_err(|_| "a name is not UTF-8".into())
    }

    fn line(&mut self) -> Result<&'a str, Fault> {
        let length = self.unread.iter().position(|&byte| byte == b'\n').ok_or("it ends early")?;
        Ok(&self.text(length + 1)?[..length])
    }

    fn pop(&mut self) -> Result<Id, Fault> {
        Ok(self.pop_last(1)?[0])
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>, Fault> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let height = self.stack.len().checked_sub(count).filter(|&height| height >= floor);
        Ok(self.stack.split_off(height.ok_or("an opcode lacks its operands")?))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>, Fault> {
        Ok(self.stack.split_off(self.marks.pop().ok_or("an opcode lacks its mark")?))
    }

    fn remember(&mut self, key: usize) -> Result<(), Fault> {
        self.memo.insert(key, *self.stack.last().ok_or("an opcode lacks its operands")?);
        Ok(())
    }

    fn recall(&mut self, key: usize) -> Result<(), Fault> {
        self.stack.push(*self.memo.get(&key).ok_or("it refers to an object that it never made")?);
        Ok(())
    }

    fn append(&mut self, items: Vec<Id>) -> Result<(), Fault> {
        let Some(Object::List(held)) = self.stack.last().map(|&id| &mut self.objects[id]) else {
            return Err("it appends to what is not a list".into());
        };
        held.extend(items);
        Ok(())
    }

    fn insert(&mut self, items: Vec<Id>) -> Result<(), Fault> {
        let Some(Object::Dict(held)) = self.stack.last().map(|&id| &mut self.objects[id]) else {
            return Err("it changes what is not a dictionary".into());
        };
        if !items.len().is_multiple_of(2) {
            return Err("a key has no value".into());
        }
        held.extend(items);
        Ok(())
    }
}
