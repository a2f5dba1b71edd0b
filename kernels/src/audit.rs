//! What CI demands of the committed images.

use std::fs;

use sha2::{Digest, Sha256};

use crate::compile::build;
use crate::manifest::{Manifest, REFRESH};
use crate::target::hex;
use crate::{Result, Target, at, toolchain};

/// The outcome of [`check`].
#[derive(Debug, Default)]
pub struct Verdict {
    /// Everything that is wrong, a line each.
    pub faults: Vec<String>,
    /// How many kernels were looked at.
    pub kernels: usize,
    /// Whether the compilers here are the recorded ones, so that rebuilt bytes could be compared.
    pub compared_bytes: bool,
}

/// Checks a target's committed images of some sources. If it `rebuilds` them, it checks those too.
pub fn check(target: &Target, sources: &[String], rebuilds: bool) -> Result<Verdict> {
    let folder = target.images();
    let mut verdict = Verdict { compared_bytes: rebuilds, ..Verdict::default() };
    let compilers = toolchain::versions(target)?;
    let scratch = at(&std::env::temp_dir(), tempfile::tempdir())?;
    for source in target.sources()?.iter().filter(|source| sources.contains(source)) {
        let Some(committed) = &Manifest::current(target, source)? else {
            verdict.faults.push(format!("the images of {source} are stale: run `{REFRESH}`"));
            continue;
        };
        for (name, hash) in &committed.images {
            let path = folder.join(format!("{name}.zz"));
            let image = miniz_oxide::inflate::decompress_to_vec_zlib(&at(&path, fs::read(&path))?);
            if !image.is_ok_and(|image| hex(&Sha256::digest(image)) == *hash) {
                verdict.faults.push(format!("{name} is not the image that the manifest describes"));
            }
        }
        verdict.kernels += committed.kernels.len();
        verdict.faults.extend(faults(target, committed));
        if !rebuilds {
            continue;
        }
        let rebuilt = build(target, &target.file_of(source), scratch.path())?;
        if committed.compilers != compilers {
            verdict.compared_bytes = false;
            verdict.faults.extend(faults(target, &rebuilt));
        } else if rebuilt != *committed {
            verdict.faults.push(format!("{source} rebuilds to other bytes with the same compilers"));
        }
    }
    Ok(verdict)
}

fn faults(target: &Target, manifest: &Manifest) -> Vec<String> {
    let mut faults = vec![];
    for (name, kernel) in &manifest.kernels {
        if kernel.spilled_bytes > 0 {
            faults.push(format!("{name} spills {} bytes a thread", kernel.spilled_bytes));
        }
        let shared = kernel.shared_bytes + kernel.static_shared_bytes;
        if shared > target.shared_limit {
            faults.push(format!(
                "{name} needs {shared} bytes of shared memory, past the limit of {}",
                target.shared_limit
            ));
        }
        match (kernel.is_tuned, kernel.matrix_instructions) {
            (true, 0) => faults.push(format!("{name} is tuned but has no matrix instruction")),
            (false, 1..) => faults.push(format!("{name} must work without matrix instructions")),
            _ => {}
        }
    }
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of these kernels breaks one rule.
    const BAD_KERNELS: &str = r#"
        template <int SHARED, int LIVE, int FORM = 0>
        struct Bad {
            static constexpr Launch LAUNCH{1024, SHARED, 0, 0, FORM};
            struct Arguments { volatile float* data; };
            DEVICE static void run(const Arguments& a) {
                float live[LIVE];
                UNROLL for (int i = 0; i < LIVE; ++i) live[i] = a.data[arch::thread()];
                UNROLL for (int i = 0; i < LIVE; ++i) a.data[arch::thread()] = live[i];
            }
        };
        KERNEL(spiller, Bad<0, 200>)
        KERNEL(hoarder, Bad<TOO_MUCH, 1>)
        KERNEL(linear_without_matrices, Bad<0, 1, TUNED>)
    "#;

    #[test]
    fn a_spill_too_much_shared_memory_and_a_missing_matrix_instruction_each_fail_on_every_target() {
        let scratch = tempfile::tempdir().unwrap();
        let source = scratch.path().join("bad.cu");
        let header = crate::target::root().join("ops/kernel.h");
        for target in &Target::ALL {
            let too_much = (target.shared_limit + 1).to_string();
            let kernels = BAD_KERNELS.replace("TOO_MUCH", &too_much);
            fs::write(&source, format!("#include \"{}\"{kernels}", header.display())).unwrap();
            let found = faults(target, &build(target, &source, scratch.path()).unwrap());
            let expected = [
                &format!("hoarder needs {too_much} bytes"),
                "linear_without_matrices is tuned but",
                "spiller spills",
            ];
            assert_eq!(found.len(), expected.len(), "{}: {found:?}", target.name());
            for (found, expected) in found.iter().zip(expected) {
                assert!(found.starts_with(expected), "{}: {found}", target.name());
            }
        }
    }
}
