//! Turns a config into one [`Program`] for each rank, and names the tensors behind their weights.
//!
//! Each file of `families/` builds one family from the shared [`blocks`].

mod blocks;
mod checkpoint;
mod config;
mod family;
mod loader;
mod rope;
mod split;

/// `build.rs` declares a module for each file of `families/`, and lists them in `ALL`.
mod families {
    include!(concat!(env!("OUT_DIR"), "/families.rs"));
}

use everyarch_backend_api::{DType, KvFormat, Program, Result};

pub use self::checkpoint::Checkpoint;
use self::config::Config;
pub use self::config::ModelConfig;
use self::loader::Loader;
use crate::checkpoint::{Inventory, Recipe, Rounding};

/// One rank's program, and where a checkpoint keeps its weights.
pub(crate) struct Model {
    pub(crate) program: Program,
    /// By [`WeightId`](everyarch_backend_api::WeightId).
    recipes: Vec<Recipe>,
    /// The first module of each packed stack that has to be kept in 16 bits.
    widened: Vec<String>,
    /// The longest context that any layer's RoPE is meant for.
    context: Option<usize>,
}

/// How a model is kept on its devices.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub(crate) dtype: DType,
    pub(crate) ranks: usize,
    /// What the layers' matrices are rounded to.
    pub(crate) rounding: Option<Rounding>,
    /// Whether those that are not experts are in W8A8 instead.
    pub(crate) w8a8: bool,
    /// Whether embedding tables and the output head are rounded to 8 bits.
    pub(crate) rounds_tables: bool,
    pub(crate) kv_format: KvFormat,
}

/// The model's shards, in rank order.
fn build(config: &Config, inventory: &dyn Inventory, placement: Placement) -> Result<Vec<Model>> {
    config.shape.check_ranks(placement.ranks)?;
    (0..placement.ranks).map(|rank| shard(config, inventory, placement, rank)).collect()
}

fn shard(config: &Config, inventory: &dyn Inventory, placement: Placement, rank: usize) -> Result<Model> {
    let load = Loader::new(config, inventory, placement, rank);
    (config.family.build)(config, &load)?;
    load.finish()
}
