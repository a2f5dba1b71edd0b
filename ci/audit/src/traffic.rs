//! What batch-1 decode asks of one card's memory, in one rank's share of a layer of each workload, and in
//! the attention of other sizes of head. These are emulated counts with the default kernels, not times.
//!
//! A row of the table has the worst of its launches in each column. The audit fails if a figure passes its limit or
//! differs from [`RECORD`], if a kernel that it runs has a bank conflict, or if any tuned kernel spills.

mod delta_rule;
mod encodings;
mod experts;

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use everyarch_backend_api::blocks::BlockRows;
use everyarch_backend_api::ops::{Epilogue, Linear};
use everyarch_backend_api::{
    Activation, BLOCK_TOKENS, Backend, CacheKind, DType, Encoding, KvFormat, KvGroup, Op, Packing, Precision,
    Probe, Program, ProgramBuilder, QuantisedRows, Rope, Rows, Settings, Weight, WeightId, WeightReader,
    Weights,
};
use everyarch_emulator_device::Card;
use everyarch_engine::EngineOptions;
use serde_json::Value;

use crate::machine_code::{self, Code};
use crate::rig::{self, in_repository};
use crate::trace::{Launch, Reads, take_launches};

pub(crate) const CARDS: [&str; 6] = ["a100", "l20", "h100", "2080ti", "t4", "mi210"];
pub(crate) const HEADING: &str =
    "card\tworkload\tweights_read\tkv_read\tint8_kv_read\tsectors_used\twide_loads\tblocks_per_sm\tin_flight";
/// What `everyarch-audit traffic` printed when the kernels last changed.
const RECORD: &str = "ci/audit/traffic.tsv";

/// Each workload's mean context while it decodes.
const CONTEXTS: [(&str, usize); 5] =
    [("l20", 1049), ("a100-pair", 6740), ("mi210", 528), ("a100", 450), ("2080ti", 400)];
/// Query heads, KV heads, head size, any window, and context.
type HeadShape = (usize, usize, usize, Option<usize>, usize);
/// Attention layers that no workload has. E2B's windows are left out: their 512 keys make only 16 blocks.
const OTHER_HEADS: [(&str, HeadShape); 4] = [
    ("phi-3-mini", (32, 32, 96, None, 1024)),
    ("gemma-4-31b-window", (32, 16, 256, Some(1024), 2000)),
    ("gemma-4-31b-full", (32, 4, 512, None, 4096)),
    ("gemma-4-e2b-full", (8, 1, 512, None, 32_768)),
];
/// Assumed for every card, in seconds.
pub(crate) const LATENCY: f64 = 500e-9;
/// A context repeats this many blocks, so that filling it is quick. No burst of loads spans as many.
const BLOCKS: usize = 4;

const MOST_READ: f64 = 1.05;
const LEAST_SECTOR_USE: f64 = 0.98;

/// What four adjacent lanes of gfx90a can ask for in one request.
const LINE_BYTES: f64 = 64.0;

/// In bytes a second.
pub(crate) fn bandwidth(card: &Card) -> f64 {
    2e3 * f64::from(card.memory_clock_khz) * f64::from(card.bus_bits / 8)
}

/// Weights of zero. What a kernel reads does not depend on them.
struct Blank;

impl WeightReader for Blank {
    fn read(
        &self,
        _: WeightId,
        _: Range<usize>,
        _: DType,
        out: &mut [u8],
    ) -> everyarch_backend_api::Result<()> {
        out.fill(0);
        Ok(())
    }

    fn read_quantised(
        &self,
        _: WeightId,
        _: Range<usize>,
        out: QuantisedRows<'_>,
    ) -> everyarch_backend_api::Result<()> {
        out.scales.fill(0.0);
        Ok(())
    }

    fn read_blocks(
        &self,
        _: WeightId,
        _: Range<usize>,
        out: BlockRows<'_>,
    ) -> everyarch_backend_api::Result<()> {
        out.scales.fill(0.0);
        Ok(())
    }
}

/// The bytes that a launch must read: the elements, and with them any scales and zeros.
struct Payload {
    elements: f64,
    all: f64,
}

impl Payload {
    /// For a `share` of a matrix's rows.
    fn of(weight: Weight, dtype: DType, share: f64) -> Self {
        let bits = match weight.encoding() {
            None | Some(Encoding::Dense) => 16,
            Some(Encoding::W8A8) => 8,
            Some(Encoding::Blocks(format)) => format.codes.bits(),
            Some(Encoding::Integer(packing)) => packing.bits,
        };
        let elements = share * (weight.rows * weight.columns * bits / 8) as f64;
        Self { elements, all: share * weight.stored_bytes(dtype) as f64 }
    }
}

/// One launch, or the worst of several.
#[derive(Clone, Copy)]
struct Finding {
    /// Bytes of the 32-byte sectors that were touched, over those that it must read. A sector counts once for all that
    /// a warp asks for between two matrix instructions.
    read: f64,
    /// The share of those bytes that were asked for. On gfx90a, where only adjacent lanes are sure to be
    /// coalesced, it is at most the share of the lines that those asked for.
    sector_use: f64,
    /// The share of the elements that came in 16-byte loads. Scales come in narrower ones.
    wide: f64,
    /// Of the blocks that multiplied.
    blocks_per_multiprocessor: f64,
    /// Bytes that resident warps have asked for, over the bandwidth times the latency. A warp counts for the lesser of
    /// its mean burst on the emulator and its longest run of loads in the disassembly.
    cover: f64,
    /// Whether that is enough, or else all that there is: the whole of a weight, or all the keys.
    is_covered: bool,
}

impl Finding {
    fn worse(self, other: Self) -> Self {
        Self {
            read: self.read.max(other.read),
            sector_use: self.sector_use.min(other.sector_use),
            wide: self.wide.min(other.wide),
            blocks_per_multiprocessor: self.blocks_per_multiprocessor.min(other.blocks_per_multiprocessor),
            cover: self.cover.min(other.cover),
            is_covered: self.is_covered && other.is_covered,
        }
    }

    fn last_columns(&self) -> String {
        let Self { sector_use, wide, blocks_per_multiprocessor, cover, .. } = self;
        format!(
            "{:.1}%\t{:.0}%\t{blocks_per_multiprocessor:.1}\t{cover:.1}",
            100.0 * sector_use,
            100.0 * wide
        )
    }

    fn passes(&self) -> bool {
        (1.0..=MOST_READ).contains(&self.read)
            && self.sector_use >= LEAST_SECTOR_USE
            && self.wide >= 1.0
            && self.blocks_per_multiprocessor >= 1.0
            && self.is_covered
    }
}

struct Auditor {
    card: &'static Card,
    backend: Box<dyn Backend>,
    code: BTreeMap<String, Code>,
    /// By kernel, for every one of `code` that has run.
    bank_conflicts: BTreeMap<String, u64>,
}

impl Auditor {
    /// Runs steps of (position, tokens) on a program whose input is `input`, and gives its last launch.
    fn run(
        &mut self,
        program: &Program,
        input: everyarch_backend_api::Value,
        steps: &[(usize, usize)],
    ) -> Result<Launch> {
        let most = |size: fn(&(usize, usize)) -> usize| steps.iter().map(size).fold(1, usize::max);
        let states = program.caches().iter().filter(|cache| cache.kind == CacheKind::State);
        let blocks = BLOCKS + states.map(|cache| cache.parts).sum::<usize>();
        let limits = rig::limits(most(|step| step.1), most(|step| step.0 + step.1), blocks);
        let mut runner =
            self.backend.prepare(program, Weights::Stored(&Blank), &limits, Settings::default())?;
        for &(position, tokens) in steps {
            Probe(&mut runner).write(input, &vec![1.0; tokens * program.shape(input).width])?;
            rig::step(&mut runner, &limits, position, tokens)?;
        }
        self.take_launches()?.pop().context("no kernel ran")
    }

    /// The launches since the last call, whose bank conflicts it notes.
    fn take_launches(&mut self) -> Result<Vec<Launch>> {
        let launches = take_launches()?;
        for launch in launches.iter().filter(|launch| self.code.contains_key(&launch.kernel)) {
            *self.bank_conflicts.entry(launch.kernel.clone()).or_default() += launch.bank_conflicts;
        }
        Ok(launches)
    }

    /// The payload is in the `allocations` that the launch read most from.
    fn judge(&self, mut launch: Launch, allocations: usize, payload: Payload) -> Finding {
        launch.reads.sort_by(|a, b| b.fetched.total_cmp(&a.fetched));
        let total = |field: fn(&Reads) -> f64| launch.reads[..allocations].iter().map(field).sum::<f64>();
        let (fetched, bursts) = (total(|reads| reads.fetched), total(|reads| reads.bursts));
        let (card, code) = (self.card, &self.code[&launch.kernel]);
        let blocks = launch.busy_blocks.min(card.multiprocessors * code.resident_blocks);
        let (warps, requests) = (f64::from(blocks * code.warps_per_block), bursts / allocations as f64);
        let cover =
            warps.min(requests) * (fetched / bursts).min(code.run_bytes.into()) / (bandwidth(card) * LATENCY);
        // A head's rows need not be whole lines, so only weights are held to this.
        let lines = if launch.kernel.starts_with("attention") { 0.0 } else { total(|reads| reads.lines) };
        let coalesced = total(|reads| reads.wide) / (LINE_BYTES * lines);
        Finding {
            read: fetched / payload.all,
            sector_use: (total(|reads| reads.used) / fetched).min(coalesced),
            wide: (total(|reads| reads.wide) / payload.elements).min(1.0),
            blocks_per_multiprocessor: f64::from(launch.busy_blocks) / f64::from(card.multiprocessors),
            cover,
            is_covered: cover >= 1.0 || warps >= requests,
        }
    }

    fn product(
        &mut self,
        dtype: DType,
        [rows, columns]: [usize; 2],
        encoding: Encoding,
        gated: bool,
        tokens: usize,
    ) -> Result<Finding> {
        let p = ProgramBuilder::new(dtype);
        let weight = p.encoded(rows, columns, encoding);
        let input = p.input(Rows::Tokens, columns, Precision::Model);
        let _ = p.linear_with(
            input,
            weight,
            if gated { Epilogue::gated(Activation::Silu) } else { Epilogue::NONE },
            Precision::Model,
        );
        let program = p.finish()?;
        let launch = self.run(&program, input, &[(0, tokens)])?;
        Ok(self.judge(launch, 1, Payload::of(program.weight(weight), dtype, 1.0)))
    }

    fn attention(
        &mut self,
        dtype: DType,
        mut group: KvGroup,
        format: KvFormat,
        context: usize,
    ) -> Result<Finding> {
        let (heads, size) = (2 * group.kv_heads, group.key_size);
        let keys = context.min(group.window.unwrap_or(context));
        let p = ProgramBuilder::new(dtype);
        let qkv = p.input(Rows::Tokens, (group.heads + heads) * size, Precision::Model);
        group.format = format;
        let _ = p.attention(p.rope_and_cache(qkv, p.kv_group(group).layer(0)));
        let launch = self.run(&p.finish()?, qkv, &[(0, BLOCKS * BLOCK_TOKENS), (context - 1, 1)])?;
        let (element_bytes, scale_bytes) = if format == KvFormat::Int8 { (1, 2) } else { (2, 0) };
        let elements = (keys * heads * size * element_bytes) as f64;
        Ok(self.judge(launch, 2, Payload { elements, all: elements + (keys * heads * scale_bytes) as f64 }))
    }

    fn workload(&mut self, workload: &Value, context: usize) -> Result<(String, bool)> {
        let mut config = workload["config"].clone();
        config["num_hidden_layers"] = 1.into();
        let (checkpoint, ranks) = (rig::dummy(&config)?, workload["ranks"].as_u64().context("no ranks")?);
        let dtype = checkpoint.dtype(None, &*self.backend)?;
        let program = checkpoint.programs(dtype, ranks as usize, &EngineOptions::default())?.remove(0);
        let mut products = vec![];
        for op in program.ops() {
            // The fifth is the output head.
            if let (&Op::Linear(Linear { weight, epilogue, .. }), ..4) = (op, products.len()) {
                let weight = program.weight(weight);
                products.push(self.product(
                    dtype,
                    [weight.rows, weight.columns],
                    weight.encoding().context("a product has no matrix")?,
                    epilogue.gated,
                    1,
                )?);
            }
        }
        self.row(
            workload["name"].as_str().unwrap_or_default(),
            &products,
            dtype,
            &program.kv_groups()[0],
            context,
        )
    }

    /// A row of the table for any products and a group's attention, and whether it is within the limits.
    fn row(
        &mut self,
        name: &str,
        products: &[Finding],
        dtype: DType,
        group: &KvGroup,
        context: usize,
    ) -> Result<(String, bool)> {
        let cache = self.attention(dtype, group.clone(), KvFormat::Model, context)?;
        let packed = self.attention(dtype, group.clone(), KvFormat::Int8, context)?;
        let weights = products.iter().copied().reduce(Finding::worse);
        let worst = weights.into_iter().fold(cache.worse(packed), Finding::worse);
        let row = format!(
            "{}\t{name}\t{}\t{:.3}\t{:.3}\t{}",
            self.card.key,
            weights.map_or("-".into(), |weights| format!("{:.3}", weights.read)),
            cache.read,
            packed.read,
            worst.last_columns(),
        );
        Ok((row, products.iter().chain([&cache, &packed]).all(Finding::passes)))
    }

    /// The same for two products alone.
    fn weights_row(&self, name: &str, products: [Finding; 2]) -> (String, bool) {
        let worst = products[0].worse(products[1]);
        let row = format!("{}\t{name}\t{:.3}\t-\t-\t{}", self.card.key, worst.read, worst.last_columns());
        (row, products.iter().all(Finding::passes))
    }

    /// Runs the kernels that decode does not, for their bank conflicts. The self-test before each product has
    /// all but the largest tile.
    fn run_other_products(&mut self) -> Result<()> {
        let packed = |bits| Encoding::Integer(Packing { bits, group: 128 });
        for choice in ["tile_huge/1", ""] {
            rig::set("EVERYARCH_LINEAR", choice);
            self.backend = rig::open(self.card, 1)?;
            for kind in [Encoding::Dense, packed(8), packed(4), Encoding::W8A8] {
                self.product(DType::F16, [128, 256], kind, false, 40)?;
            }
        }
        Ok(())
    }
}

pub(crate) fn audit(key: &str) -> Result<()> {
    let card = rig::card(key)?;
    let (backend, code) = (rig::open(card, 1)?, machine_code::read(card)?);
    let mut auditor = Auditor { card, backend, code, bank_conflicts: BTreeMap::new() };
    auditor.run_other_products()?;
    let workloads: Vec<Value> =
        serde_json::from_slice(&fs::read(in_repository("bench/src/workloads.json"))?)?;
    let record = fs::read_to_string(in_repository(RECORD))?;
    let mut faults = vec![];
    let mut report = |name, (row, passes): (String, bool)| {
        println!("{row}");
        if !passes {
            faults.push(format!("{name} is outside the limits"));
        } else if !record.lines().any(|line| line == row) {
            faults.push(format!("{RECORD} has other figures for {name}"));
        }
    };
    for (name, context) in CONTEXTS {
        let workload = workloads.iter().find(|workload| workload["name"] == name);
        report(
            name,
            auditor.workload(workload.with_context(|| format!("there is no workload {name}"))?, context)?,
        );
    }
    for (name, (heads, kv_heads, size, window, context)) in OTHER_HEADS {
        let mut group = KvGroup::with_head_size(1, heads, kv_heads, size, Rope::new(vec![]));
        group.window = window;
        report(name, auditor.row(name, &[], DType::F16, &group, context)?);
    }
    for (name, encoding) in encodings::ENCODINGS {
        report(name, auditor.encoding(name, encoding)?);
    }
    for (name, moe) in experts::SHAPES {
        report(name, auditor.experts(name, moe)?);
    }
    for (name, heads) in delta_rule::SHAPES {
        report(name, auditor.delta_rule(name, heads)?);
    }
    let conflicts = auditor.bank_conflicts.iter().filter(|(_, count)| **count > 0);
    faults.extend(conflicts.map(|(kernel, count)| format!("{kernel} had {count} bank conflicts")));
    let spills = auditor.code.iter().filter(|(_, code)| code.spill_instructions > 0);
    faults.extend(spills.map(|(kernel, _)| format!("{kernel} spills")));
    ensure!(faults.is_empty(), "on {key}: {}", faults.join("; "));
    Ok(())
}
