//! The ops. Activations are dense, row-major f32 at every precision; a product may round
//! them to 16 bits as it reads them, in a 16-bit program.

pub(crate) mod attention;
mod epilogue;
pub(crate) mod kv_cache;
pub(crate) mod linear;
pub(crate) mod plain;
pub(crate) mod quantised_linear;
pub(crate) mod rows;
pub(crate) mod sample;
mod softmax;
mod tile;
