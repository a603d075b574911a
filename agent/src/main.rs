use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use shotrelay_agent::{Flags, check, guard, load_no_modules, run_engine, serve};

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
    Check(Flags),
    /// Kill this process group when stdin closes.
    #[command(hide = true)]
    Guard,
    /// Be the native engine of a spool. `serve` starts this when it is needed.
    #[command(hide = true)]
    Engine { spool: PathBuf },
}

fn main() -> ExitCode {
    load_no_modules();
    let outcome = match Cli::parse().command {
        Command::Serve => serve(),
        Command::Check(flags) => check(&flags),
        Command::Guard => guard(),
        Command::Engine { spool } => run_engine(&spool),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("shotrelay-agent: {error}");
            ExitCode::FAILURE
        }
    }
}
