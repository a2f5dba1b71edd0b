//! GGUF files from llama.cpp's own tools, which `ci/fixtures/gguf_files.py` ran.

use std::fs;
use std::path::{Path, PathBuf};

use everyarch_engine::text::{ChatOptions, ChatTemplate, Tokenizer};
use everyarch_engine::{
    Checkpoint, CheckpointOptions, DType, Engine, EngineOptions, LoadFormat, Quantization, Result,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::assert_says;
use crate::folder::Folder;

pub(crate) const WHOLE: &str = "tiny-Q4_0.gguf";
pub(crate) const PARTS: [&str; 2] = ["tiny-Q4_0-00001-of-00002.gguf", "tiny-Q4_0-00002-of-00002.gguf"];

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/gguf").join(name)
}

pub(crate) fn bytes(name: &str) -> Vec<u8> {
    fs::read(data(name)).unwrap()
}

fn folder(files: &[(&str, Vec<u8>)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    folder
}

fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
    Checkpoint::open(path.as_ref().to_str().unwrap(), &CheckpointOptions::default())
}

fn start(checkpoint: &Checkpoint, quantization: Option<Quantization>) -> Result<Engine> {
    let mut options = EngineOptions::default();
    (options.max_total_tokens, options.quantization) = (Some(256), quantization);
    Engine::start(everyarch_backend_cpu::open()?, checkpoint, &options)
}

/// The logprobs of a prompt, which depend on every tensor.
fn answer(checkpoint: &Checkpoint) -> Vec<f32> {
    let mut request = checkpoint.generation().request(vec![1, 300, 301, 302, 303]);
    (request.max_tokens, request.prompt_logprobs) = (Some(1), Some(0));
    let engine = start(checkpoint, None).unwrap();
    let update = engine.submit(request).unwrap().next().unwrap().unwrap();
    update.prompt_logprobs.unwrap().iter().map(|score| score.logprob).collect()
}

/// Where the first `text` in a file ends.
fn after(file: &[u8], text: &str) -> usize {
    file.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len()
}

/// The file `name`, with `new` written `distance` bytes from the end of the first `text` in it.
fn edited(name: &str, text: &str, distance: isize, new: &[u8]) -> Vec<u8> {
    let mut file = bytes(name);
    let at = after(&file, text).strict_add_signed(distance);
    file[at..][..new.len()].copy_from_slice(new);
    file
}

#[test]
fn a_file_gives_its_own_config_sampling_settings_and_templates() {
    let checkpoint = open(data(WHOLE)).unwrap();
    let (config, generation) = (checkpoint.config(), checkpoint.generation());
    assert_eq!(
        (config.vocab_size, config.hidden_size, config.num_key_value_heads, config.context),
        (416, 32, 1, 128)
    );
    assert_eq!((generation.temperature, generation.top_k), (Some(0.5), Some(7)));
    assert_eq!((&generation.end_tokens[..], checkpoint.quantization()), (&[2][..], Some(Quantization::Gguf)));

    let template = ChatTemplate::open(checkpoint.folder()).unwrap().unwrap();
    let (messages, mut options) = ([json!({"role": "user", "content": "tea"})], ChatOptions::default());
    assert_eq!(template.render(&messages, &options).unwrap(), "<s>tea</s>");
    options.variables.insert("tools".into(), json!([{}, {}]));
    assert_eq!(template.render(&messages, &options).unwrap(), "2 tools");
    // The converter names the rows that pad the table, which no text may become.
    assert_eq!(checkpoint.tokenizer().unwrap().unwrap().token_bytes(410), b"");
}

#[test]
fn each_kind_of_vocabulary_gives_the_ids_of_the_tokenizer_that_it_was_converted_from() {
    let lines = fs::read_to_string(data("ids.jsonl")).unwrap();
    let rows: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let texts: Vec<String> = serde_json::from_value(rows[0]["texts"].clone()).unwrap();
    for row in &rows[1..] {
        let name = row["file"].as_str().unwrap();
        let tokenizer = Tokenizer::open(&data(name)).unwrap().unwrap();
        assert_eq!(json!(tokenizer.end_token()), row["eos"], "{name}");
        for (index, text) in texts.iter().enumerate() {
            assert_eq!(json!(tokenizer.encode(text, true).unwrap()), row["ids"][index], "{name}: {text:?}");
        }
        assert_eq!(tokenizer.decode(&tokenizer.encode(&texts[2], true).unwrap(), true), texts[2], "{name}");
    }
}

#[test]
fn an_unknown_pre_tokenizer_is_refused_with_the_way_out() {
    let folder = folder(&[("m.gguf", edited("qwen2.gguf", "tokenizer.ggml.pre", 12, b"bloom"))]);
    let error = Tokenizer::open(&folder.path().join("m.gguf")).unwrap_err();
    assert_says(error, &["tokenizer.ggml.pre is \"bloom\"", "--tokenizer"]);
}

#[test]
fn a_split_file_a_folder_a_type_and_a_file_with_no_extension_all_give_the_same_model() {
    let split = folder(&PARTS.map(|name| (name, bytes(name))));
    let several = folder(&[(WHOLE, bytes(WHOLE)), ("tiny-Q8_0.gguf", vec![]), ("sha256-1f", bytes(WHOLE))]);
    // Some publishers keep the original's config beside the files.
    let with_config = Folder::new(json!({}));
    with_config.write(WHOLE, bytes(WHOLE));
    with_config.write("mmproj-F16.gguf", "");
    let typed = format!("{}:q4_0", several.path().display());
    let expected = answer(&open(data(WHOLE)).unwrap());
    let paths = [split.path().join(PARTS[1]), split.path().into(), several.path().join("sha256-1f")];
    for path in paths.into_iter().chain([typed.into(), with_config.path("")]) {
        assert_eq!(answer(&open(&path).unwrap()), expected, "{path:?}");
    }
    assert_says(open(several.path()).unwrap_err(), &["several GGUF files", WHOLE, "tiny-Q8_0.gguf"]);
    assert_says(open("models/typo.gguf").unwrap_err(), &["is not a folder or a file"]);
}

#[test]
fn other_weights_in_the_folder_win_unless_gguf_is_asked_for() {
    let folder = Folder::whole();
    assert_says(folder.open(LoadFormat::Gguf).unwrap_err(), &["is not a GGUF file"]);
    folder.write(WHOLE, bytes(WHOLE));
    assert_eq!(folder.open(LoadFormat::Auto).unwrap().config().vocab_size, 2000);
    assert_eq!(folder.open(LoadFormat::Gguf).unwrap().config().vocab_size, 416);
}

#[test]
fn the_plan_of_a_file_has_its_types_and_another_quantisation_is_refused() {
    let checkpoint =
        Checkpoint::open_config(data(WHOLE).to_str().unwrap(), &CheckpointOptions::default()).unwrap();
    let program = checkpoint.programs(DType::F32, 1, &EngineOptions::default()).unwrap().remove(0);
    let names = Vec::from_iter(program.weights().filter_map(|(_, weight)| weight.encoding()?.name()));
    assert_eq!(names, ["q4_0", "q4_0", "q4_0", "q4_0", "q4_0", "q8_0"]);
    let engine = start(&checkpoint, Some(Quantization::Gguf)).unwrap();
    assert_eq!(engine.info().quantization.as_deref(), Some("GGUF Q8_0+Q4_0"));
    assert_says(start(&checkpoint, Some(Quantization::Int8)).err().unwrap(), &["int8, but", "is GGUF Q"]);
}

#[test]
fn a_damaged_cut_or_mislabelled_file_gets_one_clear_error() {
    // A matrix's name is followed by its number of dimensions, the two of them, and its type.
    const MATRIX: &str = "blk.0.attn_q.weight";
    let (whole, edit) = (bytes(WHOLE), |text, distance, new: &[u8]| edited(WHOLE, text, distance, new));
    let cases: [(Vec<u8>, &[&str]); 16] = [
        (whole[..whole.len() - 100].into(), &["is cut short", "needs 38208"]),
        (whole[..3000].into(), &["is cut short", "inside its header"]),
        ([&whole[..], &whole[..]].concat(), &["its tensors end at 38208"]),
        (b"version https://git-lfs.github.com/spec/v1\n".into(), &["Git LFS pointer"]),
        (b"<!doctype html>".into(), &["is not a GGUF file"]),
        (edit("GGUF", 0, &[1]), &["version 1"]),
        (edit("GGUF", 0, &[0, 0, 0, 3]), &["big-endian"]),
        (edit("GGUF", 4, &[0xff; 8]), &["claims 18446744073709551615 tensors"]),
        (edit("tokenizer.ggml.tokens", 8, &[0xff; 4]), &["claims 4294967295 tokens"]),
        (edit("general.architecture", 12, b"mamba"), &["\"mamba\", which is not supported", "qwen3moe"]),
        (edit(MATRIX, 20, &[16]), &[MATRIX, "is IQ2_XXS, which is not supported", "Q4_K_M"]),
        (edit(MATRIX, 20, &[8]), &["does not start where the type and shape"]),
        (edit(MATRIX, 20, &[12]), &[MATRIX, "cannot be Q4_K with the shape [32, 32]"]),
        (edit("llama.feed_forward_length", 4, &[96]), &["does not fit its metadata", "in place of [32, 96]"]),
        (edit("llama.block_count", 4, &[2]), &["does not fit its metadata", "has no blk.1."]),
        (edit("llama.context_length", -1, b"x"), &["llama.context_length is missing"]),
    ];
    for (file, parts) in cases {
        let folder = folder(&[("m.gguf", file)]);
        assert_says(open(folder.path()).unwrap_err(), &[&["m.gguf"], parts].concat());
    }
}

#[test]
fn a_tensor_that_the_architecture_lacks_is_refused() {
    // Without its own name the head would quietly be the embedding table.
    let folder = folder(&[("m.gguf", edited(WHOLE, "\0output.weight", -2, b"xx"))]);
    assert_says(open(folder.path()).unwrap_err(), &["\"output.weigxx\", which such a model lacks"]);
}

#[test]
fn a_scale_that_is_not_a_number_is_refused_before_anything_is_served() {
    // The last tensor is the up matrix, and this is its last block's scale.
    let mut file = bytes(WHOLE);
    let at = file.len() - 18;
    file[at..][..2].fill(0xff);
    let folder = folder(&[("m.gguf", file)]);
    assert_says(
        start(&open(folder.path()).unwrap(), None).err().unwrap(),
        &["blk.0.ffn_up.weight", "m.gguf"],
    );
}

#[test]
fn a_part_that_is_missing_or_under_another_name_is_named() {
    let [first, second] = PARTS;
    let refusal = |files: &[(&str, &str)]| {
        open(folder(&Vec::from_iter(files.iter().map(|&(name, own)| (name, bytes(own))))).path()).unwrap_err()
    };
    assert_says(refusal(&[(first, first)]), &[second, "is missing"]);
    assert_says(
        refusal(&[(first, first), (second, first)]),
        &[second, "is part 1 of 2, but is named as part 2"],
    );
    assert_says(refusal(&[(WHOLE, first)]), &["is part 1 of 2, but is named as part 1 of 1"]);
}
