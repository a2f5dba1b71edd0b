//! The ops. Activations are dense, row-major f32 at every precision; a product may round
//! them to 16 bits as it reads them, in a 16-bit program. Where products are in bf16, an op may
//! [hand them over](handover) so rounded.

/// Repeats a block for each index below a constant. As a loop it might be kept, with its shifts as
/// variables and its sums in memory.
macro_rules! unrolled {
    ($step:ident in $steps:expr, $body:block) => {
        unrolled!($step in $steps, $body, 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    ($step:ident in $steps:expr, $body:block, $($index:literal)*) => {
        $(if const { $index < $steps } {
            let $step: usize = $index;
            $body
        })*
    };
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx_linear;
pub(crate) mod attention;
mod epilogue;
pub(crate) mod handover;
pub(crate) mod kv_cache;
pub(crate) mod linear;
pub(crate) mod plain;
pub(crate) mod quantised_linear;
pub(crate) mod rows;
pub(crate) mod sample;
mod tile;
