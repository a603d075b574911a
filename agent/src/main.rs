use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use shotrelay_agent::{Flags, check, guard, run_engine, serve};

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

/// A static program crashes if glibc loads the node's own modules for names, such as myhostname.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn use_built_in_resolvers() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: both are strings that last, and no other thread runs yet.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

fn main() -> ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_built_in_resolvers();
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
