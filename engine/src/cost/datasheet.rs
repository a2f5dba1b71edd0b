//! GPUs as their makers' datasheets describe them. `cards.json` has those that are built in.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

/// Words that follow a card's name in that of another form of its chip, or of a slice of it.
const OTHER_FORMS: [&str; 6] = ["MIG", "Ti", "D", "Laptop", "NVL", "PCIe"];

/// A JSON file of cards.
#[derive(Debug, Deserialize)]
#[non_exhaustive]
pub struct CardFile {
    /// The format's.
    pub version: u32,
    /// In the order that names are looked up.
    pub cards: Vec<Card>,
}

/// A model of GPU.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Card {
    /// What `--gpu` takes.
    pub name: String,
    /// Whole words of the driver's name for it.
    pub driver_name: Option<String>,
    /// The backend that would run it, as `--device` names it.
    pub backend: String,
    /// Such as `sm_89` or `gfx90a`. It decides which kernels serve, if any can.
    pub architecture: Option<String>,
    /// It is known only so that it can be refused with the reason, and is not offered as a choice.
    #[serde(default)]
    pub unlisted: bool,
    /// What a program can see of its memory.
    pub memory_gib: f64,
    /// Its memory's bandwidth.
    pub gb_per_second: f64,
    /// Dense, for 16-bit inputs with f32 sums.
    pub tflops: f64,
    /// Dense, for 8-bit integers.
    pub int8_tops: Option<f64>,
    /// Or compute units. They decide how tiles fall into waves, and the size of some workspaces.
    pub multiprocessors: Option<u16>,
    /// The best first.
    #[serde(default)]
    pub links: Vec<Link>,
}

/// An interconnect between cards.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Link {
    /// What `--link` takes.
    pub name: String,
    /// In each direction.
    pub gb_per_second: f64,
    /// How many cards it can join, if there is a limit.
    #[serde(skip_serializing)]
    pub most_cards: Option<usize>,
}

impl Card {
    /// The cards that need no file.
    pub fn built_in() -> &'static [Self] {
        static FILE: LazyLock<CardFile> = LazyLock::new(|| {
            serde_json::from_str(include_str!("cards.json")).expect("a test reads cards.json")
        });
        &FILE.cards
    }

    /// The card that a driver gives this name. Other forms of a chip have other names and other rates, and a
    /// MIG slice has a part of its card's.
    pub fn installed(device: &str) -> Option<&'static Self> {
        let device = format!(" {device} ");
        let is_named = |words: &str| {
            let rest = device.split_once(&format!(" {words} "));
            rest.is_some_and(|(_, rest)| !rest.split(' ').any(|word| OTHER_FORMS.contains(&word)))
        };
        Self::built_in().iter().find(|card| card.driver_name.as_deref().is_some_and(is_named))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_very_card_matches() {
        assert_eq!(Card::installed("Tesla T4").unwrap().gb_per_second, 320.0);
        assert_eq!(Card::installed("NVIDIA GeForce RTX 2080 Ti").unwrap().tflops, 53.8);
        assert_eq!(Card::installed("NVIDIA A100-SXM4-40GB").unwrap().name, "a100-40g");
        assert_eq!(Card::installed("NVIDIA GeForce RTX 5090 (emulated)").unwrap().name, "5090");
        for name in [
            "NVIDIA T400",
            "NVIDIA A10G",
            "NVIDIA L40",
            "NVIDIA H100 PCIe",
            "NVIDIA H200 NVL",
            "NVIDIA A100-SXM4-80GB MIG 1g.10gb",
            "NVIDIA GeForce RTX 3090 Ti",
            "NVIDIA GeForce RTX 4090 D",
            "NVIDIA GeForce RTX 5090 Laptop GPU",
        ] {
            assert!(Card::installed(name).is_none(), "{name}");
        }
    }
}
