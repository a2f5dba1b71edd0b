//! `refresh` rebuilds the committed kernel images that are stale, `check` audits them, and `verify` also compiles
//! them again to compare. Each takes the names of sources and of targets, and does all of either if none is named.

use std::process::ExitCode;

use everyarch_kernels::{Error, Target, check, refresh, sources};

fn refresh_target(target: &Target, sources: &[String]) -> Result<bool, Error> {
    match refresh(target, sources)?.as_slice() {
        [] => println!("{}: up to date", target.name()),
        rebuilt => println!("{}: rebuilt {}", target.name(), rebuilt.join(", ")),
    }
    Ok(true)
}

fn check_target<const REBUILDS: bool>(target: &Target, sources: &[String]) -> Result<bool, Error> {
    let verdict = check(target, sources, REBUILDS)?;
    for fault in &verdict.faults {
        eprintln!("error: {}: {fault}", target.name());
    }
    if verdict.faults.is_empty() {
        let bytes = match verdict.compared_bytes {
            true => "the images rebuild to the same bytes",
            false if !REBUILDS => "none is stale",
            false => "skipped comparing bytes, because these are not the recorded compilers",
        };
        println!("{}: {} kernels pass; {bytes}", target.name(), verdict.kernels);
    }
    Ok(verdict.faults.is_empty())
}

fn main() -> ExitCode {
    let names: Vec<_> = std::env::args().skip(2).collect();
    let mut sources = sources().inspect_err(|error| eprintln!("error: {error}")).unwrap_or_default();
    let mut targets = Vec::from(Target::ALL);
    let is_target = |name: &String| Target::ALL.iter().any(|target| target.name() == name);
    let are_known = !sources.is_empty() && names.iter().all(|name| is_target(name) || sources.contains(name));
    let action = match std::env::args().nth(1).as_deref() {
        Some("refresh") if are_known => refresh_target,
        Some("check") if are_known => check_target::<false>,
        Some("verify") if are_known => check_target::<true>,
        _ => {
            eprintln!("usage: everyarch-kernels refresh|check|verify [TARGET...] [SOURCE...]");
            eprintln!("  targets: {}", Target::ALL.map(|target| target.name()).join(" "));
            eprintln!("  sources: {}", sources.join(" "));
            return ExitCode::from(2);
        }
    };
    targets.retain(|target| names.iter().any(|name| name == target.name()) || !names.iter().any(is_target));
    sources.retain(|source| names.contains(source) || names.iter().all(is_target));
    let passed: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> = targets.iter().map(|target| scope.spawn(|| action(target, &sources))).collect();
        let outcomes = workers.into_iter().map(|worker| match worker.join() {
            Ok(outcome) => outcome.inspect_err(|error| eprintln!("error: {error}")).unwrap_or(false),
            Err(panic) => std::panic::resume_unwind(panic),
        });
        outcomes.collect()
    });
    if passed.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
