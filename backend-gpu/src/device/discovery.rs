//! How every vendor's `probe` reports a card, and why one cannot be used.

use std::fs::OpenOptions;
use std::io;
use std::path::Path;

use everyarch_backend_api::{Capabilities, Error, ErrorKind, Found};

use super::PciCard;

/// The error for a card, driver or setting that cannot be used, with the way out.
pub fn unusable(message: impl Into<String>, help: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, message).help(help)
}

/// Whether this user is refused a device file.
pub fn is_forbidden(path: impl AsRef<Path>) -> bool {
    let opened = OpenOptions::new().read(true).write(true).open(path);
    opened.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

/// The error for a device file that [is forbidden](is_forbidden).
pub fn no_permission(path: impl std::fmt::Display) -> Error {
    let help = format!("add this user to the group that `ls -l {path}` shows, and log in again");
    unusable(format!("this user has no permission on {path}"), help)
}

/// Why a driver lists no card.
#[derive(Debug)]
pub enum Absence {
    /// The user hid them all.
    Hidden(Error),
    /// What a machine with none of this vendor's cards looks like. It is a fault only if the bus shows one.
    Plausible(Error),
    /// A fault, whatever the bus shows.
    Fault(Error),
}

impl From<Absence> for Error {
    fn from((Absence::Hidden(error) | Absence::Plausible(error) | Absence::Fault(error)): Absence) -> Self {
        error
    }
}

/// What is known of a maker's cards without their driver.
pub struct Vendor {
    /// Such as `AMD`.
    pub name: &'static str,
    /// The backend that would serve them.
    pub backend: &'static str,
    /// What that backend can do.
    pub capabilities: Capabilities,
    /// The error for a chip that is known to have no kernels. Mending the driver would not help such a card.
    pub lacks_kernels: fn(&PciCard) -> Option<Error>,
}

impl Vendor {
    /// A card whose model and memory are not known.
    pub fn card(&self, index: Option<usize>, problem: Option<Error>) -> Found {
        let (backend, capabilities, name) = (self.backend, self.capabilities, format!("{} GPU", self.name));
        Found { backend, capabilities, index, name, memory: None, software: false, problem }
    }

    /// The cards that are in the machine although the driver lists none.
    pub fn unlisted(&self, absence: Absence, on_the_bus: &[PciCard]) -> Vec<Found> {
        let problem = match absence {
            Absence::Hidden(_) => return vec![],
            Absence::Fault(problem) if on_the_bus.is_empty() => return vec![self.card(None, Some(problem))],
            Absence::Plausible(problem) | Absence::Fault(problem) => problem,
        };
        let found = |card: &PciCard| {
            let problem = (self.lacks_kernels)(card).unwrap_or_else(|| problem.clone());
            Found { name: format!("{} GPU at {}", self.name, card.address), ..self.card(None, Some(problem)) }
        };
        on_the_bus.iter().map(found).collect()
    }
}
