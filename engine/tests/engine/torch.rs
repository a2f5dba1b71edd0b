//! PyTorch's files. `ci/fixtures/files.py` saved those in `tests/data`, with the values of `tensors()`.

use std::fs::{self, File};
use std::io::{Cursor, Read, Seek, SeekFrom, Write};

use everyarch_engine::{Engine, EngineOptions, LoadFormat};
use serde_json::json;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::assert_says;
use crate::device::Device;
use crate::folder::Folder;

/// A module's state dictionary: bf16 views of one storage, at several offsets.
const FIRST: &[u8] = include_bytes!("../data/first.bin");
/// Parameters in f16 and f32, and RoPE's frequencies, in the fourth protocol of pickle.
const SECOND: &[u8] = include_bytes!("../data/second.bin");
/// The same, in the format before PyTorch 1.6, with every matrix transposed in its storage.
const LEGACY: &[u8] = include_bytes!("../data/legacy.bin");

impl Folder {
    pub(crate) fn save_torch_shards(&self) {
        self.write("first.bin", FIRST);
        self.write("second.bin", SECOND);
        let map = json!({ "lm_head.weight": "first.bin", "model.layers.0.mlp.up_proj.weight": "second.bin" });
        self.write("pytorch_model.bin.index.json", json!({ "weight_map": map }).to_string());
    }
}

/// Writes [`FIRST`] again as zip64, after `edit` has seen each record's name and contents.
fn rewrite<W: Write + Seek>(out: W, edit: impl Fn(&str, &mut Vec<u8>)) -> W {
    let (mut old, mut new) = (ZipArchive::new(Cursor::new(FIRST)).unwrap(), ZipWriter::new(out));
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for index in 0..old.len() {
        let (mut record, mut bytes) = (old.by_index(index).unwrap(), Vec::new());
        record.read_to_end(&mut bytes).unwrap();
        let name = record.name().unwrap();
        edit(&name, &mut bytes);
        new.start_file(&*name, options).unwrap();
        new.write_all(&bytes).unwrap();
    }
    new.finish().unwrap()
}

fn with_record(end: &str, contents: &[u8]) -> Vec<u8> {
    let edit = |name: &str, bytes: &mut Vec<u8>| {
        if name.ends_with(end) {
            *bytes = contents.into();
        }
    };
    rewrite(Cursor::default(), edit).into_inner()
}

#[test]
fn shards_give_the_weights_that_safetensors_gives() {
    let folder = Folder::new(json!({}));
    folder.save_torch_shards();
    assert!(folder.load().unwrap() == Folder::whole().load().unwrap());
}

#[test]
fn transposed_tensors_in_the_older_format_give_the_same_weights() {
    let folder = Folder::new(json!({}));
    folder.save_torch_shards();
    folder.write("second.bin", LEGACY);
    assert!(folder.load().unwrap() == Folder::whole().load().unwrap());
}

#[test]
fn tensors_past_four_gigabytes_are_found() {
    let folder = Folder::new(json!({}));
    folder.save_torch_shards();
    // The gap is a hole, and takes no space.
    let mut file = File::create(folder.path("first.bin")).unwrap();
    file.write_all(&FIRST[..64]).unwrap();
    file.seek(SeekFrom::Start(5 << 30)).unwrap();
    rewrite(file, |_, _| ());
    assert!(folder.load().unwrap() == Folder::whole().load().unwrap());
}

#[test]
fn safetensors_wins_unless_it_is_incomplete_or_the_other_is_asked_for() {
    let folder = Folder::new(json!({}));
    let load =
        |format| Engine::start(Device::new().boxed(), &folder.open(format)?, &EngineOptions::default());
    folder.save_torch_shards();
    assert_says(load(LoadFormat::Safetensors).err().unwrap(), &["has no model.safetensors", "--load-format"]);
    folder.save_shards();
    folder.write("one.safetensors", "");
    assert_says(load(LoadFormat::Auto).err().unwrap(), &["one.safetensors is cut short"]);
    load(LoadFormat::Pt).unwrap();
    fs::remove_file(folder.path("one.safetensors")).unwrap();
    load(LoadFormat::Auto).unwrap();
}

#[test]
fn what_is_not_a_dictionary_of_plain_tensors_is_refused_by_name() {
    let folder = Folder::new(json!({}));
    let cases: [(&[u8], &str); 12] = [
        (&with_record("data.pkl", b"\x80\x02cdatetime\ndate\n)R."), "names \"datetime.date\""),
        (&with_record("data.pkl", b"\x80\x04\x8c\x05numpy\x8c\x05dtype\x93."), "names \"numpy.dtype\""),
        (&with_record("data.pkl", b"\x80\x02K\x01."), "is not a dictionary of tensors"),
        (&with_record("data.pkl", b"\x80\x02}"), "it ends early"),
        (&with_record("data/0", &[0; 32_000]), "lacks the values of \"lm_head.weight\""),
        (&with_record("byteorder", b"big"), "is big-endian"),
        (include_bytes!("../data/nested.bin"), "has \"state_dict\", which is not a tensor"),
        (&LEGACY[..LEGACY.len() - 1], "is cut short"),
        (&FIRST[..FIRST.len() / 2], "is cut short"),
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.", "it ends early"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "is not a PyTorch file"),
    ];
    for (bytes, fault) in cases {
        folder.write("pytorch_model.bin", bytes);
        assert_says(folder.load().unwrap_err(), &["pytorch_model.bin", fault, "help:"]);
    }
}

#[test]
fn no_changed_byte_of_a_pickle_causes_a_panic() {
    let folder = Folder::new(json!({}));
    let mut archive = ZipArchive::new(Cursor::new(FIRST)).unwrap();
    let pickle = archive.by_name("first/data.pkl").unwrap();
    let start = pickle.data_start().unwrap() as usize;
    for index in start..start + pickle.size() as usize {
        for byte in [0xff, b't', b'h'] {
            folder.write("pytorch_model.bin", [&FIRST[..index], &[byte], &FIRST[index + 1..]].concat());
            // The layers are in the other shard, so even a harmless change ends in an error.
            folder.load().unwrap_err();
        }
    }
}
