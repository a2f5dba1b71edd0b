//! Tensor maps, mbarriers, bulk copies and `wgmma`. Expected places come from the PTX manual's tables of swizzles
//! and from CuTe's layout of the sums.

use std::ptr;

use everyarch_emulator_cuda::api::*;
use half::f16;

use crate::harness::*;

/// A is the first 64 rows of one matrix, and B the last 16.
const ROWS: usize = 80;
const DEPTH: usize = 64;
const FLOAT16: u32 = 6;

const INIT_FENCE: &str = "@%first fence.mbarrier_init.release.cluster;";
const WAIT: &str = "poll: mbarrier.try_wait.parity.shared.b64 %p, [%bar], 0; @!%p bra poll;";
const FENCE: &str = "wgmma.fence.sync.aligned;";
const COMMIT: &str = "wgmma.commit_group.sync.aligned;";
const FINISH: &str = "wgmma.wait_group.sync.aligned 0;";

#[repr(C, align(64))]
struct Map([u64; 16]);

/// Sides start with the contiguous one. The swizzle is the driver's: none, 32, 64 or 128 bytes.
fn encode(
    address: u64,
    sides: [u64; 2],
    stride: u64,
    box_sides: [u32; 2],
    swizzle: u32,
) -> Status<[u64; 16]> {
    let mut map = Map([0; 16]);
    let (out, steps) = (ptr::from_mut(&mut map).cast(), [1, 1]);
    let (sides, box_sides, steps) = (sides.as_ptr(), box_sides.as_ptr(), steps.as_ptr());
    status(unsafe {
        cuTensorMapEncodeTiled(out, FLOAT16, 2, address, sides, &stride, box_sides, steps, 0, swizzle, 0, 0)
    })?;
    Ok(map.0)
}

/// `%bar` is an mbarrier for one arrival, and `%first` is true in thread 0.
fn module(body: &str) -> String {
    format!(
        ".version 8.0
        .target sm_90a
        .address_size 64
        .visible .entry probe(.param .u64 out, .param .align 64 .b8 map[128]) {{
            .reg .pred %p, %first; .reg .b32 %t, %r, %tile, %bar; .reg .f32 %f<8>; .reg .b64 %out, %map, %a, %b, %d;
            .shared .align 1024 .b8 tile[10248];
            ld.param.u64 %out, [out]; mov.b64 %map, map; cvta.param.u64 %map, %map;
            mov.u32 %t, %tid.x; mov.u32 %tile, tile; add.u32 %bar, %tile, 10240; setp.eq.u32 %first, %t, 0;
            @%first mbarrier.init.shared.b64 [%bar], 1; {INIT_FENCE} bar.sync 0;
            {body}
            ret;
        }}"
    )
}

fn run(text: &str, threads: u32, map: [u64; 16], words: usize) -> Status<Vec<u32>> {
    let (kernel, out) = (Kernel::find(load(text.as_bytes())?, "probe")?, allocate(4 * words)?);
    Kernel { threads, ..kernel }.launch(&[&[out][..], &map].concat())?;
    download(out, words)
}

fn expect(bytes: usize) -> String {
    format!("@%first mbarrier.arrive.expect_tx.shared.b64 _, [%bar], {bytes};")
}

fn copy(offset: usize, [column, row]: [i32; 2]) -> String {
    format!(
        "@%first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes \
         [%tile+{offset}], [%map, {{{column}, {row}}}], [%bar];"
    )
}

/// Small integers, so that every sum is exact.
fn element(row: usize, k: usize) -> f32 {
    ((row * 5 + k * k + row * k) % 17) as f32 - 8.0
}

fn operands(swizzle: u32) -> [u64; 16] {
    let matrix =
        Vec::from_iter((0..ROWS * DEPTH).map(|index| f16::from_f32(element(index / DEPTH, index % DEPTH))));
    encode(
        upload(&matrix),
        [DEPTH as u64, ROWS as u64],
        2 * DEPTH as u64,
        [8 << swizzle, ROWS as u32],
        swizzle,
    )
    .unwrap()
}

/// The elements of K in [`product`]: a box's, or with no swizzle two boxes'.
fn depth(swizzle: u32) -> usize {
    8 << swizzle.max(1)
}

/// Copies the operands, multiplies them, and stores each thread's eight sums.
fn product(swizzle: u32) -> String {
    let span = 16 << swizzle;
    let second_box = if swizzle == 0 { copy(16 * ROWS, [8, 0]) } else { String::new() };
    let fields = [0u64, 3, 2, 1][swizzle as usize] << 62 | (8 * span / 16) << 32 | (ROWS as u64) << 16;
    let multiply = |keeps: usize| {
        format!(
            "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {{%f0, %f1, %f2, %f3, %f4, %f5, %f6, %f7}}, \
             %a, %b, {keeps}, 1, 1, 0, 0; add.u64 %a, %a, 2; add.u64 %b, %b, 2;"
        )
    };
    let products = String::from_iter((0..depth(swizzle) / 16).map(|step| multiply(step.min(1))));
    let (announce, first_box, to_b) = (expect(2 * ROWS * depth(swizzle)), copy(0, [0, 0]), 64 * span / 16);
    module(&format!(
        "{announce} {first_box} {second_box} {WAIT}
        shr.u32 %r, %tile, 4; cvt.u64.u32 %a, %r; or.b64 %a, %a, {fields:#x}; add.u64 %b, %a, {to_b};
        {FENCE} {products} {COMMIT} {FINISH}
        mad.wide.u32 %d, %t, 32, %out;
        st.global.v4.f32 [%d], {{%f0, %f1, %f2, %f3}}; st.global.v4.f32 [%d+16], {{%f4, %f5, %f6, %f7}};"
    ))
}

/// The product with the widest swizzle, after one edit of its text.
fn edited(old: &str, new: &str) -> Status<Vec<u32>> {
    assert!(product(3).contains(old), "{old}");
    run(&product(3).replacen(old, new, 1), 128, operands(3), 8 * 128)
}

#[test]
fn a_box_arrives_swizzled_with_zeros_outside_the_tensor() {
    on("h100", || {
        // Element (row, column) of 9 x 22 is 100 * row + column + 1. Rows are 24 apart.
        let tensor = upload(&Vec::from_iter((0..9 * 24).map(|index: u16| index / 24 * 100 + index % 24 + 1)));
        let exchanges: [fn(usize) -> usize; 4] = [|_| 0, |row| row / 4 % 2, |row| row / 2 % 4, |row| row % 8];
        for (swizzle, exchange) in (0..).zip(exchanges) {
            let columns = 8_usize << swizzle;
            let map = encode(tensor, [22, 9], 48, [columns as u32, 16], swizzle).unwrap();
            let body = format!(
                "{} {} {WAIT} mad.lo.u32 %r, %t, 4, %tile; ld.shared.b32 %r, [%r];
                mad.wide.u32 %d, %t, 4, %out; st.global.b32 [%d], %r;",
                copy(0, [8, -2]),
                expect(32 * columns)
            );
            let found = run(&module(&body), 8 * columns as u32, map, 8 * columns).unwrap();
            for (place, &found) in bytemuck::cast_slice::<_, u16>(&found).iter().enumerate() {
                let (row, column) =
                    (place / columns, 8 + ((place % columns) ^ (8 * exchange(place / columns))));
                let is_inside = (2..11).contains(&row) && column < 22;
                let expected = if is_inside { 100 * (row - 2) + column + 1 } else { 0 };
                assert_eq!(usize::from(found), expected, "swizzle {swizzle}, place {place}");
            }
        }
    });
}

#[test]
fn wgmma_gives_the_exact_product_under_every_swizzle() {
    on("h100", || {
        for swizzle in 0..4 {
            let found = run(&product(swizzle), 128, operands(swizzle), 8 * 128).unwrap();
            for (index, &bits) in found.iter().enumerate() {
                // ((4, 8, 4), (2, 2, N / 8)) : ((128, 1, 16), (64, 8, 512)) gives row + 64 * column.
                let (t, v) = (index / 8, index % 8);
                let place = t % 4 * 128 + t / 4 % 8 + t / 32 * 16 + v % 2 * 64 + v / 2 % 2 * 8 + v / 4 * 512;
                let terms = (0..depth(swizzle)).map(|k| element(place % 64, k) * element(64 + place / 64, k));
                assert_eq!(
                    f32::from_bits(bits),
                    terms.sum::<f32>(),
                    "swizzle {swizzle}, thread {t}, sum {v}"
                );
            }
        }
    });
}

#[test]
fn missing_waits_and_fences_around_copies_are_caught() {
    let (announce, unwaited) = (expect(10240), "its mbarrier has not been waited for");
    let refill = format!("{} {}", expect(10240), copy(0, [0, 0]));
    let odd_wait = WAIT.replace("poll", "again").replace('0', "1");
    let (scribble, proxy) = ("@%first st.shared.b32 [%tile+8192], %t;", "fence.proxy.async;");
    on("h100", || {
        edited(WAIT, &format!("{WAIT} {scribble} {proxy} bar.sync 0;")).unwrap();
        edited(FINISH, &format!("{FINISH} bar.sync 0; {refill} {odd_wait}")).unwrap();
        for (old, new, words) in [
            (WAIT, String::new(), unwaited),
            // A new barrier counts as having completed an odd phase, so this wait ends, and promises nothing.
            (
                &format!("{announce} {}  {WAIT}", copy(0, [0, 0])),
                format!("{odd_wait} bar.sync 0; {refill}"),
                unwaited,
            ),
            (INIT_FENCE, String::new(), "initialised the mbarrier, with no fence"),
            ("bar.sync 0;", String::new(), "warp 0 used it, with no barrier since"),
            (&announce, announce.replace("@%first", ""), "more arrivals than"),
            (FINISH, format!("bar.sync 0; {refill} {FINISH}"), "may still be reading it"),
            (FINISH, format!("bar.sync 0; {FINISH} {scribble}"), "a wgmma of warp 1 may still be reading it"),
            (FINISH, format!("{FINISH} bar.sync 0; {refill}"), "a bulk copy that nothing waited for"),
            (WAIT, format!("{WAIT} {scribble} bar.sync 0;"), "no fence.proxy.async"),
            (WAIT, format!("{WAIT} {scribble} bar.sync 0; {proxy}"), "no fence.proxy.async"),
            (WAIT, format!("{WAIT} setp.ge.u32 %p, %t, 96; @%p ret;"), "did not execute the same wgmma"),
            (
                "shr.u32 %r, %tile, 4;",
                "shr.u32 %r, %tile, 4; add.u32 %r, %r, 8;".into(),
                "where its swizzle does",
            ),
            ("cvta.param.u64 %map, %map;", String::new(), "not a kernel's parameter"),
        ] {
            assert_violation(edited(old, &new), 719, words);
            restart();
        }
        assert_violation(edited("[%tile+0]", "[%tile+128]"), 716, "misaligned shared");
        restart();
        assert_violation(edited("{0, 0}", "{4, 0}"), 716, "misaligned global");
    });
}

#[test]
fn accumulators_that_are_not_fenced_or_waited_for_are_refused_at_load() {
    let (unfenced, running) = ("no wgmma.fence", "whose wgmma has not been waited for");
    on("h100", || {
        edited(FINISH, &format!("{COMMIT} wgmma.wait_group.sync.aligned 1;")).unwrap();
        for (old, new, words) in [
            (FENCE, String::new(), unfenced),
            (FENCE, format!("{FENCE} mov.f32 %f3, 0f00000000;"), unfenced),
            (FENCE, format!("@%first bra past; {FENCE} past:"), unfenced),
            (COMMIT, String::new(), running),
            (FINISH, String::new(), running),
            (FINISH, FINISH.replace('0', "1"), running),
            ("sm_90a", "sm_90".into(), "needs the target sm_90a"),
        ] {
            assert_violation(edited(old, &new), 218, words);
        }
    });
}

#[test]
fn a_wait_for_bytes_that_never_come_is_a_hang() {
    on("h100", || {
        let body = format!("{} {} {WAIT}", expect(10256), copy(0, [0, 0]));
        assert_violation(run(&module(&body), 1, operands(3), 1), 702, "taken to hang");
    });
}

#[test]
fn the_driver_refuses_the_maps_that_its_manual_forbids() {
    on("h100,a100", || {
        let tensor = allocate(1 << 16).unwrap();
        for (address, sides, stride, box_sides, words) in [
            (tensor + 8, [64, 8], 128, [64, 8], "aligned to 16"),
            (tensor, [64, 0], 128, [64, 8], "from 1 to 2^32"),
            (tensor, [60, 8], 120, [64, 8], "multiple of 16 under"),
            (tensor, [64, 8], 112, [64, 8], "span the dimension before"),
            (tensor, [64, 8], 128, [64, 257], "from 1 to 256"),
            (tensor, [64, 8], 128, [72, 8], "fit the swizzle"),
        ] {
            assert_violation(encode(address, sides, stride, box_sides, 3), 1, words);
        }
        enter(1);
        assert_violation(encode(tensor, [64, 8], 128, [64, 8], 3), 801, "need sm_90");
        assert_eq!(load(module("").as_bytes()), Err(218));
    });
}
