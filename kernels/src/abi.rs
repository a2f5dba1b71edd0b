//! Reads what the kernels' sources mark `EXPORT`: the structs and constants that the host shares with them.
//!
//! It needs no compiler, so the host's side is made at every build. The fields of a struct must follow each other
//! with no padding, which clang confirms whenever it compiles a source, and `Pod` on the host.

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use crate::target::{included_files, root};
use crate::{Error, Result, Target, at};

/// The exports of some files, in both languages.
#[derive(Default)]
pub(crate) struct Abi {
    /// Rust's declarations, which need `DevicePointer`, `Pod` and `Zeroable` in scope.
    pub(crate) rust: String,
    /// C++ assertions that the compiler agrees with them.
    pub(crate) assertions: String,
    /// The bytes of each exported type, and the value of each constant.
    known: Vec<(String, usize)>,
}

const DERIVES: &str = "#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]";

impl Abi {
    /// Those of every source.
    pub(crate) fn whole() -> Result<Self> {
        let mut files = vec![];
        for target in &Target::ALL {
            files.extend(target.sources()?.iter().map(|source| root().join(target.file_of(source))));
        }
        Self::of_files(included_files(files)?)
    }

    /// Each file must come after those that it includes.
    pub(crate) fn of_files(files: Vec<PathBuf>) -> Result<Self> {
        let mut abi = Self::default();
        for file in files {
            abi.read(&at(&file, fs::read_to_string(&file))?).map_err(|line| {
                Error(format!(
                    "{}: cannot export `{line}`\n  help: see what ops/kernel.h says of EXPORT",
                    file.display()
                ))
            })?;
        }
        Ok(abi)
    }

    /// The error is the line that it cannot read.
    fn read<'a>(&mut self, text: &'a str) -> std::result::Result<(), &'a str> {
        let code = text.lines().map(|line| line.split("//").next().unwrap_or_default().trim());
        let mut lines = code.filter(|line| !line.is_empty());
        while let Some(line) = lines.next() {
            match line.strip_prefix("EXPORT ").map(|item| item.split_once(' ')) {
                None => {}
                Some(Some(("constexpr", rest))) => self.constant(rest).ok_or(line)?,
                Some(Some(("enum", rest))) => self.enumeration(rest).ok_or(line)?,
                Some(Some(("struct", rest))) => {
                    let name =
                        rest.strip_suffix(" {").and_then(|rest| rest.rsplit(' ').next()).ok_or(line)?;
                    let is_field =
                        |line: &&str| !["};", "DEVICE", "template"].iter().any(|end| line.starts_with(end));
                    self.record(name, lines.by_ref().take_while(is_field))?;
                }
                Some(_) => return Err(line),
            }
        }
        Ok(())
    }

    fn look_up(&self, name: &str) -> Option<usize> {
        self.known.iter().find(|known| known.0 == name).map(|known| known.1)
    }

    fn number(&self, text: &str) -> Option<u32> {
        match (text.strip_prefix('~'), text.split_once(" << ")) {
            (_, Some((value, shift))) => self.number(value)?.checked_shl(self.number(shift)?),
            (Some(value), _) => Some(!self.number(value)?),
            _ => self.look_up(text).map(|value| value as u32).or(text.trim_end_matches('u').parse().ok()),
        }
    }

    /// `u32 NAME = 1u << 31;`
    fn constant(&mut self, text: &str) -> Option<()> {
        let (name, value) = text.strip_prefix("u32 ")?.strip_suffix(';')?.split_once(" = ")?;
        let value = self.number(value)?;
        self.known.push((name.into(), value as usize));
        writeln!(self.rust, "pub(crate) const {name}: u32 = {value};").ok()?;
        writeln!(self.assertions, "static_assert({name} == {value}u);").ok()
    }

    /// `class Name : u32 { First, Second };`
    fn enumeration(&mut self, text: &str) -> Option<()> {
        let (name, variants) = text.strip_prefix("class ")?.strip_suffix(" };")?.split_once(" : u32 { ")?;
        self.known.push((name.into(), 4));
        writeln!(self.rust, "{DERIVES}\n#[repr(transparent)]\npub(crate) struct {name}(u32);").ok()?;
        for (value, variant) in variants.split(", ").enumerate() {
            writeln!(self.rust, "impl {name} {{ pub(crate) const {variant}: Self = Self({value}); }}")
                .ok()?;
        }
        Some(())
    }

    /// A field's name, its type in Rust, and its bytes.
    fn field<'a>(&self, line: &'a str) -> Option<(&'a str, String, usize)> {
        let (kind, name) = line.strip_suffix(';')?.rsplit_once(' ')?;
        let (kind, bytes) = match kind {
            _ if kind.contains(',') => return None,
            _ if kind.ends_with('*') => ("DevicePointer", 8),
            "u16" => (kind, 2),
            "u32" => (kind, 4),
            "u64" => (kind, 8),
            "float" => ("f32", 4),
            _ => (kind, self.look_up(kind)?),
        };
        let Some((name, length)) = name.split_once('[') else { return Some((name, kind.into(), bytes)) };
        let length = self.number(length.strip_suffix(']')?)? as usize;
        Some((name, format!("[{kind}; {length}]"), length * bytes))
    }

    fn record<'a>(
        &mut self,
        name: &str,
        lines: impl Iterator<Item = &'a str>,
    ) -> std::result::Result<(), &'a str> {
        const PADDED: &str = "\"an exported struct has padding: add a field that fills it\"";
        let mut offset = 0;
        self.rust += &format!("{DERIVES}\n#[repr(C)]\npub(crate) struct {name} {{\n");
        for line in lines {
            let (field, kind, bytes) = self.field(line).ok_or(line)?;
            self.rust += &format!("    pub(crate) {field}: {kind},\n");
            self.assertions +=
                &format!("static_assert(__builtin_offsetof({name}, {field}) == {offset}, {PADDED});\n");
            offset += bytes;
        }
        self.rust += "}\n";
        self.assertions += &format!("static_assert(sizeof({name}) == {offset}, {PADDED});\n");
        self.known.push((name.into(), offset));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compile::build;

    #[test]
    fn clang_accepts_the_layout_of_nested_structs_and_refuses_one_with_padding() {
        let scratch = tempfile::tempdir().unwrap();
        let compile = |last_field: &str| {
            let source = scratch.path().join("exports.cu");
            let text = format!(
                "#include \"{}/ops/kernel.h\"\n\
                 EXPORT constexpr u32 PAIR = 1u << 1;\n\
                 EXPORT struct Inner {{\nconst float* const* rows;\nfloat pair[PAIR];\n}};\n\
                 EXPORT struct Outer {{\nInner inner;\n{last_field}\n}};\n",
                root().display()
            );
            fs::write(&source, text).unwrap();
            build(&Target::ROCM, &source, scratch.path()).map(drop).map_err(|error| error.to_string())
        };
        assert_eq!(compile("u64 count;"), Ok(()));
        assert!(compile("u32 count;").unwrap_err().contains("has padding"));
        assert!(compile("u32 first, second;").unwrap_err().contains("cannot export `u32 first, second;`"));
    }
}
