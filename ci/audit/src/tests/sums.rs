//! The ways from a matmul's partial sums to the norm that takes them all give the same bits.

use everyarch_backend_api::{Backend, DType, Probe, Program, ProgramBuilder, Rank, Value};

use super::{Host, Model, invariant, on};
use crate::rig::{self, FAULT};
use crate::trace::{Launch, take_launches};

/// Two sums, each with its norm, and the last norm's result. Another op before a sum keeps its terms in f32.
fn program(dtype: DType, rank: Rank, width: usize, is_narrow: bool) -> (Program, Value) {
    let p = ProgramBuilder::for_rank(dtype, rank);
    let mut x = p.embed(p.matrix(8, width));
    let mut normed = p.rms_norm(x, p.gain(width), 1e-6);
    let inner = p.linear(normed, p.matrix(32, width));
    for _ in 0..2 {
        let terms = p.full_linear(inner, p.matrix(width, 32));
        if !is_narrow {
            let _ = p.gather_rows(inner);
        }
        x = p.add(x, p.all_reduce(terms));
        normed = p.keep(p.rms_norm(x, p.gain(width), 1e-6));
    }
    (p.finish().unwrap(), normed)
}

/// The result for one token in a prompt and then in decode, each with its launches.
fn run(
    host: &Host,
    backend: &dyn Backend,
    dtype: DType,
    width: usize,
    is_narrow: bool,
) -> [(Vec<f32>, Vec<Launch>); 2] {
    let count = host.cards.len();
    let (programs, outs): (Vec<_>, Vec<_>) =
        (0..count).map(|index| program(dtype, Rank { index, count }, width, is_narrow)).unzip();
    // With this many tokens, a mailbox's slots hold the widest row.
    let mut model = Model::within(backend, &programs, rig::limits(64, 64, 1), invariant());
    [2, 1].map(|rows| {
        take_launches().unwrap();
        model.step(0, rows);
        (Probe(&mut model.runner).read(outs[0], 1).unwrap(), take_launches().unwrap())
    })
}

fn has(launches: &[Launch], name: &str) -> bool {
    launches.iter().any(|launch| launch.kernel.starts_with(name))
}

fn assert_same_bits(host: &Host, dtype: DType, widths: &[(usize, &str)]) {
    let backend = host.open();
    for &(width, fused) in widths {
        let [full, narrow] = [false, true].map(|is_narrow| run(host, &*backend, dtype, width, is_narrow));
        let narrow_fused = format!("{fused}_narrow");
        assert!(
            has(&full[1].1, fused) && !has(&full[1].1, &narrow_fused) && has(&narrow[1].1, &narrow_fused)
        );
        assert!(!has(&full[0].1, fused) && has(&narrow[0].1, "add_rms_norm_narrow"));
        let wanted = &full[0].0;
        assert!(wanted.iter().all(|value| value.is_finite()) && wanted.iter().any(|value| value.abs() > 1.0));
        assert!([&full[1], &narrow[0], &narrow[1]].iter().all(|(got, _)| got == wanted), "{width} wide");
    }
}

#[test]
fn narrow_terms_and_rows_in_registers_change_no_bit_over_five_ranks() {
    on("l20,l20,l20,l20,l20", &[], |host| {
        assert_same_bits(host, DType::F16, &[(8192, "all_reduce_push_row"), (2080, "all_reduce_push_row")]);
    });
}

#[test]
fn narrow_terms_change_no_bit_through_the_host_in_bf16_nor_in_a_row_too_wide_for_registers() {
    on("mi210,mi210", &[(FAULT, "no-peer")], |host| {
        assert_same_bits(host, DType::BF16, &[(5120, "all_reduce_push_row"), (8224, "all_reduce_push_norm")]);
    });
}

#[test]
fn narrow_terms_are_written_in_two_bytes_and_cross_the_host_without_a_kernel() {
    on("2080ti,2080ti", &[(FAULT, "no-peer,no-pinned")], |host| {
        let backend = host.open();
        let [[full, _], [narrow, _]] =
            [false, true].map(|is_narrow| run(host, &*backend, DType::F16, 256, is_narrow));
        assert_eq!(full.0, narrow.0);
        assert!(has(&full.1, "all_reduce_pack") && !has(&narrow.1, "all_reduce"));
        let written = |launches: &[Launch]| {
            let counted = launches.iter().filter(|launch| !launch.kernel.starts_with("gather_rows"));
            counted.map(|launch| launch.bytes_written).sum::<f64>()
        };
        // Two ranks have two sums of two rows. Each element saves 2 bytes in the matmul, 2 in packing and 4 in unpacking.
        assert_eq!(written(&full.1) - written(&narrow.1), f64::from(2 * 2 * 2 * 256 * (2 + 2 + 4)));
    });
}
