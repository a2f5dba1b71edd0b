//! The contract between the engine and a device: what a model asks for ([`Program`]), what one
//! iteration carries ([`Step`]), and what a device must do with them ([`Backend`], [`Executor`]).
//!
//! This crate never knows a device, a model family or a request. Shapes, steps and the order of calls are
//! validated here, once, so that backends can trust them.

mod activation;
mod backend;
pub mod blocks;
mod builder;
mod cache;
pub mod conformance;
mod cost;
mod device;
mod error;
mod executor;
mod launch_plan;
mod liveness;
mod masks;
pub mod ops;
mod program;
mod ranks;
mod reference;
mod results;
mod rope;
mod runner;
pub mod sampling;
mod step;
mod units;
pub mod w8a8;
mod weights;

pub use activation::Activation;
pub use backend::{Backend, Footprint, Form, Limits, Settings, Shard};
pub use builder::{ProgramBuilder, Residual};
pub use cache::{
    BLOCK_TOKENS, BlockId, BlockTable, BlockTables, Cache, CacheId, CacheKind, CachePart, KvFormat, KvGroup,
    KvGroupId, KvLayer, PagePlace, PoolLayout, StateGroup, StateLayer, TableSpan,
};
pub use cost::{Cost, Work};
pub use device::{Capabilities, DeviceClass, DeviceInfo, Found, Memory, Peaks, PlannedCards};
pub use error::{Error, ErrorKind, Result};
pub use executor::{Buffers, Executor, KernelUse};
pub use launch_plan::{LaunchPlan, Launches};
pub use masks::Masks;
pub use ops::{Op, OpKind};
pub use program::{BufferId, NO_COLUMN, OrderId, Precision, Program, Rank, Rows, Shape, Value};
pub use ranks::join_ranks;
pub use results::{MAX_TOP_LOGPROBS, Sampled, StepResult};
pub use rope::{LongRope, QueryGrowth, Rope};
pub use runner::{Probe, Runner, STEPS_IN_FLIGHT};
pub use step::{Bias, Choice, LAST_SAMPLED, MAX_BIASES, Output, Restore, Sequence, SlotId, Step, TokenId};
pub use units::{Bytes, DType};
pub use weights::{
    Encoding, GROUP_ALIGNMENT, Packing, QuantisedRows, Weight, WeightId, WeightKind, WeightReader, Weights,
};
