use std::process::ExitCode;

use clap::{Parser, Subcommand};
use shotrelay_agent::protocol;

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
    /// Kill this process group when stdin closes.
    #[command(hide = true)]
    Guard,
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve => protocol::serve(),
        Command::Guard => shotrelay_agent::child::guard(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("shotrelay-agent: {error}");
            ExitCode::FAILURE
        }
    }
}
