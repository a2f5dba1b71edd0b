//! Declares the structs and constants that the kernels export.

fn main() {
    everyarch_kernels::export_abi();
}
