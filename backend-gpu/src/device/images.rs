//! A backend's embedded images, each of which is loaded when one of its kernels is first asked for.

use std::collections::HashMap;
use std::sync::Arc;

use everyarch_backend_api::{DType, Error, ErrorKind, Form, OpKind, Result};
use parking_lot::Mutex;

use super::{Driver, Handle, between_captures};
use crate::Card;

/// How a kernel is launched, as its source declares.
#[derive(Clone, Copy, Debug)]
pub struct KernelShape {
    /// Its symbol.
    pub name: &'static str,
    /// Threads in a block.
    pub threads: u32,
    /// Dynamic shared memory for a block.
    pub shared_bytes: u32,
    /// Rows of the output that a block covers, if it is tiled.
    pub rows: u32,
    /// Columns of the output that a block covers, or the keys in an attention tile.
    pub columns: u32,
}

/// One source file's kernels, as `everyarch_kernels::embed` lists them.
#[derive(Clone, Copy, Debug)]
pub struct Images {
    /// The file's name.
    pub source: &'static str,
    /// The same kernels for each kind of machine, zlib-compressed.
    pub images: &'static [(&'static str, &'static [u8])],
    /// What is in each image.
    pub kernels: &'static [KernelShape],
}

/// A kernel on the device. It is valid while its `Modules` live.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    /// What [`Driver::function`] gave for it.
    pub function: Handle,
    /// How it is launched.
    pub shape: KernelShape,
    /// The op that it is a form of, if that has two.
    pub(crate) role: Option<(OpKind, Form)>,
}

impl Kernel {
    /// Has its launches reported as those of one form of an op.
    pub(crate) fn serving(self, op: OpKind, form: Form) -> Self {
        Self { role: Some((op, form)), ..self }
    }

    pub(crate) fn threads(&self) -> usize {
        self.shape.threads as usize
    }

    pub(crate) fn rows(&self) -> usize {
        self.shape.rows as usize
    }

    pub(crate) fn columns(&self) -> usize {
        self.shape.columns as usize
    }
}

#[derive(Default)]
struct Loaded {
    /// By source. A driver that loads lazily may read an image at any time until its module is unloaded.
    modules: HashMap<&'static str, (Handle, Vec<u128>)>,
    functions: HashMap<&'static str, Handle>,
}

/// The images of one kind, on one card.
pub(crate) struct Modules {
    /// `None` for a card that is only described, whose kernels have shapes and cannot be launched.
    pub(crate) driver: Option<Arc<dyn Driver>>,
    sources: &'static [Images],
    kind: &'static str,
    loaded: Mutex<Loaded>,
}

impl Modules {
    pub(crate) fn new(driver: Option<Arc<dyn Driver>>, card: &Card) -> Self {
        Self { driver, sources: card.sources, kind: card.image, loaded: Mutex::default() }
    }

    fn function(&self, source: &Images, shape: KernelShape) -> Result<Handle> {
        let Some(driver) = &self.driver else { return Ok(Handle(0)) };
        let Loaded { modules, functions } = &mut *self.loaded.lock();
        if let Some(&function) = functions.get(shape.name) {
            return Ok(function);
        }
        // Loading code may synchronise the card.
        between_captures(|| {
            if !modules.contains_key(source.source) {
                modules.insert(source.source, self.load(&**driver, source)?);
            }
            // SAFETY: the module is loaded.
            let function =
                unsafe { driver.function(modules[source.source].0, shape.name, shape.shared_bytes) }?;
            Ok(*functions.entry(shape.name).or_insert(function))
        })
    }

    fn load(&self, driver: &dyn Driver, source: &Images) -> Result<(Handle, Vec<u128>)> {
        let image = (source.images.iter().find(|image| image.0 == self.kind))
            .and_then(|image| miniz_oxide::inflate::decompress_to_vec_zlib(image.1).ok())
            .ok_or_else(|| damaged(&format!("the {} image of {}", self.kind, source.source)))?;
        let mut aligned = vec![0u128; image.len() / 16 + 1];
        let bytes = &mut bytemuck::cast_slice_mut::<_, u8>(&mut aligned)[..image.len()];
        bytes.copy_from_slice(&image);
        // SAFETY: the image is aligned, has zeros after it, and is kept until the module is unloaded.
        Ok((unsafe { driver.load_module(bytes) }?, aligned))
    }

    /// The kernel `stem` for a format, or the one that serves every format. Some sources are for one kind of card.
    pub(crate) fn find(&self, stem: &str, dtype: DType) -> Result<Option<Kernel>> {
        let suffix = if dtype == DType::BF16 { "_bf16" } else { "_f16" };
        let matches = |shape: &&KernelShape| {
            shape.name.strip_prefix(stem).is_some_and(|rest| rest.is_empty() || rest == suffix)
        };
        let found = (self.sources.iter())
            .filter(|source| source.images.iter().any(|image| image.0 == self.kind))
            .find_map(|source| Some((source, *source.kernels.iter().find(matches)?)));
        found
            .map(|(source, shape)| Ok(Kernel { function: self.function(source, shape)?, shape, role: None }))
            .transpose()
    }

    pub(crate) fn get(&self, stem: &str, dtype: DType) -> Result<Kernel> {
        self.find(stem, dtype)?.ok_or_else(|| damaged(&format!("the kernel {stem} for {dtype}")))
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        let Some(driver) = &self.driver else { return };
        for &(module, _) in self.loaded.get_mut().modules.values() {
            // SAFETY: every executor holds these modules until its stream is idle.
            let _ = unsafe { driver.unload_module(module) };
        }
    }
}

fn damaged(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("this binary lacks {what}")).help("reinstall everyarch")
}
