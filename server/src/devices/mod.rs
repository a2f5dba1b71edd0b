//! Which device runs the model: `--device`, and the `devices` command that explains it.

mod backends;
mod choice;
mod ranks;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::process::ExitCode;

use everyarch_backend_api::{Backend, DeviceClass, Error, Found};
use serde_json::json;

pub(crate) use self::backends::describe;
pub(crate) use self::choice::DeviceChoice;
use self::choice::{Host, Visibility, flag};

/// The version of the `--json` output, which changes only when a field changes its meaning.
const FORMAT_VERSION: u32 = 1;
/// The best first. The native cards of all vendors compete with each other.
const CLASSES: [DeviceClass; 3] = [DeviceClass::NativeGpu, DeviceClass::PortableGpu, DeviceClass::Cpu];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl DeviceChoice {
    /// Opens a device for `count` ranks, and says in a phrase why that one. `auto` logs every GPU that it
    /// passes over.
    pub(crate) fn open_ranks(&self, count: usize) -> anyhow::Result<(Box<dyn Backend>, String)> {
        let visibility = Visibility::from_environment();
        let (&Self::Named { backend, .. } | &Self::Listed { backend, .. }) = self else {
            return if count == 1 { open_best(visibility) } else { open_best_ranks(visibility, count) };
        };
        let entry = backends::entry(backend);
        let host = Host { found: (entry.probe)(), visibility };
        let opened = match *self {
            Self::Named { index, .. } if count == 1 => (entry.open)(host.named(backend, index)?)?,
            _ => host.place(self, count)?.open()?,
        };
        Ok((opened, format!("given --device {self}")))
    }
}

fn open_best_ranks(visibility: Visibility, count: usize) -> anyhow::Result<(Box<dyn Backend>, String)> {
    let mut host = Host { found: vec![], visibility };
    for class in CLASSES {
        // Vulkan is started only to learn whether the host has a GPU at all.
        if class != DeviceClass::PortableGpu || (host.found.is_empty() && !host.visibility.hides_all()) {
            host.found.extend(backends::probe(class));
        }
    }
    let placement = host.place(&DeviceChoice::Auto, count)?;
    for (found, obstacle) in host.passed_over() {
        tracing::warn!("skipping {} ({}): {obstacle}", found.name, flag(found));
    }
    tracing::info!("using {placement} for {count} ranks");
    let reason = match placement.is_cpu() {
        true => host.why_no_gpu(),
        false => format!("the first {count} usable cards that can run together"),
    };
    Ok((placement.open()?, reason))
}

fn open_best(visibility: Visibility) -> anyhow::Result<(Box<dyn Backend>, String)> {
    let mut host = Host { found: vec![], visibility };
    let mut opened = None;
    for class in CLASSES {
        // Starting Vulkan takes time, and wakes every card in the host.
        if class == DeviceClass::PortableGpu && (opened.is_some() || host.visibility.hides_all()) {
            continue;
        }
        host.found.extend(backends::probe(class));
        while let (None, Some(best)) = (&opened, host.best()) {
            let found = &mut host.found[best];
            match (backends::entry(found.backend).open)(found.index.unwrap_or(0)) {
                Ok(backend) => opened = Some((best, backend)),
                Err(error) => found.problem = Some(error),
            }
        }
    }
    for (found, obstacle) in host.passed_over() {
        tracing::warn!("skipping {} ({}): {obstacle}", found.name, flag(found));
    }
    let Some((best, backend)) = opened else { anyhow::bail!("no device can be used") };
    if let Some(note) = host.note_on_choice(best) {
        tracing::info!("{note}");
    }
    Ok((backend, host.why_chosen(best)))
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let found = CLASSES.into_iter().flat_map(backends::probe).collect();
    let host = Host { found, visibility: Visibility::from_environment() };
    let text = if args.json { format!("{:#}\n", as_json(&host)) } else { as_text(&host) };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn as_json(host: &Host) -> serde_json::Value {
    let entry = |(position, found): (usize, &Found)| {
        let reason = host.why_not(position);
        json!({
            "device": flag(found),
            "backend": found.backend,
            "index": found.index,
            "name": found.name,
            "memory_bytes": found.memory.map(|memory| memory.0),
            "software": found.software,
            "usable": found.problem.is_none(),
            "chosen": reason.is_none(),
            "reason": reason.as_ref().map(|reason| &reason.message),
            "help": reason.as_ref().and_then(|reason| reason.help.as_ref()),
        })
    };
    json!({
        "version": FORMAT_VERSION,
        "auto": host.best().map(|best| flag(&host.found[best])),
        "devices": host.found.iter().enumerate().map(entry).collect::<Vec<_>>(),
    })
}

fn as_text(host: &Host) -> String {
    let mut text = String::new();
    for (position, found) in host.found.iter().enumerate() {
        let memory = found.memory.map_or(String::new(), |memory| format!(", {memory}"));
        text += &format!("{:<8} {}{memory}\n", flag(found), found.name);
        let Some(Error { message, help, .. }) = host.why_not(position) else {
            text += "         chosen by --device auto\n";
            continue;
        };
        let verdict = if found.problem.is_some() { "unusable" } else { "not chosen" };
        text += &format!("         {verdict}: {message}\n");
        text.extend(help.map(|help| format!("         help: {help}\n")));
    }
    for setting in host.visibility.settings() {
        text += &format!("\n{setting} limits the cards that their driver shows.\n");
    }
    text
}
