//! What every report says first: what was measured, and on what.

use std::collections::BTreeMap;
use std::fmt;

use everyarch_backend_api::{DType, DeviceInfo, Encoding, Form, KvFormat, Program};
use everyarch_engine::EngineInfo;
use everyarch_engine::cost::is_emulated;
use serde::Serialize;

/// The version of the JSON reports, which changes only when a field changes its meaning.
pub(crate) const FORMAT_VERSION: u32 = 1;

#[derive(Debug, Serialize)]
pub(crate) struct Setup {
    version: u32,
    everyarch: &'static str,
    model: String,
    dtype: String,
    device: Device,
    #[serde(flatten)]
    model_settings: ModelSettings,
    kernel_form: &'static str,
    warning: Option<&'static str>,
}

#[derive(Debug, Serialize)]
struct Device {
    backend: &'static str,
    name: String,
    detail: String,
    emulated: bool,
}

/// How the model is quantised and split.
#[derive(Debug, Serialize)]
pub(crate) struct ModelSettings {
    pub(crate) quantization: Option<String>,
    kv_cache_dtype: &'static str,
    pub(crate) tensor_parallel_size: usize,
    collectives: Option<String>,
}

impl ModelSettings {
    pub(crate) fn new(
        quantization: Option<String>,
        cache: KvFormat,
        ranks: usize,
        collectives: Option<String>,
    ) -> Self {
        let kv_cache_dtype = if cache == KvFormat::Int8 { "int8" } else { "auto" };
        Self { quantization, kv_cache_dtype, tensor_parallel_size: ranks, collectives }
    }

    pub(crate) fn in_engine(info: &EngineInfo) -> Self {
        Self::new(info.quantization.clone(), info.kv_format, info.ranks, info.collectives.clone())
    }

    /// What is quantised, as clauses that follow the model's dtype.
    pub(crate) fn formats(&self) -> String {
        let weights =
            self.quantization.as_ref().map_or(String::new(), |packing| format!(", {packing} weights"));
        weights + if self.kv_cache_dtype == "int8" { ", int8 KV cache" } else { "" }
    }

    /// The quantised form with the most elements stands for all.
    pub(crate) fn of(program: &Program, collectives: Option<String>) -> Self {
        let mut elements = BTreeMap::<String, usize>::new();
        for (_, weight) in program.weights() {
            let name = weight.encoding().and_then(|encoding| match encoding {
                Encoding::Integer(packing) => Some(format!("int{} g{}", packing.bits, packing.group)),
                other => other.name(),
            });
            if let Some(name) = name {
                *elements.entry(name).or_default() += weight.rows * weight.columns;
            }
        }
        let quantization = elements.into_iter().max_by_key(|form| form.1).map(|form| form.0);
        let cache = program.kv_groups().first().map_or(KvFormat::Model, |group| group.format);
        Self::new(quantization, cache, program.rank().count, collectives)
    }
}

impl Setup {
    pub(crate) fn new(
        model: &str,
        device: &DeviceInfo,
        dtype: DType,
        form: Form,
        model_settings: ModelSettings,
    ) -> Self {
        let DeviceInfo { backend, name, detail, .. } = device.clone();
        let emulated = is_emulated(device);
        Self {
            version: FORMAT_VERSION,
            everyarch: env!("CARGO_PKG_VERSION"),
            model: model.into(),
            dtype: dtype.to_string(),
            device: Device { backend, name, detail, emulated },
            model_settings,
            kernel_form: if form == Form::Tuned { "tuned" } else { "plain" },
            warning: emulated.then_some("the device is emulated: these times are not any card's speed"),
        }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, dtype, device: Device { backend, name, detail, .. }, kernel_form, .. } = self;
        let ModelSettings { tensor_parallel_size, collectives, .. } = &self.model_settings;
        let formats = self.model_settings.formats();
        writeln!(f, "{model} in {dtype}{formats}, on {name} ({backend}, {detail}), {kernel_form} kernels")?;
        if let Some(collectives) = collectives {
            writeln!(f, "{tensor_parallel_size} ranks: {collectives}")?;
        }
        self.warning.map_or(Ok(()), |warning| writeln!(f, "WARNING: {warning}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_emulated_device_is_said_not_to_show_speed() {
        let text = |name: &str| {
            let device = DeviceInfo {
                backend: "cuda",
                name: name.into(),
                detail: String::new(),
                dtypes: &[],
                capabilities: everyarch_backend_api::Capabilities::NATIVE_GPU,
            };
            Setup::new(
                "model",
                &device,
                DType::F16,
                Form::Tuned,
                ModelSettings::new(None, KvFormat::Model, 1, None),
            )
            .to_string()
        };
        assert!(text("NVIDIA L20 (emulated)").contains("not any card's speed"));
        assert!(!text("NVIDIA L20").contains("WARNING"));
    }
}
