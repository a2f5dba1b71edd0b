//! What can be known of the GPU backends' speed without a GPU: what their kernels ask of a card, and what a
//! step costs the host. It runs itself again under `ci/emulate`.

mod host;
mod issue;
mod machine_code;
mod moe;
mod rig;
#[cfg(test)]
mod tests;
mod trace;
mod traffic;
mod useful_work;

use std::process::ExitCode;

use anyhow::{Result, ensure};

const USAGE: &str = "usage: everyarch-audit traffic [CARD...] | issue [CARD...] | useful-work | host";

fn run(arguments: &[&str]) -> Result<()> {
    match (arguments, rig::is_emulated()) {
        (["traffic", cards @ ..], false) => {
            println!("{}", traffic::HEADING);
            let mut failed = vec![];
            for &card in if cards.is_empty() { &traffic::CARDS } else { cards } {
                let scratch = tempfile::tempdir()?;
                let mut command = rig::emulate(card)?;
                command.args(["traffic", card]).env(trace::VARIABLE, scratch.path().join("trace"));
                failed.extend((!command.status()?.success()).then_some(card));
            }
            ensure!(failed.is_empty(), "the audit failed on {}", failed.join(", "));
            Ok(())
        }
        (["traffic", card], true) => traffic::audit(card),
        (["issue", cards @ ..], _) => issue::audit(if cards.is_empty() { &traffic::CARDS } else { cards }),
        (["host"], false) => {
            let scratch = tempfile::tempdir()?;
            let switch = scratch.path().join("idle");
            let mut command = rig::emulate(host::CARD)?;
            command.arg("host").arg(&switch).env(rig::FAULT, format!("idle,while:{}", switch.display()));
            ensure!(command.status()?.success(), "the host's work could not be measured");
            Ok(())
        }
        (["host", switch], true) => host::measure(switch.as_ref()),
        (["useful-work"], _) => useful_work::audit(),
        _ => anyhow::bail!(USAGE),
    }
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match run(&Vec::from_iter(arguments.iter().map(String::as_str))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
