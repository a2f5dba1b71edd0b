//! The choice of a device, as pure functions of what the drivers found.

use std::cmp::Reverse;
use std::fmt;
use std::str::FromStr;

use everyarch_backend_api::{DeviceClass, Error, ErrorKind, Found, Result};

use super::backends;

/// The value of `--device`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum DeviceChoice {
    #[default]
    Auto,
    Named {
        backend: &'static str,
        index: Option<usize>,
    },
    /// One card for each rank. There are at least two, and they may repeat.
    Listed {
        backend: &'static str,
        indices: Vec<usize>,
    },
}

impl DeviceChoice {
    pub(crate) const CPU: Self = Self::Named { backend: backends::CPU.name, index: None };
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        const USAGE: &str =
            "give auto, cpu, cuda[:N], sm75[:N], rocm[:N] or wgpu[:N], or with -tp a list such as cuda:0,1";
        let text = text.trim().to_ascii_lowercase();
        let (name, list) = text.split_once(':').map_or((&text[..], None), |(name, list)| (name, Some(list)));
        let numbers = list.into_iter().flat_map(|list| list.split(',')).map(|number| number.trim().parse());
        let indices: Vec<_> = numbers.collect::<std::result::Result<_, _>>().map_err(|_| USAGE)?;
        if (name, list) == ("auto", None) {
            return Ok(Self::Auto);
        }
        let entry = backends::find(name).filter(|entry| entry.class != DeviceClass::Cpu || list.is_none());
        let backend = entry.ok_or(USAGE)?.name;
        Ok(match indices[..] {
            [] | [_] => Self::Named { backend, index: indices.first().copied() },
            _ => Self::Listed { backend, indices },
        })
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Named { backend, index: None } => f.write_str(backend),
            Self::Named { backend, index: Some(index) } => write!(f, "{backend}:{index}"),
            Self::Listed { backend, indices } => {
                let numbers: Vec<_> = indices.iter().map(usize::to_string).collect();
                write!(f, "{backend}:{}", numbers.join(","))
            }
        }
    }
}

/// What `--device` takes for this device.
pub(super) fn flag(found: &Found) -> String {
    let index = found.index.filter(|_| !is_cpu(found));
    DeviceChoice::Named { backend: found.backend, index }.to_string()
}

/// The `*_VISIBLE_DEVICES` variables that are set. The vendors' drivers obey them, and Vulkan does not.
pub(super) struct Visibility(pub(super) Vec<(&'static str, String)>);

impl Visibility {
    pub(super) fn from_environment() -> Self {
        let names = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
        let read = |name| Some((name, std::env::var_os(name)?.to_string_lossy().into_owned()));
        Self(names.into_iter().filter_map(read).collect())
    }

    /// Whether a variable is empty or negative, which is how one asks for no GPU at all.
    pub(super) fn hides_all(&self) -> bool {
        self.0.iter().any(|(_, list)| list.trim().is_empty() || list.trim().starts_with('-'))
    }

    pub(super) fn settings(&self) -> Vec<String> {
        self.0.iter().map(|(name, list)| format!("{name}={list:?}")).collect()
    }
}

/// Devices in order of preference: each native driver's in its own order, Vulkan's, and the CPU.
pub(super) struct Host {
    pub(super) found: Vec<Found>,
    pub(super) visibility: Visibility,
}

pub(super) fn unsupported(message: String) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

pub(super) fn is_native(found: &Found) -> bool {
    found.capabilities.class == DeviceClass::NativeGpu
}

fn is_portable(found: &Found) -> bool {
    found.capabilities.class == DeviceClass::PortableGpu
}

fn is_cpu(found: &Found) -> bool {
    found.capabilities.class == DeviceClass::Cpu
}

/// A card's memory, rounded: cards of one model differ by a few megabytes, with ECC or a display.
fn gibibytes(found: &Found) -> u64 {
    found.memory.map_or(0, |memory| (memory.0 + (1 << 29)) >> 30)
}

impl Host {
    /// The position of the device that `auto` takes: the native card with the most memory, else the first.
    pub(super) fn best(&self) -> Option<usize> {
        let usable = self.found.iter().enumerate().filter(|(_, found)| self.obstacle(found).is_none());
        let best = usable.min_by_key(|(_, found)| Reverse(is_native(found).then(|| gibibytes(found))));
        best.map(|(position, _)| position)
    }

    /// Why `auto` would not take a device even if there were no other.
    fn obstacle(&self, found: &Found) -> Option<Error> {
        let insist = || format!("--device {} uses it anyway", flag(found));
        if found.problem.is_some() || !is_portable(found) {
            found.problem.clone()
        } else if found.software {
            Some(
                unsupported("it is a software renderer, and slower than the CPU backend".into())
                    .help(insist()),
            )
        } else if self.may_be_hidden(found) {
            let settings = self.visibility.settings().join(" and ");
            Some(unsupported(format!("{settings} may be meant to hide it")).help(insist()))
        } else {
            None
        }
    }

    /// Vulkan numbers cards its own way, so an adapter is known to be visible only if a native
    /// driver shows every card of its name.
    fn may_be_hidden(&self, adapter: &Found) -> bool {
        let twins = || self.found.iter().filter(|found| found.name == adapter.name && found.index.is_some());
        let shown = twins().filter(|found| is_native(found)).count();
        !self.visibility.0.is_empty() && shown < twins().filter(|found| is_portable(found)).count()
    }

    /// Why `auto` does not take the device at `position`.
    pub(super) fn why_not(&self, position: usize) -> Option<Error> {
        let found = &self.found[position];
        self.obstacle(found).or_else(|| {
            let best = self.best().filter(|&best| best != position)?;
            let is_smaller = is_native(found) && found.memory < self.found[best].memory;
            let why = if is_smaller { "has more memory" } else { "comes first" };
            let reason = unsupported(format!("{} {why}", flag(&self.found[best])));
            Some(reason.help(format!("--device {} uses it", flag(found))))
        })
    }

    /// The hardware that `auto` cannot take, which the user must hear of.
    pub(super) fn passed_over(&self) -> impl Iterator<Item = (&Found, Error)> {
        let hardware = self.found.iter().filter(|found| !found.software);
        hardware.filter_map(|found| Some((found, self.obstacle(found)?)))
    }

    /// Why `auto` takes the device at `best`, in a phrase.
    pub(super) fn why_chosen(&self, best: usize) -> String {
        let chosen = &self.found[best];
        let rival = self
            .rivals(best)
            .filter(|found| is_native(found) == is_native(chosen))
            .max_by_key(|found| found.memory);
        let reason = match rival {
            _ if is_cpu(chosen) => return self.why_no_gpu(),
            _ if !is_native(chosen) => "no card has a usable native driver",
            None => "the only usable card",
            Some(rival) if gibibytes(rival) < gibibytes(chosen) => "the card with the most memory",
            Some(_) => "the first of the largest cards",
        };
        reason.into()
    }

    pub(super) fn why_no_gpu(&self) -> String {
        match self.visibility.hides_all() {
            true => format!("given {}", self.visibility.settings().join(" and ")),
            false => "no usable GPU was found".into(),
        }
    }

    /// The other GPUs that `auto` could have taken.
    fn rivals(&self, best: usize) -> impl Iterator<Item = &Found> {
        let others = self.found.iter().filter(move |found| !std::ptr::eq(*found, &self.found[best]));
        others.filter(|found| !is_cpu(found) && self.obstacle(found).is_none())
    }

    /// What to say when `auto`'s choice was not the only one.
    pub(super) fn note_on_choice(&self, best: usize) -> Option<String> {
        let chosen = &self.found[best];
        if is_cpu(chosen) && self.visibility.hides_all() {
            return Some(format!("using the CPU, {}", self.why_no_gpu()));
        }
        let others: Vec<_> =
            self.rivals(best).map(|found| format!("{} ({})", flag(found), found.name)).collect();
        (!others.is_empty()).then(|| {
            let (flag, name, others) = (flag(chosen), &chosen.name, others.join(", "));
            format!("using {flag} ({name}); --device can also take {others}")
        })
    }

    /// The index to open for an explicit choice, among the devices of that backend's driver.
    pub(super) fn named(&self, backend: &'static str, index: Option<usize>) -> Result<usize> {
        let asked = DeviceChoice::Named { backend, index };
        let candidates = self.found.iter().filter(|found| index.is_none() || found.index == index);
        let rank = |found: &&Found| (found.problem.is_some(), found.backend != backend, found.software);
        let unlisted = || self.found.iter().find(|found| found.index.is_none() && found.problem.is_some());
        let Some(found) = candidates.min_by_key(rank).or_else(unlisted) else {
            return Err(self.absent(&asked, backend));
        };
        if let Some(mut problem) = found.problem.clone() {
            problem.message = format!("--device {asked} cannot use {}: {}", found.name, problem.message);
            return Err(problem);
        }
        let older_than = backends::entry(found.backend).older_than;
        if let Some((_, architecture)) = older_than.filter(|&(newer, _)| newer == backend) {
            let message =
                format!("--device {asked} cannot use {}, which is a {architecture} card", found.name);
            return Err(unsupported(message).help(format!("use --device {}", flag(found))));
        }
        Ok(found.index.unwrap_or(0))
    }

    fn absent(&self, asked: &DeviceChoice, backend: &str) -> Error {
        let &backends::Entry { needs: [what, driver], class, .. } = backends::entry(backend);
        let settings = if class == DeviceClass::NativeGpu { self.visibility.settings() } else { vec![] };
        let given =
            if settings.is_empty() { String::new() } else { format!(", given {}", settings.join(" and ")) };
        if self.found.is_empty() {
            return unsupported(format!("--device {asked} found no {what}{given}")).help(format!(
                "check that the card is visible and {driver} is installed, or use --device auto"
            ));
        }
        let listed: Vec<_> =
            self.found.iter().map(|found| format!("{} ({})", flag(found), found.name)).collect();
        unsupported(format!("--device {asked} names no {what}{given}"))
            .help(format!("use {}", listed.join(" or ")))
    }
}
