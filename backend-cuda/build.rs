//! Embeds the kernel images.

use everyarch_kernels::Target;

fn main() {
    everyarch_kernels::embed(&[Target::CUDA, Target::HOPPER]);
}
