//! Whatever a file holds, reading it ends in an error or in tensors that lie inside it.

use std::collections::HashMap;
use std::io::{Cursor, Read, Write};
use std::sync::Arc;

use everyarch_backend_api::Result;
use proptest::prelude::*;
use proptest::sample::Index;
use safetensors::Dtype;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::checkpoint::shards::Shard;
use crate::checkpoint::tensor::Tensor;
use crate::mutation::{check, mutants};

const FIRST: &[u8] = include_bytes!("../../../tests/data/first.bin");
const SECOND: &[u8] = include_bytes!("../../../tests/data/second.bin");
const STRIDED: &[u8] = include_bytes!("../../../tests/data/strided.bin");
const LEGACY: &[u8] = include_bytes!("../../../tests/data/legacy.bin");
/// Opcodes, and operands at the ends of their ranges.
const WORDS: &[&[u8]] = &[
    b"(",
    b")",
    b"}",
    b"]",
    b"a",
    b"e",
    b"t",
    b"s",
    b"u",
    b"b",
    b"R",
    b"Q",
    b"N",
    b".",
    b"\x85",
    b"\x86",
    b"\x87",
    b"\x93",
    b"\x94",
    b"K\0",
    b"K\x01",
    b"q\0",
    b"h\0",
    b"h\x05",
    b"\x8c\x010",
    b"\0",
    b"\xff\xff\xff\xff",
    b"J\xff\xff\xff\x7f",
    b"\x8a\x08\xff\xff\xff\xff\xff\xff\xff\x7f",
    b"\x8a\x06\0\0\0\0\0\x01",
    b"ctorch\nLongStorage\n",
    b"ccollections\nOrderedDict\n",
    b"ctorch._utils\n_rebuild_tensor_v2\n",
    b"PK\x06\x06",
    b"PK\x05\x06",
];

fn pickle_of(file: &[u8], name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    ZipArchive::new(Cursor::new(file)).unwrap().by_name(name).unwrap().read_to_end(&mut bytes).unwrap();
    bytes
}

/// An archive of `pickle`, and of storages that are large enough for the samples.
fn archive(pickle: &[u8]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let storages =
        (0..12).map(|key| (format!("a/data/{key}"), &[0; 32_400][..if key == 0 { 32_400 } else { 320 }]));
    for (name, bytes) in storages.chain([("a/data.pkl".into(), pickle)]) {
        zip.start_file(name, SimpleFileOptions::default().compression_method(CompressionMethod::Stored))
            .unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn read(file: &[u8]) -> Result<Vec<Tensor>> {
    let mut saved = tempfile::NamedTempFile::new().unwrap();
    saved.write_all(file).unwrap();
    super::read(&Arc::new(Shard::open(saved.path())?))
}

fn fuzz(cases: u32) {
    let [first, second] = [pickle_of(FIRST, "first/data.pkl"), pickle_of(SECOND, "second/data.pkl")];
    let opcodes = prop::collection::vec(prop::sample::select(WORDS), 0..24).prop_map(|words| words.concat());
    let strided = mutants(pickle_of(STRIDED, "strided/data.pkl"), WORDS);
    let pickles = prop_oneof![mutants(first, WORDS), mutants(second, WORDS), strided, opcodes];
    let files = prop_oneof![
        4 => pickles.prop_map(|pickle| archive(&pickle)),
        1 => mutants(SECOND.into(), WORDS),
        2 => mutants(LEGACY.into(), WORDS),
    ];
    let accepted = std::cell::Cell::new(0);
    check(cases, files, |file| {
        let Ok(tensors) = read(&file) else { return Ok(()) };
        accepted.update(|count| count + 1);
        for tensor in tensors {
            let Tensor { name, dtype, shape, .. } = &tensor;
            // Callers multiply the sizes in any order.
            let bound = shape.iter().try_fold(dtype.bitsize(), |bits, &size| bits.checked_mul(size.max(1)));
            prop_assert!(bound.is_some(), "{name} has the shape {shape:?}");
            let bytes = shape.iter().product::<usize>() * dtype.bitsize() / 8;
            prop_assert!(tensor.read(0, &mut vec![0; bytes]).is_ok(), "{name} ends outside the file");
        }
        Ok(())
    });
    assert!(accepted.get() > cases / 50, "only {} files got through the parser", accepted.get());
}

#[test]
fn a_mutated_file_is_refused_or_has_its_tensors_inside_it() {
    fuzz(3000);
}

#[test]
#[ignore = "takes minutes"]
fn a_mutated_file_is_refused_or_has_its_tensors_inside_it_in_a_long_run() {
    fuzz(1_500_000);
}

/// `ci/fixtures/files.py` saved each view of these files beside PyTorch's contiguous copy of it.
#[test]
fn strided_views_have_the_values_that_pytorch_gives_them() {
    for file in [STRIDED, include_bytes!("../../../tests/data/legacy_strided.bin")] {
        let tensors: HashMap<_, _> =
            read(file).unwrap().into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect();
        let views: Vec<_> = tensors.iter().filter(|(_, tensor)| tensor.strides.is_some()).collect();
        assert_eq!(views.len() * 2, tensors.len());
        for (name, view) in views {
            let values = |tensor: &Tensor| {
                let mut bytes = vec![0; tensor.shape.iter().product::<usize>() * tensor.dtype.bitsize() / 8];
                tensor.read(0, &mut bytes).map(|()| (tensor.shape.clone(), bytes)).unwrap()
            };
            assert_eq!(values(view), values(&tensors[&format!("{name}.contiguous")]), "{name}");
        }
    }
}

#[test]
fn any_range_of_any_view_has_the_values_that_its_strides_name() {
    let mut saved = tempfile::NamedTempFile::new().unwrap();
    saved.write_all(&(0..1_u32 << 19).flat_map(u32::to_le_bytes).collect::<Vec<_>>()).unwrap();
    let shard = Arc::new(Shard::open(saved.path()).unwrap());
    let axes = prop::collection::vec((1..12_usize, prop_oneof![0..4_usize, 0..11_000_usize]), 1..5);
    check(300, (axes, any::<[Index; 2]>()), |(axes, ends)| {
        let places = axes.iter().fold(vec![3], |outer, &(size, stride)| {
            outer
                .iter()
                .flat_map(|place| (0..size).map(move |index| place + (index * stride) as u32))
                .collect()
        });
        let [a, b] = ends.map(|end| end.index(places.len() + 1));
        let (shape, strides) = axes.into_iter().unzip();
        let tensor = Tensor {
            name: String::new(),
            shard: shard.clone(),
            offset: 12,
            dtype: Dtype::I32,
            shape,
            strides: Some(strides),
        };
        let mut values = vec![0_u32; a.abs_diff(b)];
        tensor.read(4 * a.min(b), bytemuck::cast_slice_mut(&mut values))?;
        prop_assert_eq!(values, &places[a.min(b)..a.max(b)]);
        Ok(())
    });
}

/// A dictionary whose `entries` are one tensor under one name. `sizes` is a tuple of three, and strides are 0.
fn repeated(sizes: &[u8], entries: usize) -> Vec<u8> {
    let storage = b"(\x8c\x07storagectorch\nHalfStorage\n\x8c\x010\x8c\x03cpuK\0tQ";
    let start = b"}(\x8c\x01aq\0ctorch._utils\n_rebuild_tensor_v2\n(";
    archive(
        &[
            start,
            &storage[..],
            b"K\0",
            sizes,
            b"K\0K\0K\0\x87",
            b"\x89}tRq\x01",
            &b"h\0h\x01".repeat(entries - 1),
            b"u.",
        ]
        .concat(),
    )
}

#[test]
fn a_small_pickle_cannot_ask_for_gigabytes() {
    let empty = b"K\0K\0K\0\x87";
    assert_eq!(read(&repeated(empty, 2)).unwrap().len(), 2);
    let huge = b"\x8a\x06\0\0\0\0\0\x01";
    for (file, fault) in [
        (repeated(empty, 200_000), "tensors"),
        (archive(&b")".repeat(5 << 20)), "opcodes"),
        (repeated(&[b"K\0", &huge[..], huge, b"\x87"].concat(), 1), "lacks the values"),
        (repeated(&[b"K\x01K\x01", &huge[..], b"\x87"].concat(), 1), "larger than the file"),
    ] {
        let error = read(&file).err().unwrap().to_string();
        assert!(error.contains(fault), "{error}");
    }
}
