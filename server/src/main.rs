//! The `everyarch` binary: the command line, HTTP and its wire types, and the choice of a backend.
//!
//! It never knows KV blocks or kernels.

mod bench;
mod chat;
mod check;
mod devices;
mod engine_args;
mod flags;
mod http;
mod logging;
mod plan;
mod serve;
mod status;
mod text_args;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// An LLM inference server for every GPU and CPU.
#[derive(Parser)]
#[command(name = "everyarch", version, args_override_self = true, term_width = 0)]
#[command(after_help = "With flags or a model in place of a command, it serves.")]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// error, warning, info, debug or trace
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    #[arg(hide_possible_values = true, help_heading = "Logging")]
    log_level: logging::Level,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over an OpenAI-compatible HTTP API
    #[command(
        after_help = "vLLM's and SGLang's spellings work too. A flag of theirs that is not needed gets a note."
    )]
    Serve(serve::Args),
    /// Talk to a model in the terminal
    Chat(chat::Args),
    /// List the devices, and why any cannot be used
    Devices(devices::Args),
    /// Check every kernel against a reference on this machine's device
    Check(check::Args),
    /// Estimate whether a model fits on some GPUs, and its latency and throughput there
    Plan(plan::Args),
    /// Benchmark latency, throughput or kernels
    Bench(bench::Args),
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    everyarch_engine::text::isolate_grammars();
    // With no desktop session, Mesa's layer that orders GPUs prints Wayland errors that look like ours.
    if std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: no other thread has started.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
    run().unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run() -> anyhow::Result<ExitCode> {
    let translation = flags::translate(Cli::command(), std::env::args_os().collect())?;
    let cli = Cli::parse_from(translation.words);
    logging::start(cli.log_level, matches!(cli.command, Command::Serve(_)));
    for note in translation.notes {
        tracing::info!("{note}");
    }
    match cli.command {
        Command::Serve(args) => serve::run(args),
        Command::Chat(args) => chat::run(args),
        Command::Devices(args) => devices::run(args),
        Command::Check(args) => check::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Completions { shell } => print_completions(shell),
    }
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    // Given standard output, clap_complete would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "everyarch", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
