//! Finds cards that are in the machine, for when their driver cannot list them.

use std::fs;
use std::path::Path;

/// A display controller or accelerator on the PCI bus.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciCard {
    /// Such as `0000:3b:00.0`.
    pub address: String,
    /// The maker's number for the chip.
    pub device: u16,
}

/// One maker's cards, by Linux's sysfs. Elsewhere there are none.
pub fn pci_cards(vendor: u16) -> Vec<PciCard> {
    cards_in(Path::new("/sys/bus/pci/devices"), vendor)
}

fn cards_in(folder: &Path, vendor: u16) -> Vec<PciCard> {
    const DISPLAY_CONTROLLER: u32 = 0x03;
    const ACCELERATOR: u32 = 0x12;
    let card = |entry: fs::DirEntry| {
        let number = |file: &str| {
            let text = fs::read_to_string(entry.path().join(file)).ok()?;
            u32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
        };
        let is_card = matches!(number("class")? >> 16, DISPLAY_CONTROLLER | ACCELERATOR);
        (is_card && number("vendor")? == u32::from(vendor)).then_some(PciCard {
            address: entry.file_name().to_string_lossy().into_owned(),
            device: number("device")? as u16,
        })
    };
    let mut cards: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(card).collect();
    cards.sort_by(|a, b| a.address.cmp(&b.address));
    cards
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cards_audio_function_and_other_makers_cards_are_left_out() {
        let bus = tempfile::tempdir().unwrap();
        for (address, vendor, class) in [
            ("0000:3b:00.0", "0x10de\n", "0x030200\n"),
            ("0000:3b:00.1", "0x10de\n", "0x040300\n"),
            ("0000:02:00.0", "0x1a03\n", "0x030000\n"),
        ] {
            let folder = bus.path().join(address);
            fs::create_dir(&folder).unwrap();
            for (file, text) in [("vendor", vendor), ("class", class), ("device", "0x20b5\n")] {
                fs::write(folder.join(file), text).unwrap();
            }
        }
        assert_eq!(
            cards_in(bus.path(), 0x10de),
            [PciCard { address: "0000:3b:00.0".into(), device: 0x20b5 }]
        );
    }
}
