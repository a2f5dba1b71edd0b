//! Builds one source's images, and reads what the compilers say about them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::abi::Abi;
use crate::manifest::{Kernel, Manifest};
use crate::target::{Vendor, hex, included_files, root, stems};
use crate::toolchain::{self, CLANG, PTXAS};
use crate::{Error, Result, Target, at};

type Kernels = BTreeMap<String, Kernel>;

/// Rebuilds the committed images of those of `chosen` that have changed, and returns those. It deletes the
/// images of sources that are gone.
pub fn refresh(target: &Target, chosen: &[String]) -> Result<Vec<String>> {
    let (folder, known) = (target.images(), target.sources()?);
    at(&folder, fs::create_dir_all(&folder))?;
    for name in stems(&folder, "")? {
        if !known.iter().any(|source| name.starts_with(&format!("{source}."))) {
            at(name.as_ref(), fs::remove_file(folder.join(&name)))?;
        }
    }
    let mut rebuilt = vec![];
    for source in chosen.iter().filter(|source| known.contains(source)) {
        if Manifest::current(target, source)?.is_none() {
            build(target, &target.file_of(source), &folder)?.write(&folder, source)?;
            rebuilt.push(source.clone());
        }
    }
    Ok(rebuilt)
}

/// Compiles a source's file, and leaves its compressed images in `folder`.
pub(crate) fn build(target: &Target, source: &Path, folder: &Path) -> Result<Manifest> {
    let scratch = at(&std::env::temp_dir(), tempfile::tempdir())?;
    let file = |name: &str| scratch.path().join(name).display().to_string();
    let clang = |more: &[&str]| {
        let arguments = target.arguments();
        CLANG.run(arguments.iter().map(String::as_str).chain(more.iter().copied())).map(|(stdout, _)| stdout)
    };
    let (input, stem) =
        (&*source.to_string_lossy(), source.file_stem().unwrap_or_default().to_string_lossy());
    let source_hash = target.source_hash(source)?;
    let (layout, abi) = (file("layout.cu"), Abi::of_files(included_files([root().join(source)])?)?);
    at(layout.as_ref(), fs::write(&layout, abi.assertions))?;
    let described =
        clang(&["-DDESCRIBE_LAUNCHES", "-include", input, &layout, "-S", "-emit-llvm", "-o", "-"])?;
    let mut kernels = launches(&described)?;
    let assembly = clang(&[input, "-S", "-o", "-"])?;
    match target.vendor {
        Vendor::Nvidia => {
            let ptx = file(&format!("{stem}.ptx"));
            at(ptx.as_ref(), fs::write(&ptx, &assembly))?;
            count_matrix_instructions(&assembly, ".entry ", &["mma.sync", "wgmma.mma_async"], &mut kernels);
            for machine in target.machines {
                let cubin = file(&format!("{stem}.{machine}.cubin"));
                let (_, report) = PTXAS.run(["-v", "-arch", machine, &ptx, "-o", &cubin])?;
                // As when it makes each wgmma wait for the one before, which changes no result.
                if let Some(line) = report.lines().find(|line| line.contains("Potential Performance Loss")) {
                    return Err(Error(format!("{stem}: {line}")));
                }
                read_ptxas_report(&report, &mut kernels);
            }
        }
        Vendor::Amd => {
            clang(&[input, "-o", &file(&format!("{stem}.{}.hsaco", target.name()))])?;
            count_matrix_instructions(&assembly, "; -- Begin function ", &["v_mfma"], &mut kernels);
            read_amd_metadata(&assembly, &mut kernels);
        }
    }
    if let Some((name, _)) = kernels.iter().find(|(_, kernel)| kernel.registers == 0) {
        return Err(Error(format!("the compiler's report on {stem} says nothing of {name}")));
    }

    let mut images = BTreeMap::new();
    for (_, name) in target.files(&stem) {
        let image = at(name.as_ref(), fs::read(file(&name)))?;
        let path = folder.join(format!("{name}.zz"));
        at(&path, fs::write(&path, miniz_oxide::deflate::compress_to_vec_zlib(&image, 9)))?;
        images.insert(name, hex(&Sha256::digest(&image)));
    }
    Ok(Manifest { source_hash, compilers: toolchain::versions(target)?, images, kernels })
}

/// Reads lines of LLVM IR such as `@launch_sample = ... { i32 1024, i32 8464, i32 0, i32 0, i32 0 }`.
fn launches(ir: &str) -> Result<Kernels> {
    let read = |line: &str| {
        let (name, rest) = line.split_once(' ')?;
        let fields = rest.split_once('{')?.1.split_once('}')?.0;
        let numbers: Vec<u32> = fields.split([' ', ',']).filter_map(|word| word.parse().ok()).collect();
        let [threads, shared_bytes, rows, columns, tuned] = numbers.try_into().ok()?;
        Some((
            name.to_owned(),
            Kernel { threads, shared_bytes, rows, columns, is_tuned: tuned != 0, ..Kernel::default() },
        ))
    };
    ir.lines()
        .filter_map(|line| line.strip_prefix("@launch_"))
        .map(|line| read(line).ok_or_else(|| Error(format!("cannot read the launch of {line}"))))
        .collect()
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default()
}

/// `marker` comes just before each kernel's name.
fn count_matrix_instructions(assembly: &str, marker: &str, mnemonics: &[&str], kernels: &mut Kernels) {
    for code in assembly.split(marker).skip(1) {
        let Some(kernel) = kernels.get_mut(first_word(code)) else { continue };
        kernel.matrix_instructions = mnemonics.iter().map(|name| code.matches(name).count() as u32).sum();
    }
}

fn read_ptxas_report(report: &str, kernels: &mut Kernels) {
    for section in report.split("Compiling entry function '").skip(1) {
        let Some(kernel) = kernels.get_mut(first_word(section)) else { continue };
        let before = |unit: &str| {
            let number = section.split_once(unit).and_then(|(text, _)| text.split_whitespace().last());
            number.and_then(|number| number.parse().ok()).unwrap_or(0)
        };
        kernel.registers = kernel.registers.max(before(" registers"));
        kernel.static_shared_bytes = kernel.static_shared_bytes.max(before(" bytes smem"));
        kernel.spilled_bytes =
            kernel.spilled_bytes.max(before(" bytes stack frame")).max(before(" bytes spill stores"));
    }
}

fn read_amd_metadata(assembly: &str, kernels: &mut Kernels) {
    // The keys of each kernel's entry are sorted, and this is the first.
    for entry in assembly.split("- .agpr_count:").skip(1) {
        let value =
            |key: &str| entry.split_once(&format!("\n    .{key}:")).map_or("", |(_, rest)| first_word(rest));
        let number = |key: &str| value(key).parse().unwrap_or(0);
        if let Some(kernel) = kernels.get_mut(value("name")) {
            kernel.registers = number("vgpr_count");
            kernel.static_shared_bytes = number("group_segment_fixed_size");
            kernel.spilled_bytes = number("private_segment_fixed_size")
                .max(4 * (number("vgpr_spill_count") + number("sgpr_spill_count")));
        }
    }
}
