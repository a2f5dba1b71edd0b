//! The architectures that kernels are built for, and the sources of each image.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::{Result, at};

/// The name of every target's `.cu` files, each of which becomes one image for each of its machines.
pub fn sources() -> Result<Vec<String>> {
    let all = Target::ALL.iter().map(Target::sources).collect::<Result<Vec<_>>>()?;
    Ok(BTreeSet::from_iter(all.concat()).into_iter().collect())
}

/// The names in a folder that end with `suffix`, sorted and without it.
pub(crate) fn stems(folder: &Path, suffix: &str) -> Result<Vec<String>> {
    let mut stems = vec![];
    for entry in at(folder, fs::read_dir(folder))? {
        stems.extend(at(folder, entry)?.file_name().to_string_lossy().strip_suffix(suffix).map(String::from));
    }
    stems.sort();
    Ok(stems)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vendor {
    Nvidia,
    Amd,
}

/// One header of `arch/`, and the backend crate that carries what is built over it.
#[derive(Debug)]
pub struct Target {
    /// The folder of its sources, relative to [`root`].
    ops: &'static str,
    /// The folder of its images, relative to the repository.
    images: &'static str,
    pub(crate) vendor: Vendor,
    /// The machine code to make. The first names the header, and the PTX's level on NVIDIA.
    pub(crate) machines: &'static [&'static str],
    /// The most shared memory that a block can have on the smallest card that it serves.
    pub(crate) shared_limit: u32,
}

impl Target {
    /// Ampere, Ada and Hopper, with PTX for newer cards. sm_86 and sm_89 set the limit.
    pub const CUDA: Self = Self {
        ops: "ops",
        images: "backend-cuda/images",
        vendor: Vendor::Nvidia,
        machines: &["sm_80", "sm_90"],
        shared_limit: 99 * 1024,
    };
    /// The kernels that Hopper has beside those of [`Self::CUDA`].
    pub const HOPPER: Self = Self {
        ops: "ops/sm_90a",
        images: "backend-cuda/images-sm_90a",
        vendor: Vendor::Nvidia,
        machines: &["sm_90a"],
        shared_limit: 227 * 1024,
    };
    /// Turing.
    pub const SM75: Self = Self {
        ops: "ops",
        images: "backend-sm75/images",
        vendor: Vendor::Nvidia,
        machines: &["sm_75"],
        shared_limit: 64 * 1024,
    };
    /// AMD's CDNA 2.
    pub const ROCM: Self = Self {
        ops: "ops",
        images: "backend-rocm/images",
        vendor: Vendor::Amd,
        machines: &["gfx90a"],
        shared_limit: 64 * 1024,
    };
    /// Every target.
    pub const ALL: [Self; 4] = [Self::CUDA, Self::HOPPER, Self::SM75, Self::ROCM];

    /// The name of its header in `arch/`.
    pub fn name(&self) -> &'static str {
        self.machines[0]
    }

    /// Where its images are committed.
    pub(crate) fn images(&self) -> PathBuf {
        root().with_file_name(self.images)
    }

    pub(crate) fn sources(&self) -> Result<Vec<String>> {
        stems(&root().join(self.ops), ".cu")
    }

    /// A source's file, relative to [`root`].
    pub(crate) fn file_of(&self, source: &str) -> PathBuf {
        format!("{}/{source}.cu", self.ops).into()
    }

    /// If it uses instructions that later cards lack: the one kind of card that it serves. No driver can use its PTX.
    pub(crate) fn only_card(&self) -> Option<&'static str> {
        self.name().strip_suffix('a').filter(|_| self.vendor == Vendor::Nvidia)
    }

    /// Each image of a source: what the host calls its kind, and its file's name before compression.
    pub(crate) fn files(&self, source: &str) -> Vec<(&'static str, String)> {
        let code = |extension| {
            self.machines.iter().map(move |&machine| (machine, format!("{source}.{machine}.{extension}")))
        };
        match self.vendor {
            Vendor::Nvidia => code("cubin").chain([("ptx", format!("{source}.ptx"))]).collect(),
            Vendor::Amd => code("hsaco").collect(),
        }
    }

    /// clang's arguments, relative to [`root`], short of the input and the output.
    pub(crate) fn arguments(&self) -> Vec<String> {
        // A loop that stays rolled against a pragma is no error by itself: one that matters leaves an
        // array in memory, which the audit refuses.
        let common = "-std=c++20 -O3 -Wall -Wextra -Werror -Wno-pass-failed -ffp-contract=off \
                      -fno-strict-aliasing --cuda-device-only -fuse-cuid=none";
        let name = self.name();
        // PTX 7.8 and code object v4 are what driver 535 and ROCm 5.7 accept. wgmma came with PTX 8.0, which
        // any driver for CUDA 12 has.
        let ptx = if self.only_card().is_some() { 80 } else { 78 };
        let vendor = match self.vendor {
            Vendor::Nvidia => format!(
                "-x cuda --cuda-gpu-arch={name} -nocudainc -nocudalib --cuda-feature=+ptx{ptx} -Wno-unknown-cuda-version"
            ),
            Vendor::Amd => format!(
                "-x hip --offload-arch={name} -nogpuinc -nogpulib -mcode-object-version=4 --no-gpu-bundle-output"
            ),
        };
        format!("{common} {vendor} -include arch/{name}.h").split_whitespace().map(Into::into).collect()
    }

    /// The hash of everything that decides a source's images, short of the compilers.
    pub(crate) fn source_hash(&self, source: &Path) -> Result<String> {
        let files = included_files([root().join(format!("arch/{}.h", self.name())), root().join(source)])?;
        let mut hash = Sha256::new();
        hash.update(self.arguments().join(" ") + &self.machines.join(" "));
        for file in files {
            // By line, so that a checkout with CRLF endings has the same hash.
            for line in at(&file, fs::read_to_string(&file))?.lines() {
                hash.update(line);
                hash.update("\n");
            }
        }
        Ok(hex(&hash.finalize()))
    }
}

/// The folder that holds `arch/` and `ops/`.
pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Some files and all that they include, each once and after what it includes.
pub(crate) fn included_files(files: impl IntoIterator<Item = PathBuf>) -> Result<Vec<PathBuf>> {
    fn visit(file: &Path, seen: &mut Vec<PathBuf>, ordered: &mut Vec<PathBuf>) -> Result<()> {
        let file = at(file, file.canonicalize())?;
        if !seen.contains(&file) {
            seen.push(file.clone());
            for line in at(&file, fs::read_to_string(&file))?.lines() {
                if let Some(name) = line.strip_prefix("#include \"").and_then(|rest| rest.split('"').next()) {
                    visit(&file.with_file_name(name), seen, ordered)?;
                }
            }
            ordered.push(file);
        }
        Ok(())
    }
    let (mut seen, mut ordered) = (vec![], vec![]);
    files.into_iter().try_for_each(|file| visit(&file, &mut seen, &mut ordered))?;
    Ok(ordered)
}
