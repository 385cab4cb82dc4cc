//! The `lockstep` binary: the command line, and the supervisor of a machine's ranks.

mod cli;
mod console;
mod data;
mod demo;
mod protocol;
mod rank;
mod runs;
mod supervisor;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use lockstep_trainer::Fault;

use cli::{Cli, Command};
use console::Console;

/// A step frees and takes again the same large buffers, which the system's allocator would map afresh each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
/// `EX_TEMPFAIL`: the same command goes on from here.
const INTERRUPTED: u8 = 75;

fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(code) => code,
        // Whoever reads our results has seen enough.
        Err(error) if error.downcast_ref::<std::io::Error>().is_some_and(|e| e.kind() == ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            writeln!(std::io::stderr(), "error: {error:#}").ok();
            ExitCode::from(if is_bad_input(&error) { BAD_INPUT } else { FAILED })
        }
    }
}

fn run(command: Command) -> Result<ExitCode> {
    let console = if matches!(command, Command::Rank { .. }) { Console::default() } else { Console::install() };
    match command {
        Command::Rank { rank } => return rank::run(rank),
        Command::Train(arguments) => return Ok(supervisor::train(&arguments.request()?, &console)?.exit_code()),
        Command::Demo { out } => return demo::run(&out, &console),
        Command::Data(command) => data::run(command, &console)?,
        Command::Status { run, json } => runs::status(&run, json)?,
        Command::Metrics { run } => runs::metrics(&run)?,
        Command::Eval(arguments) => runs::eval(arguments, &console)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn is_bad_input(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(lockstep_trainer::Error::is_bad_input)
        || error.downcast_ref().is_some_and(lockstep_dataset::Error::is_bad_input)
        || error.downcast_ref().is_some_and(|fault: &Fault| fault.bad_input)
}
