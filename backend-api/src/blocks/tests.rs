//! Expected values are those of the OCP's 8-bit float and microscaling specifications, version 1.0.

use super::*;
use crate::{Encoding, ProgramBuilder, Weights};

#[test]
fn e4m3_has_the_specifications_limits_and_grows_with_its_code() {
    for (code, value) in [
        (0b0000_0001, 2f32.powi(-9)),
        (0b0000_0111, 0.875 * 2f32.powi(-6)),
        (0b0000_1000, 2f32.powi(-6)),
        (0b0011_1000, 1.0),
        (0b0111_1000, 256.0),
        (0b0111_1110, 448.0),
    ] {
        assert_eq!([e4m3(code), e4m3(code | 0x80)], [value, -value]);
    }
    assert_eq!([0, 0x80].map(|code| e4m3(code).to_bits()), [0f32, -0.0].map(f32::to_bits));
    assert!((0..0x7e).all(|code| e4m3(code) < e4m3(code + 1)));
}

#[test]
fn e8m0_is_every_power_of_two_with_a_bias_of_127() {
    for code in 0..255 {
        assert_eq!(f64::from(e8m0(code)), 2f64.powi(i32::from(code) - 127));
    }
}

#[test]
fn e2m1_has_the_specifications_values() {
    for (code, value) in (0..).zip([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]) {
        assert_eq!([code, code | 8].map(|code| Codes::E2m1.value(code)), [value, -value]);
    }
}

#[test]
fn an_element_takes_its_own_groups_factors_and_its_own_blocks_scales() {
    let format = BlockFormat { block: 32, ..BlockFormat::Q2_K };
    let rows = BlockRows {
        codes: &mut [3; 2 * 40],
        factors: &mut [1, 2, 3, 4, 5, 0xff],
        scales: &mut [1.0, 10.0, 100.0, 1000.0],
        minimum_factors: &mut [0, 1, 2, 3, 4, 5],
        minimum_scales: &mut [0.5, 0.25, 2.0, 4.0],
    };
    let mut elements: Vec<_> = rows.elements(format, 40).collect();
    elements.dedup();
    assert_eq!(elements, [3.0, 5.5, 89.5, 1194.0, 1492.0, -3020.0]);
}

#[test]
fn rows_take_the_bytes_of_ggufs_blocks_where_its_factors_are_bytes() {
    for (format, bytes) in [
        (BlockFormat::Q4_0, 8 * 18),
        (BlockFormat::Q5_1, 8 * 24),
        (BlockFormat::Q8_0, 8 * 34),
        (BlockFormat::Q6_K, 210),
    ] {
        assert_eq!(format.row_bits(256), 8 * bytes, "{format:?}");
    }
}

#[test]
fn random_rows_are_centred_of_the_stated_size_and_the_same_however_they_are_cut() {
    const COLUMNS: usize = 1001;
    for format in BlockFormat::NAMED.into_iter().chain([BlockFormat::fp8(128)]) {
        let p = ProgramBuilder::new(crate::DType::F16);
        let id = p.encoded(40, COLUMNS, Encoding::Blocks(format));
        let weight = p.program.borrow().weight(id);
        let read = |rows: std::ops::Range<usize>| {
            let mut buffer = BlockBuffer::default();
            let mut out = buffer.rows(format, rows.len(), COLUMNS);
            let all = out.slice(format, COLUMNS, 0..rows.len());
            Weights::Random.read_blocks(id, weight, rows, all).unwrap();
            out.elements(format, COLUMNS).map(|value| value * (COLUMNS as f32).sqrt()).collect::<Vec<_>>()
        };
        let all = read(0..40);
        assert_eq!(all, [read(0..7), read(7..40)].concat());
        let [mean, square] = [1, 2].map(|n| all.iter().map(|x| x.powi(n)).sum::<f32>() / all.len() as f32);
        // Centred codes of 3 bits run from -4 to 3.
        assert!(mean.abs() < 0.25 && (square - 1.0).abs() < 0.1, "{format:?}: {mean}, {square}");
    }
}
