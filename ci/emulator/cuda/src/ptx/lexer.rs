//! PTX text as tokens and operands.

use super::Parsed;

/// An instruction's operand, as written.
#[derive(Clone, Debug)]
pub(crate) enum Operand<'a> {
    /// A register, a label or a variable.
    Name(&'a str),
    /// `!p`
    Not(&'a str),
    /// `d|p`
    Pair(&'a str, &'a str),
    Integer(i64),
    /// `0f…`
    Float(f32),
    /// `0d…`, or a decimal fraction.
    Double(f64),
    /// `[base+offset]`
    Address(Box<Operand<'a>>, i64),
    /// `[map, {x, y}]`
    Tensor(Box<Operand<'a>>, Vec<Operand<'a>>),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
}

/// A token is a word, a quoted string or one other character. The empty token is the end.
pub(super) struct Lexer<'a> {
    rest: &'a str,
    ahead: &'a str,
    ahead_line: u32,
    /// The line of the token that was taken last.
    pub(super) line: u32,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let mut lexer = Self { rest: text, ahead: "", ahead_line: 1, line: 1 };
        lexer.take();
        lexer
    }

    pub(super) fn peek(&self) -> &'a str {
        self.ahead
    }

    pub(super) fn take(&mut self) -> &'a str {
        self.line = self.ahead_line;
        self.skip_blanks();
        let bytes = self.rest.as_bytes();
        let is_word = |i: usize| match bytes[i] {
            // `::` is part of a modifier; one colon ends a label.
            b':' => bytes.get(i + 1) == Some(&b':') || (i > 0 && bytes[i - 1] == b':'),
            byte => byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.'),
        };
        let length = match self.rest.chars().next() {
            None => 0,
            Some('"') => self.rest[1..].find('"').map_or(1, |end| end + 2),
            Some(first) => (0..bytes.len()).take_while(|&i| is_word(i)).count().max(first.len_utf8()),
        };
        let (token, rest) = self.rest.split_at(length);
        self.rest = rest;
        std::mem::replace(&mut self.ahead, token)
    }

    fn skip_blanks(&mut self) {
        loop {
            let length = match self.rest.as_bytes() {
                [b'/', b'/', ..] => self.rest.find('\n').unwrap_or(self.rest.len()),
                [b'/', b'*', ..] => self.rest.find("*/").map_or(self.rest.len(), |end| end + 2),
                [blank, ..] if blank.is_ascii_whitespace() => 1,
                _ => return,
            };
            self.ahead_line += self.rest[..length].bytes().filter(|&byte| byte == b'\n').count() as u32;
            self.rest = &self.rest[length..];
        }
    }

    /// Takes the next token if it is this one.
    pub(super) fn accept(&mut self, token: &str) -> bool {
        let matches = self.ahead == token;
        if matches {
            self.take();
        }
        matches
    }

    pub(super) fn expect(&mut self, token: &str) -> Parsed<()> {
        match self.take() {
            found if found == token => Ok(()),
            found => Err(format!("expected `{token}`, found `{found}`")),
        }
    }

    /// Takes the rest of a directive that has no semicolon.
    pub(super) fn skip_line(&mut self) {
        while self.ahead_line == self.line && !self.take().is_empty() {}
    }

    pub(super) fn integer(&mut self) -> Parsed<i64> {
        match self.operand()? {
            Operand::Integer(value) => Ok(value),
            other => Err(format!("expected an integer, found {other:?}")),
        }
    }

    pub(super) fn size(&mut self) -> Parsed<u32> {
        let value = self.integer()?;
        u32::try_from(value).ok().filter(|&size| size < 1 << 24).ok_or(format!("{value} is out of range"))
    }

    /// Operands with commas between them, and the token that ends them.
    pub(super) fn operands(&mut self, end: &str) -> Parsed<Vec<Operand<'a>>> {
        let mut operands = Vec::new();
        while !self.accept(end) {
            if !operands.is_empty() {
                self.expect(",")?;
            }
            operands.push(self.operand()?);
        }
        Ok(operands)
    }

    fn operand(&mut self) -> Parsed<Operand<'a>> {
        Ok(match self.take() {
            "{" => Operand::Vector(self.operands("}")?),
            "!" => Operand::Not(self.take()),
            "-" => Operand::Integer(self.integer()?.wrapping_neg()),
            "[" => {
                let base = self.operand()?;
                if self.accept(",") {
                    self.expect("{")?;
                    let coordinates = self.operands("}")?;
                    return self.expect("]").map(|()| Operand::Tensor(Box::new(base), coordinates));
                }
                let offset = if self.accept("+") || self.peek() == "-" { self.integer()? } else { 0 };
                self.expect("]")?;
                Operand::Address(Box::new(base), offset)
            }
            word if word.starts_with(|c: char| c.is_ascii_digit()) => {
                number(word).ok_or_else(|| format!("`{word}` is not a number"))?
            }
            word if word.starts_with(|c: char| c.is_ascii_alphabetic() || "_$%".contains(c)) => {
                if self.accept("|") { Operand::Pair(word, self.take()) } else { Operand::Name(word) }
            }
            other => return Err(format!("expected an operand, found `{other}`")),
        })
    }
}

fn number(word: &str) -> Option<Operand<'static>> {
    let digits = |text: &str, radix| u64::from_str_radix(text.trim_end_matches('U'), radix).ok();
    Some(match word.split_at_checked(2) {
        Some(("0f" | "0F", bits)) => Operand::Float(f32::from_bits(digits(bits, 16)?.try_into().ok()?)),
        Some(("0d" | "0D", bits)) => Operand::Double(f64::from_bits(digits(bits, 16)?)),
        Some(("0x" | "0X", hex)) => Operand::Integer(digits(hex, 16)? as i64),
        Some(("0b" | "0B", binary)) => Operand::Integer(digits(binary, 2)? as i64),
        _ if word.contains('.') => Operand::Double(word.parse().ok()?),
        _ => Operand::Integer(digits(word, if word.starts_with('0') { 8 } else { 10 })? as i64),
    })
}
