//! Finds a kernel's main loop in its disassembly.

use std::ops::Range;

use super::Dialect;

/// One turn, for one warp. What a branch skips is left out if it neither multiplies nor touches memory: that is
/// attention's mask, cap and rescaling, which most turns do without.
#[derive(Debug, PartialEq)]
pub(crate) struct MainLoop {
    /// Those that compete with matrix instructions to be issued.
    pub(crate) instructions: usize,
    /// Multiply-adds on the matrix units.
    pub(crate) products: f64,
    /// Groups of copies that are under way as it waits for the oldest. Copies through registers have one.
    pub(crate) stages_in_flight: u32,
    pub(crate) moves_sums: bool,
}

/// The line that a branch in `nvdisasm`'s listing goes to.
pub(super) fn labelled_target(lines: &[&str], line: &str) -> Option<usize> {
    let label = line.split_once(" BRA")?.1.split_once("`(")?.1.split_once(')')?.0;
    lines.iter().position(|line| line.strip_suffix(':') == Some(label))
}

/// The same for `llvm-objdump`, which gives a signed count of words from the next instruction.
pub(super) fn relative_target(lines: &[&str], line: &str) -> Option<usize> {
    let address = |line: &str| i64::from_str_radix(line.split_once("// ")?.1.split_once(':')?.0, 16).ok();
    let mut words = line.split_whitespace();
    words.next().filter(|mnemonic| mnemonic.contains("branch"))?;
    let target = address(line)? + 4 + 4 * i64::from(words.next()?.parse::<u16>().ok()? as i16);
    lines.iter().position(|line| address(line) == Some(target))
}

/// The shortest loop with the most matrix instructions, unless the kernel's kind says otherwise.
fn choose<'a>(
    loops: &'a [Range<usize>],
    matrices: impl Fn(&Range<usize>) -> usize,
    name: &str,
) -> Option<&'a Range<usize>> {
    let holds =
        |outer: &Range<usize>, inner: &Range<usize>| outer.start <= inner.start && inner.end <= outer.end;
    let outer = loops.iter().max_by_key(|range| (matrices(range), usize::MAX - range.len()))?;
    // Packed experts have a second loop for a dense shared expert, which is the shorter.
    if name.starts_with("experts_stream") {
        let is_innermost = |range: &&Range<usize>| {
            !loops.iter().any(|other| other != *range && holds(range, other) && matrices(other) > 0)
        };
        loops.iter().filter(is_innermost).max_by_key(|range| (matrices(range), range.len()))
    } else if name.starts_with("experts") {
        let is_twin = |range: &&Range<usize>| {
            (range.end <= outer.start || outer.end <= range.start) && matrices(range) == matrices(outer)
        };
        loops.iter().filter(is_twin).min_by_key(|range| range.len()).or(Some(outer))
    } else if name.starts_with("linear") {
        // The last step follows the loop, so a loop around that has twice as many.
        let is_main = |range: &&Range<usize>| holds(outer, range) && 2 * matrices(range) >= matrices(outer);
        loops.iter().filter(is_main).min_by_key(|range| range.len())
    } else {
        Some(outer)
    }
}

impl MainLoop {
    /// The loop of the kernel with this `name`.
    pub(super) fn find(dialect: &Dialect, lines: &[&str], name: &str) -> Option<Self> {
        let matrices = |range: &Range<usize>| {
            lines[range.clone()].iter().filter(|line| dialect.multiplies(line)).count()
        };
        let branches =
            Vec::from_iter((0..lines.len()).filter_map(|at| Some((at, (dialect.target)(lines, lines[at])?))));
        let loops = Vec::from_iter(branches.iter().filter(|(at, to)| to <= at).map(|&(at, to)| to..at + 1));
        let turn = choose(&loops, matrices, name)?.clone();
        let is_work =
            |line: &&str| dialect.multiplies(line) || dialect.memory.iter().any(|mark| line.contains(mark));
        let skips = branches.iter().filter(|&&(at, to)| at < to && turn.contains(&at) && turn.contains(&to));
        let rare = Vec::from_iter(
            skips.map(|&(at, to)| at + 1..to).filter(|skipped| !lines[skipped.clone()].iter().any(is_work)),
        );
        let is_usual = |at: &usize| !rare.iter().any(|skipped| skipped.contains(at));
        let main = Vec::from_iter(turn.filter(is_usual).map(|at| lines[at]));
        let products =
            |line: &&str| dialect.products.iter().find(|kind| line.contains(kind.0)).map(|kind| kind.1);
        let pending = |line: &&str| {
            u32::from_str_radix(line.split_once("DEPBAR.LE SB0, 0x")?.1.trim_end_matches([' ', ';']), 16).ok()
        };
        let found = Self {
            instructions: main.iter().filter(|line| line.contains(dialect.issued)).count(),
            products: main.iter().filter_map(products).sum(),
            stages_in_flight: 1 + main.iter().filter_map(pending).min().unwrap_or(0),
            moves_sums: main.iter().any(|line| line.contains("v_accvgpr")),
        };
        (found.products > 0.0).then_some(found)
    }
}

#[cfg(test)]
mod tests {
    use super::super::{AMD, NVIDIA};
    use super::*;

    #[test]
    fn a_products_loop_is_found_within_a_loop_over_tiles_and_without_what_it_skips() {
        let listing = [
            ".L_x_1:",
            "  /*0000*/  MOV R0, RZ ;",
            ".L_x_2:",
            "  /*0010*/  HMMA.16816.F32 R4, R8, R12, R4 ;",
            "  /*0014*/  @P2 BRA `(.L_x_3) ;",
            "  /*0018*/  FMUL R4, R4, R1 ;",
            ".L_x_3:",
            "  /*0020*/  DEPBAR.LE SB0, 0x2 ;",
            "  /*0030*/  @P0 BRA `(.L_x_2) ;",
            "  /*0040*/  HMMA.16816.F32 R4, R8, R12, R4 ;",
            "  /*0050*/  @P1 BRA `(.L_x_1) ;",
        ];
        let wanted = MainLoop { instructions: 4, products: 2048.0, stages_in_flight: 3, moves_sums: false };
        assert_eq!(MainLoop::find(&NVIDIA, &listing, "linear"), Some(wanted));
    }

    #[test]
    fn a_gfx90a_loop_counts_its_vector_instructions_and_is_seen_to_copy_its_sums() {
        let listing = [
            "\tv_mov_b32_e32 v0, 0 // 000000001000: 7E000280",
            "\tv_mfma_f32_16x16x16f16 a[0:3], v[0:1], v[2:3], a[0:3]// 000000001004: D3CD8000 04020500",
            "\tv_accvgpr_read_b32 v4, a0 // 00000000100C: D3D84004 18000100",
            "\ts_cbranch_scc1 65531 // 000000001014: BF85FFFB",
        ];
        let wanted = MainLoop { instructions: 2, products: 4096.0, stages_in_flight: 1, moves_sums: true };
        assert_eq!(MainLoop::find(&AMD, &listing, "linear"), Some(wanted));
    }
}
