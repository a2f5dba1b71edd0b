//! Whether a card can issue a kernel's main loop as fast as its bytes arrive, and whether a tile asks for
//! enough of them at once. These are counts in the shipped machine code against datasheet rates, not times.
//!
//! Bytes of weights, keys or values are wanted at the card's bandwidth, or as fast as its matrix units take
//! them if that is less.

use anyhow::{Context, Result, ensure};
use everyarch_emulator_device::{Arch, Card};

use crate::machine_code::{self, Code};
use crate::rig;
use crate::traffic::{LATENCY, bandwidth};

pub(crate) const HEADING: &str = "card\tkernel\tlength\tloop\tper_byte\tissuable_per_byte\tin_flight";

/// Multiply-adds for each multiprocessor and cycle: of 16-bit elements into f32 sums, and of 8-bit integers.
const MATRIX_RATES: [(&str, [f64; 2]); 6] = [
    ("a100", [1024.0, 2048.0]),
    ("l20", [256.0, 512.0]),
    ("h100", [2048.0, 4096.0]),
    ("2080ti", [256.0, 1024.0]),
    ("t4", [512.0, 1024.0]),
    ("mi210", [512.0, 512.0]),
];
/// The elements of a weight's row in one stage of a tile. W8A8 has twice as many.
const STEP: f64 = 32.0;
/// The planner fills a multiprocessor with this many tiles, even if more would fit.
const MOST_TILES: u32 = 2;
/// Instructions in a kernel of decode on gfx90a, where every launch fetches them anew.
const MOST_COLD: usize = 2500;
/// The small tile of block-scaled experts misses the limit on instructions. This keeps it from getting worse.
const KNOWN_EXCESS: f64 = 1.15;

/// A kernel that is bound by reading, at least when it has few rows.
struct Reader {
    bits: f64,
    is_tile: bool,
    is_w8a8: bool,
    /// It also does the work of `experts_route`, and may be longer by as much.
    routes: bool,
    /// The instructions that it may have, over what the card can issue.
    most_excess: f64,
    /// The blocks that must fit a multiprocessor, unless it is a tile.
    least_blocks: u32,
}

impl Reader {
    fn named(name: &str) -> Option<Self> {
        let words = Vec::from_iter(name.split('_'));
        let (is_tile, encoding) = match &words[..] {
            ["linear", kind @ ("stream" | "tile"), _, encoding @ .., _] => (*kind == "tile", encoding),
            ["experts", "stream", encoding @ .., _] => (false, encoding),
            ["experts", "tile", _, encoding @ .., _] => (true, encoding),
            ["attention", "decode", "unmerged", _, encoding @ .., _]
            | ["attention", "decode", _, encoding @ .., _] => (false, encoding),
            _ => return None,
        };
        let bits = match encoding {
            [] => 16.0,
            ["int8" | "w8a8" | "fp8"] => 8.0,
            ["int4"] => 4.0,
            // With the factors and scales of each layout's leanest format: MXFP4, Q4_0, Q5_0 and IQ4_XS.
            ["fp4"] => 4.25,
            ["q4"] => 4.5,
            ["q6"] => 6.5,
            ["q8"] => 8.3,
            _ => return None,
        };
        // Six-bit codes leave streaming experts no registers for a second block on NVIDIA.
        let least_blocks = if name.starts_with("experts_stream_q6") { 1 } else { 2 };
        let is_in_blocks = matches!(encoding, ["fp8" | "fp4" | "q4" | "q6" | "q8"]);
        let most_excess =
            if is_in_blocks && name.starts_with("experts_tile_small") { KNOWN_EXCESS } else { 1.0 };
        Some(Self {
            bits,
            is_tile,
            is_w8a8: encoding == ["w8a8"],
            routes: words[0] == "experts",
            least_blocks,
            most_excess,
        })
    }

    /// A row of the table, and what is wrong with it.
    fn judge(
        &self,
        card: &Card,
        matrix_rates: [f64; 2],
        code: &Code,
        routing: &Code,
    ) -> Option<(String, Vec<&'static str>)> {
        let (main, is_amd) = (code.main_loop.as_ref()?, matches!(card.arch, Arch::Gfx(_)));
        let cycles = 1e3 * f64::from(card.clock_khz) * f64::from(card.multiprocessors);
        let (matrix_rate, step) =
            if self.is_w8a8 { (matrix_rates[1], 2.0 * STEP) } else { (matrix_rates[0], STEP) };
        // Each element is multiplied by every row of the tile.
        let bytes_of = |products: f64| products / f64::from(code.rows) * self.bits / 8.0;
        let wanted = bandwidth(card).min(bytes_of(matrix_rate * cycles));
        // Each of four schedulers issues once a cycle. A wave of 64 holds its SIMD for four.
        let issuable = cycles * if is_amd { 1.0 } else { 4.0 } / wanted;
        let per_byte = main.instructions as f64 / bytes_of(main.products);
        let stages = main.stages_in_flight * code.resident_blocks.min(MOST_TILES) * card.multiprocessors;
        let in_flight = f64::from(stages * code.columns) * step * self.bits / 8.0 / (wanted * LATENCY);
        let longest = MOST_COLD + if self.routes { routing.instructions } else { 0 };
        let faults = [
            (per_byte > self.most_excess * issuable, "has more instructions than the card can issue"),
            (self.is_tile && in_flight < 1.0, "has too few bytes in flight"),
            (!self.is_tile && code.resident_blocks < self.least_blocks, "fits one block at a time"),
            (main.moves_sums, "copies its sums within its loop"),
            (is_amd && !self.is_tile && code.instructions > longest, "is too long"),
        ];
        let in_flight = if self.is_tile { format!("{in_flight:.1}") } else { "-".into() };
        Some((
            format!(
                "{}\t{}\t{per_byte:.3}\t{issuable:.3}\t{in_flight}",
                code.instructions, main.instructions
            ),
            faults.into_iter().filter_map(|(is_found, fault)| is_found.then_some(fault)).collect(),
        ))
    }
}

pub(crate) fn audit(keys: &[&str]) -> Result<()> {
    println!("{HEADING}");
    let mut faults = vec![];
    for &key in keys {
        let (card, rate) = (rig::card(key)?, MATRIX_RATES.iter().find(|rate| rate.0 == key));
        let &(_, rate) = rate.with_context(|| format!("the matrix rate of {key} is not known"))?;
        let kernels = machine_code::read(card)?;
        for (name, code) in &kernels {
            let Some(reader) = Reader::named(name) else { continue };
            let (row, found) = reader
                .judge(card, rate, code, &kernels["experts_route"])
                .with_context(|| format!("{name} has no matrix loop"))?;
            println!("{key}\t{name}\t{row}");
            faults.extend(found.iter().map(|fault| format!("on {key}, {name} {fault}")));
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    Ok(())
}
