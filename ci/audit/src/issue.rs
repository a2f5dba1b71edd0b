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

/// Multiply-adds of 16-bit elements into f32 sums, for each multiprocessor and cycle.
const MATRIX_RATES: [(&str, f64); 6] =
    [("a100", 1024.0), ("l20", 256.0), ("h100", 2048.0), ("2080ti", 256.0), ("t4", 512.0), ("mi210", 512.0)];
/// The elements of a weight's row in one stage of a tile.
const STEP: f64 = 32.0;
/// The planner fills a multiprocessor with this many tiles, even if more would fit.
const MOST_TILES: u32 = 2;
/// Instructions in a kernel of decode on gfx90a, where every launch fetches them anew.
const MOST_COLD: usize = 2500;

/// A kernel that is bound by reading, at least when it has few rows.
struct Reader {
    bits: f64,
    is_tile: bool,
}

impl Reader {
    fn named(name: &str) -> Option<Self> {
        let words = Vec::from_iter(name.split('_'));
        let (is_tile, encoding) = match &words[..] {
            ["linear", kind @ ("stream" | "tile"), _, encoding @ .., _] => (*kind == "tile", encoding),
            ["attention", "decode", "unmerged", _, encoding @ .., _]
            | ["attention", "decode", _, encoding @ .., _] => (false, encoding),
            _ => return None,
        };
        let bits = match encoding {
            [] => 16.0,
            ["int8"] => 8.0,
            ["int4"] => 4.0,
            _ => return None,
        };
        Some(Self { bits, is_tile })
    }

    /// A row of the table, and what is wrong with it.
    fn judge(&self, card: &Card, matrix_rate: f64, code: &Code) -> Option<(String, Vec<&'static str>)> {
        let (main, is_amd) = (code.main_loop.as_ref()?, matches!(card.arch, Arch::Gfx(_)));
        let cycles = 1e3 * f64::from(card.clock_khz) * f64::from(card.multiprocessors);
        // Each element is multiplied by every row of the tile.
        let bytes_of = |products: f64| products / f64::from(code.rows) * self.bits / 8.0;
        let wanted = bandwidth(card).min(bytes_of(matrix_rate * cycles));
        // Each of four schedulers issues once a cycle. A wave of 64 holds its SIMD for four.
        let issuable = cycles * if is_amd { 1.0 } else { 4.0 } / wanted;
        let per_byte = main.instructions as f64 / bytes_of(main.products);
        let stages = main.stages_in_flight * code.resident_blocks.min(MOST_TILES) * card.multiprocessors;
        let in_flight = f64::from(stages * code.columns) * STEP * self.bits / 8.0 / (wanted * LATENCY);
        let faults = [
            (per_byte > issuable, "has more instructions than the card can issue"),
            (self.is_tile && in_flight < 1.0, "has too few bytes in flight"),
            (!self.is_tile && code.resident_blocks < 2, "fits one block at a time"),
            (main.moves_sums, "copies its sums within its loop"),
            (is_amd && !self.is_tile && code.instructions > MOST_COLD, "is too long"),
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
        for (name, code) in machine_code::read(card)? {
            let Some(reader) = Reader::named(&name) else { continue };
            let (row, found) =
                reader.judge(card, rate, &code).with_context(|| format!("{name} has no matrix loop"))?;
            println!("{key}\t{name}\t{row}");
            faults.extend(found.iter().map(|fault| format!("on {key}, {name} {fault}")));
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    Ok(())
}
