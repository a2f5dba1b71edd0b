//! What `cuModuleLoadData` is given: PTX text, or a cubin, which stands for the PTX that it was
//! assembled from.

use std::collections::HashMap;
use std::ffi::CStr;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};
use std::{env, fs, slice};

use everyarch_emulator_device::{Code, Error, Result, lock};

use crate::ptx::{self, Module};

const INVALID_PTX: Code = Code(218);
const UNSUPPORTED_PTX_VERSION: Code = Code(222);

/// A loaded image.
pub(crate) struct Image {
    pub(crate) module: Module,
    /// The registers of each kernel's threads. Only a cubin tells.
    pub(crate) registers: HashMap<String, u32>,
}

/// Loads an image for a card of compute capability `sm`, under a driver of this version.
///
/// # Safety
/// `start` must point to a whole cubin, or to text that ends in a zero byte.
pub(crate) unsafe fn load(start: *const u8, sm: u32, driver: u32) -> Result<Arc<Image>> {
    // SAFETY: a cubin's header has a zero byte within its first 16.
    let text = unsafe { CStr::from_ptr(start.cast()) }.to_bytes();
    if text.starts_with(b"\x7fELF") {
        // SAFETY: the caller vouches for the whole cubin.
        let cubin = unsafe { Cubin::new(start) }?;
        cubin.check(sm, driver)?;
        return cached(cubin.0, || {
            let registers = cubin.registers().ok_or_else(|| invalid("the cubin's sections are damaged"))?;
            Ok(Image { module: decode(&source_of(&cubin)?)?, registers })
        });
    }
    let image = cached(text, || Ok(Image { module: decode(text)?, registers: HashMap::new() }))?;
    let target = image.module.target;
    if target.version > newest_ptx(driver) {
        Err(Error::refusal(UNSUPPORTED_PTX_VERSION))
    } else if target.sm > sm || (target.is_exact && target.sm != sm) {
        Err(Error::refusal(INVALID_PTX))
    } else {
        Ok(image)
    }
}

/// CUDA 11.x came with PTX 7.x, 12.x with 8.x, and so on.
fn newest_ptx(driver: u32) -> u32 {
    (driver / 1000).saturating_sub(4) * 10 + (driver % 1000 / 10).min(9)
}

/// Programs load the same images for every context that they make.
fn cached(bytes: &[u8], make: impl FnOnce() -> Result<Image>) -> Result<Arc<Image>> {
    static IMAGES: LazyLock<Mutex<HashMap<Vec<u8>, Arc<Image>>>> = LazyLock::new(Mutex::default);
    let mut images = lock(&IMAGES);
    if let Some(image) = images.get(bytes) {
        return Ok(Arc::clone(image));
    }
    let image = Arc::new(make()?);
    images.insert(bytes.to_vec(), Arc::clone(&image));
    Ok(image)
}

fn decode(text: &[u8]) -> Result<Module> {
    let text = str::from_utf8(text).map_err(|_| invalid("the image is neither a cubin nor PTX"))?;
    ptx::parse(text).map_err(|cause| Error::violation(INVALID_PTX, cause))
}

fn invalid(cause: impl Into<String>) -> Error {
    Error::violation(Code::INVALID_IMAGE, cause)
}

/// Finds `OP.sm_NN.cubin.zz` by its bytes, and returns the `OP.ptx.zz` beside it.
fn source_of(cubin: &Cubin) -> Result<Vec<u8>> {
    let folders = env::var_os("EVERYARCH_EMULATOR_IMAGES").unwrap_or_default();
    let suffix = format!(".sm_{}{}.cubin.zz", cubin.sm(), if cubin.is_exact() { "a" } else { "" });
    for file in env::split_paths(&folders).flat_map(fs::read_dir).flatten().flatten() {
        if let Some(op) = file.file_name().to_str().and_then(|name| name.strip_suffix(&suffix))
            && inflate(&file.path())?.starts_with(cubin.0)
        {
            return inflate(&file.path().with_file_name(format!("{op}.ptx.zz")));
        }
    }
    Err(invalid(format!(
        "this cubin is none of the *{suffix} in EVERYARCH_EMULATOR_IMAGES ({}), so its PTX is unknown; \
         rebuild the program if the images have changed",
        folders.display()
    )))
}

fn inflate(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |why: String| invalid(format!("cannot read {}: {why}", path.display()));
    let compressed = fs::read(path).map_err(|error| unreadable(error.to_string()))?;
    miniz_oxide::inflate::decompress_to_vec_zlib(&compressed).map_err(|error| unreadable(error.to_string()))
}

/// A 64-bit little-endian ELF file from `ptxas`.
struct Cubin<'a>(&'a [u8]);

/// The little-endian number of `size` bytes at `offset`.
fn field(bytes: &[u8], offset: usize, size: usize) -> Option<usize> {
    Some(
        bytes.get(offset..offset + size)?.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)),
    )
}

impl Cubin<'_> {
    const HEADER: usize = 64;
    const MACHINE_CUDA: usize = 190;
    /// The version whose flags begin with the architecture, and which drivers from 11.0 on can read.
    const ABI: usize = 7;

    /// # Safety
    /// `start` must point to a whole ELF file that outlives the result.
    unsafe fn new(start: *const u8) -> Result<Self> {
        // SAFETY: an ELF file starts with its header.
        let header = Self(unsafe { slice::from_raw_parts(start, Self::HEADER) });
        if header.header(18, 2) != Self::MACHINE_CUDA || header.header(8, 1) != Self::ABI {
            return Err(invalid("the ELF image is not a cubin that driver 12.2 can read"));
        }
        // The driver is given no length either. The tables of segments and sections come last.
        let end =
            |table, entry| header.header(table, 8) + header.header(entry, 2) * header.header(entry + 2, 2);
        // SAFETY: the caller vouches for the whole file.
        Ok(Self(unsafe { slice::from_raw_parts(start, end(32, 54).max(end(40, 58)).max(Self::HEADER)) }))
    }

    fn header(&self, offset: usize, size: usize) -> usize {
        field(self.0, offset, size).unwrap_or_default()
    }

    fn sm(&self) -> u32 {
        self.header(48, 1) as u32
    }

    /// Whether its target ends in `a`.
    fn is_exact(&self) -> bool {
        self.header(48, 4) & 0x800 != 0
    }

    /// A cubin serves its own architecture and later minor versions of it. A driver takes cubins from
    /// any toolkit of its own major version or before.
    fn check(&self, sm: u32, driver: u32) -> Result {
        if self.sm() / 10 != sm / 10 || self.sm() > sm {
            Err(Error::refusal(Code::NO_BINARY_FOR_GPU))
        } else if self.header(20, 4) as u32 / 10 > driver / 1000 {
            Err(Error::refusal(Code::INVALID_IMAGE))
        } else {
            Ok(())
        }
    }

    fn section(&self, index: usize) -> Option<&[u8]> {
        let entry = self.0.get(self.header(40, 8) + index * self.header(58, 2)..)?;
        self.0.get(field(entry, 24, 8)?..)?.get(..field(entry, 32, 8)?)
    }

    fn section_named(&self, name: &str) -> Option<&[u8]> {
        let names = self.section(self.header(62, 2))?;
        let name_of =
            |index| string(names, field(self.0, self.header(40, 8) + index * self.header(58, 2), 4)?);
        self.section((0..self.header(60, 2)).find(|&index| name_of(index) == Some(name))?)
    }

    /// `.nv.info` is a list of records: a format, an attribute, 16 bits, and for format 4 that many bytes.
    fn registers(&self) -> Option<HashMap<String, u32>> {
        const SIZED: u8 = 4;
        const REGISTER_COUNT: u8 = 0x2f;
        const SYMBOL_BYTES: usize = 24;
        let (symbols, names) = (self.section_named(".symtab")?, self.section_named(".strtab")?);
        let mut records = self.section_named(".nv.info")?;
        let mut registers = HashMap::new();
        while let [format, attribute, ..] = *records {
            if (format, attribute) == (SIZED, REGISTER_COUNT) {
                let name = string(names, field(symbols, field(records, 4, 4)? * SYMBOL_BYTES, 4)?)?;
                registers.insert(name.to_owned(), field(records, 8, 4)? as u32);
            }
            records = records.get(4 + if format == SIZED { field(records, 2, 2)? } else { 0 }..)?;
        }
        Some(registers)
    }
}

fn string(table: &[u8], offset: usize) -> Option<&str> {
    CStr::from_bytes_until_nul(table.get(offset..)?).ok()?.to_str().ok()
}
