//! How a checkpoint says that it is quantised.

mod compressed_tensors;
mod gptq;
mod model_opt;
mod modules;
mod schemes;

use std::fmt;
use std::path::Path;

use everyarch_backend_api::Result;

pub(super) use self::gptq::{Method, PackedFormat};
pub(super) use self::schemes::{Scheme, Schemes};
use super::source::{AWQ_CONFIG, MODEL_OPT_CONFIG, QUANTIZE_CONFIG};
use super::{JsonFile, Quantization, Storage, TEXT_CONFIG};

const WAY_OUT: &str = "use an FP8, NVFP4, MXFP4, compressed-tensors, GPTQ, AWQ or GGUF checkpoint, or the \
                       16-bit one with --quantization int8";

/// A quantised checkpoint's settings. They size a model before its download. After it, the tensors tell which
/// modules are quantised.
#[derive(Clone, Debug)]
pub(crate) struct Settings(pub(super) Formats);

#[derive(Clone, Debug)]
pub(super) enum Formats {
    /// GPTQ or AWQ, which store a matrix transposed.
    Packed(PackedFormat),
    /// The rest, which store it row by row, with its scales in other tensors.
    Scaled(Schemes),
}

impl Settings {
    /// From `config.json`, and for what that leaves out from the quantiser's own file in `folder`. They are `None`
    /// if no weights are quantised.
    pub(crate) fn read(config: &JsonFile, folder: &Path) -> Result<Option<Self>> {
        let file =
            |name| Some(folder.join(name)).filter(|path| path.exists()).map(|path| JsonFile::read(&path));
        let mut places = Vec::new();
        for parent in [Some(config), config.object(TEXT_CONFIG)?.as_ref()].into_iter().flatten() {
            for key in ["quantization_config", "compression_config"] {
                places.extend(parent.object(key)?.filter(|own| !own.is_empty()));
            }
        }
        places.truncate(1);
        let method = places.first().map(|own| own.get::<String>("quant_method")).transpose()?.flatten();
        let schemes = match (method.map(|name| name.to_ascii_lowercase()).as_deref(), places.first()) {
            (Some("fp8" | "fbgemm_fp8"), Some(own)) => Schemes::fp8(own)?,
            (Some("mxfp4"), Some(own)) => Schemes::mxfp4(own),
            (Some("compressed-tensors" | "compressed_tensors"), Some(own)) => compressed_tensors::read(own)?,
            (Some(method), Some(own)) if method.starts_with("modelopt") => {
                model_opt::read(own, file(MODEL_OPT_CONFIG).transpose()?)?
            }
            (None, Some(own)) if own.has("quant_algo") || own.has("quantization") => {
                model_opt::read(own, None)?
            }
            (None, None) if let Some(own) = file(MODEL_OPT_CONFIG) => model_opt::read(&own?, None)?,
            _ => {
                for own in [QUANTIZE_CONFIG, AWQ_CONFIG].into_iter().filter_map(file) {
                    places.push(own?);
                }
                return Ok(PackedFormat::read(places)?.map(|format| Self(Formats::Packed(format))));
            }
        };
        let quantises_weights = schemes.all().next().is_some();
        Ok(quantises_weights.then_some(Self(Formats::Scaled(schemes))))
    }

    pub(crate) fn quantization(&self) -> Quantization {
        match &self.0 {
            Formats::Packed(format) => format.quantization(),
            Formats::Scaled(schemes) => schemes.quantization,
        }
    }

    /// How they lead one to expect that a module with so many `columns` is stored.
    pub(super) fn storage(&self, module: &str, columns: usize) -> Storage {
        let scheme = match &self.0 {
            Formats::Packed(format) => format.scheme(module),
            Formats::Scaled(schemes) => schemes.of(module),
        };
        scheme.map_or(Storage::Dense, |scheme| scheme.storage(columns))
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Formats::Packed(format) => format.fmt(f),
            Formats::Scaled(schemes) => schemes.fmt(f),
        }
    }
}
