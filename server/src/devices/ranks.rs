//! Which card each rank of `-tp` gets, as a pure function of what the drivers found.

use std::fmt;

use everyarch_backend_api::{Backend, DeviceClass, Error, Found, Result};

use super::backends;
use super::choice::{DeviceChoice, Host, flag, is_native, unsupported};

/// A backend that can run ranks, and each rank's device.
pub(super) struct Placement {
    pub(super) backend: &'static str,
    pub(super) indices: Vec<usize>,
}

impl Placement {
    fn on(backend: &'static str, cards: &[&Found]) -> Self {
        Self { backend, indices: cards.iter().filter_map(|card| card.index).collect() }
    }

    pub(super) fn is_cpu(&self) -> bool {
        backends::entry(self.backend).class == DeviceClass::Cpu
    }

    pub(super) fn open(&self) -> Result<Box<dyn Backend>> {
        let open = backends::entry(self.backend).open_ranks;
        open.ok_or_else(|| no_ranks_on(self.backend, self.indices.len()))?(&self.indices)
    }
}

/// As `--device` takes it.
impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_cpu() {
            true => f.write_str(self.backend),
            false => DeviceChoice::Listed { backend: self.backend, indices: self.indices.clone() }.fmt(f),
        }
    }
}

/// The first `count` of one model, since the slowest card paces the rest; failing that, of any.
fn alike<'a>(cards: &[&'a Found], count: usize) -> Option<Vec<&'a Found>> {
    let of_model = |first: &&Found| cards.iter().copied().filter(|card| card.name == first.name).collect();
    let mut choices = cards.iter().map(of_model).chain([cards.to_vec()]);
    choices.find_map(|cards: Vec<_>| Some(cards.get(..count)?.to_vec()))
}

fn no_ranks_on(backend: &str, count: usize) -> Error {
    unsupported(format!("the {backend} backend has no tensor parallelism, so it cannot run -tp {count}"))
        .help("drop -tp, or use cards with CUDA or ROCm, or --device cpu")
}

impl Host {
    /// Where `count` ranks go.
    pub(super) fn place(&self, choice: &DeviceChoice, count: usize) -> Result<Placement> {
        let on_cpu = Placement { backend: backends::CPU.name, indices: vec![0; count] };
        let is_alone = |backend| backends::entry(backend).open_ranks.is_none();
        match *choice {
            _ if *choice == DeviceChoice::CPU => Ok(on_cpu),
            DeviceChoice::Named { backend, .. } if is_alone(backend) => Err(no_ranks_on(backend, count)),
            DeviceChoice::Listed { backend, ref indices } if is_alone(backend) => {
                Err(no_ranks_on(backend, indices.len()))
            }
            DeviceChoice::Listed { ref indices, .. } if indices.len() != count => {
                let listed = indices.len();
                Err(unsupported(format!("--device {choice} lists {listed} cards, but -tp is {count}"))
                    .help(format!("pass -tp {listed}, or list one card for each rank")))
            }
            DeviceChoice::Listed { backend, ref indices } => {
                let indices = indices.iter().map(|&index| self.named(backend, Some(index)));
                Ok(Placement { backend, indices: indices.collect::<Result<_>>()? })
            }
            DeviceChoice::Named { backend, index } => {
                self.named(backend, index)?;
                let mut cards = self.served_by(backend);
                cards.retain(|card| card.index >= index);
                let chosen = match index {
                    Some(_) => cards.get(..count).map(<[_]>::to_vec),
                    None => alike(&self.usable(backend), count).or_else(|| alike(&cards, count)),
                };
                Ok(Placement::on(backend, &chosen.ok_or_else(|| self.too_few(choice, count, &cards))?))
            }
            DeviceChoice::Auto if self.found.iter().any(is_native) => {
                let kinds = self.found.iter().filter(|found| is_native(found));
                let kinds: Vec<_> = kinds.map(|found| self.usable(found.backend)).collect();
                let of_one_model = |cards: &Vec<&Found>| cards.iter().all(|card| card.name == cards[0].name);
                let choices = kinds.iter().filter_map(|cards| alike(cards, count));
                let Some(cards) = choices.min_by_key(|cards| !of_one_model(cards)) else {
                    let most = kinds.into_iter().rev().max_by_key(Vec::len).unwrap_or_default();
                    return Err(self.too_few(choice, count, &most));
                };
                Ok(Placement::on(cards[0].backend, &cards))
            }
            DeviceChoice::Auto => match self.best().map(|best| &self.found[best]) {
                Some(best) if !best.capabilities.tensor_parallel => Err(no_ranks_on(best.backend, count)),
                _ => Ok(on_cpu),
            },
        }
    }

    fn usable(&self, backend: &str) -> Vec<&Found> {
        self.found.iter().filter(|found| found.backend == backend && found.problem.is_none()).collect()
    }

    /// The kernels of older cards run on newer ones too.
    fn served_by(&self, backend: &str) -> Vec<&Found> {
        let mut cards = self.usable(backend);
        cards.extend(backends::entry(backend).older_than.iter().flat_map(|(newer, _)| self.usable(newer)));
        cards.sort_by_key(|card| card.index);
        cards
    }

    fn too_few(&self, choice: &DeviceChoice, count: usize, cards: &[&Found]) -> Error {
        let describe = |found: &Found| format!("{} ({})", flag(found), found.name);
        let listed: Vec<_> = cards.iter().map(|card| describe(card)).collect();
        let has =
            if cards.is_empty() { "none".into() } else { format!("{}: {}", cards.len(), listed.join(", ")) };
        let mut message =
            format!("-tp {count} needs {count} cards of one backend, but --device {choice} has {has}");
        for found in self.found.iter().filter(|found| is_native(found)) {
            if let Some(problem) = &found.problem {
                message += &format!("; {} is unusable: {}", describe(found), problem.message);
            }
        }
        message.extend(self.visibility.settings().iter().map(|setting| format!("; {setting} is set")));
        let mixed =
            backends::ALL.iter().filter(|entry| !self.usable(entry.name).is_empty()).find_map(|entry| {
                let (_, architecture) = entry.older_than?;
                let placement = Placement::on(entry.name, self.served_by(entry.name).get(..count)?);
                Some(format!("--device {placement} runs {architecture}'s kernels on all of them"))
            });
        let fewer = "lower -tp, or split the model on the host with --device cpu; `everyarch devices` lists the cards";
        unsupported(message).help(mixed.as_deref().unwrap_or(fewer))
    }
}
