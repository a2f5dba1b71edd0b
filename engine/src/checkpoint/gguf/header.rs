//! The start of a GGUF file: its metadata, and where each tensor lies.
//!
//! No count in the file sizes an allocation. A list grows as its items arrive, and the header's length is bounded.

use std::fs::File;
use std::io::{self, BufReader, Read, Take};
use std::path::Path;

use serde_json::{Map, Value};

use crate::checkpoint::json::LFS_POINTER;

pub(super) const MAGIC: [u8; 4] = *b"GGUF";
/// Gemma 4's header, the largest of a known model, has 16 MB.
const MAX_BYTES: u64 = 128 << 20;
/// Of keys, of tensors, and of the items of all lists but the vocabulary's.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_TOKENS: u64 = 1 << 21;
const MAX_DIMENSIONS: u32 = 4;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// What is wrong with a file, in words that follow its name.
type Parsed<T> = Result<T, String>;

pub(crate) struct Header {
    /// All the metadata but the vocabulary. A list of lists, or a very long one, is `null`.
    pub(crate) fields: Map<String, Value>,
    pub(crate) vocabulary: Vocabulary,
    pub(super) tensors: Vec<Entry>,
    /// In bytes, without the padding that follows.
    pub(super) length: u64,
}

/// The long lists under `tokenizer.ggml`. All but the merges are by id.
#[derive(Default)]
pub(crate) struct Vocabulary {
    pub(crate) tokens: Vec<String>,
    /// As SentencePiece numbers the kinds of pieces.
    pub(crate) kinds: Vec<i32>,
    pub(crate) scores: Vec<f32>,
    pub(crate) merges: Vec<String>,
}

/// A tensor, as the header lists it.
pub(super) struct Entry {
    pub(super) name: String,
    /// Outermost first, as in PyTorch.
    pub(super) shape: Vec<u64>,
    /// ggml's number for its type.
    pub(super) kind: u32,
    /// From the start of the data.
    pub(super) offset: u64,
}

impl Header {
    pub(crate) fn open(path: &Path) -> Parsed<Self> {
        Self::read(File::open(path).map_err(unreadable)?)
    }

    pub(super) fn read(file: impl Read) -> Parsed<Self> {
        let mut input = Input { bytes: BufReader::new(file).take(MAX_BYTES), spare_items: MAX_ENTRIES };
        input.check_version()?;
        let (tensors, keys) = (input.count("tensors", MAX_ENTRIES)?, input.count("keys", MAX_ENTRIES)?);
        let (mut fields, mut vocabulary) = (Map::new(), Vocabulary::default());
        for _ in 0..keys {
            let (key, kind) = (input.string()?, input.u32()?);
            match key.strip_prefix("tokenizer.ggml.").filter(|_| kind == ARRAY) {
                Some("tokens") => vocabulary.tokens = input.list(&key, &[STRING], Input::string)?,
                Some("merges") => vocabulary.merges = input.list(&key, &[STRING], Input::string)?,
                Some("token_type") => {
                    vocabulary.kinds =
                        input.list(&key, &[4, 5], |input| input.take().map(i32::from_le_bytes))?;
                }
                Some("scores") => {
                    vocabulary.scores =
                        input.list(&key, &[6], |input| input.take().map(f32::from_le_bytes))?;
                }
                _ if fields.contains_key(&key) => return Err(format!("has the key {} twice", quoted(&key))),
                _ => _ = fields.insert(key, input.value(kind, 0)?),
            }
        }
        let tensors = (0..tensors).map(|_| input.entry()).collect::<Parsed<_>>()?;
        Ok(Self { fields, vocabulary, tensors, length: MAX_BYTES - input.bytes.limit() })
    }

    /// A key's value, if it is text.
    pub(crate) fn text(&self, key: &str) -> Option<&str> {
        self.fields.get(key)?.as_str()
    }
}

/// A name from a file, fit for a message.
pub(crate) fn quoted(name: &str) -> String {
    format!("{:?}", format!("{name:.100}"))
}

fn unreadable(error: io::Error) -> String {
    format!("cannot be read: {error}")
}

struct Input<R> {
    bytes: Take<BufReader<R>>,
    /// How many more items of lists are kept.
    spare_items: u64,
}

impl<R: Read> Input<R> {
    fn check_version(&mut self) -> Parsed<()> {
        let start: [u8; 8] = self.take()?;
        if LFS_POINTER.starts_with(&start) {
            return Err("is a Git LFS pointer, not the file itself".into());
        }
        let Some(version) = start.strip_prefix(&MAGIC) else { return Err("is not a GGUF file".into()) };
        match *version {
            [2 | 3, 0, 0, 0] => Ok(()),
            [0, 0, 0, 2 | 3] => Err("is for big-endian processors".into()),
            _ => Err(format!("has version {} of GGUF, but only 2 and 3 are read", version[0])),
        }
    }

    fn ended(&self) -> String {
        match self.bytes.limit() {
            0 => format!("has a header of more than {} MiB", MAX_BYTES >> 20),
            left => format!("is cut short: it ends inside its header, after {} bytes", MAX_BYTES - left),
        }
    }

    fn take<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let mut bytes = [0; N];
        match self.bytes.read_exact(&mut bytes) {
            Ok(()) => Ok(bytes),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(self.ended()),
            Err(error) => Err(unreadable(error)),
        }
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.take().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: u64) -> Parsed<u64> {
        match self.u64()? {
            count if count > limit => Err(format!("has a damaged header: it claims {count} {what}")),
            count => Ok(count),
        }
    }

    fn string(&mut self) -> Parsed<String> {
        let (length, mut bytes) = (self.count("bytes in a text", MAX_BYTES)?, Vec::new());
        bytes.reserve_exact(length.min(256) as usize);
        if self.bytes.by_ref().take(length).read_to_end(&mut bytes).map_err(unreadable)? < length as usize {
            return Err(self.ended());
        }
        Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()))
    }

    fn list<T>(&mut self, key: &str, kinds: &[u32], item: fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        if !kinds.contains(&self.u32()?) {
            return Err(format!("has a damaged header: {key} has items of the wrong type"));
        }
        (0..self.count("tokens or merges", MAX_TOKENS)?).map(|_| item(self)).collect()
    }

    fn value(&mut self, kind: u32, depth: usize) -> Parsed<Value> {
        // JSON would make `null` of these, which means unset.
        let real = |value: f64| if value.is_finite() { value.into() } else { value.to_string().into() };
        Ok(match kind {
            0 => u8::from_le_bytes(self.take()?).into(),
            1 => i8::from_le_bytes(self.take()?).into(),
            2 => u16::from_le_bytes(self.take()?).into(),
            3 => i16::from_le_bytes(self.take()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.take()?).into(),
            6 => real(f32::from_le_bytes(self.take()?).into()),
            7 => (self.take()? != [0]).into(),
            STRING => self.string()?.into(),
            ARRAY if depth < 4 => {
                let (kind, count) = (self.u32()?, self.count("items in a list", MAX_BYTES)?);
                let mut items = (kind != ARRAY && count <= self.spare_items).then(Vec::new);
                self.spare_items -= if items.is_some() { count } else { 0 };
                for _ in 0..count {
                    let item = self.value(kind, depth + 1)?;
                    if let Some(items) = &mut items {
                        items.push(item);
                    }
                }
                items.into()
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.take()?).into(),
            12 => real(f64::from_le_bytes(self.take()?)),
            _ => return Err(format!("has a damaged header: a value has the type {kind}")),
        })
    }

    fn entry(&mut self) -> Parsed<Entry> {
        let (name, dimensions) = (self.string()?, self.u32()?);
        if dimensions > MAX_DIMENSIONS {
            return Err(format!("has a damaged header: {} has {dimensions} dimensions", quoted(&name)));
        }
        let mut shape = (0..dimensions).map(|_| self.u64()).collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        Ok(Entry { name, shape, kind: self.u32()?, offset: self.u64()? })
    }
}
