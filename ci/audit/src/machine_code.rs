//! What the shipped machine code of a kernel does, from its disassembly and its manifest.

mod main_loop;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use everyarch_emulator_device::{Arch, Card};
use serde::Deserialize;

use self::main_loop::MainLoop;
use crate::rig::in_repository;

/// How the names of the sources with tuned kernels start.
const OPS: [&str; 4] = ["linear", "experts", "attention", "delta_rule"];

/// One vendor's tool and mnemonics.
struct Dialect {
    disassembler: &'static [&'static str],
    /// What comes before and after a kernel's name, at the start of a line.
    label: [&'static str; 2],
    matrix: &'static [&'static str],
    /// The multiply-adds of each matrix instruction.
    products: &'static [(&'static str, f64)],
    /// Marks an instruction, and one that takes a matrix instruction's turn to be issued.
    instruction: &'static str,
    issued: &'static str,
    /// Marks an access to any memory.
    memory: [&'static str; 2],
    /// Which of the lines a line branches to.
    target: fn(&[&str], &str) -> Option<usize>,
    /// A load of 16 bytes from global memory has both.
    wide_load: [&'static str; 2],
    /// Marks a load of bytes that are read once.
    streaming: &'static str,
    /// These end a run of loads: they need what was loaded.
    waits: &'static [&'static str],
    spills: &'static [&'static str],
    lanes: u32,
    /// 32-bit registers in a multiprocessor.
    registers: u32,
    /// Shared memory that the driver keeps for each block.
    reserved_bytes: u32,
}

const NVIDIA: Dialect = Dialect {
    disassembler: &["nvdisasm", "--print-code"],
    label: [".text.", ":"],
    matrix: &["HMMA", "IMMA"],
    products: &[("HMMA.16816", 2048.0), ("HMMA.1688", 1024.0), ("IMMA.16832", 4096.0), ("IMMA.8816", 1024.0)],
    instruction: ";",
    issued: ";",
    memory: [" LD", " ST"],
    target: main_loop::labelled_target,
    wide_load: ["LDG", ".128"],
    streaming: ".NA",
    waits: &["HMMA", "IMMA", "BAR.SYNC", "STS.128"],
    spills: &[" STL", " LDL"],
    lanes: 32,
    registers: 65_536,
    reserved_bytes: 1024,
};

const AMD: Dialect = Dialect {
    disassembler: &["llvm-objdump-19", "--disassemble", "--no-leading-addr"],
    label: ["<", ">:"],
    matrix: &["v_mfma"],
    products: &[("v_mfma_f32_16x16x16", 4096.0), ("v_mfma_i32_16x16x16", 4096.0)],
    instruction: "// ",
    // Scalar and memory instructions of other waves issue in the same cycle.
    issued: "\tv_",
    memory: ["global_", "ds_"],
    target: main_loop::relative_target,
    wide_load: ["global_load", "dwordx4"],
    streaming: " slc",
    waits: &["v_mfma", "vmcnt(0)", "ds_write"],
    spills: &["scratch_", "buffer_store", "v_writelane"],
    lanes: 64,
    registers: 4 * 512 * 64,
    reserved_bytes: 0,
};

#[derive(Deserialize)]
struct ManifestOp {
    kernels: BTreeMap<String, ManifestKernel>,
}

#[derive(Deserialize)]
struct ManifestKernel {
    threads: u32,
    shared_bytes: u32,
    registers: u32,
    rows: u32,
    columns: u32,
}

/// One kernel on one card.
pub(crate) struct Code {
    pub(crate) warps_per_block: u32,
    /// The blocks that a multiprocessor holds at once.
    pub(crate) resident_blocks: u32,
    /// Bytes of weights, keys or values that a warp asks for before it waits for any.
    pub(crate) run_bytes: u32,
    pub(crate) spill_instructions: usize,
    pub(crate) instructions: usize,
    pub(crate) main_loop: Option<MainLoop>,
    /// Of its tile.
    pub(crate) rows: u32,
    pub(crate) columns: u32,
}

impl Dialect {
    fn multiplies(&self, line: &str) -> bool {
        self.matrix.iter().any(|mark| line.contains(mark))
    }

    fn code(&self, card: &Card, name: &str, launch: &ManifestKernel, lines: &[&str]) -> Code {
        let has = |line: &str, marks: &[&str]| marks.iter().any(|mark| line.contains(mark));
        // A product's weights are its streaming loads. Attention loads only the cache between its first and last
        // matrix instructions. The recurrent delta rule has none.
        let is_product = name.starts_with("linear") || name.starts_with("experts");
        let matrices =
            || lines.iter().enumerate().filter(|(_, line)| self.multiplies(line)).map(|(at, _)| at);
        let main = if is_product {
            lines
        } else {
            &lines[matrices().min().unwrap_or(0)..matrices().max().unwrap_or(lines.len())]
        };
        let counts = |line: &&&str| {
            self.wide_load.iter().all(|mark| line.contains(mark))
                && (!is_product || line.contains(self.streaming))
        };
        let runs =
            main.split(|line| has(line, self.waits)).map(|run| run.iter().filter(counts).count() as u32);
        let limits = [
            card.blocks_per_multiprocessor,
            card.threads_per_multiprocessor / launch.threads,
            // A warp takes its registers from one of four files.
            self.registers / 4 / (launch.registers.next_multiple_of(8) * self.lanes) * 4 * self.lanes
                / launch.threads,
            card.shared_per_multiprocessor / (launch.shared_bytes + self.reserved_bytes).max(1),
        ];
        Code {
            warps_per_block: launch.threads / self.lanes,
            resident_blocks: limits.into_iter().fold(u32::MAX, u32::min),
            run_bytes: runs.max().unwrap_or(0) * 16 * self.lanes,
            spill_instructions: lines.iter().filter(|line| has(line, self.spills)).count(),
            instructions: lines.iter().filter(|line| line.contains(self.instruction)).count(),
            main_loop: MainLoop::find(self, lines, name),
            rows: launch.rows,
            columns: launch.columns,
        }
    }

    fn disassemble(&self, image: &[u8]) -> Result<String> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, image)?;
        let program = self.disassembler[0];
        let output = Command::new(program).args(&self.disassembler[1..]).arg(file.path()).output();
        let output = output.with_context(|| {
            format!("cannot run {program}, which ci/setup puts in target/tools/bin or installs")
        })?;
        ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }
}

/// Every kernel of the [`OPS`], by name.
pub(crate) fn read(card: &Card) -> Result<BTreeMap<String, Code>> {
    let (backend, suffix, dialect) = match card.arch {
        Arch::Gfx(_) => ("rocm", "gfx90a.hsaco", AMD),
        Arch::Sm(..80) => ("sm75", "sm_75.cubin", NVIDIA),
        Arch::Sm(..90) => ("cuda", "sm_80.cubin", NVIDIA),
        Arch::Sm(_) => ("cuda", "sm_90.cubin", NVIDIA),
    };
    let folder = in_repository(&format!("backend-{backend}/images"));
    let mut kernels = BTreeMap::new();
    for entry in fs::read_dir(&folder)? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        let is_tuned = |source: &&str| OPS.iter().any(|op| source.starts_with(op));
        let Some(op) = file.strip_suffix(".json").filter(is_tuned) else { continue };
        let manifest: ManifestOp = serde_json::from_slice(&fs::read(folder.join(&file))?)?;
        let image = miniz_oxide::inflate::decompress_to_vec_zlib(&fs::read(
            folder.join(format!("{op}.{suffix}.zz")),
        )?);
        let listing =
            dialect.disassemble(&image.map_err(|error| anyhow!("the image of {op} is damaged: {error}"))?)?;
        let lines: Vec<_> = listing.lines().collect();
        let [before, after] = dialect.label;
        for section in lines.chunk_by(|_, line| !line.starts_with(before)) {
            let name = section[0].strip_prefix(before).and_then(|rest| rest.strip_suffix(after));
            if let Some((name, launch)) = name.and_then(|name| manifest.kernels.get_key_value(name)) {
                kernels.insert(name.clone(), dialect.code(card, name, launch, section));
            }
        }
        let missing = manifest.kernels.keys().find(|name| !kernels.contains_key(*name));
        ensure!(missing.is_none(), "the disassembly of {op} lacks {missing:?}");
    }
    Ok(kernels)
}
