//! The library through its public API, over the CPU or a device that computes nothing.

mod checkpoints;
mod configs;
mod device;
mod experts;
mod faults;
mod folder;
mod full_host;
mod gguf;
mod hub;
mod long_rope;
mod memory;
mod packing;
mod quantised;
mod ranks;
mod recurrent;
mod requests;
mod rounding;
mod scaled;
mod scaling;
mod small;
mod states;
mod streaming;
mod tokenizing;
mod torch;
mod w8a8;
mod windows;

#[track_caller]
fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
