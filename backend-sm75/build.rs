//! Embeds the kernel images.

fn main() {
    everyarch_kernels::embed(&[everyarch_kernels::Target::SM75]);
}
