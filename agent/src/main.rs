use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use shotrelay_agent::{audit, engine, protocol};

/// Does shotrelay's file work on a transfer node.
#[derive(Parser)]
#[command(name = "shotrelay-agent", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer calls, as JSON lines on stdin and stdout.
    Serve,
    /// Check a store against its own receipts, with no catalog. It changes nothing.
    Check(audit::Flags),
    /// Kill this process group when stdin closes.
    #[command(hide = true)]
    Guard,
    /// Be the native engine of a spool. `serve` starts this when it is needed.
    #[command(hide = true)]
    Engine { spool: PathBuf },
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve => protocol::serve(),
        Command::Check(flags) => audit::check(&flags),
        Command::Guard => shotrelay_agent::child::guard(),
        Command::Engine { spool } => engine::run(&spool),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("shotrelay-agent: {error}");
            ExitCode::FAILURE
        }
    }
}
