//! The card and the link that `--gpu`, `--cards` and `--link` name.

use std::path::Path;

use everyarch_backend_api::{Error, ErrorKind, Result};
use everyarch_engine::cost::{Card, CardFile, Link};

use crate::untrusted::{printable, read_text};

const VERSION: u32 = 1;
/// Bounds on a card's figures, which catch a wrong unit.
const FIGURES: std::ops::RangeInclusive<f64> = 0.01..=1e5;
/// Words that people put before a card's name.
const BRANDS: [&str; 6] = ["nvidia", "geforce", "rtx", "tesla", "amd", "instinct"];

fn parse(text: &str) -> std::result::Result<Vec<Card>, String> {
    let CardFile { version, cards, .. } = serde_json::from_str(text).map_err(|error| error.to_string())?;
    if version != VERSION {
        return Err(format!("its version is {version}, but this everyarch reads {VERSION}"));
    }
    for card in &cards {
        let own =
            [("memory_gib", card.memory_gib), ("gb_per_second", card.gb_per_second), ("tflops", card.tflops)];
        let links = card.links.iter().map(|link| ("a link's gb_per_second", link.gb_per_second));
        let count = card.multiprocessors.map(|count| ("multiprocessors", f64::from(count)));
        let mut figures = links.chain(own).chain(count).chain(card.int8_tops.map(|rate| ("int8_tops", rate)));
        if let Some((key, value)) = figures.find(|(_, value)| !FIGURES.contains(value)) {
            let (name, least, most) = (&card.name, FIGURES.start(), FIGURES.end());
            return Err(format!("{key} of {name} is {value}, but must be from {least} to {most}"));
        }
    }
    Ok(cards)
}

fn invalid(message: &str, help: &str) -> Error {
    Error::new(ErrorKind::Invalid, printable(message)).help(printable(help))
}

/// A name without its brand, letter case or punctuation, and with `g` for gigabytes.
fn plain(name: &str) -> String {
    let letters = name.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "");
    let model = BRANDS.iter().fold(letters.as_str(), |rest, brand| rest.strip_prefix(brand).unwrap_or(rest));
    model.strip_suffix("gb").map_or_else(|| model.into(), |rest| format!("{rest}g"))
}

/// Whether `wanted`, a [plain] name, is the card's with its memory size left out or added.
fn is_but_for_size(card: &Card, wanted: &str) -> bool {
    let (name, size) = (plain(&card.name), format!("{}g", card.memory_gib.round()));
    let added = wanted.strip_prefix(&name).and_then(|rest| rest.strip_suffix('g')?.parse::<f64>().ok());
    // A card is sold by the memory that it has before ECC takes a sixteenth.
    let sold = card.memory_gib.floor()..=(card.memory_gib * 16.0 / 15.0).round();
    name.strip_suffix(&size) == Some(wanted) || added.is_some_and(|size| sold.contains(&size))
}

/// The card of this name, however it is spelled: `RTX 4090`, `a100` or what a driver calls it. The closest spelling
/// wins, and then those of `file` come before the built-in ones.
pub fn find_card(name: &str, file: Option<&Path>) -> Result<Card> {
    let read = |path: &Path| {
        let refuse = |why| {
            invalid(
                &format!("{}: {why}", path.display()),
                "each card needs name, backend, memory_gib, gb_per_second and tflops, in {\"version\": 1, \"cards\": [...]}",
            )
        };
        parse(&read_text(path)?).map_err(refuse)
    };
    let own = file.map(read).transpose()?.unwrap_or_default();
    let all = || own.iter().chain(Card::built_in());
    let wanted = plain(name);
    let found = all()
        .find(|card| card.name.eq_ignore_ascii_case(name.trim()))
        .or_else(|| all().find(|card| !wanted.is_empty() && plain(&card.name) == wanted))
        .or_else(|| all().find(|card| is_but_for_size(card, &wanted)))
        .or_else(|| all().find(|card| card.driver_name.as_deref().is_some_and(|name| plain(name) == wanted)))
        .or_else(|| Card::installed(name));
    found.cloned().ok_or_else(|| {
        let listed = all().filter(|card| !card.unlisted);
        let names = listed.map(|card| card.name.as_str()).collect::<Vec<_>>().join(", ");
        invalid(
            &format!("there is no card {name:?}"),
            &format!("use {names} or cpu, or add it with --cards FILE"),
        )
    })
}

/// What joins `ranks` of these cards: the link that is `wanted`, or else the best that can.
pub(super) fn find_link(card: &Card, wanted: Option<&str>, ranks: usize) -> Result<Option<Link>> {
    let able = || card.links.iter().filter(|link| link.most_cards.is_none_or(|most| ranks <= most));
    match able().find(|link| wanted.is_none_or(|name| link.name.eq_ignore_ascii_case(name))) {
        link if ranks == 1 && (link.is_some() || wanted.is_none()) => Ok(None),
        Some(link) => Ok(Some(link.clone())),
        None => {
            let help = match able().map(|link| link.name.as_str()).collect::<Vec<_>>().join(" or ") {
                names if names.is_empty() => "give the card a link in its file".into(),
                names => format!("use --link {names}"),
            };
            let link = wanted.map_or("link".into(), |name| format!("link {name:?}"));
            Err(invalid(&format!("{} has no {link} for -tp {ranks}", card.name), &help))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bridge_joins_only_two_cards() {
        let card = find_card("2080TI", None).unwrap();
        let best = |ranks| find_link(&card, None, ranks).unwrap().map(|link| link.name);
        assert_eq!([1, 2, 4].map(best), [None, Some("nvlink".into()), Some("pcie3".into())]);
        assert!(find_link(&card, Some("nvlink"), 4).unwrap_err().to_string().contains("use --link pcie3"));
    }
}
