//! The bindings against AMD's own library. It needs no card.

use std::path::Path;

use everyarch_backend_gpu::Absence;

use crate::bindings;
use crate::discovery::{release, start};
use crate::runtime::{call, describe, load};

#[test]
#[ignore = "needs AMD's own runtime: set EVERYARCH_TEST_HIP_LIB to the folder that holds libamdhip64.so"]
fn amds_own_runtime_has_every_function_and_answers_as_the_bindings_expect() {
    let folder = std::env::var_os("EVERYARCH_TEST_HIP_LIB").expect("EVERYARCH_TEST_HIP_LIB is not set");
    // Unloading it would pull the code from under its threads.
    let hip = &*std::mem::ManuallyDrop::new(load([folder.into()]).unwrap());

    let mut version = 0;
    // SAFETY: it writes to a local.
    unsafe { call!(hip, hipRuntimeGetVersion(&mut version)) }.unwrap();
    assert!(((5, 7)..(20, 0)).contains(&release(version)), "{version}");

    let bound = include_str!("../bindings/generated.rs").split("__library.get(b\"").skip(1);
    let names: Vec<_> = bound.map(|rest| rest.split('\\').next().unwrap()).collect();
    assert!(names.contains(&"hipModuleLaunchKernel"));
    for name in names {
        let is_expected = !name.ends_with("R0600") || release(version).0 >= 6;
        assert_eq!(hip.exports(name), is_expected, "{name}");
    }

    assert!(describe(hip, bindings::ERROR_OUT_OF_MEMORY).contains("emory"));
    assert!(describe(hip, bindings::ERROR_NO_DEVICE).contains("evice"));
    match start(hip) {
        Ok(_) => assert!(Path::new("/dev/kfd").exists() || Path::new("/dev/dxg").exists()),
        Err(Absence::Plausible(error)) => assert!(error.help.is_some()),
        Err(other) => panic!("a host with no card is not at fault: {other:?}"),
    }
}
