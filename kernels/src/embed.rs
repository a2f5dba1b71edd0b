//! The build scripts of the GPU backends.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use crate::abi::Abi;
use crate::compile::build;
use crate::manifest::{Kernel, Manifest, REFRESH};
use crate::target::root;
use crate::{Error, Result, Target, at};

/// Writes `$OUT_DIR/images.rs`: an expression of type `&[Images]` with some targets' images and kernels.
/// A source whose committed images are stale is compiled, or the build stops and says what to install.
pub fn embed(targets: &[Target]) {
    for target in targets {
        println!("cargo::rerun-if-changed={}", target.images().display());
    }
    generate("images.rs", |out| {
        let entries = targets.iter().map(|target| entries(target, out)).collect::<Result<String>>()?;
        Ok(format!("&[\n{entries}]\n"))
    });
}

/// Writes `$OUT_DIR/abi.rs`: Rust's side of all that the kernels' sources export.
pub fn export_abi() {
    generate("abi.rs", |_| Ok(Abi::whole()?.rust));
}

/// `text` is given the folder of the build's own files.
fn generate(name: &str, text: impl FnOnce(&Path) -> Result<String>) {
    for folder in ["arch", "ops"] {
        println!("cargo::rerun-if-changed={}", root().join(folder).display());
    }
    let out = std::env::var_os("OUT_DIR").map(PathBuf::from).ok_or(Error("OUT_DIR is not set".into()));
    if let Err(error) = out.and_then(|out| at(&out, fs::write(out.join(name), text(&out)?))) {
        for line in error.to_string().lines() {
            println!("cargo::error={line}");
        }
    }
}

fn entries(target: &Target, out: &Path) -> Result<String> {
    let mut table = String::new();
    for source in target.sources()? {
        let (manifest, folder) = match Manifest::current(target, &source)? {
            Some(manifest) => (manifest, target.images()),
            None => {
                println!(
                    "cargo::warning=the {} images of {source} are stale: run `{REFRESH}`",
                    target.name()
                );
                (build(target, &target.file_of(&source), out)?, out.to_owned())
            }
        };
        let _ = writeln!(table, "everyarch_backend_gpu::Images {{ source: {source:?}, images: &[");
        for (kind, name) in target.files(&source) {
            let kind = match target.only_card() {
                Some(_) if kind == "ptx" => continue,
                card => card.unwrap_or(kind),
            };
            let _ = writeln!(table, "({kind:?}, include_bytes!({:?})),", folder.join(name + ".zz"));
        }
        table += "], kernels: &[\n";
        for (name, Kernel { threads, shared_bytes, rows, columns, .. }) in &manifest.kernels {
            let _ = writeln!(
                table,
                "everyarch_backend_gpu::KernelShape {{ name: {name:?}, threads: {threads}, \
                 shared_bytes: {shared_bytes}, rows: {rows}, columns: {columns} }},"
            );
        }
        table += "] },\n";
    }
    Ok(table)
}
