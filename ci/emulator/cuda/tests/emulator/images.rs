//! Which images a card takes.

use std::fs;

use crate::harness::*;

fn shipped(backend: &str, image: &str) -> Vec<u8> {
    let compressed = fs::read(repository().join(format!("{backend}/images/{image}.zz"))).unwrap();
    miniz_oxide::inflate::decompress_to_vec_zlib(&compressed).unwrap()
}

#[test]
fn every_shipped_image_decodes_and_has_its_kernels() {
    on("2080ti,a100,h100,5090", || {
        for (device, backend, kind) in [
            (0, "backend-sm75", "sm_75.cubin"),
            (1, "backend-sm75", "ptx"),
            (1, "backend-cuda", "sm_80.cubin"),
            (2, "backend-cuda", "sm_90.cubin"),
            (3, "backend-cuda", "ptx"),
        ] {
            enter(device);
            let files = fs::read_dir(repository().join(backend).join("images"))
                .unwrap()
                .map(|file| file.unwrap().path());
            let manifests: Vec<_> =
                files.filter(|file| file.extension().is_some_and(|end| end == "json")).collect();
            assert!(manifests.iter().any(|file| file.ends_with("linear.json")));
            for manifest in manifests {
                let op = manifest.file_stem().unwrap().to_str().unwrap();
                let entry: serde_json::Value = serde_json::from_slice(&fs::read(&manifest).unwrap()).unwrap();
                let module = load(&shipped(backend, &format!("{op}.{kind}"))).unwrap();
                for name in entry["kernels"].as_object().unwrap().keys() {
                    Kernel::find(module, name).unwrap();
                }
            }
        }
    });
}

#[test]
fn a_cubin_suits_only_its_own_major_version_from_its_minor_on() {
    on("2080ti,a100,l20,h100,5090", || {
        for (backend, image, suited) in [
            ("backend-sm75", "norm.sm_75.cubin", &[0][..]),
            ("backend-cuda", "norm.sm_80.cubin", &[1, 2]),
            ("backend-cuda", "norm.sm_90.cubin", &[3]),
        ] {
            for device in 0..5 {
                enter(device);
                let expected = (!suited.contains(&device)).then_some(209);
                assert_eq!(load(&shipped(backend, image)).err(), expected, "{image} on card {device}");
            }
        }
    });
}

#[test]
fn a_cubin_that_does_not_ship_is_refused() {
    on("a100", || {
        let mut cubin = shipped("backend-cuda", "norm.sm_80.cubin");
        let index = cubin.windows(8).position(|bytes| bytes == b"rms_norm").unwrap();
        cubin[index] = b'x';
        assert_violation(load(&cubin), 200, "its PTX is unknown");
    });
}

#[test]
fn turing_refuses_ampere_ptx_and_ampere_instructions() {
    on("2080ti", || {
        assert_eq!(load(ptx(80, "").as_bytes()), Err(218));
        for instruction in [
            "cp.async.commit_group;",
            "cvt.rn.bf16x2.f32 %r0, %r1, %r2;",
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 \
             {%r0, %r1, %r2, %r3}, {%r4, %r5, %r6, %r7}, {%r8, %r9}, {%r0, %r1, %r2, %r3};",
        ] {
            assert_violation(load(ptx(75, instruction).as_bytes()), 218, "needs sm_80");
        }
    });
}

#[test]
fn what_the_emulator_does_not_know_is_refused_at_load_with_its_line() {
    on("a100", || {
        for (body, words) in [
            ("sad.u32 %r0, %r1, %r2, %r3;", "PTX line 9 `sad.u32 %r0, %r1, %r2, %r3;`"),
            ("add.rz.f32 %r0, %r1, %r2;", "does not know `.rz`"),
            ("add.u64 %r0, %d1, %d2;", "cannot hold"),
            ("bra nowhere;", "`nowhere` is never defined"),
        ] {
            assert_violation(load(ptx(80, body).as_bytes()), 218, words);
        }
    });
}

#[test]
fn an_old_driver_refuses_newer_cubins_and_ptx() {
    with_fault("a100", "driver:11040", || {
        assert_eq!(load(&shipped("backend-cuda", "norm.sm_80.cubin")), Err(200));
        assert_eq!(load(&shipped("backend-cuda", "norm.ptx")), Err(222));
    });
}
