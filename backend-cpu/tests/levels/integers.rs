//! Quantised products at the edges of 16-bit fixed point.

use std::ops::Range;

use everyarch_backend_api::{
    DType, Encoding, Limits, Packing, Precision, Probe, ProgramBuilder, QuantisedRows, Result, Rows,
    Settings, SlotId, Step, StepResult, WeightId, WeightReader, Weights,
};
use everyarch_backend_cpu::Level;
use half::bf16;

use crate::layer::{LIMITS, run};
use crate::open;

const COLUMNS: usize = 256;

/// Two rows as far from their zeros as the largest code allows: all that code, and all its negative.
struct Extremes(u8);

impl WeightReader for Extremes {
    fn read(&self, _: WeightId, _: Range<usize>, _: DType, _: &mut [u8]) -> Result<()> {
        unreachable!("the only weight is quantised")
    }

    fn read_quantised(&self, _: WeightId, _: Range<usize>, out: QuantisedRows<'_>) -> Result<()> {
        out.codes[..COLUMNS].fill(self.0);
        out.codes[COLUMNS..].fill(0);
        out.zeros.copy_from_slice(&[0, self.0]);
        out.scales.fill(1.0);
        Ok(())
    }
}

/// Both products of each row, in steps of one row, of three and of all.
fn for_all_products(
    level: Level,
    bits: usize,
    rows: &[[f32; COLUMNS]],
    check: impl Fn(&[f32; COLUMNS], [f32; 2]),
) {
    let p = ProgramBuilder::new(DType::BF16);
    let input = p.input(Rows::Tokens, COLUMNS, Precision::Model);
    let weight = p.encoded(2, COLUMNS, Encoding::Integer(Packing { bits, group: COLUMNS }));
    let out = p.full_linear(input, weight);
    let (program, limits) = (p.finish().unwrap(), Limits { tokens: rows.len(), ..LIMITS });
    // AMX multiplies all the rows in bf16, which rounds them as they are read.
    let rounded: Vec<_> = rows.iter().map(|row| row.map(|value| bf16::from_f32(value).to_f32())).collect();
    let all = if level == Level::Amx { &rounded } else { rows };
    let mut runner = open(level, 1)
        .prepare(&program, Weights::Stored(&Extremes(u8::MAX >> (8 - bits))), &limits, Settings::default())
        .unwrap();
    for rows in rows.chunks(1).chain(rows.chunks(3)).chain([all]) {
        let mut step = Step::default();
        step.push_sequence(SlotId(0), 0, &vec![0; rows.len()], []);
        Probe(&mut runner).write(input, rows.as_flattened()).unwrap();
        run(&mut runner, &step, &mut StepResult::default());
        for (row, &products) in
            rows.iter().zip(Probe(&mut runner).read(out, rows.len()).unwrap().as_chunks().0)
        {
            check(row, products);
        }
    }
}

pub(crate) fn check_largest_sums(level: Level) {
    let magnitudes = [1.0, 1.976_562_5, 1.984_374_9, 1.984_375, 1.992_187_5, 2.0, 3e30, 3e-30, 0.0];
    let rows: Vec<_> = magnitudes.into_iter().flat_map(|size| [[size; COLUMNS], [-size; COLUMNS]]).collect();
    for (bits, largest) in [(8, 255.0), (4, 15.0)] {
        for_all_products(level, bits, &rows, |row, [up, down]| {
            let wanted = row[0] * largest * COLUMNS as f32;
            assert!(
                (up - wanted).abs() <= wanted.abs() / 16_384.0 && down == -up,
                "{up}, {down} for {wanted}"
            );
        });
    }
}

pub(crate) fn check_not_finite(level: Level) {
    let mut rows = [[0.5; COLUMNS]; 18];
    (rows[0][255], rows[4][17], rows[8][0]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
    for_all_products(level, 8, &rows, |row, products| match row.iter().all(|value| value.is_finite()) {
        true => assert_eq!(products, [32_640.0, -32_640.0]),
        false => assert!(products.iter().all(|product| !product.is_finite()), "{products:?}"),
    });
}
