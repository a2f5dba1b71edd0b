//! Where a JSON value ends. Nothing more is asked of its text.

/// What a character is to the text being read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Inside,
    Last,
    /// No part of it: the text ended, or broke off, before this character.
    Outside,
}

#[derive(Clone, Default)]
pub(super) struct ValueScanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl ValueScanner {
    pub(super) fn push(&mut self, character: char) -> Step {
        if self.in_string {
            self.in_string = self.escaped || character != '"';
            self.escaped = !self.escaped && character == '\\';
            return if self.in_string || self.depth > 0 { Step::Inside } else { Step::Last };
        }
        match character {
            '"' => self.in_string = true,
            '{' | '[' => self.depth += 1,
            '}' | ']' if self.depth > 0 => {
                self.depth -= 1;
                if self.depth == 0 {
                    return Step::Last;
                }
            }
            // A marker, where the model left out a bracket.
            '<' => return Step::Outside,
            _ if self.depth > 0 || character.is_ascii_alphanumeric() || "+-.".contains(character) => {}
            _ => return Step::Outside,
        }
        Step::Inside
    }
}
