//! `mma` and `ldmatrix` against the fragment layouts of the PTX ISA, element by element.

use half::{bf16, f16};

use crate::harness::*;

/// The row and column of element `i` of the lane with `g = lane / 4` and `t = lane % 4`.
type Layout = fn(usize, usize, usize) -> (usize, usize);

const SUMS: Layout = |g, t, i| (g + 8 * (i / 2), 2 * t + i % 2);

fn fragment<T>(layout: Layout, lane: usize, count: usize, value: impl Fn(usize, usize) -> T) -> Vec<T> {
    (0..count).map(|i| layout(lane / 4, lane % 4, i)).map(|(row, column)| value(row, column)).collect()
}

fn check_multiply(depth: usize, format: &str, narrow: fn(f32) -> u16, left: Layout, right: Layout) {
    let a = |row: usize, k: usize| ((row * 31 + k * k * 7 + row * k) % 61) as f32 - 30.0;
    let b = |k: usize, column: usize| ((k * 13 + column * column * 5 + k * column) % 53) as f32 - 26.0;
    let c = |row: usize, column: usize| (row * 8 + column) as f32 / 4.0;
    let d = |row, column| c(row, column) + (0..depth).map(|k| a(row, k) * b(k, column)).sum::<f32>();
    let pack = |values: Vec<f32>| {
        let pair = |pair: &[f32]| u32::from(narrow(pair[0])) | u32::from(narrow(pair[1])) << 16;
        values.chunks(2).map(pair).chain([0; 4]).take(4).collect::<Vec<_>>()
    };
    let input = (0..32).flat_map(|lane| {
        let sums = fragment(SUMS, lane, 4, |row, column| c(row, column).to_bits());
        [sums, pack(fragment(left, lane, depth / 2, a)), pack(fragment(right, lane, depth / 4, b))].concat()
    });
    let operands = if depth == 16 { "{%r4, %r5, %r6, %r7}, {%r8, %r9}" } else { "{%r4, %r5}, {%r8}" };
    let kernel = Kernel::assemble(&format!(
        "mad.wide.u32 %d0, %t, 48, %in;
        ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%d0];
        ld.global.v4.b32 {{%r4, %r5, %r6, %r7}}, [%d0+16];
        ld.global.v2.b32 {{%r8, %r9}}, [%d0+32];
        mma.sync.aligned.m16n8k{depth}.row.col.f32.{format}.{format}.f32
            {{%r12, %r13, %r14, %r15}}, {operands}, {{%r0, %r1, %r2, %r3}};
        mad.wide.u32 %d0, %t, 16, %out;
        st.global.v4.b32 [%d0], {{%r12, %r13, %r14, %r15}};"
    ));
    let found = kernel.run(&input.collect::<Vec<_>>(), 128).unwrap();
    let expected: Vec<f32> = (0..32).flat_map(|lane| fragment(SUMS, lane, 4, d)).collect();
    assert_eq!(bytemuck::cast_slice::<_, f32>(&found), expected, "{format}");
}

fn check_both_formats(depth: usize, left: Layout, right: Layout) {
    check_multiply(depth, "f16", |value| f16::from_f32(value).to_bits(), left, right);
    check_multiply(depth, "bf16", |value| bf16::from_f32(value).to_bits(), left, right);
}

#[test]
fn m16n8k8_follows_its_layout() {
    on("a100", || check_both_formats(8, SUMS, |g, t, i| (2 * t + i, g)));
}

#[test]
fn m16n8k16_follows_its_layout() {
    let left: Layout = |g, t, i| (g + 8 * (i / 2 % 2), 2 * t + i % 2 + 8 * (i / 4));
    on("a100", || check_both_formats(16, left, |g, t, i| (2 * t + i % 2 + 8 * (i / 2), g)));
}

/// `rows` is 8 or 16, and the depth twice that.
fn check_bytes(rows: usize, operands: &str, left: Layout, right: Layout) {
    let a = |row: usize, k: usize| (row * 31 + k * k * 7 + row * k) as i8;
    let b = |k: usize, column: usize| (k * 13 + column * column * 5 + k * column + 128) as i8;
    let c = |row: usize, column: usize| i32::MAX - 9000 * (row * 8 + column) as i32;
    let d = |row, column| {
        (0..2 * rows)
            .fold(c(row, column), |sum, k| sum.wrapping_add(i32::from(a(row, k)) * i32::from(b(k, column))))
    };
    let words = |bytes: Vec<i8>| {
        bytes.as_chunks::<4>().0.iter().map(|&four| bytemuck::cast::<_, u32>(four)).collect::<Vec<_>>()
    };
    let input = (0..32).flat_map(|lane| {
        let sums = fragment(SUMS, lane, 4, |row, column| c(row, column).cast_unsigned());
        [sums, words(fragment(left, lane, 16, a)), words(fragment(right, lane, 16, b))].concat()
    });
    let kernel = Kernel::assemble(&format!(
        "mad.wide.u32 %d0, %t, 48, %in;
        ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%d0];
        ld.global.v4.b32 {{%r4, %r5, %r6, %r7}}, [%d0+16];
        ld.global.v2.b32 {{%r8, %r9}}, [%d0+32];
        mma.sync.aligned.m{rows}n8k{}.row.col.s32.s8.s8.s32 {operands};
        mad.wide.u32 %d0, %t, 16, %out;
        st.global.v4.b32 [%d0], {{%r0, %r1, %r2, %r3}};",
        2 * rows
    ));
    let found = kernel.run(&input.collect::<Vec<_>>(), 128).unwrap();
    let result = |row, column| if row < rows { d(row, column) } else { c(row, column) };
    let expected: Vec<i32> = (0..32).flat_map(|lane| fragment(SUMS, lane, 4, result)).collect();
    assert_eq!(bytemuck::cast_slice::<_, i32>(&found), expected, "{rows} rows");
}

#[test]
fn products_of_bytes_follow_their_layouts_and_wrap_around() {
    on("a100", || {
        check_bytes(
            8,
            "{%r0, %r1}, {%r4}, {%r8}, {%r0, %r1}",
            |g, t, i| (g, 4 * t + i),
            |g, t, i| (4 * t + i, g),
        );
        check_bytes(
            16,
            "{%r0, %r1, %r2, %r3}, {%r4, %r5, %r6, %r7}, {%r8, %r9}, {%r0, %r1, %r2, %r3}",
            |g, t, i| (g + 8 * (i / 4 % 2), 4 * t + i % 4 + 16 * (i / 8)),
            |g, t, i| (4 * t + i % 4 + 16 * (i / 4), g),
        );
    });
}

#[test]
fn ldmatrix_hands_out_the_rows_that_its_lanes_point_to() {
    on("a100", || {
        let layouts: [(_, Layout); 2] =
            [("", |g, t, i| (g, 2 * t + i)), (".trans", |g, t, i| (2 * t + i, g))];
        // Each element holds its own index, and lane `l` points to row `5 l mod 32`.
        let tile: Vec<u32> = (0..128).map(|pair| (2 * pair) | (2 * pair + 1) << 16).collect();
        for (count, registers) in [(1, "%r0"), (2, "%r0, %r1"), (4, "%r0, %r1, %r2, %r3")] {
            for (transposed, layout) in layouts {
                let kernel = Kernel::assemble(&format!(
                    "mad.wide.u32 %d0, %t, 16, %in; ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%d0];
                    mad.lo.u32 %r4, %t, 16, %tile; st.shared.v4.b32 [%r4], {{%r0, %r1, %r2, %r3}};
                    bar.warp.sync -1;
                    mul.lo.u32 %r4, %t, 5; and.b32 %r4, %r4, 31; mad.lo.u32 %r4, %r4, 16, %tile;
                    ldmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16 {{{registers}}}, [%r4];
                    st.global.b32 [%mine], %r0; st.global.b32 [%mine+128], %r1;
                    st.global.b32 [%mine+256], %r2; st.global.b32 [%mine+384], %r3;"
                ));
                let found = kernel.run(&tile, 128).unwrap();
                let expected = (0..32 * count).flat_map(|word| {
                    let element = |row, column| (5 * (word / 32 * 8 + row) % 32 * 8 + column) as u16;
                    fragment(layout, word % 32, 2, element)
                });
                let found: &[u16] = bytemuck::cast_slice(&found[..32 * count]);
                assert_eq!(found, expected.collect::<Vec<_>>(), "x{count}{transposed}");
            }
        }
    });
}

#[test]
fn a_matrix_instruction_needs_the_whole_warp() {
    on("a100", || {
        let kernel = Kernel::assemble(
            "setp.eq.u32 %p0, %t, 31; @%p0 ret;
            mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%r0, %r1, %r2, %r3}, {%t, %t}, {%t}, {%t, %t, %t, %t};",
        );
        assert_violation(kernel.run(&[], 1), 719, "lanes 0x80000000, which have exited");
    });
}
