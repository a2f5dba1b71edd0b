//! The parts that families are built from, and all else that a family's file needs.
//!
//! Every block splits itself over the ranks and takes quantised weights, so a family knows of neither.

mod attention;
mod decoder;
mod delta_net;
mod experts;
mod mlp;
mod per_layer;

pub(super) use everyarch_backend_api::Result;
pub(super) use serde_json::{Value as Json, json};

pub(super) use self::attention::{Attention, KvSource, QkNorm};
pub(super) use self::decoder::{Block, Decoder, Layer, Style};
pub(super) use self::delta_net::DeltaNet;
pub(super) use self::experts::Experts;
pub(super) use self::mlp::Mlp;
pub(super) use super::config::Config;
pub(super) use super::family::Family;
pub(super) use super::loader::Loader;
pub(super) use super::rope::RopeOptions;
