//! Parsers of flags' values. Each error says what to give.

use std::time::Duration;

use everyarch_engine::{DType, KvFormat, Quantization};
use serde_json::{Map, Value};

/// Far more than a host has cards, and few enough that a typing mistake starts no crowd of threads.
const MAX_RANKS: usize = 64;
const MAX_SECONDS: f64 = 1e6;

/// A positive count, or none where the flag said `-1` or `auto`.
#[derive(Clone, Copy)]
pub(crate) struct Cap(pub(crate) Option<usize>);

/// As in vLLM, `k` and `m` are powers of ten, and `K` and `M` are powers of two.
pub(crate) fn cap(text: &str) -> Result<Cap, String> {
    if text == "-1" || text == "auto" {
        return Ok(Cap(None));
    }
    let units = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1_048_576.0)];
    let scaled = units.iter().find_map(|&(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)));
    let count = match scaled {
        Some((digits, unit)) => digits.parse::<f64>().ok().map(|number| (number * unit).round()),
        None => text.parse::<u32>().ok().map(f64::from),
    };
    match count.filter(|count| (1.0..=f64::from(u32::MAX)).contains(count)) {
        Some(count) => Ok(Cap(Some(count as usize))),
        None => Err(format!("give a whole number from 1 to {}, such as 4096 or 32k", u32::MAX)),
    }
}

pub(crate) fn ranks(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.ok_or_else(|| format!("give a whole number from 1 to {MAX_RANKS}, such as 2"))
}

pub(crate) fn quantization(text: &str) -> Result<Quantization, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "int8" => Ok(Quantization::Int8),
        "int4" => Ok(Quantization::Int4),
        "w8a8" => Ok(Quantization::W8A8),
        "gptq" | "gptq_marlin" => Ok(Quantization::Gptq),
        "awq" | "awq_marlin" => Ok(Quantization::Awq),
        "fp8" | "fp8_e4m3" | "fp8_e5m2" => Ok(Quantization::Fp8),
        "modelopt" | "modelopt_fp4" | "modelopt_fp8" | "modelopt_mixed" => Ok(Quantization::ModelOpt),
        "mxfp4" => Ok(Quantization::Mxfp4),
        "compressed-tensors" | "compressed_tensors" => Ok(Quantization::CompressedTensors),
        "gguf" => Ok(Quantization::Gguf),
        _ => {
            Err("give int8, int4, w8a8 or fp8, or the checkpoint's own method: gptq, awq, modelopt, mxfp4, \
                  compressed-tensors or gguf")
        }
    }
}

/// What `--kv-cache-dtype` named.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CacheType {
    Auto,
    /// The model must then run in it.
    Float(DType),
    Int8,
    /// Kept as int8, which is as small and needs no calibration.
    Fp8,
}

impl CacheType {
    pub(crate) fn format(self) -> KvFormat {
        match self {
            Self::Auto | Self::Float(_) => KvFormat::Model,
            Self::Int8 | Self::Fp8 => KvFormat::Int8,
        }
    }
}

pub(crate) fn cache_type(text: &str) -> Result<CacheType, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(CacheType::Auto),
        "bfloat16" | "bf16" => Ok(CacheType::Float(DType::BF16)),
        "float16" | "fp16" => Ok(CacheType::Float(DType::F16)),
        "int8" => Ok(CacheType::Int8),
        "fp8" | "fp8_e4m3" | "fp8_e5m2" => Ok(CacheType::Fp8),
        _ => Err("give auto, int8 or fp8"),
    }
}

pub(crate) fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|&share| share > 0.0 && share <= 1.0);
    share.ok_or("give a share above 0 and at most 1, such as 0.9")
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    duration(text, 1.0).ok_or_else(|| format!("give seconds, above 0 and at most {MAX_SECONDS}, such as 60"))
}

pub(crate) fn milliseconds(text: &str) -> Result<Duration, &'static str> {
    duration(text, 1e-3).ok_or("give milliseconds, above 0, such as 100")
}

fn duration(text: &str, unit: f64) -> Option<Duration> {
    let seconds = text.parse::<f64>().ok()? * unit;
    (1e-9..=MAX_SECONDS).contains(&seconds).then(|| Duration::from_secs_f64(seconds))
}

pub(crate) fn object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text)
        .map_err(|error| format!("give a JSON object, in single quotes for the shell ({error})"))
}
